"""How a spectrum lies in memory, and where its planes lie in an image.

A *plane* is one channel of one tile. A spectrum is [frequency, plane, real or imaginary], so that
the product over channels reads whole rows. First come all (u, +v), then (u, -v); u runs fastest.

The inverse reads only a few planes of each row, and would use little of each cache line. So the
output's spectrum lies in *cells* that fill one line: four frequencies of four planes.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.indices import unsigned
from triton_conv.kernels.common.launching import Varying, loop_bound
from triton_conv.kernels.fft.tiling import PLANE_MULTIPLE, padded_planes

ROW_PLANES = tl.constexpr(PLANE_MULTIPLE)
CELL_ROWS, CELL_WORDS = tl.constexpr(4), tl.constexpr(8)  # frequencies, and words of each


def empty_spectrum(like: torch.Tensor, planes: int, T: int) -> torch.Tensor:
    return like.new_empty((T * T // 2, padded_planes(planes), 2))


def input_channels(count: int, problem: Problem) -> int:
    """As a kernel's argument: a constant, unless the problem says that its channels vary."""
    return loop_bound(count) if isinstance(problem.C, Varying) else tl.constexpr(count)


@triton.jit
def row_words(planes: tl.tensor) -> tl.tensor:
    """From one frequency to the next."""
    return tl.cast((planes + ROW_PLANES - 1) // ROW_PLANES, tl.int64) * (2 * ROW_PLANES)


@triton.jit
def in_cells(frequency: tl.tensor, word: tl.tensor, planes: tl.tensor) -> tl.tensor:
    """The offset of a word of this frequency's row, in the output's spectrum."""
    frequency, word = unsigned(frequency), unsigned(word)
    down = (frequency // CELL_ROWS * CELL_ROWS).to(tl.int64) * row_words(planes)
    across = (word // CELL_WORDS).to(tl.int64) * (CELL_ROWS * CELL_WORDS)
    return down + across + (frequency % CELL_ROWS * CELL_WORDS + word % CELL_WORDS).to(tl.int64)


@triton.jit
def locate(
    plane: tl.tensor, first_tile: tl.tensor, grid: tl.tuple, C: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A plane's image and channel, and its tile's place (i, j) in that image's grid of tiles."""
    tile = first_tile + plane // C
    return tile // grid[1] // grid[0], plane % C, tile // grid[1] % grid[0], tile % grid[1]


@triton.jit
def offset(a: tl.tensor, a_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor) -> tl.tensor:
    return a.to(tl.int64) * a_stride + b.to(tl.int64) * b_stride
