"""Find the bug: split once on the host, this 1x1 convolution fails on bright images.

Hint: fp16 ends at 65,504. Divide by a power of two near the amax, the largest magnitude.
That division is exact.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,  # [2, C, pixels] and [2, K, C] in fp16
    pixels: tl.tensor, K: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    x_ptrs = x_ptr + tl.arange(0, C)[None, :] * pixels + tl.minimum(pixel, pixels - 1)
    w_ptrs = w_ptr + tl.minimum(k, K - 1) * C + tl.arange(0, C)[:, None]
    x_high, x_low = tl.load(x_ptrs), tl.load(x_ptrs + C * pixels)
    w_high, w_low = tl.load(w_ptrs), tl.load(w_ptrs + K * C)
    acc = tl.dot(x_high, w_high) + tl.dot(x_low, w_high, tl.dot(x_high, w_low)) / 2048
    tl.store(y_ptr + k * pixels + pixel, acc, mask=(pixel < pixels) & (k < K))


def split(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the high and low parts, and the scale that they are to be multiplied by."""
    scale = tensor.abs().max().log2().ceil().exp2()  # starter: scale = tensor.new_ones(())
    high = (tensor / scale).half()
    return torch.stack([high, ((tensor / scale - high) * 2048).half()]), scale


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (K, C, _, _), pixels = w.shape, y[0].numel()
    (x_parts, x_scale), (w_parts, w_scale) = split(x), split(w)
    kernel[triton.cdiv(pixels, 64), triton.cdiv(K, 32)](x_parts, w_parts, y, pixels, K, C)
    y *= x_scale * w_scale
