"""The implicit GEMM over the input as it lies in memory, in any layout.

TF32 has fp32's range, so no scale depends on the data, and a block can be split in registers:

    x * w = x_high * w_high + x_high * w_low + x_low * w_high

TF32 MMAs run at half the speed of fp16 ones. That is a good trade where memory is the limit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import AlignedView, ConvSizes, in_pixels, strides_in
from triton_conv.kernels.common.epilogue import Epilogue, Pixels
from triton_conv.kernels.common.indexing import (
    below,
    count_pixels,
    divide,
    is_inside,
    offset_of,
    split_tile_index,
    tap_shifts,
    unravel,
    window_starts,
)
from triton_conv.kernels.common.mma import accumulate, in_registers, load_parts, new_accumulator
from triton_conv.kernels.common.split_k import OutputTile, store_tile
from triton_conv.kernels.common.workarounds import fills, gather


class Filters(NamedTuple):
    """The weight, as [parts, groups * K, reduction]."""

    ptr: tl.tensor
    packed: tl.constexpr  # `pack_kernel` has rounded or split it already
    channels_fastest: tl.constexpr  # the reduction goes in (r, s, c) order, and not (c, r, s)


@triton.jit
def tap_and_channel(
    first: tl.tensor, index: tl.tensor, CHANNELS_FASTEST: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Take apart a block of reduction indices that starts at `first`."""
    if not CHANNELS_FASTEST:
        c, tap = divide(index, SHAPE.taps)
    elif SHAPE.taps > 1 and not fills(index.numel, SHAPE.C):
        tap, c = divide(index, SHAPE.C)
    else:  # the whole block is at one tap, so one mask serves all of it
        tap = first // SHAPE.C
        c = index - tap * SHAPE.C
    return tap, c


@triton.jit
def pointwise_kernel(
    x: AlignedView, w: Filters, sizes: ConvSizes, epilogue: Epilogue,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr,  # `sizes` counts a row of the output in vectors
) -> None:  # fmt: skip
    strides, sizes = strides_in(x), ConvSizes(sizes.N, sizes.input, in_pixels(sizes.output, VECTOR))
    pixel_block, group, first_k = split_tile_index(tl.program_id(0).to(INDEX), SHAPE, BLOCK.k)
    slice_, k = tl.program_id(1), first_k + tl.arange(0, BLOCK.k)  # [K]
    pixel = pixel_block * BLOCK.pixels + tl.arange(0, BLOCK.pixels)  # [PIXELS]
    exists = pixel < count_pixels(sizes.N, sizes.output).to(INDEX)
    k_exists = below(k, SHAPE.K)

    n, coords = unravel(pixel, sizes.output)
    starts = window_starts(coords, SHAPE)
    windows = n * strides[0] + group * SHAPE.C * strides[1] + offset_of(starts, strides, INDEX)
    windows = x.ptr + windows  # [PIXELS]
    filters = w.ptr + (group * SHAPE.K + k)[None, :] * SHAPE.reduction  # [1, K]

    acc = new_accumulator(BLOCK.pixels, BLOCK.k, MMA)
    for i in tl.range(LOOP.iterations, loop_unroll_factor=LOOP.unroll):
        first = (slice_ * LOOP.iterations + i) * BLOCK.terms
        index = first + tl.arange(0, BLOCK.terms)  # [TERMS]
        in_range = below(index, SHAPE.reduction)
        tap, c = tap_and_channel(first, index, w.channels_fastest, SHAPE)
        shifts = tap_shifts(tap, SHAPE)
        offsets = c.to(INDEX) * strides[1] + offset_of(shifts, strides, INDEX)
        if not w.channels_fastest:  # adjacent taps must not draw the threads away from the pixels
            offsets = tl.max_contiguous(offsets, 1)
        x_mask = is_inside(exists[:, None] & in_range[None, :], starts, shifts, sizes.input, SHAPE)
        w_mask = in_range[:, None] & k_exists[None, :]

        patches = gather(windows, offsets, x_mask, True)  # [PIXELS, TERMS]
        if w.packed:  # [TERMS, K]
            LOW: tl.constexpr = SHAPE.groups * SHAPE.K * SHAPE.reduction
            weights = load_parts(filters, LOW, index[:, None], w_mask, MMA.parts)
        else:
            weights = in_registers(tl.load(filters + index[:, None], w_mask, 0.0), MMA)
        acc = accumulate(acc, in_registers(patches, MMA), weights, MMA)

    tile = OutputTile(Pixels(n, coords, exists), pixel, group, first_k, slice_)
    store_tile(acc, None, tile, sizes, epilogue, SHAPE, MMA, LOOP)


@triton.jit
def pack_kernel(
    w_ptr: tl.tensor, packed_ptr: tl.tensor,  # [parts, K, *filter, C], with COUNT in each part
    WEIGHT: tl.constexpr, COUNT: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest, c = divide(index, WEIGHT.C)
    k, tap = unravel(rest, WEIGHT.filter)
    w_ptr += k * WEIGHT.strides[0] + c * WEIGHT.strides[1] + offset_of(tap, WEIGHT.strides)
    w = in_registers(tl.load(w_ptr, mask=index < COUNT, other=0.0), MMA)
    if MMA.parts == 2:
        tl.store(packed_ptr + COUNT + index, w.low, mask=index < COUNT)
    tl.store(packed_ptr + index, w.high, mask=index < COUNT)
