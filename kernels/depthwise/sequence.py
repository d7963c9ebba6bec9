"""A depthwise filter along a channels-last signal, as in Mamba and in the Conformer.

A signal is an image of one row, so the sliding window has no column to slide down: each output
would load its own inputs and weights. Here a program takes a tile of positions by channels, and
loads its filters once. The tile is one block, so Triton coalesces each access along that tensor's
contiguous axis, and transposes in shared memory if the output's differs from the input's.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import AlignedView, aligned_view_of, strides_in, vector_width
from triton_conv.kernels.common.epilogue import (
    Epilogue,
    Output,
    epilogue_of,
    load_per_channel,
    store_outputs,
)
from triton_conv.kernels.common.indexing import index_type, unravel, within

MOST_SEQUENCE_TAPS = 64  # the loop over them is unrolled
LOADED_TAPS = tl.constexpr(4)  # of each filter, at a time
FEWEST_SEQUENCE_CHANNELS = 32  # fewer would leave threads of a warp idle
THREAD_OUTPUTS, WIDEST_TILE = 32, 512  # a thread has 4 positions of 8 channels


class SequenceShape(NamedTuple):
    """The layer and its tile, at compile time."""

    C: int
    S: int
    padding: int  # before the first position
    positions: int  # of a tile
    channels: int
    vector: int  # the output's length is a multiple of this, so a mask does not split a vector
    index: tl.dtype


def is_short_depthwise(problem: Problem, most_taps: int = MOST_SEQUENCE_TAPS) -> bool:
    """Return whether this is a short filter for each channel of a signal, with no gaps."""
    is_signal = problem.rank < 3 and problem.H == problem.P == 1 and not any(problem.padding[:-1])
    return (
        is_signal
        and problem.groups == problem.C == problem.K >= FEWEST_SEQUENCE_CHANNELS
        and problem.filter_taps == problem.S <= most_taps
        and problem.stride[-1] == problem.dilation[-1] == 1
        and min(problem.padding + problem.padding_end) >= 0
        and not (problem.transposed or problem.phases)
    )


@triton.jit
def offsets_of_tile(view: AlignedView, n: tl.tensor, t: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return the offsets of positions `t` and channels `c` in signal `n` of [N, C, 1, W]."""
    strides = strides_in(view)
    return n * strides[0] + t * strides[3] + c * strides[1]


@triton.jit
def rows_of(tile: tl.tensor) -> tl.tuple:
    """Split a block into a tuple of its rows, each [1, CHANNELS]. Triton cannot index a block."""
    if tile.shape[0] == 1:
        return (tile,)
    else:
        halves = tile.reshape(2, tile.shape[0] // 2, tile.shape[1])
        upper, lower = halves.permute(1, 2, 0).split()
        return rows_of(upper) + rows_of(lower)


@triton.jit
def load_filters_by_tap(
    w: AlignedView, c: tl.tensor, SHAPE: tl.constexpr, FIRST: tl.constexpr = 0
) -> tl.tuple:
    """Load a few taps of these channels' filters as they lie. Each becomes [1, CHANNELS]."""
    strides, s = strides_in(w), FIRST + tl.arange(0, LOADED_TAPS)[:, None]
    pointers = w.ptr + c.to(tl.int64) * strides[0] + s.to(tl.int64) * strides[3]
    return rows_of(tl.load(pointers, mask=(s < SHAPE.S) & (c < SHAPE.C), other=0.0))


@triton.jit(do_not_specialize=["W", "vectors"])
def sequence_kernel(
    x: AlignedView, w: AlignedView, W: tl.tensor, vectors: tl.tensor, epilogue: Epilogue,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    S: tl.constexpr = SHAPE.S
    Q = vectors * SHAPE.vector
    tiles = tl.cdiv(Q, SHAPE.positions), tl.cdiv(SHAPE.C, SHAPE.channels)
    n, tile = unravel(tl.program_id(0).to(SHAPE.index), tiles)
    q = tile[0] * SHAPE.positions + tl.arange(0, SHAPE.positions)[:, None]
    c = tile[1] * SHAPE.channels + tl.arange(0, SHAPE.channels)[None, :]

    acc = 0.0  # [POSITIONS, CHANNELS]
    for s in tl.static_range(S):  # after the first tap, most of a load hits the L1 cache
        if s % LOADED_TAPS.value == 0:
            taps = load_filters_by_tap(w, c, SHAPE, s)
        t = q + (s - SHAPE.padding)
        inside = within(t, W) & (c < SHAPE.C)
        values = tl.load(x.ptr + offsets_of_tile(x, n, t, c), mask=inside, other=0.0)
        acc += values.to(tl.float32) * taps[s % LOADED_TAPS.value].to(tl.float32)

    per_channel = load_per_channel(epilogue, c, c < SHAPE.C)
    offsets = offsets_of_tile(epilogue.y, n, q, c)
    store_outputs(acc, epilogue, per_channel, offsets, (q < Q) & (c < SHAPE.C))


def convolve_sequence(x: Tensor, w: Tensor, out: Output, problem: Problem) -> None:
    """Write the convolution into `out`. All tensors are images of one row, with any strides."""
    in_rows = out.y.stride(1) != 1  # then a square tile has whole cache lines along both axes
    widest, warps = (64, 4) if in_rows else (WIDEST_TILE, 2)
    channels = min(widest, next_power_of_2(problem.C))
    positions = 32 * warps * THREAD_OUTPUTS // channels
    vector = vector_width(problem.Q, problem.dtype) if in_rows else 1
    shape = SequenceShape(
        problem.C, problem.S, problem.padding[-1], positions, channels, vector,
        index_type(x, out.y, problem),
    )  # fmt: skip
    programs = problem.N * cdiv(problem.Q, positions) * cdiv(problem.C, channels)
    sequence_kernel[(programs,)](
        aligned_view_of(x), aligned_view_of(w, 4), problem.W, problem.Q // vector,
        epilogue_of(out, problem, vector=vector), SHAPE=shape, num_warps=warps,
    )  # fmt: skip
