"""The configs, limits and costs of `tma`: fprop first, then wgrad."""

import functools
import math
from collections.abc import Callable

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
    stride_divides_row,
    sums_at_most,
)
from triton_conv.autotune.rungs import tensor_core
from triton_conv.autotune.rungs.gradients import wgrad_rung
from triton_conv.core.formats import FORMATS
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import Blocks, blocks_of
from triton_conv.kernels.common.boxes import count_boxes
from triton_conv.kernels.common.marks import needs_marks
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.weights import folded
from triton_conv.kernels.tensor_core.split import SHORTEST_DOT
from triton_conv.kernels.tensor_core.wgrad import with_merged_groups
from triton_conv.kernels.tma.launch import conv_tma, prepare_weight
from triton_conv.kernels.tma.persistent import LONGEST_FP8_SUM
from triton_conv.kernels.tma.tiling import (
    STORE_BYTES,
    WIDEST_BOX,
    choose_box,
    count_box_tiles,
    count_iterations,
    count_stages,
    in_whole_phases,
    is_persistent,
    programs_at_once,
    stage_bytes,
    stages_beside_a_tile,
    tma_blocks,
    tma_slices,
    zero_taps,
)
from triton_conv.kernels.tma.wgrad import tma_gemm, wgrad_tma

MOST_ACCUMULATORS = 128  # of a thread
# The nanoseconds that an H100's SM takes for a 16-bit word of a box, and for a multiply-add. The
# last is for a byte of device memory, of whose time about half overlaps the multiply-adds.
WORD_NS, MMA_NS, BYTE_NS = 0.048, 0.00038, 0.0225

tma_config = functools.partial(gemm_config, SHARES=1)
SMALL = variants(tma_config(64, 64, 64, warps=4, stages=4), "SHARES", 1, 3, 9)
TWO_AT_ONCE = variants(tma_config(128, 128, 64, warps=4, stages=3), "SHARES", 1, 3)
FOR_16_BITS = (
    tma_config(64, 64, 64, warps=4, stages=6),  # two programs still fit an SM
    *SMALL[1:],
    *TWO_AT_ONCE,
    *variants(tma_config(256, 128, 64, warps=8, stages=4), "SHARES", 1, 2, 3, 4),
    tma_config(256, 64, 64, warps=4, stages=2),
    tma_config(256, 64, 64, warps=4, stages=5),
    tma_config(128, 128, 64, warps=8, stages=5),
    tma_config(128, 64, 64, warps=4, stages=3),
)
BY_FORMAT = {
    "fp32": (
        *SMALL,
        tma_config(128, 128, 64, warps=8, stages=3),
        tma_config(128, 64, 32, warps=4, stages=5),
    ),
    "tf32": (
        *SMALL,
        *TWO_AT_ONCE,
        tma_config(256, 64, 64, warps=8, stages=3, registers=128),
        tma_config(128, 64, 64, warps=4, stages=4),
    ),
    **dict.fromkeys(("fp16", "bf16"), FOR_16_BITS),
    "fp8": (
        tma_config(64, 64, 64, warps=4, stages=6),
        tma_config(128, 128, 128, warps=4, stages=3),
        tma_config(128, 128, 128, warps=8, stages=5),
        tma_config(256, 128, 128, warps=8, stages=4),
        tma_config(256, 64, 128, warps=4, stages=5),
    ),
}


def needs_hopper(problem: Problem, gpu: Gpu | None) -> str | None:
    if gpu and (gpu.amd or gpu.capability < (9, 0)):
        return f"needs the TMA of NVIDIA's Hopper or later, which the {gpu.name} lacks"
    return None


