"""The implicit GEMM on tensor cores: y[pixel, k] = patches[pixel, rsc] @ filters[rsc, k].

split.py has made both operands NHWC, and fp32 ones into block-scaled fp16 parts. The reduction
index goes in (r, s, c) order, so that 8 neighbouring values of it are one 16-byte load.
common/mma.py has the arithmetic of each number format.

    x.parts  [parts, N, *size, groups, C]       x.scales  [groups * scale blocks, N, *size]
    w.parts  [parts, groups * K, *filter, C]    w.scales  [groups * K]
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import ConvSizes
from triton_conv.kernels.common.epilogue import Epilogue, Pixels
from triton_conv.kernels.common.indexing import (
    below,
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
    Operand,
    accumulate,
    load_parts,
    new_accumulator,
    with_lowest_scale,
)
from triton_conv.kernels.common.scaling import (
    AMAX_EXPONENT,
    SMALLEST_NORMAL,
    Split,
    amin_keys,
    fp16_parts,
    magnitude,
    scales_for,
)
from triton_conv.kernels.common.split_k import OutputTile, store_tile
from triton_conv.kernels.common.workarounds import zeros
from triton_conv.kernels.tensor_core.split import LEAST_AMAX


class Windows(NamedTuple):
    """Where the windows of a tile's pixels start in the input."""

    starts: tl.tuple  # along each axis, [PIXELS]
    pixel: tl.tensor  # [PIXELS, 1]: the same as a pixel's number in the batch
    offset: tl.tensor  # [PIXELS, 1]: and as an offset in `x.parts`


@triton.jit
def locate_tile(
    sizes: ConvSizes, SHAPE: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr
) -> tuple[OutputTile, Windows]:
    """Find this program's tile. Pixels past the end repeat the last one, and so need no mask."""
    pixel_block, group, first_k = split_tile_index(tl.program_id(0), SHAPE, BLOCK.k)
    pixel = pixel_block * BLOCK.pixels + tl.arange(0, BLOCK.pixels)
    PIXELS = count_pixels(sizes.N, sizes.output).to(tl.int32)
    n, coords = unravel(tl.minimum(pixel, PIXELS - 1), sizes.output)
    slice_ = tl.program_id(1) if LOOP.slices > 1 else 0
    tile = OutputTile(Pixels(n, coords, pixel < PIXELS), pixel, group, first_k, slice_)

    starts = window_starts(coords, SHAPE)
    corner = ravel(n, starts, sizes.input)[:, None]
    return tile, Windows(starts, corner, corner * SHAPE.pitch + group * SHAPE.C)


