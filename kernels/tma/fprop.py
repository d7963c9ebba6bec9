"""The implicit GEMM with both operands fetched by the Tensor Memory Accelerator (TMA).

A tile's pixels are a *box*: a few images by a few rows by a few columns. At one filter tap, their
inputs are the same box, shifted. One instruction fetches it, and fills whatever lies outside the
tensor with zeros, which is the padding. No thread computes an address or a mask for an operand.

The descriptors see these tensors. With two parts, the low ones follow the high ones:

    x_desc  [parts * N, *size, groups * C]      y_desc  [N, *size, groups * K]
    w_desc  [taps, parts * groups * K, C], or in dgrad, perhaps [taps in reverse, C, K]

An iteration takes BLOCK.terms channels at one tap. persistent.py shares that main loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import ConvSizes
from triton_conv.kernels.common.epilogue import Epilogue, Pixels
from triton_conv.kernels.common.indexing import (
    count_pixels,
    divide,
    is_inside,
    ravel,
    split_tile_index,
    tap_shifts,
    unravel,
    window_starts,
)
from triton_conv.kernels.common.mma import (
    Accumulator,
    Operand,
    accumulate,
    new_accumulator,
    unscaled,
)
from triton_conv.kernels.common.split_k import OutputTile, store_tile
from triton_conv.kernels.common.workarounds import as_bound


class ZeroTaps(NamedTuple):
    """The taps of zeros with which a transposed layer's shorter phases were filled."""

    channels: int  # output channels of one phase
    phases: tuple[int, ...]  # along each axis
    full: tuple[int, ...]  # along each axis, the phases from this one on have a zero as first tap


class TmaLoop(NamedTuple):
    """This rung's `MainLoop`, and its `LOOP`."""

    slices: int
    iterations: int  # of each slice
    stages: int | None  # of the pipeline. None leaves them to the launch's `num_stages`
    images: int  # of a box
    box: tuple[int, ...]  # and its rows and columns in each of them
    flipped: bool  # the weight is a transposed layer's own, so the loop reads its taps in reverse
    zero_taps: ZeroTaps | None  # if the loop skips those


class Corner(NamedTuple):
    """The first output pixel of a box. Each value is a scalar."""

    n: tl.tensor
    coords: tl.tuple


