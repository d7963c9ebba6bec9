"""The epilogue as a launch of its own, for sums that were stored unfinished.

That happens in split-K, where several programs each sum a *share* of a tile's taps, and after a
rung that has no epilogue. The shares are added in a fixed order, so the result is deterministic.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import count, divide, offset_of, times, unravel
from triton_conv.kernels.common.launching import in_units, varying
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.output import finish_tile, output_of
from triton_conv.kernels.common.suspects import (
    Suspects,
    empty_marks,
    marks_of,
    marks_shape,
    may_spoil,
)
from triton_conv.kernels.guard.recompute import recompute

TILE_SUMS = 1024
MARKED_CHANNELS = 32  # of a tile that marks its suspects, which are recomputed as wide as that
MOST_PLAIN_SHARES = tl.constexpr(32)  # more are added in float64: see rounding.py


@triton.jit(do_not_specialize=["N"])
def finish_kernel(
    sums_ptr: tl.tensor, marks_ptr: tl.tensor,  # [SHARES * N, GROUPS * K, *size]
    units: tl.tuple, N: tl.tensor, size: tl.tuple, output: tl.tuple,
    MULTIPLES: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr, K: tl.constexpr, SHARES: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    K_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    pixel_block, plane = divide(tl.program_id(0).to(INDEX), GROUPS * K_BLOCKS)
    group, first_k = plane // K_BLOCKS, plane % K_BLOCKS * BLOCK_K
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    pixel = pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    n, places = unravel(pixel, size)
    strides, mask = times(units, MULTIPLES), (n < N)[:, None] & (k < K)[None, :]

    sums_ptr += n.to(tl.int64) * strides[0] + offset_of(places, strides)  # [PIXELS]
    channels = (group * K + k).to(tl.int64) * strides[1]
    IS_LONG: tl.constexpr = SHARES > MOST_PLAIN_SHARES
    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float64 if IS_LONG else tl.float32)
    for share in tl.range(SHARES, loop_unroll_factor=None if IS_LONG else SHARES):
        acc += gather(sums_ptr + N.to(tl.int64) * share * strides[0], channels, mask, True)
    acc = acc.to(tl.float32)
    finish_tile(acc, (n, places, n < N), group, first_k, K, BLOCK_K, output, STORE, ACTIVATION)
    if marks_ptr is not None:
        tl.store(marks_ptr + plane * count(N, size) + pixel, marks_of(acc), n < N)


def finish(
    sums: torch.Tensor, shares: int, output: dict[str, Any],
    marks: torch.Tensor | None = None, groups: int = 1,
) -> None:  # fmt: skip
    """With `marks`, it also notes which sums are not finite, group by group."""
    (N, channels, *size), (units, multiples) = sums.shape, in_units(sums)
    pixels, K = N // shares * math.prod(size), channels // groups
    widest = MARKED_CHANNELS if marks is not None else 64 if sums.stride(1) == 1 else 8
    block_k = min(widest, next_power_of_2(K))
    block_pixels = TILE_SUMS // block_k
    finish_kernel[(cdiv(pixels, block_pixels) * groups * cdiv(K, block_k),)](
        sums, marks, units, N // shares, varying(*size), **output, MULTIPLES=multiples,
        GROUPS=groups, K=K, SHARES=shares, INDEX=tl.int32 if pixels < 2**30 else tl.int64,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k,
    )  # fmt: skip


def empty_sums(y: torch.Tensor, problem: Problem, shares: int, dtype: torch.dtype) -> torch.Tensor:
    """Laid out as y is, so that finishing them reads and writes along the same axis."""
    N, K, *size = problem.output_shape
    if y.stride(1) == 1:
        return y.new_empty((shares * N, *size, K), dtype=dtype).movedim(-1, 1)
    return y.new_empty((shares * N, K, *size), dtype=dtype)


def count_shares(steps: int, problem: Problem, config: triton.Config, taken: int = 0) -> int:
    """As many as the config allows, if they are of equal length and fit the free workspace."""
    each = 5 * problem.pixels * problem.K  # 4 bytes for a sum, and at most 1 for its mark
    most = max(min(config.kwargs["SHARES"], (problem.workspace_bytes - taken) // max(each, 1)), 1)
    return max(shares for shares in range(1, min(most, steps) + 1) if steps % shares == 0)


def in_shares(
    product: Callable[..., None], shares: int, block_k: int,
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem,
    filter_scales: torch.Tensor | None = None, run: int = 1,
) -> None:  # fmt: skip
    """Run a main loop, add up its split-K slices, and recompute the outputs that it marked.

    `product` takes `marks_ptr` and the keywords of `output_of`. It stores share s of image n as
    image s * N + n. `filter_scales` come with a product of fp16 parts, which has an error floor.
    """
    marks, shape = None, marks_shape(problem, block_k, shares)
    if may_spoil(problem):
        if math.prod(shape) > problem.workspace_bytes:  # the recomputation alone needs none
            return recompute(x, w, bias, y, residual, problem)
        marks = empty_marks(y, shape)

    output = output_of(y, bias, residual, problem, run)
    if shares == 1:
        product(marks_ptr=marks, **output)
    else:
        sums = empty_sums(y, problem, shares, torch.float32)
        product(marks_ptr=marks, **output_of(sums, run=run))
        finish(sums, shares, output)
    if marks is not None:
        remedy = "plain" if filter_scales is None else "check"
        recompute(x, w, bias, y, residual, problem, Suspects(marks, block_k, remedy, filter_scales))


def then_finish(
    launch: Callable[..., None],
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, residual: torch.Tensor | None,
) -> None:  # fmt: skip
    """For a `launch(x, w, bias, y, problem)` that knows no epilogue but the bias, and no phases."""
    plain = dataclasses.replace(problem, activation=None, phases=None)
    if problem.phases:
        sums = empty_sums(y, problem, 1, y.dtype)
        launch(x, w, None, sums, plain)
        # The launch took the zeros that fill the phases for weights, and 0 * inf is a NaN.
        marks = empty_marks(y, marks_shape(problem, MARKED_CHANNELS))
        finish(sums, 1, output_of(y, bias, residual, problem), marks, problem.groups)
        recompute(x, w, bias, y, residual, problem, Suspects(marks, MARKED_CHANNELS, "plain"))
    else:
        launch(x, w, bias, y, plain)
        if (problem.activation or residual is not None) and y.numel():
            finish(y, 1, output_of(y, None, residual, problem))
