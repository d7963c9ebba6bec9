"""All three gradients of sequence.py's layer with up to four taps, from one read of `x` and `dy`.

    z[q]  = bias + sum over s of w[s] * x[q - padding + s]      computed again, so never saved
    dz[q] = dy[q] * silu'(z[q])                                 or dy[q], with no activation
    dx[q - padding] = sum over s of w[s] * dz[q - s]
    dw[s] = sum over q of dz[q] * x[q - padding + s]            db = sum over q of dz[q]

A program walks along a slice of the positions q, and keeps the last S values of `x` and of `dz` in
registers. Its sums for `dw` and `db` are one split-K slice, which a second launch adds up.
"""

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.activations import silu_derivative
from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import AlignedView, aligned_view_of, vector_width
from triton_conv.kernels.common.indexing import index_type, unravel, within
from triton_conv.kernels.common.wgrad import Partials, add_slices, empty_weight_partials
from triton_conv.kernels.common.workarounds import zeros
from triton_conv.kernels.depthwise.sequence import (
    SequenceShape,
    load_filters_by_tap,
    offsets_of_tile,
    rows_of,
)

SLICE_POSITIONS = tl.constexpr(128)  # few enough for one fp32 accumulator: see rounding.py


@triton.jit
def tile_of(rows: tl.tuple) -> tl.tensor:
    """Undo `rows_of`."""
    if len(rows) == 1:
        return rows[0]
    else:
        HALF: tl.constexpr = len(rows) // 2
        halves = tl.join(tile_of(rows[:HALF]), tile_of(rows[HALF:]))  # [HALF, CHANNELS, 2]
        return halves.permute(2, 0, 1).reshape(2 * HALF, halves.shape[1])


@triton.jit
def load_rows(
    view: AlignedView, n: tl.tensor, t: tl.tensor, c: tl.tensor, length: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load a tile, and return a row for each position. Outside [0, length) are zeros."""
    inside = (t >= 0) & (t < length) & (c < SHAPE.C)
    return rows_of(tl.load(view.ptr + offsets_of_tile(view, n, t, c), mask=inside, other=0.0))


@triton.jit(do_not_specialize=["W", "vectors", "slices"])
def sequence_backward_kernel(
    x: AlignedView, dy: AlignedView, w: AlignedView, bias_ptr: tl.tensor,
    dx: AlignedView, partials: Partials, W: tl.tensor, vectors: tl.tensor,
    slices: tl.tensor,  # of each signal
    SHAPE: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = SHAPE.C
    S: tl.constexpr = SHAPE.S
    POSITIONS: tl.constexpr = SHAPE.positions
    Q = vectors * SHAPE.vector
    n, place = unravel(tl.program_id(0).to(SHAPE.index), (slices, tl.cdiv(C, SHAPE.channels)))
    start = place[0] * SLICE_POSITIONS
    end = tl.minimum(start + SLICE_POSITIONS, tl.maximum(Q, W + SHAPE.padding))
    # A thread has about 30 values for each of its channels, so it has room for only four channels.
    c = tl.max_contiguous(place[1] * SHAPE.channels + tl.arange(0, SHAPE.channels), 4)[None, :]

    taps, nothing = load_filters_by_tap(w, c, SHAPE), zeros(1, SHAPE.channels)
    bias = nothing
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + c, mask=c < C).to(tl.float32)
    xs, dzs, dw, db = (nothing,) * S, (nothing,) * S, (nothing,) * S, nothing  # the oldest first

    # The tile before the slice is its halo, which only fills `xs` and `dzs`. That takes S - 1
    # positions for each of the two.
    tl.static_assert(POSITIONS >= 2 * (S - 1))
    first = start - POSITIONS
    while first < end:
        q = tl.multiple_of(first, POSITIONS) + tl.arange(0, POSITIONS)[:, None]
        x_rows = load_rows(x, n, q + (S - 1 - SHAPE.padding), c, W, SHAPE)
        dy_rows, dx_rows = load_rows(dy, n, q, c, Q, SHAPE), ()
        for i in tl.static_range(POSITIONS):
            xs, dz = xs[1:] + (x_rows[i].to(tl.float32),), dy_rows[i].to(tl.float32)
            exists = within(first + i, Q)  # elsewhere dy is 0, but 0 * inf would make a NaN
            if SILU:
                z = bias
                for s in tl.static_range(S):
                    z = tl.fma(xs[s], taps[s].to(tl.float32), z)
                dz = tl.where(exists, dz * silu_derivative(z), 0.0)
            dzs = dzs[1:] + (dz,)

            is_summed, total, sums = exists & (first >= start), nothing, ()
            for s in tl.static_range(S):
                total = tl.fma(dzs[S - 1 - s], taps[s].to(tl.float32), total)
                sums += (tl.where(is_summed, tl.fma(xs[s], dz, dw[s]), dw[s]),)
            dw, db = sums, tl.where(is_summed, db + dz, db)
            dx_rows += (total.to(dx.ptr.dtype.element_ty),)

        t = q - SHAPE.padding
        mask = (q >= start) & within(t, W) & (c < C)
        tl.store(dx.ptr + offsets_of_tile(dx, n, t, c), tile_of(dx_rows), mask)
        first += POSITIONS

    filters = (n.to(tl.int64) * slices + place[0]) * C + c  # in [all slices, C]
    for s in tl.static_range(S):
        tl.store(partials.dw + filters * S + s, dw[s], mask=c < C)
    if partials.db is not None:
        tl.store(partials.db + filters, db, mask=c < C)


def slices_of_a_signal(problem: Problem) -> int:
    return cdiv(max(problem.Q, problem.W + problem.padding[-1]), SLICE_POSITIONS.value)


def partial_sum_bytes(problem: Problem) -> int:
    return 4 * problem.N * slices_of_a_signal(problem) * problem.C * (problem.S + 1)


def sequence_gradients(
    x: Tensor, dy: Tensor, w: Tensor, bias: Tensor | None,
    dx: Tensor, dw: Tensor, db: Tensor | None, problem: Problem,
) -> None:  # fmt: skip
    """Write `dx`, `dw` and `db`. Signals and filters are images of one row, with any strides."""
    # Where a tensor's positions are adjacent, a tile takes more of them, for whole sectors.
    in_rows = any(it.stride(1) != 1 for it in (x, dy, dx))
    positions, widest = (32, 64) if in_rows else (8, 256)
    channels, slices = min(widest, next_power_of_2(problem.C)), slices_of_a_signal(problem)
    vector = vector_width(problem.Q, problem.dtype) if dy.stride(1) != 1 else 1
    index = index_type(x, dy, problem) if index_type(dx, w, problem) == tl.int32 else tl.int64
    shape = SequenceShape(
        problem.C, problem.S, problem.padding[-1], positions, channels, vector, index
    )

    partials = empty_weight_partials(dw, db, problem.N * slices)
    sequence_backward_kernel[(problem.N * slices * cdiv(problem.C, channels),)](
        aligned_view_of(x), aligned_view_of(dy, vector), aligned_view_of(w, 4), bias,
        aligned_view_of(dx), partials, problem.W, problem.Q // vector, slices,
        SHAPE=shape, SILU=problem.activation == "silu", num_warps=2 if channels == widest else 1,
    )  # fmt: skip
    add_slices(partials, dw, db)
