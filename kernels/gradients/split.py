"""Splitting the operands of the weight's gradient.

That sum runs over all pixels of the batch, so a scale cannot belong to a pixel. It belongs to a
channel, and one pass must find each channel's peak before another can write the parts.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import magnitude
from triton_conv.kernels.common.launching import strides_of, varying
from triton_conv.kernels.common.split import (
    BLOCK_ELEMENTS,
    has_two_parts,
    lies_ready,
    load_pixels,
    padded_channels,
    shrunk,
    store_parts,
)
from triton_conv.problem import Problem, cdiv, next_power_of_2

MOST_SPLIT_PIXELS = 2**30  # of one launch, which counts them in 32 bits


@triton.jit
def peaks_kernel(
    x_ptr: tl.tensor, peaks_ptr: tl.tensor, strides: tl.tuple, sizes: tl.tuple,
    CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    program, c_blocks = tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C)
    c = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = program // c_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    block = load_pixels(x_ptr, strides, sizes, pixel, c, c < CHANNELS)  # [PIXELS, C]
    tl.atomic_max(peaks_ptr + c, tl.max(magnitude(block), 0), mask=c < CHANNELS, sem="relaxed")


@triton.jit
def parts_kernel(
    x_ptr: tl.tensor, peaks_ptr: tl.tensor, parts_ptr: tl.tensor, strides: tl.tuple, sizes: tl.tuple,
    GROUPS: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr, TWO_PARTS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    program, c_blocks, PIXELS = tl.program_id(0), tl.cdiv(PADDED_C, BLOCK_C), sizes[0]
    c, group = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C), program // c_blocks % GROUPS
    pixel = program // c_blocks // GROUPS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    block = load_pixels(x_ptr, strides, sizes, pixel, group * C + c, c < C)  # [PIXELS, C]
    if peaks_ptr is not None:
        block = shrunk(block, tl.load(peaks_ptr + group * C + c, mask=c < C, other=0)[None, :])
    parts_ptr += (pixel.to(tl.int64)[:, None] * GROUPS + group) * PADDED_C + c[None, :]
    low_offset = tl.cast(PIXELS, tl.int64) * (GROUPS * PADDED_C) if TWO_PARTS else None
    store_parts(parts_ptr, low_offset, block, (pixel < PIXELS)[:, None] & (c < PADDED_C)[None, :])


def split_by_channel(x: torch.Tensor, peaks: torch.Tensor | None, problem: Problem) -> torch.Tensor:
    """The parts of `x`, channels-last. An fp32 tensor fills `peaks`, which must hold zeros."""
    (N, channels, H, W), groups, two_parts = x.shape, problem.groups, has_two_parts(problem)
    padded, pixels = padded_channels(channels // groups), N * H * W
    if peaks is None and lies_ready(x, groups * padded):
        return x
    where = strides_of(x), varying(pixels, H, W)

    if peaks is not None:
        # Each block costs an atomic for each of its channels, so it takes few where memory allows.
        block_c = min(next_power_of_2(channels), 32 if x.stride(1) == 1 else 8)
        peaks_kernel[(cdiv(pixels, BLOCK_ELEMENTS // block_c) * cdiv(channels, block_c),)](
            x, peaks, *where,
            CHANNELS=channels, BLOCK_PIXELS=BLOCK_ELEMENTS // block_c, BLOCK_C=block_c,
        )  # fmt: skip

    dtype = x.dtype if peaks is None else torch.float16
    parts = x.new_empty((1 + two_parts, N, H, W, groups, padded), dtype=dtype)
    block_c = min(next_power_of_2(padded), 64)
    block_pixels = min(BLOCK_ELEMENTS // block_c, 256)
    parts_kernel[(cdiv(pixels, block_pixels) * groups * cdiv(padded, block_c),)](
        x, peaks, parts, *where, GROUPS=groups, C=channels // groups, PADDED_C=padded,
        TWO_PARTS=two_parts, BLOCK_PIXELS=block_pixels, BLOCK_C=block_c,
    )  # fmt: skip
    return parts
