"""The filter as a banded matrix, so that tensor cores can apply it.

Along one row, 32 outputs read at most 64 inputs, and filter row r makes them by a product:

    y[p, q] += sum over w of x[p + r, w] * band[r, w, q],    band[r, w, q] = filter[r, w - q]

The band is zero where w - q is no tap. Input row i serves output row i - r through each band r, so
the bands of several output rows stand side by side, and one product serves them all.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.floats import magnitude
from triton_conv.kernels.common.indices import divide, ravel
from triton_conv.kernels.common.split import (
    LOW_SCALE,
    floor_of_a_term,
    least_nonzero,
    root_of_scale,
    shrunk,
    store_parts,
    underflows,
)
from triton_conv.kernels.common.suspects import marks_of

OUTPUTS, INPUTS = tl.constexpr(32), tl.constexpr(64)  # of a band


@triton.jit
def signed_peak(peak: tl.tensor, least: tl.tensor) -> tl.tensor:
    """A peak as it is stored: negative if the value with this `least_nonzero` key underflows."""
    is_lossy = underflows(shrunk(least.to(tl.float32, bitcast=True), peak))
    return tl.where(is_lossy, -peak, peak)


@triton.jit
def bands_kernel(
    w_ptr: tl.tensor, bands_ptr: tl.tensor, peaks_ptr: tl.tensor, low_offset: tl.tensor,
    R: tl.constexpr, S: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Write [parts, K, R, OUTPUTS, INPUTS]."""
    k, r = tl.program_id(0) // R, tl.program_id(0) % R
    q, w = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, INPUTS)[None, :]
    band = tl.load(w_ptr + (k * R + r) * S + w - q, mask=(w >= q) & (w - q < S), other=0.0)
    if peaks_ptr is not None:
        tap = tl.arange(0, BLOCK_TAPS)
        taps = tl.load(w_ptr + k * R * S + tap, mask=tap < R * S, other=0.0)
        peak = tl.max(magnitude(taps))
        tl.store(peaks_ptr + k, signed_peak(peak, tl.min(least_nonzero(taps))))
        band = shrunk(band, peak)
    target = bands_ptr + (tl.program_id(0) * OUTPUTS + q) * INPUTS + w
    store_parts(target, low_offset, band, None)


@triton.jit(do_not_specialize=["H", "W", "tiles"])
def planes_kernel(
    x_ptr: tl.tensor, planes_ptr: tl.tensor, peaks_ptr: tl.tensor,
    low_offset: tl.tensor, strides: tl.tuple, H: tl.tensor, W: tl.tensor, tiles: tl.tensor,
    C: tl.constexpr, LEFT_PADDING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write [parts, N, C, H, WIDTH], padded left and right so that every band's inputs align."""
    plane, WIDTH = tl.program_id(0).to(tl.int64), (tiles - 1) * OUTPUTS + INPUTS
    x_ptr += plane // C * strides[0] + plane % C * strides[1]
    planes_ptr += plane * H * WIDTH
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, OUTPUTS)[None, :]

    peaks = tl.zeros((ROWS, OUTPUTS), tl.int32)
    least = least_nonzero(peaks)
    for WRITING in tl.static_range(1 if peaks_ptr is None else 0, 2):  # first find the peak
        step, across, peak = 0, WIDTH // OUTPUTS, tl.max(peaks)
        while step < tl.cdiv(H, ROWS) * across:
            h, place = step // across * ROWS + row, step % across * OUTPUTS + column
            w = place - LEFT_PADDING
            inside = (h < H) & (w >= 0) & (w < W)
            block = tl.load(x_ptr + h * strides[2] + w * strides[3], mask=inside, other=0.0)
            if not WRITING:
                peaks = tl.maximum(peaks, magnitude(block))
                least = tl.minimum(least, least_nonzero(block))
            else:
                if peaks_ptr is not None:
                    block = shrunk(block, peak)
                store_parts(planes_ptr + h * WIDTH + place, low_offset, block, h < H)
            step += 1
    if peaks_ptr is not None:
        tl.store(peaks_ptr + plane, signed_peak(tl.max(peaks), tl.min(least)))


