"""A forward pass as a GEMM on the operands as they lie, for the loops of loops.py.

Usually a tile's rows are pixels and its columns are output channels, as in `implicit_gemm`. With
very few channels that would use each input once. The tile is then *segmented*: a row is SEGMENT
neighbouring outputs of one channel, and the filter is loaded as a Toeplitz matrix.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import ConvSizes, TensorView, Varying, varying, view_of
from triton_conv.kernels.common.epilogue import Pixels
from triton_conv.kernels.common.indexing import (
    divide,
    is_inside,
    offset_of,
    tap_shifts,
    unravel,
    window_starts,
    within,
)
from triton_conv.kernels.common.mma import Mma, mma_in_registers
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.scaling import MINUS_ZERO
from triton_conv.kernels.common.workarounds import constants, each_constant, gather
from triton_conv.kernels.guard.loops import Operands, Terms

SEGMENT = tl.constexpr(32)
ITERATION_TERMS = 32


class GuardLoop(NamedTuple):
    """How a tile goes through its reduction. All of it is known at compile time."""

    rows: int
    columns: int
    iterations: int
    is_long: bool  # then its sum is compensated
    mma: Mma
    index: tl.dtype
    terms: int = ITERATION_TERMS
    first_iteration: int = 0  # of the check, which then moves on by `spread` iterations at a time
    spread: int = 1
    segmented: bool = False
    central_chunk: int = 0  # where the iterations of a segmented tile start
    channels_fastest: bool = False  # in the order of the axes of the next three
    extents: tuple[int, ...] = ()  # of a filter: its channels, and its taps along each axis
    box: tuple[int, ...] = ()  # the part of the filter that one iteration takes
    boxes: tuple[int, ...] = ()
    along_rows: bool = True  # neighbouring threads load the input of neighbouring rows
    filled: bool = False  # a minus zero in the weight is no real term: see common/weights.py
    padding_is_real: bool = True  # a transposed layer has none, although its phases do


class FpropTile(NamedTuple):
    operands: Operands
    input_size: tl.tuple
    windows: tl.tensor  # [ROWS] the offset of each row's first input
    starts: tl.tuple  # of the windows along each axis, each [ROWS]
    wanted: tl.tensor  # [ROWS]
    filters: tl.tensor  # [COLUMNS] the offset of each column's filter
    has_filter: tl.tensor  # [COLUMNS]
    first_chunk: tl.tensor  # a segmented tile goes along a row in chunks, and may skip some
    chunks: tl.tensor


def spread_for(iterations: int) -> int:
    """Return a stride that visits every iteration once, with its first few visits far apart."""
    return next(
        it for it in range(int(0.618 * iterations), 2 * iterations) if math.gcd(it, iterations) == 1
    )


@functools.cache
def filter_box(extents: tuple[int, ...]) -> tuple[int, ...]:
    """Return the box of at most ITERATION_TERMS terms that covers the filter best.

    Every iteration takes a box of one shape, so a term's offset within it is worked out only once.
    The last axis is contiguous.
    """

    def cost(box: tuple[int, ...]) -> float:
        run = box[-1] * (box[-2] if box[-1] == extents[-1] else 1)  # short runs load badly
        return math.prod(map(cdiv, extents, box)) * (1 + 1 / run)

    sides = ({cdiv(it, cdiv(it, side)) for side in range(1, ITERATION_TERMS + 1)} for it in extents)
    boxes = itertools.product(*map(sorted, sides))
    return min((box for box in boxes if math.prod(box) <= ITERATION_TERMS), key=cost)


def count_segmented_iterations(problem: Problem) -> int:
    """Count them: each row of the filter takes the inputs under one segment, in chunks."""
    span = (SEGMENT.value - 1) * problem.stride[-1] + problem.reach[-1]
    return problem.reduction // problem.S * cdiv(span, ITERATION_TERMS)


def rows_of(problem: Problem, segmented: bool) -> tuple[int, ...]:
    """Return the GEMM's rows along each axis of an image."""
    return *problem.output_shape[2:-1], cdiv(problem.Q, SEGMENT.value if segmented else 1)


def sizes_in_rows(problem: Problem, segmented: bool) -> ConvSizes:
    """Return the sizes, with the GEMM's rows in place of the output's pixels."""
    sizes = varying(*problem.input_shape[2:]), varying(*rows_of(problem, segmented))
    return ConvSizes(Varying(problem.N), *sizes)


def operands_of(x: torch.Tensor, w: torch.Tensor) -> Operands:
    return Operands(view_of(x), TensorView(w, each_constant(w.stride())))


def index_for(*tensors: torch.Tensor, problem: Problem) -> tl.dtype:
    """Return int32 if it holds every offset, also of the padding and of blocks that overhang."""
    padded = math.prod(map(cdiv, problem.padded_size, problem.input_shape[2:]))
    spans = (sum(map(int.__mul__, map(int, it.shape), it.stride())) for it in tensors)
    return tl.int32 if max(max(spans) * padded, problem.pixels) < 2**30 else tl.int64


