"""Index arithmetic: from a program to its tile, from a pixel to its window, and on to addresses.

`coords` are a position in an image, such as (p, q). The divisions are unsigned, and in 32 bits
where that is enough, because a GPU has no instruction for them.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.workarounds import fills, gather


def index_type(x: torch.Tensor, y: torch.Tensor, problem: Problem) -> tl.dtype:
    """Return int32 if every offset fits: such indices take fewer registers and divide faster."""
    padded_shape = (problem.N, problem.C, *problem.padded_size)
    largest = max(
        sum(size * max(step, 1) for size, step in zip(padded_shape, x.stride(), strict=True)),
        sum(size * step for size, step in zip(y.shape, y.stride(), strict=True)),
        problem.K * problem.reduction,
    )
    return tl.int32 if largest < 2**30 else tl.int64  # half the range: blocks overhang the end


@triton.jit
def unsigned(block: tl.tensor) -> tl.tensor:
    return block.to(tl.uint32 if block.dtype == tl.int32 else tl.uint64)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Test 0 <= index < size in one comparison: a negative index wraps round to a huge one."""
    return unsigned(index) < size


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Test index < SIZE for one block of an axis. If whole blocks fill it, that costs nothing."""
    return (index < SIZE) | fills(index.numel, SIZE)


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the quotient and the remainder of an index that is not negative."""
    quotient = (unsigned(index) // unsigned(tl.cast(size, index.dtype))).to(index.dtype)
    return quotient, index - quotient * size


@triton.jit
def unravel(index: tl.tensor, size: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """For a size (P, Q), return the n and the (p, q) for which index = (n * P + p) * Q + q."""
    coords = ()
    for axis in tl.static_range(len(size) - 1, -1, -1):
        index, coord = divide(index, size[axis])
        coords = (coord,) + coords
    return index, coords


@triton.jit
def ravel(n: tl.tensor, coords: tl.tuple, size: tl.tuple) -> tl.tensor:
    """Undo `unravel`, in 64 bits."""
    index = tl.cast(n, tl.int64)
    for axis in tl.static_range(len(size)):
        index = index * size[axis] + coords[axis]
    return index


@triton.jit
def count_pixels(N: tl.tensor, size: tl.tuple) -> tl.tensor:
    """Return the number of pixels in N images of this size, in 64 bits."""
    return ravel(N, (0, 0, 0), size)


@triton.jit
def offset_of(coords: tl.tuple, strides: tl.tuple, INDEX: tl.constexpr = tl.int64) -> tl.tensor:
    """Return a position's offset within one channel of one image, by a tensor's strides."""
    offset = coords[0].to(INDEX) * strides[2]
    for axis in tl.static_range(1, len(coords)):
        offset = offset + coords[axis].to(INDEX) * strides[2 + axis]
    return offset


@triton.jit
def split_tile_index(index: tl.tensor, SHAPE: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Return what is left of a tile's number, then its group and its first output channel there.

    The channels change fastest, so programs that run side by side share their input in the cache.
    """
    rest, k_block = divide(index, (SHAPE.K + BLOCK_K - 1) // BLOCK_K)
    rest, group = divide(rest, SHAPE.groups)
    return rest, group, k_block * BLOCK_K


@triton.jit
def window_starts(coords: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Return where the windows of these outputs start in the input. That may be in the padding."""
    starts = ()
    for axis in tl.static_range(len(coords)):
        starts += (coords[axis] * SHAPE.stride[axis] - SHAPE.padding[axis],)
    return starts


@triton.jit
def tap_shifts(tap: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return how far from a window's start a filter tap lies. In 2-D, tap = r * S + s."""
    _, coords = unravel(tap, SHAPE.filter)
    shifts = ()
    for axis in tl.static_range(len(coords)):
        shifts += (coords[axis] * SHAPE.dilation[axis],)
    return shifts


@triton.jit
def is_inside(
    mask: tl.tensor, starts: tl.tuple, shifts: tl.tuple, size: tl.tuple, SHAPE: tl.constexpr
) -> tl.tensor:
    """Clear the [PIXELS, TERMS] mask where a tap reads padding. One tap gives [PIXELS, 1]."""
    for axis in tl.static_range(len(starts)):
        if SHAPE.padded[axis]:
            mask = mask & within(starts[axis][:, None] + shifts[axis], size[axis])
    return mask


@triton.jit
def load_pixels(
    ptr: tl.tensor, strides: tl.tuple, size: tl.tuple,
    pixel: tl.tensor, channel: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Load [PIXELS, CHANNELS] of a batch of images of this size, in any layout."""
    n, coords = unravel(pixel, size)
    ptr += n.to(tl.int64) * strides[0] + offset_of(coords, strides)
    return gather(ptr, channel.to(tl.int64) * strides[1], mask, True)
