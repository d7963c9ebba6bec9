"""Write the split: a 1x1 layer at fp32 accuracy from three TF32 MMAs, in one pass.

Hint: TF32 keeps the upper 19 bits of a float. Clear the others for the high part, and subtract.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the high and low parts, whose sum is `block`. The high part must be exact in TF32."""
    high, low = block, tl.zeros_like(block)
    # yours: set high and low
    high = (block.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    low = block - high
    # end
    return high, low


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    K: tl.tensor, PIXELS: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, C, 16):
        c = first + tl.arange(0, 16)
        x_high, x_low = halves(tl.load(x_ptr + c[None, :] * PIXELS + pixel, pixel < PIXELS, 0.0))
        w_high, w_low = halves(tl.load(w_ptr + k * C + c[:, None], k < K, 0.0))
        acc += tl.dot(x_high, w_high, tl.dot(x_high, w_low, tl.dot(x_low, w_high)))
    tl.store(y_ptr + k * PIXELS + pixel, acc, mask=(k < K) & (pixel < PIXELS))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    """Launch the kernel. It takes a multiple of 16 input channels, and up to 64 output channels."""
    pixels = y[0].numel()
    kernel[(triton.cdiv(pixels, 64),)](x, w, y, len(y), pixels, len(x))
