"""What is noted of each channel of a split fp32 operand, and the error floor that follows from it.

The notes are [2, C + K] integers that start as zeros, with the input's channels first. The rows
are each channel's peak and its *trough*. If the trough underflows beside the peak, the sums that
the channel takes part in have an error floor, which guard/weight_gradient.py checks.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import INFINITY
from triton_conv.kernels.common.split import floor_of_a_term, root_of_scale, shrunk, underflows

# A trough is the least `least_nonzero` key with these bits flipped, so that a maximum finds it.
ALL_BITS = tl.constexpr(0x7FFFFFFF)


@triton.jit
def unscaled(
    acc: tl.tensor, notes_ptr: tl.tensor, of_dy: tl.tensor, of_x: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """`acc` is [K, TAPS]. `of_dy` and `of_x` are its channels in the notes."""
    dy_peak = tl.load(notes_ptr + of_dy, mask=of_dy < CHANNELS, other=0)
    x_peak = tl.load(notes_ptr + of_x, mask=of_x < CHANNELS, other=0)
    root = root_of_scale(dy_peak)[:, None] * root_of_scale(x_peak)[None, :]
    return acc * root * root


@triton.jit
def read_notes(notes_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """The channels' peaks, and whether each has lost bits."""
    peak, least = tl.load(notes_ptr + channel), tl.load(notes_ptr + CHANNELS + channel) ^ ALL_BITS
    return peak, underflows(shrunk(least.to(tl.float32, bitcast=True), peak))


@triton.jit
def floors_from_notes(
    notes_ptr: tl.tensor, group: tl.tensor, k: tl.tensor, c: tl.tensor, pixels: tl.tensor,
    LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    INPUTS: tl.constexpr = LAYER.groups * LAYER.C
    CHANNELS: tl.constexpr = INPUTS + LAYER.groups * LAYER.K
    x_peak, x_is_lossy = read_notes(notes_ptr, group * LAYER.C + c, CHANNELS)
    dy_peak, dy_is_lossy = read_notes(notes_ptr, INPUTS + group * LAYER.K + k, CHANNELS)
    root = root_of_scale(x_peak) * root_of_scale(dy_peak)
    floor = pixels.to(tl.float32) * floor_of_a_term(WALK.two_parts) * root * root
    floor = tl.where((x_is_lossy | dy_is_lossy) & (x_peak != 0) & (dy_peak != 0), floor, 0.0)
    return tl.where(tl.maximum(x_peak, dy_peak) < INFINITY, floor, float("inf"))
