"""Splitting fp32 values into fp16 parts, which tensor cores can multiply.

A value v becomes two fp16 values, with v = (high + low / 2048) * scale to 22 bits. The scale is a
power of two that brings the *peak*, the largest magnitude of the values that share it, just under
fp16's limit. Values down to 2**-27 of their peak keep full precision; smaller ones lose it bit by
bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import exponent_of, two_to_the
from triton_conv.kernels.common.indices import offset_of, unravel
from triton_conv.kernels.common.layout import gather
from triton_conv.problem import Problem, cdiv

LOW_SCALE = tl.constexpr(2048.0)  # lifts the low part clear of fp16's subnormals
LONGEST_SUM_INSIDE = 2**16  # terms: up to here a tensor core's drift is small beside 11 bits
CHANNEL_MULTIPLE = 8  # 16 bytes, the widest load
BLOCK_ELEMENTS = 4096  # of a program that splits


class Split(NamedTuple):
    """A tensor as a product reads it."""

    parts: torch.Tensor  # [1 or 2, pixels, groups, a group's channels padded with zeros]
    scales: torch.Tensor | None  # None if nothing was scaled


def has_two_parts(problem: Problem) -> bool:
    """TF32 needs only the high part: fp16 has its 11 significant bits, at twice its speed."""
    return problem.number_format == "fp32"


def padded_channels(channels: int) -> int:
    """A photo's 3 channels become 4: narrower loads cost less than twice the traffic would."""
    return 4 if channels <= 4 else cdiv(channels, CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE


def lies_ready(tensor: torch.Tensor, channels: int) -> bool:
    """Whether a product can read it in place: it is channels-last, with this many channels."""
    return tensor.shape[1] == channels and tensor.movedim(1, -1).is_contiguous()


@triton.jit
def high_and_low(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The parts of a block that is already scaled."""
    high = block.to(tl.float16)
    return high, ((block - high.to(tl.float32)) * LOW_SCALE).to(tl.float16)


@triton.jit
def store_parts(
    pointers: tl.tensor, low_offset: tl.tensor, block: tl.tensor, mask: tl.tensor
) -> None:
    """Store a scaled block. With no `low_offset` there is one part, of the pointers' type."""
    if low_offset is None:
        tl.store(pointers, block, mask=mask)
    else:
        high, low = high_and_low(block)
        tl.store(pointers, high, mask=mask)
        tl.store(pointers + low_offset, low, mask=mask)


@triton.jit
def root_of_scale(peak: tl.tensor) -> tl.tensor:
    """The square root of the scale that maps a peak, a `magnitude`, into [2**13, 2**15).

    Where both operands' scales go on the finished sum, their product can leave fp32's range while
    the result does not. The product of their roots, applied twice, stays inside it.
    """
    return two_to_the((exponent_of(peak) - 13) >> 1)


@triton.jit
def shrunk(block: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A block divided by the scale that `root_of_scale` stands for."""
    shrink = 1 / root_of_scale(peak)
    return block * shrink * shrink


@triton.jit
def is_faint(block: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Which values lose bits in the split, because they lie too far below their peak."""
    return (block != 0) & (tl.abs(block) < peak.to(tl.float32, bitcast=True) * 2.0**-27)


@triton.jit
def is_drowned(size: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Whether a sum of scaled values is so small that those bits matter.

    Each term may be off by 2**-36 * 2**14. So a sum of at least terms / 2 is still good to 2**-21.
    """
    return 2 * size < terms


@triton.jit
def load_pixels(
    x_ptr: tl.tensor, strides: tl.tuple, sizes: tl.tuple,
    pixel: tl.tensor, channel: tl.tensor, channel_exists: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """[PIXELS, CHANNELS] of an [N, C, ...] tensor. `sizes` are all pixels, then an image's size."""
    n, places = unravel(pixel, sizes[1:])
    x_ptr += n.to(tl.int64) * strides[0] + offset_of(places, strides)
    mask = (pixel < sizes[0])[:, None] & channel_exists[None, :]
    return gather(x_ptr, channel.to(tl.int64) * strides[1], mask, True)
