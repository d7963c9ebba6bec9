"""Replacing the outputs that a fast kernel has marked as suspects (see common/suspects.py).

The host cannot see the marks, so every call launches this kernel. Its few programs scan the marks,
and on most data they find none. A marked row gets up to three remedies, each dearer than the last:

1. "check": a few of its terms may show that it is far above its error floor, and so is right.
2. "parts": it is summed again on the tensor cores, in TF32 parts, which need no scale.
3. "plain": if that is not finite, or its mark says so, its inf and NaN are found and put in place.
   Whatever is finite after all is summed from the values as they are.

What a row gets depends on its own window alone, and the other rows keep their bits. With no marks
every row gets the second remedy, and this is a convolution that needs no workspace.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import count, divide, unravel
from triton_conv.kernels.common.launching import (
    IN_INTERPRETER,
    compiles_for_mma_sync,
    count_multiprocessors,
    register_cap,
    warps_that_fit,
)
from triton_conv.kernels.common.output import finish_tile, output_of, repeated
from triton_conv.kernels.common.suspects import NON_FINITE, UNBOUNDED, Suspects, floor_of
from triton_conv.kernels.common.windows import layer_of
from triton_conv.kernels.guard.sums import (
    product_of_parts,
    sum_non_finite_tile,
    sum_tile,
    terms_reach,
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

SUMS_A_TILE, TALLEST_TILE, WIDEST_TILE = 4096, 128, 64
WARPS, STAGES, REGISTERS, PROGRAMS_AN_SM = 4, 1, 168, 3
MARKS_AT_ONCE = 2048  # that a program reads in its search
CHECK_STEPS = tl.constexpr(2)
SHORTEST_CHECKED = tl.constexpr(8)  # steps. A shorter sum is as quick to recompute as to check


class Marks(NamedTuple):
    """What is known of the `Suspects` at compile time."""

    has_floors: bool  # then the first remedy is worth trying
    has_suspects: bool  # that are finite
    block_k: int
    slices: int
    ahead: int  # tiles whose marks a program reads at once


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
    MARKS: tl.constexpr, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILES, ROWS]: the worst mark that any split-K slice gave each row of these tiles."""
    MARKED_K: tl.constexpr = MARKS.block_k
    SLICES: tl.constexpr = MARKS.slices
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
    MARKS: tl.constexpr, IS_MARKED: tl.constexpr,
    LAYER: tl.constexpr, WALK: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    _, input_size, size, Q = extents
    first_row, group, first_k = locate_tile(index, LAYER, WALK)
    n, places = unravel(first_row + tl.arange(0, WALK.rows), size)
    non_finite = marks == NON_FINITE
    suspect = (marks != 0) & ~non_finite
    may_skip = IS_MARKED and tl.max(marks) < UNBOUNDED  # an infinite weight makes NaN of padding

    if MARKS.has_floors and WALK.steps >= SHORTEST_CHECKED:
        floor = floor_of(marks)[:, None]
        if filter_scales_ptr is not None:
            k = first_k + tl.arange(0, WALK.columns)[None, :]
            floor *= tl.abs(tl.load(filter_scales_ptr + group * LAYER.K + k, k < LAYER.K, 0.0))
        tile, steps = tile_at(
            operands, input_size, n, places, suspect, group, first_k, may_skip, LAYER, WALK
        )
        suspect &= ~terms_reach(floor, suspect, load_blocks, tile, steps, CHECK_STEPS, LAYER, WALK)

    if MARKS.has_suspects and tl.max(suspect.to(tl.int32)) != 0:
        tile, steps = tile_at(
            operands, input_size, n, places, suspect, group, first_k, may_skip, LAYER, WALK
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
        wanted = non_finite[:, None] & tile.has_filter[None, :]
        acc = sum_non_finite_tile(wanted, load_blocks, tile, 0, steps, LAYER, WALK)
        store_rows(
            acc, n, places, non_finite, Q, group, first_k, output, LAYER, WALK, STORE, ACTIVATION
        )


@triton.jit
def next_marked_tile(
    marks_ptr: tl.tensor, index: tl.tensor, tiles: tl.tensor, rows: tl.tensor,
    MARKS: tl.constexpr, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first of this program's tiles, from `index` on, that has a mark. Or else `tiles`."""
    if marks_ptr is None:
        return index
    else:
        found = tl.cast(tiles, index.dtype)
        while (index < tiles) & (found == tiles):
            ahead = index + tl.arange(0, MARKS.ahead) * tl.num_programs(0)  # [TILES]
            marks = load_marks(marks_ptr, ahead, rows, MARKS, LAYER, WALK)
            found = tl.min(tl.where(tl.max(marks, 1) != 0, ahead, found))
            index += MARKS.ahead * tl.num_programs(0)
        return found


@triton.jit(do_not_specialize=["tiles"])
def recompute_kernel(
    operands: tl.tuple, marks_ptr: tl.tensor, filter_scales_ptr: tl.tensor,
    extents: tl.tuple, tiles: tl.tensor, output: tl.tuple,
    LAYER: tl.constexpr, WALK: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    MARKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes every so many tiles."""
    rows, own = count(extents[0], extents[2]).to(WALK.index), tl.program_id(0).to(WALK.index)
    index = next_marked_tile(marks_ptr, own, tiles, rows, MARKS, LAYER, WALK)
    while index < tiles if IN_INTERPRETER else tl.condition(index < tiles, disable_licm=True):
        if marks_ptr is None:
            row = locate_tile(index, LAYER, WALK)[0] + tl.arange(0, WALK.rows)
            marks = (row < rows).to(tl.int32)
        else:
            marks = load_marks(marks_ptr, index[None], rows, MARKS, LAYER, WALK).reshape(WALK.rows)
        recompute_tile(
            index, marks, filter_scales_ptr, operands, extents, output,
            MARKS, marks_ptr is not None, LAYER, WALK, STORE, ACTIVATION,
        )  # fmt: skip
        index += tl.num_programs(0)
        index = next_marked_tile(marks_ptr, index, tiles, rows, MARKS, LAYER, WALK)


class Grid(NamedTuple):
    rows: int  # of a tile
    columns: int
    tiles: int


def grid_for(problem: Problem, marked_k: int, segmented: bool, sums: int = SUMS_A_TILE) -> Grid:
    """A tile lies within one block of marked channels."""
    K = problem.K // problem.groups
    columns = min(marked_k, WIDEST_TILE, max(next_power_of_2(K), 16))
    columns = SEGMENT.value if segmented else columns
    rows = min(sums // columns, TALLEST_TILE) // (2 if segmented else 1)
    row_blocks = cdiv(problem.N * math.prod(rows_of(problem, segmented)), rows)
    return Grid(rows, columns, row_blocks * problem.groups * (K if segmented else cdiv(K, columns)))


def recompute(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem,
    suspects: Suspects | None = None, segmented: bool = False,
) -> None:  # fmt: skip
    """Write the marked outputs into `y` again. With no `suspects`, write all of them."""
    marks, marked_k, remedy, filter_scales = None, WIDEST_TILE, "parts", None
    if suspects:
        marks, marked_k, remedy, filter_scales, segmented = suspects
    sums = SUMS_A_TILE
    if compiles_for_mma_sync():  # the operands take registers too, and most of all with no TF32
        sums //= 2 if tl.target_info.cuda_capability_geq(8) else 4
    rows, columns, tiles = grid_for(problem, marked_k, segmented, sums)
    slices = 1 if marks is None else marks.shape[1]
    ahead = max(MARKS_AT_ONCE // rows // next_power_of_2(slices), 1)
    # An odd number, so that marks which repeat with each row do not all fall to the same programs.
    programs = min(tiles, PROGRAMS_AN_SM * count_multiprocessors(x.device) - 1 | 1)
    recompute_kernel[(programs,)](
        operands_of(x, w), marks, filter_scales, extents_in_rows(problem, segmented), tiles,
        **output_of(y, bias, residual, problem), LAYER=layer_of(problem, w.shape[1]),
        WALK=walk_of(x, w, problem, rows, columns, segmented),
        MARKS=Marks(remedy == "check", remedy != "plain", marked_k, slices, ahead),
        num_warps=warps_that_fit(WARPS), num_stages=STAGES, **register_cap(REGISTERS),
    )  # fmt: skip
