"""The two loops of the guard: a lower bound on an output's terms, and a sum that is always right.

Both run over a *tile* of a GEMM, whichever pass it belongs to. `LOAD(tile, i, SHAPE, LOOP)`
returns that iteration's `Terms`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import TensorView
from triton_conv.kernels.common.mma import in_registers
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.scaling import RAISED, three_mmas
from triton_conv.kernels.common.workarounds import IN_INTERPRETER, as_bound, zeros

INF = tl.constexpr(float("inf"))
# The check gives up on an output that, at its rate so far, would end below this part of its floor.
HOPELESS = tl.constexpr(0.25)
# Between two looks at its progress, it takes this part of the iterations that it seems to need, and
# at most multiplies those that it has taken by MOST_GROWTH.
CAUTION, MOST_GROWTH = tl.constexpr(0.8), tl.constexpr(3.0)


class Operands(NamedTuple):
    """The two tensors as the caller gave them. In wgrad, `w` is `dy`."""

    x: TensorView
    w: TensorView


class Terms(NamedTuple):
    """One iteration's operands, and which of their values belong to terms of the real layer."""

    a: tl.tensor  # [ROWS, TERMS]
    b: tl.tensor  # [TERMS, COLUMNS]
    a_is_real: tl.tensor
    b_is_real: tl.tensor


@triton.jit
def is_small_integer(size: tl.tensor) -> tl.tensor:
    return (tl.floor(size) == size) & (size <= 2.0**24)


@triton.jit
def in_few_bits(sizes: tl.tensor) -> tl.tensor:
    """Round magnitudes to bf16, which has fp32's range if the very largest are capped first."""
    sizes = tl.minimum(sizes, 2.0**127)
    return sizes.to(tl.bfloat16) if tl.target_info.cuda_capability_geq(8) else sizes


