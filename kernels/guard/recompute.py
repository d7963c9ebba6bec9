"""Replacing the outputs that a fast kernel has marked as suspects (see common/marks.py).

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

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import ConvSizes, shape_of
from triton_conv.kernels.common.epilogue import (
    Epilogue,
    Output,
    Pixels,
    epilogue_of,
    repeated,
    run_epilogue,
)
from triton_conv.kernels.common.indexing import count_pixels, split_tile_index, unravel
from triton_conv.kernels.common.launching import (
    compiles_for_mma_sync,
    count_sms,
    register_cap,
    warps_that_fit,
)
from triton_conv.kernels.common.marks import NON_FINITE, UNBOUNDED, Suspects, floor_of
from triton_conv.kernels.common.workarounds import IN_INTERPRETER
from triton_conv.kernels.guard.loops import (
    Operands,
    product_of_parts,
    sum_non_finite_tile,
    sum_tile,
    terms_reach,
)
from triton_conv.kernels.guard.tiles import (
    SEGMENT,
    guard_loop_of,
    load_terms,
    operands_of,
    rows_of,
    sizes_in_rows,
    tile_at,
)

TILE_OUTPUTS, TALLEST_TILE, WIDEST_TILE = 4096, 128, 64
WARPS, STAGES, REGISTERS, PROGRAMS_AN_SM = 4, 1, 168, 3
MARKS_AT_ONCE = 2048  # that a program reads in its search
CHECK_ITERATIONS = tl.constexpr(2)
SHORTEST_CHECKED = tl.constexpr(8)  # iterations. A shorter sum is as quick to recompute as to check


class Marks(NamedTuple):
    """What is known of the `Suspects` at compile time."""

    has_floors: bool  # then the first remedy is worth trying
    has_suspects: bool  # that are finite
    block_k: int
    slices: int
    ahead: int  # tiles whose marks a program reads at once


@triton.jit
def locate_marked_tile(index: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr) -> tl.tuple:
    """Return a tile's first row, its group, and its first output channel within that group."""
    row_block, group, first_k = split_tile_index(
        index, SHAPE, 1 if LOOP.segmented else LOOP.columns
    )
    return row_block * LOOP.rows, group, first_k


