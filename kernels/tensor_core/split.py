"""The pass before the product: both operands become channels-last, and fp32 becomes fp16 parts.

Each filter has one scale. Each pixel of the input has one for every *run* of its channels, which
is what one step of the product reads. A program holds whole runs, so it finds their peaks and
writes their parts in one pass.

A scale is negative if any of its values may lose bits. The parts then change their sign too, so
the product is the same, and the main loop learns of the loss with no further load.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.floats import magnitude, scales
from triton_conv.kernels.common.launching import strides_of, varying
from triton_conv.kernels.common.split import (
    BLOCK_ELEMENTS,
    Split,
    has_two_parts,
    least_nonzero,
    lies_ready,
    load_pixels,
    padded_channels,
    store_parts,
    underflows,
)

PEAK_EXPONENT = tl.constexpr(14)  # a peak lands in [2**14, 2**15); fp16 ends just under 2**16
SHORTEST_RUN = 16  # tl.dot sums at least this many terms
# An accumulator holds terms in units of the input's scales. Between these bounds, none of those
# terms can underflow there.
LEAST_PLAIN, MOST_PLAIN = tl.constexpr(2.0**-48), tl.constexpr(2.0**48)


@triton.jit
def signed_scales(peak: tl.tensor, least: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What to multiply values by, and their scale. `least` is their least `least_nonzero` key."""
    shrink, scale = scales(peak, PEAK_EXPONENT)
    largest = peak.to(tl.float32, bitcast=True)
    lossy = underflows(least.to(tl.float32, bitcast=True) * shrink)
    lossy |= (largest < LEAST_PLAIN) | (largest > MOST_PLAIN)
    sign = tl.where(lossy & (peak != 0), -1.0, 1.0)
    return shrink * sign, tl.where(peak == 0, 0.0, scale * sign)


