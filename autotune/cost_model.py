"""The cost model: how long a config will take, for problems that no table knows.

A rung's time is a sum of counts, each at a price. The counts follow from the kernel, and stand in
the rung's file in rungs/. The prices are in prices.json, which `tools/measure/fit_model.py` fits
to measured timings.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts
from triton_conv.core.problem import Problem, cdiv

PRICES = Path(__file__).parent / "prices.json"
SPILL_PENALTY = 100  # so that a config which spills is chosen only if every other does too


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


def with_spills(counts: Counts, config: triton.Config, gpu: Gpu, tile: int, most: int) -> Counts:
    """The counts, made far larger if a `tile` of accumulators gives a thread over `most` of them.

    The configs and the prices are made for Hopper. Other GPUs also pass operands or products
    through registers, so the compiler spills at a smaller tile. `python -m tests.fit` shows where.
    """
    if gpu.is_hopper or tile <= most * 32 * config.num_warps:
        return counts
    return {name: SPILL_PENALTY * count for name, count in counts.items()}


def with_shares(config: triton.Config, *shares: int) -> list[triton.Config]:
    """The config, and the same with split-K."""
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return [triton.Config(config.kwargs | {"SHARES": it}, **options) for it in (1, *shares)]


def all_of(by_format: Mapping[str, Sequence[triton.Config]]) -> tuple[triton.Config, ...]:
    return tuple(dict.fromkeys(config for suited in by_format.values() for config in suited))


def is_stored_in_rows(problem: Problem) -> bool:
    """Whether the output's pixels are adjacent, and not its channels. A signal's always are."""
    return problem.layout != "channels_last" or problem.H == problem.R == problem.D == 1


def finishing_counts(problem: Problem, gpu: Gpu, shares: int = 1) -> Counts:
    """Split-K's partial sums are written, and then read by a second launch."""
    outputs = problem.pixels * problem.K / gpu.multiprocessors
    return {"finish": shares > 1, "partial sum": shares * outputs * (shares > 1)}
