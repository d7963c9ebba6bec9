"""Turning the phases of an image's blocks into channels. The padding is added on the way."""

import math

import torch
import triton
import triton.language as tl

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import constants, varying
from triton_conv.kernels.common.layout import gather, scatter

MOST_CHANNELS, TILE = 128, 2048  # of a program


@triton.jit(do_not_specialize=["N", "end"])
def phases_kernel(
    x_ptr: tl.tensor, phases_ptr: tl.tensor,
    x_strides: tl.tuple, size: tl.tuple, origin: tl.tuple, end: tl.tensor,
    strides: tl.tuple, N: tl.tensor, blocks: tl.tuple,  # of the result: [N, channels, *blocks]
    GROUPS: tl.constexpr, C: tl.constexpr, CHANNELS: tl.constexpr,  # a group's, before and after
    PHASES: tl.constexpr, STEPS: tl.constexpr, ALONG_PHASES: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    rest, channel_block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_CHANNELS))
    pixel_block, group = divide(rest, GROUPS)
    channel = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)  # [CHANNELS]
    c, phase = unravel(channel, PHASES)
    n, block = unravel(pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), blocks)  # [PIXELS]

    exists = (channel < CHANNELS)[:, None] & (n < N)[None, :]
    in_layer, corner = exists, (origin[0] + block[0] * STEPS[0],)
    for axis in tl.static_range(1, len(size)):
        corner += (origin[axis] + block[axis] * STEPS[axis],)
        in_layer &= within(phase[axis][:, None] + corner[axis][None, :], size[axis])
    layer = phase[0][:, None] + corner[0][None, :]
    x_ptr += (group * C + c).to(tl.int64) * x_strides[1] + offset_of(phase, x_strides)
    of_block = n.to(tl.int64) * x_strides[0] + offset_of(corner, x_strides)
    values = gather(x_ptr, of_block, in_layer & within(layer, size[0]), ALONG_PHASES)  # [C, PIXELS]
    if end is not None:
        # Only outputs that are thrown away read past the padding's end. With zeros there, they
        # would fail the guard's check and be recomputed, so they get the first layer instead.
        x_ptr -= phase[0].to(tl.int64) * x_strides[2]
        of_block -= corner[0].to(tl.int64) * x_strides[2]
        values += gather(x_ptr, of_block, in_layer & (layer >= end), ALONG_PHASES)

    of_channel = (group * CHANNELS + channel).to(tl.int64) * strides[1]
    of_pixel = n.to(tl.int64) * strides[0] + offset_of(block, strides)
    if CHANNELS_LAST:
        scatter(phases_ptr + of_channel, of_pixel, values, exists)
    else:
        scatter(phases_ptr + of_pixel, of_channel, values.T, exists.T)


def by_image(inner: torch.Tensor, N: int, rank: int) -> torch.Tensor:
    """An inner problem's tensor as [N, channels, *blocks]. A volume is several of its images."""
    return inner if rank == 2 else inner.unflatten(0, (N, -1)).transpose(1, 2)


def empty_phases(like: torch.Tensor, shape: Sizes, inner: Problem) -> torch.Tensor:
    if inner.layout == "channels_last":
        return like.new_empty((shape[0], *shape[2:], shape[1]), dtype=inner.dtype).movedim(-1, 1)
    return like.new_empty(shape, dtype=inner.dtype)


def gather_phases(
    x: torch.Tensor, shape: Sizes, inner: Problem, phases: Sizes, steps: Sizes, origin: Sizes,
    end: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """A tensor of this shape for the inner problem. Its first block starts at `origin` in x.

    `end` is where the padding of a volume's layers ends, if a transform will read the result.
    """
    result, C = empty_phases(x, shape, inner), x.shape[1] // inner.groups
    target, channels = by_image(result, len(x), len(phases)), C * math.prod(phases)
    block_channels = min(next_power_of_2(channels), MOST_CHANNELS)
    block_pixels = TILE // block_channels
    programs = cdiv(len(x) * math.prod(target.shape[2:]), block_pixels)
    phases_kernel[(programs * inner.groups * cdiv(channels, block_channels),)](
        x, target, varying(*x.stride()), varying(*x.shape[2:]), varying(*origin), end,
        varying(*target.stride()), len(x), varying(*target.shape[2:]),
        GROUPS=inner.groups, C=C, CHANNELS=channels,
        PHASES=constants(phases), STEPS=constants(steps),
        ALONG_PHASES=phases[-1] >= 16,  # a row of a block then fills two sectors
        CHANNELS_LAST=inner.layout == "channels_last",
        BLOCK_CHANNELS=block_channels, BLOCK_PIXELS=block_pixels,
    )  # fmt: skip
    return result