@triton.jit
def split_pixels(
    program: tl.tensor, x_ptr: tl.tensor, parts_ptr: tl.tensor, scales_ptr: tl.tensor,
    strides: tl.tuple, sizes: tl.tuple,
    GROUPS: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr, TWO_PARTS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One run of a block of pixels. The scales are [GROUPS * runs, pixels]."""
    RUNS: tl.constexpr = (PADDED_C + RUN - 1) // RUN
    PIXELS, run = tl.cast(sizes[0], tl.int64), program % (GROUPS * RUNS)
    group, c = run // RUNS, run % RUNS * RUN + tl.arange(0, RUN)  # [RUN]
    pixel = program // (GROUPS * RUNS) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    block = load_pixels(x_ptr, strides, sizes, pixel, group * C + c, c < C)  # [PIXELS, RUN]
    if scales_ptr is not None:
        shrink, scale = signed_scales(tl.max(magnitude(block), 1), tl.min(least_nonzero(block), 1))
        block *= shrink[:, None]
        tl.store(scales_ptr + run * PIXELS + pixel, scale, mask=pixel < PIXELS)

    parts_ptr += (pixel.to(tl.int64)[:, None] * GROUPS + group) * PADDED_C + c[None, :]
    low_offset = PIXELS * (GROUPS * PADDED_C) if TWO_PARTS and scales_ptr is not None else None
    store_parts(parts_ptr, low_offset, block, (pixel < PIXELS)[:, None] & (c < PADDED_C)[None, :])


@triton.jit
def split_filter(
    k: tl.tensor, w_ptr: tl.tensor, parts_ptr: tl.tensor, scales_ptr: tl.tensor,
    STRIDES: tl.constexpr, K: tl.constexpr, C: tl.constexpr, RS: tl.constexpr,
    PADDED_C: tl.constexpr, TWO_PARTS: tl.constexpr,
    BLOCK_PLACES: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One output channel's [C, R * S] weights. It reads them twice: the first time for the peak."""
    w_ptr += k.to(tl.int64) * STRIDES[0]
    parts_ptr += k.to(tl.int64) * RS * PADDED_C
    peaks, shrink = tl.zeros((BLOCK_PLACES, BLOCK_C), tl.int32), 1.0
    least = least_nonzero(peaks)
    for WRITING in tl.static_range(1 if scales_ptr is None else 0, 2):
        for first_place in range(0, RS, BLOCK_PLACES):
            for first_c in range(0, PADDED_C, BLOCK_C):
                place = first_place + tl.arange(0, BLOCK_PLACES)[:, None].to(tl.int64)  # r * S + s
                c = first_c + tl.arange(0, BLOCK_C)[None, :].to(tl.int64)
                exists = (place < RS) & (c < C)
                block = tl.load(w_ptr + c * STRIDES[1] + place * STRIDES[2], exists, 0.0)
                if WRITING:
                    store_parts(
                        parts_ptr + place * PADDED_C + c, K * RS * PADDED_C if TWO_PARTS else None,
                        block * shrink, (place < RS) & (c < PADDED_C),
                    )  # fmt: skip
                else:
                    peaks = tl.maximum(peaks, magnitude(block))
                    least = tl.minimum(least, least_nonzero(block))
        if not WRITING:
            shrink, scale = signed_scales(tl.max(peaks), tl.min(least))
            tl.store(scales_ptr + k, scale)


@triton.jit
def split_kernel(
    x_ptr: tl.tensor, x_parts_ptr: tl.tensor, x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor, w_parts_ptr: tl.tensor, w_scales_ptr: tl.tensor,
    x_strides: tl.tuple, sizes: tl.tuple, W_STRIDES: tl.constexpr, FILTERS: tl.constexpr,
    GROUPS: tl.constexpr, C: tl.constexpr, RS: tl.constexpr, PADDED_C: tl.constexpr,
    TWO_PARTS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, RUN: tl.constexpr,
    BLOCK_PLACES: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Two jobs share a launch: the first programs take a filter each, and the rest take pixels."""
    program = tl.program_id(0)
    if w_ptr is not None and program < FILTERS:
        split_filter(
            program, w_ptr, w_parts_ptr, w_scales_ptr,
            W_STRIDES, FILTERS, C, RS, PADDED_C, TWO_PARTS, BLOCK_PLACES, BLOCK_C,
        )  # fmt: skip
    if x_ptr is not None and program >= FILTERS:
        split_pixels(
            program - FILTERS, x_ptr, x_parts_ptr, x_scales_ptr, x_strides, sizes,
            GROUPS, C, PADDED_C, TWO_PARTS, BLOCK_PIXELS, RUN,
        )  # fmt: skip


def run_length(problem: Problem, config: triton.Config) -> int:
    """The channels that share a scale, or 0 if the input gets no scales here.

    16-bit tensors need none. In a narrow layer a step spans several pixels, so the input stays in
    fp32, and the product splits it. That will not do for a filter that was filled with zeros: a
    huge value under one of them would set the scale of an output that it does not reach.
    """
    channels = problem.C // problem.groups
    if problem.dtype != torch.float32 or (2 * channels <= SHORTEST_RUN and not problem.filled):
        return 0
    return min(max(next_power_of_2(channels), SHORTEST_RUN), config.kwargs["BLOCK_TAPS"])


def stored_channels(problem: Problem, config: triton.Config) -> int:
    """A group's channels, padded with zeros to whole runs or to whole loads."""
    channels, run = problem.C // problem.groups, run_length(problem, config)
    return cdiv(channels, run) * run if run else padded_channels(channels)


def split(
    x: torch.Tensor | None, w: torch.Tensor | None, problem: Problem, config: triton.Config
) -> list[Split]:
    """The `Split` of each operand that is given, in one launch at most."""
    groups, two_parts = problem.groups, has_two_parts(problem)
    RS = math.prod(problem.weight_shape[2:])
    run, channels = run_length(problem, config), stored_channels(problem, config)
    block_c = run or min(next_power_of_2(channels), 64)
    block_pixels = min(BLOCK_ELEMENTS // block_c, 256)
    block_places = min(next_power_of_2(RS), 64)

    def room(like: torch.Tensor, scales: int, *shape: int) -> Split:
        if not scales:
            return Split(like.new_empty(shape), None)
        parts = like.new_empty((1 + two_parts, *shape), dtype=torch.float16)
        return Split(parts, like.new_empty(scales))

    splits, programs, filters = [], 0, 0
    x_tensors: tuple[torch.Tensor | None, ...] = None, None, None
    w_tensors, x_strides, sizes, w_strides = x_tensors, None, None, None
    if x is not None and not run and lies_ready(x, groups * channels):
        splits.append(Split(x, None))
    elif x is not None:
        pixels, runs = x.numel() // problem.C, groups * cdiv(channels, block_c)
        splits.append(room(x, runs * pixels if run else 0, pixels, groups, channels))
        x_tensors, x_strides, sizes = (x, *splits[-1]), strides_of(x), varying(pixels, *x.shape[2:])
        programs = cdiv(pixels, block_pixels) * runs
    if w is not None and w.dtype != torch.float32 and lies_ready(w, channels):
        splits.append(Split(w, None))
    elif w is not None:
        w, filters = w.flatten(2), problem.K  # a view, unless the rows are unevenly spaced
        splits.append(room(w, filters if w.dtype == torch.float32 else 0, filters, RS, channels))
        w_tensors, w_strides = (w, *splits[-1]), w.stride()

    if filters + programs:
        split_kernel[(filters + programs,)](
            *x_tensors, *w_tensors, x_strides, sizes, W_STRIDES=w_strides, FILTERS=filters,
            GROUPS=groups, C=problem.C // groups, RS=RS, PADDED_C=channels, TWO_PARTS=two_parts,
            BLOCK_PIXELS=block_pixels, RUN=block_c, BLOCK_PLACES=block_places,
            BLOCK_C=min(next_power_of_2(channels), BLOCK_ELEMENTS // block_places),
        )  # fmt: skip
    return splits
