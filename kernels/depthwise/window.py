"""The sliding window: a thread owns a column of outputs, and slides the filter down it.

An input value serves up to R outputs of that column. Triton cannot index a block by row, so the
column is a *tuple* of blocks, one for each row, which unrolls into registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import ConvSizes, TensorView
from triton_conv.kernels.common.epilogue import Epilogue, load_per_channel, store_outputs
from triton_conv.kernels.common.indexing import (
    divide,
    offset_of,
    tap_shifts,
    unravel,
    window_starts,
    within,
)
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.scaling import MINUS_ZERO


@triton.jit
def load_column(
    pointers: tl.tensor, row_stride: tl.tensor, top: tl.tensor, H: tl.tensor, mask: tl.tensor,
    ROWS: tl.constexpr, PADDING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load ROWS blocks as fp32, from `pointers` at row `top` down. Outside [0, H) are zeros."""
    end = tl.where(mask, H - top, 0)
    column = ()
    for i in tl.static_range(ROWS):
        inside = (end > i) & ((top >= -i) | (i >= PADDING))  # top is never below -PADDING
        column += (tl.load(pointers, mask=inside, other=0.0).to(tl.float32),)
        pointers += row_stride
    return column


class Strips(NamedTuple):
    """How the outputs are shared out, at compile time. A *lane* is one column of `rows` outputs."""

    rows: int
    lanes: int  # of a program
    channels_last: bool  # neighbouring lanes are neighbouring channels, and not columns
    index: tl.dtype


