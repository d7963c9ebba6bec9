"""The configs, limits and costs of `depthwise`: fprop, wgrad, and a fused backward pass."""

import math

import triton

from triton_conv.autotune.cost_model import per_thread, schedule
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    Features,
    Rung,
    Space,
    over_workspace,
    scalar_cost,
    sums_at_most,
)
from triton_conv.autotune.rungs.gradients import LESSON, wgrad_rung
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.depthwise.bands import (
    INPUTS,
    OUTPUTS,
    ROWS_OF_A_WARP,
    WIDEST_BAND,
    banded_bytes,
    count_banded_programs,
    padded_width,
    plane_warps,
)
from triton_conv.kernels.depthwise.launch import (
    MOST_REACH,
    conv_depthwise,
    count_lanes,
    method_for,
    strip_rows,
)
from triton_conv.kernels.depthwise.sequence import LOADED_TAPS, is_short_depthwise
from triton_conv.kernels.depthwise.sequence_backward import partial_sum_bytes, sequence_gradients
from triton_conv.kernels.depthwise.wgrad import wgrad_depthwise, window_tile, window_work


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


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if not config.kwargs["BANDED"]:
        return None
    if max(problem.stride[-2:] + problem.dilation[-2:]) > 1 or problem.S > WIDEST_BAND:
        return f"bands take no stride or dilation, and at most {WIDEST_BAND} columns"
    if (size := banded_bytes(problem)) > problem.workspace_bytes:
        return f"bands need {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return None


def method_of(problem: Problem, config: triton.Config) -> str:
    return method_for(problem, config, channels_adjacent=problem.layout == "channels_last")


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Count the work, with a banded matrix's zeros, since multiplying them is the algorithm."""
    if method_of(problem, config) != "bands":
        return scalar_cost(problem, config, prepared)
    flops = problem.flops // problem.S * INPUTS.value
    traffic = problem.least_bytes + 2 * banded_bytes(problem)  # written, then read
    return Cost(flops * problem.format.mmas, traffic, "fp16")


def steps(problem: Problem, config: triton.Config) -> int:
    """Count the interpreter's effort. Sixteen of the window's multiply-adds count as one step."""
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    if method_of(problem, config) == "bands":
        programs = count_banded_programs(problem, rows, lanes)
        return programs * (rows + 2 * problem.R) + problem.N * problem.C
    rows = strip_rows(problem, rows)
    programs = cdiv(count_lanes(problem, rows), lanes)
    return programs * cdiv(rows * problem.reduction, 16)


def shared(config: triton.Config, problem: Problem) -> int:
    block = config.kwargs["BLOCK_LANES"] + config.kwargs["BLOCK_ROWS"] * OUTPUTS.value
    element = problem.format.operand_bytes
    return config.kwargs["BANDED"] * config.num_stages * block * INPUTS.value * element


def lanes_of_a_thread(config: triton.Config) -> int:
    return max(per_thread(config.kwargs["BLOCK_LANES"], config), 1)


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    last, method = problem.layout == "channels_last", method_of(problem, config)
    if method == "sequence":  # its kernel is the same under every config
        products = problem.pixels * problem.K * problem.S / gpu.sms
        return {
            "call": 1,
            "byte of a sequence": problem.least_bytes / gpu.sms,
            "multiply-add": 2 * products,  # each input is converted again for each tap
        }
    if method == "bands":
        load = cdiv(count_banded_programs(problem, rows, lanes), gpu.sms)
        stage = shared(config, problem) // config.num_stages
        outputs = problem.pixels * problem.K * problem.dtype.itemsize / gpu.sms
        # One program copies a whole plane. If that is fp32, it first reads it for its amax.
        warps, planes = plane_warps(problem), problem.N * problem.C
        blocks = cdiv(problem.H, ROWS_OF_A_WARP * warps) * padded_width(problem) // OUTPUTS.value
        blocks *= 1 + problem.format.scaled
        return {  # phases take a separate epilogue
            "call": 1 + bool(problem.phases),
            "byte": problem.least_bytes / gpu.sms + 4 * outputs * bool(problem.phases),
            "block of a plane": cdiv(planes, gpu.sms) * blocks * warps,
            "block of a wave": cdiv(planes * warps, 32 * gpu.sms) * blocks,
            "band byte": banded_bytes(problem) / gpu.sms,
            "staged byte": load * (rows + problem.R - 1) * stage,
            "scattered output": load * lanes * rows * OUTPUTS.value * last,
        }
    rows = strip_rows(problem, rows)
    columns = cdiv(cdiv(count_lanes(problem, rows), lanes), gpu.sms) * lanes
    each = lanes_of_a_thread(config)
    together = math.gcd(each, problem.K) if last and problem.C == problem.K else 1  # in one load
    column = min(problem.reach[-2] + (rows - 1) * problem.stride[-2], rows * problem.R)
    if problem.phases:  # each tap loads its own values, and each of them takes a mask
        column, together = rows * problem.R, math.gcd(each, problem.C) if last else 1
    loads = (column + problem.R) * problem.S * problem.L + rows
    return {
        "call": 1,
        "byte": problem.least_bytes / gpu.sms,
        "multiply-add": columns * rows * problem.reduction,
        "earlier launch": last,  # which packs the weight
        "load, channels_last" if last else "load, nchw": columns * loads / together,
        "step of a thread": columns / each * problem.S * problem.L,  # to the filter's next column
        # The more registers a thread holds, the fewer warps there are to hide its waiting.
        "crowded byte": problem.least_bytes / gpu.sms * each * (column + rows) / 256,
        "instruction of a thread": each * rows * problem.reduction,  # which nothing overlaps
    }


