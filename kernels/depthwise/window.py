"""The sliding window: a thread owns a column of outputs, and slides the filter down it.

An input value serves up to R outputs of that column. Triton cannot index a block by row, so the
column is a *tuple* of blocks, one for each row, which unrolls into registers.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_and_activate, add_bias
from triton_conv.kernels.common.indices import unravel, within
from triton_conv.kernels.common.rounding import add_compensated


@triton.jit
def load_column(
    pointers: tl.tensor, row_stride: tl.tensor, top: tl.tensor, H: tl.tensor, mask: tl.tensor,
    ROWS: tl.constexpr, PADDING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """ROWS blocks in fp32, from `pointers` at row `top` down. Outside [0, H) are zeros."""
    end = tl.where(mask, H - top, 0)
    column = ()
    for i in tl.static_range(ROWS):
        inside = (end > i) & ((top >= -i) | (i >= PADDING))  # top is never below -PADDING
        column += (tl.load(pointers, mask=inside, other=0.0).to(tl.float32),)
        pointers += row_stride
    return column


@triton.jit
def window_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    residual_ptr: tl.tensor, x_strides: tl.tuple, y_strides: tl.tuple,
    sizes: tl.tuple,  # an image is a volume of one layer
    W_STRIDES: tl.constexpr,  # from tap to tap, and from one output channel to the next
    C: tl.constexpr, K: tl.constexpr, L: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, ACTIVATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr, BLOCK_LANES: tl.constexpr,
    BLOCK_R: tl.constexpr,  # rows of the filter at a time: all of them, unless it is very tall
    COMPENSATED: tl.constexpr,  # for a filter so long that the roundings of one sum could add up
) -> None:  # fmt: skip
    N, D, H, W, Z, P, Q = sizes
    strips = tl.cdiv(P, ROWS)

    # A lane is one column of ROWS outputs. Lanes are counted in the order of memory, across rows,
    # channels and images, so that no size of image leaves threads idle.
    lane = tl.program_id(0).to(INDEX) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)  # [LANES]
    if CHANNELS_LAST:
        n, places = unravel(lane, (Z, strips, Q, K))
        z, strip, q, k = places
    else:
        n, places = unravel(lane, (K, Z, strips, Q))
        k, z, strip, q = places
    p, front = strip * ROWS, z * STRIDE[0] - PADDING[0]
    top, left = p * STRIDE[1] - PADDING[1], q * STRIDE[2] - PADDING[2]
    x_ptr += n * x_strides[0] + k // (K // C) * x_strides[1] + top * x_strides[3]

    zeros = (tl.zeros((BLOCK_LANES,), tl.float32),) * ROWS
    acc, lost = zeros, zeros
    PIECES: tl.constexpr = (R + BLOCK_R - 1) // BLOCK_R
    for step in range(L * S * PIECES):
        layer, s, first_r = step // (S * PIECES), step // PIECES % S, step % PIECES * BLOCK_R
        down, w = tl.cast(first_r, INDEX) * DILATION[1], left + s * DILATION[2]
        d = front + layer * DILATION[0]
        column = load_column(
            x_ptr + (d * x_strides[2] + down * x_strides[3] + w * x_strides[4]),
            x_strides[3], top + down, H, (n < N) & within(d, D) & within(w, W),
            (ROWS - 1) * STRIDE[1] + (BLOCK_R - 1) * DILATION[1] + 1, PADDING[1],
        )  # fmt: skip
        taps = w_ptr + (k * W_STRIDES[1] + ((layer * R + first_r) * S + s) * W_STRIDES[0])
        column_sums = zeros if COMPENSATED else acc
        for r in tl.static_range(BLOCK_R):
            # Only the last piece can be short, so most rows are known to exist at compile time.
            # Adding `0 * k` gives the mask the shape of the block.
            exists = None if (PIECES - 1) * BLOCK_R + r < R else first_r + r < R + 0 * k
            weight = tl.load(taps + r * S * W_STRIDES[0], mask=exists).to(tl.float32)  # [LANES]
            sums = ()
            for i in tl.static_range(ROWS):
                total = tl.fma(column[i * STRIDE[1] + r * DILATION[1]], weight, column_sums[i])
                sums += (total if exists is None else tl.where(exists, total, column_sums[i]),)
            column_sums = sums
        if COMPENSATED:
            sums, losses = (), ()
            for i in tl.static_range(ROWS):
                total, loss = add_compensated(acc[i], lost[i], column_sums[i])
                sums, losses = sums + (total,), losses + (loss,)
            column_sums, lost = sums, losses
        acc = column_sums

    bias = add_bias(tl.zeros((BLOCK_LANES,), tl.float32), bias_ptr, k, None)
    offset = n * y_strides[0] + k * y_strides[1]
    offset += z * y_strides[2] + p * y_strides[3] + q * y_strides[4]
    for i in tl.static_range(ROWS):
        mask = (n < N) & (p + i < P)
        y = add_and_activate(acc[i] + bias, residual_ptr, offset, mask, ACTIVATION)
        tl.store(y_ptr + offset, y.to(y_ptr.dtype.element_ty), mask=mask)
        offset += y_strides[3]
