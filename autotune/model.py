"""The cost model: how long a config will take, for problems that no table knows.

A rung's time is a sum of counts, each at a price. The counts follow from the kernel, and stand in
the rung's file in rungs/. The prices are in prices.json, which `tools/measure/fit_model.py` fits
to measured timings.
"""

import functools
import json
from pathlib import Path

import triton

from triton_conv.autotune.hardware import Gpu
from triton_conv.autotune.rung import Counts
from triton_conv.problem import cdiv

PRICES = Path(__file__).parent / "prices.json"


@functools.cache
def prices() -> dict[str, dict[str, float]]:
    """By rung and count, in nanoseconds."""
    return json.loads(PRICES.read_bytes())["prices"]


def milliseconds(rung: str, counts: Counts) -> float:
    price = prices()[rung]
    return sum(price[name] * count for name, count in counts.items()) / 1e6


def schedule(
    programs: int, config: triton.Config, registers: int, shared: int, gpu: Gpu
) -> tuple[int, int]:
    """The programs that the busiest multiprocessor gets, and in how many waves it runs them."""
    registers = min(registers, config.maxnreg or 255)
    at_once = max(gpu.architecture.resident_programs(config.num_warps, registers, shared), 1)
    load = cdiv(programs, gpu.multiprocessors)
    return load, cdiv(load, at_once)
