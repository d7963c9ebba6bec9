"""The configs, limits and costs of `polyphase`, and the weight's gradient that goes with it.

A config's blocks are the phases along each axis. TRANSFORM says whether the inner problem goes to
`fft` or to a direct rung. With ON_CHIP there is no inner problem, and the blocks are fixed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import triton

from triton_conv.autotune import select
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    NO_BF16,
    Features,
    Rung,
    Space,
    needs_tf32,
    no_split_on_amd,
    over_workspace,
)
from triton_conv.autotune.rungs import fft, tensor_core, tma
from triton_conv.autotune.rungs.gradients import wgrad_rung
from triton_conv.core.problem import Cost, Problem, cdiv, next_power_of_2
from triton_conv.kernels.guard import recompute, tiles
from triton_conv.kernels.guard.check import checked_shape
from triton_conv.kernels.polyphase import blocks, signals
from triton_conv.kernels.polyphase.launch import conv_polyphase, wgrad_polyphase

MOST_CHANNELS = 16  # of a group. With more, the layer as it stands suits the other rungs
FEWEST_TAPS = 64
# The inputs that a filter may span, by the number of axes along which it extends.
MOST_TAPS = {1: 2**16, 2: 512**2, 3: 32**3}
LIMIT = "65,536 taps, 512x512 or 32x32x32"
LARGEST_SIDE = 2048  # the inner images are smaller than the layer's, so size matters for longer


def polyphase_config(
    layers: int, rows: int, columns: int, *, transform: bool = False, on_chip: bool = False
) -> triton.Config:
    phases = dict(zip(blocks.AXES, (layers, rows, columns), strict=True))
    return triton.Config(phases | {"ON_CHIP": on_chip, "TRANSFORM": transform})


GEMM_ON_CHIP = polyphase_config(1, 1, tiles.SEGMENT.value, on_chip=True)
TRANSFORM_ON_CHIP = polyphase_config(1, 1, signals.KEPT.value, on_chip=True, transform=True)
DIRECT_PHASES = (1, 1, 16), (1, 1, 64), (1, 1, 128), (1, 64, 1), (1, 4, 4), (1, 8, 8), (4, 4, 4)
FFT_PHASES = (1, 2, 2), (1, 4, 4), (1, 8, 8), (1, 16, 16), (16, 1, 1), (32, 1, 1), (8, 2, 2)
BY_PHASES = (
    *(polyphase_config(*phases) for phases in DIRECT_PHASES),
    *(polyphase_config(*phases, transform=True) for phases in FFT_PHASES),
)


def few_channels(problem: Problem, gpu: Gpu | None) -> str | None:
    if max(problem.C, problem.K) // problem.groups > MOST_CHANNELS:
        return f"takes at most {MOST_CHANNELS} input and output channels in a group"
    return None


def long_filter(problem: Problem, gpu: Gpu | None) -> str | None:
    if problem.filter_taps < FEWEST_TAPS:
        return f"takes only filters of {FEWEST_TAPS} taps or more on each channel"
    if max(problem.stride) > max(problem.reach):
        return "takes no stride that is longer than the filter"
    if max(problem.padded_size) >= 2**30:
        return "takes fewer than 2**30 samples along an axis"
    return None


def within_limit(problem: Problem, gpu: Gpu | None) -> str | None:
    long = [reach for reach in problem.reach if reach > 1]
    if long and (math.prod(long) > MOST_TAPS[len(long)] or max(long) > MOST_TAPS[1]):
        return f"takes filters that span up to {LIMIT}, not {'x'.join(map(str, long))}"
    return None


def is_just_too_long(problem: Problem, gpu: Gpu | None) -> bool:
    """Return whether only the filter's length keeps this rung from speeding a problem up.

    A direct sum loses little if the filter is mostly gaps, or if it makes few outputs.
    """
    return (
        problem.filter_taps > min(MOST_TAPS.values())
        and math.prod(problem.output_shape[2:]) >= FEWEST_TAPS
        and [limit for limit in LIMITS if limit(problem, gpu)] == [within_limit]
    )


class Delegate(NamedTuple):
    """The rung that runs an inner problem."""

    rung: Rung
    config: triton.Config
    ms: float  # as predicted


@functools.lru_cache(4096)
def best_for(inner: Problem, transform: bool, gpu: Gpu | None) -> Delegate:
    """Choose the rung and the config for an inner problem."""
    rung = general_rung(inner, transform)
    if not gpu:
        return Delegate(rung, rung.space.default(inner, gpu), math.nan)
    ms, config = select.predict(rung, inner, gpu)
    rival = tma.WGRAD if inner.pass_ == "weight_gradient" else tma.RUNG
    if not (transform or rival.refusal(inner, gpu)) and rival.suits_auto(inner, gpu):
        with_tma = select.predict(rival, inner, gpu)
        if with_tma.ms < ms:
            return Delegate(rival, with_tma.config, with_tma.ms)
    return Delegate(rung, config, ms)


def general_rung(inner: Problem, transform: bool) -> Rung:
    """Return the rung that every inner problem must suit: `fft` or `tensor_core`."""
    if inner.pass_ == "weight_gradient":
        return fft.WGRAD if transform else tensor_core.WGRAD
    return fft.RUNG if transform else tensor_core.RUNG


def with_inner_rungs(launch: Callable[..., None], gpu: Gpu | None) -> Callable[..., None]:
    """Give a launcher its choice of rungs for a GPU. A transform always runs under its guard."""

    def inner_rung(inner: Problem, transform: bool) -> Callable[..., None]:
        best = best_for(inner, transform, gpu)
        return functools.partial(best.rung.guarded or best.rung.on(gpu).launch, config=best.config)

    return functools.partial(launch, inner_rung=inner_rung)


def first_inner(problem: Problem, config: triton.Config) -> tuple[Problem, int]:
    """Return the inner problem of the first piece, and how many such pieces there are."""
    piece = blocks.piece_size(problem, config)
    assert piece
    pieces = math.prod(map(cdiv, (problem.N, *problem.output_shape[2:]), piece))
    return blocks.inner_problem(problem, config, piece), pieces


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if config.kwargs["ON_CHIP"]:
        return on_chip_refusal(config, problem)
    phases = [config.kwargs[axis] for axis in blocks.AXES]
    reach = (1, *problem.reach)[-3:]
    if any(count > next_power_of_2(span) for count, span in zip(phases, reach, strict=True)):
        return "its blocks are longer than the filter"
    one_block = blocks.cut_blocks(problem, config)
    taps = problem.C // problem.groups * math.prod(one_block.inputs + one_block.taps)
    # The gradient holds a running total, perhaps in float64, beside each piece's part of it.
    size = (4 if problem.pass_ == "forward" else 12) * problem.K * math.prod(phases) * taps
    if size > min(problem.workspace_bytes // 4, blocks.MOST_PIECE_BYTES):
        return over_workspace(4 * size, "its Toeplitz matrices")
    if not blocks.piece_size(problem, config):
        return "one block's phases need more than TRITON_CONV_WORKSPACE_MB allows"
    inner, _ = first_inner(problem, config)
    rung = general_rung(inner, config.kwargs["TRANSFORM"])
    reason = rung.refusal(inner)
    return f"for its inner problem, {rung.name} {reason}" if reason not in (None, NO_BF16) else None


def on_chip_refusal(config: triton.Config, problem: Problem) -> str | None:
    if problem.pass_ == "weight_gradient":
        return "the weight's gradient has no kernel that stays on the chip"
    if config.kwargs not in (GEMM_ON_CHIP.kwargs, TRANSFORM_ON_CHIP.kwargs):
        return "on the chip, the blocks are 1x1x32, or 1x1x2048 for the transform"
    if not config.kwargs["TRANSFORM"]:
        return None
    if problem.padded_size[:-1] != (1,) or (problem.stride[-1], problem.dilation[-1]) != (1, 1):
        return "the transform on the chip takes only signals, with no stride or dilation"
    *filters, words = signals.spectrum_shape(problem)
    size = 4 * (math.prod(filters) * (words + 1) + signals.count_pairs(problem))
    size += math.prod(checked_shape(problem))
    return over_workspace(size, "the filters' spectra") if size > problem.workspace_bytes else None


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    return GEMM_ON_CHIP if cannot_implement(TRANSFORM_ON_CHIP, problem) else TRANSFORM_ON_CHIP


def wgrad_default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    return next(config for config in BY_PHASES if not cannot_implement(config, problem))


def wgrad_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    fits = any(not cannot_implement(config, problem) for config in BY_PHASES)
    return None if fits else "has no blocks that fit this filter and the workspace"


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    if config.kwargs["ON_CHIP"] and config.kwargs["TRANSFORM"]:
        points, filters = signals.POINTS.value, math.prod(signals.spectrum_shape(problem)[:3])
        transforms = filters + signals.count_pairs(problem) * (filters // problem.K + 1)
        flops = transforms * 5 * points * int(math.log2(points))
        return Cost(flops, problem.least_bytes + 2 * 8 * points * filters)
    if config.kwargs["ON_CHIP"]:  # three TF32 MMAs take as long as six in fp16
        flops = problem.flops * (6 if problem.dtype.itemsize == 4 else 1)
        return Cost(flops, problem.least_bytes, "fp16")
    inner, pieces = first_inner(problem, config)
    best = best_for(inner, transform := config.kwargs["TRANSFORM"], None)
    each = best.rung.cost(inner, best.config, False)
    traffic = each.bytes + inner.least_bytes  # the inner operands are written once
    if inner.pass_ == "forward" and problem.rank == 2 and not transform:  # y is stored in place
        traffic -= 2 * math.prod(inner.output_shape) * inner.dtype.itemsize
    return Cost(pieces * each.flops, problem.least_bytes + pieces * traffic, each.unit)


def steps(problem: Problem, config: triton.Config) -> int:
    if not config.kwargs["ON_CHIP"]:
        inner, pieces = first_inner(problem, config)
        best = best_for(inner, config.kwargs["TRANSFORM"], None)
        return pieces * best.rung.steps(inner, best.config)
    C = problem.C // problem.groups
    if config.kwargs["TRANSFORM"]:  # a transform is about as many operations as 20 iterations
        return 20 * signals.count_pairs(problem) * (C * signals.count_pieces(problem) + 1)
    return recompute.grid_for(problem, 1, True).tiles * tiles.count_segmented_iterations(problem)


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    each = 1 / gpu.sms
    found: Features = {"call": 1, "byte": problem.least_bytes * each}
    if not config.kwargs["ON_CHIP"]:
        inner, pieces = first_inner(problem, config)
        way = "transform" if config.kwargs["TRANSFORM"] else "direct sum"
        shuffled, last = pieces * blocks.shuffled_bytes(inner) * each, problem.layout != "nchw"
        return found | {
            f"piece, {way}": pieces,
            f"inner nanosecond, {way}": pieces * best_for(inner, way == "transform", gpu).ms * 1e6,
            f"shuffled byte, {way}": shuffled,
            "shuffled word": shuffled / inner.dtype.itemsize,
            "scattered word": shuffled / inner.dtype.itemsize * last,
            "Toeplitz weight": inner.K * inner.reduction * each,
        }
    C = problem.C // problem.groups
    if config.kwargs["TRANSFORM"]:
        load = cdiv(signals.count_pairs(problem), gpu.sms)
        depth = C * signals.count_pieces(problem)
        return found | {
            "transform call": 1,
            "transform": load * (depth + 1) + problem.K * depth * each,
            "transform of a wave": cdiv(load, 2) * (depth + 1),
        }
    load = cdiv(recompute.grid_for(problem, 1, True).tiles, gpu.sms) * recompute.WARPS
    depth = tiles.count_segmented_iterations(problem)
    return found | {"iteration": load * depth, "iteration of a wave": cdiv(load, 8) * depth}


GUARDED_TRANSFORMS = "its transforms are guarded: unsafe data is summed directly"
LIMITS = needs_tf32, no_split_on_amd, few_channels, long_filter, within_limit
CONFIGS = GEMM_ON_CHIP, TRANSFORM_ON_CHIP, *BY_PHASES

WGRAD = wgrad_rung(
    "polyphase",
    "the inner weight's gradient, summed along its diagonals",
    with_inner_rungs(wgrad_polyphase, None),
    Space(BY_PHASES, wgrad_default, cannot_implement, features, largest_side=LARGEST_SIDE),
    *LIMITS,
    wgrad_fits,
    cost=cost,
    steps=steps,
    accuracy=GUARDED_TRANSFORMS,
    keeps_tables=True,
    launcher_for=functools.partial(with_inner_rungs, wgrad_polyphase),
)

RUNG = Rung(
    "polyphase",
    "a long filter on few channels is a short one on many",
    "18_polyphase.md",
    with_inner_rungs(conv_polyphase, None),
    Space(CONFIGS, default, cannot_implement, features, largest_side=LARGEST_SIDE),
    LIMITS,
    cost,
    steps,
    takes_any_layer=True,
    wgrad=WGRAD,
    accuracy=GUARDED_TRANSFORMS,
    launcher_for=functools.partial(with_inner_rungs, conv_polyphase),
    passes_leaderboard=False,
    keeps_tables=True,
)
