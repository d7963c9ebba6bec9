"""The configs, limits and costs of `pointwise`."""

import math

import torch
import triton

from triton_conv.autotune.cost_model import (
    all_of,
    finishing_counts,
    is_stored_in_rows,
    schedule,
    with_shares,
)
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Rung, Space, needs_tf32, sums_at_most
from triton_conv.autotune.rungs import pointwise_gradient
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.finish import count_shares
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.implicit_gemm import count_programs
from triton_conv.kernels.pointwise.launch import (
    MOST_UNROLLED_STEPS,
    conv2d_pointwise,
    pack_taps,
    pixel_run,
    tile_for,
)

SECTOR_BYTES = 32


def pointwise_config(
    pixels: int, k: int, taps: int, *, warps: int, stages: int, packed: bool = True, shares: int = 1
) -> triton.Config:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    kwargs = blocks | {"PACKED": packed, "SHARES": shares}
    return triton.Config(kwargs, num_warps=warps, num_stages=stages)


ANY_FORMAT = (
    pointwise_config(128, 64, 32, warps=4, stages=3),
    pointwise_config(128, 64, 32, warps=4, stages=3, packed=False),
    *with_shares(pointwise_config(64, 64, 32, warps=4, stages=3, packed=False), 4, 9, 18),
)
FULL_WORDS = (
    *ANY_FORMAT,
    pointwise_config(128, 64, 16, warps=4, stages=4),
    pointwise_config(64, 64, 32, warps=4, stages=2),
    pointwise_config(64, 128, 32, warps=4, stages=3),
)
HALVES = (*ANY_FORMAT, pointwise_config(128, 128, 64, warps=8, stages=3))
BY_FORMAT = {
    "fp32": FULL_WORDS,
    "tf32": (*FULL_WORDS, pointwise_config(128, 128, 32, warps=8, stages=3)),
    "fp16": HALVES,
    "bf16": HALVES,
}


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    return ANY_FORMAT[0]


def shared(config: triton.Config, problem: Problem) -> int:
    pixels, k, taps = tile_for(problem, config)
    rows = pixels + k * (1 + has_two_parts(problem))
    return config.num_stages * rows * taps * problem.dtype.itemsize


def count_tiles(problem: Problem, config: triton.Config) -> int:
    pixels, k, _ = tile_for(problem, config)
    return count_programs(problem, pixels, k)


def steps(problem: Problem, config: triton.Config) -> int:
    return count_tiles(problem, config) * cdiv(problem.taps, tile_for(problem, config)[2])


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    pixels, k, taps = tile_for(problem, config)
    parts, fp32 = 1 + has_two_parts(problem), problem.dtype == torch.float32
    shares = count_shares(cdiv(problem.taps, taps), problem, config)
    steps, channels = cdiv(problem.taps, taps) // shares, problem.C // problem.groups
    scattered = is_stored_in_rows(problem) and pixel_run(problem) == 1
    sums = parts * pixels * k // (32 * config.num_warps)
    registers = sums + (88 if scattered else 56)
    programs = count_tiles(problem, config) * shares
    load, waves = schedule(programs, config, registers, shared(config, problem), gpu)
    depth, last = load * steps * taps, problem.layout == "channels_last"
    packs = config.kwargs["PACKED"] and (fp32 or not (last or problem.taps == channels))
    # Words that one load takes: along the channels of a channels-last input, or else the pixels.
    together = math.gcd(channels, 16 // problem.dtype.itemsize) if last else pixel_run(problem)
    ragged = channels % taps > 0 and channels < problem.taps  # a step spans several places
    apart = problem.stride[-1] * (problem.C if last else 1) * problem.dtype.itemsize  # two pixels
    return {
        **finishing_counts(problem, gpu, shares),
        "call": 1,
        "earlier launch": packs,
        "packed weight": problem.K * problem.taps * packs / gpu.multiprocessors,
        "byte": problem.least_bytes / gpu.multiprocessors,
        "multiply-add": depth * pixels * k * (2 * parts - 1) * (1 + fp32),
        "load": depth * pixels / together,
        "byte between loads": depth * pixels * (together == 1) * min(apart, SECTOR_BYTES),
        "lone output": load * pixels * k * (load == waves),
        "decoded tap": depth * pixels * (ragged and steps > MOST_UNROLLED_STEPS),
        "weight load": depth * k * parts / math.gcd(problem.taps, 16 // problem.dtype.itemsize),
        "step of a warp": load * steps * config.num_warps,
        "weight split in the loop": depth * k * parts * (fp32 and not packs),
        "output": load * pixels * k,
        "scattered output": load * pixels * k * scattered,
        "step of a wave": waves * steps,
    }


def longest_sum(problem: Problem) -> int:
    """With any config. Each iteration is one addition outside the tensor cores."""
    narrowest = min(config.kwargs["BLOCK_TAPS"] for config in BY_FORMAT[problem.number_format])
    return most_iterations(problem, narrowest, additions=1) * narrowest


RUNG = Rung(
    "pointwise",
    "a layer that is bound by memory: split in registers, touch each byte once",
    "13_memory_bound.md",
    conv2d_pointwise,
    Space(all_of(BY_FORMAT), default, counts=counts, shared=shared, by_format=BY_FORMAT),
    (needs_tf32,),
    pointwise_gradient.cost,
    steps,
    takes_any_layer=True,
    prepare=pack_taps,
    weight_gradient=pointwise_gradient.RUNG,
    accuracy="a direct sum; in fp32 each operand has 22 bits, at any magnitude",
    auto_limits=(sums_at_most(longest_sum),),
    passes_leaderboard=False,
)
