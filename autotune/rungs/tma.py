"""The configs, limits and costs of `tma`."""

import functools
import math
from collections.abc import Callable

import torch
import triton

from triton_conv.autotune.cost_model import (
    all_of,
    finishing_counts,
    is_stored_in_rows,
    with_shares,
    with_spills,
)
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    Counts,
    Rung,
    Space,
    needs_hopper,
    stride_divides_row,
    sums_at_most,
)
from triton_conv.autotune.rungs import tensor_core, tma_gradient
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.folding import folded
from triton_conv.kernels.common.rounding import LONGEST_SUM_INSIDE, most_iterations
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.tensor_core.launch import split_weight
from triton_conv.kernels.tensor_core.split import SHORTEST_RUN
from triton_conv.kernels.tma.launch import (
    STORE_BYTES,
    WIDEST_BOX,
    channels_a_step,
    choose_box,
    conv2d_tma,
    count_boxes,
    count_steps,
    full_phases,
    is_flattened,
    programs_at_once,
    shares_for,
    stage_bytes,
    stores_boxes,
)

MOST_SUMS = 128  # of a thread


def tma_config(
    pixels: int, k: int, taps: int, *,
    warps: int, stages: int, shares: int = 1, maxnreg: int | None = None,
) -> triton.Config:  # fmt: skip
    kwargs = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps, "SHARES": shares}
    return triton.Config(kwargs, num_warps=warps, num_stages=stages, maxnreg=maxnreg)


SMALL = with_shares(tma_config(64, 64, 64, warps=4, stages=4), 3, 9)
TWO_AT_ONCE = with_shares(tma_config(128, 128, 64, warps=4, stages=3), 3)
BY_FORMAT = {
    "fp32": (
        *SMALL,
        tma_config(128, 128, 64, warps=8, stages=3),
        tma_config(128, 64, 32, warps=4, stages=5),
    ),
    "tf32": (
        *SMALL,
        *TWO_AT_ONCE,
        tma_config(256, 64, 64, warps=8, stages=3, maxnreg=128),
        tma_config(128, 64, 64, warps=4, stages=4),
    ),
    **dict.fromkeys(
        ("fp16", "bf16"),
        (
            *SMALL,
            *TWO_AT_ONCE,
            *with_shares(tma_config(256, 128, 64, warps=8, stages=4), 2, 3, 4),
            tma_config(256, 64, 64, warps=4, stages=2),
            tma_config(128, 128, 64, warps=8, stages=5),
            tma_config(128, 64, 64, warps=4, stages=3),
        ),
    ),
}


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    return SMALL[0]


