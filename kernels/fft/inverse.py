"""The inverse transform: both passes, the crop and the bias in one kernel.

It is the forward transform transposed, times 2 / T**2, and is evaluated only at the outputs that
are kept. A stride just spaces those positions out.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.fallback import originals_of, sum_directly
from triton_conv.kernels.common.floats import INFINITY, magnitude, scales
from triton_conv.kernels.common.launching import strides_of, varying
from triton_conv.kernels.fft.halves import PLANE_EXPONENT, dot_sum, halves, turn
from triton_conv.kernels.fft.spectrum import locate, offset, spectrum_pointers
from triton_conv.kernels.fft.tiling import Tiling
from triton_conv.kernels.fft.waves import load_waves, wave_table, within_tile
from triton_conv.problem import Problem, cdiv, next_power_of_2

# By T: planes, rows at a time, warps, and a cap on registers that lets six programs run at once.
SETTINGS = {32: (4, 32, 4, 80), 64: (2, 16, 2, None), 128: (1, 64, 8, None)}


@triton.jit
def separate(block: tl.tensor, T: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """[v * u, PLANES, 2] -> the real and the imaginary pair, each [PLANES * v, u]."""
    re, im = tl.split(block.permute(1, 0, 2).reshape(block.shape[1] * T // 2, T // 2, 2))
    return halves(re), halves(im)


@triton.jit(do_not_specialize=["P", "Q", "first_tile", "planes"])
def inverse_kernel(
    spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    waves_ptr: tl.tensor, originals: tl.tuple,
    strides: tl.tuple, P: tl.tensor, Q: tl.tensor,
    grid: tl.tuple, first_tile: tl.tensor, planes: tl.tensor, K: tl.constexpr,
    KEPT_ROWS: tl.constexpr, KEPT_COLUMNS: tl.constexpr, STRIDE: tl.constexpr,
    T: tl.constexpr, PLANES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    f, column = tl.arange(0, T // 2)[:, None], tl.arange(0, BLOCK_COLUMNS)
    first_plane = tl.program_id(0) * PLANES
    plus_ptrs, minus_ptrs = spectrum_pointers(
        spectrum_ptr, planes, first_plane, 0, T // 2, T, PLANES
    )
    plus = tl.load(plus_ptrs).reshape(T * T // 4, PLANES, 2)
    minus = tl.load(minus_ptrs).reshape(T * T // 4, PLANES, 2)
    peak = tl.max(tl.max(tl.maximum(magnitude(plus), magnitude(minus)), 2), 0)  # [PLANES]

    plane = first_plane + tl.arange(0, PLANES)
    n, k, i, j = locate(tl.minimum(plane, planes - 1)[:, None, None], first_tile, grid, K)
    top, left = i * KEPT_ROWS, j * KEPT_COLUMNS
    rows = tl.where(plane[:, None, None] < planes, tl.minimum(P - top, KEPT_ROWS), 0)
    columns = tl.minimum(Q - left, KEPT_COLUMNS)
    y_ptr += offset(n, strides[0], k, strides[1]) + offset(top, strides[2], left, strides[3])

    # An inf or a NaN in an operand, or an overflow on the way, shows in the plane's peak. It has
    # spread over the whole tile, so these outputs need the direct sum.
    if tl.max(tl.where(plane < planes, peak, 0)) >= INFINITY:
        for first in range(0, KEPT_ROWS, 4):
            down, across = first + tl.arange(0, 4)[None, :, None], column[None, None, :]
            kept = (down < rows) & (across < columns)
            sums = sum_directly(originals, n, k, (top + down, left + across), kept)
            sums = add_bias(sums, bias_ptr, k, None)
            tl.store(y_ptr + offset(down, strides[2], across, strides[3]), sums, mask=kept)
        return

    shrink, grow = scales(peak, PLANE_EXPONENT)
    plus, minus = plus * shrink[None, :, None], minus * shrink[None, :, None]
    cc, sc = separate(plus + minus, T)
    ss, cs = separate((plus - minus) * (2.0 * tl.arange(0, 2) - 1), T)  # minus the real part

    for first_row in tl.static_range(0, KEPT_ROWS, BLOCK_ROWS):
        # Along the height: [PLANES * v, u] @ [u, ROWS].
        row = first_row + tl.arange(0, BLOCK_ROWS)
        cos_h, sin_h = load_waves(waves_ptr, row[None, :] * STRIDE[0], f, T)
        by_cos = turn(dot_sum(cc, cos_h, sc, sin_h), PLANES)
        by_sin = turn(dot_sum(cs, cos_h, ss, sin_h), PLANES)

        # Along the width: [PLANES * ROWS, v] @ [v, COLUMNS].
        if first_row == 0:  # no sooner, or shared memory must hold both passes' operands at once
            cos_w, sin_w = load_waves(waves_ptr, column[None, :] * STRIDE[1], f, T)
        y = dot_sum(by_cos, cos_w, by_sin, sin_w).reshape(PLANES, BLOCK_ROWS, BLOCK_COLUMNS)
        y = add_bias(y * (2 / T**2) * grow[:, None, None], bias_ptr, k, None)
        p, q = row[None, :, None], column[None, None, :]
        tl.store(y_ptr + offset(p, strides[2], q, strides[3]), y, mask=(p < rows) & (q < columns))


def write_output(
    spectrum: torch.Tensor, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None,
    y: torch.Tensor, problem: Problem, tiling: Tiling, tiles: range,
) -> None:  # fmt: skip
    """Write these tiles of `y`, from their spectrum; where that is not finite, from `x` and `w`."""
    (_, K, P, Q), T = y.shape, tiling.T
    planes, (together, block_rows, warps, registers) = len(tiles) * K, SETTINGS[T]
    rows, columns = (max(next_power_of_2(kept), 16) for kept in tiling.kept)
    inverse_kernel[(cdiv(planes, together),)](
        spectrum, bias, y, wave_table(T, y.device), originals_of(x, w, problem),
        strides_of(y), P, Q, varying(*tiling.grid), tiles.start, planes,
        K=K, KEPT_ROWS=tiling.kept[0], KEPT_COLUMNS=tiling.kept[1],
        STRIDE=within_tile(problem.stride, T), T=T, PLANES=together,
        BLOCK_ROWS=min(block_rows, rows), BLOCK_COLUMNS=columns, num_warps=warps, maxnreg=registers,
    )  # fmt: skip
