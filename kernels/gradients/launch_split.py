"""The launchers on split operands: split, multiply, add the shares, and check the result."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.launching import (
    count_multiprocessors,
    loop_bound,
    options_of,
    varying,
)
from triton_conv.kernels.common.split import has_two_parts, lies_ready, padded_channels
from triton_conv.kernels.common.windows import extents_of, layer_of
from triton_conv.kernels.gradients import shares as sums
from triton_conv.kernels.gradients.boxes import boxes_kernel
from triton_conv.kernels.gradients.notes import floors_from_notes
from triton_conv.kernels.gradients.product import Weight, split_product_kernel
from triton_conv.kernels.gradients.split import bias_gradient, split_by_channel
from triton_conv.kernels.guard.weight_gradient import Floors, guard_gradient
from triton_conv.kernels.pointwise.launch import is_one_by_one
from triton_conv.kernels.tma.launch import best_box, count_boxes, descriptor_of

Tensor = torch.Tensor
MOST_SPLIT_PIXELS = 2**30  # of one launch, which counts them in 32 bits
MERGED_CHANNELS = 64


class Product(NamedTuple):
    """A way to multiply split operands. Its functions take the problem with merged groups."""

    count_tiles: Callable[[Problem, triton.Config], int]
    count_steps: Callable[[Problem, triton.Config], int]  # of one tile, in all its shares
    multiply: Callable[..., None]


def merged(problem: Problem) -> Problem:
    most = max(MERGED_CHANNELS * problem.groups // max(problem.C, problem.K), 1)
    count = max(it for it in range(1, most + 1) if problem.groups % it == 0)
    return dataclasses.replace(problem, groups=problem.groups // count)


def stored_channels(problem: Problem) -> tuple[int, int]:
    """Of one group of the input, and of the output's gradient."""
    C, K = problem.C // problem.groups, problem.K // problem.groups
    return padded_channels(C), padded_channels(K)


