"""Long sums in a fixed order: each program writes a *share*, and a second launch adds the shares.

Atomic additions would save that launch, but their order, and so the rounding, changes from run to
run. The shares of a weight are [share, K, *filter, C], and those of a bias [share, K].
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import divide, offset_of, unravel
from triton_conv.kernels.common.launching import Varying, packed
from triton_conv.kernels.common.layout import scatter
from triton_conv.kernels.common.rounding import LONGEST_SUM_INSIDE, most_iterations
from triton_conv.kernels.common.split import has_two_parts, lies_ready
from triton_conv.kernels.gradients.jobs import Job, launch_both, run_both

Chunk = TypeVar("Chunk")
MOST_PLAIN_CHUNKS = 16  # whose roundings still fit the promise: see common/rounding.py
LEAST_SHARE = 256  # pixels: a shorter share spends more on its result than on its sum


@triton.jit
def find_tile(
    LAYER: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's share, group, first output channel and block of taps.

    The programs of one share are neighbours, so that they find each other's pixels in the L2 cache.
    """
    rest, tap_block = divide(tl.program_id(0), (LAYER.taps + BLOCK_TAPS - 1) // BLOCK_TAPS)
    rest, k_block = divide(rest, (LAYER.K + BLOCK_K - 1) // BLOCK_K)
    share, group = divide(rest, LAYER.groups)
    return share, group, k_block * BLOCK_K, tap_block


def count_tiles(problem: Problem, channels: int, block_k: int, block_taps: int) -> int:
    """With so many channels in each group of the input, as it is stored."""
    taps = channels * math.prod(problem.weight_shape[2:])
    return problem.groups * cdiv(problem.K // problem.groups, block_k) * cdiv(taps, block_taps)


def share_bytes(problem: Problem) -> int:
    return 4 * problem.K * problem.taps


def longest_share(problem: Problem) -> int:
    """The pixels that one accumulator may sum, with any config: see common/rounding.py."""
    if has_two_parts(problem):
        return most_iterations(problem, 32, additions=1) * 32
    return LONGEST_SUM_INSIDE[problem.number_format]


def fewest_shares(problem: Problem, steps: int = 0, block_pixels: int = 32) -> int:
    """A product of fp16 parts says how many steps it takes, since each is two additions."""
    if steps and has_two_parts(problem):
        return cdiv(steps, most_iterations(problem, block_pixels))
    return cdiv(problem.pixels, longest_share(problem))


def count_shares(problem: Problem, tiles: int, programs: int, fewest: int = 1) -> int:
    """As many as keep within so many programs, and within a quarter of the workspace.

    If the sum is so long that it needs more, they come as further whole waves of programs.
    """
    room = problem.workspace_bytes // 4 // share_bytes(problem)
    wave = max(min(programs // tiles, problem.pixels // LEAST_SHARE, room), 1)
    return max(min(cdiv(fewest, wave) * wave, room), fewest, 1)


def empty_shares(dw: torch.Tensor, count: int) -> torch.Tensor:
    """A single share is the gradient itself, if that is channels-last."""
    K, C, *places = dw.shape
    if count == 1 and lies_ready(dw, C):
        return dw
    return dw.new_empty((count, K, *places, C), dtype=torch.float32)


@triton.jit
def sum_of_shares(
    program: tl.tensor, shares_ptr: tl.tensor, total_ptr: tl.tensor,
    shares: tl.tensor, strides: tl.tuple, places: tl.tuple,
    ROWS: tl.constexpr, C: tl.constexpr,  # a row is one place of one filter
    BLOCK_SHARES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """In float64, so that the error does not grow with the number of shares."""
    row_block, c_block = divide(program, tl.cdiv(C, BLOCK_C))
    row = row_block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)  # [ROWS]
    c = c_block * BLOCK_C + tl.arange(0, BLOCK_C)  # [C]
    exists = (row < ROWS)[:, None] & (c < C)[None, :]
    pointers = shares_ptr + (row[:, None] * C + c[None, :])[None, :, :]

    acc, first = tl.zeros((BLOCK_SHARES, BLOCK_ROWS, BLOCK_C), tl.float64), 0
    while first < shares:
        share = first + tl.arange(0, BLOCK_SHARES)[:, None, None].to(tl.int64)
        mask = (share < shares) & exists[None, :, :]
        acc += tl.load(pointers + share * (ROWS * C), mask=mask, other=0.0)
        first += BLOCK_SHARES

    k, place = unravel(row, places)
    rows = total_ptr + k * strides[0] + offset_of(place, strides)
    total = tl.sum(acc.to(tl.float32), 0).to(total_ptr.dtype.element_ty)
    scatter(rows, c.to(tl.int64) * strides[1], total, exists)


@triton.jit
def add_kernel(first: tl.tuple, second: tl.tuple, split: tl.tensor, PRESENT: tl.constexpr) -> None:
    run_both(sum_of_shares, first, second, split, PRESENT)


def adding_job(shares: torch.Tensor, total: torch.Tensor) -> Job:
    """A small result has many shares and few programs, so each program loads more at a time."""
    (_, C, *places), size = total.shape, total.numel()
    block_shares = 128 if size <= 2**13 else 16 if size <= 2**18 else 1
    block_c = min(next_power_of_2(C), 32 if block_shares == 1 else 16)
    block_rows, rows = (1024 if block_shares == 1 else 2048) // block_shares // block_c, size // C
    strides, filter_size = (tuple(map(tl.constexpr, it)) for it in (total.stride(), places))
    arguments = packed(
        sum_of_shares, None, shares, total, Varying(len(shares)), strides, filter_size,
        ROWS=rows, C=C, BLOCK_SHARES=block_shares, BLOCK_ROWS=block_rows, BLOCK_C=block_c,
    )  # fmt: skip
    return Job(cdiv(rows, block_rows) * cdiv(C, block_c), arguments[1:])


def add_shares(
    shares: torch.Tensor | None, dw: torch.Tensor | None,
    bias_shares: torch.Tensor | None = None, db: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Both gradients in one launch. They may have any dtype, and `dw` any strides."""
    for_weight = for_bias = Job()
    if shares is not None and dw is not None and shares is not dw:
        for_weight = adding_job(shares, dw)
    if bias_shares is not None and db is not None:
        for_bias = adding_job(bias_shares, db.view(1, -1, 1))
    launch_both(add_kernel, for_bias, for_weight)


def added_up(
    chunks: Sequence[Chunk], compute: Callable[[Chunk, torch.Tensor], None],
    like: torch.Tensor, shape: Sequence[int] | None = None,
) -> torch.Tensor:  # fmt: skip
    """The sum of what `compute` writes for each chunk, in fp32, or in float64 if there are many."""
    dtype = torch.float64 if len(chunks) > MOST_PLAIN_CHUNKS else torch.float32
    total = like.new_empty(shape or like.shape, dtype=dtype)
    part = like.new_empty(total.shape, dtype=torch.float32)
    compute(chunks[0], total if dtype == torch.float32 else part)
    if dtype == torch.float64:
        total.copy_(part)
    for chunk in chunks[1:]:
        compute(chunk, part)
        torch.add(total, part, out=total)
    return total


def in_chunks(
    launcher: Callable[..., None], images: int,
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    """Run a launcher of the weight's gradient on at most this many images at a time."""
    if images >= problem.N:
        return launcher(x, dy, dw, problem, config)
    images = cdiv(problem.N, cdiv(problem.N, images))  # chunks of equal size

    def compute(first: int, part: torch.Tensor) -> None:
        some_x, some_dy = x[first : first + images], dy[first : first + images]
        launcher(some_x, some_dy, part, dataclasses.replace(problem, N=len(some_x)), config)

    dw.copy_(added_up(range(0, problem.N, images), compute, dw))
