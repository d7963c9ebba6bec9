"""The passes over the operands before the weight's gradient multiplies them.

That sum runs over all pixels of the batch, so a scale cannot belong to a pixel. It belongs to a
channel, and one launch must find each channel's peak before another can write the parts. Each
launch serves both operands. The second has every value of `dy` in registers, so it also adds them
up, which is the bias's gradient.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.floats import magnitude
from triton_conv.kernels.common.indices import count, divide, offset_of, times, unravel
from triton_conv.kernels.common.launching import Varying, in_units, packed, varying
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.rounding import MOST_ROUNDINGS
from triton_conv.kernels.common.split import (
    BLOCK_ELEMENTS,
    has_two_parts,
    least_nonzero,
    lies_ready,
    padded_channels,
    shrunk,
    store_parts,
)
from triton_conv.kernels.gradients.jobs import Job, launch_both, run_both
from triton_conv.kernels.gradients.notes import ALL_BITS
from triton_conv.kernels.gradients.shares import add_shares

Tensor = torch.Tensor
PROGRAMS = 2048  # of one job. Each takes a block of channels, and every so many blocks of pixels


def source_of(x: Tensor) -> tuple[Any, ...]:
    """A tensor as `read_source` takes it. A dense one is seen as rows of whole images."""
    run = 1
    if x.is_contiguous() or lies_ready(x, x.shape[1]):
        x = x.flatten(2)
        run = math.gcd(x.shape[2], 16 // x.dtype.itemsize) if x.stride(2) == 1 else 1
        run = run if run >= 4 else 1  # pixels that one load takes
    (N, _, *rows, row), (units, multiples) = x.shape, in_units(x, run)
    constants = (tuple(map(tl.constexpr, it)) for it in (multiples, (*[1] * len(rows), run)))
    is_huge = x.numel() // x.shape[1] >= 2**30
    return x, units, Varying(N), varying(*rows, row // run), *constants, tl.constexpr(is_huge)


@triton.jit
def read_source(source: tl.tuple) -> tl.tuple:
    """Its pointer, its strides, the size of an image, and the pixels of all images."""
    x_ptr, units, N, size_units, multiples, runs = source[:6]
    IS_HUGE: tl.constexpr = source[6]
    size = times(size_units, runs)
    pixels = count(N, size).to(tl.int64 if IS_HUGE else tl.int32)
    return x_ptr, times(units, multiples), size, pixels


@triton.jit
def load_block(
    x_ptr: tl.tensor, strides: tl.tuple, size: tl.tuple,
    pixel: tl.tensor, channel: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    n, places = unravel(pixel, size)
    x_ptr += n.to(tl.int64) * strides[0] + offset_of(places, strides)
    return gather(x_ptr, channel.to(tl.int64) * strides[1], mask, True)  # [PIXELS, C]


@triton.jit
def find_peaks(
    program: tl.tensor, source: tl.tuple, peaks_ptr: tl.tensor, troughs_ptr: tl.tensor,
    shares: tl.tensor, CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    x_ptr, strides, size, PIXELS = read_source(source)
    share, c_block = divide(program, tl.cdiv(CHANNELS, BLOCK_C))
    c, block = c_block * BLOCK_C + tl.arange(0, BLOCK_C), share.to(PIXELS.dtype)
    peaks = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.int32)
    least = least_nonzero(peaks)
    while block * BLOCK_PIXELS < PIXELS:
        pixel = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
        mask = (pixel < PIXELS)[:, None] & (c < CHANNELS)[None, :]
        values = load_block(x_ptr, strides, size, pixel, c, mask)
        peaks = tl.maximum(peaks, magnitude(values))
        least = tl.minimum(least, least_nonzero(values))
        block += shares
    tl.atomic_max(peaks_ptr + c, tl.max(peaks, 0), mask=c < CHANNELS, sem="relaxed")
    troughs = ~tl.min(least, 0).to(tl.int32, bitcast=True) & ALL_BITS
    tl.atomic_max(troughs_ptr + c, troughs, mask=c < CHANNELS, sem="relaxed")


@triton.jit
def write_parts(
    program: tl.tensor, source: tl.tuple, peaks_ptr: tl.tensor,
    parts_ptr: tl.tensor, sums_ptr: tl.tensor,  # either may be None
    shares: tl.tensor, GROUPS: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr,
    TWO_PARTS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    x_ptr, strides, size, PIXELS = read_source(source)
    rest, c_block = divide(program, tl.cdiv(PADDED_C, BLOCK_C))
    share, group = divide(rest, GROUPS)
    c, block = c_block * BLOCK_C + tl.arange(0, BLOCK_C), share.to(PIXELS.dtype)
    if peaks_ptr is not None:
        peaks = tl.load(peaks_ptr + group * C + c, mask=c < C, other=0)[None, :]
    sums = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    while block * BLOCK_PIXELS < PIXELS:
        pixel = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
        exists = (pixel < PIXELS)[:, None]
        values = load_block(x_ptr, strides, size, pixel, group * C + c, exists & (c < C)[None, :])
        sums += values
        if peaks_ptr is not None:
            values = shrunk(values, peaks)
        if parts_ptr is not None:
            offsets = (pixel.to(tl.int64)[:, None] * GROUPS + group) * PADDED_C + c[None, :]
            low_offset = PIXELS.to(tl.int64) * (GROUPS * PADDED_C) if TWO_PARTS else None
            store_parts(parts_ptr + offsets, low_offset, values, exists & (c < PADDED_C)[None, :])
        block += shares
    if sums_ptr is not None:
        tl.store(sums_ptr + (share * GROUPS + group) * C + c, tl.sum(sums, 0), mask=c < C)


@triton.jit
def peaks_kernel(
    first: tl.tuple, second: tl.tuple, split: tl.tensor, PRESENT: tl.constexpr
) -> None:
    run_both(find_peaks, first, second, split, PRESENT)


@triton.jit
def parts_kernel(
    first: tl.tuple, second: tl.tuple, split: tl.tensor, PRESENT: tl.constexpr
) -> None:
    run_both(write_parts, first, second, split, PRESENT)


def count_readers(x: Tensor, block_pixels: int, channel_blocks: int) -> int:
    """The programs for each block of channels. All get the same number of blocks, or one fewer."""
    blocks = cdiv(x.numel() // x.shape[1], block_pixels)
    each = cdiv(blocks, cdiv(PROGRAMS, channel_blocks))
    return cdiv(blocks, min(each, MOST_ROUNDINGS["fp32"]))  # a program also adds its blocks up


def peaks_job(x: Tensor, notes: Tensor) -> Job:
    # Each program costs an atomic for each of its channels, so it takes few where memory allows.
    block_c = min(next_power_of_2(x.shape[1]), 32 if x.stride(1) == 1 else 8)
    block_pixels, c_blocks = BLOCK_ELEMENTS // 2 // block_c, cdiv(x.shape[1], block_c)
    shares = count_readers(x, block_pixels, c_blocks)
    arguments = packed(
        find_peaks, None, source_of(x), notes[0], notes[1], Varying(shares),
        CHANNELS=x.shape[1], BLOCK_PIXELS=block_pixels, BLOCK_C=block_c,
    )  # fmt: skip
    return Job(shares * c_blocks, arguments[1:])


def parts_job(
    x: Tensor, peaks: Tensor | None, parts: Tensor | None, groups: int, summed: bool
) -> tuple[Job, Tensor | None]:
    """The job that fills `parts`; and if `summed`, the shares of each channel's sum."""
    if parts is None and not summed:
        return Job(), None
    C = x.shape[1] // groups
    padded = C if parts is None else padded_channels(C)
    block_c = min(next_power_of_2(padded), 8 if parts is None and x.stride(1) > 1 else 64)
    block_pixels, c_blocks = min(BLOCK_ELEMENTS // block_c, 512), groups * cdiv(padded, block_c)
    shares = count_readers(x, block_pixels, c_blocks * (2 if summed else 1))
    sums = x.new_empty((shares, x.shape[1]), dtype=torch.float32) if summed else None
    arguments = packed(
        write_parts, None, source_of(x), peaks, parts, sums, Varying(shares),
        GROUPS=groups, C=C, PADDED_C=padded, TWO_PARTS=parts is not None and len(parts) == 2,
        BLOCK_PIXELS=block_pixels, BLOCK_C=block_c,
    )  # fmt: skip
    return Job(shares * c_blocks, arguments[1:]), sums


def split_by_channel(
    x: Tensor, dy: Tensor, notes: Tensor | None, problem: Problem, summed: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each operand as [parts, N, *size, channels]; and if `summed`, the shares of the bias.

    fp32 operands come with `notes`. A 16-bit one that is channels-last is read where it lies.
    """
    groups, peaks = problem.groups, (None, None)
    if notes is not None:
        of_x, of_dy = notes.split((problem.C, problem.K), 1)
        launch_both(peaks_kernel, peaks_job(x, of_x), peaks_job(dy, of_dy))
        peaks = of_x[0], of_dy[0]

    def room_for(it: Tensor) -> Tensor | None:
        channels = groups * padded_channels(it.shape[1] // groups)
        if notes is None and lies_ready(it, channels):
            return None
        shape = 1 + has_two_parts(problem), len(it), *it.shape[2:], channels
        return it.new_empty(shape, dtype=it.dtype if notes is None else torch.float16)

    x_parts, dy_parts = room_for(x), room_for(dy)
    for_x, _ = parts_job(x, peaks[0], x_parts, groups, summed=False)
    for_dy, bias_shares = parts_job(dy, peaks[1], dy_parts, groups, summed)
    launch_both(parts_kernel, for_dy, for_x)  # first what the L2 cache may still hold
    x_parts = x.movedim(1, -1)[None] if x_parts is None else x_parts
    return x_parts, dy.movedim(1, -1)[None] if dy_parts is None else dy_parts, bias_shares


def bias_gradient(dy: Tensor, db: Tensor | None, copy: Tensor | None = None) -> None:
    """Write the sum of [N, K, ...] over all axes but the channels into `db`.

    `copy` is a channels-last tensor that receives `dy` in the same pass.
    """
    if not dy.numel():
        if db is not None:
            db.zero_()
        return
    job, shares = parts_job(dy, None, None if copy is None else copy[None], 1, db is not None)
    launch_both(parts_kernel, job, Job())
    add_shares(None, None, shares, db)
