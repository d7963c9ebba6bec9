"""Rearranging a weight: packing it for a GEMM, and spreading it out for a lowered layer.

A transposed layer's phases, merged groups and folded rows all leave entries that no real weight
fills. Those get minus zero, and a real minus zero becomes plus zero. An MMA cannot tell the two
apart, but a recomputation can: it skips the filled entries, so that an inf under one of them does
not turn into a NaN.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Phases, Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indexing import divide, offset_of, unravel, within
from triton_conv.kernels.common.scaling import MINUS_ZERO
from triton_conv.kernels.common.workarounds import constants, gather

NARROWEST_FOLDED_TILE, FEWEST_FOLDED_INPUTS, MOST_FOLDED_ROWS = 64, 16, 8


def pack_weight(w: torch.Tensor) -> torch.Tensor:
    """Return the same [K, C, R, S] tensor, stored as [C, R, S, K]. It copies only if it must."""
    K, _, R, S = w.shape
    strides = 1, R * S * K, S * K, K
    return w if w.stride() == strides else w.new_empty_strided(w.shape, strides).copy_(w)


class WeightLayout(NamedTuple):
    """The caller's weight, at compile time. The channel counts are of one group."""

    strides: tuple[int, ...]
    filter: tuple[int, ...]
    K: int
    C: int


def layout_of_weight(w: Tensor, problem: Problem) -> WeightLayout:
    K, C = problem.K // problem.groups, problem.C // problem.groups
    return WeightLayout(constants(w.stride()), constants(w.shape[2:]), K, C)


class Spreading(NamedTuple):
    """The weight that is written: [rows, merged * C], where a row is one tap of one filter."""

    filter: tuple[int, ...]
    rows: int
    merged: int  # groups that become one
    transposed: bool
    flipped: bool  # the old weight's taps are in reverse
    phases: tuple[int, ...]
    all_phases: int
    together: int
    spacing: tuple[int, ...]  # of the real taps, if zeros stand between them


@triton.jit
def spread_kernel(
    w_ptr: tl.tensor, spread_ptr: tl.tensor, OLD: tl.constexpr, NEW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = OLD.K
    COLUMNS: tl.constexpr = NEW.merged * OLD.C
    program, c_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(COLUMNS, BLOCK_C)
    column = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)  # [C]
    row = program // c_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)  # [ROWS]
    channel, new_tap = unravel(row, NEW.filter)
    group, rest = divide(channel, K * NEW.all_phases)
    owner, c = divide(column, OLD.C)

    k = rest // NEW.together % K
    _, phase = unravel(rest // (NEW.together * K) * NEW.together + rest % NEW.together, NEW.phases)
    old_tap, real = (), row < NEW.rows
    for axis in tl.static_range(len(new_tap)):
        if NEW.transposed:  # a phase has every so many taps, in reverse
            tap = phase[axis] + (NEW.filter[axis] - 1 - new_tap[axis]) * NEW.phases[axis]
            old_tap += (tap // NEW.spacing[axis],)
            real &= tap % NEW.spacing[axis] == 0
        else:  # a folded row has all of them, further down
            tap = new_tap[axis] - phase[axis]
            old_tap += (OLD.filter[axis] - 1 - tap if NEW.flipped else tap,)
        real &= within(old_tap[axis], OLD.filter[axis])
    if NEW.transposed:  # the weight is [groups * C, K, ...]
        filters, inputs = group * OLD.C * OLD.strides[0] + k * OLD.strides[1], c * OLD.strides[0]
    else:
        filters, inputs = (group * K + k) * OLD.strides[0], c * OLD.strides[1]
    filters += offset_of(old_tap, OLD.strides)

    real = real[:, None] & (owner[None, :] == (group % NEW.merged)[:, None])
    block = gather(w_ptr + filters, inputs, real, True).to(tl.float32)
    bits = tl.where(block == 0, 0, block.to(tl.int32, bitcast=True))
    block = tl.where(real, bits, MINUS_ZERO).to(tl.float32, bitcast=True)
    mask = (row < NEW.rows)[:, None] & (column < COLUMNS)[None, :]
    tl.store(spread_ptr + row[:, None] * COLUMNS + column[None, :], block, mask=mask)


def spread(w: Tensor, problem: Problem, plain: Problem) -> Tensor:
    """Return the weight of `problem` as the forward problem `plain` takes it, channels-last."""
    (K, columns, *filter_size), phases = plain.weight_shape, plain.phases
    counts = phases.counts if phases else (1,) * problem.rank
    new = Spreading(
        constants(filter_size), K * plain.filter_taps, problem.groups // plain.groups,
        problem.transposed, problem.flipped,
        constants(counts), math.prod(counts), phases.together if phases else 1,
        spacing=tuple(map(int.__floordiv__, problem.dilation, (phases or problem).dilation)),
    )  # fmt: skip
    result, block_c = w.new_empty((K, *filter_size, columns)), min(next_power_of_2(columns), 32)
    spread_kernel[(cdiv(new.rows, 1024 // block_c) * cdiv(columns, block_c),)](
        w, result, layout_of_weight(w, problem), new, BLOCK_ROWS=1024 // block_c, BLOCK_C=block_c
    )
    return result.movedim(-1, 1)


def folded(problem: Problem, config: triton.Config) -> Problem:
    """Fill a tile that is wider than the layer with further rows of the output, if that gains.

    An implicit GEMM fetches each input once for every tap that reads it. With few output channels,
    too little arithmetic comes of each fetch, and the L2 cache sets the pace. F adjacent output
    rows share most of their inputs. So they can be one row with F times the channels, made by a
    filter that is F - 1 rows taller and moves F rows at a time. Each of its filters is the old one,
    shifted down and filled with zeros. For R = 3 and F = 4, that fetches 6 rows in place of 12.
    """
    K, block_k, size = problem.K // problem.groups, config.kwargs["BLOCK_K"], problem.weight_shape
    rows = min(block_k // K, MOST_FOLDED_ROWS)
    # Of a volume's two outer axes, the one along which the filter is longer.
    axes = [it for it in range(problem.rank - 1) if problem.stride[it] == problem.dilation[it] == 1]
    axis = max(axes, key=lambda it: size[2 + it], default=None)
    if (
        axis is None or min(rows, size[2 + axis]) < 2 or block_k < NARROWEST_FOLDED_TILE
        or size[1] < FEWEST_FOLDED_INPUTS or problem.filled or problem.phases
        or problem.precision == "fp8"
    ):  # fmt: skip
        return problem

    def along_axis(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *values[:axis], value, *values[axis + 1 :]

    ones, extra = (1,) * problem.rank, -problem.output_shape[2 + axis] % rows
    counts, taller = along_axis(ones, rows), size[2 + axis] + rows - 1
    return dataclasses.replace(
        problem, K=problem.K * rows, stride=along_axis(problem.stride, rows),
        padding_end=along_axis(problem.padding_end, problem.padding_end[axis] + extra),
        R=taller if axis == problem.rank - 2 else problem.R,
        L=taller if axis == problem.rank - 3 else problem.L,
        filled=True, flipped=False, phases=Phases(counts, counts, ones, (0,) * problem.rank, K, 1),
    )  # fmt: skip


def fold_rows(
    w: torch.Tensor, problem: Problem, config: triton.Config
) -> tuple[torch.Tensor, Problem]:
    """Return the weight and the problem that the GEMM gets."""
    wide = folded(problem, config)
    return (w, problem) if wide is problem else (spread(w, problem, wide), wide)
