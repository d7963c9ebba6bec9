"""Splitting fp32 values into fp16 parts, which tensor cores can multiply.

A value v becomes two fp16 values, with v = (high + low / 2048) * scale to 22 bits. The scale is a
power of two that brings the *peak*, the largest magnitude of the values that share it, just under
fp16's limit. Values down to 2**-27 of their peak keep full precision. Smaller ones *underflow*:
they lose it bit by bit. The split notes where that happened, and the product then has an error
floor there (see suspects.py).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.floats import exponent_of, magnitude, two_to_the
from triton_conv.kernels.common.indices import offset_of, unravel
from triton_conv.kernels.common.layout import gather

LOW_SCALE = tl.constexpr(2048.0)  # lifts the low part clear of fp16's subnormals
SMALLEST_NORMAL = tl.constexpr(2.0**-14)  # of fp16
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
def floor_of_a_term(TWO_PARTS: tl.constexpr) -> tl.constexpr:
    """What each term adds to the error floor, in units of its two operands' scales.

    An underflowed value is off by up to 2**-35 in two parts, and by 2**-25 in one. The other
    operand is under 2**15, and both may have underflowed. A sum that reaches its floor has
    therefore lost at most 2**-20 of itself in two parts, and 2**-14 in one.
    """
    return 2.0 if TWO_PARTS else 32.0


@triton.jit
def least_nonzero(block: tl.tensor) -> tl.tensor:
    """Keys whose minimum finds the smallest `magnitude` above zero: 0 wraps round to the top."""
    return (magnitude(block) - 1).to(tl.uint32, bitcast=True)


@triton.jit
def underflows(scaled: tl.tensor) -> tl.tensor:
    """Whether a value that is not zero loses bits in fp16, once it is scaled to this."""
    return scaled < SMALLEST_NORMAL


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
