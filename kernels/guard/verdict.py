"""Deciding, on the GPU, whether a transform's result is far worse than a direct sum would be.

A direct sum's rounding error is relative to one output's own terms. A transform's is relative to
the *level* of the whole tile. So a transform is far worse in two cases:

- An output's terms are all much smaller than that level. They may be zeros, as under a mask, or
  the tile may hold a huge value that does not reach this output.
- The terms have so few bits that a direct sum makes no error at all, as with counts.

One program takes one *plane*, a rectangle of one channel's outputs. It finds the smallest of them,
and looks at that output's terms. An output is often small only because its terms cancel. The first
few terms show that, and the program ends.

A flat region under a filter that sums to zero cancels almost exactly, and could hide the outputs
that matter. So if several outputs are that small, the program passes over all that have a large
term at the same tap as the one it examined, and looks again.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.fallback import load_terms, originals_of
from triton_conv.kernels.common.floats import INFINITY, magnitude, scales
from triton_conv.kernels.common.launching import strides_of, varying
from triton_conv.kernels.fft.spectrum import in_cells, locate, offset
from triton_conv.kernels.fft.tiling import Tiling
from triton_conv.problem import Problem, next_power_of_2

QUIET = tl.constexpr(1 / 64)  # of the level. Terms of this size get an error of about 3e-5
PLACES = tl.constexpr(4096)  # the most outputs of a plane
RARELY = tl.constexpr(2.0**-17)  # of the level: two outputs of a plane seldom cancel so by chance
STILL_SMALL = tl.constexpr(2.0**-15)  # the same for later looks, which ordinary data does not take
MOST_LOOKS = tl.constexpr(6)
SAMPLES = tl.constexpr(12)  # blocks of an output's terms that are read in one round


@triton.jit
def ranked(sizes: tl.tensor, p: tl.tensor, q: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """The lowest bits of each size give way to its place, so that one minimum finds both."""
    return tl.where(kept, magnitude(sizes) & -PLACES | p * sizes.shape[1] + q, INFINITY)


@triton.jit
def size_of(rank: tl.tensor) -> tl.tensor:
    return (rank & -PLACES).to(tl.float32, bitcast=True)


@triton.jit
def load_rows(plane: tl.tuple, p: tl.tensor, q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sizes of these outputs without their bias, and which of them exist."""
    y_ptr, strides, rows, columns, bias = plane
    kept = (p < rows) & (q < columns)
    y = tl.load(y_ptr + offset(p, strides[2], q, strides[3]), mask=kept, other=bias)
    return tl.abs(y - bias), kept


