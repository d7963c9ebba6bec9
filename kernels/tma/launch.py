"""Lesson 9: let the Tensor Memory Accelerator (TMA) fetch boxes, padding included.

The operands are those of `tensor_core`: NHWC, and in block-scaled fp16 parts if they are fp32.
16-bit tensors that are NHWC already are read where they lie. In fp8 they come from quantize.py.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import pixel_pitch, shape_of, sizes_of, varying
from triton_conv.kernels.common.boxes import count_boxes, cut_box
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.launching import count_sms, options_of
from triton_conv.kernels.common.marks import needs_marks
from triton_conv.kernels.common.mma import mma_of_split
from triton_conv.kernels.common.scaling import Split
from triton_conv.kernels.common.split_k import run_gemm
from triton_conv.kernels.common.weights import folded
from triton_conv.kernels.common.workarounds import constants
from triton_conv.kernels.tensor_core.launch import chunk_by_chunk, prepare_split_weight
from triton_conv.kernels.tensor_core.split import pitch_in_place, split_operands
from triton_conv.kernels.tma.descriptors import (
    descriptor_of,
    descriptor_of_phases,
    has_boxes,
    weight_descriptor,
    with_row_stride,
)
from triton_conv.kernels.tma.fprop import TmaLoop, tma_kernel
from triton_conv.kernels.tma.persistent import BoxPhases, BoxStore, Scales, persistent_kernel
from triton_conv.kernels.tma.quantize import quantize_operands, quantize_weight
from triton_conv.kernels.tma.tiling import (
    choose_box,
    count_box_tiles,
    count_iterations,
    count_pieces,
    count_runs,
    count_stages,
    in_whole_phases,
    is_persistent,
    programs_at_once,
    shared_memory_of,
    stage_bytes,
    stages_beside_a_tile,
    tma_blocks,
    tma_channels,
    tma_slices,
    zero_taps,
)


def conv_tma(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Any] = (), room: int | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `out`. `prepared` is the result of `prepare_weight`.

    `room` is the most shared memory that a program may take. Pass it to plan for another GPU.
    """
    if folded(problem, config).flipped:  # then the weight is read where it lies
        prepared = Split(w, None)
    launch = functools.partial(launch_tma, room=room or shared_memory_of(x.device))
    chunk_by_chunk(launch, x, w, out, problem, config, prepared, prepare_weight)


def prepare_weight(w: Tensor, problem: Problem, config: triton.Config) -> Split:
    is_fp8 = problem.precision == "fp8"
    return quantize_weight(w, problem) if is_fp8 else prepare_split_weight(w, problem, config)


