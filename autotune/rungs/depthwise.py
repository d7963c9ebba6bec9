"""The configs, limits and costs of `depthwise`."""

import math

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Rung, Space, scalar_cost, sums_at_most
from triton_conv.autotune.rungs import depthwise_gradient
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.common.rounding import most_roundings
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.depthwise.bands import INPUTS, OUTPUTS
from triton_conv.kernels.depthwise.launch import (
    WIDEST_BAND,
    banded_bytes,
    conv2d_depthwise,
    count_banded_programs,
    count_lanes,
    strip_rows,
    takes_bands,
)


def depthwise_config(
    rows: int, lanes: int, *, banded: bool = False, warps: int = 4
) -> triton.Config:
    kwargs = {"BLOCK_ROWS": rows, "BLOCK_LANES": lanes, "BANDED": banded}
    return triton.Config(kwargs, num_warps=warps, num_stages=3 if banded else 1)


CONFIGS = (
    # One lane a thread; then several, which channels-last tensors load at once.
    depthwise_config(8, 128),
    depthwise_config(32, 128),
    depthwise_config(16, 256),
    depthwise_config(8, 512),
    depthwise_config(4, 128, banded=True, warps=8),
    depthwise_config(2, 64, banded=True),
)


def misfit(config: triton.Config, problem: Problem) -> str | None:
    if not config.kwargs["BANDED"]:
        return None
    if max(problem.stride[-2:] + problem.dilation[-2:]) > 1 or problem.S > WIDEST_BAND:
        return f"bands take no stride or dilation, and at most {WIDEST_BAND} columns"
    if (size := banded_bytes(problem)) > problem.workspace_bytes:
        return f"bands need {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return None


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """A band multiplies its zeros too: that is the algorithm, so they count."""
    if not takes_bands(problem, config):
        return scalar_cost(problem, config, prepared)
    flops = problem.flops // problem.S * INPUTS.value
    traffic = problem.least_bytes + 2 * banded_bytes(problem)  # written, then read
    return Cost(flops * (3 if problem.number_format == "fp32" else 1), traffic, "fp16")


def steps(problem: Problem, config: triton.Config) -> int:
    """The window's unrolled multiply-adds are far lighter than a loop step: count 16 as one."""
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    if takes_bands(problem, config):
        programs = count_banded_programs(problem, rows, lanes)
        return programs * (rows + 2 * problem.R) + problem.N * problem.C
    rows = strip_rows(problem, rows)
    programs = cdiv(count_lanes(problem, rows), lanes)
    return programs * cdiv(rows * problem.taps, 16)


def shared(config: triton.Config, problem: Problem) -> int:
    block = config.kwargs["BLOCK_LANES"] + config.kwargs["BLOCK_ROWS"] * OUTPUTS.value
    element = 4 if has_two_parts(problem) else 2
    return config.kwargs["BANDED"] * config.num_stages * block * INPUTS.value * element


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    last = problem.layout == "channels_last"
    if takes_bands(problem, config):
        load = cdiv(count_banded_programs(problem, rows, lanes), gpu.multiprocessors)
        stage = shared(config, problem) // config.num_stages
        outputs = problem.pixels * problem.K * problem.dtype.itemsize / gpu.multiprocessors
        finishing = {"call": 1, "byte": 4 * outputs} if problem.phases else {}  # a second pass
        return finishing | {
            "banded call": 1,
            "band byte": banded_bytes(problem) / gpu.multiprocessors,
            "staged byte": load * (rows + problem.R - 1) * stage,
            "scattered output": load * lanes * rows * OUTPUTS.value * last,
        }
    rows = strip_rows(problem, rows)
    columns = cdiv(cdiv(count_lanes(problem, rows), lanes), gpu.multiprocessors) * lanes
    each = max(lanes // (32 * config.num_warps), 1)  # lanes of a thread
    together = math.gcd(each, problem.K) if last and problem.C == problem.K else 1  # in one load
    column = min(problem.reach[-2] + (rows - 1) * problem.stride[-2], rows * problem.R)
    if problem.phases:  # each tap loads its own values, and each of them takes a mask
        column, together = rows * problem.R, math.gcd(each, problem.C) if last else 1
    return {
        "call": 1,
        "byte": problem.least_bytes / gpu.multiprocessors,
        "multiply-add": columns * rows * problem.taps,
        "load": columns * ((column + problem.R) * problem.S * problem.L + rows) / together,
        # The more registers a thread holds, the fewer warps there are to hide its waiting.
        "crowded multiply-add": columns * rows * problem.taps * each * (column + rows) / 256,
        "program": columns / lanes,
        "crowded byte": problem.least_bytes / gpu.multiprocessors * each * (column + rows) / 256,
        "step of a thread": each * rows * problem.taps,  # what a lone program cannot overlap
    }


def longest_sum(problem: Problem) -> int:
    """The window compensates a long sum, but the kernel for transposed layers does not."""
    return most_roundings(problem) if problem.phases else problem.taps


RUNG = Rung(
    "depthwise",
    "one channel a group: slide a window, or make the filter a banded matrix",
    "09_depthwise.md",
    conv2d_depthwise,
    Space(CONFIGS, lambda problem, gpu: depthwise_config(16, 256), misfit, counts, shared),
    (depthwise_gradient.one_channel_a_group,),
    cost,
    steps,
    takes_any_layer=True,
    weight_gradient=depthwise_gradient.RUNG,
    accuracy="a direct sum; outputs for which the bands lose bits are recomputed",
    auto_limits=(sums_at_most(longest_sum),),
    passes_leaderboard=False,
)
