"""How a spectrum lies in memory, and where its planes lie in an image.

A *plane* is one channel of one tile. A spectrum is [frequency, plane, real or imaginary], so that
the GEMM over channels reads whole rows. First come all (u, +v), then (u, -v); u runs fastest.
A *word* is one fp32 value, so a plane takes two words of each row.

The inverse reads only a few planes of each row, and would use little of each cache line. So the
output's spectrum lies in *cells* that fill one line: four frequencies of four planes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import Varying
from triton_conv.kernels.common.indexing import unsigned
from triton_conv.kernels.common.workarounds import loop_bound
from triton_conv.kernels.fft.tiling import PLANE_MULTIPLE, padded_planes

ROW_PLANES = tl.constexpr(PLANE_MULTIPLE)
CELL_ROWS, CELL_WORDS = tl.constexpr(4), tl.constexpr(8)  # frequencies, and words of each


def empty_spectrum(like: torch.Tensor, planes: int, T: int) -> torch.Tensor:
    return like.new_empty((T * T // 2, padded_planes(planes), 2))


def input_channels(count: int, problem: Problem) -> int:
    """Wrap a count of channels as a constant, unless the problem's channels vary, as wgrad's do."""
    return loop_bound(count) if isinstance(problem.C, Varying) else tl.constexpr(count)


@triton.jit
def row_words(planes: tl.tensor) -> tl.tensor:
    """Return the words from one frequency's row to the next."""
    return tl.cast((planes + ROW_PLANES - 1) // ROW_PLANES, tl.int64) * (2 * ROW_PLANES)


@triton.jit
def in_cells(frequency: tl.tensor, word: tl.tensor, planes: tl.tensor) -> tl.tensor:
    """Return the offset of a word of this frequency's row, in the output's spectrum."""
    frequency, word = unsigned(frequency), unsigned(word)
    down = (frequency // CELL_ROWS * CELL_ROWS).to(tl.int64) * row_words(planes)
    across = (word // CELL_WORDS).to(tl.int64) * (CELL_ROWS * CELL_WORDS)
    return down + across + (frequency % CELL_ROWS * CELL_WORDS + word % CELL_WORDS).to(tl.int64)


class Planes(NamedTuple):
    """The planes of one launch: all the channels of a range of the batch's tiles."""

    first_tile: tl.tensor
    count: tl.tensor
    channels: tl.tensor
    grid: tl.tuple  # tiles down and across one image
    end: None = None  # as in `ConvSizes`


class TileTable(NamedTuple):
    """Where the guard wants a value for each plane: [tiles, channels] of its `Statistics`."""

    ptr: tl.tensor  # None without the guard
    stride: tl.tensor


def tile_table(table: Tensor | None) -> TileTable:
    return TileTable(table, None if table is None else Varying(table.stride(0)))


@triton.jit
def store_for_planes(
    table: TileTable, planes: Planes, plane: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    row = (planes.first_tile + plane // planes.channels).to(tl.int64)
    tl.store(table.ptr + (row * table.stride + plane % planes.channels), values, mask=mask)


@triton.jit
def locate_plane(plane: tl.tensor, planes: Planes) -> tl.tuple:
    """Return a plane's image and channel, and its tile's row and column in that image's grid."""
    down, across = planes.grid
    tile = planes.first_tile + plane // planes.channels
    return tile // across // down, plane % planes.channels, tile // across % down, tile % across


@triton.jit
def offset_2d(a: tl.tensor, a_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor) -> tl.tensor:
    return a.to(tl.int64) * a_stride + b.to(tl.int64) * b_stride
