"""The configs, limits and costs of `tensor_core`."""

import math

import torch
import triton

from triton_conv.autotune.cost_model import is_stored_in_rows, schedule, with_spills
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Rung, Space, no_split_on_amd, over_workspace
from triton_conv.autotune.rungs import tensor_core_gradient
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.common.folding import folded
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.implicit_gemm import count_programs
from triton_conv.kernels.tensor_core.launch import (
    MOST_SCALED_SUMS,
    blocks_for,
    chunk_size,
    conv2d_tensor_core,
    row_bytes,
    split_weight,
)
from triton_conv.kernels.tensor_core.split import run_length, stored_channels


def tensor_core_config(pixels: int, k: int, taps: int, *, warps: int, stages: int) -> triton.Config:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return triton.Config(blocks, num_warps=warps, num_stages=stages)


CONFIGS = (
    tensor_core_config(128, 128, 64, warps=8, stages=3),
    tensor_core_config(128, 64, 64, warps=8, stages=4),
    tensor_core_config(128, 64, 64, warps=4, stages=2),
    tensor_core_config(64, 128, 64, warps=4, stages=2),
    tensor_core_config(64, 64, 64, warps=4, stages=3),
    tensor_core_config(64, 64, 64, warps=4, stages=2),
    tensor_core_config(128, 64, 32, warps=4, stages=3),
    tensor_core_config(64, 64, 32, warps=4, stages=2),
    tensor_core_config(64, 32, 64, warps=4, stages=4),
    tensor_core_config(128, 32, 32, warps=4, stages=3),
    tensor_core_config(128, 16, 32, warps=4, stages=3),
    # For operands in one part.
    tensor_core_config(128, 64, 64, warps=4, stages=3),
    tensor_core_config(128, 128, 64, warps=4, stages=3),
    tensor_core_config(128, 128, 64, warps=4, stages=5),
    tensor_core_config(256, 128, 64, warps=8, stages=4),
    tensor_core_config(128, 128, 128, warps=8, stages=3),
)
MOST_LIVE_WORDS = 160  # of a thread: its sums, and its share of a block of the input


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Small enough for the 99 KiB of shared memory that every supported GPU has."""
    k = problem.K // problem.groups
    if gpu and not gpu.has_tf32:  # on a T4, Triton multiplies in registers, and a large tile spills
        return tensor_core_config(64, 32, 16, warps=4, stages=2)
    if k <= 32:
        return tensor_core_config(128, 16 if k <= 16 else 32, 32, warps=4, stages=3)
    if k > 64 and problem.dtype != torch.float32:
        return tensor_core_config(128, 128, 64, warps=4, stages=3)
    return tensor_core_config(64, 64, 64, warps=4, stages=3)


def misfit(config: triton.Config, problem: Problem) -> str | None:
    sums = config.kwargs["BLOCK_PIXELS"] * config.kwargs["BLOCK_K"] // (32 * config.num_warps)
    if has_two_parts(problem) and sums > MOST_SCALED_SUMS:
        return f"fp32 keeps two sets of sums, and 2 x {sums} do not fit a thread's registers"
    return row_misfit(config, problem)


def row_misfit(config: triton.Config, problem: Problem) -> str | None:
    problem = folded(problem, config)
    size = row_bytes(problem, config) * min(problem.reach[0], problem.input_shape[2])
    return None if chunk_size(problem, config)[1] > 0 else over_workspace(size, "one output row")


def one_row_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    return row_misfit(default(problem, gpu), problem)


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    # (products, further bytes for each operand element): its parts, written and read back.
    products, extra = {"fp32": (3, 4 + 4), "tf32": (1, 2 + 2)}.get(
        problem.number_format, (1, 0 if problem.layout == "channels_last" else 2 + 2)
    )
    elements = math.prod(problem.input_shape)
    elements += 0 if prepared else problem.K * problem.taps
    return Cost(products * problem.flops, problem.least_bytes + extra * elements, "fp16")


def is_narrow(problem: Problem, config: triton.Config) -> bool:
    """Whether the product reads the input in fp32, and splits it at each step."""
    return problem.dtype == torch.float32 and not run_length(problem, config)


def shared(config: triton.Config, problem: Problem) -> int:
    """Bytes of shared memory: a block of each operand a stage. Before Hopper, a stage less."""
    pixels, k, taps = blocks_for(problem, config)
    part_bytes = 4 if has_two_parts(problem) else 2
    input_bytes = 4 if is_narrow(problem, config) else part_bytes
    return config.num_stages * (pixels * input_bytes + k * part_bytes) * taps


def splitting_counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    """What comes before the product, in this rung and in `tma`."""
    wide, channels = folded(problem, config), stored_channels(problem, config)
    repacked = problem.dtype == torch.float32 or problem.layout != "channels_last"
    inputs = math.prod(problem.input_shape) // problem.C * problem.groups * channels
    images, rows = chunk_size(wide, config)
    pieces = cdiv(wide.N, max(images, 1)) * cdiv(wide.output_shape[2], max(rows, 1))
    return {
        "call": pieces,
        "earlier launch": pieces * repacked + (wide is not problem),
        "byte": problem.least_bytes / gpu.multiprocessors,
        "split word": inputs * repacked * (1 + has_two_parts(problem)) / gpu.multiprocessors,
        "split weight": wide.K * wide.taps * repacked / gpu.multiprocessors,
    }


def counts(config: triton.Config, layer: Problem, gpu: Gpu) -> Counts:
    problem = folded(layer, config)
    pixels, k, taps = blocks_for(problem, config)
    parts, scaled = 1 + has_two_parts(problem), problem.dtype == torch.float32
    sums = (1 + scaled) * pixels * k // (32 * config.num_warps)
    programs = count_programs(problem, pixels, k)
    load, waves = schedule(programs, config, 96 + sums, shared(config, problem), gpu)
    channels = stored_channels(problem, config)
    steps = cdiv(channels * math.prod(problem.weight_shape[2:]), taps)
    depth = load * steps * taps
    spills = parts > 1 and sums + pixels * taps // (32 * config.num_warps) > MOST_LIVE_WORDS
    found = splitting_counts(config, layer, gpu) | {
        f"multiply-add, parts={parts}": depth * pixels * k,
        "multiply-add that spills": depth * pixels * k * spills,
        "input word": depth * pixels * parts,
        "word split in the loop": depth * pixels * is_narrow(problem, config),
        "masked word": depth * pixels * problem.padded,
        "broken run": depth * pixels * parts / math.gcd(channels, taps),
        "weight word": depth * k * parts,
        "scaled sum": load * steps * pixels * k * scaled,
        "scattered output": load * pixels * k * is_stored_in_rows(problem),
        "lone output": load * pixels * k * (load == waves),  # with no other program to overlap it
        "step of a wave": waves * steps,
        "step with two stages": waves * steps * (config.num_stages == 2),
    }
    # With `mma.sync`, a third stage of long steps also takes registers for its pointers.
    is_deep = gpu.uses_mma_sync and config.num_stages > 2 and taps > 32
    most = 128 if parts == 1 else 16 if is_deep else 32
    return with_spills(found, config, gpu, pixels * k, most)


RUNG = Rung(
    "tensor_core",
    "split fp32 into fp16 parts, for tensor cores at fp32 accuracy",
    "05_tensor_core.md",
    conv2d_tensor_core,
    Space(CONFIGS, default, misfit, counts, shared),
    (no_split_on_amd, one_row_fits),
    cost,
    takes_any_layer=True,
    prepare=split_weight,
    reads_channels_last=True,
    weight_gradient=tensor_core_gradient.RUNG,
    accuracy="a direct sum; outputs for which the split loses bits are recomputed",
    passes_leaderboard=False,
)
