"""What the compiler makes of a call, for a GPU that need not be present.

Compiling for an absent GPU replaces Triton's driver, and cannot work in the interpreter, so it
belongs in a process of its own: see tuning/workers.py.
"""

import collections
import math
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from triton_conv.autotune.gpus import Architecture, Gpu
from triton_conv.autotune.registry import EVERY_RUNG
from triton_conv.core.problem import Problem
from triton_conv.lowering.passes import whole_call
from triton_conv.runtime.compiling import Variant, variant_of
from triton_conv.runtime.recorder import record
from triton_conv.runtime.target import dense_target

TENSOR_CORE = "HMMA", "HGMMA", "UTCHMMA"  # the instructions


class Call(NamedTuple):
    """One whole convolution, as much as the compiler can tell of it."""

    rung: str
    problem: Problem
    config: triton.Config
    bias: bool
    gpu: Gpu | None = None  # for a rung that chooses others


class Resources(NamedTuple):
    kernel: str
    warps: int
    registers: int  # of a thread
    spilled: int  # bytes of a thread that did not fit its registers
    shared: int  # bytes of a program
    tensor_memory: int  # columns of a program

    def shortage(self, architecture: Architecture) -> str | None:
        """Return why the kernel cannot load there, or None if it can."""
        if self.shared > architecture.shared_bytes:
            kib = math.ceil(self.shared / 1024)
            return f"needs {kib} KiB of shared memory, of {architecture.shared_kib}"
        if self.tensor_memory > (most := architecture.tensor_memory):
            return f"needs {self.tensor_memory} columns of tensor memory, of {most}"
        if not architecture.resident_programs(self.warps, self.registers, self.shared):
            return f"needs {self.registers} registers for each of {32 * self.warps} threads"
        return None


def kernels_of(call: Call) -> dict[str, tuple[Variant, int]]:
    """Return each compiled kernel that the call needs and its programs, by key and in order."""
    launcher = whole_call(call.problem, EVERY_RUNG[call.rung].on(call.gpu), call.config)
    target = dense_target(call.problem, call.gpu, call.bias)
    program = record(launcher, [*target.inputs, target.result], target.device)
    kernels: dict[str, tuple[Variant, int]] = {}
    for launch in program.launches:
        variant = variant_of(launch)
        kernels.setdefault(variant.key, (variant, math.prod(launch.grid)))
    return kernels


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
    columns = kernel.metadata.tmem_size or 0
    return Resources(kernel.name, warps, int(usage["REG"]), int(usage["STACK"]), shared, columns)


def instructions(kernel: triton.compiler.CompiledKernel) -> collections.Counter[str]:
    """Count each instruction in the machine code. A loop's body counts once."""
    sass = _cuobjdump(kernel, "-sass")
    return collections.Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([A-Z0-9_]+)", sass))


def load_widths(kernel: triton.compiler.CompiledKernel) -> collections.Counter[int]:
    """Count the loads from global memory, by the bytes that each moves for one thread."""
    loads = re.findall(r"\bLDG(?:STS)?((?:\.\w+)+)", _cuobjdump(kernel, "-sass"))
    bits = (re.search(r"\.[US]?(8|16|64|128)\b", modifiers) for modifiers in loads)
    return collections.Counter(int(it[1]) // 8 if it else 4 for it in bits)


def anonymous_ptx(kernel: triton.compiler.CompiledKernel) -> str:
    """Return its PTX with no names, line numbers or comments, which a rename or a move changes."""
    code = kernel.asm["ptx"].partition(".section")[0]  # debugging information follows
    code = re.sub(r"//.*|^\s*(\.loc|\.file|\$L__(tmp|func)).*", "", code, flags=re.MULTILINE)
    return " ".join(re.sub(rf"\b{kernel.name}(?=\b|_param_)", "", code).split())
