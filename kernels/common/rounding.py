"""How long a sum may be before its rounding errors could add up to more than is promised.

docs/accuracy.md promises an error of at most 3e-5 of the sum of the terms' magnitudes, in fp32.
One rounding is at most 2**-24 of that sum, so there is room for 503 roundings. Errors of one sign
do add up, as on constant data. So one accumulator takes at most the format's `most_roundings`, and
the rest of the 503 is for the split-K reduction and the epilogue.

A tensor core truncates each term as it adds it, by up to 1.25 * 2**-24 of the sum. The format's
`longest_mma_sum` uses up what is left of its promise after the operands or the result are rounded.
"""

import triton
import triton.language as tl

from triton_conv.core.problem import Problem


def most_iterations(problem: Problem, terms: int, additions: int = 2) -> int:
    """Return the limit for a main loop whose iterations each sum `terms` in the tensor cores.

    Each iteration then makes so many `additions` to the promoted accumulator.
    """
    inside = terms * 9 // 8 + 16  # the MMA's truncation, and the 22 bits of high and low parts
    return max((problem.format.most_roundings - inside) // additions, 1)


def must_promote(problem: Problem) -> bool:
    """Return whether fprop's reduction is too long for the tensor cores' own accumulation."""
    return problem.reduction > problem.format.longest_mma_sum


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, term: tl.tensor) -> tl.tuple:
    """Kahan's summation: return the new total, and what its rounding lost, for the next call."""
    term += lost
    new_total = tl.fma(term, 1.0, total)  # Triton would fold `total + term` into a tl.dot
    lost = term - (new_total - total)
    # An infinite total has lost NaN, and must stay infinite.
    return new_total, tl.where(tl.abs(lost) < float("inf"), lost, 0.0)
