"""The implicit GEMM over split operands.

    x * w = x_high * w_high + (x_high * w_low + x_low * w_high) / 2048

The fourth product, of the two low parts, lies below fp32's precision and is left out.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import magnitude, scales
from triton_conv.kernels.common.indices import count, divide, ravel, unravel
from triton_conv.kernels.common.launching import IN_INTERPRETER
from triton_conv.kernels.common.output import finish_tile
from triton_conv.kernels.common.split import (
    LOW_SCALE,
    floor_of_a_term,
    high_and_low,
    least_nonzero,
    underflows,
)
from triton_conv.kernels.common.suspects import marks_of
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts
from triton_conv.kernels.tensor_core.split import LEAST_PLAIN, PEAK_EXPONENT


@triton.jit
def fma_here(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`tl.fma`, as an instruction that the compiler may not put off past the next `tl.dot`."""
    if IN_INTERPRETER:
        return tl.fma(a, b, c)
    else:
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, is_pure=False, pack=1
        )


@triton.jit
def add_split_product(
    sums: tl.tuple, x_high: tl.tensor, x_low: tl.tensor, w_high: tl.tensor, w_low: tl.tensor,
    scale: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """`sums` are the running sum, the step before's high * high, and that step's scale.

    A tensor core truncates when it adds, so a long sum inside it drifts towards zero. Each step's
    products start from nothing instead, and are added outside, which rounds to nearest. In this
    order, each addition is done while the tensor cores work on another product.
    """
    acc, main, main_scale = sums
    cross = tl.dot(x_low, w_high)
    acc = fma_here(main, main_scale, acc)
    cross = tl.dot(x_high, w_low, cross)
    main, main_scale = tl.dot(x_high, w_high), scale.broadcast_to(acc.shape)
    return tl.fma(cross, main_scale * (1 / LOW_SCALE), acc), main, main_scale


@triton.jit
def note_scale(seen: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """Keep each pixel's largest scale by magnitude, and its lowest by value: [PIXELS, 1]."""
    largest, lowest = seen
    return tl.maximum(largest, tl.abs(scale)), tl.minimum(lowest, scale)


@triton.jit
def split_in_loop(block: tl.tensor, least: tl.tensor) -> tl.tuple:
    """The parts of a block of fp32 values, each row's scale, and `least` with this block in it.

    A thread holds four neighbouring values, and keeps their least, so threads need not meet for it.
    """
    peak = tl.max(magnitude(block), 1, keep_dims=True)
    shrink, scale = scales(peak, PEAK_EXPONENT)
    high, low = high_and_low(block * shrink)
    keys = least_nonzero(block).reshape(block.shape[0], block.shape[1] // 4, 4)
    return high, low, tl.where(peak == 0, 0.0, scale), tl.minimum(least, tl.min(keys, 2))


@triton.jit
def with_underflow(seen: tl.tuple, least: tl.tensor) -> tl.tuple:
    """After `split_in_loop`: a negative scale for each pixel that may have lost bits."""
    largest, least = seen[0], tl.min(least, 1, keep_dims=True).to(tl.float32, bitcast=True)
    is_lossy = underflows(least / largest) | (largest < LEAST_PLAIN)
    return largest, tl.where(is_lossy, -largest, 0.0)


@triton.jit
def marks_of_split_product(
    acc: tl.tensor, seen: tl.tuple, filter_scales: tl.tensor,
    TAPS: tl.constexpr, TWO_PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A pixel has an error floor if a scale in its window, or that of a filter, is negative.

    `acc` is still in units of the filters' scales. A filter of zeros makes no error.
    """
    largest, lowest = seen
    is_lossy = (lowest < 0) | (tl.min(filter_scales, 1, keep_dims=True) < 0)
    floor = tl.where(is_lossy, largest * (TAPS * floor_of_a_term(TWO_PARTS)), 0.0)  # [PIXELS, 1]
    sizes = tl.abs(acc) + tl.where(filter_scales == 0, float("inf"), 0.0)
    least = tl.min(sizes, 1, keep_dims=True)
    return marks_of(acc, tl.max(tl.where(least < floor, floor, 0.0), 1))


@triton.jit
def tensor_core_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor,  # [parts, N, *size, groups, C], [runs, N, *size]
    w_ptr: tl.tensor, w_scales_ptr: tl.tensor,  # [parts, groups * K, *filter, C], [groups * K]
    extents: tl.tuple, output: tl.tuple, marks_ptr: tl.tensor,
    LAYER: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    TWO_PARTS: tl.constexpr, SUM_OUTSIDE: tl.constexpr,
    SHARES: tl.constexpr, STEPS: tl.constexpr,  # of each share
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = LAYER.groups
    K: tl.constexpr = LAYER.K
    C: tl.constexpr = LAYER.C
    TAPS: tl.constexpr = LAYER.taps
    N, input_size, output_size = extents
    PIXELS, INPUTS = count(N, output_size).to(tl.int32), count(N, input_size)
    x_low_ptr, w_low_ptr = x_ptr + INPUTS * (GROUPS * C), w_ptr + GROUPS * K * TAPS

    program, k_blocks = tl.program_id(0), tl.cdiv(K, BLOCK_K)
    first_k = program % k_blocks * BLOCK_K
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    group = program // k_blocks % GROUPS
    pixel = program // k_blocks // GROUPS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    n, places = unravel(tl.minimum(pixel, PIXELS - 1), output_size)
    starts = window_starts(places, LAYER)
    corner = ravel(n, starts, input_size)[:, None]  # [PIXELS, 1] each window's first input pixel
    windows = (corner * GROUPS + group) * C
    channel = (group * K + k).to(tl.int64)  # [K]
    k_exists = (k < K) | (K % BLOCK_K == 0)
    filters = channel[None, :] * TAPS  # [1, K]

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    sums, seen = (acc, acc, acc), (tl.zeros((BLOCK_PIXELS, 1), tl.float32),) * 2
    least = least_nonzero(tl.zeros((BLOCK_PIXELS, BLOCK_TAPS // 4), tl.float32))
    share = tl.program_id(1) if SHARES > 1 else 0
    for step in range(STEPS):
        # Taps go in (r, s, c) order, so that each 8 of them are one 16-byte load.
        first = (share * STEPS + step) * BLOCK_TAPS
        tap = first + tl.arange(0, BLOCK_TAPS)
        shifts = shifts_of(tap[None, :] // C, LAYER)  # each [1, TAPS]
        x_offsets = windows + (ravel(0, shifts, input_size) * (GROUPS * C) + tap[None, :] % C)
        w_offsets = filters + tap[:, None]

        tap_exists = (tap < TAPS) | (TAPS == SHARES * STEPS * BLOCK_TAPS)
        x_mask = is_inside(tap_exists[None, :], starts, shifts, input_size, LAYER)
        w_mask = tap_exists[:, None] & k_exists[None, :]
        x_high = tl.load(x_ptr + x_offsets, mask=x_mask, other=0.0)  # [PIXELS, TAPS]
        w_high = tl.load(w_ptr + w_offsets, mask=w_mask, other=0.0)  # [TAPS, K]

        if x_scales_ptr is not None:  # the step is one run of one input pixel: fetch its scale
            place, c = divide(tl.cast(first, tl.int32), C)
            shift, run = shifts_of(place, LAYER), (group * C + c) // BLOCK_TAPS
            scales_ptr = x_scales_ptr + (run * INPUTS + ravel(0, shift, input_size))
            exists = (tl.full((1, 1), first, tl.int32) < TAPS) | (SHARES == 1)
            exists = is_inside(exists, starts, shift, input_size, LAYER)
            scale = tl.load(scales_ptr + corner, mask=exists, other=0.0)  # [PIXELS, 1]
            x_low = tl.load(x_low_ptr + x_offsets, mask=x_mask, other=0.0) if TWO_PARTS else None
        elif x_high.dtype == tl.float32:  # a narrow layer's step spans several pixels: split it now
            x_high, x_low, scale, least = split_in_loop(x_high, least)

        if w_scales_ptr is not None:
            seen = note_scale(seen, scale)
        if TWO_PARTS:
            w_low = tl.load(w_low_ptr + w_offsets, mask=w_mask, other=0.0)
            sums = add_split_product(sums, x_high, x_low, w_high, w_low, scale)
        elif w_scales_ptr is not None:
            acc = tl.fma(tl.dot(x_high, w_high), scale, acc)
        elif SUM_OUTSIDE:  # not `acc + dot`: Triton would fold that back into the dot
            acc = tl.fma(tl.dot(x_high, w_high), 1.0, acc)
        else:  # beside the 11 bits of a 16-bit result, a short sum's drift is small
            acc = tl.dot(x_high, w_high, acc)

    if TWO_PARTS:
        acc = fma_here(sums[1], sums[2], sums[0])
    if w_scales_ptr is not None:
        if x_scales_ptr is None:
            seen = with_underflow(seen, least)
        filter_scales = tl.load(w_scales_ptr + channel, mask=k_exists, other=0.0)[None, :]
        marks = marks_of_split_product(acc, seen, filter_scales, TAPS, TWO_PARTS)
        acc *= filter_scales
    else:
        marks = marks_of(acc)
    if marks_ptr is not None:
        plane = (program % (GROUPS * k_blocks)).to(tl.int64)
        tl.store(marks_ptr + (plane * SHARES + share) * PIXELS + pixel, marks, pixel < PIXELS)
    pixels = share * N + n, places, pixel < PIXELS
    finish_tile(acc, pixels, group, first_k, K, BLOCK_K, output, STORE, ACTIVATION)
