"""The two loops of the guard: a lower bound on an output's terms, and a sum that is always right.

Both run over a *tile* of a GEMM, whichever pass it belongs to. `LOAD(tile, step, LAYER, WALK)`
returns that iteration's `Blocks`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import (
    RAISED,
    raised_and_rounded,
    raised_halves,
    three_products,
)
from triton_conv.kernels.common.launching import IN_INTERPRETER, as_bound
from triton_conv.kernels.common.rounding import add_compensated, with_lost

INF = tl.constexpr(float("inf"))


class Operands(NamedTuple):
    """The two tensors as the caller gave them. In the weight's gradient, `w` is `dy`."""

    x: tl.tensor
    w: tl.tensor
    x_strides: tl.tuple
    w_strides: tl.tuple


class Blocks(NamedTuple):
    """One iteration's operands, and which of their values belong to terms of the real layer."""

    a: tl.tensor  # [ROWS, TERMS]
    b: tl.tensor  # [TERMS, COLUMNS]
    a_is_real: tl.tensor
    b_is_real: tl.tensor


@triton.jit
def zero_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def is_small_integer(size: tl.tensor) -> tl.tensor:
    return (tl.floor(size) == size) & (size <= 2.0**24)


@triton.jit
def terms_reach(
    floor: tl.tensor, wanted: tl.tensor, LOAD: tl.constexpr, tile: tl.tuple,
    steps: tl.tensor, most_steps: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each `wanted` output, whether the magnitudes of its terms add up to at least `floor`.

    Any few of the terms give a lower bound, so the loop ends as soon as every output has enough.
    On ordinary data that takes a small part of the reduction. It gives up after `most_steps`, or
    sooner if some output is so far behind that the whole reduction would not be enough.

    A direct sum of small integers is exact, and no floor is low enough for that. So while a
    column's filter may be made of integers, the terms whose input is an integer do not count.
    """
    wanted &= floor != 0
    floor = tl.maximum(floor, 2.0**-126, tl.PropagateNan.ALL)
    bound = tl.where(wanted, 0.0, INF)  # [ROWS, COLUMNS]
    may_be_integers = tl.max(wanted.to(tl.int32), 0)  # [COLUMNS]
    any_integers = tl.max(may_be_integers) != 0
    # A spread that divides the number of steps would come back to the same terms.
    spread = tl.where(steps % max(WALK.spread, 1) == 0, 1, WALK.spread)
    going, done, step = any_integers, tl.zeros((), tl.int32), tl.cast(WALK.first_step, tl.int32)
    while going:
        blocks = LOAD(tile, step, LAYER, WALK)
        a, b = tl.abs(blocks.a.to(tl.float32)), tl.abs(blocks.b.to(tl.float32))
        if any_integers:
            may_be_integers &= tl.min(is_small_integer(b).to(tl.int32), 0)
            any_integers = tl.max(may_be_integers) != 0
        if any_integers:
            a = tl.where(is_small_integer(a), 0.0, a)
        bound = tl.dot(a, b, bound)  # TF32 truncates, so this stays a lower bound

        done, step = done + 1, (step + spread) % steps
        reached = tl.min(bound * (1 / floor))
        is_hopeless = (done >= tl.maximum(steps // 8, 8)) & (reached * steps < done * 0.25)
        going = (reached <= 1.001) & (done < tl.minimum(steps, most_steps)) & ~is_hopeless
    return ~wanted | ((bound >= floor) & (floor < INF))


@triton.jit
def product_of_parts(blocks: tl.tuple, WALK: tl.constexpr) -> tl.tensor:
    """On the tensor cores, in TF32 parts, which need no scale. An overflow gives inf or NaN."""
    HAS_TF32: tl.constexpr = IN_INTERPRETER or tl.target_info.cuda_capability_geq(8)
    if blocks.a.dtype != tl.float32 or not HAS_TF32:
        return tl.dot(blocks.a, blocks.b, input_precision="ieee")
    elif WALK.two_parts:
        return three_products(raised_halves(blocks.a), raised_halves(blocks.b)) * (1 / RAISED**2)
    else:
        return tl.dot(raised_and_rounded(blocks.a), raised_and_rounded(blocks.b)) * (1 / RAISED**2)


@triton.jit
def plain_product(blocks: tl.tuple, WALK: tl.constexpr) -> tl.tensor:
    """Of the values as they are. If some terms are not real, `with_non_finite` adds inf and NaN."""
    a, b = blocks.a, blocks.b
    if WALK.has_filling:
        a = tl.where(tl.abs(a.to(tl.float32)) < INF, a, tl.zeros_like(a))
        b = tl.where(tl.abs(b.to(tl.float32)) < INF, b, tl.zeros_like(b))
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def sum_tile(
    PRODUCT: tl.constexpr, LOAD: tl.constexpr, tile: tl.tuple, first: tl.tensor, end: tl.tensor,
    LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum is compensated, so its error does not grow with its length."""
    total = zero_tile(WALK.rows, WALK.columns)
    lost = tl.zeros_like(total)
    for step in range(as_bound(end - first)):
        blocks = LOAD(tile, tl.cast(first + step, tl.int32), LAYER, WALK)
        total, lost = add_compensated(total, lost, PRODUCT(blocks, WALK))
    return with_lost(total, lost)


@triton.jit
def classes_of(block: tl.tensor, is_real: tl.tensor) -> tl.tuple:
    """In fp16: 1 if a value is real, its sign, 1 if it is not finite, and the sign of an inf."""
    block = block.to(tl.float32)
    sign = tl.where(block > 0, 1.0, tl.where(block < 0, -1.0, 0.0))
    non_finite = tl.where(tl.abs(block) < INF, 0.0, 1.0)
    real = tl.where(is_real, 1.0, 0.0).broadcast_to(block.shape)
    half: tl.constexpr = tl.float16
    return real.to(half), sign.to(half), non_finite.to(half), (sign * non_finite).to(half)


@triton.jit
def with_non_finite(
    finite: tl.tensor, LOAD: tl.constexpr, tile: tl.tuple, steps: tl.tensor,
    LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Put inf and NaN where the real terms make them, although a GEMM multiplies the filling too.

    One product counts an output's terms that are not finite, and another adds up their signs. A
    NaN, or an inf times zero, has no sign. So the sum is infinite only if the two are as large.
    """
    count, signs = tl.zeros_like(finite), tl.zeros_like(finite)
    for step in tl.range(as_bound(steps), num_stages=1):
        blocks = LOAD(tile, tl.cast(step, tl.int32), LAYER, WALK)
        a_real, a_sign, a_non_finite, a_infinity = classes_of(blocks.a, blocks.a_is_real)
        b_real, b_sign, b_non_finite, b_infinity = classes_of(blocks.b, blocks.b_is_real)
        count = tl.dot(a_non_finite, b_real, tl.dot(a_real, b_non_finite, count))
        signs = tl.dot(a_infinity, b_sign, tl.dot(a_sign, b_infinity, signs))
    return finite + tl.where(count > 0, tl.where(tl.abs(signs) == count, signs, 0.0) * INF, 0.0)
