"""The 2-D Fourier transform of T x T tiles: both passes, and the padding, in one kernel.

Write c and s for a sum weighted by cosines and by sines. The first letter is for the height, and
the second for the width. Four real sums give the two complex values at (u, +v) and (u, -v):

    X(u, +v) = (cc - ss) + i (sc + cs)          X(u, -v) = (cc + ss) + i (sc - cs)

These twiddle factors are cos + i sin, the conjugates of the lesson's. The inverse undoes either.
A real tile's values at -u are the conjugates of these, so T*T/2 frequencies say everything.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Pair, Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import TensorView, varying, view_of
from triton_conv.kernels.common.launching import compiles_for_mma_sync
from triton_conv.kernels.common.marks import size_from
from triton_conv.kernels.common.scaling import magnitude, scales_for, three_mmas
from triton_conv.kernels.fft.dft import (
    PLANE_EXPONENT,
    dft_matrices,
    load_dft,
    plain_parts,
    transposed_planes,
    within_tile,
)
from triton_conv.kernels.fft.spectrum import (
    Planes,
    TileTable,
    empty_spectrum,
    input_channels,
    locate_plane,
    offset_2d,
    row_words,
    store_for_planes,
    tile_table,
)
from triton_conv.kernels.fft.tiling import Tiling


@triton.jit
def interleave(re: tl.tensor, im: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Make [v * u, PLANES * 2] of two [PLANES * v, u] blocks, and undo each plane's scale."""
    PLANES: tl.constexpr = scale.shape[0]
    F: tl.constexpr = re.numel // PLANES
    block = tl.join(re, im).reshape(PLANES, F, 2) * scale[:, None, None]
    return block.permute(1, 0, 2).reshape(F, PLANES * 2)


class Sampling(NamedTuple):
    """Which samples make a tile, at compile time. Each field has the rows, then the columns."""

    step: Pair  # tile (i, j) starts at (i, j) * step - padding
    padding: Pair
    spacing: Pair  # at which its samples are placed in the tile: a weight's dilation
    size: Pair  # the samples to read. The rest of the tile is zero


