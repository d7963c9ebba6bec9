"""Checking every output of a transform against its error floor, and marking those that fall short.

It reads no output. It multiplies the magnitudes of a few of each output's terms, as one small
GEMM for a whole tile. A program's pixels form a box, so that few programs touch the padding, where
outputs have fewer terms and take longer to reach their floor.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import INFINITY, magnitude
from triton_conv.kernels.common.indices import divide, ravel, unravel
from triton_conv.kernels.common.launching import constants, varying
from triton_conv.kernels.common.suspects import NON_FINITE, Suspects, empty_marks
from triton_conv.kernels.common.windows import layer_of
from triton_conv.kernels.guard.sums import terms_reach
from triton_conv.kernels.guard.tiles import (
    SEGMENT,
    extents_in_rows,
    load_blocks,
    operands_of,
    rows_of,
    tile_at,
    walk_of,
)
from triton_conv.kernels.tma.launch import best_box
from triton_conv.problem import Pair, Problem, cdiv, next_power_of_2

ROWS, MOST_COLUMNS, WARPS, REGISTERS = 128, 64, 4, 168
SEGMENTED_ROWS = 64


@triton.jit
def check_kernel(
    operands: tl.tuple, floors_ptr: tl.tensor,  # [N, tiles down, tiles across, groups * K]
    marks_ptr: tl.tensor, extents: tl.tuple, box: tl.tuple, boxes: tl.tuple,
    KEPT: tl.constexpr,  # the rows and columns of outputs that a tile of the transform makes
    LAYER: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_K: tl.constexpr = 1 if WALK.segmented else WALK.columns
    K_BLOCKS: tl.constexpr = (LAYER.K + BLOCK_K - 1) // BLOCK_K
    N, input_size, size, Q = extents
    box_index, plane = divide(tl.program_id(0), LAYER.groups * K_BLOCKS)
    group, first_k = plane // K_BLOCKS, plane % K_BLOCKS * BLOCK_K
    n_block, corner = unravel(box_index, boxes)
    n, inside = unravel(tl.arange(0, WALK.rows), box[1:])
    n, p, q = n_block * box[0] + n, corner[0] * box[1] + inside[0], corner[1] * box[2] + inside[1]
    exists = (n < N) & (p < size[0]) & (q < size[1])  # [ROWS]

    column = tl.arange(0, WALK.columns)[None, :]
    output_q = q[:, None] * SEGMENT + column if WALK.segmented else q[:, None]
    k = first_k + column * (0 if WALK.segmented else 1)
    wanted = exists[:, None] & (output_q < Q) & (k < LAYER.K)
    grid = tl.cdiv(size[0], KEPT[0]), tl.cdiv(Q, KEPT[1])
    owner = ravel(n[:, None], (p[:, None] // KEPT[0], output_q // KEPT[1]), grid)
    floors = tl.load(floors_ptr + (owner * LAYER.groups + group) * LAYER.K + k, wanted, 0.0)
    # One floor for each channel, or for each segment, takes far fewer registers than one for each.
    floors = tl.max(magnitude(floors), 1 if WALK.segmented else 0, keep_dims=True)

    if tl.max(floors) >= INFINITY:
        marks = tl.full((WALK.rows,), NON_FINITE, tl.int32)
    else:
        tile, steps = tile_at(
            operands, input_size, n, (p, q), exists, group, first_k, True, LAYER, WALK
        )
        floor = floors.to(tl.float32, bitcast=True)
        is_right = terms_reach(floor, wanted, load_blocks, tile, steps, steps, LAYER, WALK)
        marks = 1 - tl.min(is_right.to(tl.int32), 1)
    row = ravel(plane.to(tl.int64) * N + n, (p, q), size)
    tl.store(marks_ptr + row, marks.to(tl.uint8), mask=exists)


def is_segmented(problem: Problem) -> bool:
    """Whether a Toeplitz matrix uses each input more often than the output channels would."""
    return problem.K // problem.groups <= 4 and 16 * max(problem.stride[-1], 1) <= problem.S


def block_of_channels(problem: Problem) -> int:
    if is_segmented(problem):
        return 1
    return min(max(next_power_of_2(problem.K // problem.groups), 16), MOST_COLUMNS)


def checked_shape(problem: Problem) -> tuple[int, int, int]:
    """Of the marks that `check` makes."""
    planes = problem.groups * cdiv(problem.K // problem.groups, block_of_channels(problem))
    return planes, 1, problem.N * math.prod(rows_of(problem, is_segmented(problem)))


def check(
    x: torch.Tensor, w: torch.Tensor, floors: torch.Tensor, kept: Pair, problem: Problem
) -> Suspects:
    """For images whose outputs were made in tiles of `kept`, with these floors."""
    segmented, block_k = is_segmented(problem), block_of_channels(problem)
    rows, size = SEGMENTED_ROWS if segmented else ROWS, (problem.N, *rows_of(problem, segmented))
    box, marks = best_box(size, (1, 1), rows, "nchw"), empty_marks(x, checked_shape(problem))
    boxes = [*map(cdiv, size, box)]
    check_kernel[(math.prod(boxes) * len(marks),)](
        operands_of(x, w), floors, marks, extents_in_rows(problem, segmented),
        varying(*box), varying(*boxes[1:]), KEPT=constants(kept),
        LAYER=layer_of(problem, w.shape[1]), WALK=walk_of(x, w, problem, rows, block_k, segmented),
        num_warps=WARPS, maxnreg=REGISTERS,
    )  # fmt: skip
    return Suspects(marks, block_k, "parts", segmented=segmented)
