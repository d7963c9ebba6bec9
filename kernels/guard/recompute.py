"""Replacing the outputs that a fast kernel has marked as suspects (see common/suspects.py).

The host cannot see the marks, so every call launches this kernel. Its few programs scan the marks,
and on most data they find none. A marked row gets up to three remedies, each dearer than the last:

1. "check": a few of its terms may show that it is far above its error floor, and so is right.
2. "parts": it is summed again on the tensor cores, in TF32 parts, which need no scale.
3. "plain": if that is not finite, or its mark says so, it is summed from the values as they are.

What a row gets depends on its own window alone, and the other rows keep their bits. With no marks
every row gets the second remedy, and this is a convolution that needs no workspace.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.indices import count, divide, unravel
from triton_conv.kernels.common.launching import count_multiprocessors
from triton_conv.kernels.common.output import finish_tile, output_of, repeated
from triton_conv.kernels.common.suspects import NON_FINITE, Suspects, floor_of
from triton_conv.kernels.common.windows import layer_of
from triton_conv.kernels.guard.sums import (
    plain_product,
    product_of_parts,
    sum_tile,
    terms_reach,
    with_non_finite,
)
from triton_conv.kernels.guard.tiles import (
    SEGMENT,
    extents_in_rows,
    load_blocks,
    operands_of,
    rows_of,
    tile_at,
    walk_of,
)
from triton_conv.problem import Problem, cdiv, next_power_of_2

ROWS, MOST_COLUMNS, WARPS, STAGES = 64, 64, 4, 2
PROGRAMS_AN_SM = 4
MARKED_TILES = 32  # whose marks a program reads at once
CHECK_STEPS = tl.constexpr(4)


@triton.jit
def locate_tile(
    index: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's first row, its group, and its first output channel within that group."""
    BLOCK_K: tl.constexpr = 1 if WALK.segmented else WALK.columns
    rest, k_block = divide(index, (LAYER.K + BLOCK_K - 1) // BLOCK_K)
    row_block, group = divide(rest, LAYER.groups)
    return row_block * WALK.rows, group, k_block * BLOCK_K


@triton.jit
def load_marks(
    marks_ptr: tl.tensor, index: tl.tensor, rows: tl.tensor,
    MARKED_K: tl.constexpr, SLICES: tl.constexpr, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILES, ROWS]: the worst mark that any split-K slice gave each row of these tiles."""
    first_row, group, first_k = locate_tile(index[:, None, None], LAYER, WALK)
    plane = group * ((LAYER.K + MARKED_K - 1) // MARKED_K) + first_k // MARKED_K
    slice_ = tl.arange(0, triton.next_power_of_2(SLICES))[None, :, None]
    row = first_row + tl.arange(0, WALK.rows)[None, None, :]
    marks_ptr += (plane.to(tl.int64) * SLICES + slice_) * rows + row
    return tl.max(
        tl.load(marks_ptr, mask=(row < rows) & (slice_ < SLICES), other=0).to(tl.int32), 1
    )


@triton.jit
def store_rows(
    acc: tl.tensor, n: tl.tensor, places: tl.tuple, wanted: tl.tensor, Q: tl.tensor,
    group: tl.tensor, first_k: tl.tensor, output: tl.tuple,
    LAYER: tl.constexpr, WALK: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    if WALK.segmented:  # each output of a segment becomes a pixel with one channel
        LAST: tl.constexpr = len(places) - 1
        q = repeated(places[LAST] * SEGMENT, SEGMENT) + tl.arange(0, acc.numel) % SEGMENT
        outer = ()
        for axis in tl.static_range(LAST):
            outer += (repeated(places[axis], SEGMENT),)
        pixels = repeated(n, SEGMENT), outer + (q,), repeated(wanted, SEGMENT) & (q < Q)
        acc = acc.reshape(acc.numel, 1)
    else:
        pixels = n, places, wanted
    BLOCK_K: tl.constexpr = 1 if WALK.segmented else WALK.columns
    finish_tile(acc, pixels, group, first_k, LAYER.K, BLOCK_K, output, STORE, ACTIVATION)


@triton.jit
def recompute_tile(
    index: tl.tensor, marks: tl.tensor, filter_scales_ptr: tl.tensor,
    operands: tl.tuple, extents: tl.tuple, output: tl.tuple,
    FIRST_REMEDY: tl.constexpr, IS_MARKED: tl.constexpr,
    LAYER: tl.constexpr, WALK: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    _, input_size, size, Q = extents
    first_row, group, first_k = locate_tile(index, LAYER, WALK)
    n, places = unravel(first_row + tl.arange(0, WALK.rows), size)
    non_finite = marks == NON_FINITE
    suspect = (marks != 0) & ~non_finite

    if FIRST_REMEDY == "check":
        floor = floor_of(marks)[:, None]
        if filter_scales_ptr is not None:
            k = first_k + tl.arange(0, WALK.columns)[None, :]
            floor *= tl.abs(tl.load(filter_scales_ptr + group * LAYER.K + k, k < LAYER.K, 0.0))
        tile, steps = tile_at(
            operands, input_size, n, places, suspect, group, first_k, IS_MARKED, LAYER, WALK
        )
        wanted = suspect[:, None].broadcast_to(WALK.rows, WALK.columns)
        is_right = terms_reach(floor, wanted, load_blocks, tile, steps, CHECK_STEPS, LAYER, WALK)
        suspect = tl.min(is_right.to(tl.int32), 1) == 0

    if FIRST_REMEDY != "plain" and tl.max(suspect.to(tl.int32)) != 0:
        tile, steps = tile_at(
            operands, input_size, n, places, suspect, group, first_k, IS_MARKED, LAYER, WALK
        )
        acc = sum_tile(product_of_parts, load_blocks, tile, 0, steps, LAYER, WALK)
        is_finite = tl.sum(acc * 0.0, 1) == 0
        store_rows(
            acc, n, places, suspect & is_finite, Q, group, first_k, output,
            LAYER, WALK, STORE, ACTIVATION,
        )  # fmt: skip
        non_finite |= suspect & ~is_finite

    if tl.max(non_finite.to(tl.int32)) != 0:
        tile, steps = tile_at(
            operands, input_size, n, places, non_finite, group, first_k, False, LAYER, WALK
        )
        acc = sum_tile(plain_product, load_blocks, tile, 0, steps, LAYER, WALK)
        if WALK.has_filling:
            acc = with_non_finite(acc, load_blocks, tile, steps, LAYER, WALK)
        store_rows(
            acc, n, places, non_finite, Q, group, first_k, output, LAYER, WALK, STORE, ACTIVATION
        )


@triton.jit(do_not_specialize=["tiles"])
def recompute_kernel(
    operands: tl.tuple, marks_ptr: tl.tensor, filter_scales_ptr: tl.tensor,
    extents: tl.tuple, tiles: tl.tensor, output: tl.tuple,
    LAYER: tl.constexpr, WALK: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    FIRST_REMEDY: tl.constexpr, MARKED_K: tl.constexpr, SLICES: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes every so many tiles. It reads the marks of AHEAD of them at a time."""
    rows, programs = count(extents[0], extents[2]).to(WALK.index), tl.num_programs(0)
    index = tl.program_id(0).to(WALK.index)
    while index < tiles:
        if marks_ptr is None:
            found = index
            marks = (locate_tile(index, LAYER, WALK)[0] + tl.arange(0, WALK.rows) < rows).to(
                tl.int32
            )
        else:
            ahead = index + tl.arange(0, AHEAD) * programs  # [TILES]
            all_marks = load_marks(marks_ptr, ahead, rows, MARKED_K, SLICES, LAYER, WALK)
            found = tl.min(tl.where(tl.max(all_marks, 1) != 0, ahead, tiles))
        if found < tiles:
            if marks_ptr is not None:
                marks = load_marks(marks_ptr, found[None], rows, MARKED_K, SLICES, LAYER, WALK)
                marks = marks.reshape(WALK.rows)
            recompute_tile(
                found, marks, filter_scales_ptr, operands, extents, output,
                FIRST_REMEDY, marks_ptr is not None, LAYER, WALK, STORE, ACTIVATION,
            )  # fmt: skip
            index = found + programs
        else:
            index += AHEAD * programs


def count_tiles(problem: Problem, block_k: int, segmented: bool) -> int:
    rows = problem.N * math.prod(rows_of(problem, segmented))
    return cdiv(rows, ROWS) * problem.groups * cdiv(problem.K // problem.groups, block_k)


def recompute(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem,
    suspects: Suspects | None = None, segmented: bool = False,
) -> None:  # fmt: skip
    """Write the marked outputs into `y` again. With no `suspects`, write all of them."""
    marks, marked_k, remedy, filter_scales = None, MOST_COLUMNS, "parts", None
    if suspects:
        marks, marked_k, remedy, filter_scales, segmented = suspects
    # A tile lies within one block of marked channels.
    columns = min(marked_k, MOST_COLUMNS, max(next_power_of_2(problem.K // problem.groups), 16))
    tiles = count_tiles(problem, 1 if segmented else columns, segmented)
    slices = 1 if marks is None else marks.shape[1]
    recompute_kernel[(min(tiles, PROGRAMS_AN_SM * count_multiprocessors(x.device)),)](
        operands_of(x, w), marks, filter_scales, extents_in_rows(problem, segmented), tiles,
        **output_of(y, bias, residual, problem), LAYER=layer_of(problem, w.shape[1]),
        WALK=walk_of(x, w, problem, ROWS, columns, segmented), FIRST_REMEDY=remedy,
        MARKED_K=marked_k, SLICES=slices, AHEAD=max(MARKED_TILES // next_power_of_2(slices), 1),
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
