"""The configs, limits and costs of the weight's gradient in one pass."""

import math

import torch
import triton

from triton_conv.autotune.cost_model import all_of, with_spills
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Space, needs_tf32, over_workspace
from triton_conv.autotune.rungs.gradients import gemm_configs, weight_gradient_rung, work_of
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.gradients.launch_one_pass import (
    count_tiles,
    tile_for,
    weight_gradient_pointwise,
)
from triton_conv.kernels.gradients.shares import fewest_shares, share_bytes
from triton_conv.kernels.pointwise.launch import is_one_by_one, pixel_run

SMALL = gemm_configs(32, 64, 64, 4, 2, warps=4, stages=3)
FULL_WORDS = (*SMALL, *gemm_configs(32, 64, 128, 2, 4, warps=4, stages=3))
HALVES = (
    *gemm_configs(64, 64, 64, 4, 2, warps=4, stages=3),
    *gemm_configs(64, 128, 128, 1, 2, warps=8, stages=3),
)
BY_FORMAT = {
    "fp32": (*FULL_WORDS, *gemm_configs(32, 128, 128, 1, 2, warps=8, stages=3)),
    "tf32": (*FULL_WORDS, *gemm_configs(32, 256, 128, 1, 2, warps=8, stages=3)),
    "fp16": HALVES,
    "bf16": HALVES,
}


def shares_fit(problem: Problem, gpu: Gpu | None) -> str | None:
    size = (count := fewest_shares(problem)) * share_bytes(problem)
    return (
        over_workspace(size, "its shares") if count > 1 and size > problem.workspace_bytes else None
    )


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    unit = "tf32" if problem.dtype == torch.float32 else "fp16"
    return Cost(problem.flops * (3 if has_two_parts(problem) else 1), problem.least_bytes, unit)


def shared(config: triton.Config, problem: Problem) -> int:
    """The stages, and for fp32 tensors the input's block again after it is rounded or split."""
    pixels, k, taps = tile_for(problem, config)
    again = (problem.dtype == torch.float32) + has_two_parts(problem)
    return (config.num_stages * (k + taps) + again * taps) * pixels * problem.dtype.itemsize


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    pixels, k, taps = tile_for(problem, config)
    parts, fp32 = 1 + has_two_parts(problem), problem.dtype == torch.float32
    last, widest = problem.layout == "channels_last", 16 // problem.dtype.itemsize
    # Words that one load takes: along the channels of channels-last tensors, or else the pixels.
    x_run, dy_run = (
        math.gcd(it // problem.groups, widest) if last else pixel_run(problem)
        for it in (problem.C, problem.K)
    )
    registers = min(parts * k * taps // (32 * config.num_warps) + (96 if x_run > 1 else 160), 255)
    at_once = gpu.architecture.resident_programs(
        config.num_warps, registers, shared(config, problem)
    )
    tiles, steps = count_tiles(problem, config), cdiv(problem.pixels, pixels)
    work = work_of(problem, config, gpu, tiles, steps, k * taps, at_once)
    depth, apart = work.load * work.steps * pixels, problem.stride[-1] * (problem.C if last else 1)
    found = work.counts | {
        "multiply-add": depth * k * taps * (2 * parts - 1) * (1 + fp32),
        "input load": depth * taps / x_run,
        "gradient load": depth * k / dy_run,
        "broken run": depth * taps * last / math.gcd(problem.C // problem.groups, 64),
        "byte of a lone program": work.counts["byte"] * (work.load == work.waves),
        "word between loads": depth * taps * (x_run == 1) * min(apart - 1, 2 * widest),
        "word split in the loop": depth * taps * parts * fp32,
        "decoded pixel": depth * taps * (not is_one_by_one(problem)),
        "decoded layer": depth * taps * (not is_one_by_one(problem) and problem.rank == 3),
        "lone load of a thread": work.waves
        * work.steps
        * (k + taps)
        / config.num_warps
        * (x_run == 1),
    }
    gathers_words = fp32 and not (is_one_by_one(problem) and x_run > 1)  # each has its own address
    return with_spills(found, config, gpu, k * taps, most=32 if gathers_words else 64)


RUNG = weight_gradient_rung(
    "pointwise",
    "one pass: round or split both operands in registers",
    weight_gradient_pointwise,
    Space(
        all_of(BY_FORMAT), lambda *_: SMALL[0], counts=counts, shared=shared, by_format=BY_FORMAT
    ),
    needs_tf32,
    shares_fit,
    cost=cost,
    accuracy="a direct sum; in fp32 each operand has 22 bits, at any magnitude",
)