@triton.jit
def level_of_spectrum(
    spectrum_ptr: tl.tensor, plane: tl.tensor, planes: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """The typical size of all T x T outputs, also of those that are not kept (Parseval's theorem).

    It reads one frequency of each row and column. That is enough to see a spike or a stripe.
    """
    u, part = tl.arange(0, T) // 2, tl.arange(0, T) % 2
    frequency = (u + T // 4) % (T // 2) * (T // 2) + u
    words = tl.load(spectrum_ptr + in_cells(frequency, plane * 2 + part, planes))
    shrink, grow = scales(tl.minimum(tl.max(magnitude(words)), INFINITY - 1), 1)  # for the squares
    return tl.sqrt(tl.sum((words * shrink) * (words * shrink)) / (T // 2)) / T * grow


@triton.jit
def lowest_bit(block: tl.tensor) -> tl.tensor:
    """The value of the lowest bit that is set: 4 for 12, and 0.25 for 0.75. For 0 it is inf."""
    bits = magnitude(block)
    rest = tl.where(bits & 0x7FFFFF != 0, bits & (bits - 1), 0).to(tl.float32, bitcast=True)
    return tl.where(bits != 0, tl.abs(block) - rest, float("inf"))


@triton.jit
def examine(
    least: tl.tensor, originals: tl.tuple, corner: tl.tuple, flag_ptr: tl.tensor,
    taps: tl.tensor, level: tl.tensor, quiet: tl.tensor, SIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Whether the output with this rank is unsafe, and the tap of a large term that it has."""
    n, k, top, left = corner
    places = top + least % PLACES // SIDE, left + least % SIDE

    # In units of the level. A sum is exact under 2**24 times the lowest bit of any of its terms.
    squares, exact_below = size_of(least) / level * (size_of(least) / level), float("inf")
    first, unsafe, terms = 0, True, tl.zeros((BLOCK,), tl.float32)
    done, rounds = tl.zeros((), tl.int32), tl.cdiv(taps, BLOCK * SAMPLES)  # each spans all the taps
    while unsafe & (done < rounds * SAMPLES):
        first = (done % SAMPLES * rounds + done // SAMPLES) * BLOCK
        terms = load_terms(originals, n, k, places, tl.arange(0, BLOCK) + first, True)
        squares += tl.sum((terms / level) * (terms / level))
        exact_below = tl.minimum(exact_below, tl.min(lowest_bit(terms)) / level * 2.0**24)
        limit = tl.maximum(quiet, exact_below)
        unsafe, done = tl.sqrt(squares) < limit, done + 1
        # If the image is flagged already, stop. An atomic read gives all threads the same answer.
        if flag_ptr is not None:  # noqa: SIM102
            if unsafe & (done == 1):  # noqa: SIM102
                if tl.atomic_add(flag_ptr, 0) != 0:
                    done = rounds * SAMPLES
        # Stop too if all the rounds would stay far below the limit, judging by the first. That may
        # have seen only zeros if a lowering filled the weight with them.
        if (done == SAMPLES) & (tl.sqrt(squares * rounds) < limit / 8) & (originals[12] == 0):
            done = rounds * SAMPLES
    largest = tl.max(magnitude(terms) & -BLOCK | tl.arange(0, BLOCK)) % BLOCK
    return unsafe, largest + first


@triton.jit
def least_beside(
    large_taps: tl.tensor, looks: tl.tensor, plane: tl.tuple, originals: tl.tuple, corner: tl.tuple,
    KEPT_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least rank, if an output counts as no smaller than its terms at these taps."""
    n, k, top, left = corner
    ranks = tl.full((ROWS, COLUMNS), INFINITY, tl.int32)
    for first in range(0, KEPT_ROWS, ROWS):
        p, q = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        sizes, kept = load_rows(plane, p, q)
        look = 0
        while look < looks:
            tap = tl.sum(tl.where(tl.arange(0, large_taps.numel) == look, large_taps, 0))
            terms = load_terms(originals, n, k, (top + p, left + q), tap, kept)
            sizes, look = tl.maximum(sizes, tl.abs(terms)), look + 1
        ranks = tl.minimum(ranks, ranked(sizes, p, q, kept))
    return tl.min(ranks)


@triton.jit
def raise_flags(flags_ptr: tl.tensor, n: tl.tensor, unsafe: tl.tensor) -> None:
    """flags[0] stands for the whole batch, and flags[1 + n] for image n."""
    tl.store(flags_ptr, 1, mask=unsafe)
    tl.store(flags_ptr + 1 + n, 1, mask=unsafe)


@triton.jit
def judge_plane(
    y_ptr: tl.tensor, bias_ptr: tl.tensor, flags_ptr: tl.tensor, originals: tl.tuple,
    strides: tl.tuple, corner: tl.tuple, P: tl.tensor, Q: tl.tensor, taps: tl.tensor,
    whole_level: tl.tensor,  # the size that the transform's errors are relative to
    KEPT_ROWS: tl.constexpr, KEPT_COLUMNS: tl.constexpr,  # the plane, where y does not end first
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,  # of one load: a few rows, and all the columns
    QUIET_PLANE: tl.constexpr = QUIET,  # as QUIET, for a plane all of whose outputs are that small
    BLOCK_TERMS: tl.constexpr = 128,
) -> tl.tensor:  # fmt: skip
    """Whether the plane that starts at y[corner] is unsafe. `corner` is (n, k, top, left).

    If it is, and there are flags, this raises those of its image.
    """
    tl.static_assert(KEPT_ROWS * COLUMNS <= PLACES)
    n, k, top, left = corner
    rows, columns = tl.minimum(P - top, KEPT_ROWS), tl.minimum(Q - left, KEPT_COLUMNS)
    y_ptr += offset(n, strides[0], k, strides[1]) + offset(top, strides[2], left, strides[3])
    plane = y_ptr, strides, rows, columns, add_bias(tl.zeros((), tl.float32), bias_ptr, k, None)

    # Each thread keeps its own two least ranks and its own sum, and they meet only once.
    least = tl.full((ROWS, COLUMNS), INFINITY, tl.int32)
    second, total = least, tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.static_range(0, KEPT_ROWS, ROWS):
        p, q = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        sizes, kept = load_rows(plane, p, q)
        ranks, total = ranked(sizes, p, q, kept), total + sizes * (1 / PLACES)
        least, second = tl.minimum(least, ranks), tl.minimum(second, tl.maximum(least, ranks))
    rank = tl.min(least)
    next_rank = tl.min(tl.where(least == rank, second, least))

    kept_level = tl.sum(total) / (rows * columns) * PLACES
    largest, unsafe = tl.maximum(magnitude(kept_level), magnitude(whole_level)), False
    # A plane of zeros is exact. One with inf or NaN was summed directly when it was written.
    if (largest > 0) & (largest < INFINITY):
        level = largest.to(tl.float32, bitcast=True)
        quiet = tl.where(kept_level < level * QUIET_PLANE, QUIET_PLANE, QUIET)
        flag_ptr = None if flags_ptr is None else flags_ptr + 1 + n
        unsafe, tap = examine(
            rank, originals, corner, flag_ptr, taps, level, quiet, COLUMNS, BLOCK_TERMS
        )
        again = ~unsafe & (size_of(next_rank) < level * RARELY)
        looks, large_taps = 1, tl.zeros((8,), tl.int32)
        while again & (looks < MOST_LOOKS):
            large_taps = tl.where(tl.arange(0, 8) == looks - 1, tap, large_taps)
            rank = least_beside(
                large_taps, looks, plane, originals, corner, KEPT_ROWS, ROWS, COLUMNS
            )
            unsafe, tap = examine(
                rank, originals, corner, flag_ptr, taps, level, quiet, COLUMNS, BLOCK_TERMS
            )
            again, looks = ~unsafe & (size_of(rank) < level * STILL_SMALL), looks + 1
        if flags_ptr is not None:
            raise_flags(flags_ptr, n, unsafe)
    return unsafe


@triton.jit(do_not_specialize=["P", "Q", "first_tile", "planes", "taps"])
def verdict_kernel(
    spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor,
    originals: tl.tuple, strides: tl.tuple, P: tl.tensor, Q: tl.tensor,
    grid: tl.tuple, first_tile: tl.tensor, planes: tl.tensor, taps: tl.tensor,
    K: tl.constexpr, KEPT_ROWS: tl.constexpr, KEPT_COLUMNS: tl.constexpr,
    QUIET_PLANE: tl.constexpr, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For `fft`, a plane is one channel of one tile, and its spectrum gives the level."""
    plane = tl.program_id(0)
    n, k, i, j = locate(plane, first_tile, grid, K)
    judge_plane(
        y_ptr, bias_ptr, flags_ptr, originals, strides, (n, k, i * KEPT_ROWS, j * KEPT_COLUMNS),
        P, Q, taps, level_of_spectrum(spectrum_ptr, plane, planes, T),
        KEPT_ROWS, KEPT_COLUMNS, ROWS, COLUMNS, QUIET_PLANE,
    )  # fmt: skip


def judge_tiles(
    spectrum: torch.Tensor, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None,
    y: torch.Tensor, problem: Problem, tiling: Tiling, tiles: range,
    flags: torch.Tensor, quiet_plane: float,
) -> None:  # fmt: skip
    """For tiles of `y` that were just written from this spectrum."""
    (_, K, P, Q), columns = y.shape, next_power_of_2(tiling.kept[1])
    rows = min(128 // columns, next_power_of_2(tiling.kept[0]))
    verdict_kernel[(len(tiles) * K,)](
        spectrum, bias, y, flags, originals_of(x, w, problem), strides_of(y), P, Q,
        varying(*tiling.grid), tiles.start, len(tiles) * K, problem.taps,
        K=K, KEPT_ROWS=tiling.kept[0], KEPT_COLUMNS=tiling.kept[1],
        QUIET_PLANE=quiet_plane, T=tiling.T, ROWS=rows, COLUMNS=columns,
        num_warps=1,  # so no reduction waits at a barrier
        maxnreg=64,
    )  # fmt: skip
