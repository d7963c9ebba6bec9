"""Rung 9: let Hopper's copy engine fetch boxes of pixels, padding included.

The operands are those of `tensor_core`: channels-last, and in fp16 parts if they are fp32. 16-bit
tensors that are channels-last already are read where they lie.
"""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.finish import count_shares, in_shares
from triton_conv.kernels.common.launching import (
    constants,
    count_multiprocessors,
    options_of,
    varying,
)
from triton_conv.kernels.common.split import has_two_parts, lies_ready
from triton_conv.kernels.common.suspects import may_spoil
from triton_conv.kernels.common.windows import Layer, extents_of, layer_of
from triton_conv.kernels.tensor_core.launch import piece_by_piece, row_bytes
from triton_conv.kernels.tensor_core.split import run_length, split, stored_channels
from triton_conv.kernels.tma.product import tma_kernel

SM_REGISTERS = 64 * 1024
STORE_BYTES = 16 * 1024  # of shared memory, through which a tile is rearranged for its store
MOST_STAGES, WIDEST_BOX = 8, 256


def channels_a_step(problem: Problem, config: triton.Config) -> int:
    """A power of two that divides them: a box that hangs over the last channel is far slower."""
    channels = stored_channels(problem, config)
    return run_length(problem, config) or min(channels & -channels, config.kwargs["BLOCK_TAPS"])


