"""Turning the phases of an image's blocks into channels. The padding is added on the way."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import TensorView, varying
from triton_conv.kernels.common.indexing import divide, offset_of, unravel, within
from triton_conv.kernels.common.workarounds import constants, gather, scatter

MOST_CHANNELS, TILE = 128, 2048  # of a program


class Shuffle(NamedTuple):
    """How phases become channels, at compile time."""

    groups: int
    C: int  # of a group, before
    channels: int  # and after
    phases: tuple[int, ...]  # of a block, along each axis
    steps: tuple[int, ...]  # from one block to the next
    along_phases: bool  # neighbouring threads load neighbouring phases, and not blocks
    channels_last: bool  # of the result


@triton.jit(do_not_specialize=["N", "end"])
def phases_kernel(
    x: TensorView, size: tl.tuple, origin: tl.tuple, end: tl.tensor,
    result: TensorView, N: tl.tensor, blocks: tl.tuple,  # it is [N, channels, *blocks]
    SHUFFLE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    rest, channel_block = divide(tl.program_id(0), tl.cdiv(SHUFFLE.channels, BLOCK_CHANNELS))
    pixel_block, group = divide(rest, SHUFFLE.groups)
    channel = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)  # [CHANNELS]
    c, phase = unravel(channel, SHUFFLE.phases)
    n, block = unravel(pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), blocks)  # [PIXELS]

    exists = (channel < SHUFFLE.channels)[:, None] & (n < N)[None, :]
    in_layer, corner = exists, (origin[0] + block[0] * SHUFFLE.steps[0],)
    for axis in tl.static_range(1, len(size)):
        corner += (origin[axis] + block[axis] * SHUFFLE.steps[axis],)
        in_layer &= within(phase[axis][:, None] + corner[axis][None, :], size[axis])
    layer = phase[0][:, None] + corner[0][None, :]
    of_phase = (group * SHUFFLE.C + c).to(tl.int64) * x.strides[1] + offset_of(phase, x.strides)
    x_ptr = x.ptr + of_phase
    of_block = n.to(tl.int64) * x.strides[0] + offset_of(corner, x.strides)
    values = gather(x_ptr, of_block, in_layer & within(layer, size[0]), SHUFFLE.along_phases)
    if end is not None:
        # Only outputs that are thrown away read past the padding's end. With zeros there, they
        # would fail the guard's check and be recomputed, so they get the first layer instead.
        x_ptr -= phase[0].to(tl.int64) * x.strides[2]
        of_block -= corner[0].to(tl.int64) * x.strides[2]
        values += gather(x_ptr, of_block, in_layer & (layer >= end), SHUFFLE.along_phases)

    of_channel = (group * SHUFFLE.channels + channel).to(tl.int64) * result.strides[1]
    of_pixel = n.to(tl.int64) * result.strides[0] + offset_of(block, result.strides)
    if SHUFFLE.channels_last:
        scatter(result.ptr + of_channel, of_pixel, values, exists)
    else:
        scatter(result.ptr + of_pixel, of_channel, values.T, exists.T)


def by_image(inner: torch.Tensor, N: int, rank: int) -> torch.Tensor:
    """View an inner tensor as [N, channels, *blocks]. A volume is several of its images."""
    return inner if rank == 2 else inner.unflatten(0, (N, -1)).transpose(1, 2)


def empty_phases(like: torch.Tensor, shape: Sizes, inner: Problem) -> torch.Tensor:
    if inner.layout == "channels_last":
        return like.new_empty((shape[0], *shape[2:], shape[1]), dtype=inner.dtype).movedim(-1, 1)
    return like.new_empty(shape, dtype=inner.dtype)


def gather_phases(
    x: torch.Tensor, shape: Sizes, inner: Problem, phases: Sizes, steps: Sizes, origin: Sizes,
    end: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """Return a tensor of this shape for the inner problem. Its first block starts at `origin`.

    `end` is where the padding of a volume's layers ends, if a transform will read the result.
    """
    result, C = empty_phases(x, shape, inner), x.shape[1] // inner.groups
    target, channels = by_image(result, len(x), len(phases)), C * math.prod(phases)
    block_channels = min(next_power_of_2(channels), MOST_CHANNELS)
    block_pixels = TILE // block_channels
    programs = cdiv(len(x) * math.prod(target.shape[2:]), block_pixels)
    shuffle = Shuffle(
        inner.groups, C, channels, constants(phases), constants(steps),
        along_phases=phases[-1] >= 16,  # a row of a block then fills two sectors
        channels_last=inner.layout == "channels_last",
    )  # fmt: skip
    phases_kernel[(programs * inner.groups * cdiv(channels, block_channels),)](
        TensorView(x, varying(*x.stride())), varying(*x.shape[2:]), varying(*origin), end,
        TensorView(target, varying(*target.stride())), len(x), varying(*target.shape[2:]),
        shuffle, block_channels, block_pixels,
    )  # fmt: skip
    return result
