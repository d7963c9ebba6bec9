"""The guard of a weight's gradient: check each tile of `dw`, and sum it again if it falls short.

The rule is that of the forward pass. An element stands if it is finite, and if it reaches its error
floor, or else a few of its terms do. A tile's sum is long, so it is recomputed in split-K slices.
Each slice's program makes the same check, and a second launch adds the slices up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import count, divide, offset_of, unravel
from triton_conv.kernels.common.launching import (
    compiles_for_mma_sync,
    count_multiprocessors,
    strides_of,
    varying,
    warps_that_fit,
)
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.common.windows import (
    extents_of,
    is_inside,
    layer_of,
    shifts_of,
    window_starts,
)
from triton_conv.kernels.guard.sums import (
    Blocks,
    Operands,
    product_of_parts,
    sum_non_finite_tile,
    sum_tile,
    terms_reach,
    zero_tile,
)
from triton_conv.kernels.guard.tiles import STEP_TERMS, Walk, index_for

Tensor = torch.Tensor
ROWS, MOST_COLUMNS = 64, 64  # of a tile, which is [taps, K]
MOST_SLICES, LEAST_SLICE = 128, 8  # a slice takes at least so many steps
LEAST_CHECK = tl.constexpr(4)  # steps
SPREAD = 2**20 + 7  # a prime number of steps, so that the check's first few lie far apart
# The accuracy contract limits errors beside the gradient itself, which is far less than the sum of
# its terms' magnitudes. A transform's floors are usually about as large as the gradient. If they
# are QUIET times as large, a huge value that reaches no element may have raised them. A check that
# went on long enough would still pass, so it gets only QUIET_STEPS * sqrt(pixels) steps. Ordinary
# data needs far fewer, and the rest is recomputed.
QUIET, QUIET_STEPS = tl.constexpr(6.0), tl.constexpr(0.25)


class Floors(NamedTuple):
    """`function(source, group, k, c, pixels, LAYER, WALK)` gives error floors inside the kernel."""

    function: triton.JITFunction
    source: object  # a tensor, or a tuple of them
    is_transform: bool = False


class GradientTile(NamedTuple):
    operands: tl.tuple
    extents: tl.tuple
    taps: tl.tensor  # [TAPS] the offset of each one's input within a window
    shifts: tl.tuple  # each [1, TAPS]
    has_tap: tl.tensor  # [TAPS]
    channels: tl.tensor  # [K] the offset of each one's `dy`
    has_channel: tl.tensor  # [K]


@triton.jit
def load_pixels_of_tile(
    tile: tl.tuple, step: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    """[TAPS, PIXELS] of the input's patches, and [PIXELS, K] of `dy`."""
    operands = tile.operands
    N, input_size, output_size = tile.extents
    n, places = unravel(step.to(WALK.index) * WALK.terms + tl.arange(0, WALK.terms), output_size)
    starts, exists = window_starts(places, LAYER), (n < N)[:, None]
    windows = n * operands.x_strides[0] + offset_of(starts, operands.x_strides, WALK.index)
    inside = is_inside(exists & tile.has_tap[None, :], starts, tile.shifts, input_size, LAYER)
    x = gather(operands.x + windows, tile.taps, inside, WALK.along_rows)
    pixels = n * operands.w_strides[0] + offset_of(places, operands.w_strides, WALK.index)
    dy_exists = exists & tile.has_channel[None, :]
    dy = gather(operands.w + pixels, tile.channels, dy_exists, WALK.along_rows)
    return Blocks(x.T, dy, exists.T, dy_exists)