@triton.jit
def window_kernel(
    x: TensorView, w_ptr: tl.tensor, sizes: ConvSizes, epilogue: Epilogue,
    SHAPE: tl.constexpr, STRIPS: tl.constexpr,
    BLOCK_R: tl.constexpr,  # rows of the filter at a time: all of them, unless it is very tall
    COMPENSATED: tl.constexpr,  # for a filter so long that the roundings of one sum could add up
) -> None:  # fmt: skip
    """Sum a column of outputs in each lane. An image is a volume of one layer here."""
    K: tl.constexpr = SHAPE.groups * SHAPE.K
    R: tl.constexpr = SHAPE.filter[1]
    S: tl.constexpr = SHAPE.filter[2]
    ROWS: tl.constexpr = STRIPS.rows
    STRIDE: tl.constexpr = SHAPE.stride
    DILATION: tl.constexpr = SHAPE.dilation
    # Channels-last lanes read a packed weight, in which their filters are neighbours too.
    TAP_STRIDE: tl.constexpr = K if STRIPS.channels_last else 1
    FILTER_STRIDE: tl.constexpr = 1 if STRIPS.channels_last else SHAPE.taps
    D, H, W = sizes.input
    Z, P, Q = sizes.output

    # Lanes are counted in the order of memory, across rows, channels and images, so that no size
    # of image leaves threads idle.
    lane = tl.program_id(0).to(STRIPS.index) * STRIPS.lanes + tl.arange(0, STRIPS.lanes)  # [LANES]
    if STRIPS.channels_last:
        n, coords = unravel(lane, (Z, tl.cdiv(P, ROWS), Q, K))
        z, strip, q, k = coords
    else:
        n, coords = unravel(lane, (K, Z, tl.cdiv(P, ROWS), Q))
        k, z, strip, q = coords
    p = strip * ROWS
    front, top, left = window_starts((z, p, q), SHAPE)
    x_ptr = x.ptr + (n * x.strides[0] + k // SHAPE.K * x.strides[1] + top * x.strides[3])

    nothing = (tl.zeros(lane.shape, tl.float32),) * ROWS
    acc, lost = nothing, nothing
    PIECES: tl.constexpr = (R + BLOCK_R - 1) // BLOCK_R
    for piece in range(SHAPE.filter[0] * S * PIECES):  # each is BLOCK_R taps of one filter column
        layer, s, first_r = piece // (S * PIECES), piece // PIECES % S, piece % PIECES * BLOCK_R
        down, w = tl.cast(first_r, STRIPS.index) * DILATION[1], left + s * DILATION[2]
        d = front + layer * DILATION[0]
        column = load_column(
            x_ptr + (d * x.strides[2] + down * x.strides[3] + w * x.strides[4]),
            x.strides[3], top + down, H, (n < sizes.N) & within(d, D) & within(w, W),
            (ROWS - 1) * STRIDE[1] + (BLOCK_R - 1) * DILATION[1] + 1, SHAPE.padding[1],
        )  # fmt: skip
        taps = w_ptr + (k * FILTER_STRIDE + ((layer * R + first_r) * S + s) * TAP_STRIDE)
        column_sums = nothing if COMPENSATED else acc
        for r in tl.static_range(BLOCK_R):
            # Only the last piece can be short, so most rows are known to exist at compile time.
            # Adding `0 * k` gives the mask the shape of the block.
            exists = None if (PIECES - 1) * BLOCK_R + r < R else first_r + r < R + 0 * k
            weight = tl.load(taps + r * S * TAP_STRIDE, mask=exists).to(tl.float32)  # [LANES]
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

    y, per_channel = epilogue.y, load_per_channel(epilogue, k, None)
    offset = n * y.strides[0] + k * y.strides[1] + offset_of((z, p, q), y.strides, STRIPS.index)
    for i in tl.static_range(ROWS):
        mask = (n < sizes.N) & (p + i < P)
        store_outputs(acc[i], epilogue, per_channel, offset, mask)
        offset += y.strides[3]


@triton.jit
def transposed_window_kernel(
    x: TensorView, w_ptr: tl.tensor, sizes: ConvSizes, epilogue: Epilogue,
    SHAPE: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """Run a transposed depthwise layer with a stride, which is also a strided layer's dgrad.

    The lowering has made each phase an output channel (lowering/transposed.py). Here a lane is a
    column of one phase. Lanes are counted in the order of the real output's memory, so each value
    is stored straight into its place. The zeros that fill a short phase are skipped.
    """
    y, phases = epilogue.y, epilogue.phases
    K: tl.constexpr = epilogue.phases.K  # the real output channels of each input channel
    TOGETHER: tl.constexpr = epilogue.phases.together
    ROWS: tl.constexpr = STRIPS.rows
    D, H, W = sizes.input
    Z, P, Q = sizes.output
    lane = tl.program_id(0).to(STRIPS.index) * STRIPS.lanes + tl.arange(0, STRIPS.lanes)  # [LANES]
    if STRIPS.channels_last:
        lane, k = divide(lane, SHAPE.groups * K)
    rest, q_phase = divide(lane, phases.counts[2] * TOGETHER)
    rest, q = divide(rest, Q)
    rest, p_phase = divide(rest, phases.counts[1])
    rest, strip = divide(rest, tl.cdiv(P, ROWS))
    rest, z_phase = divide(rest, phases.counts[0])
    n, z = divide(rest, Z)
    if not STRIPS.channels_last:
        n, k = divide(n, SHAPE.groups * K)

    # The filters are in the order that `Phases` describes.
    row_of_phases = (k // K * phases.counts[0] + z_phase) * phases.counts[1] + p_phase
    phase = row_of_phases * (phases.counts[2] * TOGETHER) + q_phase
    w_ptr += ((phase // TOGETHER * K + k % K) * TOGETHER + phase % TOGETHER) * SHAPE.taps
    x_ptr = x.ptr + (n * x.strides[0] + k // K * x.strides[1])
    front, top, left = window_starts((z, strip * ROWS, q), SHAPE)

    acc = (tl.zeros(lane.shape, tl.float32),) * ROWS
    for tap in range(SHAPE.taps):
        back, down, right = tap_shifts(tl.cast(tap, STRIPS.index), SHAPE)
        d, h, w = front + back, top + down, left + right
        weight = tl.load(w_ptr + tap).to(tl.float32)
        is_real = weight.to(tl.int32, bitcast=True) != MINUS_ZERO  # see common/weights.py
        exists = (n < sizes.N) & within(d, D) & within(w, W)
        pointers, sums = x_ptr + offset_of((d, h, w), x.strides, STRIPS.index), ()
        for i in tl.static_range(ROWS):
            inside = exists & within(h + i, H)
            value = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
            sums += (tl.where(inside & is_real, tl.fma(value, weight, acc[i]), acc[i]),)
            pointers += x.strides[3]
        acc = sums

    d = z * phases.stride[0] + z_phase * phases.dilation[0] + phases.offsets[0]
    h = strip * (ROWS * phases.stride[1]) + p_phase * phases.dilation[1] + phases.offsets[1]
    w = q * phases.stride[2] + q_phase * phases.dilation[2] + phases.offsets[2]
    exists = (n < sizes.N) & within(d, phases.size[0]) & within(w, phases.size[2])
    offset = n * y.strides[0] + k * y.strides[1] + offset_of((d, h, w), y.strides, STRIPS.index)
    per_channel = load_per_channel(epilogue, k, None)
    for i in tl.static_range(ROWS):
        mask = exists & (strip * ROWS + i < P) & within(h + i * phases.stride[1], phases.size[1])
        store_outputs(acc[i], epilogue, per_channel, offset, mask)
        offset += phases.stride[1] * y.strides[3]
