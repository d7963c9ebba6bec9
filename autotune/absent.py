"""Compiling what a launcher would launch, for a GPU that need not be present.

The launcher runs on meta tensors, which have shapes and no memory. This replaces Triton's driver,
and cannot work in the interpreter, so it belongs in a process of its own: see `workers.py`.
"""

import collections
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from triton_conv.problem import Problem


class AbsentGpu:
    """As much of a driver as Triton needs to specialise and compile a kernel."""

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return self.target.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


class Call(NamedTuple):
    """One whole convolution, as much as the compiler can tell of it."""

    launcher: Callable[..., None]
    problem: Problem
    config: triton.Config
    bias: bool


class Launch(NamedTuple):
    kernel: triton.JITFunction
    programs: int
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def key(self) -> str:
        """Launches with one key compile to the same code."""
        args = [(a.dtype, a.data_ptr() % 16) if torch.is_tensor(a) else a for a in self.args]
        return repr((self.kernel.__name__, args, self.keywords))

    def compile(self) -> triton.compiler.CompiledKernel:
        return self.kernel.warmup(*self.args, grid=(1,), **self.keywords)


class Resources(NamedTuple):
    kernel: str
    warps: int
    registers: int  # of a thread
    spilled: int  # bytes of a thread that did not fit its registers
    shared: int  # bytes of a program


def record(launcher: Callable[..., None], *arguments: Any) -> list[Launch]:
    """The launches that `launcher(*arguments)` asks for, none of which is made."""
    launches = []

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        programs = (grid(keywords) if callable(grid) else grid)[0]
        launches.append(Launch(kernel, programs, args, keywords))

    with mock.patch.object(triton.JITFunction, "run", note):
        launcher(*arguments)
    return launches


def launches_of(call: Call) -> dict[str, Launch]:
    """By key, in order; one that is repeated for each chunk counts once."""
    problem = call.problem
    layout = torch.channels_last if problem.layout == "channels_last" else torch.contiguous_format
    x, w, y = (
        torch.empty(shape, dtype=problem.dtype, device="meta", memory_format=layout)
        for shape in (problem.input_shape, problem.weight_shape, problem.output_shape)
    )
    bias = x.new_empty(problem.K) if call.bias else None
    return {it.key: it for it in record(call.launcher, x, w, bias, y, problem, call.config)}


def _cuobjdump(kernel: triton.compiler.CompiledKernel, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def resources(kernel: triton.compiler.CompiledKernel) -> Resources:
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _cuobjdump(kernel, "-res-usage")))
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return Resources(kernel.name, warps, int(usage["REG"]), int(usage["STACK"]), shared)


def instructions(kernel: triton.compiler.CompiledKernel) -> collections.Counter[str]:
    """How often each instruction stands in the machine code; a loop's body counts once."""
    sass = _cuobjdump(kernel, "-sass")
    return collections.Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([A-Z0-9_]+)", sass))
