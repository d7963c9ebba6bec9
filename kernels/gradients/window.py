"""The weight's gradient of a depthwise layer: the sliding window, with the sums kept by tap."""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.indices import index_type
from triton_conv.kernels.common.launching import options_of, sizes_of, strides_of
from triton_conv.kernels.depthwise.launch import piece_rows, strip_rows
from triton_conv.kernels.depthwise.window import load_column
from triton_conv.kernels.gradients.sums import add_shares
from triton_conv.problem import Problem, cdiv, next_power_of_2

MOST_SUMS = 64  # taps of one program: each takes a register of every thread
MOST_LOADS, MOST_OPERATIONS = 144, 800  # of the unrolled loop


@triton.jit(do_not_specialize=["shares"])
def window_gradient_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, shares_ptr: tl.tensor,  # shares: [share, K, R, S]
    x_strides: tl.tuple, dy_strides: tl.tuple, sizes: tl.tuple, shares: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, RAGGED: tl.constexpr,  # whether the last strip is short of ROWS
    BLOCK_R: tl.constexpr, BLOCK_S: tl.constexpr,  # the part of the filter that a program takes
    BLOCK_TAPS: tl.constexpr, BLOCK_LANES: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    N, H, W, P, Q = sizes
    strips, k_blocks = tl.cdiv(P, ROWS), tl.cdiv(K, BLOCK_K)
    program = tl.program_id(0).to(INDEX)
    pieces = tl.cdiv(R, BLOCK_R) * (S // BLOCK_S)
    first_s = program % (S // BLOCK_S) * BLOCK_S
    first_r = program % pieces // (S // BLOCK_S) * BLOCK_R
    k = program // pieces % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    share = program // pieces // k_blocks

    acc = (tl.zeros((BLOCK_LANES, BLOCK_K), tl.float32),) * (BLOCK_S * BLOCK_R)
    step, steps = share, tl.cdiv(tl.cast(N, INDEX) * strips * Q, BLOCK_LANES)
    while step < steps:
        lane = step * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None]
        n, p, q = lane // Q // strips, lane // Q % strips * ROWS, lane % Q
        top, exists = p * STRIDE[0] - PADDING[0] + first_r * DILATION[0], (n < N) & (k < K)
        x_ptrs = x_ptr + (n * x_strides[0] + k // (K // C) * x_strides[1] + top * x_strides[2])
        dy_offsets = n * dy_strides[0] + k * dy_strides[1] + p * dy_strides[2] + q * dy_strides[3]
        dy = load_column(dy_ptr + dy_offsets, dy_strides[2], p, P, exists, ROWS, 0)

        sums = ()
        for s in tl.static_range(BLOCK_S):
            w = q * STRIDE[1] - PADDING[1] + (first_s + s) * DILATION[1]
            column = load_column(
                x_ptrs + w * x_strides[3], x_strides[2], top, H, exists & (w >= 0) & (w < W),
                (ROWS - 1) * STRIDE[0] + (BLOCK_R - 1) * DILATION[0] + 1, PADDING[0],
            )  # fmt: skip
            for r in tl.static_range(BLOCK_R):
                total = acc[s * BLOCK_R + r]
                for i in tl.static_range(ROWS):
                    more = tl.fma(column[i * STRIDE[0] + r * DILATION[0]], dy[i], total)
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
    shares_ptr += (share * K + k).to(tl.int64) * (R * S) + row * S + place
    tl.store(shares_ptr, totals, mask=(tap < BLOCK_S * BLOCK_R) & (row < R) & (k < K))


def unrolled_blocks(problem: Problem, most_rows: int) -> tuple[int, int, int]:
    """Rows of a strip, and rows and columns of the filter, few enough to compile in seconds."""
    block_r, rows = piece_rows(problem, MOST_SUMS // 2), strip_rows(problem, most_rows)
    block_s = max(n for n in range(1, MOST_SUMS // block_r + 1) if problem.S % n == 0)
    loads = block_s * ((rows - 1) * problem.stride[0] + (block_r - 1) * problem.dilation[0] + 1)
    operations = block_s * block_r * rows * (2 if problem.P % rows else 1)
    if rows > 1 and (loads > MOST_LOADS or operations > MOST_OPERATIONS):
        return unrolled_blocks(problem, most_rows // 2)
    return rows, block_r, block_s


def weight_gradient_depthwise(
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config
) -> None:
    K, _, R, S = problem.weight_shape
    rows, block_r, block_s = unrolled_blocks(problem, config.kwargs["BLOCK_ROWS"])
    # A warp follows memory: across the channels if they are adjacent, else along a row.
    block_k = min(next_power_of_2(K), 32) if x.stride(1) == 1 else 1
    lanes = 32 * config.num_warps // block_k

    tiles = cdiv(R, block_r) * (S // block_s) * cdiv(K, block_k)
    steps = cdiv(problem.N * cdiv(problem.P, rows) * problem.Q, lanes)
    count = cdiv(steps, cdiv(steps, max(config.kwargs["PROGRAMS"] // tiles, 1)))
    shares = x.new_empty((count, K, R, S, 1), dtype=torch.float32)
    window_gradient_kernel[(count * tiles,)](
        x, dy, shares, strides_of(x), strides_of(dy), sizes_of(problem), count,
        C=problem.C, K=K, R=R, S=S,
        STRIDE=problem.stride, PADDING=problem.padding, DILATION=problem.dilation,
        INDEX=index_type(x, dy, problem), ROWS=rows, RAGGED=problem.P % rows > 0,
        BLOCK_R=block_r, BLOCK_S=block_s, BLOCK_TAPS=next_power_of_2(block_r * block_s),
        BLOCK_LANES=lanes, BLOCK_K=block_k, **options_of(config),
    )  # fmt: skip
    add_shares(shares, dw)
