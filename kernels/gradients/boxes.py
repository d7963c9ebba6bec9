"""The weight's gradient with both operands fetched by TMA.

A step sums over a *line* of output pixels: along a row, down a column, or through the batch. The
inputs that one place of the filter meets there are the same line, shifted.

Any box would do for the sum. But the tensor cores read the first operand where TMA has put it only
if its box is a line. Otherwise it goes through registers, and Triton 3.6 may overwrite those while
the product before is still reading them.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.indices import divide, unravel
from triton_conv.kernels.common.windows import shifts_of, window_starts
from triton_conv.kernels.gradients.product import store_share
from triton_conv.kernels.gradients.shares import find_tile
from triton_conv.kernels.tensor_core.product import add_split_product
from triton_conv.kernels.tma.product import load_box


@triton.jit
def sum_lines(
    x_descs: tl.tuple, dy_descs: tl.tuple, lines: tl.tuple, length: tl.tensor,
    first_step: tl.tensor, steps: tl.tensor, k: tl.tensor, place: tl.tensor, c: tl.tensor,
    LAYER: tl.constexpr, MASKED: tl.constexpr, AXIS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The block [K, C] of sums from the channels `k` and `c` on, at one place of the filter."""
    TWO_PARTS: tl.constexpr = len(x_descs) == 2
    acc, shifts = tl.zeros((BLOCK_K, BLOCK_C), tl.float32), shifts_of(place, LAYER)
    sums = acc, acc, acc
    tl.assume(steps > 0)  # if the loop might not run, the assembler serialises its products
    for step in tl.range(steps, num_stages=1 if MASKED else None):
        image, line = unravel(first_step + step, lines)
        line = (image,) + line
        first = line[AXIS] * BLOCK_PIXELS
        corner = line[:AXIS] + (first,) + line[AXIS + 1 :]
        dy_corner = line[:AXIS] + line[AXIS + 1 :] + (first, k)  # its descriptor has AXIS last
        n, starts = corner[0], window_starts(corner[1:], LAYER)
        dy = dy_descs[0].load(dy_corner).reshape(BLOCK_PIXELS, BLOCK_K)
        x = load_box(x_descs[0], n, starts, shifts, c, LAYER, BLOCK_PIXELS, BLOCK_C)
        if MASKED:
            exists = first + tl.arange(0, BLOCK_PIXELS) < length
            x = tl.where(exists[:, None], x, tl.zeros_like(x))
        if TWO_PARTS:
            dy_low = dy_descs[1].load(dy_corner).reshape(BLOCK_PIXELS, BLOCK_K)
            x_low = load_box(x_descs[1], n, starts, shifts, c, LAYER, BLOCK_PIXELS, BLOCK_C)
            sums = add_split_product(sums, dy.T, dy_low.T, x, x_low, tl.full((1, 1), 1, tl.float32))
        else:
            acc = tl.dot(dy.T, x, acc)
    return sums[0] + sums[1] if TWO_PARTS else acc


@triton.jit(do_not_specialize=["length", "steps"])
def boxes_kernel(
    x_desc: tl.tensor_descriptor, dy_desc: tl.tensor_descriptor,
    x_low_desc: tl.tensor_descriptor, dy_low_desc: tl.tensor_descriptor,  # None for one part
    shares_ptr: tl.tensor, notes_ptr: tl.tensor,
    lines: tl.tuple, length: tl.tensor,  # lines along each axis of an image; pixels along AXIS
    steps: tl.tensor, LAYER: tl.constexpr, WEIGHT: tl.constexpr,
    AXIS: tl.constexpr,  # of (N, *size), along which a line runs
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    x_descs = (x_desc,) if x_low_desc is None else (x_desc, x_low_desc)
    dy_descs = (dy_desc,) if dy_low_desc is None else (dy_desc, dy_low_desc)
    share, group, first_k, tap_block = find_tile(LAYER, BLOCK_K, BLOCK_C)
    place, c_block = divide(tap_block, LAYER.C // BLOCK_C)
    first_c = c_block * BLOCK_C
    of_dy, of_x = group * LAYER.K + first_k, group * LAYER.C + first_c

    acc = sum_lines(
        x_descs, dy_descs, lines, length, share * steps, steps, of_dy, place, of_x,
        LAYER, False, AXIS, BLOCK_PIXELS, BLOCK_K, BLOCK_C,
    )  # fmt: skip
    # Past the output's edge `dy` is zero, but the input may hold an inf, and 0 * inf is a NaN. For
    # fp32 operands the notes catch that.
    if notes_ptr is None and AXIS > 0 and length % BLOCK_PIXELS != 0 and tl.sum(acc * 0.0) != 0:
        acc = sum_lines(
            x_descs, dy_descs, lines, length, share * steps, steps, of_dy, place, of_x,
            LAYER, True, AXIS, BLOCK_PIXELS, BLOCK_K, BLOCK_C,
        )  # fmt: skip

    k, c = first_k + tl.arange(0, BLOCK_K), first_c + tl.arange(0, BLOCK_C)
    place = tl.broadcast_to(place, (BLOCK_C,))
    store_share(acc, shares_ptr, notes_ptr, share, group, k, place, c, LAYER, WEIGHT)
