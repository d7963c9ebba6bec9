"""The end of an fprop main loop, and split-K.

With few tiles, most SMs would be idle. So the reduction is cut into *slices*, and each slice of a
tile gets a program. Those store partial sums, and a second launch adds them up and runs the
epilogue. It adds them in a fixed order, so the result is deterministic.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import (
    AlignedView,
    ConvSizes,
    aligned_view_of,
    strides_in,
    varying,
)
from triton_conv.kernels.common.epilogue import Epilogue, Output, Pixels, epilogue_of, run_epilogue
from triton_conv.kernels.common.indexing import below, count_pixels, divide, offset_of, unravel
from triton_conv.kernels.common.marks import (
    Suspects,
    empty_marks,
    marks_of,
    marks_shape,
    needs_marks,
)
from triton_conv.kernels.common.mma import Accumulator, final_sum, missed_floor, pieces_of
from triton_conv.kernels.common.workarounds import gather
from triton_conv.kernels.guard.recompute import recompute

REDUCED_TILE = 1024  # outputs of one program of the second launch
MARKED_CHANNELS = 32  # of a tile that marks its suspects, which are recomputed as wide as that
MOST_PLAIN_SLICES = tl.constexpr(32)  # more are added in float64: see rounding.py


class MainLoop(NamedTuple):
    """How a kernel goes through the reduction. It is compiled for this, as `LOOP`."""

    slices: int
    iterations: int  # of each slice
    unroll: int | None = None


class OutputTile(NamedTuple):
    """The outputs that a program sums, [PIXELS, K], and its slice of their reduction."""

    pixels: Pixels
    index: tl.tensor  # [PIXELS]: each pixel's number in the batch
    group: tl.tensor
    first_k: tl.tensor  # within the group
    slice: tl.tensor


@triton.jit
def store_marks(
    total: tl.tensor, floor: tl.tensor, tile: OutputTile, sizes: ConvSizes, marks_ptr: tl.tensor,
    SHAPE: tl.constexpr, MMA: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Mark the suspect pixels of a [PIXELS, K] tile.

    After a transposed MMA, a pixel's sums are spread over all the warps, which makes its mark slow
    to find. So one test clears the whole tile. If that fails, the pixels go a piece at a time,
    because the warps meet in shared memory and a pipeline may leave little of that.
    """
    BLOCK_K: tl.constexpr = total.shape[1]
    PIECES: tl.constexpr = 4
    plane = (tile.group * tl.cdiv(SHAPE.K, BLOCK_K) + tile.first_k // BLOCK_K).to(tl.int64)
    marks_ptr += (plane * LOOP.slices + tile.slice) * count_pixels(sizes.N, sizes.output)
    if not MMA.transposed:
        tl.store(marks_ptr + tile.index, marks_of(total, floor), tile.pixels.exists)
    elif tl.sum(tl.sum(total * 0.0, 0), 0) == 0:
        tl.store(marks_ptr + tile.index, 0, tile.pixels.exists)
    else:
        sums, index = pieces_of(total, PIECES), pieces_of(tile.index[:, None], PIECES)
        exists = pieces_of(tile.pixels.exists[:, None], PIECES)
        for i in tl.static_range(PIECES):
            tl.store(marks_ptr + index[i], marks_of(sums[i])[:, None], exists[i])


@triton.jit
def store_tile(
    acc: Accumulator, w_scales_ptr: tl.tensor, tile: OutputTile, sizes: ConvSizes,
    epilogue: Epilogue, SHAPE: tl.constexpr, MMA: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the filters' scales, mark the suspect pixels, and run the epilogue.

    With split-K, the epilogue only stores: slice s of image n goes to image s * N + n.
    """
    total, floor = final_sum(acc, MMA), None
    BLOCK_K: tl.constexpr = total.shape[1]
    if MMA.scaled:
        k = tile.first_k + tl.arange(0, BLOCK_K)
        exists = below(k, SHAPE.K)
        w_scales = tl.load(w_scales_ptr + tile.group * SHAPE.K + k, exists, 0.0)[None, :]
        floor = missed_floor(acc, total, w_scales, SHAPE.reduction, MMA)
    if epilogue.marks is not None:
        store_marks(total, floor, tile, sizes, epilogue.marks, SHAPE, MMA, LOOP)
    if MMA.scaled:
        total *= w_scales
    pixels = Pixels(tile.slice * sizes.N + tile.pixels.n, tile.pixels.coords, tile.pixels.exists)
    run_epilogue(total, epilogue, pixels, tile.group, tile.first_k, SHAPE.K)


@triton.jit(do_not_specialize=["N"])
def reduce_kernel(
    partials: AlignedView,  # [SLICES * N, GROUPS * K, *size]
    N: tl.tensor, size: tl.tuple, epilogue: Epilogue,
    GROUPS: tl.constexpr, K: tl.constexpr, SLICES: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    K_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    pixel_block, plane = divide(tl.program_id(0).to(INDEX), GROUPS * K_BLOCKS)
    group, first_k = plane // K_BLOCKS, plane % K_BLOCKS * BLOCK_K
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    pixel = pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    n, coords = unravel(pixel, size)
    strides, mask = strides_in(partials), (n < N)[:, None] & (k < K)[None, :]

    rows = partials.ptr + (n.to(tl.int64) * strides[0] + offset_of(coords, strides))  # [PIXELS]
    channels = (group * K + k).to(tl.int64) * strides[1]
    IS_LONG: tl.constexpr = SLICES > MOST_PLAIN_SLICES
    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float64 if IS_LONG else tl.float32)
    for slice_ in tl.range(SLICES, loop_unroll_factor=None if IS_LONG else SLICES):
        acc += gather(rows + N.to(tl.int64) * slice_ * strides[0], channels, mask, True)
    acc = acc.to(tl.float32)
    run_epilogue(acc, epilogue, Pixels(n, coords, n < N), group, first_k, K)
    if epilogue.marks is not None:
        tl.store(epilogue.marks + plane * count_pixels(N, size) + pixel, marks_of(acc), n < N)


def reduce_slices(partials: Tensor, slices: int, epilogue: Epilogue, groups: int = 1) -> None:
    """Add the slices up and run the epilogue. Marks are made for each of `groups` on its own."""
    N, channels, *size = partials.shape
    pixels, K = N // slices * math.prod(size), channels // groups
    widest = 64 if partials.stride(1) == 1 else 8
    block_k = min(widest if epilogue.marks is None else MARKED_CHANNELS, next_power_of_2(K))
    block_pixels = REDUCED_TILE // block_k
    reduce_kernel[(cdiv(pixels, block_pixels) * groups * cdiv(K, block_k),)](
        aligned_view_of(partials), N // slices, varying(*size), epilogue,
        GROUPS=groups, K=K, SLICES=slices, INDEX=tl.int32 if pixels < 2**30 else tl.int64,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k,
    )  # fmt: skip


def empty_partials(y: Tensor, problem: Problem, slices: int, dtype: torch.dtype) -> Tensor:
    """Allocate partial sums in y's layout, so the reduction reads and writes along one axis."""
    N, K, *size = problem.output_shape
    if y.stride(1) == 1:
        return y.new_empty((slices * N, *size, K), dtype=dtype).movedim(-1, 1)
    return y.new_empty((slices * N, K, *size), dtype=dtype)


def count_slices(iterations: int, problem: Problem, config: triton.Config, taken: int = 0) -> int:
    """Return as many as the config's SHARES allows, of equal length, in the workspace not taken."""
    each = 5 * problem.pixels * problem.K  # 4 bytes for a sum, and at most 1 for its mark
    room = (problem.workspace_bytes - taken) // max(each, 1)
    most = max(min(config.kwargs["SHARES"], room, iterations), 1)
    return max(slices for slices in range(1, most + 1) if iterations % slices == 0)


def run_gemm(
    gemm: Callable[..., None], slices: int, block_k: int,
    x: Tensor, w: Tensor, out: Output, problem: Problem,
    w_scales: Tensor | None = None, vector: int = 1,
) -> None:  # fmt: skip
    """Launch `gemm(epilogue=...)`, add up its slices, and recompute the outputs that it marked.

    `w_scales` come with a GEMM of block-scaled operands, which has an error floor.
    """
    marks, shape = None, marks_shape(problem, block_k, slices)
    if needs_marks(problem):
        if math.prod(shape) > problem.workspace_bytes:  # the recomputation alone needs none
            return recompute(x, w, out, problem)
        marks = empty_marks(x, shape)

    if slices == 1:
        gemm(epilogue=epilogue_of(out, problem, marks, vector))
    else:
        partials = empty_partials(out.y, problem, slices, torch.float32)
        gemm(epilogue=epilogue_of(Output(partials), None, marks, vector))
        reduce_slices(partials, slices, epilogue_of(out, problem, None, vector))
    if marks is not None:
        remedy = "plain" if w_scales is None else "check"
        recompute(x, w, out, problem, Suspects(marks, block_k, remedy, w_scales))


def with_separate_epilogue(
    launch: Callable[..., None], x: Tensor, w: Tensor, out: Output, problem: Problem
) -> None:
    """Run a launcher that can add only a bias, and leave the rest to the reduction's kernel."""
    plain = dataclasses.replace(problem, activation=None, phases=None)
    if problem.phases:
        sums = empty_partials(out.y, problem, 1, out.y.dtype)
        launch(x, w, Output(sums), plain)
        # The launch took the zeros that fill the phases for weights, and 0 * inf is a NaN.
        marks = empty_marks(x, marks_shape(problem, MARKED_CHANNELS))
        reduce_slices(sums, 1, epilogue_of(out, problem, marks), problem.groups)
        recompute(x, w, out, problem, Suspects(marks, MARKED_CHANNELS, "plain"))
    else:
        launch(x, w, Output(out.y, out.bias), plain)
        if (problem.activation or out.reads_more_than_bias) and out.y.numel():
            reduce_slices(out.y, 1, epilogue_of(out._replace(bias=None), problem))
