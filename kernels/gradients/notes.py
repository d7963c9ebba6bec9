"""What is noted of each channel of a split fp32 operand, and what is decided from it.

Values far below their channel's peak lose bits. That does no harm if the channel takes part in a
large sum, which hides their errors. If it takes part in none, its sums must be made again.

The notes are [3, C + K] integers that start as zeros, with the input's channels first. The rows
are each channel's peak, its *trough*, and whether the product found a large sum in it.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import INFINITY, magnitude
from triton_conv.kernels.common.indices import divide
from triton_conv.kernels.common.split import is_drowned, is_faint, root_of_scale
from triton_conv.kernels.gradients.shares import find_tile

# A trough is the least `magnitude` above zero with these bits flipped, so that a maximum finds it.
ALL_BITS = tl.constexpr(0x7FFFFFFF)


@triton.jit
def unscale_and_note(
    acc: tl.tensor, notes_ptr: tl.tensor, of_dy: tl.tensor, of_x: tl.tensor, exists: tl.tensor,
    terms: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`acc` and `exists` are [K, TAPS]. `of_dy` and `of_x` are their channels in the notes."""
    sizes = tl.where(exists & (magnitude(acc) < INFINITY), tl.abs(acc), 0.0)  # an inf hides nothing
    tl.store(notes_ptr + 2 * CHANNELS + of_dy, 1, mask=~is_drowned(tl.max(sizes, 1), terms))
    tl.store(notes_ptr + 2 * CHANNELS + of_x, 1, mask=~is_drowned(tl.max(sizes, 0), terms))
    dy_peak = tl.load(notes_ptr + of_dy, mask=of_dy < CHANNELS, other=0)
    x_peak = tl.load(notes_ptr + of_x, mask=of_x < CHANNELS, other=0)
    root = root_of_scale(dy_peak)[:, None] * root_of_scale(x_peak)[None, :]
    return acc * root * root


@triton.jit
def is_unsafe(notes_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Whether any of these channels lost bits that nothing hides, or holds an inf or a NaN."""
    peak, trough = tl.load(notes_ptr + channel), tl.load(notes_ptr + CHANNELS + channel) ^ ALL_BITS
    hidden = tl.load(notes_ptr + 2 * CHANNELS + channel) != 0
    lost = is_faint(trough.to(tl.float32, bitcast=True), peak) & ~hidden
    return tl.max(lost | (peak >= INFINITY)) != 0


@triton.jit
def meets_an_unsafe_channel(
    notes_ptr: tl.tensor, LAYER: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr
) -> tl.tensor:
    """A test for `OnlyIf`. All the shares of a tile get the same answer."""
    INPUTS: tl.constexpr = LAYER.groups * LAYER.C
    CHANNELS: tl.constexpr = INPUTS + LAYER.groups * LAYER.K
    _, group, first_k, tap_block = find_tile(LAYER, BLOCK_K, BLOCK_TAPS)
    _, c = divide(tap_block * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS), LAYER.C)
    k = tl.minimum(first_k + tl.arange(0, BLOCK_K), LAYER.K - 1)
    of_x, of_dy = group * LAYER.C + c, INPUTS + group * LAYER.K + k
    return is_unsafe(notes_ptr, of_x, CHANNELS) | is_unsafe(notes_ptr, of_dy, CHANNELS)
