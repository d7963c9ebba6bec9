"""The weight's gradient of a depthwise layer: the sliding window, with the sums kept by tap."""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import divide, index_type, unravel, within
from triton_conv.kernels.common.launching import count_multiprocessors, options_of
from triton_conv.kernels.common.rounding import most_roundings
from triton_conv.kernels.depthwise.launch import (
    piece_rows,
    strip_rows,
    volume_sizes,
    volume_strides,
)
from triton_conv.kernels.depthwise.window import load_column
from triton_conv.kernels.gradients.shares import add_shares, empty_shares, share_bytes

MOST_SUMS = 64  # taps of one program: each takes a register of every thread
MOST_LOADS, MOST_OPERATIONS = 144, 800  # of the unrolled loop


@triton.jit(do_not_specialize=["shares"])
def window_gradient_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, shares_ptr: tl.tensor, bias_shares_ptr: tl.tensor,
    x_strides: tl.tuple, dy_strides: tl.tuple, shares: tl.tensor,
    sizes: tl.tuple,  # an image is a volume of one layer
    C: tl.constexpr, K: tl.constexpr, L: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, RAGGED: tl.constexpr,  # whether the last strip is short of ROWS
    BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr,  # the piece of the filter that a program takes
    BLOCK_TAPS: tl.constexpr, BLOCK_LANES: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    N, D, H, W, Z, P, Q = sizes
    strips = tl.cdiv(P, ROWS)
    rest, s_block = divide(tl.program_id(0).to(INDEX), S // BLOCK_S)
    rest, r_block = divide(rest, (R + BLOCK_R - 1) // BLOCK_R)
    rest, layer = divide(rest, L)
    share, k_block = divide(rest, (K + BLOCK_K - 1) // BLOCK_K)
    first_r, first_s = r_block * BLOCK_R, s_block * BLOCK_S
    k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]

    bias = tl.zeros((BLOCK_LANES, BLOCK_K), tl.float32)
    acc = (bias,) * (BLOCK_S * BLOCK_R)
    step, steps = share, tl.cdiv(tl.cast(N, INDEX) * Z * strips * Q, BLOCK_LANES)
    while step < steps:
        n, places = unravel(step * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None], (Z, strips, Q))
        z, p, q = places[0], places[1] * ROWS, places[2]
        d = z * STRIDE[0] - PADDING[0] + layer * DILATION[0]
        top, exists = p * STRIDE[1] - PADDING[1] + first_r * DILATION[1], (n < N) & (k < K)
        x_rows = n * x_strides[0] + d * x_strides[2] + top * x_strides[3]
        x_ptrs = x_ptr + (x_rows + k // (K // C) * x_strides[1])
        dy_rows = n * dy_strides[0] + z * dy_strides[2] + p * dy_strides[3]
        dy_ptrs = dy_ptr + (dy_rows + q * dy_strides[4] + k * dy_strides[1])
        dy = load_column(dy_ptrs, dy_strides[3], p, P, exists, ROWS, 0)
        for i in tl.static_range(ROWS):
            bias += dy[i]

        sums = ()
        for s in tl.static_range(BLOCK_S):
            w = q * STRIDE[2] - PADDING[2] + (first_s + s) * DILATION[2]
            column = load_column(
                x_ptrs + w * x_strides[4], x_strides[3], top, H,
                exists & within(d, D) & within(w, W),
                (ROWS - 1) * STRIDE[1] + (BLOCK_R - 1) * DILATION[1] + 1, PADDING[1],
            )  # fmt: skip
            for r in tl.static_range(BLOCK_R):
                total = acc[s * BLOCK_R + r]
                for i in tl.static_range(ROWS):
                    more = tl.fma(column[i * STRIDE[1] + r * DILATION[1]], dy[i], total)
                    # A row past the end has dy = 0, but 0 * inf would still spoil the sum.
                    total = tl.where(p + i < P, more, total) if RAGGED else more
                sums += (total,)
        acc, step = sums, step + shares

    # One store for all the taps, since each load or store adds to the time that compiling takes.
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    totals = tl.zeros((BLOCK_TAPS, BLOCK_K), tl.float32)
    for t in tl.static_range(BLOCK_S * BLOCK_R):
        totals = tl.where(tap == t, tl.sum(acc[t], 0, keep_dims=True), totals)
    row, place = first_r + tap % BLOCK_R, first_s + tap // BLOCK_R
    shares_ptr += (share * K + k).to(tl.int64) * (L * R * S) + (layer * R + row) * S + place
    tl.store(shares_ptr, totals, mask=(tap < BLOCK_S * BLOCK_R) & (row < R) & (k < K))
    if bias_shares_ptr is not None:
        is_first = (layer + r_block + s_block)[None, None] == 0
        tl.store(
            bias_shares_ptr + share * K + k, tl.sum(bias, 0, keep_dims=True), is_first & (k < K)
        )


def unrolled_blocks(problem: Problem, most_rows: int) -> tuple[int, int, int]:
    """Rows of a strip, and rows and columns of the filter, few enough to compile in seconds."""
    block_r, rows = piece_rows(problem, MOST_SUMS // 2), strip_rows(problem, most_rows)
    block_s = max(n for n in range(1, MOST_SUMS // block_r + 1) if problem.S % n == 0)
    loads = block_s * ((rows - 1) * problem.stride[-2] + (block_r - 1) * problem.dilation[-2] + 1)
    operations = block_s * block_r * rows * (2 if problem.P % rows else 1)
    if rows > 1 and (loads > MOST_LOADS or operations > MOST_OPERATIONS):
        return unrolled_blocks(problem, most_rows // 2)
    return rows, block_r, block_s


def lanes_and_channels(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """A warp follows memory: across the channels if they are adjacent, else along a row."""
    K, size = problem.K, config.kwargs["BLOCK_LANES"]
    widest = max(min(K & -K, size // 4), 32) if problem.layout == "channels_last" else 1
    block_k = min(next_power_of_2(K), widest, size)
    return size // block_k, block_k


def count_work(problem: Problem, config: triton.Config, multiprocessors: int) -> tuple[int, ...]:
    """The tiles, the shares of each, and the steps of a share."""
    rows, block_r, block_s = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])
    lanes, block_k = lanes_and_channels(problem, config)
    tiles = problem.L * cdiv(problem.R, block_r) * problem.S // block_s * cdiv(problem.K, block_k)
    steps = cdiv(problem.pixels // problem.P * cdiv(problem.P, rows), lanes)
    room = problem.workspace_bytes // 2 // share_bytes(problem)  # the bias's take the rest at most
    # A thread's accumulator takes one addition for each row of each step.
    fewest = cdiv(steps, max(most_roundings(problem) // rows, 1))
    wanted = max(config.kwargs["PROGRAMS"] * multiprocessors // tiles, fewest)
    each = max(cdiv(steps, max(min(wanted, room), 1)), 1)
    return tiles, cdiv(steps, each), each


def weight_gradient_depthwise(
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config,
    db: torch.Tensor | None = None,
) -> None:  # fmt: skip
    rows, block_r, block_s = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])
    lanes, block_k = lanes_and_channels(problem, config)
    tiles, count, _ = count_work(problem, config, count_multiprocessors(x.device))
    shares = empty_shares(dw, count)
    bias_shares = None if db is None else db.new_empty((count, problem.K), dtype=torch.float32)

    flat = (1,) * (3 - problem.rank)
    window_gradient_kernel[(count * tiles,)](
        x, dy, shares, bias_shares, volume_strides(x), volume_strides(dy), count,
        volume_sizes(problem),
        C=problem.C, K=problem.K, L=problem.L, R=problem.R, S=problem.S,
        STRIDE=flat + problem.stride, PADDING=(0,) * len(flat) + problem.padding,
        DILATION=flat + problem.dilation, INDEX=index_type(x, dy, problem),
        ROWS=rows, RAGGED=problem.P % rows > 0, BLOCK_R=block_r, BLOCK_S=block_s,
        BLOCK_TAPS=next_power_of_2(block_r * block_s), BLOCK_LANES=lanes, BLOCK_K=block_k,
        **options_of(config),
    )  # fmt: skip
    add_shares(shares, dw, bias_shares, db)