def launch_tma(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Any], room: int,
) -> None:  # fmt: skip
    stages = count_stages(problem, config, room)
    fitting = stages_beside_a_tile(problem, config, room)
    phases = box_phases(out, problem, config) if fitting else None
    problem = in_whole_phases(problem, config) if phases else problem
    if problem.precision == "fp8":
        (x_split, w_split), pitch = quantize_operands(x, out.x_scales, w, problem, prepared), 0
    else:
        x_split, w_split = split_operands(x, w, problem, config, prepared)
        pitch = pitch_in_place(x, problem, config)
    shape = shape_of(problem, tma_channels(problem, config), pitch)
    blocks, box = tma_blocks(problem, config), choose_box(problem, config)
    x_size = problem.format.parts * problem.N, *x.shape[2:]
    x_desc = descriptor_of(x_split.parts, x_size, (*box, blocks.terms), problem.stride[-1], pitch)
    if problem.rank == 2 and problem.stride[0] > 1 and box[1] > 1:
        x_desc = with_row_stride(x_desc, problem.stride[0])
    w_desc = weight_descriptor(w_split.parts, shape, blocks, problem.flipped)

    slices = tma_slices(problem, config)
    loop = TmaLoop(
        slices=slices, iterations=count_iterations(problem, config) // slices,  # they divide it
        stages=stages, images=box[0], box=constants(box[1:]),
        flipped=problem.flipped, zero_taps=zero_taps(problem, config),
    )  # fmt: skip
    # A transposed MMA gives tl.dot the weight first, and can then span 256 pixels. Scaled formats
    # keep the input first, because their scales must belong to the accumulator's rows.
    scaled = problem.format.scaled
    mma = mma_of_split(problem, scaled=scaled, transposed=not scaled)
    arguments = options_of(config) | {
        "sizes": sizes_of(problem), "boxes": varying(*count_boxes(problem, box)[1:]),
        "SHAPE": shape, "MMA": mma, "BLOCK": blocks,
    }  # fmt: skip
    tiles = count_box_tiles(problem, config) * slices
    stores = stores_for(out, problem, config, phases, by_tma=fitting > 0)
    if not is_persistent(problem, config, stores["y_desc"] is not None):
        gemm = functools.partial(
            tma_kernel[(tiles,)], x_desc, x_split.scales, w_desc, w_split.scales,
            LOOP=loop, **arguments | {"num_stages": stages},
        )  # fmt: skip
        return run_gemm(gemm, slices, blocks.k, x, w, out, problem, w_split.scales)

    if stores["y_desc"] is not None:
        stages = fitting
        if not needs_marks(problem):  # TMA fetches the residual, and no recomputation reads it
            out = out._replace(residual=None)
    elif out.y.stride(1) != 1 or shape.K % 8:
        # Unless a pixel's channels are whole 16-byte vectors, the store rearranges the whole tile
        # in shared memory, beside the stages. A tile that a residual is added to is still fp32.
        value_bytes = problem.dtype.itemsize if out.residual is None else 4
        left = room - blocks.pixels * blocks.k * value_bytes
        stages = min(stages, max(left // stage_bytes(problem, config), 1))
    scales = Scales()
    if x_split.scales is not None:
        scales = Scales(x_split.scales, tl.constexpr(x_split.scales.stride(0)), w_split.scales)
    programs = min(tiles, count_sms(x.device) * programs_at_once(problem, config, room))
    runs = count_runs(problem, config)
    # Its two loops become one, whose stages come from the launch and not from the inner loop.
    loop = loop._replace(stages=None, iterations=loop.iterations // runs)
    gemm = functools.partial(
        persistent_kernel[(programs,)], x_desc, w_desc, scales, tiles=tiles,
        LOOP=loop, RUNS=runs, **stores, **arguments | {"num_stages": stages},
    )  # fmt: skip
    run_gemm(gemm, 1, blocks.k, x, w, out, problem)


def stores_for(
    out: Output, problem: Problem, config: triton.Config, phases: BoxPhases | None, by_tma: bool
) -> dict[str, Any]:
    """Return the persistent kernel's arguments that say where a finished tile goes."""
    by_tma &= bool(phases) or (not problem.phases and problem.K % 8 == 0)
    if not (by_tma and all(it is None or has_boxes(it) for it in (out.y, out.residual))):
        return dict.fromkeys(("y_desc", "residual_desc", "moments_ptr", "STORE"))
    box, k = choose_box(problem, config), config.kwargs["BLOCK_K"]
    piece, corners = cut_box(box, count_pieces(problem, config))

    def describe(tensor: Tensor, box: Sizes) -> TensorDescriptor:
        if phases:
            return descriptor_of_phases(tensor, phases.counts, (*box, k))
        size = problem.N, *tensor.shape[2:]
        return descriptor_of(tensor, size, (*box, k), pitch=pixel_pitch(tensor))

    # A tile gives no moments if it may be recomputed, or if it spans phases. Where the tiles give
    # none, a later launch reads the output for them.
    K, boxes, moments = out.y.shape[1], math.prod(count_boxes(problem, box)), None
    can_give = not needs_marks(problem) and (not phases or K % k == 0)
    if out.moments and can_give and out.moments.can_come_from(out.y, images=box[0]):
        moments = out.moments.allocate(boxes * problem.K // K)
    is_whole = moments is not None and boxes * math.prod(box) == problem.pixels
    channel_axes = (0, 0) if phases else (0,)
    return {
        "y_desc": describe(out.y, piece),
        "residual_desc": None if out.residual is None else describe(out.residual, box),
        "moments_ptr": moments,
        "STORE": BoxStore(K, tuple(it + channel_axes for it in corners), is_whole, phases),
    }


def box_phases(out: Output, problem: Problem, config: triton.Config) -> BoxPhases | None:
    """Return the phases of an image if TMA can store them. A band of its rows will not do."""
    if not (phases := problem.phases):
        return None
    size = tuple(map(int.__mul__, in_whole_phases(problem, config).output_shape[2:], phases.counts))
    is_dense = all(it is None or has_boxes(it, dense=True) for it in (out.y, out.residual))
    if size == out.y.shape[2:] and is_dense:
        return BoxPhases(constants(phases.counts), constants(phases.offsets))
    return None
