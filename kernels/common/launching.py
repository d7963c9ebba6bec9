"""Arguments that many launches share, written so that a new size needs no new kernel.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. Its
`do_not_specialize` prevents that for a scalar, but is ignored inside a tuple. So sizes and strides
are marked as `Varying`, and the runtime compiles one kernel for all of their values.
"""

import functools
import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem

IN_INTERPRETER = tl.constexpr(triton.knobs.runtime.interpret)


class Varying(int):
    """An integer that changes with the batch or the image. To Triton itself it is a plain int."""


def varying(*values: int) -> tuple[int, ...]:
    return tuple(map(Varying, values))


def sizes_of(problem: Problem) -> tuple[int, ...]:
    """(N, H, W, P, Q). A 1-D layer always has one row, which saves its kernel a division."""
    N, H, W, P, Q = varying(problem.N, problem.H, problem.W, problem.P, problem.Q)
    return (N, 1, W, 1, Q) if problem.H == problem.P == problem.R == 1 else (N, H, W, P, Q)


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The compiler learns what holds at any size: which axis is contiguous, and whether pixels
    lie a multiple of 16 elements apart, as channels-last ones often do. That allows wide loads.
    """
    if tensor.stride(-1) % 16 == 0:
        return tensor.stride()
    return tuple(stride if stride == 1 else Varying(stride) for stride in tensor.stride())


def constants(values: Iterable[int]) -> tuple[int, ...]:
    """A constant tuple that a kernel can pass to a function which also takes run-time ones."""
    return tuple(values) if IN_INTERPRETER.value else tl.constexpr(tuple(values))


def in_units(tensor: torch.Tensor, run: int = 1) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its strides, each as a number of units and the size of a unit, which is a constant.

    A wide load needs an aligned address, and Triton itself notices only multiples of 16. Along the
    channels, what is aligned holds at any size. Along the pixels, the caller vouches for `run`.
    """
    strides = tensor.stride()
    others = (stride for stride in strides if stride != 1)
    unit = math.gcd(8 if strides[1] == 1 else run, *others)
    units = tuple(1 if stride == 1 else Varying(stride // unit) for stride in strides)
    return units, tuple(1 if stride == 1 else unit for stride in strides)


@functools.cache
def count_multiprocessors(device: torch.device) -> int:
    """For a persistent grid. A plan that is only looked at gets an H100's, the interpreter one."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 132 if device.type == "meta" else 1


@triton.jit
def as_bound(scalar: tl.tensor) -> tl.tensor:
    """`loop_bound`, for a value that the kernel computes."""
    if IN_INTERPRETER:
        return scalar.handle.data.item()
    else:
        return scalar


def loop_bound(value: int) -> int:
    """A run-time bound for a `for` loop. Triton 3.6's interpreter can only loop to a constant."""
    return tl.constexpr(value) if triton.knobs.runtime.interpret else value


def options_of(config: triton.Config) -> dict[str, int | None]:
    """The config without its block sizes, for a launcher that passes those itself."""
    options = {name: getattr(config, name) for name in ("num_warps", "num_stages", "maxnreg")}
    return {name: value for name, value in options.items() if value is not None}


def compiles_for_mma_sync() -> bool:
    """Whether the tensor cores take both operands from registers, so that a tile needs more."""
    target = tl.target_info.current_target()
    return target is not None and target.arch not in range(90, 120)


def compiles_for_hopper() -> bool:
    """The interpreter counts as one."""
    target = tl.target_info.current_target()
    return target is None or target.arch == 90


def register_cap(registers: int) -> dict[str, int]:
    """A launch's option that suits Hopper, and would only make other GPUs spill."""
    return {"maxnreg": registers} if compiles_for_hopper() else {}


def warps_that_fit(on_hopper: int) -> int:
    """On other GPUs a tile takes more registers, so twice as many warps share it."""
    return on_hopper if compiles_for_hopper() else 2 * on_hopper


def packed(function: triton.JITFunction, *positional: Any, **keywords: Any) -> tuple[Any, ...]:
    """The arguments of a function as one tuple, for a kernel that passes them on to it."""
    signature = inspect.signature(function.fn)
    return tuple(
        tl.constexpr(value) if signature.parameters[name].annotation is tl.constexpr else value
        for name, value in signature.bind(*positional, **keywords).arguments.items()
    )
