"""Products at fp32 accuracy from fp16 halves, split on the chip. A *pair* is (high, low)."""

import triton
import triton.language as tl

# A plane's peak is scaled into [64, 128). That leaves room under fp16's limit of 65,504 for one
# pass, which adds up at most 256 values.
PLANE_EXPONENT = tl.constexpr(6)


@triton.jit
def halves(block: tl.tensor) -> tl.tuple:
    high = block.to(tl.float16)
    return high, (block - high.to(tl.float32)).to(tl.float16)


@triton.jit
def turn(block: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    """[PLANES * A, B] -> the pair of [PLANES * B, A], so that the next dot sums the other axis."""
    A: tl.constexpr = block.shape[0] // PLANES
    B: tl.constexpr = block.shape[1]
    return halves(block.reshape(PLANES, A, B).permute(0, 2, 1).reshape(PLANES * B, A))