@functools.cache
def shared_memory_of(device: torch.device) -> int:
    """The bytes that one program may take. The interpreter has no limit."""
    if device.type != "cuda":
        return sys.maxsize
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def count_stages(problem: Problem, config: triton.Config, room: int) -> int:
    """The depth of the pipeline: the config's, as far as `room` bytes of shared memory allow.

    A step of few channels ends sooner than the next box arrives, so more must be on the way.
    """
    narrower = config.kwargs["BLOCK_TAPS"] // channels_a_step(problem, config)
    wanted = min(config.num_stages * narrower, max(config.num_stages, MOST_STAGES))
    return min(wanted, max((room - STORE_BYTES) // stage_bytes(problem, config), 1))


def count_steps(problem: Problem, config: triton.Config) -> int:
    blocks = stored_channels(problem, config) // channels_a_step(problem, config)
    return blocks * math.prod(problem.weight_shape[2:])


def count_boxes(problem: Problem, box: Sequence[int]) -> list[int]:
    return [*map(cdiv, (problem.N, *problem.output_shape[2:]), box)]


def choose_box(problem: Problem, pixels: int) -> tuple[int, ...]:
    """(images, *size), all powers of two: the first of the boxes that hang over the output least.

    Each box is a kernel to compile, so a later one must save 8% to be taken. An output that is
    stored row by row wants at least 8 pixels of a row, which fill a 32-byte sector. A box holds
    adjacent rows, so it is flat along an outer axis that has a stride.
    """
    size = problem.N, *problem.output_shape[2:]
    return best_box(size, problem.stride, pixels, problem.layout)


@functools.lru_cache(4096)
def best_box(size: Sizes, stride: Sizes, pixels: int, layout: str) -> tuple[int, ...]:
    narrowest = 1 if layout == "channels_last" else min(next_power_of_2(size[-1]), 8)
    widths = [it for it in (32, 16, 8, 64, 128, 256, 4, 2, 1) if narrowest <= it <= pixels]
    sides = ([2**i for i in range(8, -1, -1)] if step == 1 else [1] for step in stride[-2::-1])
    boxes = [
        (pixels // math.prod(rest), *reversed(rest))
        for rest in itertools.product(widths, *sides)
        if math.prod(rest) <= pixels
    ]
    counts = [math.prod(map(cdiv, size, box)) for box in boxes]
    return next(box for box, it in zip(boxes, counts, strict=True) if it <= 1.08 * min(counts))


def stage_bytes(problem: Problem, config: triton.Config) -> int:
    rows = config.kwargs["BLOCK_PIXELS"] + config.kwargs["BLOCK_K"]
    return rows * channels_a_step(problem, config) * (4 if has_two_parts(problem) else 2)


def shared_bytes(problem: Problem, config: triton.Config, room: int) -> int:
    return count_stages(problem, config, room) * stage_bytes(problem, config) + STORE_BYTES


def programs_at_once(problem: Problem, config: triton.Config, room: int) -> int:
    """About how many fit a multiprocessor, by shared memory and by registers."""
    sums = config.kwargs["BLOCK_PIXELS"] * config.kwargs["BLOCK_K"] * (1 + has_two_parts(problem))
    shared = shared_bytes(problem, config, room)
    return max(min(room // shared, SM_REGISTERS // (sums + 96 * 32 * config.num_warps)), 1)


def is_flattened(problem: Problem, shares: int) -> bool:
    """A flattened loop keeps its stages in use, so it has no shared memory to spare for marks."""
    return not may_spoil(problem) and shares == 1


def shares_for(problem: Problem, config: triton.Config) -> int:
    """The partial sums get the workspace that the split input leaves."""
    taken = problem.N * problem.input_shape[2] * row_bytes(problem, config)
    return count_shares(count_steps(problem, config), problem, config, taken)


def stores_boxes(problem: Problem, config: triton.Config, room: int) -> bool:
    """Whether TMA stores the tiles of a channels-last output. One must fit beside the stages."""
    pixels, k = config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"]
    if problem.K // problem.groups % k or not is_flattened(problem, shares_for(problem, config)):
        return False
    size = shared_bytes(problem, config, room) - STORE_BYTES + 2 * pixels * k
    return size * programs_at_once(problem, config, room) <= room - 1024


def full_phases(problem: Problem, config: triton.Config) -> Sizes | None:
    """`Phases.full`, if there are zeros to skip and each tile lies within one phase."""
    phases = problem.phases
    if not phases or phases.full in ((), phases.counts) or shares_for(problem, config) > 1:
        return None
    return None if phases.K * phases.together % config.kwargs["BLOCK_K"] else phases.full


def conv2d_tma(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor | None] | None = None, residual: torch.Tensor | None = None,
    room: int | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `y`. `prepared` is the result of `split_weight`.

    `room` is a program's most bytes of shared memory, for a GPU other than the tensors' own.
    """
    prepared = (w, None) if problem.flipped else prepared
    multiply = functools.partial(multiply_boxes, room=room or shared_memory_of(x.device))
    piece_by_piece(multiply, x, w, bias, y, problem, config, prepared, residual)


def aligned(parts: torch.Tensor) -> torch.Tensor:
    """TMA reads only from a multiple of 16 bytes, and a slice of a 16-bit operand may miss that."""
    if parts.data_ptr() % 16 == 0:
        return parts
    return parts.new_empty_strided(parts.shape, parts.stride()).copy_(parts)


def descriptor_of(
    tensor: torch.Tensor, size: Sizes, block: Sequence[int], stride: int = 1
) -> TensorDescriptor:
    """Of a dense channels-last tensor with this (N, *size). `stride` pixels count as one."""
    shape = [*size[:-1], size[-1] // stride, tensor.numel() // math.prod(size) * stride]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return TensorDescriptor(aligned(tensor), shape, strides, [*block])


def describe_weight(
    w: torch.Tensor, layer: Layer, block_k: int, block_c: int, flipped: bool
) -> TensorDescriptor:
    """With the axis of length 1 first, the tensor cores can read a block where TMA has put it."""
    places = layer.taps // layer.C
    if flipped:  # a transposed layer's own weight, which lies as [C, *filter, K]
        shape, strides = [places, w.shape[1], layer.K], [layer.K, places * layer.K, 1]
        return TensorDescriptor(aligned(w), shape, strides, [1, block_c, block_k])
    shape, strides = [places, w.numel() // layer.taps, layer.C], [layer.C, layer.taps, 1]
    return TensorDescriptor(aligned(w), shape, strides, [1, block_k, block_c])


def multiply_boxes(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor | None] | None, room: int,
) -> None:  # fmt: skip
    (x_parts, x_scales), *w_split = split(x, None if prepared else w, problem, config)
    w_parts, w_scales = prepared or w_split[0]
    assert w_parts is not None
    layer = layer_of(problem, stored_channels(problem, config))
    block_pixels, block_k = config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"]
    block_c, box = channels_a_step(problem, config), choose_box(problem, block_pixels)

    images = problem.N * (1 + has_two_parts(problem))  # the low parts follow the high ones
    x_desc = descriptor_of(x_parts, (images, *x.shape[2:]), (*box, block_c), problem.stride[-1])
    w_desc = describe_weight(w_parts, layer, block_k, block_c, problem.flipped)

    steps, boxes = count_steps(problem, config), count_boxes(problem, box)
    shares, stages = shares_for(problem, config), count_stages(problem, config, room)
    tiles = math.prod(boxes) * shares * layer.groups * cdiv(layer.K, block_k)
    flatten = is_flattened(problem, shares)
    y_desc, dense = None, lies_ready(y, problem.K) and y.data_ptr() % 16 == 0
    if dense and residual is None and stores_boxes(problem, config, room):
        y_desc = descriptor_of(y, (problem.N, *y.shape[2:]), (*box, block_k))
    elif flatten and (y.stride(1) != 1 or layer.K % 8):
        # The stages stay in use while a tile is stored, and this store may need room for all of it.
        left = room - block_pixels * block_k * (2 if residual is None else 4)
        stages = min(stages, max(left // stage_bytes(problem, config), 1))
    slots = count_multiprocessors(x.device) * programs_at_once(problem, config, room)
    product = functools.partial(
        tma_kernel[(min(tiles, slots) if flatten else tiles,)],
        x_desc, x_scales, w_desc, w_scales, y_desc,
        extents_of(problem), varying(*boxes[1:]), tiles, FULL=full_phases(problem, config),
        LAYER=layer, TWO_PARTS=has_two_parts(problem),
        FLATTEN=flatten, FLIPPED=problem.flipped,
        SHARES=shares, STEPS=steps // shares, STAGES=None if flatten else stages,
        BOX=constants(box[1:]), BLOCK_N=box[0], BLOCK_PIXELS=block_pixels, BLOCK_K=block_k,
        BLOCK_C=block_c, **options_of(config) | {"num_stages": stages},
    )  # fmt: skip
    in_shares(product, shares, block_k, x, w, bias, y, residual, problem, w_scales)
