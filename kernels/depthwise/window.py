"""The sliding window: a thread owns a column of outputs, and slides the filter down it.

An input value serves up to R outputs of that column. Triton cannot index a block by row, so the
column is a *tuple* of blocks, one for each row, which unrolls into registers.
"""

import triton
import triton.language as tl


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
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flag_ptr: tl.tensor,
    W_STRIDES: tl.constexpr,  # from tap to tap, and from one output channel to the next
    x_strides: tl.tuple, y_strides: tl.tuple, sizes: tl.tuple,
    C: tl.constexpr, K: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr, BLOCK_LANES: tl.constexpr,
) -> None:  # fmt: skip
    if flag_ptr is not None and tl.load(flag_ptr) == 0:
        return
    N, H, W, P, Q = sizes
    strips = tl.cdiv(P, ROWS)

    # A lane is one column of ROWS outputs. Lanes are counted in the order of memory, across rows,
    # channels and images, so that no size of image leaves threads idle.
    lane = tl.program_id(0).to(INDEX) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)  # [LANES]
    if CHANNELS_LAST:
        k, q, strip = lane % K, lane // K % Q, lane // K // Q % strips
        n = lane // K // Q // strips
    else:
        q, strip, k = lane % Q, lane // Q % strips, lane // Q // strips % K
        n = lane // Q // strips // K
    p = strip * ROWS
    top, left = p * STRIDE[0] - PADDING[0], q * STRIDE[1] - PADDING[1]
    x_ptr += n * x_strides[0] + k // (K // C) * x_strides[1] + top * x_strides[2]

    acc = (tl.zeros((BLOCK_LANES,), tl.float32),) * ROWS
    for s in range(S):
        w = left + s * DILATION[1]
        column = load_column(
            x_ptr + w * x_strides[3], x_strides[2], top, H, (n < N) & (w >= 0) & (w < W),
            (ROWS - 1) * STRIDE[0] + (R - 1) * DILATION[0] + 1, PADDING[0],
        )  # fmt: skip
        taps = w_ptr + (k * W_STRIDES[1] + s * W_STRIDES[0])
        for r in tl.static_range(R):
            weight = tl.load(taps + r * S * W_STRIDES[0]).to(tl.float32)  # [LANES]
            sums = ()
            for i in tl.static_range(ROWS):
                sums += (tl.fma(column[i * STRIDE[0] + r * DILATION[0]], weight, acc[i]),)
            acc = sums

    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + k).to(tl.float32)
    y_ptr += n * y_strides[0] + k * y_strides[1] + p * y_strides[2] + q * y_strides[3]
    for i in tl.static_range(ROWS):
        tl.store(y_ptr, (acc[i] + bias).to(y_ptr.dtype.element_ty), mask=(n < N) & (p + i < P))
        y_ptr += y_strides[2]