@triton.jit
def locate_box(
    index: tl.tensor, boxes: tl.tuple, sizes: ConvSizes,
    SHAPE: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> tuple[OutputTile, Corner]:  # fmt: skip
    """Find the tile with this number, in images that have so many `boxes` along each axis."""
    rest, group, first_k = split_tile_index(tl.cast(index, tl.int32), SHAPE, BLOCK.k)
    rest, slice_ = divide(rest, LOOP.slices)
    n_block, position = unravel(rest, boxes)

    first_n, corner, coords = n_block * LOOP.images, (), ()
    n, in_box = unravel(tl.arange(0, BLOCK.pixels), LOOP.box)  # each [PIXELS]
    exists = first_n + n < sizes.N
    for axis in tl.static_range(len(position)):
        corner += (position[axis] * LOOP.box[axis],)
        coords += (corner[axis] + in_box[axis],)
        exists &= coords[axis] < sizes.output[axis]
    pixels = Pixels(first_n + n, coords, exists)
    pixel_index = ravel(pixels.n, coords, sizes.output)
    return OutputTile(pixels, pixel_index, group, first_k, slice_), Corner(first_n, corner)


@triton.jit
def in_strides(position: tl.tensor, AXIS: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the whole strides that lie before this position, and the pixels that are left over."""
    # `divide` takes no negative number, so move past the padding and back again.
    PAST: tl.constexpr = SHAPE.padding[AXIS] if SHAPE.padding[AXIS] > 0 else 0
    strides, left = divide(position + PAST * SHAPE.stride[AXIS], SHAPE.stride[AXIS])
    return strides - PAST, left


@triton.jit
def load_box(
    x_desc: tl.tensor_descriptor, n: tl.tensor, starts: tl.tuple, shifts: tl.tuple, c: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the input box for one filter tap as [PIXELS, C], from image `n` and channel `c` on.

    A stride along W is folded into the channel axis, because a tiled TMA load reads adjacent
    pixels. With a stride of 2, the descriptor sees half as many columns, each with the channels of
    two pixels. Column w is then column w // 2, with its channels starting at (w % 2) * C.

    A stride down an image can get an axis of its own: row h is then at (h // 2, h % 2), and the box
    is flat along the second of these. Otherwise a box is flat along any outer axis with a stride.
    """
    LAST: tl.constexpr = len(starts) - 1
    AXES: tl.constexpr = len(x_desc.block_shape)
    corner, column = (n,), starts[LAST] + shifts[LAST]
    for axis in tl.static_range(LAST):
        corner += (starts[axis] + shifts[axis],)
    if len(starts) + 2 < AXES:
        corner = (n,) + in_strides(starts[0] + shifts[0], 0, SHAPE)
    if SHAPE.stride[LAST] > 1:
        column, pixel = in_strides(column, LAST, SHAPE)
        c += pixel * SHAPE.pitch
    box = x_desc.load(corner + (column, c))
    return box.reshape(box.numel // box.shape[AXES - 1], box.shape[AXES - 1])


@triton.jit
def load_filter_block(
    w_desc: tl.tensor_descriptor, tap: tl.tensor, k: tl.tensor, c: tl.tensor,
    SHAPE: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [C, K] of the weight at one tap. The MMA reads it either way round, so `.T` is free."""
    if LOOP.flipped:
        return w_desc.load([SHAPE.taps - 1 - tap, c, k]).reshape(BLOCK.terms, BLOCK.k)
    else:
        return w_desc.load([tap, k, c]).reshape(BLOCK.k, BLOCK.terms).T


@triton.jit
def real_filter_size(k: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr) -> tl.tuple:
    """Return the size of output channel k's filter, without its leading taps of zeros."""
    ZEROS: tl.constexpr = LOOP.zero_taps
    _, phase = unravel(k // ZEROS.channels, ZEROS.phases)
    size = ()
    for axis in tl.static_range(len(phase)):
        size += (SHAPE.filter[axis] - (phase[axis] >= ZEROS.full[axis]).to(tl.int32),)
    return size


@triton.jit
def in_whole_filter(tap: tl.tensor, real_size: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """Turn a tap's number among the real taps into its number in the filter with the zeros."""
    _, coords = unravel(tap, real_size)
    whole = 0
    for axis in tl.static_range(len(real_size)):
        whole = whole * SHAPE.filter[axis] + (SHAPE.filter[axis] - real_size[axis]) + coords[axis]
    return whole


@triton.jit
def main_loop(
    x_desc: tl.tensor_descriptor, x_scales_ptr: tl.tensor, w_desc: tl.tensor_descriptor,
    tile: OutputTile, corner: Corner, sizes: ConvSizes,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> Accumulator:  # fmt: skip
    C_BLOCKS: tl.constexpr = SHAPE.C // BLOCK.terms
    box_starts, k = window_starts(corner.coords, SHAPE), tile.group * SHAPE.K + tile.first_k
    starts = window_starts(tile.pixels.coords, SHAPE)  # of each pixel, for its block scales
    if MMA.scaled:
        x_scales_ptr += ravel(tile.pixels.n, starts, sizes.input)[:, None]
    if LOOP.zero_taps is not None:
        real_size = real_filter_size(k, SHAPE, LOOP)
        real_taps = count_pixels(1, real_size).to(tl.int32)
        tl.assume(real_taps > 0)

    acc = new_accumulator(BLOCK.pixels, BLOCK.k, MMA)
    for i in tl.range(
        LOOP.iterations if LOOP.zero_taps is None else as_bound(real_taps * C_BLOCKS),
        num_stages=LOOP.stages,
    ):
        tap, c_block = divide(tile.slice * LOOP.iterations + i, C_BLOCKS)
        if LOOP.zero_taps is not None:
            tap = in_whole_filter(tap, real_size, SHAPE)
        shifts, c = tap_shifts(tap, SHAPE), c_block * BLOCK.terms
        channel = tile.group * SHAPE.C + c

        x = load_box(x_desc, corner.n, box_starts, shifts, channel, SHAPE)
        w = load_filter_block(w_desc, tap, k, c, SHAPE, BLOCK, LOOP)
        x_low, w_low, scale = x, w, tl.full((1, 1), 1, tl.float32)  # unread unless replaced below
        if MMA.scaled:  # the threads load these themselves, so the padding needs a mask
            plane = channel // BLOCK.terms * count_pixels(sizes.N, sizes.input)
            inside = is_inside(tile.pixels.exists[:, None], starts, shifts, sizes.input, SHAPE)
            scale = tl.load(x_scales_ptr + (plane + ravel(0, shifts, sizes.input)), inside, 0.0)
        if MMA.parts == 2:
            x_low = load_box(x_desc, sizes.N + corner.n, box_starts, shifts, channel, SHAPE)
            low_k = k + SHAPE.groups * SHAPE.K
            w_low = load_filter_block(w_desc, tap, low_k, c, SHAPE, BLOCK, LOOP)
        acc = accumulate(acc, Operand(x, x_low, scale), unscaled(w, w_low), MMA)
    return acc


@triton.jit
def tma_kernel(
    x_desc: tl.tensor_descriptor, x_scales_ptr: tl.tensor,
    w_desc: tl.tensor_descriptor, w_scales_ptr: tl.tensor,
    sizes: ConvSizes, boxes: tl.tuple, epilogue: Epilogue,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one tile in each program. This kernel takes block scales and split-K."""
    tile, corner = locate_box(tl.program_id(0), boxes, sizes, SHAPE, BLOCK, LOOP)
    acc = main_loop(x_desc, x_scales_ptr, w_desc, tile, corner, sizes, SHAPE, MMA, BLOCK, LOOP)
    store_tile(acc, w_scales_ptr, tile, sizes, epilogue, SHAPE, MMA, LOOP)