def longest_sum(problem: Problem) -> int:
    """Limit only transposed layers, whose kernel does not compensate a long sum's rounding."""
    return problem.format.most_roundings if problem.phases else problem.reduction


MOST_LIVE_WORDS = 200  # of a thread

WGRAD_CONFIGS = tuple(
    triton.Config({"BLOCK_ROWS": rows, "BLOCK_LANES": lanes, "PROGRAMS": programs}, num_stages=1)
    for rows, lanes in ((16, 128), (8, 128), (8, 256), (4, 512))
    for programs in (4, 16)
)


def one_channel_a_group(problem: Problem, gpu: Gpu | None) -> str | None:
    if (channels := problem.C // problem.groups) > 1:
        return f"takes one input channel a group, not {channels}"
    if problem.reach[-2] > MOST_REACH:
        return f"takes filters that span up to {MOST_REACH} rows, not {problem.reach[-2]}"
    return None


def slices_are_short(problem: Problem, gpu: Gpu | None) -> str | None:
    """Check every config. A small workspace has room for only a few slices, so each gets long."""
    for config in WGRAD_CONFIGS:
        additions = window_tile(problem, config).rows * window_work(problem, config, 1).iterations
        if additions > problem.format.most_roundings:
            return "has no room for enough split-K slices to keep its rounding small"
    return None


def live_words(config: triton.Config, problem: Problem) -> int:
    """Count a thread's values: each lane has accumulators, a column of `dy`, and one of `x`."""
    tile = window_tile(problem, config)
    words = tile.filter_rows * (tile.filter_columns + 1) + tile.rows * (1 + problem.stride[-2])
    return lanes_of_a_thread(config) * words


def wgrad_cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if lanes_of_a_thread(config) > 1 and (words := live_words(config, problem)) > MOST_LIVE_WORDS:
        return f"{words} values do not fit a thread's registers"
    return None


def wgrad_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    tile, work = window_tile(problem, config), window_work(problem, config, gpu.sms)
    registers = 2 * live_words(config, problem) + 24
    load, waves = schedule(work.tiles * work.slices, config, registers, 0, gpu)
    lanes, taps = load * config.kwargs["BLOCK_LANES"], tile.filter_rows * tile.filter_columns
    spanned_rows = (tile.rows - 1) * problem.stride[-2] + tile.filter_rows
    column = min(spanned_rows, tile.rows * tile.filter_rows)
    vector = math.gcd(lanes_of_a_thread(config), tile.channels)
    return {
        "call": 1,
        "byte": problem.least_bytes / gpu.sms,
        "multiply-add": lanes * work.iterations * tile.rows * taps,
        "load": lanes * work.iterations * (tile.rows + tile.filter_columns * column) / vector,
        "reduced accumulator": lanes * taps,
        "iteration of a wave": waves * work.iterations,
        "iteration of a half-empty SM": work.iterations * (load < 8),  # which hides no latency
        "partial sum": work.slices * problem.K * problem.reduction / gpu.sms,
    }


WGRAD = wgrad_rung(
    "depthwise",
    "the sliding window, with an accumulator for each tap",
    wgrad_depthwise,
    Space(WGRAD_CONFIGS, lambda *_: WGRAD_CONFIGS[0], wgrad_cannot_implement, wgrad_features),
    one_channel_a_group,
    auto_limits=(slices_are_short,),
)


def short_filter_on_a_signal(problem: Problem, gpu: Gpu | None) -> str | None:
    is_short = is_short_depthwise(problem, most_taps=LOADED_TAPS.value)
    if not (is_short and problem.N and problem.activation in (None, "silu")):
        return "takes only a short depthwise filter on a signal, with SiLU or no activation"
    if (size := partial_sum_bytes(problem)) > problem.workspace_bytes:
        return over_workspace(size, "its partial sums")
    return None


BACKWARD = Rung(
    "depthwise_backward",
    "all three gradients of a short filter on a signal, from one read",
    LESSON,
    sequence_gradients,
    Space.of_one(triton.Config({})),
    (short_filter_on_a_signal,),
    takes_any_layer=True,
)


RUNG = Rung(
    "depthwise",
    "one channel a group: slide a window, or make the filter a banded matrix",
    "14_depthwise.md",
    conv_depthwise,
    # One program copies a whole plane for the bands, so a large image is not like many small ones.
    Space(
        CONFIGS,
        lambda *_: depthwise_config(16, 256),
        cannot_implement,
        features,
        shared,
        largest_side=1024,
    ),
    (one_channel_a_group,),
    cost,
    steps,
    takes_any_layer=True,
    wgrad=WGRAD,
    accuracy="a direct sum; outputs for which the bands lose bits are recomputed",
    auto_limits=(sums_at_most(longest_sum),),
    passes_leaderboard=False,
)
