"""The inverse transform: both passes, the crop and the bias in one kernel.

It is the forward transform transposed, times 2 / T**2, and is evaluated only at the outputs that
are kept. A stride just spaces those positions out. With the four real sums of forward.py stacked
into one T x T matrix, each pass is a single GEMM with the stacked cosines and sines.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Pair, Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import TensorView, varying, view_of
from triton_conv.kernels.common.epilogue import Output, add_bias
from triton_conv.kernels.common.scaling import INFINITY, magnitude, scales_for, three_mmas
from triton_conv.kernels.fft.dft import (
    PLANE_EXPONENT,
    dft_matrices,
    load_stacked_dft,
    plain_parts,
    transposed_planes,
    within_tile,
)
from triton_conv.kernels.fft.direct_sum import DirectSum, direct_sum_of, sum_directly
from triton_conv.kernels.fft.spectrum import (
    Planes,
    TileTable,
    in_cells,
    locate_plane,
    offset_2d,
    row_words,
    store_for_planes,
    tile_table,
)
from triton_conv.kernels.fft.tiling import Tiling


class InverseTile(NamedTuple):
    """What a program of the inverse takes, at compile time."""

    T: int
    planes: int
    vector: int  # see `load_planes`
    kept: Pair  # the outputs of one tile
    block: Pair  # the same, rounded up to powers of two
    stride: Pair


@triton.jit
def load_planes(
    spectrum_ptr: tl.tensor, first_plane: tl.tensor, planes: tl.tensor,
    T: tl.constexpr, PLANES: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [v * u, PLANES, 2]. Rows are padded to a multiple of any PLANES, so it needs no mask.

    The result is that of a plain load, and the permutation is only for speed. It gives each thread
    VECTOR neighbours in v, which the thread can later write to shared memory in one wide store.
    """
    VECTORS: tl.constexpr = T // 2 // VECTOR
    index = tl.arange(0, T * T // 4)[:, None]  # in [VECTOR, VECTORS, u]
    v, u = index // (T // 2) % VECTORS * VECTOR + index // (T // 2 * VECTORS), index % (T // 2)
    word = first_plane * 2 + tl.arange(0, PLANES * 2)[None, :]
    block = tl.load(spectrum_ptr + in_cells(v * (T // 2) + u, word, planes))
    block = block.reshape(VECTOR, VECTORS, T // 2, PLANES, 2).permute(1, 0, 2, 3, 4)
    return block.reshape(T * T // 4, PLANES, 2)


@triton.jit
def stack_sums(plus: tl.tensor, minus: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return [PLANES * T, T]. Each plane is twice the matrix [[cc, sc], [cs, ss]] of [v, u] blocks.

    Adding and subtracting X(u, +v) and X(u, -v) gives those four sums back: see forward.py.
    """
    cc, sc = tl.split(plus + minus)
    minus_ss, cs = tl.split(plus - minus)
    sums = tl.join(tl.join(cc, sc), tl.join(cs, -minus_ss))  # [v * u, PLANES, column, row]
    sums = sums.reshape(T // 2, T // 2, plus.shape[1], 2, 2).permute(2, 4, 0, 3, 1)
    return sums.reshape(plus.shape[1] * T, T)


@triton.jit
def inverse_kernel(
    spectrum_ptr: tl.tensor, dft_ptr: tl.tensor, planes: Planes,
    y: TensorView, bias_ptr: tl.tensor, output_size: tl.tuple,
    operands: DirectSum, levels: TileTable,  # the first without the guard, the second with it
    TILE: tl.constexpr, SHAPE: tl.constexpr,  # SHAPE is None under the guard
) -> None:  # fmt: skip
    T: tl.constexpr = TILE.T
    PLANES: tl.constexpr = TILE.planes
    GUARDED: tl.constexpr = SHAPE is None
    P, Q = output_size
    row, column = tl.arange(0, TILE.block[0]), tl.arange(0, TILE.block[1])
    first_plane, half = tl.program_id(0) * PLANES, T * T // 4 * row_words(planes.count)
    plus = load_planes(spectrum_ptr, first_plane, planes.count, T, PLANES, TILE.vector)
    minus = load_planes(spectrum_ptr + half, first_plane, planes.count, T, PLANES, TILE.vector)
    amax = tl.max(tl.max(tl.maximum(magnitude(plus), magnitude(minus)), 2), 0)  # [PLANES]

    plane, strides = first_plane + tl.arange(0, PLANES), y.strides
    n, k, i, j = locate_plane(tl.minimum(plane, planes.count - 1)[:, None, None], planes)
    top, left = i * TILE.kept[0], j * TILE.kept[1]
    rows = tl.where(plane[:, None, None] < planes.count, tl.minimum(P - top, TILE.kept[0]), 0)
    columns = tl.minimum(Q - left, TILE.kept[1])
    corner = offset_2d(n, strides[0], k, strides[1]) + offset_2d(top, strides[2], left, strides[3])
    y_ptr = y.ptr + corner  # [PLANES, 1, 1]

    # An inf or a NaN in an operand, or an overflow on the way, shows in the plane's amax. It has
    # spread over the whole tile, so these outputs need the direct sum.
    if not GUARDED and tl.max(tl.where(plane < planes.count, amax, 0)) >= INFINITY:
        for first in range(0, TILE.kept[0], 4):
            down, across = first + tl.arange(0, 4)[None, :, None], column[None, None, :]
            kept = (down < rows) & (across < columns)
            sums = sum_directly(operands, n, k, (top + down, left + across), kept, SHAPE)
            sums = add_bias(sums, bias_ptr, k, None)
            tl.store(y_ptr + offset_2d(down, strides[2], across, strides[3]), sums, mask=kept)
        return

    shrink, scale = scales_for(amax, PLANE_EXPONENT)
    plus, minus = plus * shrink[None, :, None], minus * shrink[None, :, None]
    if GUARDED:  # the root mean square of all T x T outputs, by Parseval's theorem
        squares = tl.sum(tl.sum(plus * plus + minus * minus, 2), 0)
        level = tl.sqrt(2 * squares) * (1 / T**2) * scale
        store_for_planes(levels, planes, plane, level, plane < planes.count)
    sums = plain_parts(stack_sums(plus, minus, T))
    # Along the height: [PLANES * T, T] @ [T, ROWS].
    lines = three_mmas(sums, load_stacked_dft(dft_ptr, row[None, :] * TILE.stride[0], T))
    lines = transposed_planes(lines, PLANES)
    if T == 128:  # some GPUs lack the shared memory for loading the next matrix any sooner
        tl.debug_barrier()
    # Along the width: [PLANES * ROWS, T] @ [T, COLUMNS].
    outputs = three_mmas(lines, load_stacked_dft(dft_ptr, column[None, :] * TILE.stride[1], T))

    outputs = outputs.reshape(PLANES, row.numel, column.numel) * (2 / T**2) * scale[:, None, None]
    p, q = row[None, :, None], column[None, None, :]
    y_ptr += offset_2d(p, strides[2], q, strides[3])
    tl.store(y_ptr, add_bias(outputs, bias_ptr, k, None), mask=(p < rows) & (q < columns))


def write_output(
    spectrum: Tensor, x: Tensor, w: Tensor, out: Output, problem: Problem,
    tiling: Tiling, tiles: range, levels: Tensor | None,
) -> None:  # fmt: skip
    """Write these tiles of `out.y`. With no `levels` there is no guard to mend inf and NaN."""
    (_, K, P, Q), T = out.y.shape, tiling.T
    rows, columns = (max(next_power_of_2(kept), 16) for kept in tiling.kept)
    if T == 128:  # two warpgroups must not share 16 columns: see `transform_planes`
        columns = max(columns, 32)
    stride = within_tile(problem.stride, T)
    tile = InverseTile(
        T, planes=128 // T, vector=4 if T == 32 else 8,  # the planes make 128 rows of an MMA
        kept=tiling.kept, block=(rows, columns), stride=stride,
    )  # fmt: skip
    first, count = varying(tiles.start, len(tiles) * K)
    planes = Planes(first, count, tl.constexpr(K), varying(*tiling.grid))
    operands, shape = direct_sum_of(x, w, problem) if levels is None else (None, None)
    inverse_kernel[(cdiv(planes.count, tile.planes),)](
        spectrum, dft_matrices(T, spectrum.device), planes, view_of(out.y), out.bias,
        varying(P, Q), operands, tile_table(levels), TILE=tile, SHAPE=shape,
        num_warps=8 if T == 128 else 4, maxnreg=80 if T == 32 else None,
    )  # fmt: skip
