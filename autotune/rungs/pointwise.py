"""The configs, limits and costs of `pointwise`: fprop first, then wgrad."""

import math

import torch
import triton

from triton_conv.autotune import cost_model
from triton_conv.autotune.configs import variants
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    Features,
    Rung,
    Space,
    gemm_config,
    needs_tf32,
    over_workspace,
    sums_at_most,
)
from triton_conv.autotune.rungs import tensor_core, tma
from triton_conv.autotune.rungs.gradients import wgrad_configs, wgrad_rung, work_of
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.split_k import count_slices
from triton_conv.kernels.common.wgrad import count_weight_tiles, fewest_slices, slice_bytes
from triton_conv.kernels.implicit_gemm import count_programs
from triton_conv.kernels.pointwise.launch import (
    conv_pointwise,
    is_one_by_one,
    narrowed_blocks,
    pack_filters,
    pixels_in_a_load,
)
from triton_conv.kernels.pointwise.wgrad import wgrad_pointwise

SECTOR_BYTES = 32
ACCURACY = "a direct sum; in fp32 each operand has 22 bits, at any magnitude"


def pointwise_config(
    pixels: int, k: int, taps: int, packed: bool = True, **how: int
) -> triton.Config:
    return gemm_config(pixels, k, taps, PACKED=packed, **{"SHARES": 1} | how)


ANY_FORMAT = (
    pointwise_config(128, 64, 32, warps=4, stages=3),
    pointwise_config(128, 64, 32, warps=4, stages=3, packed=False),
    *variants(pointwise_config(64, 64, 32, warps=4, stages=3, packed=False), "SHARES", 1, 4, 9, 18),
)
FOR_32_BITS = (
    *ANY_FORMAT,
    pointwise_config(128, 64, 16, warps=4, stages=4),
    pointwise_config(64, 64, 32, warps=4, stages=2),
    pointwise_config(64, 128, 32, warps=4, stages=3),
)
FOR_16_BITS = (*ANY_FORMAT, pointwise_config(128, 128, 64, warps=8, stages=3))
BY_FORMAT = {
    "fp32": FOR_32_BITS,
    "tf32": (*FOR_32_BITS, pointwise_config(128, 128, 32, warps=8, stages=3)),
    "fp16": FOR_16_BITS,
    "bf16": FOR_16_BITS,
}


def shared(config: triton.Config, problem: Problem) -> int:
    pixels, k, terms = narrowed_blocks(problem, config)
    rows = pixels + k * problem.format.parts
    return config.num_stages * rows * terms * problem.dtype.itemsize


def steps(problem: Problem, config: triton.Config) -> int:
    blocks = narrowed_blocks(problem, config)
    return count_programs(problem, blocks.pixels, blocks.k) * cdiv(problem.reduction, blocks.terms)


