"""What the kernels for the weight's gradient (wgrad) share. Each is this GEMM:

    dw[k, rsc] = sum over pixels of dy[k, pixel] * patches[pixel, rsc]

Its result is small and its reduction, over all pixels of the batch, is long. So it always uses
split-K: each program sums a *slice* of the pixels, and a second launch adds the partial sums up.
Atomic additions would save that launch, but their order, and so the rounding, changes from run to
run. The partial sums of a weight are [slices, K, *filter, C], and those of a bias [slices, K].
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, even_ranges, next_power_of_2
from triton_conv.kernels.common.args import Blocks, TensorView, Varying, is_dense_nhwc
from triton_conv.kernels.common.indexing import divide, offset_of, split_tile_index, unravel
from triton_conv.kernels.common.launching import Job, Jobs, launch_jobs, packed, run_jobs
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.workarounds import each_constant, scatter

AnyChunk = TypeVar("AnyChunk")
MOST_PLAIN_CHUNKS = 16  # whose roundings still fit the promise: see rounding.py
SHORTEST_SLICE = 256  # pixels: a shorter one spends more on its result than on its sum


class Partials(NamedTuple):
    """Where a wgrad kernel stores its slice's sums."""

    dw: torch.Tensor
    db: torch.Tensor | None  # if the kernel also sums the bias's gradient


class WeightTile(NamedTuple):
    """The elements of `dw` that a program sums, [K, TERMS], and its slice of the pixels."""

    slice: tl.tensor
    group: tl.tensor
    first_k: tl.tensor
    first_rsc: tl.tensor


