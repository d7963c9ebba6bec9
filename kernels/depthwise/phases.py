"""A transposed depthwise layer with a stride, which is also a strided layer's input gradient.

The lowering has made each phase an output channel (lowering/transposed.py). Here a lane is a column
of one phase. Lanes are counted in the order of the real output's memory, so each value is stored
straight into its place. The zeros that fill a short phase are skipped.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_and_activate, add_bias
from triton_conv.kernels.common.floats import MINUS_ZERO
from triton_conv.kernels.common.indices import divide, unravel, within


@triton.jit
def phases_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    residual_ptr: tl.tensor, x_strides: tl.tuple, y_strides: tl.tuple,
    sizes: tl.tuple, offsets: tl.tuple, y_size: tl.tuple,  # an image is a volume of one layer
    C: tl.constexpr, K: tl.constexpr,  # the real output has C * K channels
    FILTER: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,  # of each phase
    PHASES: tl.constexpr, STRIDE: tl.constexpr, APART: tl.constexpr, TOGETHER: tl.constexpr,
    ACTIVATION: tl.constexpr, CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_LANES: tl.constexpr,
) -> None:  # fmt: skip
    N, D, H, W, Z, P, Q = sizes
    lane = tl.program_id(0).to(INDEX) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)  # [LANES]
    if CHANNELS_LAST:
        lane, k = divide(lane, C * K)
    rest, q_phase = divide(lane, PHASES[2])
    rest, q = divide(rest, Q)
    rest, p_phase = divide(rest, PHASES[1])
    rest, strip = divide(rest, tl.cdiv(P, ROWS))
    rest, z_phase = divide(rest, PHASES[0])
    n, z = divide(rest, Z)
    if not CHANNELS_LAST:
        n, k = divide(n, C * K)

    # The filters are in the order that `Phases` describes.
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    phase = ((k // K * PHASES[0] + z_phase) * PHASES[1] + p_phase) * PHASES[2] + q_phase
    w_ptr += ((phase // TOGETHER * K + k % K) * TOGETHER + phase % TOGETHER) * TAPS
    x_ptr += n * x_strides[0] + k // K * x_strides[1]

    acc = (add_bias(tl.zeros((BLOCK_LANES,), tl.float32), bias_ptr, k, None),) * ROWS
    for tap in range(TAPS):
        _, place = unravel(tl.cast(tap, INDEX), FILTER)
        d = z - PADDING[0] + place[0] * DILATION[0]
        h = strip * ROWS - PADDING[1] + place[1] * DILATION[1]
        w = q - PADDING[2] + place[2] * DILATION[2]
        weight = tl.load(w_ptr + tap).to(tl.float32)
        is_real = weight.to(tl.int32, bitcast=True) != MINUS_ZERO  # see spreading.py
        exists = (n < N) & within(d, D) & within(w, W)
        pointers, sums = x_ptr + (d * x_strides[2] + h * x_strides[3] + w * x_strides[4]), ()
        for i in tl.static_range(ROWS):
            inside = exists & within(h + i, H)
            x = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
            sums += (tl.where(inside & is_real, tl.fma(x, weight, acc[i]), acc[i]),)
            pointers += x_strides[3]
        acc = sums

    d = z * STRIDE[0] + z_phase * APART[0] + offsets[0]
    h = strip * (ROWS * STRIDE[1]) + p_phase * APART[1] + offsets[1]
    w = q * STRIDE[2] + q_phase * APART[2] + offsets[2]
    exists = (n < N) & within(d, y_size[0]) & within(w, y_size[2])
    offset = n * y_strides[0] + k * y_strides[1]
    offset += d * y_strides[2] + h * y_strides[3] + w * y_strides[4]
    for i in tl.static_range(ROWS):
        mask = exists & (strip * ROWS + i < P) & within(h + i * STRIDE[1], y_size[1])
        y = add_and_activate(acc[i], residual_ptr, offset, mask, ACTIVATION)
        tl.store(y_ptr + offset, y.to(y_ptr.dtype.element_ty), mask=mask)
        offset += STRIDE[1] * y_strides[3]
