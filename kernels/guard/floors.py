"""The error floor of a transform, from the size of what went into it.

A transform spreads its rounding errors over a tile. One channel of the input brings errors in
proportion to its *size* in that tile, and its filter amplifies them by at most its *gain*. The
errors of different channels usually add as squares. If the channels are so alike that their errors
add up in step, then so do their terms, and the *level* of the tile's outputs shows it:

    floor = scale * max(level[tile, k], sqrt(sum over c of (size[tile, c] * gain[k, c])**2))

Each transform has its own scale, which docs/accuracy.md derives. An output whose terms add up to
its floor, in magnitude, is within the promise.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import magnitude
from triton_conv.kernels.common.indices import unravel
from triton_conv.kernels.common.launching import Varying
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.common.statistics import Statistics
from triton_conv.problem import Problem, cdiv

BLOCK = tl.constexpr(32)
# Below this, a transform's values lose bits to underflow. So nothing counts as smaller.
LEAST_SIZE = tl.constexpr(2.0**-110)
# Nor under this share of the largest channel, with which it may have to share a scale.
LEAST_SHARE = tl.constexpr(2.0**-20)
# Above this, a sum on the way may overflow. The floor is then infinite.
MOST_SIZE = tl.constexpr(2.0**90)


def scale_in_format(scale: float, problem: Problem) -> float:
    """A transform works in fp32, and the other number formats allow over 32 times its error."""
    return scale if has_two_parts(problem) else scale / 32


@triton.jit
def at_least(sizes: tl.tensor, least: tl.tensor) -> tl.tensor:
    """A zero stays zero, because a transform of zeros makes no error."""
    return tl.where(sizes == 0, 0.0, tl.maximum(sizes, least, tl.PropagateNan.ALL))


@triton.jit
def floor_or_inf(size: tl.tensor, gain: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """size * gain * factor, or inf if a transform of such values may not be finite."""
    product = at_least(size, LEAST_SIZE) * at_least(gain, LEAST_SIZE)
    is_safe = (size < MOST_SIZE) & (gain < MOST_SIZE) & (product < MOST_SIZE)
    return tl.where(is_safe, product * factor, float("inf"))


@triton.jit
def load_sizes(
    rows_ptr: tl.tensor, exists: tl.tensor, first: tl.tensor, C: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """[ROWS, C] as `magnitude`s: the largest of each channel's parts."""
    c, part = first + tl.arange(0, BLOCK)[None, :, None], tl.arange(0, PARTS)[None, None, :]
    sizes = tl.load(
        rows_ptr[:, None, None] + c * PARTS + part, exists[:, None, None] & (c < C), 0.0
    )
    return tl.max(magnitude(sizes), 2)


@triton.jit
def squared_shares(bits: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """As shares of the largest in their row, the squares stay within fp32's range."""
    shares = at_least(bits.to(tl.float32, bitcast=True), LEAST_SIZE)
    shares /= tl.maximum(largest, LEAST_SIZE)[:, None]
    shares = tl.where(bits == 0, 0.0, tl.maximum(shares, LEAST_SHARE))
    return shares * shares


@triton.jit(do_not_specialize=["tiles"])
def floors_kernel(
    sizes_ptr: tl.tensor, gains_ptr: tl.tensor,  # [tiles, GROUPS * C], [GROUPS * K, C, PARTS]
    levels_ptr: tl.tensor, tiles: tl.tensor, C: tl.tensor,  # [tiles, GROUPS * K]
    GROUPS: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    tile_block, block = unravel(tl.program_id(0), (GROUPS, (K + BLOCK - 1) // BLOCK))
    group, k = block[0], block[1] * BLOCK + tl.arange(0, BLOCK)
    tile = tile_block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sizes_ptr += (tile * GROUPS + group) * C
    gains_ptr += (group * K + k).to(tl.int64) * C * PARTS

    sizes, gains, first = tl.zeros((BLOCK, BLOCK), tl.int32), tl.zeros((BLOCK, BLOCK), tl.int32), 0
    while first < C:
        sizes = tl.maximum(sizes, load_sizes(sizes_ptr, tile < tiles, first, C, 1))
        gains = tl.maximum(gains, load_sizes(gains_ptr, k < K, first, C, PARTS))
        first += BLOCK
    size = tl.max(sizes, 1).to(tl.float32, bitcast=True)  # [TILES]
    gain = tl.max(gains, 1).to(tl.float32, bitcast=True)  # [K]

    squares, first = tl.zeros((BLOCK, BLOCK), tl.float32), 0
    while first < C:
        of_sizes = squared_shares(load_sizes(sizes_ptr, tile < tiles, first, C, 1), size)
        of_gains = squared_shares(load_sizes(gains_ptr, k < K, first, C, PARTS), gain)
        squares = tl.dot(of_sizes, of_gains.T, squares)
        first += BLOCK
    floors = floor_or_inf(size[:, None], gain[None, :], SCALE * tl.sqrt(squares))
    levels_ptr += (tile[:, None] * GROUPS + group) * K + k[None, :]
    exists = (tile < tiles)[:, None] & (k < K)[None, :]
    tl.store(levels_ptr, tl.maximum(floors, tl.load(levels_ptr, exists, 0.0) * SCALE), exists)


def floors_of(statistics: Statistics, groups: int, scale: float) -> torch.Tensor:
    """[tiles, output channels]. They take the place of the levels."""
    tiles, (filters, C, parts) = len(statistics.sizes), statistics.gains.shape
    K = filters // groups
    floors_kernel[(cdiv(tiles, BLOCK.value) * groups * cdiv(K, BLOCK.value),)](
        *statistics, tiles, Varying(C), GROUPS=groups, K=K, PARTS=parts, SCALE=scale
    )
    return statistics.levels
