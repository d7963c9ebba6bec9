"""Launch options that depend on the GPU, and one launch that does two jobs."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.args import Varying
from triton_conv.kernels.common.workarounds import IN_INTERPRETER, each_constant


@functools.cache
def count_sms(device: torch.device) -> int:
    """Return the device's number of SMs. The meta device has an H100's, and the CPU has one."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 132 if device.type == "meta" else 1


def options_of(config: triton.Config) -> dict[str, int | None]:
    """Return the config without its block sizes, for a launcher that passes those itself."""
    options = {name: getattr(config, name) for name in ("num_warps", "num_stages", "maxnreg")}
    return {name: value for name, value in options.items() if value is not None}


def compiles_for_mma_sync() -> bool:
    """Return whether the tensor cores take both operands from registers, and so need more."""
    target = tl.target_info.current_target()
    return target is not None and target.arch not in range(90, 120)


def compiles_for_hopper() -> bool:
    """Return whether kernels are being compiled for Hopper. The interpreter counts as Hopper."""
    target = tl.target_info.current_target()
    return target is None or target.arch == 90


def register_cap(registers: int) -> dict[str, int]:
    """Return a launch's option that caps the registers on Hopper. Other GPUs would only spill."""
    return {"maxnreg": registers} if compiles_for_hopper() else {}


def warps_that_fit(on_hopper: int) -> int:
    """Return a launch's warps: twice as many off Hopper, where a tile takes more registers."""
    return on_hopper if compiles_for_hopper() else 2 * on_hopper


def packed(function: triton.JITFunction, **arguments: Any) -> tuple[Any, ...]:
    """Return these arguments as one tuple, which a kernel passes on with `call_packed`."""
    annotations = function.fn.__annotations__
    return tuple(
        tl.constexpr(arguments[name]) if annotations.get(name) is tl.constexpr else arguments[name]
        for name in function.arg_names
        if name in arguments
    )


@triton.jit
def call_packed(FUNCTION: tl.constexpr, first: tl.tensor, arguments: tl.tuple) -> None:
    """Call FUNCTION(first, *arguments)."""
    if IN_INTERPRETER:  # there a constant in a tuple keeps its wrapper, and acts as no int does
        FUNCTION(first, *[it.value if isinstance(it, tl.constexpr) else it for it in arguments])
    else:
        FUNCTION(first, *arguments)


class Job(NamedTuple):
    """So many programs of a function, whose first parameter is a program's number in the job."""

    programs: int = 0
    arguments: tuple[Any, ...] | None = None  # the others, from `packed`


class Jobs(NamedTuple):
    """Two jobs that share a launch, such as reading the input and reading the weight."""

    first: tl.tuple
    second: tl.tuple
    first_programs: tl.tensor
    has_first: tl.constexpr  # Triton 3.6 cannot compare a tuple with None if it holds a None
    has_second: tl.constexpr


@triton.jit
def run_jobs(jobs: Jobs, FIRST: tl.constexpr, SECOND: tl.constexpr) -> None:
    program = tl.program_id(0)
    if jobs.has_first and program < jobs.first_programs:
        call_packed(FIRST, program, jobs.first)
    if jobs.has_second and program >= jobs.first_programs:
        call_packed(SECOND, program - jobs.first_programs, jobs.second)


def launch_jobs(kernel: triton.JITFunction, first: Job, second: Job) -> None:
    """Launch a kernel that passes its one argument on to `run_jobs`, unless both jobs are empty."""
    if programs := first.programs + second.programs:
        present = each_constant((first.programs > 0, second.programs > 0))
        jobs = Jobs(first.arguments, second.arguments, Varying(first.programs), *present)
        kernel[(programs,)](jobs)
