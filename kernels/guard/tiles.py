"""A forward pass as a GEMM on the operands as they lie, for the loops of sums.py.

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
from triton_conv.kernels.common.floats import MINUS_ZERO
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import Varying, constants, strides_of, varying
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.rounding import most_iterations
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts
from triton_conv.kernels.guard.sums import Blocks, Operands

SEGMENT = tl.constexpr(32)
STEP_TERMS = 32


class Walk(NamedTuple):
    """How a tile goes through its reduction. All of it is known at compile time."""

    rows: int
    columns: int
    steps: int
    is_long: bool  # then its sum is compensated
    two_parts: bool
    index: tl.dtype
    terms: int = STEP_TERMS
    first_step: int = 0  # of the check, which then moves on by `spread` steps at a time
    spread: int = 1
    segmented: bool = False
    central_chunk: int = 0  # where the steps of a segmented tile start
    channels_fastest: bool = False  # in the order of the axes of the next three
    extents: tuple[int, ...] = ()  # of a filter: its channels, and its taps along each axis
    box: tuple[int, ...] = ()  # the part of the filter that one step takes
    boxes: tuple[int, ...] = ()
    along_rows: bool = True  # neighbouring threads load the input of neighbouring rows
    filled: bool = False  # a minus zero in the weight is no real term: see common/spreading.py
    padding_is_real: bool = True  # a transposed layer has none, although its phases do


class Tile(NamedTuple):
    operands: tl.tuple
    input_size: tl.tuple
    windows: tl.tensor  # [ROWS] the offset of each row's first input
    starts: tl.tuple  # of the windows along each axis, each [ROWS]
    wanted: tl.tensor  # [ROWS]
    filters: tl.tensor  # [COLUMNS] the offset of each column's filter
    has_filter: tl.tensor  # [COLUMNS]
    first_chunk: tl.tensor  # a segmented tile goes along a row in chunks, and may skip some
    chunks: tl.tensor


def spread_for(steps: int) -> int:
    """A stride that visits every step once, and whose first few visits lie far apart."""
    return next(it for it in range(int(0.618 * steps), 2 * steps) if math.gcd(it, steps) == 1)


@functools.cache
def filter_box(extents: tuple[int, ...]) -> tuple[int, ...]:
    """The box of at most STEP_TERMS terms that covers the filter best. The last axis is contiguous.

    Every step takes a box of one shape, so a term's offset within it is worked out only once.
    """

    def cost(box: tuple[int, ...]) -> float:
        run = box[-1] * (box[-2] if box[-1] == extents[-1] else 1)  # short runs load badly
        return math.prod(map(cdiv, extents, box)) * (1 + 1 / run)

    sides = ({cdiv(it, cdiv(it, side)) for side in range(1, STEP_TERMS + 1)} for it in extents)
    boxes = itertools.product(*map(sorted, sides))
    return min((box for box in boxes if math.prod(box) <= STEP_TERMS), key=cost)


def count_segmented_steps(problem: Problem) -> int:
    """For each row of the filter, the inputs under one segment of outputs, in chunks."""
    span = (SEGMENT.value - 1) * problem.stride[-1] + problem.reach[-1]
    return problem.taps // problem.S * cdiv(span, STEP_TERMS)


def rows_of(problem: Problem, segmented: bool) -> tuple[int, ...]:
    """The GEMM's rows along each axis of an image."""
    return *problem.output_shape[2:-1], cdiv(problem.Q, SEGMENT.value if segmented else 1)


def extents_in_rows(problem: Problem, segmented: bool) -> tuple[object, ...]:
    """N, the size of the input, the GEMM's rows along each axis, and the outputs of a row."""
    sizes = varying(*problem.input_shape[2:]), varying(*rows_of(problem, segmented))
    return Varying(problem.N), *sizes, Varying(problem.Q)


def operands_of(x: torch.Tensor, w: torch.Tensor) -> Operands:
    return Operands(x, w, strides_of(x), tuple(map(tl.constexpr, w.stride())))


def index_for(*tensors: torch.Tensor, problem: Problem) -> tl.dtype:
    """32 bits if they hold every offset, also of the padding and of blocks that overhang."""
    padded = math.prod(map(cdiv, problem.padded_size, problem.input_shape[2:]))
    spans = (sum(map(int.__mul__, map(int, it.shape), it.stride())) for it in tensors)
    return tl.int32 if max(max(spans) * padded, problem.pixels) < 2**30 else tl.int64


