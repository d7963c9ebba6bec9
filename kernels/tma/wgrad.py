"""wgrad with both operands fetched by TMA. tensor_core/wgrad.py has the launches around it.

An iteration sums over a *line* of output pixels: along a row, down a column, or through the batch.
The inputs that one filter tap meets there are the same line, shifted. A tile is BLOCK.k channels of
`dy` by BLOCK.terms channels of `x`, at one tap.

Any box would do for the sum. But the tensor cores read the first operand where TMA has put it only
if its box is a line. Otherwise it goes through registers, and Triton 3.6 may overwrite those while
the MMA before is still reading them.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import Blocks, Varying, shape_of, varying
from triton_conv.kernels.common.boxes import count_boxes
from triton_conv.kernels.common.indexing import divide, tap_shifts, unravel, window_starts
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.mma import (
    accumulate,
    final_sum,
    mma_of_split,
    new_accumulator,
    unscaled,
)
from triton_conv.kernels.common.wgrad import WeightTile, count_weight_tiles, locate_weight_tile
from triton_conv.kernels.common.workarounds import loop_bound
from triton_conv.kernels.pointwise.launch import is_one_by_one
from triton_conv.kernels.tensor_core.wgrad import (
    RealWeight,
    SplitGemm,
    padded_c,
    padded_k,
    store_partial_sums,
    wgrad_on_split_operands,
)
from triton_conv.kernels.tensor_core.wgrad_split import SplitByChannel, pitch_of
from triton_conv.kernels.tma.descriptors import descriptor_of
from triton_conv.kernels.tma.fprop import load_box


class Lines(NamedTuple):
    """How the output's pixels are cut into lines."""

    counts: tl.tuple  # along each axis of an image
    length: tl.tensor  # of the output, along the lines
    iterations: tl.tensor  # lines in each slice
    axis: tl.constexpr  # of (N, *size), along which a line runs


class Descriptors(NamedTuple):
    """Each part has its own, so that TMA fills with zeros after its last image."""

    high: tl.tensor_descriptor
    low: tl.tensor_descriptor


