"""Rung 9 (lesson 12): let the Tensor Memory Accelerator (TMA) fetch boxes, padding included.

The operands are those of `tensor_core`: NHWC, and in block-scaled fp16 parts if they are fp32.
16-bit tensors that are NHWC already are read where they lie. `room` is always the most bytes of
shared memory that one program may take.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import (
    Blocks,
    ConvShape,
    blocks_of,
    pixel_pitch,
    shape_of,
    sizes_of,
    varying,
)
from triton_conv.kernels.common.boxes import best_box, count_boxes
from triton_conv.kernels.common.epilogue import Output, epilogue_of
from triton_conv.kernels.common.launching import count_sms, options_of
from triton_conv.kernels.common.marks import needs_marks
from triton_conv.kernels.common.mma import mma_of_split
from triton_conv.kernels.common.scaling import Split
from triton_conv.kernels.common.split_k import count_slices, run_gemm
from triton_conv.kernels.common.workarounds import constants
from triton_conv.kernels.tensor_core.launch import chunk_by_chunk, row_bytes
from triton_conv.kernels.tensor_core.split import (
    pitch_in_place,
    scale_block_size,
    split_operands,
    stored_channels,
)
from triton_conv.kernels.tma.fprop import TmaLoop, ZeroTaps, persistent_kernel, tma_kernel

SM_REGISTERS = 64 * 1024
STORE_BYTES = 16 * 1024  # of shared memory, through which a tile is rearranged for its store
MOST_STAGES, WIDEST_BOX = 8, 256


def conv_tma(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Any] = (), room: int | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `out`. `prepared` is the result of `prepare_split_weight`.

    Pass `room` to plan for a GPU other than the tensors' own.
    """
    prepared = Split(w, None) if problem.flipped else prepared  # then it is read where it lies
    launch = functools.partial(launch_tma, room=room or shared_memory_of(x.device))
    chunk_by_chunk(launch, x, w, out, problem, config, prepared)


