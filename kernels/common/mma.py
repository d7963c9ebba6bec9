"""The accumulator of a main loop. All that depends on the number format is behind three calls:

    acc = new_accumulator(M, N, MMA)
    for ...:
        acc = accumulate(acc, a, b, MMA)
    total = final_sum(acc, MMA)

A tensor core truncates when it adds, so a long sum inside it drifts towards zero. With *accumulator
promotion*, each iteration's MMAs start from zero, and their result is added by an ordinary fp32
instruction, which rounds to nearest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.scaling import (
    LOW_SCALE,
    RAISED,
    floor_of_a_term,
    tf32_parts,
    three_mmas,
)
from triton_conv.kernels.common.workarounds import fma_here, zeros


class Mma(NamedTuple):
    """How a main loop multiplies and accumulates. Kernels are compiled for it, as `MMA`."""

    # "16-bit" and "fp8" blocks go to the tensor cores as they are loaded. "tf32" ones are fp32
    # blocks that went through `in_registers`. "fp32" ones are multiplied without the tensor cores.
    operands: str
    parts: int = 1  # 2 emulates fp32, and always promotes
    scaled: bool = False  # each row of `a` comes with a block scale
    promotes: bool = False
    # It computes (b.T @ a.T).T. One of Hopper's MMAs has 64 rows and up to 256 columns, so the
    # shorter side of a tile should be its rows. Block scales must belong to rows, and forbid this.
    transposed: bool = False


def mma_of_split(problem: Problem, **how: bool) -> Mma:
    """Return the MMA of a kernel whose operands an earlier launch has split. `how` sets flags."""
    return Mma("fp8" if problem.precision == "fp8" else "16-bit", problem.format.parts, **how)


def mma_in_registers(problem: Problem, promotes: bool = False) -> Mma:
    """Return the MMA of a kernel that reads the caller's tensors, and converts them as it goes."""
    operands = "tf32" if problem.dtype == torch.float32 else "16-bit"
    return Mma(operands, problem.format.parts, promotes=promotes)


class Operand(NamedTuple):
    """One iteration's block of an operand."""

    high: tl.tensor
    low: tl.tensor  # read only if there are two parts
    scale: tl.tensor  # [M, 1]: of the rows of `a`, or 1


class Accumulator(NamedTuple):
    """The compiler removes the fields that an `MMA` does not use."""

    total: tl.tensor  # [M, N]
    pending: tl.tensor  # [M, N]: what is still to be added to the total
    scale: tl.tensor  # of `pending`; or with no promotion, the unit that the total is in
    # [M, 1]: of all the block scales so far, the largest magnitude and the lowest value. They give
    # the error floor, because a block that underflowed has a negative scale.
    largest_scale: tl.tensor
    lowest_scale: tl.tensor


@triton.jit
def unscaled(high: tl.tensor, low: tl.tensor) -> Operand:
    return Operand(high, low, tl.full((1, 1), 1, tl.float32))


@triton.jit
def load_parts(
    ptr: tl.tensor, low_offset: tl.tensor, offsets: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr
) -> Operand:
    """Load a block of a split operand, whose low parts lie `low_offset` after the high ones."""
    high = tl.load(ptr + offsets, mask=mask, other=0.0)
    low = tl.load(ptr + low_offset + offsets, mask=mask, other=0.0) if PARTS == 2 else high
    return unscaled(high, low)


@triton.jit
def in_registers(block: tl.tensor, MMA: tl.constexpr) -> Operand:
    """Make an operand of a block of the caller's values. For TF32, it is RAISED times them."""
    if MMA.operands != "tf32":
        return unscaled(block, block)
    else:
        high, low = tf32_parts(block * RAISED)
        if MMA.parts == 1:  # rounding the bits of a NaN can give a number: `block * 0` undoes that
            high = tl.fma(block, 0.0, high)
        return unscaled(high, low)


@triton.jit
def transposed(operand: Operand) -> Operand:
    return Operand(operand.high.T, operand.low.T, operand.scale)


@triton.jit
def new_accumulator(M: tl.constexpr, N: tl.constexpr, MMA: tl.constexpr) -> Accumulator:
    total = zeros(N, M) if MMA.transposed else zeros(M, N)
    scale = total if MMA.parts == 2 else tl.full((M, 1), 1, tl.float32)
    return Accumulator(total, total, scale, zeros(M, 1), zeros(M, 1))