@triton.jit
def sum_lines(
    x: Descriptors, dy: Descriptors, tile: WeightTile, lines: Lines,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Run the main loop. If MASKED, clear the inputs of the pixels past the output's edge."""
    AXIS: tl.constexpr = lines.axis
    tap, first_c = divide(tile.first_rsc, SHAPE.C)
    k, c = tile.group * SHAPE.K + tile.first_k, tile.group * SHAPE.C + first_c
    acc, shifts = new_accumulator(BLOCK.k, BLOCK.terms, MMA), tap_shifts(tap, SHAPE)
    tl.assume(lines.iterations > 0)  # if the loop might not run, the assembler serialises its MMAs
    for i in tl.range(lines.iterations, num_stages=1 if MASKED else None):
        image, in_image = unravel(tile.slice * lines.iterations + i, lines.counts)
        line = (image,) + in_image
        first = line[AXIS] * BLOCK.pixels
        corner = line[:AXIS] + (first,) + line[AXIS + 1 :]
        dy_corner = line[:AXIS] + line[AXIS + 1 :] + (first, k)  # its descriptor has AXIS last
        n, starts = corner[0], window_starts(corner[1:], SHAPE)

        dy_high = dy.high.load(dy_corner).reshape(BLOCK.pixels, BLOCK.k)
        x_high = load_box(x.high, n, starts, shifts, c, SHAPE)  # [PIXELS, C]
        if MASKED:
            exists = first + tl.arange(0, BLOCK.pixels) < lines.length
            x_high = tl.where(exists[:, None], x_high, tl.zeros_like(x_high))
        dy_low, x_low = dy_high, x_high
        if MMA.parts == 2:
            dy_low = dy.low.load(dy_corner).reshape(BLOCK.pixels, BLOCK.k)
            x_low = load_box(x.low, n, starts, shifts, c, SHAPE)
        acc = accumulate(acc, unscaled(dy_high.T, dy_low.T), unscaled(x_high, x_low), MMA)
    return final_sum(acc, MMA)


@triton.jit
def tma_wgrad_kernel(
    x_desc: tl.tensor_descriptor, dy_desc: tl.tensor_descriptor,
    x_low_desc: tl.tensor_descriptor, dy_low_desc: tl.tensor_descriptor,  # None for one part
    ranges_ptr: tl.tensor, partials_ptr: tl.tensor, lines: Lines,
    SHAPE: tl.constexpr, REAL: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A launch takes descriptors only as arguments of their own, so they get their record here.
    x, dy = Descriptors(x_desc, x_low_desc), Descriptors(dy_desc, dy_low_desc)
    tile = locate_weight_tile(SHAPE, BLOCK)
    total = sum_lines(x, dy, tile, lines, SHAPE, MMA, BLOCK, MASKED=False)
    # Past the output's edge `dy` is zero, but the input may hold an inf, and 0 * inf is a NaN. So a
    # tile that is not finite is summed again with a mask. For scaled operands, the guard does that.
    if ranges_ptr is None and lines.axis > 0:  # noqa: SIM102
        if lines.length % BLOCK.pixels != 0 and tl.sum(total * 0.0) != 0:
            total = sum_lines(x, dy, tile, lines, SHAPE, MMA, BLOCK, MASKED=True)

    tap, first_c = divide(tile.first_rsc, SHAPE.C)
    c = first_c + tl.arange(0, BLOCK.terms)
    tap = tl.broadcast_to(tap, c.shape)
    store_partial_sums(total, partials_ptr, ranges_ptr, tile, tap, c, SHAPE, REAL)


def in_lines(descriptor: TensorDescriptor, axis: int) -> TensorDescriptor:
    """Move this axis next to the channels, so that the box's axes of length 1 come first."""
    fields = descriptor.shape, descriptor.strides, descriptor.block_shape
    moved = ([*it[:axis], *it[axis + 1 : -1], it[axis], it[-1]] for it in fields)
    return TensorDescriptor(descriptor.base, *moved)


def tma_gemm(problem: Problem, config: triton.Config) -> SplitGemm:
    """Return the GEMM of this file's kernel. A tile's channels divide the layer's."""
    C, K, pixels = padded_c(problem), padded_k(problem), config.kwargs["BLOCK_PIXELS"]
    block_k, block_c = min(K & -K, config.kwargs["BLOCK_K"]), min(C & -C, config.kwargs["BLOCK_C"])
    blocks = Blocks(pixels, block_k, block_c)
    if is_one_by_one(problem) and problem.N:  # it is one long row of pixels
        problem = dataclasses.replace(problem, N=1, D=1, H=1, W=problem.pixels)

    # The lines run along the axis where they waste least. They cannot skip rows for a stride.
    boxes = {
        axis: tuple(pixels if it == axis else 1 for it in range(problem.rank + 1))
        for axis, stride in enumerate((1, *problem.stride[:-1], 1))
        if stride == 1
    }
    axis = min(reversed(boxes), key=lambda it: math.prod(count_boxes(problem, boxes[it])))
    images, *counts = count_boxes(problem, box := boxes[axis])
    total = images * math.prod(counts)

    def launch(operands: SplitByChannel, partials: Tensor, real: RealWeight, slices: int) -> None:
        x_size, dy_size = (
            (problem.N, *it[2:]) for it in (problem.input_shape, problem.output_shape)
        )
        descriptors: list[TensorDescriptor | None] = []
        shape, stride = shape_of(problem, C, pitch_of(operands.x)), problem.stride[-1]
        for x, dy in zip(operands.x.unbind(), operands.dy.unbind(), strict=True):
            descriptors.append(descriptor_of(x, x_size, (*box, block_c), stride, shape.pitch))
            descriptors.append(in_lines(descriptor_of(dy, dy_size, (*box, block_k)), axis))
        descriptors += [None] * (4 - len(descriptors))
        iterations = loop_bound(Varying(cdiv(total, slices)))
        lines = Lines(varying(*counts), Varying(dy_size[axis]), iterations, tl.constexpr(axis))
        tma_wgrad_kernel[(slices * count_weight_tiles(problem, C, blocks),)](
            *descriptors, operands.ranges, partials, lines, SHAPE=shape, REAL=real,
            MMA=mma_of_split(problem), BLOCK=blocks, **options_of(config),
        )  # fmt: skip

    return SplitGemm(blocks, total, launch)


wgrad_tma = functools.partial(wgrad_on_split_operands, tma_gemm)
