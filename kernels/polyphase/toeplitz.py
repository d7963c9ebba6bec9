"""The inner problem's weight, and the way back from that weight's gradient.

Each of its taps is a Toeplitz matrix: one filter value runs down each diagonal. Where the filter
has no value, the matrix has minus zero, for the reason that common/weights.py gives.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import TensorView, shape_of
from triton_conv.kernels.common.indexing import divide, offset_of, unravel, within
from triton_conv.kernels.common.scaling import MINUS_ZERO
from triton_conv.kernels.common.workarounds import constants, each_constant
from triton_conv.kernels.polyphase.blocks import PhaseBlocks
from triton_conv.kernels.polyphase.phases import empty_phases

TOEPLITZ_BLOCK = 1024


@triton.jit
def toeplitz_kernel(
    w: TensorView, inner_ptr: tl.tensor,
    SHAPE: tl.constexpr, INNER: tl.constexpr, PHASES: tl.constexpr,  # the last is `PhaseBlocks`
    CHANNELS_LAST: tl.constexpr, FILLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write a stretch of one inner filter."""
    row, stretch = divide(tl.program_id(0), tl.cdiv(INNER.reduction, BLOCK))
    column = stretch * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        inner_tap, channel = divide(column, INNER.C)
    else:
        channel, inner_tap = divide(column, INNER.taps)
    k, i = unravel(row, PHASES.outputs)
    c, j = unravel(channel, PHASES.inputs)
    _, r = unravel(inner_tap, PHASES.taps)

    exists = column < INNER.reduction
    real, tap = exists, ()
    for axis in tl.static_range(len(r)):
        distance = r[axis] * PHASES.inputs[axis] + j[axis] - i[axis] * SHAPE.stride[axis]
        tap += (distance // SHAPE.dilation[axis],)
        real &= (distance % SHAPE.dilation[axis] == 0) & within(tap[axis], SHAPE.filter[axis])
    filters = k.to(tl.int64) * w.strides[0] + c.to(tl.int64) * w.strides[1]
    values = tl.load(w.ptr + (filters + offset_of(tap, w.strides)), mask=real).to(tl.float32)

    bits = values.to(tl.int32, bitcast=True)
    if not FILLED:  # then a minus zero is a real weight
        bits = tl.where(values == 0, 0, bits)
    values = tl.where(real, bits, MINUS_ZERO).to(tl.float32, bitcast=True)
    tl.store(inner_ptr + row.to(tl.int64) * INNER.reduction + column, values, mask=exists)


def as_constants(blocks: PhaseBlocks) -> PhaseBlocks:
    return PhaseBlocks(*map(constants, blocks))


def toeplitz_weight(w: Tensor, problem: Problem, blocks: PhaseBlocks, inner: Problem) -> Tensor:
    result = empty_phases(w, inner.weight_shape, inner)
    toeplitz_kernel[(inner.K * cdiv(inner.reduction, TOEPLITZ_BLOCK),)](
        TensorView(w, each_constant(w.stride())), result,
        SHAPE=shape_of(problem), INNER=shape_of(inner), PHASES=as_constants(blocks),
        CHANNELS_LAST=inner.layout == "channels_last", FILLED=problem.filled, BLOCK=TOEPLITZ_BLOCK,
    )  # fmt: skip
    return result


@triton.jit
def diagonals_kernel(
    inner: TensorView, dw: TensorView, SHAPE: tl.constexpr, PHASES: tl.constexpr,
    ALL_PHASES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each weight's gradient over the output phases, whose filters each hold it once."""
    k, stretch = divide(tl.program_id(0), tl.cdiv(SHAPE.reduction, BLOCK))
    crs, phase = stretch * BLOCK + tl.arange(0, BLOCK), tl.arange(0, ALL_PHASES)
    c, tap = unravel(crs, SHAPE.filter)  # [BLOCK]
    _, i = unravel(phase, PHASES.outputs)  # [ALL_PHASES]

    channel, r = c[:, None], ()
    for axis in tl.static_range(len(i)):
        distance = tap[axis][:, None] * SHAPE.dilation[axis] + i[axis][None, :] * SHAPE.stride[axis]
        block, j = divide(distance, PHASES.inputs[axis])
        channel, r = channel * PHASES.inputs[axis] + j, r + (block,)
    pointers = inner.ptr + (k * ALL_PHASES + phase).to(tl.int64)[None, :] * inner.strides[0]
    pointers += channel.to(tl.int64) * inner.strides[1] + offset_of(r, inner.strides)
    sums = tl.sum(tl.load(pointers, mask=(crs < SHAPE.reduction)[:, None], other=0.0), 1)

    filters = k.to(tl.int64) * dw.strides[0] + c.to(tl.int64) * dw.strides[1]
    tl.store(dw.ptr + (filters + offset_of(tap, dw.strides)), sums, mask=crs < SHAPE.reduction)


def sum_diagonals(inner_dw: Tensor, dw: Tensor, problem: Problem, blocks: PhaseBlocks) -> None:
    inner_dw = inner_dw if dw.dim() == 4 else inner_dw.unsqueeze(2)
    phases = math.prod(blocks.outputs)
    block = max(TOEPLITZ_BLOCK // phases, 1)
    diagonals_kernel[(problem.K * cdiv(problem.reduction, block),)](
        *(TensorView(it, each_constant(it.stride())) for it in (inner_dw, dw)),
        shape_of(problem), as_constants(blocks), phases, block,
    )  # fmt: skip
