"""The configs, limits and costs of the weight's gradient with TMA."""

import math

import triton

from triton_conv.autotune.cost_model import all_of
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Space, needs_hopper, stride_divides_row
from triton_conv.autotune.rungs import tensor_core_gradient
from triton_conv.autotune.rungs.gradients import weight_gradient_rung, with_programs, work_of
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.gradients.launch_split import (
    boxes_for,
    count_box_tiles,
    lines_for,
    merged,
    weight_gradient_tma,
)
from triton_conv.kernels.tma.launch import WIDEST_BOX, count_boxes

CHANNEL_MULTIPLE, MOST_SUMS = 64, 192


def box_configs(
    pixels: int, k: int, c: int, *programs: int, warps: int, stages: int
) -> list[triton.Config]:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_C": c}
    return with_programs(blocks, *programs, num_warps=warps, num_stages=stages)


SMALL = box_configs(64, 64, 64, 2, 4, warps=4, stages=3)
ONE_PART = (
    *SMALL,
    *box_configs(64, 128, 128, 2, 1, 4, warps=4, stages=3),
    *box_configs(64, 128, 128, 1, 2, warps=8, stages=6),
    *box_configs(64, 128, 256, 1, 2, 4, warps=8, stages=4),
    *box_configs(64, 64, 128, 1, 2, warps=4, stages=4),
    *box_configs(32, 128, 256, 1, 2, 4, warps=8, stages=8),
)
BY_FORMAT = {
    "fp32": (
        *SMALL,
        *box_configs(64, 128, 128, 1, 2, 4, warps=8, stages=3),
    ),
    **dict.fromkeys(("tf32", "fp16", "bf16"), ONE_PART),
}


def suits(config: triton.Config, gpu: Gpu) -> bool:
    """On Blackwell, the large tile of two parts spills kilobytes under Triton 3.6."""
    return gpu.capability[0] != 10 or config in SMALL or config not in BY_FORMAT["fp32"]


def misfit(config: triton.Config, problem: Problem) -> str | None:
    k, c = boxes_for(merged(problem), config)
    if max(config.kwargs["BLOCK_PIXELS"], k, c) > WIDEST_BOX:
        return f"no side of a box may be over {WIDEST_BOX}"
    sums = k * c * (3 if has_two_parts(problem) else 1) // (32 * config.num_warps)
    return f"{sums} sums do not fit a thread's registers" if sums > MOST_SUMS else None


def whole_boxes(problem: Problem, gpu: Gpu | None) -> str | None:
    if math.gcd(problem.C, problem.K) // merged(problem).groups % CHANNEL_MULTIPLE:
        return f"takes channels only in multiples of {CHANNEL_MULTIPLE}"
    return None


def shared(config: triton.Config, problem: Problem) -> int:
    k, c = boxes_for(merged(problem), config)
    words = config.num_stages * config.kwargs["BLOCK_PIXELS"] * (k + c)
    return words * (4 if has_two_parts(problem) else 2)


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    wide, parts = merged(problem), 1 + has_two_parts(problem)
    (k, c), (seen, _, box) = boxes_for(wide, config), lines_for(wide, config)
    registers = min((2 * parts - 1) * k * c // (32 * config.num_warps) + 56, 255)
    at_once = gpu.architecture.resident_programs(
        config.num_warps, registers, shared(config, problem)
    )
    tiles, steps = count_box_tiles(wide, config), math.prod(count_boxes(seen, box))
    work = work_of(problem, config, gpu, tiles, steps, k * c, at_once)
    depth, lone = work.load * work.steps * math.prod(box), work.load == work.waves
    return work.counts | tensor_core_gradient.splitting_counts(problem, gpu) | {
        f"multiply-add, parts={parts}": depth * k * c,
        "fetched word": depth * (k + c) * parts,
        "step": work.load * work.steps,
        # Four warps alone on a multiprocessor leave the tensor cores idle whenever they wait.
        "step of a lone warpgroup": work.waves * work.steps * (lone and config.num_warps <= 4),
    }  # fmt: skip


RUNG = weight_gradient_rung(
    "tma",
    "split operands, fetched as boxes",
    weight_gradient_tma,
    Space(all_of(BY_FORMAT), lambda *_: SMALL[0], misfit, counts, shared, BY_FORMAT, suits=suits),
    needs_hopper,
    stride_divides_row,
    whole_boxes,
    tensor_core_gradient.one_image_fits,
    cost=tensor_core_gradient.cost,
    reads_channels_last=True,
    accuracy=tensor_core_gradient.RUNG.accuracy,
)
