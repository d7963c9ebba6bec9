"""The guard of wgrad: check each tile of `dw`, and sum it again if it falls short.

The rule is that of the forward pass. An element stands if it is finite, and if it reaches its error
floor, or else a few of its terms do. A tile's sum is long, so it is recomputed in split-K slices.
Each slice's program makes the same check, and a second launch adds the slices up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import (
    ConvSizes,
    TensorView,
    shape_of,
    sizes_of,
    varying,
    view_of,
)
from triton_conv.kernels.common.indexing import (
    count_pixels,
    divide,
    is_inside,
    offset_of,
    tap_shifts,
    unravel,
    window_starts,
)
from triton_conv.kernels.common.launching import compiles_for_mma_sync, count_sms, warps_that_fit
from triton_conv.kernels.common.mma import mma_in_registers
from triton_conv.kernels.common.workarounds import gather, zeros
from triton_conv.kernels.guard.loops import (
    Operands,
    Terms,
    product_of_parts,
    sum_non_finite_tile,
    sum_tile,
    terms_reach,
)
from triton_conv.kernels.guard.tiles import ITERATION_TERMS, GuardLoop, index_for

Tensor = torch.Tensor
ROWS, MOST_COLUMNS = 64, 64  # of a tile, which is [taps, K]
MOST_SLICES, LEAST_SLICE = 128, 8  # a slice takes at least so many iterations
LEAST_CHECK = tl.constexpr(4)  # iterations
SPREAD = 2**20 + 7  # iterations. It is prime, so the check's first few lie far apart
# The accuracy contract limits errors beside the gradient itself, which is far less than the sum of
# its terms' magnitudes. A transform's floors are usually about as large as the gradient. If they
# are QUIET times as large, a huge value that reaches no element may have raised them. A check that
# went on long enough would still pass, so it gets only QUIET_ITERATIONS * sqrt(pixels). Ordinary
# data needs far fewer, and the rest is recomputed.
QUIET, QUIET_ITERATIONS = tl.constexpr(6.0), tl.constexpr(0.25)


class Floors(NamedTuple):
    """`function(source, group, k, c, pixels, SHAPE, LOOP)` gives error floors inside the kernel."""

    source: object  # a tensor, or a record of them
    function: triton.JITFunction | None
    is_transform: tl.constexpr = tl.constexpr(False)


class WgradTile(NamedTuple):
    operands: Operands
    sizes: ConvSizes
    taps: tl.tensor  # [TERMS] the offset of each one's input within a window
    shifts: tl.tuple  # each [1, TERMS]
    has_row: tl.tensor  # [TERMS]
    channels: tl.tensor  # [K] the offset of each one's `dy`
    has_channel: tl.tensor  # [K]


@triton.jit
def load_pixels_of_tile(
    tile: WgradTile, i: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr
) -> tl.tuple:
    """Load [TERMS, PIXELS] of the input's patches, and [PIXELS, K] of `dy`."""
    operands = tile.operands
    N, input_size, output_size = tile.sizes.N, tile.sizes.input, tile.sizes.output
    n, coords = unravel(i.to(LOOP.index) * LOOP.terms + tl.arange(0, LOOP.terms), output_size)
    starts, exists = window_starts(coords, SHAPE), (n < N)[:, None]
    windows = n * operands.x.strides[0] + offset_of(starts, operands.x.strides, LOOP.index)
    inside = is_inside(exists & tile.has_row[None, :], starts, tile.shifts, input_size, SHAPE)
    x = gather(operands.x.ptr + windows, tile.taps, inside, LOOP.along_rows)
    pixels = n * operands.w.strides[0] + offset_of(coords, operands.w.strides, LOOP.index)
    dy_exists = exists & tile.has_channel[None, :]
    dy = gather(operands.w.ptr + pixels, tile.channels, dy_exists, LOOP.along_rows)
    return Terms(x.T, dy, exists.T, dy_exists)


