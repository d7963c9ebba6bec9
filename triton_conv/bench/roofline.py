"""The two limits on any kernel's speed, measured on the GPU at hand."""

import torch
import triton
import triton.language as tl

from triton_conv.bench.flags import Flags
from triton_conv.bench.results import Ceilings
from triton_conv.bench.timing import measure

COPY_BYTES = 2**29
MATRIX_SIZE = 8192


@triton.jit
def multiply_add_kernel(ptr: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Nothing but independent fp32 multiply-adds on registers: no real kernel can do better."""
    pointers = ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(pointers)
    for _ in tl.range(STEPS, loop_unroll_factor=64):
        value = tl.fma(value, value, -1.5)  # stays within [-1.5, 1.5]
    tl.store(pointers, value)


def measure_ceilings() -> Ceilings:
    tf32 = Flags(tf32=True).run(lambda: _matmul_rate(torch.float32))
    rates = {"fp32": _multiply_add_rate(), "tf32": tf32, "fp16": _matmul_rate(torch.float16)}
    return Ceilings(_copy_rate(), rates)


def _copy_rate() -> float:
    source = torch.rand(COPY_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / measure(lambda: target.copy_(source)).ms * 1e3  # read and written


def _multiply_add_rate() -> float:
    steps, block = 16384, 1024
    programs = 64 * torch.cuda.get_device_properties().multi_processor_count
    values = torch.rand(programs * block, device="cuda")
    timing = measure(lambda: multiply_add_kernel[(programs,)](values, steps, block))
    return 2 * steps * values.numel() / timing.ms * 1e3


def _matmul_rate(dtype: torch.dtype) -> float:
    a, b = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE, device="cuda", dtype=dtype)
    a @ b.T  # loads cuBLAS
    return 2 * MATRIX_SIZE**3 / measure(lambda: a @ b.T).ms * 1e3