def walk_of(
    x: torch.Tensor, w: torch.Tensor, problem: Problem, rows: int, columns: int, segmented: bool
) -> Walk:
    C, *taps = map(int, w.shape[1:])
    channels_fastest = w.stride(1) == 1 and C > 1
    extents = (*taps, C) if channels_fastest else (C, *taps)
    boxes = [*map(cdiv, extents, box := filter_box(extents))]
    steps = count_segmented_steps(problem) if segmented else math.prod(boxes)
    # Folded rows have phases too, but a stride.
    is_transposed = problem.phases is not None and max(problem.stride) == 1
    walk = Walk(
        rows, columns, steps, steps > most_iterations(problem, STEP_TERMS, additions=1),
        has_two_parts(problem), index_for(x, w, problem=problem),
        filled=problem.filled, padding_is_real=not is_transposed,
    )  # fmt: skip
    if segmented:
        # A blur has its weight in the centre. At the start of a causal layer, only the end counts.
        centre = (
            max(problem.padding[-1], problem.reach[-1] // 2) + SEGMENT.value - 1
        ) // STEP_TERMS
        return walk._replace(
            columns=SEGMENT.value, segmented=True, central_chunk=centre, along_rows=False
        )
    return walk._replace(
        first_step=steps // 2, spread=spread_for(steps), channels_fastest=channels_fastest,
        extents=constants(extents), box=constants(box), boxes=constants(boxes),
        along_rows=x.stride(1) != 1 or C == 1,
    )  # fmt: skip


@triton.jit
def tile_at(
    operands: tl.tuple, input_size: tl.tuple, n: tl.tensor, places: tl.tuple, wanted: tl.tensor,
    group: tl.tensor, first_k: tl.tensor,
    may_skip: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile whose rows are at these places, and how many steps its reduction takes.

    If it `may_skip`, a segmented tile leaves out the chunks where all wanted rows read padding.
    That is nearly all of them at the start of a causal layer. It needs finite weights.
    """
    LAST: tl.constexpr = len(places) - 1
    k = first_k + tl.arange(0, WALK.columns) * (0 if WALK.segmented else 1)
    if WALK.segmented:
        places = places[:LAST] + (places[LAST] * SEGMENT,)
    starts, strides = window_starts(places, LAYER), operands.x_strides
    windows = n.to(WALK.index) * strides[0] + offset_of(starts, strides, WALK.index)
    windows += (group * LAYER.C).to(WALK.index) * strides[1]
    filters = (group * LAYER.K + k).to(tl.int64) * operands.w_strides[0]

    steps = tl.cast(WALK.steps, tl.int32)
    first_chunk, chunks = tl.zeros_like(steps), steps
    if WALK.segmented:
        PER_CHUNK: tl.constexpr = LAYER.taps // LAYER.filter[LAST]
        chunks = steps // PER_CHUNK
        if LAYER.padded[LAST] and may_skip:
            first = tl.min(tl.where(wanted, -starts[LAST], 2**30))
            end = tl.max(tl.where(wanted, input_size[LAST] - starts[LAST], 1))
            end_chunk = tl.minimum(tl.cdiv(tl.maximum(end, 1), WALK.terms), chunks).to(tl.int32)
            first_chunk = tl.minimum(tl.maximum(first, 0) // WALK.terms, end_chunk - 1)
            first_chunk = first_chunk.to(tl.int32)
            chunks = end_chunk - first_chunk
            steps = chunks * PER_CHUNK
    tile = Tile(
        operands, input_size, windows, starts, wanted, filters, k < LAYER.K, first_chunk, chunks
    )
    return tile, steps


@triton.jit
def locate_terms(
    coordinates: tl.tuple, operands: tl.tuple, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    """For terms of a filter: their shifts within a window, and their offsets in x and in w."""
    RANK: tl.constexpr = len(coordinates) - 1
    if WALK.channels_fastest:
        c, taps = coordinates[RANK].to(tl.int64), coordinates[:RANK]
    else:
        c, taps = coordinates[0].to(tl.int64), coordinates[1:]
    shifts = ()
    for axis in tl.static_range(RANK):
        shifts += (taps[axis] * LAYER.dilation[axis],)
    in_x = c * operands.x_strides[1] + offset_of(shifts, operands.x_strides)
    return shifts, in_x, c * operands.w_strides[1] + offset_of(taps, operands.w_strides)


@triton.jit
def load_patches(
    tile: tl.tuple, step: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    """[PIXELS, TERMS] of the input's patches, and [TERMS, K] of the weight."""
    operands, block = tile.operands, unravel(step, WALK.boxes)[1]
    beyond, in_box = unravel(tl.arange(0, WALK.terms), WALK.box)
    exists, corner, terms = beyond == 0, (), ()
    for axis in tl.static_range(len(block)):
        corner += (block[axis] * WALK.box[axis],)
        terms += (corner[axis] + in_box[axis],)
        if WALK.extents[axis] % WALK.box[axis]:
            exists &= terms[axis] < WALK.extents[axis]
    _, x_corner, w_corner = locate_terms(corner, operands, LAYER, WALK)
    _, x_offsets, w_offsets = locate_terms(in_box, operands, LAYER, WALK)

    x_offsets += x_corner
    if WALK.along_rows:  # adjacent terms must not draw the threads away from the pixels
        x_offsets = tl.max_contiguous(x_offsets, 1)
    x_exists, shifts = (
        tile.wanted[:, None] & exists[None, :],
        locate_terms(terms, operands, LAYER, WALK)[0],
    )
    inside = is_inside(x_exists, tile.starts, shifts, tile.input_size, LAYER)
    x = gather(operands.x + tile.windows, x_offsets, inside, WALK.along_rows)
    w_exists = tile.has_filter[:, None] & exists[None, :]
    w = gather(operands.w + w_corner + tile.filters, w_offsets, w_exists, False)
    return real_blocks(x, w.T, x_exists, inside, w_exists.T, WALK)


@triton.jit
def load_segments(
    tile: tl.tuple, step: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    """[SEGMENTS, TERMS] of one input channel's row, and [TERMS, SEGMENT] of a Toeplitz matrix."""
    LAST: tl.constexpr = len(tile.starts) - 1
    S: tl.constexpr = LAYER.filter[LAST]
    DILATION: tl.constexpr = LAYER.dilation[LAST]
    FILTER_ROWS: tl.constexpr = LAYER.taps // LAYER.C // S
    operands = tile.operands
    rest, c = divide(step, LAYER.C)
    filter_row, chunk = divide(rest, tl.cast(tile.chunks, tl.int32))
    start = tl.minimum(tl.maximum(WALK.central_chunk - tile.first_chunk, 0), tile.chunks - 1)
    outwards = tl.where(chunk % 2 == 0, chunk // 2, tile.chunks - 1 - chunk // 2)  # 0, -1, 1, -2
    chunk = tile.first_chunk + (start + outwards) % tile.chunks
    place = (filter_row + FILTER_ROWS // 2) % FILTER_ROWS * S

    term = chunk * WALK.terms + tl.arange(0, WALK.terms)  # counted from a segment's first input
    shifts, inside = shifts_of(place, LAYER)[:LAST] + (term,), tile.wanted[:, None]
    for axis in tl.static_range(LAST + 1):
        inside = inside & within(tile.starts[axis][:, None] + shifts[axis], tile.input_size[axis])
    offsets = c.to(WALK.index) * operands.x_strides[1]
    offsets += offset_of(shifts, operands.x_strides, WALK.index)
    x = gather(operands.x + tile.windows, offsets, inside, False)

    distance = term[:, None] - tl.arange(0, SEGMENT)[None, :] * LAYER.stride[LAST]
    taps = unravel(place, LAYER.filter)[1][:LAST] + (distance // DILATION,)
    w_exists = (distance % DILATION == 0) & within(taps[LAST], S)
    w_ptr = operands.w + c.to(WALK.index) * operands.w_strides[1] + tile.filters[None, :]
    w = tl.load(w_ptr + offset_of(taps, operands.w_strides, WALK.index), mask=w_exists, other=0.0)
    return real_blocks(x, w, tile.wanted[:, None], inside, w_exists, WALK)


@triton.jit
def real_blocks(
    x: tl.tensor, w: tl.tensor, x_exists: tl.tensor, inside: tl.tensor, w_exists: tl.tensor,
    WALK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if WALK.filled:
        w_exists &= w.to(tl.float32).to(tl.int32, bitcast=True) != MINUS_ZERO
    return Blocks(x, w, x_exists if WALK.padding_is_real else inside, w_exists)


@triton.jit
def load_blocks(
    tile: tl.tuple, step: tl.tensor, LAYER: tl.constexpr, WALK: tl.constexpr
) -> tl.tuple:
    if WALK.segmented:
        return load_segments(tile, step, LAYER, WALK)
    else:
        return load_patches(tile, step, LAYER, WALK)