def launch_tma(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Any], room: int,
) -> None:  # fmt: skip
    x_split, w_split = split_operands(x, w, problem, config, prepared)
    pitch, number_format = pitch_in_place(x, problem, config), problem.format
    shape = shape_of(problem, stored_channels(problem, config), pitch)
    blocks, box = tma_blocks(problem, config), choose_box(problem, config)
    x_size = number_format.parts * problem.N, *x.shape[2:]
    x_desc = descriptor_of(x_split.parts, x_size, (*box, blocks.terms), problem.stride[-1], pitch)
    w_desc = weight_descriptor(w_split.parts, shape, blocks, problem.flipped)

    slices, stages = tma_slices(problem, config), count_stages(problem, config, room)
    loop = TmaLoop(
        slices=slices, iterations=count_iterations(problem, config) // slices,  # they divide it
        stages=stages, images=box[0], box=constants(box[1:]),
        flipped=problem.flipped, zero_taps=zero_taps(problem, config),
    )  # fmt: skip
    # A transposed MMA takes the weight first, as the lesson does, and can span 256 pixels. Scaled
    # formats keep the input first, because their scales must belong to the accumulator's rows.
    scaled = number_format.scaled
    mma = mma_of_split(problem, scaled=scaled, transposed=not scaled)
    arguments = options_of(config) | {
        "sizes": sizes_of(problem), "boxes": varying(*count_boxes(problem, box)[1:]),
        "SHAPE": shape, "MMA": mma, "BLOCK": blocks,
    }  # fmt: skip
    tiles = count_box_tiles(problem, config) * slices
    if not is_persistent(problem, config):
        gemm = functools.partial(
            tma_kernel[(tiles,)], x_desc, x_split.scales, w_desc, w_split.scales,
            LOOP=loop, **arguments | {"num_stages": stages},
        )  # fmt: skip
        return run_gemm(gemm, slices, blocks.k, x, w, out, problem, w_split.scales)

    y_desc, residual_desc = output_descriptors(out, problem, config, room)
    if y_desc is not None:
        out, stages = out._replace(residual=None), stages_beside_a_tile(problem, config, room)
    elif out.y.stride(1) != 1 or shape.K % 8:
        # Unless a pixel's channels are whole 16-byte vectors, the store rearranges the whole tile
        # in shared memory, beside the stages. A tile that a residual is added to is still fp32.
        left = room - blocks.pixels * blocks.k * (2 if out.residual is None else 4)
        stages = min(stages, max(left // stage_bytes(problem, config), 1))
    programs = min(tiles, count_sms(x.device) * programs_at_once(problem, config, room))
    moments = moments_of_boxes(out, problem, config)
    is_whole = math.prod(count_boxes(problem, box)) * blocks.pixels == problem.pixels
    # Its two loops become one, whose stages come from the launch and not from the inner loop.
    loop = loop._replace(stages=None, whole_boxes=is_whole and moments is not None)
    persistent_kernel[(programs,)](
        x_desc, w_desc, y_desc, residual_desc, moments, tiles=tiles,
        epilogue=epilogue_of(out, problem), LOOP=loop, **arguments | {"num_stages": stages},
    )  # fmt: skip


def moments_of_boxes(out: Output, problem: Problem, config: triton.Config) -> Tensor | None:
    """Return where the boxes' moments go. With None, a later launch reads the output for them."""
    if not out.moments or out.residual is not None or problem.phases or overhangs(problem, config):
        return None
    box, is_whole = choose_box(problem, config), out.y.numel() == out.moments.y.numel()
    if not is_whole or (len(out.moments.mean) > 1 and box[0] > 1):  # a box must lie within a row
        return None
    return out.moments.allocate(math.prod(count_boxes(problem, box)))


# The descriptors.


def aligned(parts: torch.Tensor) -> torch.Tensor:
    """Copy the tensor unless it starts at a multiple of 16 bytes, which TMA needs."""
    if parts.data_ptr() % 16 == 0:
        return parts
    return parts.new_empty_strided(parts.shape, parts.stride()).copy_(parts)


def output_descriptors(
    out: Output, problem: Problem, config: triton.Config, room: int
) -> list[TensorDescriptor | None]:
    """Describe the output and its residual, if TMA can move both where they lie."""

    def has_boxes(tensor: Tensor | None) -> bool:
        return tensor is None or (pixel_pitch(tensor) > 0 and tensor.data_ptr() % 16 == 0)

    tensors, fits = (out.y, out.residual), stages_beside_a_tile(problem, config, room)
    if problem.phases or problem.K % 8 or not (fits and all(map(has_boxes, tensors))):
        return [None, None]
    size = problem.N, *out.y.shape[2:]
    block = *choose_box(problem, config), config.kwargs["BLOCK_K"]
    return [
        None if it is None else descriptor_of(it, size, block, pitch=pixel_pitch(it))
        for it in tensors
    ]


def descriptor_of(
    tensor: Tensor, size: Sizes, block: Sequence[int], stride: int = 1, pitch: int = 0
) -> TensorDescriptor:
    """Describe an NHWC tensor of this (N, *size). `load_box` explains a `stride` along W.

    A slice of a wider tensor's channels has a `pitch`, which is the distance between its pixels.
    """
    channels = tensor.numel() // math.prod(size)
    whole = [*size[:-1], size[-1] // stride, (pitch or channels) * stride]
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    shape = [*whole[:-1], (pitch or channels) * (stride - 1) + channels]
    return TensorDescriptor(aligned(tensor), shape, strides, [*block])


def weight_descriptor(
    w: Tensor, shape: ConvShape, blocks: Blocks, flipped: bool
) -> TensorDescriptor:
    """Describe the weight.

    With the taps' axis first, the MMA can read a block where TMA puts it.
    """
    if flipped:  # it lies as [C, *filter, K]
        sizes, strides = [shape.taps, w.shape[1], shape.K], [shape.K, shape.taps * shape.K, 1]
        return TensorDescriptor(aligned(w), sizes, strides, [1, blocks.terms, blocks.k])
    sizes = [shape.taps, w.numel() // shape.reduction, shape.C]
    strides = [shape.C, shape.reduction, 1]
    return TensorDescriptor(aligned(w), sizes, strides, [1, blocks.k, blocks.terms])


# The tiles and the main loop.


def tma_blocks(problem: Problem, config: triton.Config) -> Blocks:
    """Return the blocks.

    An iteration's channels divide the layer's, as overhanging is far slower.
    """
    channels, wanted = stored_channels(problem, config), blocks_of(config)
    dividing = min(channels & -channels, wanted.terms)  # the largest power of two that does
    return wanted._replace(terms=scale_block_size(problem, config) or dividing)


def choose_box(problem: Problem, config: triton.Config) -> tuple[int, ...]:
    size = problem.N, *problem.output_shape[2:]
    return best_box(size, problem.stride, config.kwargs["BLOCK_PIXELS"], problem.layout)


def count_box_tiles(problem: Problem, config: triton.Config) -> int:
    k_blocks = problem.groups * cdiv(problem.K // problem.groups, config.kwargs["BLOCK_K"])
    return math.prod(count_boxes(problem, choose_box(problem, config))) * k_blocks


def overhangs(problem: Problem, config: triton.Config) -> bool:
    """Return whether a tile's channels can reach into the next group."""
    return problem.groups > 1 and problem.K // problem.groups % config.kwargs["BLOCK_K"] > 0


def count_iterations(problem: Problem, config: triton.Config) -> int:
    return (
        stored_channels(problem, config) // tma_blocks(problem, config).terms * problem.filter_taps
    )


def tma_slices(problem: Problem, config: triton.Config) -> int:
    """Split-K's partial sums get the workspace that the split input leaves."""
    taken = problem.N * problem.input_shape[2] * row_bytes(problem, config)
    return count_slices(count_iterations(problem, config), problem, config, taken)


def zero_taps(problem: Problem, config: triton.Config) -> ZeroTaps | None:
    """Return the taps of zeros that the loop skips, if each tile lies within one phase."""
    phases = problem.phases
    if not phases or phases.full in ((), phases.counts) or tma_slices(problem, config) > 1:
        return None
    channels = phases.K * phases.together
    counts = constants((*phases.counts[:-1], phases.counts[-1] // phases.together))
    return None if channels % config.kwargs["BLOCK_K"] else ZeroTaps(channels, counts, phases.full)


def is_persistent(problem: Problem, config: triton.Config) -> bool:
    """Return whether `persistent_kernel` takes this layer: a plain 16-bit one, with no split-K.

    Its pipeline holds on to its shared memory between tiles, and leaves none for making marks.
    """
    return not needs_marks(problem) and tma_slices(problem, config) == 1


# The budget of shared memory.


@functools.cache
def shared_memory_of(device: torch.device) -> int:
    """Return a device's `room`. The interpreter has no limit."""
    if device.type != "cuda":
        return sys.maxsize
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def stage_bytes(problem: Problem, config: triton.Config) -> int:
    blocks = tma_blocks(problem, config)
    return (blocks.pixels + blocks.k) * blocks.terms * problem.format.operand_bytes


def count_stages(problem: Problem, config: triton.Config, room: int) -> int:
    """Return the depth of the pipeline: the config's, as far as there is room.

    An iteration of few channels ends sooner than the next box arrives, so more must be on the way.
    """
    narrower = config.kwargs["BLOCK_TAPS"] // tma_blocks(problem, config).terms
    wanted = min(config.num_stages * narrower, max(config.num_stages, MOST_STAGES))
    return min(wanted, max((room - STORE_BYTES) // stage_bytes(problem, config), 1))


def pipeline_bytes(problem: Problem, config: triton.Config, room: int) -> int:
    return count_stages(problem, config, room) * stage_bytes(problem, config)


def programs_at_once(problem: Problem, config: triton.Config, room: int) -> int:
    """Estimate how many fit an SM. A thread takes about 96 registers beside its accumulators."""
    blocks = blocks_of(config)
    registers = blocks.pixels * blocks.k * problem.format.parts + 96 * 32 * config.num_warps
    shared = pipeline_bytes(problem, config, room) + STORE_BYTES
    return max(min(room // shared, SM_REGISTERS // registers), 1)


def stages_beside_a_tile(problem: Problem, config: triton.Config, room: int) -> int:
    """Return the stages with which TMA can store an NHWC output, or 0 if it cannot.

    The tile needs shared memory beside them, and so does a residual's. That is worth one stage if
    the epilogue is much of the work: after a short loop, or with moments. Otherwise it is not.
    """
    if overhangs(problem, config) or not is_persistent(problem, config):
        return 0
    blocks, stages = blocks_of(config), count_stages(problem, config, room)
    own = (room - 1024) // programs_at_once(problem, config, room)  # less the barriers' bytes
    left = own - (1 + problem.has_residual) * 2 * blocks.pixels * blocks.k
    fitting = min(left // stage_bytes(problem, config), stages)
    can_spare_one = stages > 3 and (
        count_iterations(problem, config) <= stages or problem.has_moments
    )
    return fitting if fitting >= stages - can_spare_one else 0
