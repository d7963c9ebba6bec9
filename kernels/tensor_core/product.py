"""The implicit GEMM over split operands.

    x * w = x_high * w_high + (x_high * w_low + x_low * w_high) / 2048

The fourth product, of the two low parts, lies below fp32's precision and is left out.
"""

import triton
import triton.language as tl

from triton_conv.kernels.floats import INFINITY
from triton_conv.kernels.indices import within
from triton_conv.kernels.layout import scatter
from triton_conv.kernels.tensor_core.split import LOW_SCALE, root_of_scale


@triton.jit
def tensor_core_kernel(
    x_ptr: tl.tensor, x_peaks_ptr: tl.tensor,  # [parts, N, H, W, GROUPS, C]
    w_ptr: tl.tensor, w_peaks_ptr: tl.tensor,  # [parts, GROUPS * K, R, S, C]
    bias_ptr: tl.tensor, y_ptr: tl.tensor, flag_ptr: tl.tensor,
    y_strides: tl.tuple, sizes: tl.tuple, top_padding: tl.int32,
    GROUPS: tl.constexpr, K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, LEFT_PADDING: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr,
    TWO_PARTS: tl.constexpr, SUM_OUTSIDE: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    N, H, W, P, Q = sizes
    PIXELS = N * P * Q
    TAPS: tl.constexpr = R * S * C
    x_low_ptr = x_ptr + tl.cast(N, tl.int64) * H * W * (GROUPS * C)
    w_low_ptr = w_ptr + GROUPS * K * TAPS

    program, k_blocks = tl.program_id(0), tl.cdiv(K, BLOCK_K)
    k = program % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    group = program // k_blocks % GROUPS
    pixel = program // k_blocks // GROUPS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    clamped = tl.minimum(pixel, PIXELS - 1)
    n, p, q = (clamped // Q // P).to(tl.int64), clamped // Q % P, clamped % Q
    top, left = p * STRIDE[0] - top_padding, q * STRIDE[1] - LEFT_PADDING
    windows = ((((n * H + top) * W + left) * GROUPS + group) * C)[:, None]  # [PIXELS, 1]
    channel = (group * K + k).to(tl.int64)  # [K]
    k_exists = (k < K) | (K % BLOCK_K == 0)
    filters = channel[None, :] * TAPS  # [1, K]

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)  # high * high
    cross = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)  # high * low + low * high
    for first in range(0, TAPS, BLOCK_TAPS):
        # Taps go in (r, s, c) order, so that each run of 8 is one 16-byte load.
        tap = first + tl.arange(0, BLOCK_TAPS)
        down, right, c = tap // (S * C) * DILATION[0], tap // C % S * DILATION[1], tap % C
        x_offsets = windows + ((down.to(tl.int64) * W + right) * (GROUPS * C) + c)[None, :]
        w_offsets = filters + tap[:, None]

        tap_exists = (tap < TAPS) | (TAPS % BLOCK_TAPS == 0)
        h, w = top[:, None] + down[None, :], left[:, None] + right[None, :]
        inside = (within(h, H) & within(w, W)) | (not PADDED)
        x_mask, w_mask = inside & tap_exists[None, :], tap_exists[:, None] & k_exists[None, :]

        x_high = tl.load(x_ptr + x_offsets, mask=x_mask, other=0.0)  # [PIXELS, TAPS]
        w_high = tl.load(w_ptr + w_offsets, mask=w_mask, other=0.0)  # [TAPS, K]
        # A tensor core truncates when it adds, so a long sum inside it drifts towards zero. Sum
        # one step from nothing instead, and add that outside, where rounding is to nearest.
        step = tl.dot(x_high, w_high, None if SUM_OUTSIDE else acc)
        if TWO_PARTS:
            # These count 2048 times less, and so does their drift: they may stay inside.
            x_low = tl.load(x_low_ptr + x_offsets, mask=x_mask, other=0.0)
            w_low = tl.load(w_low_ptr + w_offsets, mask=w_mask, other=0.0)
            cross = tl.dot(x_low, w_high, cross)
            cross = tl.dot(x_high, w_low, cross)
        # Not `acc + step`: Triton would fold that back into the dot.
        acc = tl.fma(step, 1.0, acc) if SUM_OUTSIDE else step

    if x_peaks_ptr is not None:
        x_peak = tl.load(x_peaks_ptr + n * GROUPS + group)
        w_peak = tl.load(w_peaks_ptr + channel, mask=k_exists, other=0)
        root = root_of_scale(x_peak)[:, None] * root_of_scale(w_peak)[None, :]
        acc = (acc + cross * (1 / LOW_SCALE)) * root * root
        # An inf or a NaN has no parts, and spoils the scale of its whole image.
        tl.store(flag_ptr + 0 * pixel, 1, mask=x_peak >= INFINITY)
        tl.store(flag_ptr + 0 * k, 1, mask=w_peak >= INFINITY)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, mask=k_exists)[None, :]

    y_pixels = y_ptr + n * y_strides[0]
    y_pixels += p.to(tl.int64) * y_strides[2] + q.to(tl.int64) * y_strides[3]
    result = acc.to(y_ptr.dtype.element_ty)
    scatter(y_pixels, channel * y_strides[1], result, (pixel < PIXELS)[:, None] & k_exists[None, :])
