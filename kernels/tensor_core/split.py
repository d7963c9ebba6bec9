"""The pass before the GEMM: both operands become NHWC, and fp32 becomes block-scaled fp16 parts.

Each filter has one scale. Each pixel of the input has one for every *scale block* of its channels,
which is what one iteration of the main loop reads. A program holds whole scale blocks, so it finds
their amax and writes their parts in one pass. common/scaling.py explains the parts.

A scale is negative if any of its values may lose bits. The parts then change their sign too, so
the product is the same, and the main loop learns of the loss with no further load.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import (
    TensorView,
    Varying,
    is_dense_nhwc,
    pixel_pitch,
    varying,
    view_of,
)
from triton_conv.kernels.common.indexing import load_pixels
from triton_conv.kernels.common.launching import Job, Jobs, launch_jobs, packed, run_jobs
from triton_conv.kernels.common.scaling import (
    AMAX_EXPONENT,
    SMALLEST_NORMAL,
    SPLIT_BLOCK,
    Split,
    amin_keys,
    magnitude,
    padded_channels,
    scales_for,
    store_parts,
)
from triton_conv.kernels.common.workarounds import each_constant

SHORTEST_DOT = 16  # tl.dot sums at least this many terms
# The main loop multiplies by a block's scale, or by the ratio of two blocks' scales. If every amax
# lies between these bounds, that cannot underflow. Any other block counts as one that loses bits.
LEAST_AMAX, MOST_AMAX = tl.constexpr(2.0**-48), tl.constexpr(2.0**48)


class SplitLayout(NamedTuple):
    """The channels of a split operand, at compile time."""

    groups: int
    C: int  # of one group
    padded_C: int  # as they are stored
    parts: int


@triton.jit
def signed_scales(amax: tl.tensor, amin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the factor that values are multiplied by, and its inverse, which is their scale.

    `amax` and `amin` are the bits of the largest magnitude, and of the smallest that is not zero.
    """
    shrink, scale = scales_for(amax, AMAX_EXPONENT)
    largest = amax.to(tl.float32, bitcast=True)
    loses_bits = amin.to(tl.float32, bitcast=True) * shrink < SMALLEST_NORMAL
    loses_bits |= (largest < LEAST_AMAX) | (largest > MOST_AMAX)
    sign = tl.where(loses_bits & (amax != 0), -1.0, 1.0)
    return shrink * sign, tl.where(amax == 0, 0.0, scale * sign)


