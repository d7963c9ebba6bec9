"""Cutting the output into tiles of 4x4, and the tiles into chunks that fit the workspace."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, even_ranges, next_power_of_2
from triton_conv.kernels.common.args import Varying, varying
from triton_conv.kernels.tensor_core.split import SHORTEST_DOT

FREQUENCIES = 36


def tile_grid(problem: Problem) -> tuple[int, int]:
    """Return the tiles down and across one image."""
    return cdiv(problem.P, 4), cdiv(problem.Q, 4)


def count_tiles(problem: Problem) -> int:
    down, across = tile_grid(problem)
    return problem.N * down * across


def scale_blocks_of(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """Return the number and the size of the scale blocks. Zeros fill up the last one.

    Its channels share a scale, and are what one iteration of the GEMM reads.
    """
    block_c = min(max(next_power_of_2(problem.C), SHORTEST_DOT), config.kwargs["BLOCK_C"])
    return cdiv(problem.C, block_c), block_c


def tile_bytes(problem: Problem, config: triton.Config) -> int:
    """Return the workspace for one tile: its input's two parts, their scales, and its products."""
    c_blocks, block_c = scale_blocks_of(problem, config)
    return 4 * (FREQUENCIES * (c_blocks * block_c + problem.K) + c_blocks)


def lasting_bytes(problem: Problem, config: triton.Config) -> int:
    """Return the workspace that outlasts a chunk: the split filters, and what the guard keeps.

    That is a gain for each filter's channel, and for each tile its sizes, floors and marks.
    """
    c_blocks, block_c = scale_blocks_of(problem, config)
    filters = 4 * problem.K * (FREQUENCIES * c_blocks * block_c + 1 + problem.C)
    return filters + count_tiles(problem) * (4 * problem.C + 5 * problem.K + 16)


def tile_chunks(problem: Problem, config: triton.Config) -> list[range]:
    """Return as few ranges of tiles as the workspace allows, of about equal length."""
    room = problem.workspace_bytes - lasting_bytes(problem, config)
    return even_ranges(count_tiles(problem), room // tile_bytes(problem, config))


class TileChunk(NamedTuple):
    """One of those ranges, for a kernel."""

    first: tl.tensor
    count: tl.tensor
    grid: tl.tuple  # the tiles down and across one image
    end: None = None  # as in `ConvSizes`


def chunk_of(tiles: range, problem: Problem) -> TileChunk:
    return TileChunk(Varying(tiles.start), Varying(len(tiles)), varying(*tile_grid(problem)))
