"""Cheap index arithmetic: in 32 bits where that is enough, and in unsigned integers."""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem


def index_type(x: torch.Tensor, y: torch.Tensor, problem: Problem) -> tl.dtype:
    """32-bit indices take fewer registers and divide faster; use them when every offset fits."""
    padded_shape = (problem.N, problem.C, *problem.padded_size)
    largest = max(
        sum(size * max(step, 1) for size, step in zip(padded_shape, x.stride(), strict=True)),
        sum(size * step for size, step in zip(y.shape, y.stride(), strict=True)),
        problem.K * problem.taps,
    )
    return tl.int32 if largest < 2**30 else tl.int64  # half the range: blocks overhang the end


@triton.jit
def unsigned(block: tl.tensor) -> tl.tensor:
    return block.to(tl.uint32 if block.dtype == tl.int32 else tl.uint64)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size in one comparison: a negative index wraps round to a huge one."""
    return unsigned(index) < size


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of an index that is not negative, with no work on signs."""
    quotient = (unsigned(index) // unsigned(tl.cast(size, index.dtype))).to(index.dtype)
    return quotient, index - quotient * size


@triton.jit
def unravel(index: tl.tensor, size: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """For a size (P, Q): the n and the (p, q) for which index = (n * P + p) * Q + q."""
    places = ()
    for axis in tl.static_range(len(size) - 1, -1, -1):
        index, place = divide(index, size[axis])
        places = (place,) + places
    return index, places


@triton.jit
def ravel(n: tl.tensor, places: tl.tuple, size: tl.tuple) -> tl.tensor:
    """The inverse of `unravel`, in 64 bits."""
    index = tl.cast(n, tl.int64)
    for axis in tl.static_range(len(size)):
        index = index * size[axis] + places[axis]
    return index


@triton.jit
def count(N: tl.tensor, size: tl.tuple) -> tl.tensor:
    """The pixels of N images, in 64 bits."""
    return ravel(N, (0, 0, 0), size)


@triton.jit
def offset_of(places: tl.tuple, strides: tl.tuple, INDEX: tl.constexpr = tl.int64) -> tl.tensor:
    """Within one channel of one image. `strides` are the whole tensor's."""
    offset = places[0].to(INDEX) * strides[2]
    for axis in tl.static_range(1, len(places)):
        offset = offset + places[axis].to(INDEX) * strides[2 + axis]
    return offset


@triton.jit
def times(units: tl.tuple, MULTIPLES: tl.constexpr) -> tl.tuple:
    """The integers that `in_units` took apart. The compiler knows what they are multiples of."""
    values = ()
    for i in tl.static_range(len(units)):
        values += (units[i] * MULTIPLES[i],)
    return values
