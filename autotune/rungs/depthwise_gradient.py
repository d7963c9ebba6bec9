"""The configs, limits and costs of the weight's gradient of a depthwise layer."""

import math

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Space
from triton_conv.autotune.rungs.gradients import weight_gradient_rung, with_programs
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.rounding import most_roundings
from triton_conv.kernels.depthwise.launch import MOST_REACH
from triton_conv.kernels.gradients.window import (
    count_work,
    lanes_and_channels,
    unrolled_blocks,
    weight_gradient_depthwise,
)

MOST_LIVE_WORDS = 200  # of a thread

CONFIGS = tuple(
    config
    for rows, lanes in ((16, 128), (8, 128), (8, 256), (4, 512))
    for config in with_programs(
        {"BLOCK_ROWS": rows, "BLOCK_LANES": lanes}, 4, 16, num_warps=4, num_stages=1
    )
)


def one_channel_a_group(problem: Problem, gpu: Gpu | None) -> str | None:
    if (channels := problem.C // problem.groups) > 1:
        return f"takes one input channel a group, not {channels}"
    if problem.reach[-2] > MOST_REACH:
        return f"takes filters that span up to {MOST_REACH} rows, not {problem.reach[-2]}"
    return None


def shares_are_short(problem: Problem, gpu: Gpu | None) -> str | None:
    """With any config. A small workspace has room for only a few shares, so each gets long."""
    for config in CONFIGS:
        rows = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])[0]
        if rows * count_work(problem, config, 1)[2] > most_roundings(problem):
            return "has no room for enough shares to keep its rounding small"
    return None


def lanes_of_a_thread(config: triton.Config) -> int:
    return max(config.kwargs["BLOCK_LANES"] // (32 * config.num_warps), 1)


def live_words(config: triton.Config, problem: Problem) -> int:
    """Of a thread: for each of its lanes the sums, a column of `dy`, and one of the input."""
    rows, block_r, block_s = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])
    return lanes_of_a_thread(config) * (block_r * (block_s + 1) + rows * (1 + problem.stride[-2]))


def misfit(config: triton.Config, problem: Problem) -> str | None:
    if lanes_of_a_thread(config) > 1 and (words := live_words(config, problem)) > MOST_LIVE_WORDS:
        return f"{words} values do not fit a thread's registers"
    return None


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    rows, block_r, block_s = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])
    tiles, count, steps = count_work(problem, config, gpu.multiprocessors)
    load, size = cdiv(tiles * count, gpu.multiprocessors), config.kwargs["BLOCK_LANES"]
    registers = min(2 * live_words(config, problem) + 24, 255)
    at_once = gpu.architecture.resident_programs(config.num_warps, registers, 0)
    together = math.gcd(lanes_of_a_thread(config), lanes_and_channels(problem, config)[1])
    loads = rows + block_s * min((rows - 1) * problem.stride[-2] + block_r, rows * block_r)
    return {
        "call": 1,
        "byte": problem.least_bytes / gpu.multiprocessors,
        "multiply-add": load * steps * size * rows * block_r * block_s,
        "load": load * steps * size * loads / together,
        "last sum": load * size * block_r * block_s,
        "step of a wave": cdiv(load, at_once) * steps,
    }


RUNG = weight_gradient_rung(
    "depthwise",
    "the sliding window, with a sum for each tap",
    weight_gradient_depthwise,
    Space(CONFIGS, lambda *_: CONFIGS[0], misfit, counts),
    one_channel_a_group,
    auto_limits=(shares_are_short,),
)
