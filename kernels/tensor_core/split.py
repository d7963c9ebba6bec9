"""Turning a tensor into what tensor cores read: channels-last, in 16-bit parts.

An fp32 value v becomes two fp16 values, with v = (high + low / 2048) * scale to 22 bits. The scale
is a power of two that brings the *peak*, the largest magnitude of an image's group of channels,
just under fp16's limit. A weight is treated as K images, so each output channel has its own scale.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.floats import exponent_of, magnitude, two_to_the
from triton_conv.kernels.relaunch import launch
from triton_conv.problem import cdiv, next_power_of_2

LOW_SCALE = tl.constexpr(2048.0)  # lifts the low part clear of fp16's subnormals
CHANNEL_MULTIPLE = 8  # 16 bytes, the widest load
BLOCK_ELEMENTS, ONE_BLOCK_ELEMENTS = 4096, 8192


class Split(NamedTuple):
    parts: torch.Tensor  # [1 or 2, images, H, W, groups, a group's channels padded with zeros]
    peaks: torch.Tensor | None  # [images * groups] of `magnitude`; None if nothing was scaled


@triton.jit
def root_of_scale(peak: tl.tensor) -> tl.tensor:
    """The square root of the scale that maps a peak into [2**13, 2**15).

    Scales are applied as two factors: one alone can leave fp32's range while the result does not.
    """
    return two_to_the((exponent_of(peak) - 13) >> 1)


@triton.jit
def split_kernel(
    source_ptr: tl.tensor, parts_ptr: tl.tensor, peaks_ptr: tl.tensor,
    strides: tl.tuple, IMAGES: tl.int64, PIXELS: tl.tensor,
    GROUPS: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr, TWO_PARTS: tl.constexpr,
    BY_CHANNEL: tl.constexpr,  # for the weight's gradient: a peak for each channel of the batch
    BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr, ONE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With no `parts_ptr`, only find the peaks. A block that is a whole slab finds its own."""
    program = tl.program_id(0)
    c_blocks, pixel_blocks = tl.cdiv(PADDED_C, BLOCK_C), tl.cdiv(PIXELS, BLOCK_PIXELS)
    c = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]  # [1, C]
    pixel = program // c_blocks % pixel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    slab = (program // c_blocks // pixel_blocks).to(tl.int64)  # one group of one image
    image, group = slab // GROUPS, slab % GROUPS

    source_ptr += image * strides[0] + (group * C + c) * strides[1]
    source_ptr += pixel.to(tl.int64) * strides[2]
    block = tl.load(source_ptr, mask=(pixel < PIXELS) & (c < C), other=0.0)  # [PIXELS, C]

    if parts_ptr is None and BY_CHANNEL:
        peak = tl.max(magnitude(block), 0, keep_dims=True)
        tl.atomic_max(peaks_ptr + group * C + c, peak, mask=c < C, sem="relaxed")
    elif parts_ptr is None:
        tl.atomic_max(peaks_ptr + slab, tl.max(magnitude(block)), sem="relaxed")
    else:
        if peaks_ptr is not None:
            if BY_CHANNEL:
                peak = tl.load(peaks_ptr + group * C + c, mask=c < C, other=0)
            elif ONE_BLOCK:
                peak = tl.max(magnitude(block))
                tl.store(peaks_ptr + slab, peak)
            else:
                peak = tl.load(peaks_ptr + slab)
            shrink = 1 / root_of_scale(peak)
            block = block * shrink * shrink

        target = ((image * PIXELS + pixel) * GROUPS + group) * PADDED_C + c
        exists = (pixel < PIXELS) & (c < PADDED_C)
        high = block.to(parts_ptr.dtype.element_ty)
        tl.store(parts_ptr + target, high, mask=exists)
        if TWO_PARTS:
            low = (block - high.to(tl.float32)) * LOW_SCALE
            tl.store(parts_ptr + IMAGES * PIXELS * (GROUPS * PADDED_C) + target, low, mask=exists)


def padded_channels(channels: int) -> int:
    """A photo's 3 channels become 4: loads of 8 bytes cost less than twice the traffic would."""
    return 4 if channels <= 4 else cdiv(channels, CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE


@functools.lru_cache
def choose_blocks(pixels: int, channels: int) -> tuple[int, int, bool]:
    """Pixels and channels of a block, and whether that is a whole slab."""
    block_pixels, block_c = next_power_of_2(pixels), next_power_of_2(channels)
    if block_pixels * block_c <= ONE_BLOCK_ELEMENTS:
        return block_pixels, block_c, True
    block_c = min(block_c, max(64, BLOCK_ELEMENTS // block_pixels))
    return BLOCK_ELEMENTS // block_c, block_c, False


def split(
    tensor: torch.Tensor, groups: int, two_parts: bool,
    peaks: torch.Tensor | None = None, by_channel: bool = False,
) -> Split:  # fmt: skip
    """Split [images, groups * C, H, W]. `peaks`, if given, is zeroed room for them."""
    images, channels, H, W = tensor.shape
    C, scaled = channels // groups, tensor.dtype == torch.float32
    padded_c = padded_channels(C)
    if not scaled and padded_c == C and tensor.is_contiguous(memory_format=torch.channels_last):
        return Split(tensor, None)

    blocks = block_pixels, block_c, one_block = choose_blocks(H * W, padded_c)
    if scaled and peaks is None:
        allocate = tensor.new_empty if one_block else tensor.new_zeros
        peaks = allocate((images * groups,), dtype=torch.int32)
    dtype = torch.float16 if scaled else tensor.dtype
    parts = tensor.new_empty((1 + two_parts, images, H, W, groups, padded_c), dtype=dtype)

    source = tensor.flatten(2)  # a view, unless the rows are unevenly spaced
    programs = images * groups * cdiv(H * W, block_pixels) * cdiv(padded_c, block_c)
    values = (source.stride(), images, H * W, groups, C, padded_c, two_parts, by_channel, *blocks)
    if scaled and (by_channel or not one_block):
        launch(split_kernel, programs, (source, None, peaks), *values)
    launch(split_kernel, programs, (source, parts, peaks), *values)
    return Split(parts, peaks)
