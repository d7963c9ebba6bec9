"""The configs, limits and costs of the weight's gradient on split operands."""

import math

import torch
import triton

from triton_conv.autotune.cost_model import all_of, with_spills
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Space, no_split_on_amd
from triton_conv.autotune.rungs.gradients import gemm_configs, weight_gradient_rung, work_of
from triton_conv.core.problem import Cost, Problem
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.gradients.launch_split import (
    count_gathered_tiles,
    gathered_box,
    images_that_fit,
    merged,
    skipping_pixels,
    stored_channels,
    tile_for,
    weight_gradient_tensor_core,
)
from triton_conv.kernels.tma.launch import count_boxes

SMALL = gemm_configs(64, 64, 64, 2, 4, warps=4, stages=3)
# Half the pixels a step, for `mma.sync`, which needs both parts of both operands in registers.
SHORT_STEPS = gemm_configs(32, 64, 64, 2, 4, warps=4, stages=3)
ONE_PART = (
    *SMALL,
    *gemm_configs(64, 128, 128, 2, 1, 4, warps=4, stages=3),
    *gemm_configs(64, 128, 128, 2, 1, warps=8, stages=3),
    *gemm_configs(64, 128, 256, 1, 2, 4, warps=8, stages=4),
)
BY_FORMAT = {
    "fp32": (
        *SMALL,
        *gemm_configs(32, 64, 128, 2, 4, warps=4, stages=4),
        *gemm_configs(64, 128, 128, 1, 2, 4, warps=8, stages=3),
        *SHORT_STEPS,
    ),
    **dict.fromkeys(("tf32", "fp16", "bf16"), ONE_PART),
}


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    if gpu and not gpu.has_tf32:  # on a T4, Triton multiplies in registers, and a large tile spills
        return gemm_configs(16, 32, 64, 4, warps=4, stages=2)[0]
    return SMALL[0]


def one_image_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    images = images_that_fit(problem, in_place=problem.layout == "channels_last")
    return None if images > 0 else "has no room for one image's split operands"


def operand_words(problem: Problem) -> int:
    return math.prod(skipping_pixels(problem).input_shape) + problem.pixels * problem.K


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    # (products, further bytes for each element): read for its peak; its parts, written and read.
    products, extra = {"fp32": (3, 4 + 4 + 4), "tf32": (1, 4 + 2 + 2)}.get(
        problem.number_format, (1, 0 if problem.layout == "channels_last" else 2 + 2)
    )
    traffic = problem.least_bytes + extra * operand_words(problem)
    return Cost(products * problem.flops, traffic, "fp16")


def shared(config: triton.Config, problem: Problem) -> int:
    pixels, k, taps = tile_for(merged(problem), config)
    return config.num_stages * pixels * (k + taps) * (4 if has_two_parts(problem) else 2)


def suits(config: triton.Config, gpu: Gpu) -> bool:
    return gpu.uses_mma_sync or config not in SHORT_STEPS


def splitting_counts(problem: Problem, gpu: Gpu) -> Counts:
    """What comes before the product, in this rung and in the one with TMA."""
    scaled, words = problem.dtype == torch.float32, operand_words(problem) / gpu.multiprocessors
    repacked = problem.layout != "channels_last"
    return {
        "scaled call": scaled,
        "scaled word": words * scaled,
        "second part": words * has_two_parts(problem),
        "repacked word": words * (repacked and not scaled),
    }


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    wide, parts = merged(problem), 1 + has_two_parts(problem)
    pixels, k, taps = tile_for(wide, config)
    registers = min((2 * parts - 1) * k * taps // (32 * config.num_warps) + 64, 255)
    at_once = gpu.architecture.resident_programs(
        config.num_warps, registers, shared(config, problem)
    )
    tiles, steps = (
        count_gathered_tiles(wide, config),
        math.prod(count_boxes(wide, gathered_box(wide, config))),
    )
    work = work_of(problem, config, gpu, tiles, steps, k * taps, at_once)
    depth = work.load * work.steps * pixels
    found = work.counts | splitting_counts(problem, gpu) | {
        f"multiply-add, parts={parts}": depth * k * taps,
        "input word": depth * taps * parts,
        "masked word": depth * taps * problem.padded,
        "broken run": depth * taps * parts / math.gcd(stored_channels(wide)[0], 64),
        "gradient word": depth * k * parts,
        "decoded place": depth * problem.rank,
    }  # fmt: skip
    in_two_parts = 16 if gpu.uses_mma_sync and pixels * taps > 32 * 64 else 32
    return with_spills(found, config, gpu, k * taps, most=in_two_parts if parts > 1 else 64)


RUNG = weight_gradient_rung(
    "tensor_core",
    "split operands, with a scale for each channel",
    weight_gradient_tensor_core,
    Space(
        all_of(BY_FORMAT), default, counts=counts, shared=shared, by_format=BY_FORMAT, suits=suits
    ),
    no_split_on_amd,
    one_image_fits,
    cost=cost,
    reads_channels_last=True,
    accuracy="a direct sum; elements for which the split loses bits are recomputed",
)
