"""The error floor of a transform, from the size of what went into it.

A transform spreads its rounding errors over a tile. One channel of the input brings errors in
proportion to its *size* in that tile, and its filter amplifies them by at most its *gain*. The
errors of different channels usually add as squares. If the channels are so alike that their errors
add up in step, then so do their terms, and the *level* of the tile's outputs shows it:

    floor[tile, k] = factor * max(level[tile, k], size[tile] * gain[k])

Here size[tile] and gain[k] are norms over the channels, with the fourth power. By the inequality
of Cauchy and Schwarz, their product is at least the root of the channels' squared errors.

Each transform has its own factor, which was measured: docs/accuracy.md has the margin. An output
whose terms add up to its floor, in magnitude, is within the promise.
"""

import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.marks import Statistics
from triton_conv.kernels.common.scaling import magnitude

BLOCK_ROWS, BLOCK_C = tl.constexpr(4), tl.constexpr(256)
# Below this, a transform's values lose bits to underflow. So nothing counts as smaller.
LEAST_SIZE = tl.constexpr(2.0**-110)
# Above this, a sum on the way may overflow. The floor is then infinite.
MOST_SIZE = tl.constexpr(2.0**90)


def factor_in_format(factor: float, problem: Problem) -> float:
    """Scale an error floor's factor. The other formats allow over 32 times fp32's error."""
    return factor if problem.format.parts == 2 else factor / 32


@triton.jit
def at_least(sizes: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Raise small values to a minimum. A zero stays, since a transform of zeros makes no error."""
    return tl.where(sizes == 0, 0.0, tl.maximum(sizes, least, tl.PropagateNan.ALL))


@triton.jit
def floor_or_inf(size: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Return size * gain, or inf if a transform of such values may not be finite."""
    product = at_least(size, LEAST_SIZE) * at_least(gain, LEAST_SIZE)
    product = tl.where((size == 0) | (gain == 0), product, tl.maximum(product, LEAST_SIZE))
    is_safe = (size < MOST_SIZE) & (gain < MOST_SIZE) & (product < MOST_SIZE)
    return tl.where(is_safe, product, float("inf"))


@triton.jit
def store_norms(
    block: tl.tensor, source_ptr: tl.tensor, norms_ptr: tl.tensor, rows: tl.tensor, C: tl.tensor,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store those of a few rows of [rows, C, PARTS]. float64's range holds any fourth power."""
    row = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    source_ptr += row[:, None, None] * C * PARTS + tl.arange(0, PARTS)[None, None, :]
    total, first = tl.zeros((BLOCK_ROWS, BLOCK_C), tl.float64), 0
    while first < C:
        c = first + tl.arange(0, BLOCK_C)[None, :, None]
        parts = tl.load(source_ptr + c * PARTS, (row < rows)[:, None, None] & (c < C), 0.0)
        values = tl.max(magnitude(parts), 2).to(tl.float32, bitcast=True)
        values = at_least(values, LEAST_SIZE).to(tl.float64)
        total, first = total + values * values * (values * values), first + BLOCK_C
    tl.store(norms_ptr + row, tl.sqrt(tl.sqrt(tl.sum(total, 1))), mask=row < rows)


@triton.jit(do_not_specialize=["tiles", "filters", "C"])
def norms_kernel(
    sizes_ptr: tl.tensor, gains_ptr: tl.tensor,
    size_norms_ptr: tl.tensor, gain_norms_ptr: tl.tensor,
    tiles: tl.tensor, filters: tl.tensor, C: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the norms of the gains and of the sizes. `tiles` counts each group's on its own."""
    block, filter_blocks = tl.program_id(0), tl.cdiv(filters, BLOCK_ROWS)
    if block < filter_blocks:
        store_norms(block, gains_ptr, gain_norms_ptr, filters, C, PARTS)
    else:
        store_norms(block - filter_blocks, sizes_ptr, size_norms_ptr, tiles, C, 1)


def over_channels(statistics: Statistics, groups: int) -> Statistics:
    """Return their norms over the channels: [tiles, groups] sizes, and a gain for each filter."""
    tiles, (filters, C, parts) = len(statistics.sizes) * groups, statistics.gains.shape
    sizes, gains = statistics.sizes.new_empty(tiles), statistics.sizes.new_empty(filters)
    norms_kernel[(cdiv(filters, BLOCK_ROWS.value) + cdiv(tiles, BLOCK_ROWS.value),)](
        statistics.sizes, statistics.gains, sizes, gains, tiles, filters, C, PARTS=parts
    )
    return Statistics(sizes, gains, statistics.levels)