@triton.jit(do_not_specialize=["tiles"])
def banded_kernel(
    planes_ptr: tl.tensor, x_peaks_ptr: tl.tensor, bands_ptr: tl.tensor, w_peaks_ptr: tl.tensor,
    bias_ptr: tl.tensor, y_ptr: tl.tensor, marks_ptr: tl.tensor,  # the marks are [K, N, P, tiles]
    y_strides: tl.tuple, sizes: tl.tuple, tiles: tl.tensor,  # tiles: bands across an output row
    C: tl.constexpr, K: tl.constexpr, R: tl.constexpr, S: tl.constexpr, TOP_PADDING: tl.constexpr,
    TWO_PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_LANES: tl.constexpr,
) -> None:  # fmt: skip
    N, H, _, P, Q = sizes
    strips, WIDTH = tl.cdiv(P, ROWS), (tiles - 1) * OUTPUTS + INPUTS
    x_low_offset = tl.cast(N, tl.int64) * C * H * WIDTH

    # A lane is a patch of ROWS x OUTPUTS outputs. A program's lanes share a channel, and its bands.
    blocks = tl.cdiv(N * strips * tiles, BLOCK_LANES)
    k = tl.program_id(0) // blocks
    lane = tl.program_id(0) % blocks * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None]
    strip, tile = divide(lane, tiles)
    n, strip = divide(strip, strips)
    p, left = strip * ROWS, tile * OUTPUTS
    plane, top = n.to(tl.int64) * C + k // (K // C), p - TOP_PADDING  # [LANES, 1]
    output = tl.arange(0, ROWS * OUTPUTS)[None, :]
    down, right = output // OUTPUTS, output % OUTPUTS  # [1, ROWS * OUTPUTS] within a patch

    w = tl.arange(0, INPUTS)
    x_ptrs = planes_ptr + (plane * H + top) * WIDTH + left + w[None, :]  # [LANES, INPUTS]
    band_ptrs = bands_ptr + ((k * R - down) * OUTPUTS + right) * INPUTS + w[:, None]

    acc = tl.zeros((BLOCK_LANES, ROWS * OUTPUTS), tl.float32)
    cross = tl.zeros((BLOCK_LANES, ROWS * OUTPUTS), tl.float32)
    for i in range(ROWS + R - 1):
        x_mask, band_mask = (n < N) & (top + i >= 0) & (top + i < H), (i >= down) & (i - down < R)
        x_high = tl.load(x_ptrs, mask=x_mask, other=0.0)
        band_high = tl.load(band_ptrs, mask=band_mask, other=0.0)  # [INPUTS, ROWS * OUTPUTS]
        step = tl.dot(x_high, band_high, None if TWO_PARTS else acc)
        if TWO_PARTS:  # as in `tensor_core`
            x_low = tl.load(x_ptrs + x_low_offset, mask=x_mask, other=0.0)
            band_low = tl.load(band_ptrs + K * R * OUTPUTS * INPUTS, mask=band_mask, other=0.0)
            cross = tl.dot(x_high, band_low, tl.dot(x_low, band_high, cross))
        acc = tl.fma(step, 1.0, acc) if TWO_PARTS else step
        x_ptrs += WIDTH
        band_ptrs += OUTPUTS * INPUTS

    # A band's zeros turn an inf into NaN in outputs that it cannot reach, and a huge value takes
    # bits from its whole plane. Each row of a patch gets a mark.
    exists = (n < N) & (p < P - down) & (left < Q - right)
    if x_peaks_ptr is None:
        marks = marks_of(acc.reshape(BLOCK_LANES, ROWS, OUTPUTS))
    else:
        acc += cross * (1 / LOW_SCALE)
        x_peak, w_peak = tl.load(x_peaks_ptr + plane, n < N, 0), tl.load(w_peaks_ptr + k + 0 * n)
        FLOOR: tl.constexpr = R * S * floor_of_a_term(TWO_PARTS)
        is_lossy = ((x_peak < 0) | (w_peak < 0)) & (x_peak != 0) & (w_peak != 0)
        kept = tl.where(exists, tl.abs(acc), float("inf")).reshape(BLOCK_LANES, ROWS, OUTPUTS)
        below = is_lossy & (tl.min(kept, 2) < FLOOR)
        root = root_of_scale(tl.abs(x_peak)) * root_of_scale(tl.abs(w_peak))
        acc = acc * root * root
        missed = tl.where(below, root * FLOOR * root, 0.0)
        marks = marks_of(acc.reshape(BLOCK_LANES, ROWS, OUTPUTS), missed)
    row = p + tl.arange(0, ROWS)[None, :]
    marks_ptr += ravel(k.to(tl.int64) * N + n, (row, tile), (P, tiles))
    tl.store(marks_ptr, marks, mask=(n < N) & (row < P))
    acc = add_bias(acc, bias_ptr, k, None)

    patches = n * y_strides[0] + k * y_strides[1] + p * y_strides[2] + left * y_strides[3]
    y_ptr += patches + (down * y_strides[2] + right * y_strides[3])
    tl.store(y_ptr, acc.to(y_ptr.dtype.element_ty), mask=exists)
