"""The 2-D Fourier transform of T x T tiles: both passes, and the padding, in one kernel.

Write c and s for a sum weighted by cosines and by sines, first along the height, then along the
width. Four real sums give the two complex values at frequencies (u, +v) and (u, -v):

    X(u, +v) = (cc - ss) + i (sc + cs)          X(u, -v) = (cc + ss) + i (sc - cs)

A real tile's values at -u are the conjugates of these, so T*T/2 frequencies say everything.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Pair, Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.floats import magnitude, scales, three_products
from triton_conv.kernels.common.launching import Varying, compiles_for_mma_sync, strides_of, varying
from triton_conv.kernels.common.statistics import size_from
from triton_conv.kernels.fft.halves import PLANE_EXPONENT, halves, turn
from triton_conv.kernels.fft.spectrum import (
    empty_spectrum,
    input_channels,
    locate,
    offset,
    row_words,
)
from triton_conv.kernels.fft.tiling import Tiling
from triton_conv.kernels.fft.waves import load_waves, wave_table, within_tile


@triton.jit
def interleave(re: tl.tensor, im: tl.tensor, grow: tl.tensor) -> tl.tensor:
    """Two [PLANES * v, u] blocks -> [v * u, PLANES * 2], each plane back at its true scale."""
    PLANES: tl.constexpr = grow.shape[0]
    F: tl.constexpr = re.numel // PLANES
    block = tl.join(re, im).reshape(PLANES, F, 2) * grow[:, None, None]
    return block.permute(1, 0, 2).reshape(F, PLANES * 2)


@triton.jit(do_not_specialize=["first_tile", "planes"])
def forward_kernel(
    source_ptr: tl.tensor, spectrum_ptr: tl.tensor, waves_ptr: tl.tensor,
    strides: tl.tuple, H: tl.tensor, W: tl.tensor, C: tl.tensor,
    grid: tl.tuple, first_tile: tl.tensor, planes: tl.tensor,
    sizes_ptr: tl.tensor, sizes_stride: tl.tensor,  # [tiles, C], if the guard wants them
    gains_ptr: tl.tensor,  # the same for a weight: [planes, blocks of v]
    STEP: tl.constexpr, PADDING: tl.constexpr,  # tile (i, j) starts at (i, j) * STEP - PADDING
    SPACING: tl.constexpr,  # between the samples within a tile: a weight's dilation
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,  # samples to read; the rest of the tile is zero
    T: tl.constexpr, PLANES: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes a few planes and a block of v, as many as its registers can hold.
    v_blocks: tl.constexpr = T // 2 // BLOCK_V
    first_plane = tl.program_id(0) // v_blocks * PLANES
    first_v = tl.program_id(0) % v_blocks * BLOCK_V
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    u, v = tl.arange(0, T // 2), first_v + tl.arange(0, BLOCK_V)
    cos_w, sin_w = load_waves(waves_ptr, column[:, None] * SPACING[1], v[None, :], T)

    plane = first_plane + tl.arange(0, PLANES)[:, None, None]
    n, c, i, j = locate(plane, first_tile, grid, C)
    top, left = i * STEP[0] - PADDING[0], j * STEP[1] - PADDING[1]
    corners = source_ptr + offset(n, strides[0], c, strides[1])
    corners += offset(top, strides[2], left, strides[3])  # [PLANES, 1, 1]
    samples = offset(row[None, :, None], strides[2], column[None, None, :], strides[3])
    h, w = top + row[None, :, None], left + column[None, None, :]
    inside = ((plane < planes) & (h >= 0) & (h < H)) & ((w >= 0) & (w < W))
    tiles = tl.load(corners + samples, mask=inside, other=0.0)  # [PLANES, ROWS, COLUMNS]

    # This maximum skips a NaN, which does no harm: the products carry it on to the inverse.
    peak = magnitude(tl.max(tl.max(tl.abs(tiles), 1), 1))  # [PLANES]
    shrink, grow = scales(peak, PLANE_EXPONENT)
    own = first_plane + tl.arange(0, PLANES)
    if sizes_ptr is not None:
        mean = tl.sum(tl.sum(tl.abs(tiles), 1), 1) * (1 / (ROWS * COLUMNS))
        sizes_ptr += (first_tile + own // C).to(tl.int64) * sizes_stride + own % C
        size = size_from(mean, peak.to(tl.float32, bitcast=True))
        tl.store(sizes_ptr, size, mask=(own < planes) & (first_v + 0 * own == 0))
    lines = halves((tiles * shrink[:, None, None]).reshape(PLANES * ROWS, COLUMNS))

    # Along the width: [PLANES * ROWS, COLUMNS] @ [COLUMNS, v].
    by_cos, by_sin = (
        turn(three_products(lines, cos_w), PLANES),
        turn(three_products(lines, sin_w), PLANES),
    )

    # Along the height: [PLANES * v, ROWS] @ [ROWS, u].
    cos_h, sin_h = load_waves(waves_ptr, row[:, None] * SPACING[0], u[None, :], T)
    cc, sc = three_products(by_cos, cos_h), three_products(by_cos, sin_h)
    cs, ss = three_products(by_sin, cos_h), three_products(by_sin, sin_h)

    # The stores need no mask, since rows are padded to a multiple of any PLANES.
    frequency = first_v * (T // 2) + tl.arange(0, BLOCK_V * T // 2)[:, None]
    word = first_plane * 2 + tl.arange(0, PLANES * 2)[None, :]
    plus = spectrum_ptr + frequency * row_words(planes) + word
    tl.store(plus, interleave(cc - ss, sc + cs, grow))
    tl.store(plus + T * T // 4 * row_words(planes), interleave(cc + ss, sc - cs, grow))
    if gains_ptr is not None:  # the larger of the two squared magnitudes, at (u, +v) and at (u, -v)
        squares = cc * cc + ss * ss + sc * sc + cs * cs + 2 * tl.abs(sc * cs - cc * ss)
        largest = tl.max(tl.max(magnitude(squares), 1).reshape(PLANES, BLOCK_V), 1)
        gain = tl.sqrt(largest.to(tl.float32, bitcast=True)) * grow
        tl.store(gains_ptr + own.to(tl.int64) * v_blocks + first_v // BLOCK_V, gain, own < planes)


def block_of_v(T: int, area: int) -> int:
    """For planes of which so many samples are read. A small filter is cheap to read twice."""
    return 16 if T == 128 or (T == 64 and area <= 32 * 32) else T // 2


def filter_block(problem: Problem) -> Pair:
    return max(next_power_of_2(problem.R), 16), max(next_power_of_2(problem.S), 16)


def gains_shape(problem: Problem, T: int) -> tuple[int, int, int]:
    """Each program that transforms a filter notes the gain at its own frequencies."""
    rows, columns = filter_block(problem)
    return problem.K, problem.C // problem.groups, T // 2 // block_of_v(T, rows * columns)


def transform(
    source: torch.Tensor, shape: tuple[Any, ...], T: int, tiles: range,
    step: Pair, padding: Pair, spacing: Pair, size: Pair,
    sizes: torch.Tensor | None = None, gains: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """The spectrum of these tiles. `shape` is the kernel's arguments from `strides` to `grid`."""
    planes, area = len(tiles) * source.shape[1], size[0] * size[1]
    spectrum = empty_spectrum(source, planes, T)
    # Four planes fill a 32-byte sector of memory at each frequency; fewer write much more slowly.
    together = min(4, 128 * 128 // area)
    block_v = block_of_v(T, area)
    if T == 64 and block_v == 16:  # half the frequencies leave room for wider stores
        together = 8
    # Two warpgroups need 128 rows. With fewer they share the 16 columns, and the assembler of
    # Triton 3.6 gets the addresses of such narrow products wrong.
    warps = 8 if (T == 128 or area > 32 * 32) and together * size[0] >= 128 else 4
    # Under this cap, two programs of 8 warps share an SM. With `mma.sync`, the kernel would spill.
    registers = 128 if (T, warps) == (64, 8) and not compiles_for_mma_sync() else None
    forward_kernel[(cdiv(planes, together) * (T // 2 // block_v),)](
        source, spectrum, wave_table(T, source.device), *shape, tiles.start, planes,
        sizes, None if sizes is None else Varying(sizes.stride(0)), gains,
        STEP=step, PADDING=padding, SPACING=spacing, ROWS=size[0], COLUMNS=size[1],
        T=T, PLANES=together, BLOCK_V=block_v, num_warps=warps, maxnreg=registers,
    )  # fmt: skip
    return spectrum


def input_spectrum(
    x: torch.Tensor, problem: Problem, tiling: Tiling, tiles: range, sizes: torch.Tensor | None
) -> torch.Tensor:
    T, step = tiling.T, (tiling.kept[0] * problem.stride[0], tiling.kept[1] * problem.stride[1])
    C = input_channels(x.shape[1], problem)
    # A stride may leave the last rows in no window. Unread, their values cannot add to the errors.
    H = min(problem.H, (problem.P - 1) * problem.stride[0] + problem.reach[0] - problem.padding[0])
    W = min(problem.W, (problem.Q - 1) * problem.stride[1] + problem.reach[1] - problem.padding[1])
    shape = strides_of(x), *varying(H, W), C, varying(*tiling.grid)
    return transform(x, shape, T, tiles, step, problem.padding, (1, 1), (T, T), sizes=sizes)


def weight_spectrum(
    w: torch.Tensor, problem: Problem, T: int, gains: torch.Tensor | None = None
) -> torch.Tensor:
    """A weight is K images of one tile each. Only the filter is read, not the zeros around it."""
    shape = w.stride(), problem.R, problem.S, input_channels(w.shape[1], problem), (1, 1)
    spacing, size = within_tile(problem.dilation, T), filter_block(problem)
    return transform(w, shape, T, range(len(w)), (0, 0), (0, 0), spacing, size, gains=gains)
