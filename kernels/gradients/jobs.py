"""One launch for two jobs of the same kind, such as reading the input and the output's gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.launching import Varying, constants


class Job(NamedTuple):
    programs: int = 0
    arguments: tuple[Any, ...] | None = None  # the function's, from its second on


@triton.jit
def run_both(
    FUNCTION: tl.constexpr, first: tl.tuple, second: tl.tuple, first_programs: tl.tensor,
    PRESENT: tl.constexpr,  # of each job. Triton 3.6 cannot test a tuple that holds a None
) -> None:  # fmt: skip
    """The first argument of FUNCTION is the number of a program within its job."""
    program = tl.program_id(0)
    if PRESENT[0] and program < first_programs:
        FUNCTION(program, *first)
    if PRESENT[1] and program >= first_programs:
        FUNCTION(program - first_programs, *second)


def launch_both(kernel: triton.JITFunction, first: Job, second: Job) -> None:
    """`kernel` passes its arguments on to `run_both`."""
    if programs := first.programs + second.programs:
        present = constants((first.programs > 0, second.programs > 0))
        kernel[(programs,)](first.arguments, second.arguments, Varying(first.programs), present)
