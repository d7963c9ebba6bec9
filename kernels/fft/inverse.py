"""The inverse transform: both passes, the crop and the bias in one kernel.

It is the forward transform transposed, times 2 / T**2, and is evaluated only at the outputs that
are kept. A stride just spaces those positions out. With the four real sums of forward.py stacked
into one T x T matrix, each pass is a single product with the stacked cosines and sines.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.fallback import sum_directly
from triton_conv.kernels.common.floats import INFINITY, magnitude, scales, three_products
from triton_conv.kernels.common.launching import Varying, strides_of, varying
from triton_conv.kernels.fft.halves import PLANE_EXPONENT, halves, turn
from triton_conv.kernels.fft.spectrum import in_cells, locate, offset, row_words
from triton_conv.kernels.fft.tiling import Tiling
from triton_conv.kernels.fft.waves import load_stacked_waves, wave_table, within_tile

# By T: planes, the `RUN` of `load_planes`, warps, and a cap on registers.
SETTINGS = {32: (4, 4, 4, 80), 64: (2, 8, 4, None), 128: (1, 8, 8, None)}


@triton.jit
def load_planes(
    spectrum_ptr: tl.tensor, first_plane: tl.tensor, planes: tl.tensor,
    T: tl.constexpr, PLANES: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[v * u, PLANES, 2]. It needs no mask, since rows are padded to a multiple of any PLANES.

    The outermost axis of a load stays within a thread. We put RUN neighbours in v there, so that
    the thread can later hand them to shared memory in one wide store.
    """
    RUNS: tl.constexpr = T // 2 // RUN
    index = tl.arange(0, T * T // 4)[:, None]  # in [RUN, RUNS, u]
    v, u = index // (T // 2) % RUNS * RUN + index // (T // 2 * RUNS), index % (T // 2)
    word = first_plane * 2 + tl.arange(0, PLANES * 2)[None, :]
    block = tl.load(spectrum_ptr + in_cells(v * (T // 2) + u, word, planes))
    block = block.reshape(RUN, RUNS, T // 2, PLANES, 2).permute(1, 0, 2, 3, 4)
    return block.reshape(T * T // 4, PLANES, 2)


@triton.jit
def stack_sums(plus: tl.tensor, minus: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[PLANES * T, T]. Each plane is the matrix [[cc, sc], [cs, ss]], of blocks that are [v, u]."""
    cc, sc = tl.split(plus + minus)
    minus_ss, cs = tl.split(plus - minus)
    sums = tl.join(tl.join(cc, sc), tl.join(cs, -minus_ss))  # [v * u, PLANES, column, row]
    sums = sums.reshape(T // 2, T // 2, plus.shape[1], 2, 2).permute(2, 4, 0, 3, 1)
    return sums.reshape(plus.shape[1] * T, T)


@triton.jit(do_not_specialize=["P", "Q", "first_tile", "planes"])
def inverse_kernel(
    spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    waves_ptr: tl.tensor, originals: tl.tuple,
    levels_ptr: tl.tensor, levels_stride: tl.tensor,  # [tiles, K], if the guard wants them
    strides: tl.tuple, P: tl.tensor, Q: tl.tensor,
    grid: tl.tuple, first_tile: tl.tensor, planes: tl.tensor, K: tl.constexpr,
    KEPT_ROWS: tl.constexpr, KEPT_COLUMNS: tl.constexpr, STRIDE: tl.constexpr,
    T: tl.constexpr, PLANES: tl.constexpr, RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLUMNS)
    first_plane, half = tl.program_id(0) * PLANES, T * T // 4 * row_words(planes)
    plus = load_planes(spectrum_ptr, first_plane, planes, T, PLANES, RUN)
    minus = load_planes(spectrum_ptr + half, first_plane, planes, T, PLANES, RUN)
    peak = tl.max(tl.max(tl.maximum(magnitude(plus), magnitude(minus)), 2), 0)  # [PLANES]

    plane = first_plane + tl.arange(0, PLANES)
    n, k, i, j = locate(tl.minimum(plane, planes - 1)[:, None, None], first_tile, grid, K)
    top, left = i * KEPT_ROWS, j * KEPT_COLUMNS
    rows = tl.where(plane[:, None, None] < planes, tl.minimum(P - top, KEPT_ROWS), 0)
    columns = tl.minimum(Q - left, KEPT_COLUMNS)
    y_ptr += offset(n, strides[0], k, strides[1]) + offset(top, strides[2], left, strides[3])

    # An inf or a NaN in an operand, or an overflow on the way, shows in the plane's peak. It has
    # spread over the whole tile, so these outputs need the direct sum.
    if originals is not None and tl.max(tl.where(plane < planes, peak, 0)) >= INFINITY:
        for first in range(0, KEPT_ROWS, 4):
            down, across = first + tl.arange(0, 4)[None, :, None], column[None, None, :]
            kept = (down < rows) & (across < columns)
            sums = sum_directly(originals, n, k, (top + down, left + across), kept)
            sums = add_bias(sums, bias_ptr, k, None)
            tl.store(y_ptr + offset(down, strides[2], across, strides[3]), sums, mask=kept)
        return

    shrink, grow = scales(peak, PLANE_EXPONENT)
    plus, minus = plus * shrink[None, :, None], minus * shrink[None, :, None]
    if levels_ptr is not None:  # the root mean square of all T x T outputs, by Parseval's theorem
        squares = tl.sum(tl.sum(plus * plus + minus * minus, 2), 0)
        levels_ptr += (first_tile + plane // K).to(tl.int64) * levels_stride + plane % K
        tl.store(levels_ptr, tl.sqrt(2 * squares) * (1 / T**2) * grow, mask=plane < planes)
    sums = halves(stack_sums(plus, minus, T))
    # Along the height: [PLANES * T, T] @ [T, ROWS].
    lines = turn(
        three_products(sums, load_stacked_waves(waves_ptr, row[None, :] * STRIDE[0], T)), PLANES
    )
    if T == 128:  # some GPUs lack the shared memory for loading the next waves any sooner
        tl.debug_barrier()
    # Along the width: [PLANES * ROWS, T] @ [T, COLUMNS].
    y = three_products(lines, load_stacked_waves(waves_ptr, column[None, :] * STRIDE[1], T))

    y = y.reshape(PLANES, BLOCK_ROWS, BLOCK_COLUMNS) * (2 / T**2) * grow[:, None, None]
    p, q = row[None, :, None], column[None, None, :]
    y_ptr += offset(p, strides[2], q, strides[3])
    tl.store(y_ptr, add_bias(y, bias_ptr, k, None), mask=(p < rows) & (q < columns))


def write_output(
    spectrum: torch.Tensor, originals: tuple[Any, ...] | None, bias: torch.Tensor | None,
    y: torch.Tensor, problem: Problem, tiling: Tiling, tiles: range, levels: torch.Tensor | None,
) -> None:  # fmt: skip
    """Write these tiles of `y`, from their spectrum. Where that is not finite, sum directly."""
    (_, K, P, Q), T = y.shape, tiling.T
    planes, (together, run, warps, registers) = len(tiles) * K, SETTINGS[T]
    rows, columns = (max(next_power_of_2(kept), 16) for kept in tiling.kept)
    if warps == 8:  # two warpgroups must not share 16 columns: see `transform` in forward.py
        columns = max(columns, 32)
    inverse_kernel[(cdiv(planes, together),)](
        spectrum, bias, y, wave_table(T, y.device), originals,
        levels, None if levels is None else Varying(levels.stride(0)),
        strides_of(y), P, Q, varying(*tiling.grid), tiles.start, planes,
        K=K, KEPT_ROWS=tiling.kept[0], KEPT_COLUMNS=tiling.kept[1],
        STRIDE=within_tile(problem.stride, T), T=T, PLANES=together, RUN=run,
        BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, num_warps=warps, maxnreg=registers,
    )  # fmt: skip
