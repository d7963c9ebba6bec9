"""Checking every output of a transform against its error floor, and marking those that fall short.

It reads no output. It multiplies the magnitudes of a few of each output's terms, as one small
GEMM for a whole tile. A program's pixels form a box, so that few programs touch the padding, where
outputs have fewer terms and take longer to reach their floor.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Pair, Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import ConvSizes, shape_of
from triton_conv.kernels.common.epilogue import Pixels
from triton_conv.kernels.common.indexing import divide, ravel, unravel
from triton_conv.kernels.common.launching import register_cap, warps_that_fit
from triton_conv.kernels.common.marks import UNBOUNDED, Statistics, Suspects, empty_marks
from triton_conv.kernels.common.scaling import INFINITY, magnitude
from triton_conv.kernels.guard.floors import factor_in_format, floor_or_inf
from triton_conv.kernels.guard.loops import INF, Operands, terms_reach
from triton_conv.kernels.guard.tiles import (
    SEGMENT,
    guard_loop_of,
    load_terms,
    operands_of,
    rows_of,
    sizes_in_rows,
    tile_at,
)

MOST_COLUMNS, WARPS = 128, 4
REGISTERS = 168  # so that three programs share an SM. The widest tile needs all there are


@triton.jit
def largest(block: tl.tensor) -> tl.tensor:
    """Return the maximum of each column of values that are not negative. A NaN counts as inf."""
    bits = tl.minimum(tl.max(magnitude(block), 0, keep_dims=True), INFINITY)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def tiles_under_box(
    n: tl.tensor, first: tl.tuple, size: tl.tuple, TILES: tl.constexpr
) -> tl.tensor:
    """Return [TILES, 1]: the transform's tiles that hold a box's outputs, some twice."""
    index, coords, grid = tl.arange(0, TILES.spans[0] * TILES.spans[1])[:, None], (), ()
    for axis in tl.static_range(2):
        last = tl.minimum(first[axis] + TILES.outputs[axis], size[axis]) - 1
        offset = index % TILES.spans[1] if axis else index // TILES.spans[1]
        coords += (tl.minimum(first[axis] // TILES.kept[axis] + offset, last // TILES.kept[axis]),)
        grid += (tl.cdiv(size[axis], TILES.kept[axis]),)
    return ravel(n, coords, grid)


@triton.jit(do_not_specialize=["Q"])
def check_kernel(
    operands: Operands, statistics: Statistics, marks_ptr: tl.tensor,
    sizes: ConvSizes, Q: tl.tensor,  # the sizes count the GEMM's rows, and Q the outputs of a row
    TILES: tl.constexpr, FACTOR: tl.constexpr, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_K: tl.constexpr = 1 if LOOP.segmented else LOOP.columns
    K_BLOCKS: tl.constexpr = (SHAPE.K + BLOCK_K - 1) // BLOCK_K
    N, size = sizes.N, sizes.output
    box, plane = divide(tl.program_id(0), SHAPE.groups * K_BLOCKS)
    group, first_k = plane // K_BLOCKS, plane % K_BLOCKS * BLOCK_K
    n, corner = unravel(box, (tl.cdiv(size[0], TILES.box[0]), tl.cdiv(size[1], TILES.box[1])))
    row = tl.arange(0, LOOP.rows)
    p = corner[0] * TILES.box[0] + row // TILES.box[1]
    q = corner[1] * TILES.box[1] + row % TILES.box[1]
    exists = (p < size[0]) & (q < size[1])  # [ROWS]

    # The box gets one floor for each channel: the highest of the tiles that it overlaps.
    first = corner[0] * TILES.outputs[0], corner[1] * TILES.outputs[1]
    tiles = tiles_under_box(n, first, (size[0], Q), TILES) * SHAPE.groups + group
    k = first_k + tl.arange(0, BLOCK_K)[None, :]
    floor = largest(tl.load(statistics.levels + tiles * SHAPE.K + k, k < SHAPE.K, 0.0))
    if statistics.sizes is not None:  # or else the levels already hold size * gain
        gain = tl.load(statistics.gains + group * SHAPE.K + k, k < SHAPE.K, 0.0)
        floor = tl.maximum(floor, floor_or_inf(largest(tl.load(statistics.sizes + tiles)), gain))

    is_unbounded = tl.max(floor) == INF
    if LOOP.segmented:  # the last segment of a row may hang over its end
        floor = tl.where(q[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :] < Q, floor, 0.0)

    if is_unbounded:
        marks = tl.full((LOOP.rows,), UNBOUNDED, tl.int32)
    else:
        tile, iterations = tile_at(
            operands, sizes.input, Pixels(n, (p, q), exists), group, first_k, True, SHAPE, LOOP
        )
        is_right = terms_reach(
            floor * FACTOR, exists, load_terms, tile, iterations, iterations, SHAPE, LOOP
        )
        marks = tl.where(is_right, 0, 1)
    marks_ptr += ravel(plane.to(tl.int64) * N + n, (p, q), size)
    tl.store(marks_ptr, marks.to(tl.uint8), mask=exists)


class Tiles(NamedTuple):
    """How a program's box lies among the transform's tiles. Each field has rows, then columns."""

    box: Pair  # in rows of the GEMM
    outputs: Pair  # of that box
    kept: Pair  # the outputs of one tile of the transform
    spans: Pair  # the most tiles that a box overlaps, as powers of two


def tiles_for(problem: Problem, kept: Pair) -> Tiles:
    if segmented := is_segmented(problem):
        box = (1, 64) if problem.P == 1 else (16, 4)
    else:
        box = (1, 128) if problem.P == 1 else (8, 8) if problem.Q <= 8 else (8, 16)
    outputs = box[0], box[1] * (SEGMENT.value if segmented else 1)
    spans = (
        next_power_of_2(
            cdiv(side, tile) if max(side, tile) % min(side, tile) == 0 else cdiv(side, tile) + 1
        )
        for side, tile in zip(outputs, kept, strict=True)
    )
    return Tiles(box, outputs, kept, tuple(spans))


def is_segmented(problem: Problem) -> bool:
    """Return whether a Toeplitz matrix reuses an input more than the output channels would."""
    return problem.K // problem.groups <= 4 and 16 * max(problem.stride[-1], 1) <= problem.S


def block_of_channels(problem: Problem) -> int:
    if is_segmented(problem):
        return 1
    return min(max(next_power_of_2(problem.K // problem.groups), 16), MOST_COLUMNS)


def checked_shape(problem: Problem) -> tuple[int, int, int]:
    """Return the shape of the marks that `check` makes."""
    planes = problem.groups * cdiv(problem.K // problem.groups, block_of_channels(problem))
    return planes, 1, problem.N * math.prod(rows_of(problem, is_segmented(problem)))


def check(
    x: torch.Tensor, w: torch.Tensor, problem: Problem, kept: Pair, factor: float,
    statistics: Statistics,
) -> Suspects:  # fmt: skip
    """Check images whose outputs were made in tiles of `kept`. floors.py explains the rest."""
    segmented, block_k = is_segmented(problem), block_of_channels(problem)
    tiles, marks = tiles_for(problem, kept), empty_marks(x, checked_shape(problem))
    boxes = problem.N * math.prod(map(cdiv, rows_of(problem, segmented), tiles.box))
    registers = REGISTERS if block_k < MOST_COLUMNS else 255
    check_kernel[(boxes * len(marks),)](
        operands_of(x, w), statistics, marks, sizes_in_rows(problem, segmented), problem.Q,
        TILES=tiles, FACTOR=factor_in_format(factor, problem), SHAPE=shape_of(problem),
        LOOP=guard_loop_of(x, w, problem, math.prod(tiles.box), block_k, segmented),
        num_warps=warps_that_fit(WARPS), **register_cap(registers),
    )  # fmt: skip
    return Suspects(marks, block_k, "parts", segmented=segmented)
