"""The inner problem's weight, and the way back from that weight's gradient.

Each of its taps is a Toeplitz matrix: one filter value runs down each diagonal. Where the filter
has no value, the matrix has minus zero, for the reason that common/spreading.py gives.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.floats import MINUS_ZERO
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import constants
from triton_conv.kernels.polyphase.blocks import Blocks
from triton_conv.kernels.polyphase.phases import empty_phases

TILE = 1024


@triton.jit
def toeplitz_kernel(
    w_ptr: tl.tensor, inner_ptr: tl.tensor,
    STRIDES: tl.constexpr, FILTER: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TAPS: tl.constexpr,  # as in `Blocks`
    CHANNELS: tl.constexpr, PLACES: tl.constexpr,  # of an inner filter
    CHANNELS_LAST: tl.constexpr, FILLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes a stretch of one inner filter."""
    row, stretch = divide(tl.program_id(0), tl.cdiv(CHANNELS * PLACES, BLOCK))
    column = stretch * BLOCK + tl.arange(0, BLOCK)
    if CHANNELS_LAST:
        place, channel = divide(column, CHANNELS)
    else:
        channel, place = divide(column, PLACES)
    k, i = unravel(row, OUTPUTS)
    c, j = unravel(channel, INPUTS)
    r = unravel(place, TAPS)[1]

    exists = column < CHANNELS * PLACES
    real, taps = exists, ()
    for axis in tl.static_range(len(r)):
        distance = r[axis] * INPUTS[axis] + j[axis] - i[axis] * STRIDE[axis]
        taps += (distance // DILATION[axis],)
        real &= (distance % DILATION[axis] == 0) & within(taps[axis], FILTER[axis])
    w_ptr += k.to(tl.int64) * STRIDES[0] + c.to(tl.int64) * STRIDES[1] + offset_of(taps, STRIDES)
    values = tl.load(w_ptr, mask=real).to(tl.float32)

    bits = values.to(tl.int32, bitcast=True)
    if not FILLED:  # then a minus zero is a real weight
        bits = tl.where(values == 0, 0, bits)
    values = tl.where(real, bits, MINUS_ZERO).to(tl.float32, bitcast=True)
    tl.store(inner_ptr + row.to(tl.int64) * (CHANNELS * PLACES) + column, values, mask=exists)


def toeplitz_weight(
    w: torch.Tensor, problem: Problem, blocks: Blocks, inner: Problem
) -> torch.Tensor:
    result = empty_phases(w, inner.weight_shape, inner)
    toeplitz_kernel[(inner.K * cdiv(inner.taps, TILE),)](
        w, result, STRIDES=constants(w.stride()), FILTER=tuple(w.shape[2:]),
        STRIDE=problem.stride, DILATION=problem.dilation, OUTPUTS=constants(blocks.outputs),
        INPUTS=constants(blocks.inputs), TAPS=constants(blocks.taps),
        CHANNELS=inner.weight_shape[1], PLACES=math.prod(blocks.taps),
        CHANNELS_LAST=inner.layout == "channels_last", FILLED=problem.filled, BLOCK=TILE,
    )  # fmt: skip
    return result


@triton.jit
def diagonals_kernel(
    inner_ptr: tl.tensor, dw_ptr: tl.tensor,
    INNER_STRIDES: tl.constexpr, STRIDES: tl.constexpr, FILTER: tl.constexpr,
    STRIDE: tl.constexpr, DILATION: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TAPS: tl.constexpr, PHASES: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A weight stands once in each output phase's filter. Its gradient is the sum over those."""
    k, stretch = divide(tl.program_id(0), tl.cdiv(TAPS, BLOCK_TAPS))
    tap, phase = stretch * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS), tl.arange(0, PHASES)
    c, places = unravel(tap, FILTER)  # [TAPS]
    i = unravel(phase, OUTPUTS)[1]  # [PHASES]

    channel, r = c[:, None], ()
    for axis in tl.static_range(len(i)):
        distance = places[axis][:, None] * DILATION[axis] + i[axis][None, :] * STRIDE[axis]
        block, j = divide(distance, INPUTS[axis])
        channel, r = channel * INPUTS[axis] + j, r + (block,)
    inner_ptr += (k * PHASES + phase).to(tl.int64)[None, :] * INNER_STRIDES[0]
    inner_ptr += channel.to(tl.int64) * INNER_STRIDES[1] + offset_of(r, INNER_STRIDES)
    sums = tl.sum(tl.load(inner_ptr, mask=(tap < TAPS)[:, None], other=0.0), 1)

    dw_ptr += k.to(tl.int64) * STRIDES[0] + c.to(tl.int64) * STRIDES[1] + offset_of(places, STRIDES)
    tl.store(dw_ptr, sums, mask=tap < TAPS)


def sum_diagonals(
    inner_dw: torch.Tensor, dw: torch.Tensor, problem: Problem, blocks: Blocks
) -> None:
    inner_dw, phases = (
        inner_dw if dw.dim() == 4 else inner_dw.unsqueeze(2),
        math.prod(blocks.outputs),
    )
    block_taps = max(TILE // phases, 1)
    diagonals_kernel[(problem.K * cdiv(problem.taps, block_taps),)](
        inner_dw, dw, INNER_STRIDES=constants(inner_dw.stride()),
        STRIDES=constants(dw.stride()), FILTER=constants(dw.shape[2:]),
        STRIDE=problem.stride, DILATION=problem.dilation,
        OUTPUTS=constants(blocks.outputs), INPUTS=blocks.inputs,
        TAPS=problem.taps, PHASES=phases, BLOCK_TAPS=block_taps,
    )  # fmt: skip