@triton.jit
def forward_kernel(
    source: TensorView, image_size: tl.tuple, planes: Planes,
    spectrum_ptr: tl.tensor, dft_ptr: tl.tensor,
    sizes: TileTable, gains_ptr: tl.tensor,  # for the guard: of an input, and of a weight
    SAMPLING: tl.constexpr, T: tl.constexpr, PLANES: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = SAMPLING.size[0]
    COLUMNS: tl.constexpr = SAMPLING.size[1]
    H, W = image_size
    # A program takes a few planes and a block of v, as many as its registers can hold.
    v_blocks: tl.constexpr = T // 2 // BLOCK_V
    first_plane = tl.program_id(0) // v_blocks * PLANES
    first_v = tl.program_id(0) % v_blocks * BLOCK_V
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    u, v = tl.arange(0, T // 2), first_v + tl.arange(0, BLOCK_V)
    cos_w, sin_w = load_dft(dft_ptr, column[:, None] * SAMPLING.spacing[1], v[None, :], T)

    plane, strides = first_plane + tl.arange(0, PLANES)[:, None, None], source.strides
    n, c, i, j = locate_plane(plane, planes)
    top = i * SAMPLING.step[0] - SAMPLING.padding[0]
    left = j * SAMPLING.step[1] - SAMPLING.padding[1]
    corners = source.ptr + offset_2d(n, strides[0], c, strides[1])
    corners += offset_2d(top, strides[2], left, strides[3])  # [PLANES, 1, 1]
    samples = offset_2d(row[None, :, None], strides[2], column[None, None, :], strides[3])
    h, w = top + row[None, :, None], left + column[None, None, :]
    inside = ((plane < planes.count) & (h >= 0) & (h < H)) & ((w >= 0) & (w < W))
    tiles = tl.load(corners + samples, mask=inside, other=0.0)  # [PLANES, ROWS, COLUMNS]

    # Each plane is scaled into fp16's range, and back at the end. This maximum skips a NaN, which
    # does no harm: the MMAs carry it on to the inverse.
    amax = magnitude(tl.max(tl.max(tl.abs(tiles), 1), 1))  # [PLANES]
    shrink, scale = scales_for(amax, PLANE_EXPONENT)
    own = first_plane + tl.arange(0, PLANES)
    if sizes.ptr is not None:
        mean = tl.sum(tl.sum(tl.abs(tiles), 1), 1) * (1 / (ROWS * COLUMNS))
        size = size_from(mean, amax.to(tl.float32, bitcast=True))
        is_first = first_v + 0 * own == 0  # of this plane's programs. `0 * own` makes it a block
        store_for_planes(sizes, planes, own, size, (own < planes.count) & is_first)
    lines = plain_parts((tiles * shrink[:, None, None]).reshape(PLANES * ROWS, COLUMNS))

    # Along the width: [PLANES * ROWS, COLUMNS] @ [COLUMNS, v].
    by_cos = transposed_planes(three_mmas(lines, cos_w), PLANES)
    by_sin = transposed_planes(three_mmas(lines, sin_w), PLANES)

    # Along the height: [PLANES * v, ROWS] @ [ROWS, u].
    cos_h, sin_h = load_dft(dft_ptr, row[:, None] * SAMPLING.spacing[0], u[None, :], T)
    cc, sc = three_mmas(by_cos, cos_h), three_mmas(by_cos, sin_h)
    cs, ss = three_mmas(by_sin, cos_h), three_mmas(by_sin, sin_h)

    # The stores need no mask, since rows are padded to a multiple of any PLANES.
    frequency = first_v * (T // 2) + tl.arange(0, BLOCK_V * T // 2)[:, None]
    word = first_plane * 2 + tl.arange(0, PLANES * 2)[None, :]
    plus = spectrum_ptr + frequency * row_words(planes.count) + word
    tl.store(plus, interleave(cc - ss, sc + cs, scale))
    tl.store(plus + T * T // 4 * row_words(planes.count), interleave(cc + ss, sc - cs, scale))
    if gains_ptr is not None:  # the larger of the two squared magnitudes, at (u, +v) and at (u, -v)
        squares = cc * cc + ss * ss + sc * sc + cs * cs + 2 * tl.abs(sc * cs - cc * ss)
        largest = tl.max(tl.max(magnitude(squares), 1).reshape(PLANES, BLOCK_V), 1)
        gain = tl.sqrt(largest.to(tl.float32, bitcast=True)) * scale
        gains_ptr += own.to(tl.int64) * v_blocks + first_v // BLOCK_V  # [planes, blocks of v]
        tl.store(gains_ptr, gain, mask=own < planes.count)


def block_of_v(T: int, area: int) -> int:
    """Return BLOCK_V for planes of so many samples. A small filter is cheap to read twice."""
    return 16 if T == 128 or (T == 64 and area <= 32 * 32) else T // 2


def filter_block(problem: Problem) -> Pair:
    return max(next_power_of_2(problem.R), 16), max(next_power_of_2(problem.S), 16)


def gains_shape(problem: Problem, T: int) -> tuple[int, int, int]:
    """Return the shape of the gains. Each program records the gain at its own frequencies."""
    rows, columns = filter_block(problem)
    return problem.K, problem.C // problem.groups, T // 2 // block_of_v(T, rows * columns)


def transform_planes(
    source: TensorView, image_size: Pair, planes: Planes, sampling: Sampling, T: int,
    sizes: Tensor | None = None, gains: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return the spectrum of these planes."""
    rows, columns = sampling.size
    spectrum, block_v = empty_spectrum(source.ptr, planes.count, T), block_of_v(T, rows * columns)
    # Four planes fill a 32-byte sector of memory at each frequency; fewer write much more slowly.
    together = min(4, 128 * 128 // (rows * columns))
    if T == 64 and block_v == 16:  # half the frequencies leave room for wider stores
        together = 8
    # Two warpgroups need 128 rows. With fewer they share the 16 columns, and the assembler of
    # Triton 3.6 gets the addresses of such narrow MMAs wrong.
    warps = 8 if (T == 128 or rows * columns > 32 * 32) and together * rows >= 128 else 4
    # Under this cap, two programs of 8 warps share an SM. With `mma.sync`, the kernel would spill.
    registers = 128 if (T, warps) == (64, 8) and not compiles_for_mma_sync() else None
    forward_kernel[(cdiv(planes.count, together) * (T // 2 // block_v),)](
        source, image_size, planes, spectrum, dft_matrices(T, spectrum.device),
        tile_table(sizes), gains, SAMPLING=sampling, T=T, PLANES=together, BLOCK_V=block_v,
        num_warps=warps, maxnreg=registers,
    )  # fmt: skip
    return spectrum


def input_spectrum(
    x: Tensor, problem: Problem, tiling: Tiling, tiles: range, sizes: Tensor | None
) -> Tensor:
    T, step = tiling.T, (tiling.kept[0] * problem.stride[0], tiling.kept[1] * problem.stride[1])
    first, count = varying(tiles.start, len(tiles) * x.shape[1])
    planes = Planes(first, count, input_channels(x.shape[1], problem), varying(*tiling.grid))
    # A stride may leave the last rows in no window. Unread, their values cannot add to the errors.
    H = min(problem.H, (problem.P - 1) * problem.stride[0] + problem.reach[0] - problem.padding[0])
    W = min(problem.W, (problem.Q - 1) * problem.stride[1] + problem.reach[1] - problem.padding[1])
    sampling = Sampling(step, problem.padding, spacing=(1, 1), size=(T, T))
    return transform_planes(view_of(x), varying(H, W), planes, sampling, T, sizes=sizes)


def weight_spectrum(w: Tensor, problem: Problem, T: int, gains: Tensor | None = None) -> Tensor:
    """Transform the weight, as K images of one tile each. The zeros around it are not read."""
    first, count = varying(0, len(w) * w.shape[1])
    planes = Planes(first, count, input_channels(w.shape[1], problem), grid=(1, 1))
    sampling = Sampling((0, 0), (0, 0), within_tile(problem.dilation, T), filter_block(problem))
    source, size = TensorView(w, w.stride()), (problem.R, problem.S)
    return transform_planes(source, size, planes, sampling, T, gains=gains)
