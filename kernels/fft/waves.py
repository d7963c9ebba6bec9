"""The transform's matrices: cosines and sines of the frequencies (f + 1/2) / T, for f < T/2."""

import math

import triton
import triton.language as tl

PI = tl.constexpr(math.pi)


@triton.jit
def waves_kernel(waves_ptr: tl.tensor, flag_ptr: tl.tensor, T: tl.constexpr) -> None:
    """Write [cos or sin, high or low, position, f] in fp16. As the first launch, clear the flag."""
    position, f = tl.program_id(0), tl.arange(0, T // 2)
    # In float64, because an fp32 angle near 2 pi is itself wrong by 2e-7.
    angle = ((2 * f + 1) * position % (2 * T)).to(tl.float64) * tl.full((), PI / T, tl.float64)
    for which in tl.static_range(2):
        high, low = halves((tl.sin(angle) if which else tl.cos(angle)).to(tl.float32))
        pointers = waves_ptr + which * T * T + position * (T // 2) + f
        tl.store(pointers, high)
        tl.store(pointers + T * T // 2, low)
    tl.store(flag_ptr, 0)


@triton.jit
def load_waves(
    waves_ptr: tl.tensor, position: tl.tensor, f: tl.tensor, T: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Cosines and sines, each in two halves, shaped as `position` and `f` broadcast."""
    pointers = waves_ptr + position % T * (T // 2) + f  # a position past the tile is never used
    cos = tl.load(pointers), tl.load(pointers + T * T // 2)
    sin = tl.load(pointers + T * T), tl.load(pointers + T * T + T * T // 2)
    return cos, sin


@triton.jit
def halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = block.to(tl.float16)
    return high, (block - high.to(tl.float32)).to(tl.float16)


@triton.jit
def dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The product of two blocks held in halves, the small terms first."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))


@triton.jit
def dot_sum(a: tl.tuple, b: tl.tuple, c: tl.tuple, d: tl.tuple) -> tl.tensor:
    """a @ b + c @ d, all the small terms first."""
    small = tl.dot(c[0], d[1], tl.dot(c[1], d[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0]))))
    return tl.dot(c[0], d[0], tl.dot(a[0], b[0], small))


@triton.jit
def scales(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that brings `peak` into [64, 128), and its inverse.

    That leaves room below fp16's limit of 65,504 for one pass, which adds up at most 256 values.
    """
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 6, 1)
    shrink, grow = (254 - exponent) << 23, exponent << 23
    return shrink.to(tl.float32, bitcast=True), grow.to(tl.float32, bitcast=True)
