"""The configs, limits and costs of `tensor_core`: fprop first, then wgrad."""

import functools
import math
from collections.abc import Callable

import torch
import triton

from triton_conv.autotune.cost_model import (
    is_stored_in_rows,
    per_thread,
    recomputation_features,
    schedule,
    with_spills,
)
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    Features,
    Rung,
    Space,
    gemm_config,
    no_split_on_amd,
    over_workspace,
)
from triton_conv.autotune.rungs.gradients import Work, wgrad_configs, wgrad_rung, work_of
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.common.weights import folded
from triton_conv.kernels.common.wgrad import count_weight_tiles
from triton_conv.kernels.implicit_gemm import count_programs
from triton_conv.kernels.tensor_core.launch import (
    MOST_PROMOTED,
    chunk_size,
    conv_tensor_core,
    fitted_blocks,
    prepare_split_weight,
    row_bytes,
)
from triton_conv.kernels.tensor_core.split import is_narrow, stored_channels
from triton_conv.kernels.tensor_core.wgrad import (
    SplitGemm,
    images_that_fit,
    padded_c,
    padded_k,
    skipping_pixels,
    tensor_core_gemm,
    wgrad_tensor_core,
    with_merged_groups,
)

CONFIGS = (
    gemm_config(128, 128, 64, warps=8, stages=3),
    gemm_config(128, 64, 64, warps=8, stages=4),
    gemm_config(128, 64, 64, warps=4, stages=2),
    gemm_config(64, 128, 64, warps=4, stages=2),
    gemm_config(64, 64, 64, warps=4, stages=3),
    gemm_config(64, 64, 64, warps=4, stages=2),
    gemm_config(128, 64, 32, warps=4, stages=3),
    gemm_config(64, 64, 32, warps=4, stages=2),
    gemm_config(64, 32, 64, warps=4, stages=4),
    gemm_config(128, 32, 32, warps=4, stages=3),
    gemm_config(128, 16, 32, warps=4, stages=3),
    # For the formats with no low part, which need half the registers and shared memory.
    gemm_config(128, 64, 64, warps=4, stages=3),
    gemm_config(128, 128, 64, warps=4, stages=3),
    gemm_config(128, 128, 64, warps=4, stages=5),
    gemm_config(256, 128, 64, warps=8, stages=4),
    gemm_config(128, 128, 128, warps=8, stages=3),
)
MOST_LIVE_WORDS = 160  # of a thread: its accumulators, and its piece of a block of the input
CACHED_BYTES = 25e6  # what stays in an L2 cache of 50 MB, whose two halves hold copies


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Take a config that fits the 99 KiB of shared memory that every supported GPU has."""
    k = problem.K // problem.groups
    if gpu and not gpu.has_tf32:  # on a T4, Triton multiplies in registers, and a large tile spills
        return gemm_config(64, 32, 16, warps=4, stages=2)
    if k <= 32:
        return gemm_config(128, 16 if k <= 16 else 32, 32, warps=4, stages=3)
    if k > 64 and problem.dtype != torch.float32:
        return gemm_config(128, 128, 64, warps=4, stages=3)
    return gemm_config(64, 64, 64, warps=4, stages=3)


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    accumulators = per_thread(config.kwargs["BLOCK_PIXELS"] * config.kwargs["BLOCK_K"], config)
    if problem.format.parts == 2 and accumulators > MOST_PROMOTED:
        return f"promotion needs 2 x {accumulators} accumulators, too many for a thread's registers"
    return row_refusal(config, problem)


def row_refusal(config: triton.Config, problem: Problem) -> str | None:
    problem = folded(problem, config)
    size = row_bytes(problem, config) * min(problem.reach[0], problem.input_shape[2])
    return None if chunk_size(problem, config).rows > 0 else over_workspace(size, "one output row")


def one_row_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    return row_refusal(default(problem, gpu), problem)


def stores_without_spills(problem: Problem, gpu: Gpu | None) -> str | None:
    """Leave to other rungs a layer such as the dgrad of a vision transformer's patches.

    Each thread stores a whole column of such a tile, and divides to find each of its pixels.
    """
    has_odd_phases = problem.phases and problem.phases.K % 2 and problem.layout == "channels_last"
    if has_odd_phases and problem.K // problem.groups > 64:
        return "spills when it stores many phases of an odd number of channels"
    return None


def is_copied(problem: Problem) -> bool:
    """Return whether the operands go through a split, and are not read where they lie."""
    return problem.format.scaled or problem.precision == "fp8" or problem.layout != "channels_last"


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    extra = 2 * problem.format.operand_bytes * is_copied(problem)  # written, then read back
    elements = math.prod(problem.input_shape)
    elements += 0 if prepared else problem.K * problem.reduction
    flops = problem.format.mmas * problem.flops * problem.format.part_bytes // 2  # fp8 counts half
    return Cost(flops, problem.least_bytes + extra * elements, "fp16")


def shared(config: triton.Config, problem: Problem) -> int:
    """Count a block of each operand for each stage. Before Hopper, there is one stage less."""
    pixels, k, terms = fitted_blocks(problem, config)
    part_bytes = problem.format.operand_bytes
    input_bytes = 4 if is_narrow(problem, config) else part_bytes
    return config.num_stages * (pixels * input_bytes + k * part_bytes) * terms


def split_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    """Count what comes before and after the GEMM, in this rung and in `tma`."""
    wide, channels = folded(problem, config), stored_channels(problem, config)
    repacked = is_copied(problem)
    inputs = math.prod(problem.input_shape) // problem.C * problem.groups * channels
    images, rows = chunk_size(wide, config)
    pieces = cdiv(wide.N, max(images, 1)) * cdiv(wide.output_shape[2], max(rows, 1))
    return recomputation_features(wide, gpu) | {
        "call": pieces,
        "earlier launch": pieces * repacked + (wide is not problem),
        "byte": problem.least_bytes / gpu.sms,
        "split word": inputs * repacked * problem.format.parts / gpu.sms,
        "split weight": wide.K * wide.reduction * repacked / gpu.sms,
        "scaled weight": wide.K * wide.reduction * problem.format.scaled / gpu.sms,
    }


def features(config: triton.Config, layer: Problem, gpu: Gpu) -> Features:
    problem = folded(layer, config)
    pixels, k, terms = fitted_blocks(problem, config)
    parts, scaled = problem.format.parts, problem.format.scaled
    accumulators = per_thread((1 + scaled) * pixels * k, config)
    programs = count_programs(problem, pixels, k)
    load, waves = schedule(programs, config, 96 + accumulators, shared(config, problem), gpu)
    channels = stored_channels(problem, config)
    iterations = cdiv(channels * problem.filter_taps, terms)
    depth = load * iterations * terms
    spills = parts > 1 and accumulators + per_thread(pixels * terms, config) > MOST_LIVE_WORDS
    ragged = channels % terms > 0  # a block spans several taps, and each column has its own
    found = split_features(config, layer, gpu) | {
        f"multiply-add, parts={parts}": depth * pixels * k,
        "multiply-add that spills": depth * pixels * k * spills,
        "input word": depth * pixels * parts,
        "word split in the loop": depth * pixels * is_narrow(problem, config),
        "masked word": depth * pixels * problem.padded,
        "uncoalesced word": depth * pixels * parts / math.gcd(channels, terms),
        "word of a group": depth * pixels * (problem.groups > 1) / math.gcd(channels, terms),
        "ragged word": depth * (pixels + k) * ragged,
        "weight word": depth * k * parts,
        "scaled accumulator": load * iterations * pixels * k * scaled,
        "scattered output": load * pixels * k * is_stored_in_rows(problem),
        "lone output": load * pixels * k * (load == waves),  # with no other program to overlap it
        f"iteration of a wave, parts={parts}": waves * iterations,
        "iteration with two stages": waves * iterations * (config.num_stages == 2),
    }
    # With `mma.sync`, a third stage of long iterations also takes registers for its pointers.
    is_deep = gpu.uses_mma_sync and config.num_stages > 2 and terms > 32
    most = 128 if parts == 1 else 16 if is_deep else 32
    return with_spills(found, config, gpu, pixels * k, most)


WGRAD_SMALL = wgrad_configs(64, 64, 64, 2, 4, warps=4, stages=3)
# `mma.sync` needs both parts of both operands in registers, so these take half as many pixels.
SHORT_ITERATIONS = wgrad_configs(32, 64, 64, 2, 4, warps=4, stages=3)
ONE_PART = (
    *WGRAD_SMALL,
    *wgrad_configs(64, 128, 128, 2, 1, 4, warps=4, stages=3),
    *wgrad_configs(64, 128, 128, 2, 1, warps=8, stages=3),
    *wgrad_configs(64, 128, 256, 1, 2, 4, warps=8, stages=4),
)
WGRAD_BY_FORMAT = {
    "fp32": (
        *WGRAD_SMALL,
        *wgrad_configs(32, 64, 128, 2, 4, warps=4, stages=4),
        *wgrad_configs(64, 128, 128, 1, 2, 4, warps=8, stages=3),
        *SHORT_ITERATIONS,
    ),
    **dict.fromkeys(("tf32", "fp16", "bf16"), ONE_PART),
}


def wgrad_default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    if gpu and not gpu.has_tf32:  # on a T4, Triton multiplies in registers, and a large tile spills
        return wgrad_configs(16, 32, 64, 4, warps=4, stages=2)[0]
    return WGRAD_SMALL[0]


def one_image_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    images = images_that_fit(problem, in_place=problem.layout == "channels_last")
    return None if images > 0 else "has no room for one image's split operands"


def operand_words(problem: Problem) -> int:
    return math.prod(skipping_pixels(problem).input_shape) + problem.pixels * problem.K


def wgrad_cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    # Each element is read once more for its amax, and its parts are written and read back.
    extra = 4 * problem.format.scaled + 2 * problem.format.operand_bytes * is_copied(problem)
    traffic = problem.least_bytes + extra * operand_words(problem)
    return Cost(problem.format.mmas * problem.flops, traffic, "fp16")


def wgrad_suits(config: triton.Config, gpu: Gpu) -> bool:
    return gpu.uses_mma_sync or config not in SHORT_ITERATIONS


# This rung and `tma` have the same wgrad, apart from its GEMM.
GemmFor = Callable[[Problem, triton.Config], SplitGemm]


def wgrad_shared(gemm_for: GemmFor, config: triton.Config, problem: Problem) -> int:
    pixels, k, terms = gemm_for(with_merged_groups(problem), config).blocks
    return config.num_stages * pixels * (k + terms) * problem.format.operand_bytes


def wgrad_work(
    gemm_for: GemmFor, config: triton.Config, problem: Problem, gpu: Gpu, other_registers: int
) -> Work:
    """Schedule the GEMM, and count its multiply-adds and the splitting that comes before it."""
    wide, parts, scaled = with_merged_groups(problem), problem.format.parts, problem.format.scaled
    gemm = gemm_for(wide, config)
    tile, room = gemm.blocks.k * gemm.blocks.terms, wgrad_shared(gemm_for, config, problem)
    registers = per_thread(problem.format.mmas * tile, config) + other_registers
    tiles = count_weight_tiles(wide, padded_c(wide), gemm.blocks)
    work = work_of(problem, config, gpu, gemm.blocks, tiles, gemm.boxes, registers, room)
    words = operand_words(problem) / gpu.sms
    last = problem.layout == "channels_last"
    is_padded = padded_c(wide) * wide.groups > wide.C or padded_k(wide) * wide.groups > wide.K
    fetched = work.depth * (gemm.blocks.k + gemm.blocks.terms) * parts
    beyond_cache = operand_words(problem) * problem.format.operand_bytes > CACHED_BYTES
    own = {
        "scaled call": scaled,
        "scaled word": words * scaled,
        "second part": words * (parts - 1),
        "repacked word": words * (not last and not scaled),
        "padded word": words * (is_padded and last and not scaled),
        f"multiply-add, parts={parts}": work.depth * tile,
        "misaligned word": fetched * (math.gcd(wide.C, wide.K) // wide.groups % 64 > 0),
        "word of a later tap": fetched * (problem.filter_taps > 1),
        # Programs of later waves no longer go through the pixels together, and so miss the cache.
        "word of a later wave": fetched * (beyond_cache and work.waves > 1),
    }
    return work._replace(features=work.features | own)


def wgrad_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    work = wgrad_work(tensor_core_gemm, config, problem, gpu, other_registers=64)
    (pixels, k, terms), parts, depth = work.blocks, problem.format.parts, work.depth
    channels = padded_c(with_merged_groups(problem))
    found = work.features | {
        "input word": depth * terms * parts,
        "masked word": depth * terms * problem.padded,
        "uncoalesced word": depth * terms * parts / math.gcd(channels, 64),
    }
    in_two_parts = 16 if gpu.uses_mma_sync and pixels * terms > 32 * 64 else 32
    return with_spills(found, config, gpu, k * terms, most=in_two_parts if parts > 1 else 64)


WGRAD = wgrad_rung(
    "tensor_core",
    "split operands, with a scale for each channel",
    wgrad_tensor_core,
    Space.of_formats(
        WGRAD_BY_FORMAT,
        default=wgrad_default,
        features=wgrad_features,
        shared=functools.partial(wgrad_shared, tensor_core_gemm),
        suits=wgrad_suits,
    ),
    no_split_on_amd,
    one_image_fits,
    cost=wgrad_cost,
    reads_channels_last=True,
    accuracy="a direct sum; in fp32 and TF32, elements that lose bits are recomputed",
)


RUNG = Rung(
    "tensor_core",
    "split fp32 into fp16 parts, for tensor cores at fp32 accuracy",
    "06_fp32_emulation.md",
    conv_tensor_core,
    Space(CONFIGS, default, cannot_implement, features, shared),
    (no_split_on_amd, one_row_fits),
    cost,
    takes_any_layer=True,
    prepare=prepare_split_weight,
    reads_channels_last=True,
    wgrad=WGRAD,
    accuracy="a direct sum; in fp32 and TF32, outputs that lose bits are recomputed",
    auto_limits=(stores_without_spills,),
    passes_leaderboard=False,
)