@triton.jit
def reduction_block(
    first: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return an iteration's [TERMS] reduction indices, and which of them exist."""
    rsc = first + tl.arange(0, BLOCK.terms)
    all_exist: tl.constexpr = SHAPE.reduction == LOOP.slices * LOOP.iterations * BLOCK.terms
    return rsc, (rsc < SHAPE.reduction) | all_exist  # if all do, the compiler removes the mask


@triton.jit
def load_patches(
    x: Split, windows: Windows, rsc: tl.tensor, exists: tl.tensor, sizes: ConvSizes,
    SHAPE: tl.constexpr, PARTS: tl.constexpr,
) -> Operand:  # fmt: skip
    """Gather [PIXELS, TERMS] of the input. The padding is masked, and loads as zeros."""
    shifts = tap_shifts(rsc[None, :] // SHAPE.C, SHAPE)  # each [1, TERMS]
    in_window = ravel(0, shifts, sizes.input) * SHAPE.pitch + rsc[None, :] % SHAPE.C
    mask = is_inside(exists[None, :], windows.starts, shifts, sizes.input, SHAPE)
    low_offset = count_pixels(sizes.N, sizes.input) * SHAPE.pitch
    return load_parts(x.parts, low_offset, windows.offset + in_window, mask, PARTS)


@triton.jit
def load_block_scales(
    x: Split, windows: Windows, group: tl.tensor, first: tl.tensor, sizes: ConvSizes,
    SHAPE: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [PIXELS, 1] scales. An iteration reads one scale block of one pixel in each window."""
    tap, c = divide(tl.cast(first, tl.int32), SHAPE.C)
    shifts, scale_block = tap_shifts(tap, SHAPE), (group * SHAPE.C + c) // BLOCK.terms
    offset = scale_block * count_pixels(sizes.N, sizes.input) + ravel(0, shifts, sizes.input)
    # Only the last of several slices can run past the reduction's end.
    exists = (tl.full((1, 1), first, tl.int32) < SHAPE.reduction) | (LOOP.slices == 1)
    mask = is_inside(exists, windows.starts, shifts, sizes.input, SHAPE)
    return tl.load(x.scales + offset + windows.pixel, mask=mask, other=0.0)


@triton.jit
def load_filters(
    w: Split, tile: OutputTile, rsc: tl.tensor, exists: tl.tensor,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr,
) -> Operand:  # fmt: skip
    """Load [TERMS, K] of the weight."""
    k = tile.first_k + tl.arange(0, BLOCK.k)
    offsets = (tile.group * SHAPE.K + k).to(tl.int64)[None, :] * SHAPE.reduction + rsc[:, None]
    mask = exists[:, None] & below(k, SHAPE.K)[None, :]
    return load_parts(w.parts, SHAPE.groups * SHAPE.K * SHAPE.reduction, offsets, mask, MMA.parts)


@triton.jit
def tensor_core_kernel(
    x: Split, w: Split, sizes: ConvSizes, epilogue: Epilogue,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one [PIXELS, K] tile of the output, over one split-K slice of the reduction."""
    tile, windows = locate_tile(sizes, SHAPE, BLOCK, LOOP)
    acc = new_accumulator(BLOCK.pixels, BLOCK.k, MMA)
    for i in range(LOOP.iterations):
        first = (tile.slice * LOOP.iterations + i) * BLOCK.terms
        rsc, exists = reduction_block(first, SHAPE, BLOCK, LOOP)
        patches = load_patches(x, windows, rsc, exists, sizes, SHAPE, MMA.parts)
        filters = load_filters(w, tile, rsc, exists, SHAPE, MMA, BLOCK)
        if MMA.scaled:
            scale = load_block_scales(x, windows, tile.group, first, sizes, SHAPE, BLOCK, LOOP)
            patches = Operand(patches.high, patches.low, scale)
        acc = accumulate(acc, patches, filters, MMA)
    store_tile(acc, w.scales, tile, sizes, epilogue, SHAPE, MMA, LOOP)


@triton.jit
def narrow_kernel(
    x: Split, w: Split, sizes: ConvSizes, epilogue: Epilogue,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a tile of an fp32 layer of at most 8 channels, where an iteration spans several pixels.

    No stored scale could serve such a block. So the input stays in fp32, and is split in the loop.
    """
    tile, windows = locate_tile(sizes, SHAPE, BLOCK, LOOP)
    acc = new_accumulator(BLOCK.pixels, BLOCK.k, MMA)
    # A thread holds four neighbouring values. It keeps their amin, so threads need not meet for it.
    # The key of a zero is the largest of all, so a minimum can start from it.
    amin = amin_keys(zeros(BLOCK.pixels, BLOCK.terms // 4))
    for i in range(LOOP.iterations):
        first = (tile.slice * LOOP.iterations + i) * BLOCK.terms
        rsc, exists = reduction_block(first, SHAPE, BLOCK, LOOP)
        block = load_patches(x, windows, rsc, exists, sizes, SHAPE, PARTS=1).high
        filters = load_filters(w, tile, rsc, exists, SHAPE, MMA, BLOCK)

        amax = tl.max(magnitude(block), 1, keep_dims=True)
        shrink, scale = scales_for(amax, AMAX_EXPONENT)
        parts, keys = fp16_parts(block * shrink), amin_keys(block)
        amin = tl.minimum(amin, tl.min(keys.reshape(BLOCK.pixels, BLOCK.terms // 4, 4), 2))
        patches = Operand(parts.high, parts.low, tl.where(amax == 0, 0.0, scale))
        acc = accumulate(acc, patches, filters, MMA)

    # The accumulator has kept each pixel's largest scale. Beside that, the amin shows whether the
    # pixel's window may have lost bits. As in split.py, a negative scale tells `store_tile` so.
    largest, least = acc.largest_scale, tl.min(amin, 1, keep_dims=True).to(tl.float32, bitcast=True)
    underflowed = (least / largest < SMALLEST_NORMAL) | (largest < LEAST_AMAX)
    acc = with_lowest_scale(acc, tl.where(underflowed, -largest, 0.0))
    store_tile(acc, w.scales, tile, sizes, epilogue, SHAPE, MMA, LOOP)