def misfit(config: triton.Config, problem: Problem) -> str | None:
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    if max(pixels, k, taps) > WIDEST_BOX:
        return f"no side of a box may be over {WIDEST_BOX}"
    sums = pixels * k * (1 + has_two_parts(problem)) // (32 * config.num_warps)
    if sums > min(MOST_SUMS, (config.maxnreg or 256) // 2):
        return f"{sums} sums do not fit a thread's registers"
    return tensor_core.row_misfit(config, problem)


def fits_a_box(problem: Problem, gpu: Gpu | None) -> str | None:
    # On a copied input a stride gains little, and changing widths would compile two rungs' kernels.
    in_place = problem.dtype != torch.float32 and problem.layout == "channels_last"
    if problem.stride[-1] > 1 and not in_place:
        return "takes a stride along a row only on 16-bit channels-last tensors"
    if 2 * (channels := problem.C // problem.groups) <= SHORTEST_RUN:
        return f"takes more than {SHORTEST_RUN // 2} input channels a group, not {channels}"
    if channels_a_step(problem, default(problem, gpu)) < SHORTEST_RUN:
        return f"takes 16-bit channels only in multiples of {SHORTEST_RUN}, not {channels}"
    if problem.taps > (most := max(LONGEST_SUM_INSIDE.values())) and not has_two_parts(problem):
        return f"sums at most {most} taps inside the tensor cores"
    return tensor_core.row_misfit(default(problem, gpu), problem)


def shared(config: triton.Config, problem: Problem) -> int:
    """The least that makes a pipeline: the launcher drops the stages that do not fit."""
    return min(config.num_stages, 2) * stage_bytes(problem, config) + STORE_BYTES


def launcher_for(gpu: Gpu | None) -> Callable[..., None]:
    return functools.partial(conv2d_tma, room=gpu and gpu.architecture.shared_bytes)


def count_tiles(problem: Problem, config: triton.Config) -> int:
    boxes = count_boxes(problem, choose_box(problem, config.kwargs["BLOCK_PIXELS"]))
    k_blocks = cdiv(problem.K // problem.groups, config.kwargs["BLOCK_K"])
    return math.prod(boxes) * problem.groups * k_blocks


def steps(problem: Problem, config: triton.Config) -> int:
    problem = folded(problem, config)
    return count_tiles(problem, config) * count_steps(problem, config)


def real_share(problem: Problem, config: triton.Config) -> float:
    """The share of a tile's steps that remains, on average, when its phase's zeros are skipped."""
    if not (full := full_phases(problem, config)) or not problem.phases:
        return 1
    axes = zip(problem.weight_shape[2:], problem.phases.counts, full, strict=True)
    return math.prod(1 - (phases - whole) / (phases * taps) for taps, phases, whole in axes)


def counts(config: triton.Config, layer: Problem, gpu: Gpu) -> Counts:
    problem = folded(layer, config)
    pixels, k = config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"]
    parts, scaled = 1 + has_two_parts(problem), problem.dtype == torch.float32
    shares = shares_for(problem, config)
    steps = count_steps(problem, config) // shares * real_share(problem, config)
    channels, room = channels_a_step(problem, config), gpu.architecture.shared_bytes
    load = cdiv(count_tiles(problem, config) * shares, gpu.multiprocessors)
    waves = cdiv(load, programs_at_once(problem, config, room))
    found = {
        **tensor_core.splitting_counts(config, layer, gpu),
        **finishing_counts(problem, gpu, shares),
        f"multiply-add, parts={parts}": load * steps * channels * pixels * k,
        "row of a box": load * steps * (pixels + k) * parts,
        "fetched word": load * steps * (pixels + k) * parts * channels,
        "scaled sum": load * steps * pixels * k * scaled,
        "scattered output": load * pixels * k * is_stored_in_rows(problem),
        "wave": waves * (not is_flattened(problem, shares)),
        "lone output": load * pixels * k * (load == waves),
        "step": load * steps,
        "output stored by threads": load
        * pixels
        * k
        * (is_stored_in_rows(problem) or not stores_boxes(problem, config, room)),
        "short row": load * steps * pixels * parts * (channels < 32),
        "scaled step of a wave": waves * steps * scaled,
    }
    # With `mma.sync`, TF32's rescaled accumulator shares the registers with both operands.
    most = (config.maxnreg or 256) // 4 if scaled and gpu.uses_mma_sync else MOST_SUMS
    return with_spills(found, config, gpu, pixels * k, most=32 if parts > 1 else most)


def longest_sum(problem: Problem) -> int:
    """With any config. One part is summed inside the tensor cores, and two parts outside."""
    if not has_two_parts(problem):
        return LONGEST_SUM_INSIDE[problem.number_format]

    def with_config(config: triton.Config) -> int:
        layer = folded(problem, config)  # its steps also take the zeros that pad the channels
        most = most_iterations(layer, channels_a_step(layer, config))
        return problem.taps * most // count_steps(layer, config)

    return min(map(with_config, BY_FORMAT["fp32"]))


RUNG = Rung(
    "tma",
    "let Hopper's copy engine fetch boxes of pixels, padding included",
    "12_tma.md",
    conv2d_tma,
    Space(all_of(BY_FORMAT), default, misfit, counts, shared, BY_FORMAT),
    (needs_hopper, stride_divides_row, fits_a_box),
    tensor_core.cost,
    steps,
    takes_any_layer=True,
    prepare=split_weight,
    reads_channels_last=True,
    reads_flipped=True,
    weight_gradient=tma_gradient.RUNG,
    accuracy=tensor_core.RUNG.accuracy,
    auto_limits=(sums_at_most(longest_sum),),
    launcher_for=launcher_for,
    passes_leaderboard=False,
)
