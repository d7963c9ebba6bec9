"""Overlap-save: how an image is cut into tiles, and the work into chunks that fit the workspace."""

from typing import NamedTuple

from triton_conv.core.problem import Pair, Problem, cdiv

TILE_SIZES = (32, 64, 128)
MOST_KEPT = 64  # outputs along a tile's side: the inverse's matrices must fit shared memory
PLANE_MULTIPLE = 16  # each frequency's row of planes is padded to whole 128-byte lines
MOST_PLANES = 2**29  # of one launch, which counts their words in 32 bits


class Tiling(NamedTuple):
    T: int
    kept: Pair  # outputs of one tile: those whose windows do not wrap around its edge
    grid: Pair  # tiles down and across one image
    total: int  # tiles in the whole batch

    @property
    def frequencies(self) -> int:
        return self.T * self.T // 2


class Chunk(NamedTuple):
    groups: int
    K: int  # output channels of each of those groups
    tiles: int


def cut_tiles(problem: Problem, T: int) -> Tiling:
    """T must be at least the filter's reach."""
    rows, columns = (
        min((T - reach) // stride + 1, MOST_KEPT)
        for reach, stride in zip(problem.reach, problem.stride, strict=True)
    )
    grid = cdiv(problem.P, rows), cdiv(problem.Q, columns)
    return Tiling(T, (rows, columns), grid, problem.N * grid[0] * grid[1])


def spectrum_bytes(problem: Problem, T: int) -> tuple[int, int, int]:
    """Return the bytes of the three spectra. A plane's spectrum is as large as its tile."""
    tiles, plane = cut_tiles(problem, T).total, 4 * T * T
    filters = problem.K * problem.C // problem.groups
    return tiles * problem.C * plane, filters * plane, tiles * problem.K * plane


def padded_planes(planes: int) -> int:
    return cdiv(planes, PLANE_MULTIPLE) * PLANE_MULTIPLE


def overhead_bytes(T: int) -> int:
    """Return the bytes that pad the rows of three spectra."""
    return 3 * PLANE_MULTIPLE * 4 * T * T


def statistics_planes(problem: Problem, T: int) -> int:
    """Return what the guard keeps, in whole planes. The overhead has room for the remainder.

    It is a word for each plane, and up to four for each channel of a filter.
    """
    planes = cut_tiles(problem, T).total * (problem.C + problem.K)
    return (planes + 4 * problem.K * problem.C // problem.groups) // (T * T)


def least_workspace(problem: Problem, T: int) -> int:
    """Return the bytes for the smallest chunk: one tile and one output channel."""
    planes = 2 * (problem.C // problem.groups) + 1 + 2 * statistics_planes(problem, T)
    return planes * 4 * T * T + overhead_bytes(T)


def choose_chunk(problem: Problem, T: int) -> Chunk:
    """Size the chunks. The weight's spectrum gets up to half the workspace, the tiles the rest."""
    room = min((problem.workspace_bytes - overhead_bytes(T)) // (4 * T * T), MOST_PLANES)
    C, K = problem.C // problem.groups, problem.K // problem.groups

    filters = max(room // 2 // (C + 1), 1)  # each has C planes, and one more in every tile
    groups, K = min(max(filters // K, 1), problem.groups), min(filters, K)
    room -= statistics_planes(problem, T)  # not sooner: `prepare` knows no batch
    tiles = max((room - groups * K * C) // (groups * (C + K)), 1)

    count = max(cut_tiles(problem, T).total, 1)
    return Chunk(groups, K, cdiv(count, cdiv(count, tiles)))  # chunks of equal size
