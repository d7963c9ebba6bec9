"""The implicit GEMM with both operands fetched by the Tensor Memory Accelerator (TMA).

A tile's pixels are a *box*: a few images by a few rows by a few columns. At one place of the
filter, their inputs are the same box, shifted. One instruction fetches it, and fills whatever lies
outside the tensor with zeros, which is the padding. No thread computes an address or a mask.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_and_activate, add_bias
from triton_conv.kernels.common.indices import count, divide, ravel, unravel
from triton_conv.kernels.common.launching import as_bound
from triton_conv.kernels.common.output import finish_tile
from triton_conv.kernels.common.suspects import marks_of
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts
from triton_conv.kernels.tensor_core.product import (
    add_split_product,
    fma_here,
    marks_of_split_product,
    note_scale,
)


@triton.jit
def load_box(
    x_desc: tl.tensor_descriptor, n: tl.tensor, starts: tl.tuple, shifts: tl.tuple, c: tl.tensor,
    LAYER: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With a stride along the row, so many pixels count as one, with all of their channels."""
    LAST: tl.constexpr = len(starts) - 1
    corner, column = (n,), starts[LAST] + shifts[LAST]
    for axis in tl.static_range(LAST):
        corner += (starts[axis] + shifts[axis],)
    if LAYER.stride[LAST] > 1:
        column, pixel = divide(
            column + LAYER.padding[LAST] * LAYER.stride[LAST], LAYER.stride[LAST]
        )
        column, c = column - LAYER.padding[LAST], c + pixel * (LAYER.groups * LAYER.C)
    return x_desc.load(corner + (column, c)).reshape(BLOCK_PIXELS, BLOCK_C)


