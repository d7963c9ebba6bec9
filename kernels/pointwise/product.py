"""The implicit GEMM over the input as it lies in memory, in any layout.

TF32 has fp32's range, so no scale depends on the data, and a block can be split in registers:

    x * w = x_high * w_high + x_high * w_low + x_low * w_high

TF32 products run at half the speed of fp16 ones. That is a good trade where memory is the limit.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import (
    RAISED,
    raised_and_rounded,
    raised_halves,
    three_products,
)
from triton_conv.kernels.common.indices import count, divide, offset_of, times, unravel
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.output import finish_tile
from triton_conv.kernels.common.suspects import marks_of
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts


@triton.jit
def pointwise_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor,  # the weight is [parts, groups * K, taps]
    x_units: tl.tuple, extents: tl.tuple, output: tl.tuple, marks_ptr: tl.tensor,
    X_MULTIPLES: tl.constexpr, RUNS: tl.constexpr,  # what strides and sizes are multiples of
    LAYER: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    TWO_PARTS: tl.constexpr, SUM_OUTSIDE: tl.constexpr,
    PACKED: tl.constexpr,  # whether the weight is rounded or split already
    CHANNELS_FASTEST: tl.constexpr,  # in the weight's order of taps
    STEPS: tl.constexpr, UNROLL: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = LAYER.K
    C: tl.constexpr = LAYER.C
    TAPS: tl.constexpr = LAYER.taps
    N, input_size, output_units = extents
    strides, output_size = times(x_units, X_MULTIPLES), times(output_units, RUNS)

    rest, k_block = divide(tl.program_id(0).to(INDEX), (K + BLOCK_K - 1) // BLOCK_K)
    pixel_block, group = divide(rest, LAYER.groups)
    share, k = tl.program_id(1), k_block * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    pixel = pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    exists, k_exists = pixel < count(N, output_size).to(INDEX), (k < K) | (K % BLOCK_K == 0)

    n, places = unravel(pixel, output_size)
    starts = window_starts(places, LAYER)
    windows = x_ptr + (n * strides[0] + group * C * strides[1] + offset_of(starts, strides, INDEX))
    filters = w_ptr + (group * K + k)[None, :] * TAPS  # [1, K]

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=UNROLL):
        first = (share * STEPS + step) * BLOCK_TAPS
        tap = first + tl.arange(0, BLOCK_TAPS)  # [TAPS]
        if not CHANNELS_FASTEST:
            c, place = divide(tap, TAPS // C)
        elif C % BLOCK_TAPS and C < TAPS:
            place, c = divide(tap, C)
        else:  # the whole step is at one place of the filter, so one mask serves all its taps
            place = first // C
            c = tap - place * C
        shifts, tap_exists = shifts_of(place, LAYER), (tap < TAPS) | (TAPS % BLOCK_TAPS == 0)
        offsets = c.to(INDEX) * strides[1] + offset_of(shifts, strides, INDEX)
        if not CHANNELS_FASTEST:  # adjacent taps must not draw the threads away from the pixels
            offsets = tl.max_contiguous(offsets, 1)
        x_mask = is_inside(exists[:, None] & tap_exists[None, :], starts, shifts, input_size, LAYER)
        w_mask = tap_exists[:, None] & k_exists[None, :]
        x = gather(windows, offsets, x_mask, True)  # [PIXELS, TAPS]
        w = tl.load(filters + tap[:, None], mask=w_mask, other=0.0)  # [TAPS, K]

        if TWO_PARTS:
            if PACKED:
                w_low = tl.load(filters + LAYER.groups * K * TAPS + tap[:, None], w_mask, 0.0)
            else:
                w, w_low = raised_halves(w)
            acc = tl.fma(three_products(raised_halves(x), (w, w_low)), 1.0, acc)
        else:
            if x.dtype == tl.float32:
                x, w = raised_and_rounded(x), w if PACKED else raised_and_rounded(w)
            acc = tl.fma(tl.dot(x, w), 1.0, acc) if SUM_OUTSIDE else tl.dot(x, w, acc)

    if x_ptr.dtype.element_ty == tl.float32:
        acc *= 1 / RAISED**2
    if marks_ptr is not None:
        plane = (group * tl.cdiv(K, BLOCK_K) + k_block).to(tl.int64)
        marks_ptr += (plane * tl.num_programs(1) + share) * count(N, output_size)
        tl.store(marks_ptr + pixel, marks_of(acc), mask=exists)
    pixels = share * N + n, places, exists
    finish_tile(acc, pixels, group, k_block * BLOCK_K, K, BLOCK_K, output, STORE, ACTIVATION)


@triton.jit
def pack_kernel(
    w_ptr: tl.tensor, packed_ptr: tl.tensor,  # [parts, K, *filter, C]
    STRIDES: tl.constexpr, FILTER: tl.constexpr, C: tl.constexpr, COUNT: tl.constexpr,
    TWO_PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest, c = divide(index, C)
    k, places = unravel(rest, FILTER)
    w_ptr += k * STRIDES[0] + c * STRIDES[1] + offset_of(places, STRIDES)
    w = tl.load(w_ptr, mask=index < COUNT, other=0.0)
    if TWO_PARTS:
        w, low = raised_halves(w)
        tl.store(packed_ptr + COUNT + index, low, mask=index < COUNT)
    elif w.dtype == tl.float32:
        w = raised_and_rounded(w)
    tl.store(packed_ptr + index, w, mask=index < COUNT)