def images_that_fit(problem: Problem, in_place: bool) -> int:
    """How many images' split operands fit the workspace, beside the shares and the notes.

    `in_place` says that both operands are channels-last. 16-bit ones then need no copy.
    """
    wide, size = merged(problem), sums.share_bytes(problem)
    inputs, outputs = math.prod(problem.input_shape[2:]), math.prod(problem.output_shape[2:])
    C, K = (wide.groups * it for it in stored_channels(wide))
    each = (inputs * C + outputs * K) * (4 if has_two_parts(problem) else 2)
    if in_place and problem.dtype != torch.float32 and (problem.C, problem.K) == (C, K):
        each = 1
    # Further shares. Steps that hang over an image's edge make up to twice as many.
    longest = sums.longest_share(problem) // (4 if has_two_parts(problem) else 1)
    each += outputs * problem.K // 16 + outputs * size // longest
    room = problem.workspace_bytes - max(problem.workspace_bytes // 4, size) - 16 * (C + K)
    most = MOST_SPLIT_PIXELS // max(inputs, outputs)
    if min(room // each, most) < problem.N:
        room -= 3 * size  # the sum of the chunks, perhaps in float64, and one chunk's part of it
    return min(room // each, most)


def skipping_pixels(problem: Problem) -> Problem:
    """A strided 1x1 layer reads few of its input's pixels. If it copies, it copies only those."""
    copies = problem.dtype == torch.float32 or problem.layout != "channels_last"
    if problem.padded or max(problem.weight_shape[2:]) > 1 or not copies:
        return problem
    D, H, W = (1, *problem.output_shape[2:])[-3:]
    return dataclasses.replace(problem, D=D, H=H, W=W, stride=(1,) * problem.rank)


def on_split_operands(
    product: Product, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    in_place = lies_ready(x, problem.C) and lies_ready(dy, problem.K)
    if (images := max(images_that_fit(problem, in_place), 1)) >= problem.N:
        return split_and_sum(product, x, dy, dw, problem, config, db)
    sums.in_chunks(functools.partial(split_and_sum, product), images, x, dy, dw, problem, config)
    bias_gradient(dy, db)


def split_and_sum(
    product: Product, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    if (smaller := skipping_pixels(problem)) != problem:
        x, problem = x[:, :, *(slice(None, None, step) for step in problem.stride)], smaller
    wide, notes = merged(problem), None
    if problem.dtype == torch.float32:
        notes = x.new_zeros((2, problem.C + problem.K), dtype=torch.int32)
    x_parts, dy_parts, bias_shares = split_by_channel(x, dy, notes, wide, summed=db is not None)

    tiles = product.count_tiles(wide, config)
    programs = config.kwargs["PROGRAMS"] * count_multiprocessors(x.device)
    steps = product.count_steps(wide, config)
    fewest = sums.fewest_shares(problem, steps, config.kwargs["BLOCK_PIXELS"])
    count = sums.count_shares(problem, tiles, programs, fewest)
    shares, (K, C, *places) = sums.empty_shares(dw, count), problem.weight_shape
    weight = Weight(problem.groups, K // problem.groups, C, math.prod(places))
    product.multiply(x_parts, dy_parts, shares, notes, count, weight, wide, config)
    sums.add_shares(shares, dw, bias_shares, db)
    if notes is not None:
        guard_gradient(x, dy, dw, problem, Floors(floors_from_notes, notes))


# With a pointer for each run of 8 channels.


def tile_for(problem: Problem, config: triton.Config) -> tuple[int, int, int]:
    """The config's blocks, but none wider than the layer."""
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    (C, K), places = stored_channels(problem), math.prod(problem.weight_shape[2:])
    return (
        pixels,
        min(k, max(next_power_of_2(K), 16)),
        min(taps, max(next_power_of_2(C * places), 64)),
    )


def count_gathered_tiles(problem: Problem, config: triton.Config) -> int:
    return sums.count_tiles(problem, stored_channels(problem)[0], *tile_for(problem, config)[1:])


def gathered_box(problem: Problem, config: triton.Config) -> tuple[int, ...]:
    size, ones = (problem.N, *problem.output_shape[2:]), (1,) * problem.rank
    return best_box(size, ones, config.kwargs["BLOCK_PIXELS"], "channels_last")


def count_gathered_steps(problem: Problem, config: triton.Config) -> int:
    return math.prod(count_boxes(problem, gathered_box(problem, config)))


def multiply_gathered(
    x: Tensor, dy: Tensor, shares: Tensor, notes: Tensor | None, count: int,
    weight: Weight, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    (C, K), (block_pixels, block_k, block_taps) = (
        stored_channels(problem),
        tile_for(problem, config),
    )
    padded_size = problem.N * math.prod(problem.padded_size) * x.shape[-1]
    boxes = count_boxes(problem, box := gathered_box(problem, config))
    split_product_kernel[(count * count_gathered_tiles(problem, config),)](
        x, dy, shares, notes, extents_of(problem),
        varying(*box), varying(*boxes[1:]), loop_bound(cdiv(math.prod(boxes), count)),
        LAYER=layer_of(problem, C), WEIGHT=weight, PADDED_K=K, TWO_PARTS=len(x) == 2,
        INDEX=tl.int32 if max(padded_size, dy.numel()) < 2**30 else tl.int64,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k, BLOCK_TAPS=block_taps, **options_of(config),
    )  # fmt: skip


# With TMA.


def boxes_for(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """A tile's channels of `dy` and of the input. They divide the layer's."""
    C, K = stored_channels(problem)
    return min(K & -K, config.kwargs["BLOCK_K"]), min(C & -C, config.kwargs["BLOCK_C"])


def count_box_tiles(problem: Problem, config: triton.Config) -> int:
    return sums.count_tiles(problem, stored_channels(problem)[0], *boxes_for(problem, config))


def lines_for(problem: Problem, config: triton.Config) -> tuple[Problem, int, tuple[int, ...]]:
    """The problem as the kernel sees it, the axis along which lines waste least, and their box.

    A 1x1 layer is one long row of pixels. A line cannot skip rows, so it follows no outer stride.
    """
    if is_one_by_one(problem):
        problem = dataclasses.replace(problem, N=1, D=1, H=1, W=problem.pixels)
    pixels, axes = config.kwargs["BLOCK_PIXELS"], range(problem.rank + 1)
    boxes = {
        axis: tuple(pixels if it == axis else 1 for it in axes)
        for axis, stride in zip(axes, (1, *problem.stride[:-1], 1), strict=True)
        if stride == 1
    }
    axis = min(reversed(boxes), key=lambda it: math.prod(count_boxes(problem, boxes[it])))
    return problem, axis, boxes[axis]


def count_line_steps(problem: Problem, config: triton.Config) -> int:
    problem, _, box = lines_for(problem, config)
    return math.prod(count_boxes(problem, box))


def in_lines(descriptor: TensorDescriptor, axis: int) -> TensorDescriptor:
    """With this axis next to the channels, so that the box's axes of length 1 come first."""
    fields = descriptor.shape, descriptor.strides, descriptor.block_shape
    moved = ([*it[:axis], *it[axis + 1 : -1], it[axis], it[-1]] for it in fields)
    return TensorDescriptor(descriptor.base, *moved)


def multiply_boxes(
    x: Tensor, dy: Tensor, shares: Tensor, notes: Tensor | None, count: int,
    weight: Weight, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    block_k, block_c = boxes_for(problem, config)
    problem, axis, box = lines_for(problem, config)
    inputs, outputs = ((problem.N, *it[2:]) for it in (problem.input_shape, problem.output_shape))
    descriptors: list[TensorDescriptor | None] = [None] * 4
    for part in range(
        len(x)
    ):  # each has descriptors of its own, so that zeros follow its last image
        descriptors[2 * part] = descriptor_of(x[part], inputs, (*box, block_c), problem.stride[-1])
        descriptors[2 * part + 1] = in_lines(
            descriptor_of(dy[part], outputs, (*box, block_k)), axis
        )
    counts = count_boxes(problem, box)
    boxes_kernel[(count * count_box_tiles(problem, config),)](
        *descriptors, shares, notes, varying(*counts[1:]), outputs[axis],
        loop_bound(cdiv(math.prod(counts), count)),
        LAYER=layer_of(problem, stored_channels(problem)[0]), WEIGHT=weight,
        AXIS=axis, BLOCK_PIXELS=box[axis], BLOCK_K=block_k, BLOCK_C=block_c, **options_of(config),
    )  # fmt: skip


GATHERED = Product(count_gathered_tiles, count_gathered_steps, multiply_gathered)
BOXES = Product(count_box_tiles, count_line_steps, multiply_boxes)
weight_gradient_tensor_core = functools.partial(on_split_operands, GATHERED)
weight_gradient_tma = functools.partial(on_split_operands, BOXES)