def vector_width(elements: int, problem: Problem) -> int:
    """Return the elements in one vectorized load of 16 bytes or less, from rows of this length."""
    return math.gcd(elements, 16 // problem.dtype.itemsize)


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    pixels, k, terms = narrowed_blocks(problem, config)
    parts, fp32 = problem.format.parts, problem.dtype == torch.float32
    slices = count_slices(cdiv(problem.reduction, terms), problem, config)
    iterations, channels = cdiv(problem.reduction, terms) // slices, problem.C // problem.groups
    scattered = cost_model.is_stored_in_rows(problem) and pixels_in_a_load(problem) == 1
    accumulators = cost_model.per_thread(parts * pixels * k, config)
    registers = accumulators + (88 if scattered else 56)
    programs = count_programs(problem, pixels, k) * slices
    load, waves = cost_model.schedule(programs, config, registers, shared(config, problem), gpu)
    depth, last = load * iterations * terms, problem.layout == "channels_last"
    packs = config.kwargs["PACKED"] and (fp32 or not (last or problem.reduction == channels))
    # Words that one load takes: along the channels of a channels-last input, or else the pixels.
    together = vector_width(channels, problem) if last else pixels_in_a_load(problem)
    loads = depth * pixels / together
    apart = problem.stride[-1] * (problem.C if last else 1) * problem.dtype.itemsize  # two pixels
    is_stem = channels <= 4  # a block then spans many taps, each with its own address and mask
    return {
        **cost_model.split_k_features(problem, gpu, slices),
        **cost_model.recomputation_features(problem, gpu),
        "call": 1,
        "earlier launch": packs,
        "packed weight": problem.K * problem.reduction * packs / gpu.sms,
        "byte": problem.least_bytes / gpu.sms,
        f"multiply-add, {'tf32' if fp32 else '16 bits'}": depth * pixels * k * problem.format.mmas,
        "load": loads,
        "byte between loads": depth * pixels * (together == 1) * min(apart, SECTOR_BYTES),
        "row of a warp's load": depth * pixels * (together == 1) / min(problem.Q, 32),
        f"masked load, {'NHWC' if last else 'NCHW'}": loads * problem.padded,
        "mask of a volume's stem": depth * pixels * is_stem * problem.padded * (problem.rank == 3),
        "load of a long stem": loads * is_stem * fp32 * (problem.reduction > 256),
        "ragged word": depth * (pixels + k) * (channels % terms > 0),
        "lone output": load * pixels * k * (load == waves),
        "iteration of a warp": load * iterations * config.num_warps,
        "weight split in the loop": depth * k * parts * (fp32 and not packs),
        "output": load * pixels * k,
        "scattered output": load * pixels * k * scattered,
        "iteration of a wave": waves * iterations,
    }


def longest_sum(problem: Problem) -> int:
    """Return a limit for every config. Each iteration's promotion rounds the accumulator once."""
    narrowest = min(config.kwargs["BLOCK_TAPS"] for config in BY_FORMAT[problem.number_format])
    return most_iterations(problem, narrowest, additions=1) * narrowest


def stores_as_well_as_tma(problem: Problem, gpu: Gpu | None) -> str | None:
    """Its store is `tensor_core`'s. The pixels of a box need no division, so `tma` is faster."""
    reason = tensor_core.stores_without_spills(problem, gpu)
    if reason and not tma.RUNG.refusal(problem, gpu) and tma.RUNG.suits_auto(problem, gpu):
        return reason
    return None


WGRAD_SMALL = wgrad_configs(32, 64, 64, 4, 2, warps=4, stages=3)
WGRAD_32_BITS = (*WGRAD_SMALL, *wgrad_configs(32, 64, 128, 2, 4, warps=4, stages=3))
WGRAD_16_BITS = (
    *wgrad_configs(64, 64, 64, 4, 2, warps=4, stages=3),
    *wgrad_configs(64, 128, 128, 1, 2, warps=8, stages=3),
)
WGRAD_BY_FORMAT = {
    "fp32": (*WGRAD_32_BITS, *wgrad_configs(32, 128, 128, 1, 2, warps=8, stages=3)),
    "tf32": (*WGRAD_32_BITS, *wgrad_configs(32, 256, 128, 1, 2, warps=8, stages=3)),
    "fp16": WGRAD_16_BITS,
    "bf16": WGRAD_16_BITS,
}


def slices_fit(problem: Problem, gpu: Gpu | None) -> str | None:
    size = (count := fewest_slices(problem)) * slice_bytes(problem)
    if count > 1 and size > problem.workspace_bytes:
        return over_workspace(size, "its partial sums")
    return None


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    unit = "tf32" if problem.dtype == torch.float32 else "fp16"
    return Cost(problem.flops * problem.format.mmas, problem.least_bytes, unit)


def wgrad_shared(config: triton.Config, problem: Problem) -> int:
    """Count the stages, and for fp32 tensors the input's block again as it is rounded or split."""
    pixels, k, terms = narrowed_blocks(problem, config, least_k=16)
    again = (problem.dtype == torch.float32) + (problem.format.parts - 1)
    return (config.num_stages * (k + terms) + again * terms) * pixels * problem.dtype.itemsize


def wgrad_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    pixels, k, terms = blocks = narrowed_blocks(problem, config, least_k=16)
    parts, fp32 = problem.format.parts, problem.dtype == torch.float32
    last, widest = problem.layout == "channels_last", 16 // problem.dtype.itemsize
    # Words that one load takes: along the channels of channels-last tensors, or else the pixels.
    x_vector, dy_vector = (
        vector_width(it // problem.groups, problem) if last else pixels_in_a_load(problem)
        for it in (problem.C, problem.K)
    )
    registers = cost_model.per_thread(parts * k * terms, config) + (96 if x_vector > 1 else 160)
    tiles = count_weight_tiles(problem, problem.C // problem.groups, blocks)
    iterations, shared_bytes = cdiv(problem.pixels, pixels), wgrad_shared(config, problem)
    work = work_of(problem, config, gpu, blocks, tiles, iterations, registers, shared_bytes)
    lone_loads = work.waves * work.iterations * (k + terms) / config.num_warps
    depth, apart = work.depth, problem.stride[-1] * (problem.C if last else 1)
    bits = 8 * problem.dtype.itemsize
    found = work.features | {
        f"multiply-add, {'tf32' if fp32 else '16 bits'}": depth * k * terms * problem.format.mmas,
        "input load": depth * terms / x_vector,
        "gradient load": depth * k / dy_vector,
        "uncoalesced word": depth * terms * last / math.gcd(problem.C // problem.groups, 64),
        "byte of a lone program": work.features["byte"] * (work.load == work.waves),
        "word between loads": depth * terms * (x_vector == 1) * min(apart - 1, 2 * widest),
        "decoded layer": depth * terms * (not is_one_by_one(problem) and problem.rank == 3),
        f"lone load beside a large tile, {bits} bits": lone_loads * (x_vector == 1 and k >= 64),
        "masked word": depth * terms * problem.padded,
        # A TF32 MMA needs the pixels adjacent, so channels-last blocks are transposed for it.
        "transposed word": depth * (k + terms) * parts * (fp32 and last),
    }
    # A gathered word has an address of its own, which takes registers from the accumulators.
    gathers_words = fp32 and not (is_one_by_one(problem) and x_vector > 1)
    return cost_model.with_spills(found, config, gpu, k * terms, most=32 if gathers_words else 64)


WGRAD = wgrad_rung(
    "pointwise",
    "one pass: round or split both operands in registers",
    wgrad_pointwise,
    Space.of_formats(WGRAD_BY_FORMAT, features=wgrad_features, shared=wgrad_shared),
    needs_tf32,
    slices_fit,
    cost=cost,
    accuracy=ACCURACY,
)


RUNG = Rung(
    "pointwise",
    "a layer that is bound by memory: split in registers, touch each byte once",
    "16_memory_bound.md",
    conv_pointwise,
    Space.of_formats(BY_FORMAT, features=features, shared=shared),
    (needs_tf32,),
    cost,
    steps,
    takes_any_layer=True,
    prepare=pack_filters,
    wgrad=WGRAD,
    accuracy=ACCURACY,
    auto_limits=(sums_at_most(longest_sum), stores_as_well_as_tma),
    passes_leaderboard=False,
)
