"""Cutting the output into tiles of 4x4, and the tiles into chunks that fit the workspace."""

import triton

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.tensor_core.split import SHORTEST_RUN

FREQUENCIES = 36


def tile_grid(problem: Problem) -> tuple[int, int]:
    """The tiles down and across one image."""
    return cdiv(problem.P, 4), cdiv(problem.Q, 4)


def count_tiles(problem: Problem) -> int:
    down, across = tile_grid(problem)
    return problem.N * down * across


def runs_of(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """The number and the length of the runs of channels. Zeros fill up the last one.

    A run shares a scale, and is what one step of the product reads.
    """
    run = min(max(next_power_of_2(problem.C), SHORTEST_RUN), config.kwargs["BLOCK_C"])
    return cdiv(problem.C, run), run


def tile_bytes(problem: Problem, config: triton.Config) -> int:
    """Workspace for one tile: its input's two parts, their scales, and its products."""
    runs, run = runs_of(problem, config)
    return 4 * (FREQUENCIES * (runs * run + problem.K) + runs)


def lasting_bytes(problem: Problem, config: triton.Config) -> int:
    """Workspace that outlasts a chunk: each filter's parts and scale, and what the guard keeps.

    That is a gain for each filter's channel, and for each tile its sizes, floors and marks.
    """
    runs, run = runs_of(problem, config)
    filters = 4 * problem.K * (FREQUENCIES * runs * run + 1 + problem.C)
    return filters + count_tiles(problem) * (4 * problem.C + 5 * problem.K + 16)


def tile_chunks(problem: Problem, config: triton.Config) -> list[range]:
    """As few ranges of tiles as the workspace allows, of about equal length."""
    room = problem.workspace_bytes - lasting_bytes(problem, config)
    tiles, most = count_tiles(problem), room // tile_bytes(problem, config)
    length = cdiv(tiles, cdiv(tiles, most)) if tiles else 1
    return [range(first, min(first + length, tiles)) for first in range(0, tiles, length)]