@triton.jit
def accumulate(acc: Accumulator, a: Operand, b: Operand, MMA: tl.constexpr) -> Accumulator:
    """Add a @ b, for an `a` of [M, terms] and a `b` of [terms, N]."""
    total, pending, scale = acc.total, acc.pending, acc.scale
    largest, lowest = acc.largest_scale, acc.lowest_scale
    if MMA.scaled:
        largest, lowest = tl.maximum(largest, tl.abs(a.scale)), tl.minimum(lowest, a.scale)
    if MMA.transposed:
        a, b = transposed(b), transposed(a)

    if MMA.operands == "fp32":  # compensated, so that it takes sums of any length
        product = tl.dot(a.high, b.high, input_precision="ieee")
        total, pending = add_compensated(total, pending, product)
    elif MMA.operands == "tf32" and MMA.parts == 2:
        total = tl.fma(three_mmas(a, b), 1.0, total)
    elif MMA.parts == 2:
        # a * b = high * high + (low * high + high * low) / 2048. Low * low is below fp32's
        # precision. High * high is added one iteration late: in this order, the threads make each
        # addition while the tensor cores work on another MMA.
        cross = tl.dot(a.low, b.high)
        total = fma_here(pending, scale, total)
        cross = tl.dot(a.high, b.low, cross)
        pending, scale = tl.dot(a.high, b.high), a.scale.broadcast_to(total.shape)
        total = tl.fma(cross, scale * (1 / LOW_SCALE), total)
    elif MMA.promotes:  # `total + dot` would not do: Triton folds that back into the dot
        total = tl.fma(tl.dot(a.high, b.high), a.scale, total)
    elif MMA.scaled:
        # Changing the total's unit to this block's scale is exact, and takes half the registers
        # of promotion. A block of zeros has the scale 0, and leaves the unit alone.
        unit = tl.where(a.scale != 0, a.scale, scale)
        total, scale = tl.dot(a.high, b.high, total * (scale / unit)), unit
    else:  # beside the 11 bits of a 16-bit or TF32 result, a short sum's drift is small
        total = tl.dot(a.high, b.high, total)
    return Accumulator(total, pending, scale, largest, lowest)


@triton.jit
def with_lowest_scale(acc: Accumulator, lowest_scale: tl.tensor) -> Accumulator:
    return Accumulator(acc.total, acc.pending, acc.scale, acc.largest_scale, lowest_scale)


@triton.jit
def final_sum(acc: Accumulator, MMA: tl.constexpr) -> tl.tensor:
    """Return the [M, N] sum. If `b` has scales of its own, they are still to be applied."""
    total = acc.total
    if MMA.operands == "tf32":
        total *= 1 / RAISED**2
    elif MMA.parts == 2:
        total = fma_here(acc.pending, acc.scale, total)
    elif MMA.scaled and not MMA.promotes:
        total *= acc.scale
    return total.T if MMA.transposed else total


@triton.jit
def pieces_of(block: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """Cut a [PIXELS, K] block between its pixels. No value leaves its register."""
    if PIECES == 1:
        return (block,)
    else:
        halves = block.reshape(2, block.shape[0] // 2, block.shape[1]).permute(1, 2, 0).split()
        return pieces_of(halves[0], PIECES // 2) + pieces_of(halves[1], PIECES // 2)


@triton.jit
def missed_floor(
    acc: Accumulator, total: tl.tensor, column_scales: tl.tensor,
    TERMS: tl.constexpr, MMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return each row's error floor if one of its sums is below that, and 0 if none is.

    A row has a floor if one of its blocks underflowed, or if a column did. Both `total` and the
    floor are in units of the columns' scales. A column of zeros makes no error.
    """
    underflowed = (acc.lowest_scale < 0) | (tl.min(column_scales, 1, keep_dims=True) < 0)
    floor = tl.where(underflowed, acc.largest_scale * (TERMS * floor_of_a_term(MMA.parts)), 0.0)
    sizes = tl.abs(total) + tl.where(column_scales == 0, float("inf"), 0.0)
    return tl.max(tl.where(tl.min(sizes, 1, keep_dims=True) < floor, floor, 0.0), 1)
