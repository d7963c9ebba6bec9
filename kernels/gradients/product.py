"""The weight's gradient on split operands, which are channels-last.

A step sums over a *box* of pixels: a few images by a few rows by a few columns. Narrow groups
are merged into wider ones, so that loads and products are whole. That also computes
sums between the channels of different groups, which are thrown away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.indices import count, divide, ravel, unravel
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts
from triton_conv.kernels.gradients.notes import unscaled
from triton_conv.kernels.gradients.shares import find_tile
from triton_conv.kernels.tensor_core.product import add_split_product


class Weight(NamedTuple):
    """The weight as the layer has it, with no merged groups and no padded channels."""

    groups: int
    K: int
    C: int
    places: int


@triton.jit
def store_share(
    acc: tl.tensor, shares_ptr: tl.tensor, notes_ptr: tl.tensor,
    share: tl.tensor, group: tl.tensor, k: tl.tensor, place: tl.tensor, c: tl.tensor,
    LAYER: tl.constexpr, WEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """`acc` is [K, TAPS]. Its channels `k` and `c` are counted within the merged `group`."""
    K: tl.constexpr = WEIGHT.K
    C: tl.constexpr = WEIGHT.C
    MERGED: tl.constexpr = WEIGHT.groups // LAYER.groups
    exists = (k < MERGED * K)[:, None] & ((place < WEIGHT.places) & (c < MERGED * C))[None, :]
    channel, own_c = group * (MERGED * K) + k, c
    if MERGED > 1:
        owner, own_c = divide(c, C)
        exists &= (k // K)[:, None] == owner[None, :]
    if notes_ptr is not None:
        of_dy, of_x = WEIGHT.groups * C + channel, group * (MERGED * C) + c
        acc = unscaled(acc, notes_ptr, of_dy, of_x, WEIGHT.groups * (C + K))
    shares_ptr += (share.to(tl.int64) * (WEIGHT.groups * K) + channel) * (WEIGHT.places * C)
    tl.store(shares_ptr[:, None] + (place * C + own_c)[None, :], acc, mask=exists)


@triton.jit(do_not_specialize=["steps"])
def split_product_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor,  # [parts, N, *size, groups, padded channels]
    shares_ptr: tl.tensor, notes_ptr: tl.tensor, extents: tl.tuple,
    box: tl.tuple, boxes: tl.tuple, steps: tl.tensor,  # a box is (images, *size)
    LAYER: tl.constexpr, WEIGHT: tl.constexpr, PADDED_K: tl.constexpr, TWO_PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    X_STEP: tl.constexpr = LAYER.groups * LAYER.C  # from one pixel to the next
    DY_STEP: tl.constexpr = LAYER.groups * PADDED_K
    K_FIRST: tl.constexpr = BLOCK_K >= 64  # Hopper's fast products have 64 rows
    N, input_size, output_size = extents
    x_low_ptr = x_ptr + count(N, input_size) * X_STEP
    dy_low_ptr = dy_ptr + count(N, output_size) * DY_STEP

    share, group, first_k, tap_block = find_tile(LAYER, BLOCK_K, BLOCK_TAPS)
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    tap = tap_block * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)  # [TAPS], as (r, s, c)
    k_exists = (k < PADDED_K) | (PADDED_K % BLOCK_K == 0)
    tap_exists = (tap < LAYER.taps) | (LAYER.taps % BLOCK_TAPS == 0)
    place, c = tap // LAYER.C, tap % LAYER.C
    shifts = shifts_of(tap[None, :] // LAYER.C, LAYER)  # each [1, TAPS]

    # Every step takes a box of the same shape. So a pixel's place in the box is worked out once,
    # and a step only adds the box's corner.
    n, places = unravel(tl.arange(0, BLOCK_PIXELS), box[1:])  # each [PIXELS]
    starts = window_starts(places, LAYER)
    x_offsets = ravel(n, starts, input_size)[:, None] + ravel(0, shifts, input_size)
    x_offsets = x_offsets.to(INDEX) * X_STEP + (group * LAYER.C + c)[None, :]
    dy_offsets = ravel(n, places, output_size).to(INDEX)[:, None] * DY_STEP
    dy_offsets += (group * PADDED_K + k)[None, :]

    if K_FIRST:
        acc = tl.zeros((BLOCK_K, BLOCK_TAPS), tl.float32)
    else:
        acc = tl.zeros((BLOCK_TAPS, BLOCK_K), tl.float32)
    sums = acc, acc, acc
    tl.assume(steps > 0)  # if the loop might not run, the assembler serialises its products
    for step in range(steps):
        n_block, index = unravel(share * steps + step, boxes)
        first_n, corner, start, moved = n_block * box[0], (), (), ()
        exists = n < N - first_n
        for axis in tl.static_range(len(index)):
            corner += (index[axis] * box[axis + 1],)
            start += (corner[axis] * LAYER.stride[axis],)
            moved += (shifts[axis] + start[axis],)
            exists &= places[axis] < output_size[axis] - corner[axis]
        x_at = x_offsets + ravel(first_n, start, input_size).to(INDEX) * X_STEP
        dy_at = dy_offsets + ravel(first_n, corner, output_size).to(INDEX) * DY_STEP
        x_mask = is_inside(exists[:, None] & tap_exists[None, :], starts, moved, input_size, LAYER)
        dy_mask = exists[:, None] & k_exists[None, :]

        x = tl.load(x_ptr + x_at, mask=x_mask, other=0.0)  # [PIXELS, TAPS]
        dy = tl.load(dy_ptr + dy_at, mask=dy_mask, other=0.0)  # [PIXELS, K]
        if TWO_PARTS:
            x_low = tl.load(x_low_ptr + x_at, mask=x_mask, other=0.0)
            dy_low = tl.load(dy_low_ptr + dy_at, mask=dy_mask, other=0.0)
            parts = (dy.T, dy_low.T, x, x_low) if K_FIRST else (x.T, x_low.T, dy, dy_low)
            sums = add_split_product(sums, *parts, tl.full((1, 1), 1, tl.float32))
        else:
            acc = tl.dot(dy.T, x, acc) if K_FIRST else tl.dot(x.T, dy, acc)

    if TWO_PARTS:
        acc = sums[0] + sums[1]
    store_share(
        acc if K_FIRST else acc.T, shares_ptr, notes_ptr, share, group, k, place, c, LAYER, WEIGHT
    )