@triton.jit
def locate_weight_tile(SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> WeightTile:
    """Return this program's block. Those of one slice run together, and share the L2 cache."""
    rest, rsc_block = divide(tl.program_id(0), (SHAPE.reduction + BLOCK.terms - 1) // BLOCK.terms)
    slice_, group, first_k = split_tile_index(rest, SHAPE, BLOCK.k)
    return WeightTile(slice_, group, first_k, rsc_block * BLOCK.terms)


def count_weight_tiles(problem: Problem, stored_channels: int, blocks: Blocks) -> int:
    across = cdiv(stored_channels * problem.filter_taps, blocks.terms)
    return problem.groups * cdiv(problem.K // problem.groups, blocks.k) * across


def slice_bytes(problem: Problem) -> int:
    return 4 * problem.K * problem.reduction


def longest_slice(problem: Problem) -> int:
    """Return the pixels that one accumulator may sum, with any config: see rounding.py."""
    if problem.format.parts == 2:
        return most_iterations(problem, 32, additions=1) * 32
    return problem.format.longest_mma_sum


def fewest_slices(problem: Problem) -> int:
    return cdiv(problem.pixels, longest_slice(problem))


def count_pixel_slices(
    problem: Problem, config: triton.Config, tiles: int, sms: int, fewest: int
) -> int:
    """Return as many slices as give each SM the config's PROGRAMS, in a quarter of the workspace.

    If the sum is so long that it needs more, they come as further whole waves of programs.
    """
    room, programs = problem.workspace_bytes // 4 // slice_bytes(problem), config.kwargs["PROGRAMS"]
    wave = max(min(programs * sms // tiles, problem.pixels // SHORTEST_SLICE, room), 1)
    return max(min(cdiv(fewest, wave) * wave, room), fewest, 1)


def empty_weight_partials(dw: Tensor, db: Tensor | None, slices: int) -> Partials:
    """Allocate the partial sums. A single slice goes straight into a channels-last gradient."""
    K, C, *filter_size = dw.shape
    if slices > 1 or not is_dense_nhwc(dw, C):
        dw = dw.new_empty((slices, K, *filter_size, C), dtype=torch.float32)
    return Partials(dw, None if db is None else db.new_empty((slices, K), dtype=torch.float32))


@triton.jit
def sum_of_slices(
    program: tl.tensor, partials_ptr: tl.tensor, slices: tl.tensor, total: TensorView,
    FILTER: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,  # a row is one tap of one filter
    BLOCK_SLICES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Add up a block's slices, in float64 so that the error does not grow with their number."""
    row_block, c_block = divide(program, tl.cdiv(C, BLOCK_C))
    row = row_block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)  # [ROWS]
    c = c_block * BLOCK_C + tl.arange(0, BLOCK_C)  # [C]
    exists = (row < ROWS)[:, None] & (c < C)[None, :]
    pointers = partials_ptr + (row[:, None] * C + c[None, :])[None, :, :]

    acc, first = tl.zeros((BLOCK_SLICES, BLOCK_ROWS, BLOCK_C), tl.float64), 0
    while first < slices:
        slice_ = first + tl.arange(0, BLOCK_SLICES)[:, None, None].to(tl.int64)
        mask = (slice_ < slices) & exists[None, :, :]
        acc += tl.load(pointers + slice_ * (ROWS * C), mask=mask, other=0.0)
        first += BLOCK_SLICES

    k, tap = unravel(row, FILTER)
    rows = total.ptr + k * total.strides[0] + offset_of(tap, total.strides)
    block = tl.sum(acc.to(tl.float32), 0).to(total.ptr.dtype.element_ty)
    scatter(rows, c.to(tl.int64) * total.strides[1], block, exists)


@triton.jit
def add_kernel(jobs: Jobs) -> None:
    run_jobs(jobs, sum_of_slices, sum_of_slices)


def adding_job(partials: Tensor | None, total: Tensor | None) -> Job:
    """Return the job that adds up these partial sums.

    A small result has many slices and few programs, so each program loads more at a time.
    """
    if partials is None or total is None or partials is total:
        return Job()
    total = total.view(1, -1, 1) if total.dim() == 1 else total  # a bias is a filter of one tap
    (_, C, *filter_size), size = total.shape, total.numel()
    block_slices = 128 if size <= 2**13 else 16 if size <= 2**18 else 1
    block_c = min(next_power_of_2(C), 32 if block_slices == 1 else 16)
    block_rows, rows = (1024 if block_slices == 1 else 2048) // block_slices // block_c, size // C
    arguments = packed(
        sum_of_slices, partials_ptr=partials, slices=Varying(len(partials)),
        total=TensorView(total, each_constant(total.stride())), FILTER=tuple(filter_size),
        ROWS=rows, C=C, BLOCK_SLICES=block_slices, BLOCK_ROWS=block_rows, BLOCK_C=block_c,
    )  # fmt: skip
    return Job(cdiv(rows, block_rows) * cdiv(C, block_c), arguments)


def add_slices(partials: Partials, dw: Tensor, db: Tensor | None) -> None:
    """Write both gradients in one launch. They may have any dtype, and `dw` any strides."""
    launch_jobs(add_kernel, adding_job(partials.db, db), adding_job(partials.dw, dw))


def added_up(
    chunks: Sequence[AnyChunk], compute: Callable[[AnyChunk, torch.Tensor], None],
    like: torch.Tensor, shape: Sequence[int] | None = None,
) -> torch.Tensor:  # fmt: skip
    """Return the sum of what `compute` writes for each chunk. Many are added in float64."""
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


def in_chunks_of_images(
    launch: Callable[..., None], images: int,
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    """Run a wgrad launcher on at most this many images at a time, and add the results up."""
    if images >= problem.N:
        return launch(x, dy, dw, problem, config)

    def compute(chunk: range, part: Tensor) -> None:
        some_x, some_dy = x[chunk.start : chunk.stop], dy[chunk.start : chunk.stop]
        launch(some_x, some_dy, part, dataclasses.replace(problem, N=len(chunk)), config)

    dw.copy_(added_up(even_ranges(problem.N, images), compute, dw))