@triton.jit
def load_marks(
    marks_ptr: tl.tensor, index: tl.tensor, rows: tl.tensor,
    MARKS: tl.constexpr, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [TILES, ROWS]: the worst mark that any split-K slice gave each row of these tiles."""
    MARKED_K: tl.constexpr = MARKS.block_k
    SLICES: tl.constexpr = MARKS.slices
    first_row, group, first_k = locate_marked_tile(index[:, None, None], SHAPE, LOOP)
    plane = group * ((SHAPE.K + MARKED_K - 1) // MARKED_K) + first_k // MARKED_K
    slice_ = tl.arange(0, triton.next_power_of_2(SLICES))[None, :, None]
    row = first_row + tl.arange(0, LOOP.rows)[None, None, :]
    marks_ptr += (plane.to(tl.int64) * SLICES + slice_) * rows + row
    return tl.max(
        tl.load(marks_ptr, mask=(row < rows) & (slice_ < SLICES), other=0).to(tl.int32), 1
    )


@triton.jit
def store_rows(
    acc: tl.tensor, rows: Pixels, Q: tl.tensor, group: tl.tensor, first_k: tl.tensor,
    epilogue: Epilogue, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    if LOOP.segmented:  # each output of a segment becomes a pixel with one channel
        LAST: tl.constexpr = len(rows.coords) - 1
        q = repeated(rows.coords[LAST] * SEGMENT, SEGMENT) + tl.arange(0, acc.numel) % SEGMENT
        outer = ()
        for axis in tl.static_range(LAST):
            outer += (repeated(rows.coords[axis], SEGMENT),)
        exists = repeated(rows.exists, SEGMENT) & (q < Q)
        rows, acc = Pixels(repeated(rows.n, SEGMENT), outer + (q,), exists), acc.reshape(q.numel, 1)
    run_epilogue(acc, epilogue, rows, group, first_k, SHAPE.K)


@triton.jit
def recompute_tile(
    index: tl.tensor, marks: tl.tensor, filter_scales_ptr: tl.tensor,
    operands: Operands, sizes: ConvSizes, Q: tl.tensor, epilogue: Epilogue,
    MARKS: tl.constexpr, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    first_row, group, first_k = locate_marked_tile(index, SHAPE, LOOP)
    n, coords = unravel(first_row + tl.arange(0, LOOP.rows), sizes.output)
    non_finite = marks == NON_FINITE
    suspect = (marks != 0) & ~non_finite
    # An infinite weight makes NaN of the padding, so only marks can show that it may be skipped.
    may_skip = epilogue.marks is not None and tl.max(marks) < UNBOUNDED

    if MARKS.has_floors and LOOP.iterations >= SHORTEST_CHECKED:
        floor = floor_of(marks)[:, None]
        if filter_scales_ptr is not None:
            k = first_k + tl.arange(0, LOOP.columns)[None, :]
            floor *= tl.abs(tl.load(filter_scales_ptr + group * SHAPE.K + k, k < SHAPE.K, 0.0))
        tile, iterations = tile_at(
            operands, sizes.input, Pixels(n, coords, suspect), group, first_k, may_skip, SHAPE, LOOP
        )
        suspect &= ~terms_reach(
            floor, suspect, load_terms, tile, iterations, CHECK_ITERATIONS, SHAPE, LOOP
        )

    if MARKS.has_suspects and tl.max(suspect.to(tl.int32)) != 0:
        tile, iterations = tile_at(
            operands, sizes.input, Pixels(n, coords, suspect), group, first_k, may_skip, SHAPE, LOOP
        )
        acc = sum_tile(product_of_parts, load_terms, tile, 0, iterations, SHAPE, LOOP)
        is_finite = tl.sum(acc * 0.0, 1) == 0
        rows = Pixels(n, coords, suspect & is_finite)
        store_rows(acc, rows, Q, group, first_k, epilogue, SHAPE, LOOP)
        non_finite |= suspect & ~is_finite

    if tl.max(non_finite.to(tl.int32)) != 0:
        tile, iterations = tile_at(
            operands, sizes.input, Pixels(n, coords, non_finite), group, first_k, False, SHAPE, LOOP
        )
        wanted = non_finite[:, None] & tile.has_filter[None, :]
        acc = sum_non_finite_tile(wanted, load_terms, tile, 0, iterations, SHAPE, LOOP)
        rows = Pixels(n, coords, non_finite)
        store_rows(acc, rows, Q, group, first_k, epilogue, SHAPE, LOOP)


@triton.jit
def next_marked_tile(
    marks_ptr: tl.tensor, index: tl.tensor, tiles: tl.tensor, rows: tl.tensor,
    MARKS: tl.constexpr, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return this program's first tile from `index` on that has a mark, or else `tiles`."""
    if marks_ptr is None:
        return index
    else:
        found = tl.cast(tiles, index.dtype)
        while (index < tiles) & (found == tiles):
            ahead = index + tl.arange(0, MARKS.ahead) * tl.num_programs(0)  # [TILES]
            marks = load_marks(marks_ptr, ahead, rows, MARKS, SHAPE, LOOP)
            found = tl.min(tl.where(tl.max(marks, 1) != 0, ahead, found))
            index += MARKS.ahead * tl.num_programs(0)
        return found


@triton.jit(do_not_specialize=["Q", "tiles"])
def recompute_kernel(
    operands: Operands, filter_scales_ptr: tl.tensor, tiles: tl.tensor,
    sizes: ConvSizes, Q: tl.tensor,  # the sizes count the GEMM's rows, and Q the outputs of a row
    epilogue: Epilogue, MARKS: tl.constexpr, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """Recompute the marked tiles. The programs take the tiles in turn, and write no marks."""
    rows, marks_ptr = count_pixels(sizes.N, sizes.output).to(LOOP.index), epilogue.marks
    own = tl.program_id(0).to(LOOP.index)
    index = next_marked_tile(marks_ptr, own, tiles, rows, MARKS, SHAPE, LOOP)
    while index < tiles if IN_INTERPRETER else tl.condition(index < tiles, disable_licm=True):
        if marks_ptr is None:
            first_row, _group, _first_k = locate_marked_tile(index, SHAPE, LOOP)
            marks = (first_row + tl.arange(0, LOOP.rows) < rows).to(tl.int32)
        else:
            marks = load_marks(marks_ptr, index[None], rows, MARKS, SHAPE, LOOP).reshape(LOOP.rows)
        recompute_tile(
            index, marks, filter_scales_ptr, operands, sizes, Q, epilogue, MARKS, SHAPE, LOOP
        )
        index += tl.num_programs(0)
        index = next_marked_tile(marks_ptr, index, tiles, rows, MARKS, SHAPE, LOOP)


class Grid(NamedTuple):
    rows: int  # of a tile
    columns: int
    tiles: int


def grid_for(problem: Problem, marked_k: int, segmented: bool, outputs: int = TILE_OUTPUTS) -> Grid:
    """Choose the tiles. Each lies within one block of marked channels."""
    K = problem.K // problem.groups
    columns = min(marked_k, WIDEST_TILE, max(next_power_of_2(K), 16))
    columns = SEGMENT.value if segmented else columns
    rows = min(outputs // columns, TALLEST_TILE) // (2 if segmented else 1)
    row_blocks = cdiv(problem.N * math.prod(rows_of(problem, segmented)), rows)
    return Grid(rows, columns, row_blocks * problem.groups * (K if segmented else cdiv(K, columns)))


def recompute(
    x: Tensor, w: Tensor, out: Output, problem: Problem,
    suspects: Suspects | None = None, segmented: bool = False,
) -> None:  # fmt: skip
    """Write the marked outputs into `out` again. With no `suspects`, write all of them."""
    marks, marked_k, remedy, filter_scales = None, WIDEST_TILE, "parts", None
    if suspects:
        marks, marked_k, remedy = suspects.marks, suspects.block_k, suspects.first_remedy
        filter_scales, segmented = suspects.filter_scales, suspects.segmented
    outputs = TILE_OUTPUTS
    if compiles_for_mma_sync():  # the operands take registers too, and most of all with no TF32
        outputs //= 2 if tl.target_info.cuda_capability_geq(8) else 4
    grid = grid_for(problem, marked_k, segmented, outputs)
    slices = 1 if marks is None else marks.shape[1]
    ahead = max(MARKS_AT_ONCE // grid.rows // next_power_of_2(slices), 1)
    # An odd number, so that marks which repeat with each row do not all fall to the same programs.
    programs = min(grid.tiles, PROGRAMS_AN_SM * count_sms(x.device) - 1 | 1)
    recompute_kernel[(programs,)](
        operands_of(x, w), filter_scales, grid.tiles, sizes_in_rows(problem, segmented), problem.Q,
        epilogue_of(out, problem, marks), SHAPE=shape_of(problem, w.shape[1]),
        LOOP=guard_loop_of(x, w, problem, grid.rows, grid.columns, segmented),
        MARKS=Marks(remedy == "check", remedy != "plain", marked_k, slices, ahead),
        num_warps=warps_that_fit(WARPS), num_stages=STAGES, **register_cap(REGISTERS),
    )  # fmt: skip
