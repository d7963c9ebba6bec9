"""wgrad of a depthwise layer: the sliding window, with an accumulator for each filter tap."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import ConvSizes, TensorView
from triton_conv.kernels.common.indexing import divide, index_type, unravel, window_starts, within
from triton_conv.kernels.common.launching import count_sms, options_of
from triton_conv.kernels.common.wgrad import (
    Partials,
    add_slices,
    empty_weight_partials,
    slice_bytes,
)
from triton_conv.kernels.common.workarounds import zeros
from triton_conv.kernels.depthwise.launch import (
    piece_rows,
    strip_rows,
    volume_shape,
    volume_sizes,
    volume_view,
)
from triton_conv.kernels.depthwise.window import load_column

MOST_TAPS = 64  # of one program: each takes a register of every thread
MOST_LOADS, MOST_OPERATIONS = 144, 800  # of the unrolled loop


class WindowTile(NamedTuple):
    """What a program takes, at compile time."""

    rows: int  # of a strip of `dy`. A *lane* is one column of a strip
    filter_rows: int  # of its piece of the filter
    filter_columns: int
    lanes: int  # in each iteration
    channels: int


@triton.jit(do_not_specialize=["slices"])
def window_wgrad_kernel(
    x: TensorView, dy: TensorView, partials: Partials, slices: tl.tensor, sizes: ConvSizes,
    SHAPE: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr,
    RAGGED: tl.constexpr,  # whether the last strip has fewer rows than the others
) -> None:  # fmt: skip
    K: tl.constexpr = SHAPE.groups * SHAPE.K
    R: tl.constexpr = SHAPE.filter[1]
    S: tl.constexpr = SHAPE.filter[2]
    ROWS: tl.constexpr = TILE.rows
    BLOCK_R: tl.constexpr = TILE.filter_rows
    BLOCK_S: tl.constexpr = TILE.filter_columns
    D, H, W = sizes.input
    Z, P, Q = sizes.output
    strips = tl.cdiv(P, ROWS)
    rest, s_block = divide(tl.program_id(0).to(INDEX), S // BLOCK_S)
    rest, r_block = divide(rest, (R + BLOCK_R - 1) // BLOCK_R)
    rest, layer = divide(rest, SHAPE.filter[0])
    slice_, k_block = divide(rest, (K + TILE.channels - 1) // TILE.channels)
    first_r, first_s = r_block * BLOCK_R, s_block * BLOCK_S
    k = k_block * TILE.channels + tl.arange(0, TILE.channels)[None, :]

    db = zeros(TILE.lanes, TILE.channels)
    acc = (db,) * (BLOCK_S * BLOCK_R)
    block, blocks = slice_, tl.cdiv(tl.cast(sizes.N, INDEX) * Z * strips * Q, TILE.lanes)
    while block < blocks:
        n, coords = unravel(block * TILE.lanes + tl.arange(0, TILE.lanes)[:, None], (Z, strips, Q))
        z, strip, q = coords
        p, exists = strip * ROWS, (n < sizes.N) & (k < K)
        front, top, left = window_starts((z, p, q), SHAPE)
        d, top = front + layer * SHAPE.dilation[0], top + first_r * SHAPE.dilation[1]
        x_rows = n * x.strides[0] + d * x.strides[2] + top * x.strides[3]
        x_ptrs = x.ptr + (x_rows + k // SHAPE.K * x.strides[1])
        dy_rows = n * dy.strides[0] + z * dy.strides[2] + p * dy.strides[3]
        dy_ptrs = dy.ptr + (dy_rows + q * dy.strides[4] + k * dy.strides[1])
        gradients = load_column(dy_ptrs, dy.strides[3], p, P, exists, ROWS, 0)
        for i in tl.static_range(ROWS):
            db += gradients[i]

        sums = ()
        for s in tl.static_range(BLOCK_S):
            w = left + (first_s + s) * SHAPE.dilation[2]
            column = load_column(
                x_ptrs + w * x.strides[4], x.strides[3], top, H,
                exists & within(d, D) & within(w, W),
                (ROWS - 1) * SHAPE.stride[1] + (BLOCK_R - 1) * SHAPE.dilation[1] + 1,
                SHAPE.padding[1],
            )  # fmt: skip
            for r in tl.static_range(BLOCK_R):
                total = acc[s * BLOCK_R + r]
                for i in tl.static_range(ROWS):
                    value = column[i * SHAPE.stride[1] + r * SHAPE.dilation[1]]
                    more = tl.fma(value, gradients[i], total)
                    # A row past the end has dy = 0, but 0 * inf would still make a NaN.
                    total = tl.where(p + i < P, more, total) if RAGGED else more
                sums += (total,)
        acc, block = sums, block + slices

    # One store for all the taps, since each load or store adds to the time that compiling takes.
    tap = tl.arange(0, triton.next_power_of_2(BLOCK_S * BLOCK_R))[:, None]
    totals = zeros(tap.numel, TILE.channels)
    for t in tl.static_range(BLOCK_S * BLOCK_R):
        totals = tl.where(tap == t, tl.sum(acc[t], 0, keep_dims=True), totals)
    tap_r, tap_s = first_r + tap % BLOCK_R, first_s + tap // BLOCK_R
    offsets = (slice_ * K + k).to(tl.int64) * SHAPE.taps + (layer * R + tap_r) * S + tap_s
    tl.store(partials.dw + offsets, totals, (tap < BLOCK_S * BLOCK_R) & (tap_r < R) & (k < K))
    if partials.db is not None:
        is_first = (layer + r_block + s_block)[None, None] == 0
        tl.store(partials.db + slice_ * K + k, tl.sum(db, 0, keep_dims=True), is_first & (k < K))


def window_tile(problem: Problem, config: triton.Config, most_rows: int = 0) -> WindowTile:
    """Return a tile whose unrolled loop is short enough to compile in seconds."""
    most_rows = most_rows or config.kwargs["BLOCK_ROWS"]
    block_r, rows = piece_rows(problem, MOST_TAPS // 2), strip_rows(problem, most_rows)
    block_s = max(n for n in range(1, MOST_TAPS // block_r + 1) if problem.S % n == 0)
    loads = block_s * ((rows - 1) * problem.stride[-2] + (block_r - 1) * problem.dilation[-2] + 1)
    operations = block_s * block_r * rows * (2 if problem.P % rows else 1)
    if rows > 1 and (loads > MOST_LOADS or operations > MOST_OPERATIONS):
        return window_tile(problem, config, most_rows // 2)

    # A warp follows memory: across the channels if they are adjacent, else along a row.
    K, size = problem.K, config.kwargs["BLOCK_LANES"]
    widest = max(min(K & -K, size // 4), 32) if problem.layout == "channels_last" else 1
    channels = min(next_power_of_2(K), widest, size)
    return WindowTile(rows, block_r, block_s, size // channels, channels)


class WindowWork(NamedTuple):
    tiles: int
    slices: int  # of each tile
    iterations: int  # of each slice


def window_work(problem: Problem, config: triton.Config, sms: int) -> WindowWork:
    tile = window_tile(problem, config)
    pieces = problem.L * cdiv(problem.R, tile.filter_rows) * problem.S // tile.filter_columns
    tiles = pieces * cdiv(problem.K, tile.channels)
    blocks = cdiv(problem.pixels // problem.P * cdiv(problem.P, tile.rows), tile.lanes)
    room = problem.workspace_bytes // 2 // slice_bytes(problem)  # the bias's take the rest at most
    # A thread's accumulator takes one addition for each row of each iteration.
    fewest = cdiv(blocks, max(problem.format.most_roundings // tile.rows, 1))
    wanted = max(config.kwargs["PROGRAMS"] * sms // tiles, fewest)
    iterations = max(cdiv(blocks, max(min(wanted, room), 1)), 1)
    return WindowWork(tiles, cdiv(blocks, iterations), iterations)


def wgrad_depthwise(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    tile, work = window_tile(problem, config), window_work(problem, config, count_sms(x.device))
    partials = empty_weight_partials(dw, db, work.slices)
    window_wgrad_kernel[(work.slices * work.tiles,)](
        volume_view(x), volume_view(dy), partials, work.slices, volume_sizes(problem),
        SHAPE=volume_shape(problem), TILE=tile, INDEX=index_type(x, dy, problem),
        RAGGED=problem.P % tile.rows > 0, **options_of(config),
    )  # fmt: skip
    add_slices(partials, dw, db)
