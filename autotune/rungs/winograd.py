"""The configs, limits and costs of `winograd`."""

import triton

from triton_conv.autotune.cost_model import per_thread, schedule, with_spills
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    FP32_TENSORS,
    Features,
    Rung,
    Space,
    needs_tf32,
    no_groups,
    over_workspace,
    sums_at_most,
)
from triton_conv.autotune.rungs import tensor_core
from triton_conv.core.geometry import joined
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.guard.launch import conv2d_winograd_guarded
from triton_conv.kernels.winograd.gemm import count_gemm_programs
from triton_conv.kernels.winograd.launch import conv2d_winograd, prepare_filters
from triton_conv.kernels.winograd.tiling import (
    FREQUENCIES,
    count_tiles,
    lasting_bytes,
    scale_blocks_of,
    tile_bytes,
    tile_chunks,
)

MOST_ACCUMULATORS = 64  # of a thread, which also holds an iteration's results beside them
MOST_CHANNELS = 4096  # the roundings of a longer sum could add up to more than the transform's


def winograd_config(tiles: int, k: int, c: int, *, warps: int, stages: int) -> triton.Config:
    """Make a config from the blocks, warps and stages of the GEMM over channels."""
    blocks = {"BLOCK_TILES": tiles, "BLOCK_K": k, "BLOCK_C": c}
    return triton.Config(blocks, num_warps=warps, num_stages=stages)


LARGE = winograd_config(128, 128, 64, warps=8, stages=3)
SMALL = winograd_config(64, 64, 64, warps=4, stages=3)  # fits the shared memory of every GPU
CONFIGS = (
    LARGE,
    winograd_config(128, 64, 64, warps=8, stages=4),
    winograd_config(128, 64, 64, warps=4, stages=2),
    winograd_config(64, 128, 64, warps=4, stages=2),
    SMALL,
    winograd_config(64, 64, 64, warps=4, stages=2),
)


def shared(config: triton.Config, problem: Problem) -> int:
    """Count, for each stage, both parts of both operands, and the tiles' scales."""
    tiles, k = config.kwargs["BLOCK_TILES"], config.kwargs["BLOCK_K"]
    return config.num_stages * 4 * ((tiles + k) * scale_blocks_of(problem, config)[1] + tiles)


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    has_room = gpu and shared(LARGE, problem) < gpu.architecture.shared_bytes
    return LARGE if has_room and min(count_tiles(problem), problem.K) > 64 else SMALL


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    accumulators = per_thread(config.kwargs["BLOCK_TILES"] * config.kwargs["BLOCK_K"], config)
    if accumulators > MOST_ACCUMULATORS:
        return f"promotion needs 2 x {accumulators} accumulators, too many for a thread's registers"
    size = lasting_bytes(problem, config) + tile_bytes(problem, config)
    if size > problem.workspace_bytes:
        return over_workspace(size, "the transformed weight and one tile")
    return None


def plain_3x3(problem: Problem, gpu: Gpu | None) -> str | None:
    if (problem.R, problem.S) != (3, 3):
        return f"takes only 3x3 filters, not {problem.R}x{problem.S}"
    for name, steps in (("stride", problem.stride), ("dilation", problem.dilation)):
        if max(steps) > 1:
            return f"does not take {name}={joined(steps)}"
    return None


def one_tile_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    return cannot_implement(SMALL, problem)


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Count fp16 operations, three for each product. Of the transforms, only the bytes matter."""
    tiles, filters = count_tiles(problem), problem.K * problem.C
    between = 4 * FREQUENCIES * (tiles * (problem.C + problem.K) + filters)
    traffic = problem.least_bytes + 2 * between  # written, then read
    if prepared:
        traffic -= 4 * (FREQUENCIES + 9) * filters
    return Cost(3 * 2 * FREQUENCIES * tiles * filters, traffic, "fp16")


def steps(problem: Problem, config: triton.Config) -> int:
    """Count the GEMM's iterations. A program that transforms takes as long as about 20 of them."""
    tiles, (c_blocks, block_c) = count_tiles(problem), scale_blocks_of(problem, config)
    forward, inverse = cdiv(tiles * block_c, 512) * c_blocks, cdiv(tiles, 16) * cdiv(problem.K, 32)
    transforms = problem.K + forward + inverse
    return count_gemm_programs(tiles, problem.K, config) * c_blocks + 20 * transforms


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    block_tiles, block_k = config.kwargs["BLOCK_TILES"], config.kwargs["BLOCK_K"]
    chunks, (c_blocks, block_c) = tile_chunks(problem, config), scale_blocks_of(problem, config)
    programs = count_gemm_programs(max(map(len, chunks), default=0), problem.K, config)
    registers = 96 + per_thread(2 * block_tiles * block_k, config)
    load, waves = schedule(programs, config, registers, shared(config, problem), gpu)
    load, waves = load * len(chunks), waves * len(chunks)
    tiles, channels = count_tiles(problem) / gpu.sms, c_blocks * block_c
    found = {
        "call": len(chunks),
        "input tile": tiles * channels,
        "filter": problem.K * channels / gpu.sms,
        "output tile": tiles * problem.K,
        "multiply-add": load * channels * block_tiles * block_k,
        "fetched word": load * channels * (block_tiles + block_k),
        "wave": waves,
        "iteration of a wave": waves * c_blocks,
        "iteration with two stages": waves * c_blocks * (config.num_stages == 2),
    }
    return with_spills(found, config, gpu, block_tiles * block_k, most=32)


RUNG = Rung(
    "winograd",
    "a quarter of the products for 3x3 filters: F(4x4, 3x3) on split operands",
    "19_winograd.md",
    conv2d_winograd,
    Space(CONFIGS, default, cannot_implement, features, shared),
    (needs_tf32, plain_3x3, no_groups, one_tile_fits),
    cost,
    steps,
    formats=FP32_TENSORS,
    prepare=prepare_filters,
    wgrad=tensor_core.WGRAD,
    accuracy="not guarded. Errors are relative to a 4x4 tile, so zeros and integers are inexact",
    guarded=conv2d_winograd_guarded,
    auto_limits=(sums_at_most(lambda problem: 9 * MOST_CHANNELS),),
    least_gain=1.2,
    passes_leaderboard=False,
)