@triton.jit
def terms_reach(
    floor: tl.tensor, wanted_rows: tl.tensor, LOAD: tl.constexpr, tile: tl.tuple,
    iterations: tl.tensor, most: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return for each wanted row whether each output's terms reach its `floor`, in magnitude.

    Any few of the terms give a lower bound, so the loop ends as soon as every output has enough.
    On ordinary data that takes a small part of the reduction. It gives up after `most`, or
    sooner if some output is so far behind that the whole reduction would not be enough.

    Sums of small integers must be exact, which reaching a floor does not show. So while a column's
    filter may be made of integers, the terms whose input is an integer do not count.
    """
    is_open = ((floor != 0) & wanted_rows[:, None]).broadcast_to(LOOP.rows, LOOP.columns)
    bound = tl.where(is_open, 0.0, INF)
    may_be_integers = tl.max(is_open.to(tl.int32), 0)
    floor = tl.where(floor < INF, tl.maximum(floor, 2.0**-126), float("nan"))  # never reached
    any_integers = tl.max(may_be_integers) != 0
    # A spread that divides the number of iterations would come back to the same terms.
    spread = tl.where(iterations % max(LOOP.spread, 1) == 0, 1, LOOP.spread)
    done, i = tl.zeros((), tl.int32), tl.cast(LOOP.first_iteration, tl.int32)
    most = tl.minimum(iterations, most)
    # No output counts as hopeless before so many iterations.
    trial = tl.minimum(tl.maximum(iterations // 8, 4), 64)
    goal = tl.where(any_integers, tl.minimum(most, 2), 0)
    while done < goal:
        terms = LOAD(tile, i, SHAPE, LOOP)
        a, b = tl.abs(terms.a.to(tl.float32)), tl.abs(terms.b.to(tl.float32))
        if any_integers:
            may_be_integers &= tl.min(is_small_integer(b).to(tl.int32), 0)
            any_integers = tl.max(may_be_integers) != 0
        if any_integers:
            a = tl.where(is_small_integer(a), 0.0, a)
        bound = tl.dot(in_few_bits(a), in_few_bits(b), bound)

        done, i = done + 1, (i + spread) % iterations
        if done == goal:  # from the output that is furthest behind, guess how many more it takes
            reached = tl.min(bound * (1 / floor))
            is_hopeless = (done >= trial) & (reached * iterations < done * HOPELESS)
            if (reached < 1.001) & ~is_hopeless:  # not 1, because the division has rounded
                guess = tl.minimum(done / reached * CAUTION, done * MOST_GROWTH).to(tl.int32)
                goal = tl.minimum(tl.maximum(guess, done + 1), most)
    return tl.min(tl.where(bound >= floor, 1, 0), 1) != 0


@triton.jit
def product_of_parts(terms: Terms, LOOP: tl.constexpr) -> tl.tensor:
    """Multiply on the tensor cores, in TF32 parts, which need no scale. An overflow gives inf."""
    MMA: tl.constexpr = LOOP.mma
    if MMA.operands != "tf32" or not (IN_INTERPRETER or tl.target_info.cuda_capability_geq(8)):
        return tl.dot(terms.a, terms.b, input_precision="ieee")
    else:
        a, b = in_registers(terms.a, MMA), in_registers(terms.b, MMA)
        return (three_mmas(a, b) if MMA.parts == 2 else tl.dot(a.high, b.high)) * (1 / RAISED**2)


@triton.jit
def finite_product(terms: Terms, LOOP: tl.constexpr) -> tl.tensor:
    """Multiply the finite values as they are. That is slow, and overflows only if the terms do."""
    a = tl.where(tl.abs(terms.a.to(tl.float32)) < INF, terms.a, tl.zeros_like(terms.a))
    b = tl.where(tl.abs(terms.b.to(tl.float32)) < INF, terms.b, tl.zeros_like(terms.b))
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def sum_tile(
    PRODUCT: tl.constexpr, LOAD: tl.constexpr, tile: tl.tuple, first: tl.tensor, end: tl.tensor,
    SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum these iterations with a promoted accumulator. A long sum is compensated too."""
    total = zeros(LOOP.rows, LOOP.columns)
    lost = tl.zeros_like(total)
    for i in range(as_bound(end - first)):
        product = PRODUCT(LOAD(tile, tl.cast(first + i, tl.int32), SHAPE, LOOP), LOOP)
        if LOOP.is_long:
            total, lost = add_compensated(total, lost, product)
        else:
            total = tl.fma(product, 1.0, total)  # Triton would fold a `+` into the tl.dot
    return total


@triton.jit
def classes_of(block: tl.tensor, is_real: tl.tensor) -> tl.tuple:
    """Return, in fp16: 1 for a real value, its sign, 1 if it is not finite, and an inf's sign."""
    block = block.to(tl.float32)
    sign = tl.where(block > 0, 1.0, tl.where(block < 0, -1.0, 0.0))
    non_finite = tl.where(tl.abs(block) < INF, 0.0, 1.0)
    real = tl.where(is_real, 1.0, 0.0).broadcast_to(block.shape)
    half: tl.constexpr = tl.float16
    return real.to(half), sign.to(half), non_finite.to(half), (sign * non_finite).to(half)


@triton.jit
def non_finite_sums(
    wanted: tl.tensor, LOAD: tl.constexpr, tile: tl.tuple, first: tl.tensor, end: tl.tensor,
    SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return inf or NaN where a real term is not finite, and 0 elsewhere.

    A GEMM also multiplies zeros that are no terms of the layer, and 0 * inf is a NaN. So this one
    counts each output's real terms that are not finite, and adds up their signs. A NaN, or an inf
    times zero, has no sign. So the sum is infinite if the signs add up to plus or minus the count,
    and NaN otherwise. A NaN stays one, so the loop ends once every wanted output is NaN.
    """
    count = zeros(LOOP.rows, LOOP.columns)
    signs, i = tl.zeros_like(count), tl.cast(first, tl.int32)
    while (i < end) & (tl.max((wanted & (tl.abs(signs) == count)).to(tl.int32)) != 0):
        terms = LOAD(tile, i, SHAPE, LOOP)
        a_real, a_sign, a_non_finite, a_infinity = classes_of(terms.a, terms.a_is_real)
        b_real, b_sign, b_non_finite, b_infinity = classes_of(terms.b, terms.b_is_real)
        count = tl.dot(a_non_finite, b_real, tl.dot(a_real, b_non_finite, count))
        signs = tl.dot(a_infinity, b_sign, tl.dot(a_sign, b_infinity, signs))
        i += 1
    return tl.where(count > 0, tl.where(tl.abs(signs) == count, signs, 0.0) * INF, 0.0)


@triton.jit
def sum_non_finite_tile(
    wanted: tl.tensor, LOAD: tl.constexpr, tile: tl.tuple, first: tl.tensor, end: tl.tensor,
    SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the `wanted` outputs, whose fast sum was not finite. Usually the true one is not."""
    total = non_finite_sums(wanted, LOAD, tile, first, end, SHAPE, LOOP)
    if tl.max((wanted & (total == 0)).to(tl.int32)) != 0:
        total += sum_tile(finite_product, LOAD, tile, first, end, SHAPE, LOOP)
    return total
