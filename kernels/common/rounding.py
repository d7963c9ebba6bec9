"""How long a sum may be before its rounding errors could add up to more than is promised.

docs/accuracy.md promises an error of at most 3e-5 of the sum of the terms' magnitudes, in fp32.
One rounding is at most 2**-24 of that sum, so there is room for 503 roundings. Errors of one sign
do add up, as on constant data. So no accumulator takes more additions than the limits here allow.
"""

import triton
import triton.language as tl

from triton_conv.core.problem import Problem

# In one fp32 accumulator. The rest of the 503 is for adding split-K slices, and for the epilogue.
MOST_ROUNDINGS = {"fp32": 448, "tf32": 2**13, "fp16": 2**13, "bf16": 2**13}
# A tensor core truncates each term as it adds it, by up to 1.25 * 2**-24 of the sum. So many terms
# use up what is left of the promise after the operands or the result are rounded.
LONGEST_SUM_INSIDE = {"tf32": 3 * 2**12, "fp16": 2**14, "bf16": 2**16}


def most_roundings(problem: Problem) -> int:
    return MOST_ROUNDINGS[problem.number_format]


def most_iterations(problem: Problem, terms: int, additions: int = 2) -> int:
    """Of a main loop whose tensor cores sum so many terms, for so many additions outside them."""
    inside = terms * 9 // 8 + 16  # their truncation, and the 22 bits of high and low parts
    return max((most_roundings(problem) - inside) // additions, 1)


def is_too_long_inside(problem: Problem) -> bool:
    """Whether a forward pass in one part must promote its accumulator out of the tensor cores."""
    return problem.taps > LONGEST_SUM_INSIDE.get(problem.number_format, 0)


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, term: tl.tensor) -> tl.tuple:
    """Kahan's summation: return the new total, and what its rounding lost, for the next step."""
    term += lost
    new_total = tl.fma(term, 1.0, total)  # Triton would fold `total + term` into a tl.dot
    lost = term - (new_total - total)
    # An infinite total has lost NaN, and must stay infinite.
    return new_total, tl.where(tl.abs(lost) < float("inf"), lost, 0.0)
