"""Rearranging a weight for a transposed layer's phases, for merged groups and for folded rows.

All leave places that no real weight fills. Those get minus zero, and a real minus zero becomes
plus zero. A product cannot tell the two apart, but a recomputation can: it skips the filled places,
so that an inf under one of them does not turn into a NaN.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.floats import MINUS_ZERO
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import constants
from triton_conv.kernels.common.layout import gather


@triton.jit
def spread_kernel(
    w_ptr: tl.tensor, spread_ptr: tl.tensor,  # [ROWS, MERGED * C]. A row is one place of a filter
    STRIDES: tl.constexpr, FILTER: tl.constexpr, K: tl.constexpr, C: tl.constexpr,  # of the weight
    PLACES: tl.constexpr, ROWS: tl.constexpr, MERGED: tl.constexpr,
    TRANSPOSED: tl.constexpr, PHASES: tl.constexpr, ALL_PHASES: tl.constexpr,
    TOGETHER: tl.constexpr, SPACING: tl.constexpr,  # of the taps, if zeros stand between them
    BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    program, c_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(MERGED * C, BLOCK_C)
    column = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)  # [C]
    row = program // c_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)  # [ROWS]
    channel, places = unravel(row, PLACES)
    group, rest = divide(channel, K * ALL_PHASES)
    owner, c = divide(column, C)

    k, phase = rest // TOGETHER % K, rest // (TOGETHER * K) * TOGETHER + rest % TOGETHER
    phases, taps, real = unravel(phase, PHASES)[1], (), row < ROWS
    for axis in tl.static_range(len(places)):
        if TRANSPOSED:  # a phase has every so many taps, in reverse
            tap = phases[axis] + (PLACES[axis] - 1 - places[axis]) * PHASES[axis]
            taps, real = taps + (tap // SPACING[axis],), real & (tap % SPACING[axis] == 0)
        else:  # a folded row has all of them, further down
            taps += (places[axis] - phases[axis],)
        real &= within(taps[axis], FILTER[axis])
    if TRANSPOSED:  # the weight is [groups * C, K, ...]
        filters, inputs = group * C * STRIDES[0] + k * STRIDES[1], c * STRIDES[0]
    else:
        filters, inputs = (group * K + k) * STRIDES[0], c * STRIDES[1]
    filters += offset_of(taps, STRIDES)

    real = real[:, None] & (owner[None, :] == (group % MERGED)[:, None])
    block = gather(w_ptr + filters, inputs, real, True).to(tl.float32)
    bits = tl.where(block == 0, 0, block.to(tl.int32, bitcast=True))
    block = tl.where(real, bits, MINUS_ZERO).to(tl.float32, bitcast=True)
    mask = (row < ROWS)[:, None] & (column < MERGED * C)[None, :]
    tl.store(spread_ptr + row[:, None] * (MERGED * C) + column[None, :], block, mask=mask)


def spread(w: torch.Tensor, problem: Problem, plain: Problem) -> torch.Tensor:
    """The weight of `problem` as the forward problem `plain` takes it, channels-last."""
    (K, columns, *places), phases = plain.weight_shape, plain.phases
    counts = phases.counts if phases else (1,) * problem.rank
    spacing = tuple(map(int.__floordiv__, problem.dilation, (phases or problem).dilation))
    result, rows = w.new_empty((K, *places, columns)), K * math.prod(places)
    block_c = min(next_power_of_2(columns), 32)
    spread_kernel[(cdiv(rows, 1024 // block_c) * cdiv(columns, block_c),)](
        w, result, STRIDES=constants(w.stride()), FILTER=tuple(w.shape[2:]),
        K=problem.K // problem.groups, C=problem.C // problem.groups,
        PLACES=constants(places), ROWS=rows, MERGED=problem.groups // plain.groups,
        TRANSPOSED=problem.transposed, PHASES=constants(counts), ALL_PHASES=math.prod(counts),
        TOGETHER=phases.together if phases else 1, SPACING=spacing,
        BLOCK_ROWS=1024 // block_c, BLOCK_C=block_c,
    )  # fmt: skip
    return result.movedim(-1, 1)
