"""The time and memory of a call on the GPU, and the GPU's own peak throughput."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.bench.case import Call
from triton_conv.bench.flags import Flags
from triton_conv.bench.results import Peaks
from triton_conv.runtime.program import leaves

LEAST_RUNS, MOST_RUNS, TARGET_MS = 5, 100, 200
STEADY_SPREAD = 0.02
# The first call of a method may be slow: cuFFT makes its plans then. So a search has a budget.
LEAST_METHODS, SEARCH_SECONDS = 3, 3.0


class Timing(NamedTuple):
    ms: float  # the median
    spread: float  # the interquartile range over the median
    runs: int


def time_once(call: Callable[[], object]) -> float:
    """Return the milliseconds between two CUDA events around the call, from a cold L2 cache."""
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.zeros(5 * cache_bytes, dtype=torch.uint8, device="cuda")  # evicts whatever L2 held
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def measure(call: Callable[[], object]) -> Timing:
    """Time a series of calls, and again if it is unsteady: heavy work lowers the GPU's clock."""
    runs = min(max(round(TARGET_MS / time_once(call)), LEAST_RUNS), MOST_RUNS)
    first = _series(call, runs)
    return first if first.spread <= STEADY_SPREAD else _series(call, runs)


def _series(call: Callable[[], object], runs: int) -> Timing:
    low, median, high = statistics.quantiles(
        [time_once(call) for _ in range(runs)], n=4, method="inclusive"
    )
    return Timing(median, (high - low) / median, runs)


def try_briefly(methods: Mapping[str, Call], cuda_graph: bool) -> dict[str, float]:
    """Return the milliseconds of each method that ran. If none did, raise the last error."""
    times: dict[str, float] = {}
    deadline = time.monotonic() + SEARCH_SECONDS
    for number, (name, call) in enumerate(methods.items(), 1):
        if len(times) >= LEAST_METHODS and time.monotonic() > deadline:
            break
        try:
            times[name] = _brief_ms(call, cuda_graph)
        except RuntimeError:  # out of memory, or a library's refusal
            if not times and number == len(methods):
                raise
    return times


def _brief_ms(call: Call, cuda_graph: bool) -> float:
    call()
    call = as_graph_replay(call) if cuda_graph else call
    return min(time_once(call) for _ in range(LEAST_RUNS))


def extra_bytes(call: Call) -> int:
    """Return the peak of memory that the call asks torch for, not counting its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = sum(y.nbytes for y in leaves((call(),), torch.Tensor))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - results


def as_graph_replay(call: Call) -> Call:
    """Capture a call that has already run once. Until it is replayed, the output is all NaN."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
    for tensor in leaves((y,), torch.Tensor):
        tensor.fill_(torch.nan)

    def replay() -> Any:
        graph.replay()
        return y

    return replay


COPY_BYTES = 2**29
MATRIX_SIZE = 8192


@triton.jit
def multiply_add_kernel(ptr: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Do nothing but independent fp32 FMAs on registers, which no real kernel can outrun."""
    pointers = ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(pointers)
    for _ in tl.range(STEPS, loop_unroll_factor=64):
        value = tl.fma(value, value, -1.5)  # stays within [-1.5, 1.5]
    tl.store(pointers, value)


def measure_peaks() -> Peaks:
    tf32 = Flags(tf32=True).run(lambda: _matmul_rate(torch.float32))
    rates = {"fp32": _multiply_add_rate(), "tf32": tf32, "fp16": _matmul_rate(torch.float16)}
    return Peaks(_copy_rate(), rates)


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
