"""Find the bug: the end of a ResNet block, which is a 1x1 layer, a residual and a ReLU.

Hint: the block computes relu(conv(x) + residual). Can any of its outputs be negative?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, residual_ptr: tl.tensor, y_ptr: tl.tensor,
    K: tl.tensor, PIXELS: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, C, 16):
        c = first + tl.arange(0, 16)
        x = tl.load(x_ptr + c[None, :] * PIXELS + pixel, pixel < PIXELS, 0.0)
        w = tl.load(w_ptr + k * C + c[:, None], k < K, 0.0)
        acc = tl.dot(x, w, acc, input_precision="ieee")
    offsets, mask = k * PIXELS + pixel, (k < K) & (pixel < PIXELS)
    residual = tl.load(residual_ptr + offsets, mask, 0.0)
    y = tl.maximum(acc + residual, 0)  # starter: y = tl.maximum(acc, 0) + residual
    tl.store(y_ptr + offsets, y, mask)


def run(
    x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int,
    residual: torch.Tensor,
) -> None:  # fmt: skip
    """Launch the kernel. It takes a multiple of 16 input channels, and up to 64 output channels."""
    pixels = y[0].numel()
    kernel[(triton.cdiv(pixels, 64),)](x, w, residual, y, len(y), pixels, len(x))
