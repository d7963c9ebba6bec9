"""fp32 values seen as integers."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)  # as a `magnitude`; every NaN is larger still
MINUS_ZERO = tl.constexpr(-0x80000000)
# At the bottom of fp32's range, TF32 parts would lose their bits. Times this, even a subnormal
# value keeps them all. What overflows at the top instead is not finite, and so is recomputed.
RAISED = tl.constexpr(2.0**23)


@triton.jit
def magnitude(block: tl.tensor) -> tl.tensor:
    """The bits of |block|. They keep the order of the values, and a maximum cannot drop a NaN."""
    return block.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def exponent_of(bits: tl.tensor) -> tl.tensor:
    return (bits >> 23) - 127


@triton.jit
def two_to_the(exponent: tl.tensor) -> tl.tensor:
    """Exact, for exponents from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scales(peak: tl.tensor, EXPONENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that gives a `magnitude` this exponent, and its inverse."""
    exponent = tl.maximum(exponent_of(peak) - EXPONENT, -126)
    return two_to_the(-exponent), two_to_the(exponent)


@triton.jit
def tf32_halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """TF32 has fp32's range, so channels of any two scales can share a sum without scaling."""
    rounded = (block.to(tl.int32, bitcast=True) + 0x1000) & -0x2000  # to 11 significant bits
    high = rounded.to(tl.float32, bitcast=True)
    return high, block - high


@triton.jit
def raised_halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The high and low TF32 parts of RAISED times a block. They keep 22 bits of any value."""
    return tf32_halves(block * RAISED)


@triton.jit
def raised_and_rounded(block: tl.tensor) -> tl.tensor:
    """The nearest TF32 value to RAISED times a block. A tensor core would truncate it instead.

    Rounding the bits of a NaN can give a number, which `block * 0` makes a NaN again.
    """
    return tl.fma(block, 0.0, raised_halves(block)[0])


@triton.jit
def three_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a @ b from (high, low) parts. The small terms go first, before the sum can truncate them."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))
