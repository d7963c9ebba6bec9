"""The weight's gradient with both operands fetched by TMA.

A step sums over one box of output pixels. The inputs that one place of the filter meets there are
the same box, shifted. A program may take a whole row of the filter, so that one box of `dy` serves
several products.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.fallback import is_spoiled
from triton_conv.kernels.common.indices import divide, unravel
from triton_conv.kernels.common.windows import shifts_of, window_starts
from triton_conv.kernels.gradients.product import store_share
from triton_conv.kernels.gradients.shares import find_tile
from triton_conv.kernels.tensor_core.product import add_split_product
from triton_conv.kernels.tma.product import corner_of, load_box, pixels_of_box


@triton.jit
def sum_boxes(
    x_descs: tl.tuple, dy_descs: tl.tuple, N: tl.tensor, output_size: tl.tuple, boxes: tl.tuple,
    first_step: tl.tensor, steps: tl.tensor, k: tl.tensor, place: tl.tensor, c: tl.tensor,
    LAYER: tl.constexpr, PLACES: tl.constexpr, MASKED: tl.constexpr, BOX: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block [K, C] of sums for each of PLACES places, from `place` on."""
    TWO_PARTS: tl.constexpr = len(x_descs) == 2
    sums = (tl.zeros((BLOCK_K, BLOCK_C), tl.float32),) * (3 if TWO_PARTS else PLACES)
    tl.assume(steps > 0)  # if the loop might not run, the assembler serialises its products
    for step in tl.range(steps, num_stages=1 if MASKED else None):
        n_block, box = unravel(first_step + step, boxes)
        n, corner = n_block * BLOCK_N, corner_of(box, BOX)
        starts = window_starts(corner, LAYER)
        dy = dy_descs[0].load((n,) + corner + (k,)).reshape(BLOCK_PIXELS, BLOCK_K)
        if TWO_PARTS:
            shifts = shifts_of(place, LAYER)
            dy_low = dy_descs[1].load((n,) + corner + (k,)).reshape(BLOCK_PIXELS, BLOCK_K)
            x = load_box(x_descs[0], n, starts, shifts, c, LAYER, BLOCK_PIXELS, BLOCK_C)
            x_low = load_box(x_descs[1], n, starts, shifts, c, LAYER, BLOCK_PIXELS, BLOCK_C)
            sums = add_split_product(sums, dy.T, dy_low.T, x, x_low, tl.full((1, 1), 1, tl.float32))
        else:
            new = ()
            for s in tl.static_range(PLACES):
                shifts = shifts_of(place + s, LAYER)
                x = load_box(x_descs[0], n, starts, shifts, c, LAYER, BLOCK_PIXELS, BLOCK_C)
                if MASKED:
                    exists = pixels_of_box(n, corner, N, output_size, BOX, BLOCK_PIXELS)[2]
                    x = tl.where(exists[:, None], x, tl.zeros_like(x))
                new += (tl.dot(dy.T, x, sums[s]),)
            sums = new
    return (sums[0] + sums[1],) if TWO_PARTS else sums


@triton.jit(do_not_specialize=["steps", "overhangs"])
def boxes_kernel(
    x_desc: tl.tensor_descriptor, dy_desc: tl.tensor_descriptor,  # [N, *size, channels]
    x_low_desc: tl.tensor_descriptor, dy_low_desc: tl.tensor_descriptor,  # None for one part
    shares_ptr: tl.tensor, notes_ptr: tl.tensor, extents: tl.tuple, boxes: tl.tuple,
    steps: tl.tensor, overhangs: tl.tensor,  # whether a box reaches past the output's edge
    LAYER: tl.constexpr, WEIGHT: tl.constexpr, PLACES: tl.constexpr, BOX: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    N, _, output_size = extents
    x_descs = (x_desc,) if x_low_desc is None else (x_desc, x_low_desc)
    dy_descs = (dy_desc,) if dy_low_desc is None else (dy_desc, dy_low_desc)
    share, group, first_k, tap_block = find_tile(LAYER, BLOCK_K, PLACES * BLOCK_C)
    row, c_block = divide(tap_block, LAYER.C // BLOCK_C)
    place, first_c = row * PLACES, c_block * BLOCK_C
    of_dy, of_x = group * LAYER.K + first_k, group * LAYER.C + first_c

    sums = sum_boxes(
        x_descs, dy_descs, N, output_size, boxes, share * steps, steps, of_dy, place, of_x,
        LAYER, PLACES, False, BOX, BLOCK_N, BLOCK_PIXELS, BLOCK_K, BLOCK_C,
    )  # fmt: skip
    # Past the output's edge `dy` is zero, but the input may hold an inf, and 0 * inf is a NaN. For
    # fp32 operands the notes catch that.
    if notes_ptr is None and overhangs != 0:
        spoiled = False
        for s in tl.static_range(PLACES):
            spoiled |= is_spoiled(sums[s])
        if spoiled:
            sums = sum_boxes(
                x_descs, dy_descs, N, output_size, boxes, share * steps, steps, of_dy, place, of_x,
                LAYER, PLACES, True, BOX, BLOCK_N, BLOCK_PIXELS, BLOCK_K, BLOCK_C,
            )  # fmt: skip

    k, c = first_k + tl.arange(0, BLOCK_K), first_c + tl.arange(0, BLOCK_C)
    for s in tl.static_range(PLACES):
        store_share(
            sums[s], shares_ptr, notes_ptr, steps * BLOCK_PIXELS,
            share, group, k, place + s, c, LAYER, WEIGHT,
        )  # fmt: skip