def blocks_refusal(blocks: Blocks, accumulators: int, most: int) -> str | None:
    """Check a GEMM's blocks against TMA's limit, and a thread's accumulators against `most`."""
    if max(blocks) > WIDEST_BOX:
        return f"no side of a box may be over {WIDEST_BOX}"
    if accumulators > most:
        return f"{accumulators} accumulators do not fit a thread's registers"
    return None


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if config.kwargs["BLOCK_TAPS"] * problem.format.part_bytes < 2 * SHORTEST_DOT:
        return f"an fp8 MMA sums at least {2 * SHORTEST_DOT} terms"
    blocks, most = blocks_of(config), min(MOST_ACCUMULATORS, (config.maxnreg or 256) // 2)
    accumulators = cost_model.per_thread(blocks.pixels * blocks.k * problem.format.parts, config)
    return blocks_refusal(blocks, accumulators, most) or tensor_core.row_refusal(config, problem)


def fits_a_box(problem: Problem, gpu: Gpu | None) -> str | None:
    # On a copied input a stride gains little, and changing widths would compile two rungs' kernels.
    in_place = problem.dtype != torch.float32 and problem.layout == "channels_last"
    if problem.stride[-1] > 1 and not (in_place or problem.precision == "fp8"):
        return "takes a stride along a row only on 16-bit channels-last tensors"
    if 2 * (channels := problem.C // problem.groups) <= SHORTEST_DOT:
        return f"takes more than {SHORTEST_DOT // 2} input channels a group, not {channels}"
    if problem.precision == "fp8" and (problem.groups > 1 or needs_marks(problem)):
        return "has no fp8 kernel for a layer with groups, or with taps of zeros"
    if tma_blocks(problem, SMALL[0]).terms < SHORTEST_DOT:
        return f"takes 16-bit channels only in multiples of {SHORTEST_DOT}, not {channels}"
    most = max(it.longest_mma_sum for it in FORMATS.values())
    if problem.format.parts == 1 and problem.reduction > most:
        return f"sums at most {most} terms inside the tensor cores"
    return tensor_core.row_refusal(SMALL[0], problem)


def shared(config: triton.Config, problem: Problem) -> int:
    """Return the least that makes a pipeline: the launcher drops the stages that do not fit."""
    return min(config.num_stages, 2) * stage_bytes(problem, config) + STORE_BYTES


def launcher_for(gpu: Gpu | None) -> Callable[..., None]:
    return functools.partial(conv_tma, room=gpu and gpu.architecture.shared_bytes)


def steps(problem: Problem, config: triton.Config) -> int:
    problem = folded(problem, config)
    return count_box_tiles(problem, config) * count_iterations(problem, config)


def real_fraction(problem: Problem, config: triton.Config) -> float:
    """Return the fraction of a tile's iterations that remains when taps of zeros are skipped."""
    if not (zero_taps(problem, config) and problem.phases):
        return 1
    axes = zip(problem.weight_shape[2:], problem.phases.counts, problem.phases.full, strict=True)
    return math.prod(1 - (phases - whole) / (phases * taps) for taps, phases, whole in axes)


def edge_fraction(problem: Problem, config: triton.Config) -> float:
    """Return the fraction of the boxes that reach into the padding, which TMA fills slowly."""
    box = choose_box(problem, config)
    axes = zip(problem.padding, box[1:], count_boxes(problem, box)[1:], strict=True)
    at_an_edge = (2 * cdiv(max(zeros, 0), side) / count for zeros, side, count in axes)
    return 1 - math.prod(max(1 - it, 0) for it in at_an_edge)


def unhidden_fetches(
    problem: Problem, config: triton.Config, words: float, multiply_adds: float, gpu: Gpu
) -> float:
    """Return the nanoseconds by which an SM's input boxes outlast the rest of its work.

    Tiles that differ only in their output channels fetch a box at the same time, and cost the L2
    cache little more than one does. So it is a layer with a single block of them that waits.
    """
    pixels, k = config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"]
    own = words * pixels / (pixels + k) / cdiv(problem.K // problem.groups, k)
    rest = multiply_adds * problem.format.mmas * MMA_NS + problem.least_bytes / gpu.sms * BYTE_NS
    return max(own * WORD_NS - rest, 0)


def features(config: triton.Config, layer: Problem, gpu: Gpu) -> Features:
    problem = in_whole_phases(folded(layer, config), config)
    pixels, k = config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"]
    parts, scaled = problem.format.parts, problem.format.scaled
    slices = tma_slices(problem, config)
    iterations = count_iterations(problem, config) // slices * real_fraction(problem, config)
    room = gpu.architecture.shared_bytes
    # Two fp8 channels take the bytes and the MMA time of one 16-bit channel.
    channels = tma_blocks(problem, config).terms * problem.format.part_bytes // 2
    tiles = count_box_tiles(problem, config) * slices
    load = cdiv(tiles, gpu.sms)
    waves = cdiv(load, programs_at_once(problem, config, room))
    stages = count_stages(problem, config, room)
    fitting = stages_beside_a_tile(problem, config, room)
    has_spare_rows = problem.pixels * problem.K > layer.pixels * layer.K  # which folding added
    by_tma = fitting > 0 and not (cost_model.is_stored_in_rows(problem) or has_spare_rows)
    # A store by TMA that costs the pipeline a stage is little faster than one by the threads.
    by_threads = not by_tma or fitting < stages
    words = tiles / gpu.sms * iterations * (pixels + k) * parts * channels
    later_words = words * (1 - 1 / problem.filter_taps)
    multiply_adds = load * iterations * channels * pixels * k
    found = {
        **tensor_core.split_features(config, layer, gpu),
        **cost_model.split_k_features(problem, gpu, slices),
        f"multiply-add, parts={parts}": multiply_adds,
        "row at an edge": load * iterations * pixels * parts * edge_fraction(problem, config),
        "scaled accumulator": load * iterations * pixels * k * scaled,
        "scattered output": load * pixels * k * cost_model.is_stored_in_rows(problem),
        "wave": waves * (not is_persistent(problem, config, by_tma)),
        "lone output": load * pixels * k * (load == waves),
        "iteration": load * iterations,
        "output stored by threads": load * pixels * k * by_threads,
        # A box's latency is shared among the stages, and among the programs of a wave.
        "latency of a box": waves * iterations / max(stages - 1, 1),
        # At the first tap, the wait for device memory hides that for the L2 cache.
        "word from the cache": later_words,
        "word of a ragged tile": later_words * (problem.K // problem.groups % 64 > 0),
        "word of a narrow row": words * (channels < 64),
        "wait for a lone box": unhidden_fetches(problem, config, later_words, multiply_adds, gpu),
        "short row": load * iterations * pixels * parts * (channels < 32),
        "scaled iteration of a wave": waves * iterations * scaled,
    }
    found["marked output"] *= not by_tma  # the persistent kernel's one test for a tile is free
    # With `mma.sync`, TF32's rescaled accumulator shares the registers with both operands.
    most = (config.maxnreg or 256) // 4 if scaled and gpu.uses_mma_sync else MOST_ACCUMULATORS
    return cost_model.with_spills(found, config, gpu, pixels * k, most=32 if parts > 1 else most)


def longest_sum(problem: Problem) -> int:
    """Return a limit for every config. fp32 and fp8 promote their sums, and the rest do not."""
    if problem.precision == "fp8":
        return LONGEST_FP8_SUM
    if problem.format.parts == 1:
        return problem.format.longest_mma_sum

    def with_config(config: triton.Config) -> int:
        layer = folded(problem, config)  # its loop also takes the zeros that pad the channels
        most = most_iterations(layer, tma_blocks(layer, config).terms)
        return problem.reduction * most // count_iterations(layer, config)

    return min(map(with_config, BY_FORMAT["fp32"]))


WGRAD_CHANNEL_MULTIPLE, MOST_WGRAD_ACCUMULATORS = 64, 192


def box_configs(
    pixels: int, k: int, c: int, *programs: int, warps: int, stages: int
) -> list[triton.Config]:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_C": c}
    return variants(
        triton.Config(blocks, num_warps=warps, num_stages=stages), "PROGRAMS", *programs
    )


WGRAD_SMALL = box_configs(64, 64, 64, 2, 4, warps=4, stages=3)
TWO_PARTS_LARGE = box_configs(64, 128, 128, 1, 2, 4, warps=8, stages=3)
ONE_PART = (
    *WGRAD_SMALL,
    *box_configs(64, 128, 128, 2, 1, 4, warps=4, stages=3),
    *box_configs(64, 128, 128, 1, 2, warps=8, stages=6),
    *box_configs(64, 128, 256, 1, 2, 4, warps=8, stages=4),
    *box_configs(64, 64, 128, 1, 2, warps=4, stages=4),
    *box_configs(32, 128, 256, 1, 2, 4, warps=8, stages=8),
)
WGRAD_BY_FORMAT = {
    "fp32": (*WGRAD_SMALL, *TWO_PARTS_LARGE),
    **dict.fromkeys(("tf32", "fp16", "bf16"), ONE_PART),
}


def wgrad_suits(config: triton.Config, gpu: Gpu) -> bool:
    """Refuse fp32's large tile on Blackwell, where it spills kilobytes under Triton 3.6."""
    return gpu.capability[0] != 10 or config not in TWO_PARTS_LARGE


def wgrad_cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    blocks = tma_gemm(with_merged_groups(problem), config).blocks
    accumulators = cost_model.per_thread(blocks.k * blocks.terms * problem.format.mmas, config)
    return blocks_refusal(blocks, accumulators, MOST_WGRAD_ACCUMULATORS)


def whole_boxes(problem: Problem, gpu: Gpu | None) -> str | None:
    channels = math.gcd(problem.C, problem.K) // with_merged_groups(problem).groups
    if channels % WGRAD_CHANNEL_MULTIPLE:
        return f"takes channels only in multiples of {WGRAD_CHANNEL_MULTIPLE}"
    return None


def wgrad_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    work = tensor_core.wgrad_work(tma_gemm, config, problem, gpu, other_registers=56)
    return work.features | {"iteration": work.load * work.iterations}


WGRAD = wgrad_rung(
    "tma",
    "split operands, fetched as boxes",
    wgrad_tma,
    Space.of_formats(
        WGRAD_BY_FORMAT,
        cannot_implement=wgrad_cannot_implement,
        features=wgrad_features,
        shared=functools.partial(tensor_core.wgrad_shared, tma_gemm),
        suits=wgrad_suits,
    ),
    needs_hopper,
    stride_divides_row,
    whole_boxes,
    tensor_core.one_image_fits,
    cost=tensor_core.wgrad_cost,
    reads_channels_last=True,
    accuracy=tensor_core.WGRAD.accuracy,
)


RUNG = Rung(
    "tma",
    "let Hopper's TMA unit fetch boxes of pixels, padding included",
    "09_tma.md",
    conv_tma,
    Space.of_formats(
        BY_FORMAT, cannot_implement=cannot_implement, features=features, shared=shared
    ),
    (needs_hopper, stride_divides_row, fits_a_box),
    tensor_core.cost,
    steps,
    takes_any_layer=True,
    prepare=prepare_weight,
    formats=tuple(FORMATS),
    reads_channels_last=True,
    reads_flipped=True,
    wgrad=WGRAD,
    accuracy=tensor_core.RUNG.accuracy,
    auto_limits=(sums_at_most(longest_sum),),
    launcher_for=launcher_for,
    passes_leaderboard=False,
)
