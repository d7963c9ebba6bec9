"""Find the bug: a 1x1 layer with a fused ReLU.

Hint: is the ReLU of a sum the sum of the ReLUs?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    K: tl.tensor, PIXELS: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, C, 16):
        c = first + tl.arange(0, 16)
        x = tl.load(x_ptr + c[None, :] * PIXELS + pixel, pixel < PIXELS, 0.0)
        w = tl.load(w_ptr + k * C + c[:, None], k < K, 0.0)
        partial = tl.dot(x, w, input_precision="ieee")
        acc += partial  # starter: acc += tl.maximum(partial, 0)
    y = tl.maximum(acc, 0)  # starter: y = acc
    tl.store(y_ptr + k * PIXELS + pixel, y, mask=(k < K) & (pixel < PIXELS))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    """Launch the kernel. It takes a multiple of 16 input channels, and up to 64 output channels."""
    pixels = y[0].numel()
    kernel[(triton.cdiv(pixels, 64),)](x, w, y, len(y), pixels, len(x))