@triton.jit
def locate_elements(
    index: tl.tensor, dw_strides: tl.tuple, SHAPE: tl.constexpr, LOOP: tl.constexpr
) -> tl.tuple:
    """Return a tile's group, its c and filter tap, its k, which rows exist, and their offsets."""
    rest, rsc_block = divide(index, (SHAPE.reduction + LOOP.rows - 1) // LOOP.rows)
    group, k_block = divide(rest, (SHAPE.K + LOOP.columns - 1) // LOOP.columns)
    rsc = rsc_block * LOOP.rows + tl.arange(0, LOOP.rows)  # [TERMS]
    k = k_block * LOOP.columns + tl.arange(0, LOOP.columns)  # [K]
    if LOOP.channels_fastest:
        tap, c = divide(rsc, SHAPE.C)
    else:
        c, tap = divide(rsc, SHAPE.taps)
    of_rsc = c.to(tl.int64) * dw_strides[1] + offset_of(unravel(tap, SHAPE.filter)[1], dw_strides)
    offsets = of_rsc[:, None] + (group * SHAPE.K + k).to(tl.int64)[None, :] * dw_strides[0]
    return group, c, tap, k, rsc < SHAPE.reduction, offsets


@triton.jit
def slice_offsets(
    slice_: tl.tensor, index: tl.tensor, tiles: tl.tensor, LOOP: tl.constexpr
) -> tl.tensor:
    """Return the offsets in a workspace of [slices, tiles, TERMS, K]."""
    within_tile = (
        tl.arange(0, LOOP.rows)[:, None] * LOOP.columns + tl.arange(0, LOOP.columns)[None, :]
    )
    return (slice_ * tiles + index) * (LOOP.rows * LOOP.columns) + within_tile


@triton.jit(do_not_specialize=["tiles", "slices"])
def guard_wgrad_kernel(
    operands: Operands, gradient: TensorView, floors: Floors,
    slices_ptr: tl.tensor, flags_ptr: tl.tensor,  # with one slice, neither is needed
    sizes: ConvSizes, tiles: tl.tensor, slices: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    dw_ptr = gradient.ptr
    slice_, index = divide(tl.program_id(0), tiles)
    group, c, tap, k, has_row, offsets = locate_elements(index, gradient.strides, SHAPE, LOOP)
    exists, pixels = has_row[:, None] & (k < SHAPE.K)[None, :], count_pixels(sizes.N, sizes.output)
    if floors.function is None:
        is_doubted = tl.sum(tl.load(dw_ptr + offsets, exists, 0.0).to(tl.float32) * 0.0) != 0
    else:
        real_k, real_c = tl.minimum(k, SHAPE.K - 1), tl.where(has_row, c, 0)
        floor = floors.function(
            floors.source, group, real_k[None, :], real_c[:, None], pixels, SHAPE, LOOP
        )
        is_doubted = tl.max(floor) != 0
    if not is_doubted:
        if flags_ptr is not None:
            tl.store(flags_ptr + index, 0)
        return

    iterations = tl.cdiv(pixels, LOOP.terms).to(tl.int32)
    taps = (group * SHAPE.C + c).to(LOOP.index) * operands.x.strides[1]
    taps += offset_of(tap_shifts(tap, SHAPE), operands.x.strides, LOOP.index)
    channels = (group * SHAPE.K + k).to(LOOP.index) * operands.w.strides[1]
    shifts = tap_shifts(tap[None, :], SHAPE)
    tile = WgradTile(operands, sizes, taps, shifts, has_row, channels, k < SHAPE.K)

    non_finite, falls_short = is_doubted, is_doubted
    if floors.function is not None:
        floor, dw = tl.where(exists, floor, 0.0), tl.abs(tl.load(dw_ptr + offsets, exists, 0.0))
        non_finite = tl.sum(dw * 0.0) != 0
        # Every slice makes the check, so it may take no longer than a part of one slice.
        most = tl.maximum(iterations // slices // 2, LEAST_CHECK)
        if floors.is_transform:
            usual = (tl.sqrt(pixels.to(tl.float32)) * QUIET_ITERATIONS).to(tl.int32) + 2
            is_quiet = tl.max((tl.sum(floor, 0) > tl.sum(dw, 0) * QUIET).to(tl.int32)) != 0
            most = tl.where(is_quiet, usual, tl.maximum(most, usual))
        else:  # an element is itself a lower bound on its terms
            floor = tl.where(dw >= floor, 0.0, floor)
        is_right = terms_reach(
            floor, has_row, load_pixels_of_tile, tile, iterations, most, SHAPE, LOOP
        )
        falls_short = tl.min(is_right.to(tl.int32)) == 0

    if flags_ptr is not None:
        tl.store(flags_ptr + index, (non_finite | falls_short).to(tl.int32))
    if non_finite | falls_short:
        length = tl.cdiv(iterations, slices)
        first, end = slice_ * length, tl.minimum(slice_ * length + length, iterations)
        acc = zeros(LOOP.rows, LOOP.columns)
        if floors.function is not None and not non_finite:
            acc = sum_tile(product_of_parts, load_pixels_of_tile, tile, first, end, SHAPE, LOOP)
            non_finite = tl.sum(acc * 0.0) != 0
        if non_finite:
            acc = sum_non_finite_tile(exists, load_pixels_of_tile, tile, first, end, SHAPE, LOOP)
        if slices_ptr is None:
            tl.store(dw_ptr + offsets, acc, mask=exists)
        else:
            tl.store(slices_ptr + slice_offsets(slice_, index, tiles, LOOP), acc)


@triton.jit(do_not_specialize=["slices"])
def replace_wgrad_kernel(
    slices_ptr: tl.tensor, flags_ptr: tl.tensor, dw_ptr: tl.tensor, dw_strides: tl.tuple,
    slices: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    index, tiles = tl.program_id(0), tl.num_programs(0)
    if tl.load(flags_ptr + index) != 0:
        acc, slice_ = zeros(LOOP.rows, LOOP.columns), 0
        while slice_ < slices:
            acc += tl.load(slices_ptr + slice_offsets(slice_, index, tiles, LOOP))
            slice_ += 1
        _, _, _, k, has_row, offsets = locate_elements(index, dw_strides, SHAPE, LOOP)
        tl.store(dw_ptr + offsets, acc, mask=has_row[:, None] & (k < SHAPE.K)[None, :])


def guard_wgrad(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, floors: Floors | None = None
) -> None:
    """Mend `dw` in place. With no `floors`, only a tile that is not finite is summed again."""
    shape = shape_of(problem)
    widest = MOST_COLUMNS // 2 if compiles_for_mma_sync() else MOST_COLUMNS  # or it would spill
    columns = min(max(next_power_of_2(shape.K), 16), widest)
    loop = GuardLoop(
        ROWS, columns, iterations=0, is_long=True,  # the iterations are known only at run time
        mma=mma_in_registers(problem), index=index_for(x, dy, problem=problem), spread=SPREAD,
        channels_fastest=x.stride(1) == 1, along_rows=x.stride(1) != 1 or problem.C == 1,
    )  # fmt: skip
    tiles = shape.groups * cdiv(shape.K, columns) * cdiv(shape.reduction, ROWS)
    wanted = 4 * count_sms(x.device) // tiles
    room = problem.workspace_bytes // 8 // (4 * tiles * ROWS * columns)
    longest = problem.pixels // (LEAST_SLICE * ITERATION_TERMS)
    slices = max(min(wanted, room, longest, MOST_SLICES), 1)

    partials = flags = None
    if slices > 1:
        partials = x.new_empty((slices, tiles, ROWS, columns), dtype=torch.float32)
        flags = x.new_empty(tiles, dtype=torch.int32)
    guard_wgrad_kernel[(slices * tiles,)](
        Operands(view_of(x), view_of(dy)), TensorView(dw, varying(*dw.stride())),
        floors or Floors(None, None), partials, flags, sizes_of(problem), tiles, slices,
        shape, loop, num_warps=warps_that_fit(4), num_stages=1,
    )  # fmt: skip
    if slices > 1:
        replace_wgrad_kernel[(tiles,)](
            partials, flags, dw, varying(*dw.stride()), slices, SHAPE=shape, LOOP=loop
        )
