"""Find the bug: a tiled 1x1 convolution that passes every test with 64 output channels.

Hint: count the programs that 11 output channels need.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, pixels: tl.tensor,
    K: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    k = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]
    acc = tl.zeros((64, 8), tl.float32)
    for c in range(C):
        x = tl.load(x_ptr + c * pixels + pixel, mask=pixel < pixels, other=0.0)
        acc += x * tl.load(w_ptr + k * C + c, mask=k < K, other=0.0)
    tl.store(y_ptr + k * pixels + pixel, acc, mask=(pixel < pixels) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (K, C, _, _), pixels = w.shape, y[0].numel()
    k_blocks = triton.cdiv(K, 8)  # starter: k_blocks = K // 8
    kernel[triton.cdiv(pixels, 64), k_blocks](x, w, y, pixels, K, C)