@triton.jit
def split_pixels(
    program: tl.tensor, x: TensorView, result: Split, pixels: tl.tensor, size: tl.tuple,
    LAYOUT: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Split one scale block of BLOCK_C channels, for a block of the batch's `pixels`."""
    C_BLOCKS: tl.constexpr = (LAYOUT.padded_C + BLOCK_C - 1) // BLOCK_C
    PIXELS, scale_block = tl.cast(pixels, tl.int64), program % (LAYOUT.groups * C_BLOCKS)
    group, c = scale_block // C_BLOCKS, scale_block % C_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = program // (LAYOUT.groups * C_BLOCKS) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)

    mask = (pixel < pixels)[:, None] & (c < LAYOUT.C)[None, :]
    block = load_pixels(x.ptr, x.strides, size, pixel, group * LAYOUT.C + c, mask)  # [PIXELS, C]
    if result.scales is not None:
        shrink, scale = signed_scales(tl.max(magnitude(block), 1), tl.min(amin_keys(block), 1))
        block *= shrink[:, None]
        tl.store(result.scales + scale_block * PIXELS + pixel, scale, mask=pixel < PIXELS)

    offsets = (pixel.to(tl.int64)[:, None] * LAYOUT.groups + group) * LAYOUT.padded_C + c[None, :]
    low_offset = PIXELS * (LAYOUT.groups * LAYOUT.padded_C) if LAYOUT.parts == 2 else None
    mask = (pixel < PIXELS)[:, None] & (c < LAYOUT.padded_C)[None, :]
    store_parts(result.parts + offsets, low_offset, block, mask)


@triton.jit
def split_filter(
    k: tl.tensor, w: TensorView, result: Split, FILTERS: tl.constexpr, TAPS: tl.constexpr,
    LAYOUT: tl.constexpr, BLOCK_RS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Split one output channel's [C, R * S] weights. It reads them twice: first for their amax."""
    w_ptr = w.ptr + k.to(tl.int64) * w.strides[0]
    parts_ptr = result.parts + k.to(tl.int64) * TAPS * LAYOUT.padded_C
    LOW_OFFSET: tl.constexpr = FILTERS * TAPS * LAYOUT.padded_C if LAYOUT.parts == 2 else None
    amax, shrink = tl.zeros((BLOCK_RS, BLOCK_C), tl.int32), 1.0
    amin = amin_keys(amax)
    FIRST_PASS: tl.constexpr = 1 if result.scales is None else 0  # with no scale, it only writes
    for WRITING in tl.static_range(FIRST_PASS, 2):
        for first_tap in range(0, TAPS, BLOCK_RS):
            for first_c in range(0, LAYOUT.padded_C, BLOCK_C):
                tap = first_tap + tl.arange(0, BLOCK_RS)[:, None].to(tl.int64)
                c = first_c + tl.arange(0, BLOCK_C)[None, :].to(tl.int64)
                exists = (tap < TAPS) & (c < LAYOUT.C)
                block = tl.load(w_ptr + c * w.strides[1] + tap * w.strides[2], exists, 0.0)
                if WRITING:
                    mask = (tap < TAPS) & (c < LAYOUT.padded_C)
                    pointers = parts_ptr + tap * LAYOUT.padded_C + c
                    store_parts(pointers, LOW_OFFSET, block * shrink, mask)
                else:
                    amax = tl.maximum(amax, magnitude(block))
                    amin = tl.minimum(amin, amin_keys(block))
        if not WRITING:
            shrink, scale = signed_scales(tl.max(amax), tl.min(amin))
            tl.store(result.scales + k, scale)


@triton.jit
def split_kernel(jobs: Jobs) -> None:
    run_jobs(jobs, split_filter, split_pixels)


def scale_block_size(problem: Problem, config: triton.Config) -> int:
    """Return the number of channels that share a scale, or 0 if the input gets no scales here.

    16-bit tensors need none, and a narrow layer is split in its main loop. That will not do for a
    filter that was filled with zeros: a huge value under one of them would set the scale of an
    output that it does not reach.
    """
    channels = problem.C // problem.groups
    if not problem.format.scaled or (2 * channels <= SHORTEST_DOT and not problem.filled):
        return 0
    return min(max(next_power_of_2(channels), SHORTEST_DOT), config.kwargs["BLOCK_TAPS"])


def is_narrow(problem: Problem, config: triton.Config) -> bool:
    return problem.format.scaled and not scale_block_size(problem, config)


def stored_channels(problem: Problem, config: triton.Config) -> int:
    """Return a group's channels, padded with zeros to whole scale blocks or to whole loads."""
    channels, block = problem.C // problem.groups, scale_block_size(problem, config)
    return cdiv(channels, block) * block if block else padded_channels(channels)


def split_layout(problem: Problem, config: triton.Config, parts: int) -> SplitLayout:
    C = problem.C // problem.groups
    return SplitLayout(problem.groups, C, stored_channels(problem, config), parts)


def empty_split(like: Tensor, parts: int, scales: int, *shape: int) -> Split:
    """Allocate a split operand. With no scales, the values keep their dtype."""
    if not scales:
        return Split(like.new_empty(shape), None)
    return Split(like.new_empty((parts, *shape), dtype=torch.float16), like.new_empty(scales))


def pitch_in_place(x: Tensor, problem: Problem, config: triton.Config) -> int:
    """Return the distance between the pixels of an input that needs no copy, or else 0.

    That is an unscaled NHWC input, or a slice of its channels.
    """
    is_padded = stored_channels(problem, config) * problem.groups > problem.C
    if is_padded or scale_block_size(problem, config):
        return 0
    return problem.C if is_dense_nhwc(x, problem.C) else pixel_pitch(x)


def input_job(x: Tensor, problem: Problem, config: triton.Config) -> tuple[Split, Job]:
    """Return the split input and its job. It has none if the input is read where it lies."""
    scale_block = scale_block_size(problem, config)
    layout = split_layout(problem, config, problem.format.parts if scale_block else 1)
    if pitch_in_place(x, problem, config):
        return Split(x, None), Job()
    block_c = scale_block or min(next_power_of_2(layout.padded_C), 64)
    block_pixels, pixels = min(SPLIT_BLOCK // block_c, 256), x.numel() // problem.C
    c_blocks = layout.groups * cdiv(layout.padded_C, block_c)
    scales = c_blocks * pixels if scale_block else 0
    result = empty_split(x, layout.parts, scales, pixels, layout.groups, layout.padded_C)
    arguments = packed(
        split_pixels, x=view_of(x), result=result, pixels=Varying(pixels),
        size=varying(*x.shape[2:]), LAYOUT=layout, BLOCK_PIXELS=block_pixels, BLOCK_C=block_c,
    )  # fmt: skip
    return result, Job(cdiv(pixels, block_pixels) * c_blocks, arguments)


def weight_job(w: Tensor, problem: Problem, config: triton.Config) -> tuple[Split, Job]:
    layout = split_layout(problem, config, problem.format.parts)
    K = len(w)
    taps = problem.filter_taps
    if not problem.format.scaled and is_dense_nhwc(w, layout.padded_C):
        return Split(w, None), Job()
    w = w.flatten(2)  # a view, unless the rows are unevenly spaced
    result = empty_split(w, layout.parts, K * problem.format.scaled, K, taps, layout.padded_C)
    block_taps = min(next_power_of_2(taps), 64)
    arguments = packed(
        split_filter, w=TensorView(w, each_constant(w.stride())), result=result,
        FILTERS=K, TAPS=taps, LAYOUT=layout, BLOCK_RS=block_taps,
        BLOCK_C=min(next_power_of_2(layout.padded_C), SPLIT_BLOCK // block_taps),
    )  # fmt: skip
    return result, Job(K, arguments)


def split_weight(w: Tensor, problem: Problem, config: triton.Config) -> Split:
    result, job = weight_job(w, problem, config)
    launch_jobs(split_kernel, job, Job())
    return result


def split_operands(
    x: Tensor, w: Tensor, problem: Problem, config: triton.Config, prepared: Sequence[Any] = ()
) -> tuple[Split, Split]:
    """Split the input, and the weight unless it is `prepared`, in one launch at most."""
    x_split, for_x = input_job(x, problem, config)
    w_split, for_w = (Split(*prepared), Job()) if prepared else weight_job(w, problem, config)
    launch_jobs(split_kernel, for_w, for_x)
    return x_split, w_split