@triton.jit
def real_places(
    channel: tl.tensor, LAYER: tl.constexpr, STORE: tl.constexpr, FULL: tl.constexpr
) -> tl.tuple:
    """The size of this channel's filter without its zeros, and its number of places.

    Along each axis, the phases of a transposed layer from FULL on start with a zero.
    """
    phases, size, places = unravel(channel // (STORE.K * STORE.together), STORE.phases)[1], (), 1
    for axis in tl.static_range(len(phases)):
        size += (LAYER.filter[axis] - (phases[axis] >= FULL[axis]).to(tl.int32),)
        places *= size[axis]
    return size, places


@triton.jit
def past_the_zeros(place: tl.tensor, size: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    """Where a place of the filter without its zeros lies in the whole filter."""
    indices, whole = unravel(place, size)[1], 0
    for axis in tl.static_range(len(size)):
        whole = (whole + 1) * LAYER.filter[axis] - size[axis] + indices[axis]
    return whole


@triton.jit
def pixels_of_box(
    first_n: tl.tensor, corner: tl.tuple, N: tl.tensor, size: tl.tuple,
    BOX: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Their images, their places, and whether they exist: each [PIXELS]."""
    n, inside = unravel(tl.arange(0, BLOCK_PIXELS), BOX)
    places, exists = (), first_n + n < N
    for axis in tl.static_range(len(corner)):
        places += (corner[axis] + inside[axis],)
        exists &= places[axis] < size[axis]
    return first_n + n, places, exists


@triton.jit
def add_in_one_part(sums: tl.tuple, x: tl.tensor, w: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """`sums` are the running sum, and the scale that it is in units of.

    Changing the unit to each step's scale is exact, and lets the tensor cores add to the sum where
    it lies. So it takes half the registers of a sum kept outside. A run of zeros has scale 0.
    """
    acc, unit = sums
    new_unit = tl.where(scale != 0, scale, unit)
    return tl.dot(x, w, acc * (unit / new_unit)), new_unit


@triton.jit(do_not_specialize=["tiles"])
def tma_kernel(
    x_desc: tl.tensor_descriptor, x_scales_ptr: tl.tensor,  # [parts * N, *size, groups * C]
    w_desc: tl.tensor_descriptor, w_scales_ptr: tl.tensor,  # [places, parts * groups * K, C]
    y_desc: tl.tensor_descriptor,  # if TMA can store the output
    extents: tl.tuple, boxes: tl.tuple, tiles: tl.tensor, output: tl.tuple, marks_ptr: tl.tensor,
    LAYER: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    TWO_PARTS: tl.constexpr, FLATTEN: tl.constexpr,
    FLIPPED: tl.constexpr,  # then the weight is [places in reverse, C, K]
    SHARES: tl.constexpr, STEPS: tl.constexpr,  # of each share
    FULL: tl.constexpr, STAGES: tl.constexpr, BOX: tl.constexpr,  # without its images
    BLOCK_N: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = LAYER.K
    C: tl.constexpr = LAYER.C
    WEIGHTS_FIRST: tl.constexpr = x_scales_ptr is None  # a scale belongs to a row of the sums
    N, input_size, output_size = extents

    # The grid is persistent: a program takes tile after tile. Flattening makes the two loops one,
    # so that the next tile's first boxes are on their way while this tile is being stored.
    # Without it each program has one tile, and a loop of one turn compiles to no loop.
    own, programs = tl.program_id(0), tl.num_programs(0)
    first, end, every = (
        (as_bound(own), as_bound(tiles), as_bound(programs)) if FLATTEN else (0, 1, 1)
    )
    for turn in tl.range(first, end, every, flatten=FLATTEN):
        tile = turn if FLATTEN else own
        rest, k_block = divide(tl.cast(tile, tl.int32), (K + BLOCK_K - 1) // BLOCK_K)
        rest, group = divide(rest, LAYER.groups)
        rest, share = divide(rest, SHARES)
        n_block, box = unravel(rest, boxes)
        first_n, first_k, corner = n_block * BLOCK_N, k_block * BLOCK_K, ()
        for axis in tl.static_range(len(box)):
            corner += (box[axis] * BOX[axis],)
        box_starts, filters = window_starts(corner, LAYER), group * K + first_k
        n, places, exists = pixels_of_box(first_n, corner, N, output_size, BOX, BLOCK_PIXELS)

        if WEIGHTS_FIRST:
            acc = tl.zeros((BLOCK_K, BLOCK_PIXELS), tl.float32)
        else:
            acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
            starts = window_starts(places, LAYER)
            scales_ptrs = x_scales_ptr + ravel(n, starts, input_size)[:, None]
            sums, seen = (acc, acc, acc), (tl.zeros((BLOCK_PIXELS, 1), tl.float32),) * 2
            if not TWO_PARTS:
                sums = acc, tl.full((BLOCK_PIXELS, 1), 1, tl.float32)

        if FULL is not None:
            real_size, real = real_places(filters, LAYER, STORE, FULL)
            tl.assume(real > 0)
        for step in tl.range(
            STEPS if FULL is None else as_bound(real * (C // BLOCK_C)), num_stages=STAGES
        ):
            place, c_block = divide(share * STEPS + step, C // BLOCK_C)
            if FULL is not None:
                place = past_the_zeros(place, real_size, LAYER)
            shifts, c = shifts_of(place, LAYER), c_block * BLOCK_C
            x = load_box(
                x_desc, first_n, box_starts, shifts, group * C + c, LAYER, BLOCK_PIXELS, BLOCK_C
            )
            if FLIPPED:
                w = w_desc.load([LAYER.taps // C - 1 - place, c, filters])
                w = w.reshape(BLOCK_C, BLOCK_K).T
            else:
                w = w_desc.load([place, filters, c]).reshape(BLOCK_K, BLOCK_C)
            if WEIGHTS_FIRST:  # then one instruction can span 256 pixels
                acc = tl.dot(w, x.T, acc)
            else:
                run = (group * C + c) // BLOCK_C * count(N, input_size)
                inside = is_inside(exists[:, None], starts, shifts, input_size, LAYER)
                scale = tl.load(scales_ptrs + (run + ravel(0, shifts, input_size)), inside, 0.0)
                seen = note_scale(seen, scale)
                if TWO_PARTS:
                    x_low = load_box(
                        x_desc, N + first_n, box_starts, shifts, group * C + c,
                        LAYER, BLOCK_PIXELS, BLOCK_C,
                    )  # fmt: skip
                    w_low = w_desc.load([place, filters + LAYER.groups * K, c]).reshape(w.shape)
                    sums = add_split_product(sums, x, x_low, w.T, w_low.T, scale)
                else:
                    sums = add_in_one_part(sums, x, w.T, scale)

        if WEIGHTS_FIRST:
            total = acc.T
            marks = marks_of(total)
        else:
            total = fma_here(sums[1], sums[2], sums[0]) if TWO_PARTS else sums[0] * sums[1]
            k = tl.arange(0, BLOCK_K)
            filter_scales = tl.load(w_scales_ptr + filters + k, first_k + k < K, 0.0)[None, :]
            marks = marks_of_split_product(total, seen, filter_scales, LAYER.taps, TWO_PARTS)
            total *= filter_scales
        if marks_ptr is not None:
            plane = (group * tl.cdiv(K, BLOCK_K) + k_block).to(tl.int64)
            pixel = ravel((plane * SHARES + share) * N + n, places, output_size)
            tl.store(marks_ptr + pixel, marks, mask=exists)
        if y_desc is None:
            pixels = share * N + n, places, exists
            finish_tile(total, pixels, group, first_k, K, BLOCK_K, output, STORE, ACTIVATION)
        else:  # the copy engine stores it too, while the threads go on to the next tile
            total = add_bias(total, output[1], filters + tl.arange(0, BLOCK_K)[None, :], None)
            total = add_and_activate(total, None, None, None, ACTIVATION).to(y_desc.dtype)
            y_desc.store((first_n,) + corner + (filters,), total.reshape(y_desc.block_shape))
