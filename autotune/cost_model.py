"""The cost model: how long a config will take, for problems that no table knows.

It is linear. A rung's *features* count what a config does, such as bytes and multiply-adds, and
stand in the rung's file in rungs/. Their *coefficients* are nanoseconds, in coefficients.json,
which `tools/measure/fit_model.py` fits to each architecture's measured timings.
"""

import functools
import json
from pathlib import Path

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Features
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.marks import needs_marks

COEFFICIENTS = Path(__file__).parent / "coefficients.json"
SPILL_PENALTY = 100  # so that a config which spills is chosen only if every other does too

Coefficients = dict[str, dict[str, float]]  # by rung, then by feature


@functools.cache
def fitted() -> dict[str, Coefficients]:
    """Return the coefficients of each architecture that has timings, by a name such as "sm90"."""
    return json.loads(COEFFICIENTS.read_bytes())


@functools.cache
def coefficients(rung: str, arch: int) -> dict[str, float]:
    """Return the nanoseconds of a rung's features. Hopper's stand in for any that are missing."""
    return fitted()["sm90"][rung] | fitted().get(f"sm{arch}", {}).get(rung, {})


def milliseconds(rung: str, features: Features, gpu: Gpu) -> float:
    nanoseconds = coefficients(rung, gpu.arch)
    return sum(nanoseconds[name] * count for name, count in features.items() if count) / 1e6


def per_thread(elements: int, config: triton.Config) -> int:
    """Return how many elements of a tile each thread of the program holds."""
    return elements // (32 * config.num_warps)


def schedule(
    programs: int, config: triton.Config, registers: int, shared: int, gpu: Gpu
) -> tuple[int, int]:
    """Return the programs that the busiest SM gets, and the waves in which it runs them."""
    registers = min(registers, config.maxnreg or 255)
    at_once = max(gpu.architecture.resident_programs(config.num_warps, registers, shared), 1)
    load = cdiv(programs, gpu.sms)
    return load, cdiv(load, at_once)


def with_spills(
    features: Features, config: triton.Config, gpu: Gpu, tile: int, most: int
) -> Features:
    """Make the features far larger if a `tile` of accumulators gives a thread over `most`.

    The configs and the features are made for Hopper. Other GPUs also pass operands or results
    through registers, so the compiler spills at a smaller tile. `python -m tests.fit` shows where.
    """
    if gpu.is_hopper or tile <= most * 32 * config.num_warps:
        return features
    return {name: SPILL_PENALTY * count for name, count in features.items()}


def is_stored_in_rows(problem: Problem) -> bool:
    """Return whether the output's pixels are adjacent, not its channels. A signal's always are."""
    return problem.layout != "channels_last" or problem.H == problem.R == problem.D == 1


def recomputation_features(problem: Problem, gpu: Gpu) -> Features:
    """Count the marks of a kernel that needs them, and the launch that then finds them clear."""
    marks = needs_marks(problem)
    return {"later launch": marks, "marked output": marks * problem.pixels * problem.K / gpu.sms}


def split_k_features(problem: Problem, gpu: Gpu, slices: int) -> Features:
    """Count the partial sums that split-K writes, and the second launch that adds them up."""
    outputs = problem.pixels * problem.K / gpu.sms
    return {"split-K launch": slices > 1, "partial sum": slices * outputs * (slices > 1)}
