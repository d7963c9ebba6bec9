"""Cheap index arithmetic: in 32 bits where that is enough, and in unsigned integers."""

import torch
import triton
import triton.language as tl

from triton_conv.problem import Problem


def index_type(x: torch.Tensor, y: torch.Tensor, problem: Problem) -> tl.dtype:
    """32-bit indices take fewer registers and divide faster; use them when every offset fits."""
    padded_shape = (problem.N, problem.C, *problem.padded_size)
    largest = max(
        sum(size * max(step, 1) for size, step in zip(padded_shape, x.stride(), strict=True)),
        sum(size * step for size, step in zip(problem.output_shape, y.stride(), strict=True)),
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
