"""Index arithmetic in unsigned integers, for loops in which it competes with the tensor cores."""

import triton
import triton.language as tl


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
