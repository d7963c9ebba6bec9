"""The gradient rungs that take any problem, and what the faster ones share.

The input's gradient is a transposed convolution, which the forward rungs run. The weight's has
rungs of its own, each named after the forward rung whose idea it uses. In their configs, PROGRAMS
is how many programs to aim for on each multiprocessor, and so sets the number of shares.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Limit, Rung, Space
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.gradients import shares
from triton_conv.kernels.gradients.launch_one_pass import DIRECT, weight_gradient_direct
from triton_conv.kernels.gradients.split import bias_gradient

LESSON = "10_backward.md"


def with_programs(blocks: dict[str, int], *programs: int, **options: int) -> list[triton.Config]:
    """A config for each number of programs. They all share one compiled kernel."""
    return [triton.Config(blocks | {"PROGRAMS": it}, **options) for it in programs]


def gemm_configs(
    pixels: int, k: int, taps: int, *programs: int, warps: int, stages: int
) -> list[triton.Config]:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return with_programs(blocks, *programs, num_warps=warps, num_stages=stages)


@dataclasses.dataclass
class Work:
    """How a config's programs fall on the busiest multiprocessor."""

    load: int
    waves: int
    steps: int  # of each program
    counts: Counts  # those that every such rung has


def work_of(
    problem: Problem, config: triton.Config, gpu: Gpu,
    tiles: int, steps: int, tile_sums: int, at_once: int,
) -> Work:  # fmt: skip
    programs = config.kwargs["PROGRAMS"] * gpu.multiprocessors
    count = shares.count_shares(problem, tiles, programs, shares.fewest_shares(problem))
    load, steps = cdiv(tiles * count, gpu.multiprocessors), cdiv(steps, count)
    waves = cdiv(load, max(at_once, 1))
    in_place = count == 1 and (problem.layout == "channels_last" or problem.taps == problem.C)
    partial_sums = 0 if in_place else (count + 1) * problem.K * problem.taps
    return Work(load, waves, steps, {
        "call": 1,
        "byte": problem.least_bytes / gpu.multiprocessors,
        "adding launch": not in_place,
        "partial sum": partial_sums / gpu.multiprocessors,
        "stored sum": load * tile_sums,
        "wave": waves,
        "step of a wave": waves * steps,
    })  # fmt: skip


def steps(problem: Problem, config: triton.Config) -> int:
    tiles = shares.count_tiles(problem, problem.C // problem.groups, 64, 64)
    return tiles * cdiv(problem.pixels, config.kwargs.get("BLOCK_PIXELS", 64))


def weight_gradient_rung(
    name: str, idea: str, launch: Callable[..., None], space: Space, *limits: Limit, **fields: Any
) -> Rung:
    fields.setdefault("takes_any_layer", True)
    return Rung(
        f"{name}_weight_gradient", idea, LESSON, launch, space, limits, steps=steps, **fields
    )


WEIGHT = weight_gradient_rung(
    "direct", "the tensors as they lie", weight_gradient_direct, Space.of_one(DIRECT)
)
BIAS = Rung(
    "bias_gradient",
    "a sum over the pixels, in shares",
    LESSON,
    bias_gradient,
    Space.of_one(triton.Config({})),
)