@triton.jit
def locate_elements(
    index: tl.tensor, dw_strides: tl.tuple, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    """A tile's input channels and filter taps, its output channels, and its offsets in `dw`."""
    rest, tap_block = divide(index, (LAYER.taps + WALK.rows - 1) // WALK.rows)
    group, k_block = divide(rest, (LAYER.K + WALK.columns - 1) // WALK.columns)
    tap = tap_block * WALK.rows + tl.arange(0, WALK.rows)  # [TAPS]
    k = k_block * WALK.columns + tl.arange(0, WALK.columns)  # [K]
    if WALK.channels_fastest:
        place, c = divide(tap, LAYER.C)
    else:
        c, place = divide(tap, LAYER.taps // LAYER.C)
    of_tap = c.to(tl.int64) * dw_strides[1] + offset_of(unravel(place, LAYER.filter)[1], dw_strides)
    offsets = of_tap[:, None] + (group * LAYER.K + k).to(tl.int64)[None, :] * dw_strides[0]
    return group, c, place, k, tap < LAYER.taps, offsets


@triton.jit
def slice_offsets(
    slice_: tl.tensor, index: tl.tensor, tiles: tl.tensor, WALK: tl.constexpr
) -> tl.tensor:
    """In a workspace of [slices, tiles, TAPS, K]."""
    within_tile = (
        tl.arange(0, WALK.rows)[:, None] * WALK.columns + tl.arange(0, WALK.columns)[None, :]
    )
    return (slice_ * tiles + index) * (WALK.rows * WALK.columns) + within_tile


@triton.jit(do_not_specialize=["tiles", "slices"])
def guard_gradient_kernel(
    operands: tl.tuple, dw_ptr: tl.tensor, dw_strides: tl.tuple, source: tl.tensor,
    slices_ptr: tl.tensor, flags_ptr: tl.tensor,  # with one slice, neither is needed
    extents: tl.tuple, tiles: tl.tensor, slices: tl.tensor,
    FLOORS: tl.constexpr, IS_TRANSFORM: tl.constexpr, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    slice_, index = divide(tl.program_id(0), tiles)
    group, c, place, k, has_tap, offsets = locate_elements(index, dw_strides, LAYER, WALK)
    exists, pixels = has_tap[:, None] & (k < LAYER.K)[None, :], count(extents[0], extents[2])
    if FLOORS is None:
        is_doubted = tl.sum(tl.load(dw_ptr + offsets, exists, 0.0).to(tl.float32) * 0.0) != 0
    else:
        real_k, real_c = tl.minimum(k, LAYER.K - 1), tl.where(has_tap, c, 0)
        floor = FLOORS(source, group, real_k[None, :], real_c[:, None], pixels, LAYER, WALK)
        is_doubted = tl.max(floor) != 0
    if not is_doubted:
        if flags_ptr is not None:
            tl.store(flags_ptr + index, 0)
        return

    steps = tl.cdiv(pixels, WALK.terms).to(tl.int32)
    taps = (group * LAYER.C + c).to(WALK.index) * operands.x_strides[1]
    taps += offset_of(shifts_of(place, LAYER), operands.x_strides, WALK.index)
    channels = (group * LAYER.K + k).to(WALK.index) * operands.w_strides[1]
    shifts = shifts_of(place[None, :], LAYER)
    tile = GradientTile(operands, extents, taps, shifts, has_tap, channels, k < LAYER.K)

    non_finite, falls_short = is_doubted, is_doubted
    if FLOORS is not None:
        floor, dw = tl.where(exists, floor, 0.0), tl.abs(tl.load(dw_ptr + offsets, exists, 0.0))
        non_finite = tl.sum(dw * 0.0) != 0
        # Every slice makes the check, so it may take no longer than a part of one slice.
        most_steps = tl.maximum(steps // slices // 2, LEAST_CHECK)
        if IS_TRANSFORM:
            usual_steps = (tl.sqrt(pixels.to(tl.float32)) * QUIET_STEPS).to(tl.int32) + 2
            is_quiet = tl.max((tl.sum(floor, 0) > tl.sum(dw, 0) * QUIET).to(tl.int32)) != 0
            most_steps = tl.where(is_quiet, usual_steps, tl.maximum(most_steps, usual_steps))
        else:  # an element is itself a lower bound on its terms
            floor = tl.where(dw >= floor, 0.0, floor)
        is_right = terms_reach(
            floor, has_tap, load_pixels_of_tile, tile, steps, most_steps, LAYER, WALK
        )
        falls_short = tl.min(is_right.to(tl.int32)) == 0

    if flags_ptr is not None:
        tl.store(flags_ptr + index, (non_finite | falls_short).to(tl.int32))
    if non_finite | falls_short:
        length = tl.cdiv(steps, slices)
        first, end = slice_ * length, tl.minimum(slice_ * length + length, steps)
        acc = zero_tile(WALK.rows, WALK.columns)
        if FLOORS is not None and not non_finite:
            acc = sum_tile(product_of_parts, load_pixels_of_tile, tile, first, end, LAYER, WALK)
            non_finite = tl.sum(acc * 0.0) != 0
        if non_finite:
            acc = sum_non_finite_tile(exists, load_pixels_of_tile, tile, first, end, LAYER, WALK)
        if slices_ptr is None:
            tl.store(dw_ptr + offsets, acc, mask=exists)
        else:
            tl.store(slices_ptr + slice_offsets(slice_, index, tiles, WALK), acc)


@triton.jit(do_not_specialize=["slices"])
def replace_gradient_kernel(
    slices_ptr: tl.tensor, flags_ptr: tl.tensor, dw_ptr: tl.tensor, dw_strides: tl.tuple,
    slices: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    index, tiles = tl.program_id(0), tl.num_programs(0)
    if tl.load(flags_ptr + index) != 0:
        acc, slice_ = zero_tile(WALK.rows, WALK.columns), 0
        while slice_ < slices:
            acc += tl.load(slices_ptr + slice_offsets(slice_, index, tiles, WALK))
            slice_ += 1
        _, _, _, k, has_tap, offsets = locate_elements(index, dw_strides, LAYER, WALK)
        tl.store(dw_ptr + offsets, acc, mask=has_tap[:, None] & (k < LAYER.K)[None, :])


def guard_gradient(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, floors: Floors | None = None
) -> None:
    """Mend `dw` in place. With no `floors`, only a tile that is not finite is summed again."""
    layer = layer_of(problem, problem.C // problem.groups)
    widest = MOST_COLUMNS // 2 if compiles_for_mma_sync() else MOST_COLUMNS  # or it would spill
    columns = min(max(next_power_of_2(layer.K), 16), widest)
    walk = Walk(
        ROWS, columns, steps=0, is_long=True,  # the steps are known only at run time
        two_parts=has_two_parts(problem), index=index_for(x, dy, problem=problem), spread=SPREAD,
        channels_fastest=x.stride(1) == 1, along_rows=x.stride(1) != 1 or problem.C == 1,
    )  # fmt: skip
    tiles = layer.groups * cdiv(layer.K, columns) * cdiv(layer.taps, ROWS)
    wanted = 4 * count_multiprocessors(x.device) // tiles
    room = problem.workspace_bytes // 8 // (4 * tiles * ROWS * columns)
    longest = problem.pixels // (LEAST_SLICE * STEP_TERMS)
    slices = max(min(wanted, room, longest, MOST_SLICES), 1)

    sums = flags = None
    if slices > 1:
        sums = x.new_empty((slices, tiles, ROWS, columns), dtype=torch.float32)
        flags = x.new_empty(tiles, dtype=torch.int32)
    function, source, is_transform = floors or (None, None, False)
    guard_gradient_kernel[(slices * tiles,)](
        Operands(x, dy, strides_of(x), strides_of(dy)), dw, varying(*dw.stride()), source,
        sums, flags, extents_of(problem), tiles, slices,
        FLOORS=function, IS_TRANSFORM=is_transform, LAYER=layer, WALK=walk,
        num_warps=warps_that_fit(4), num_stages=1,
    )  # fmt: skip
    if slices > 1:
        replace_gradient_kernel[(tiles,)](
            sums, flags, dw, varying(*dw.stride()), slices, LAYER=layer, WALK=walk
        )