def guard_loop_of(
    x: torch.Tensor, w: torch.Tensor, problem: Problem, rows: int, columns: int, segmented: bool
) -> GuardLoop:
    C, *taps = map(int, w.shape[1:])
    channels_fastest = w.stride(1) == 1 and C > 1
    extents = (*taps, C) if channels_fastest else (C, *taps)
    boxes = [*map(cdiv, extents, box := filter_box(extents))]
    iterations = count_segmented_iterations(problem) if segmented else math.prod(boxes)
    # Folded rows have phases too, but a stride.
    is_transposed = problem.phases is not None and max(problem.stride) == 1
    is_long = iterations > most_iterations(problem, ITERATION_TERMS, additions=1)
    index = index_for(x, w, problem=problem)
    loop = GuardLoop(
        rows, columns, iterations, is_long, mma_in_registers(problem), index,
        filled=problem.filled, padding_is_real=not is_transposed,
    )  # fmt: skip
    if segmented:
        # A blur has its weight in the centre. At the start of a causal layer, only the end counts.
        centre = max(problem.padding[-1], problem.reach[-1] // 2) + SEGMENT.value - 1
        return loop._replace(
            columns=SEGMENT.value, segmented=True, along_rows=False,
            central_chunk=centre // ITERATION_TERMS,
        )  # fmt: skip
    return loop._replace(
        first_iteration=iterations // 2, spread=spread_for(iterations),
        extents=constants(extents), box=constants(box), boxes=constants(boxes),
        channels_fastest=channels_fastest, along_rows=x.stride(1) != 1 or C == 1,
    )  # fmt: skip


@triton.jit
def tile_at(
    operands: Operands, input_size: tl.tuple, rows: Pixels, group: tl.tensor, first_k: tl.tensor,
    may_skip: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the tile of these rows, and the iterations of its reduction.

    If it `may_skip`, a segmented tile leaves out the chunks where all wanted rows read padding.
    That is nearly all of them at the start of a causal layer. It needs finite weights.
    """
    n, coords, wanted = rows.n, rows.coords, rows.exists
    LAST: tl.constexpr = len(coords) - 1
    k = first_k + tl.arange(0, LOOP.columns) * (0 if LOOP.segmented else 1)
    if LOOP.segmented:
        coords = coords[:LAST] + (coords[LAST] * SEGMENT,)
    starts, strides = window_starts(coords, SHAPE), operands.x.strides
    windows = n.to(LOOP.index) * strides[0] + offset_of(starts, strides, LOOP.index)
    windows += (group * SHAPE.C).to(LOOP.index) * strides[1]
    filters = (group * SHAPE.K + k).to(tl.int64) * operands.w.strides[0]

    iterations = tl.cast(LOOP.iterations, tl.int32)
    first_chunk, chunks = tl.zeros_like(iterations), iterations
    if LOOP.segmented:
        PER_CHUNK: tl.constexpr = SHAPE.reduction // SHAPE.filter[LAST]
        chunks = iterations // PER_CHUNK
        if SHAPE.padded[LAST] and may_skip:
            first = tl.min(tl.where(wanted, -starts[LAST], 2**30))
            end = tl.max(tl.where(wanted, input_size[LAST] - starts[LAST], 1))
            end_chunk = tl.minimum(tl.cdiv(tl.maximum(end, 1), LOOP.terms), chunks).to(tl.int32)
            first_chunk = tl.minimum(tl.maximum(first, 0) // LOOP.terms, end_chunk - 1)
            first_chunk = first_chunk.to(tl.int32)
            chunks = end_chunk - first_chunk
            iterations = chunks * PER_CHUNK
    tile = FpropTile(
        operands, input_size, windows, starts, wanted, filters, k < SHAPE.K, first_chunk, chunks
    )
    return tile, iterations


@triton.jit
def locate_terms(
    coordinates: tl.tuple, operands: Operands, SHAPE: tl.constexpr, LOOP: tl.constexpr
) -> tl.tuple:
    """Return where terms of a filter lie: their shifts in a window, and offsets in x and in w."""
    RANK: tl.constexpr = len(coordinates) - 1
    if LOOP.channels_fastest:
        c, taps = coordinates[RANK].to(tl.int64), coordinates[:RANK]
    else:
        c, taps = coordinates[0].to(tl.int64), coordinates[1:]
    shifts = ()
    for axis in tl.static_range(RANK):
        shifts += (taps[axis] * SHAPE.dilation[axis],)
    in_x = c * operands.x.strides[1] + offset_of(shifts, operands.x.strides)
    return shifts, in_x, c * operands.w.strides[1] + offset_of(taps, operands.w.strides)


@triton.jit
def load_windows(
    tile: FpropTile, i: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr
) -> tl.tuple:
    """Load [PIXELS, TERMS] of the input's patches, and [TERMS, K] of the weight."""
    operands, block = tile.operands, unravel(i, LOOP.boxes)[1]
    beyond, in_box = unravel(tl.arange(0, LOOP.terms), LOOP.box)
    exists, corner, terms = beyond == 0, (), ()
    for axis in tl.static_range(len(block)):
        corner += (block[axis] * LOOP.box[axis],)
        terms += (corner[axis] + in_box[axis],)
        if LOOP.extents[axis] % LOOP.box[axis]:
            exists &= terms[axis] < LOOP.extents[axis]
    _, x_corner, w_corner = locate_terms(corner, operands, SHAPE, LOOP)
    _, x_offsets, w_offsets = locate_terms(in_box, operands, SHAPE, LOOP)

    x_offsets += x_corner
    if LOOP.along_rows:  # adjacent terms must not draw the threads away from the pixels
        x_offsets = tl.max_contiguous(x_offsets, 1)
    x_exists = tile.wanted[:, None] & exists[None, :]
    shifts, _, _ = locate_terms(terms, operands, SHAPE, LOOP)
    inside = is_inside(x_exists, tile.starts, shifts, tile.input_size, SHAPE)
    x = gather(operands.x.ptr + tile.windows, x_offsets, inside, LOOP.along_rows)
    w_exists = tile.has_filter[:, None] & exists[None, :]
    w = gather(operands.w.ptr + w_corner + tile.filters, w_offsets, w_exists, False)
    return real_terms(x, w.T, x_exists, inside, w_exists.T, LOOP)


@triton.jit
def load_segments(
    tile: FpropTile, i: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr
) -> tl.tuple:
    """Load [SEGMENTS, TERMS] of one input row, and [TERMS, SEGMENT] of a Toeplitz matrix."""
    LAST: tl.constexpr = len(tile.starts) - 1
    S: tl.constexpr = SHAPE.filter[LAST]
    DILATION: tl.constexpr = SHAPE.dilation[LAST]
    FILTER_ROWS: tl.constexpr = SHAPE.taps // S
    operands = tile.operands
    rest, c = divide(i, SHAPE.C)
    filter_row, chunk = divide(rest, tl.cast(tile.chunks, tl.int32))
    start = tl.minimum(tl.maximum(LOOP.central_chunk - tile.first_chunk, 0), tile.chunks - 1)
    outwards = tl.where(chunk % 2 == 0, chunk // 2, tile.chunks - 1 - chunk // 2)  # 0, -1, 1, -2
    chunk = tile.first_chunk + (start + outwards) % tile.chunks
    tap = (filter_row + FILTER_ROWS // 2) % FILTER_ROWS * S

    term = chunk * LOOP.terms + tl.arange(0, LOOP.terms)  # counted from a segment's first input
    shifts, inside = tap_shifts(tap, SHAPE)[:LAST] + (term,), tile.wanted[:, None]
    for axis in tl.static_range(LAST + 1):
        inside = inside & within(tile.starts[axis][:, None] + shifts[axis], tile.input_size[axis])
    offsets = c.to(LOOP.index) * operands.x.strides[1]
    offsets += offset_of(shifts, operands.x.strides, LOOP.index)
    x = gather(operands.x.ptr + tile.windows, offsets, inside, False)

    distance = term[:, None] - tl.arange(0, SEGMENT)[None, :] * SHAPE.stride[LAST]
    taps = unravel(tap, SHAPE.filter)[1][:LAST] + (distance // DILATION,)
    w_exists = (distance % DILATION == 0) & within(taps[LAST], S)
    w_ptr = operands.w.ptr + c.to(LOOP.index) * operands.w.strides[1] + tile.filters[None, :]
    w = tl.load(w_ptr + offset_of(taps, operands.w.strides, LOOP.index), mask=w_exists, other=0.0)
    return real_terms(x, w, tile.wanted[:, None], inside, w_exists, LOOP)


@triton.jit
def real_terms(
    x: tl.tensor, w: tl.tensor, x_exists: tl.tensor, inside: tl.tensor, w_exists: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if LOOP.filled:
        w_exists &= w.to(tl.float32).to(tl.int32, bitcast=True) != MINUS_ZERO
    return Terms(x, w, x_exists if LOOP.padding_is_real else inside, w_exists)


@triton.jit
def load_terms(tile: FpropTile, i: tl.tensor, SHAPE: tl.constexpr, LOOP: tl.constexpr) -> tl.tuple:
    if LOOP.segmented:
        return load_segments(tile, i, SHAPE, LOOP)
    else:
        return load_windows(tile, i, SHAPE, LOOP)
