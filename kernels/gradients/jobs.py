"""One launch for two jobs of the same kind, such as reading the input and the output's gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Job(NamedTuple):
    programs: int = 0
    arguments: tuple[Any, ...] | None = None  # the function's, from its second on


@triton.jit(do_not_specialize=["first_programs"])
def both_kernel(
    FUNCTION: tl.constexpr, first: tl.tuple, second: tl.tuple, first_programs: tl.tensor,
    HAS_FIRST: tl.constexpr, HAS_SECOND: tl.constexpr,  # Triton 3.6 cannot test a tuple with a None
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if HAS_FIRST and program < first_programs:
        FUNCTION(program, *first)
    if HAS_SECOND and program >= first_programs:
        FUNCTION(program - first_programs, *second)


def launch_both(function: triton.JITFunction, first: Job, second: Job) -> None:
    """The first argument of `function` is the number of a program within its job."""
    if programs := first.programs + second.programs:
        both_kernel[(programs,)](
            FUNCTION=function, first=first.arguments, second=second.arguments,
            first_programs=first.programs,
            HAS_FIRST=first.programs > 0, HAS_SECOND=second.programs > 0,
        )  # fmt: skip
