"""Find the bug: this kernel is right until the convolution has padding.

Hint: what lies in memory just before the first pixel of a row?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    k, pixel = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)
    acc = tl.zeros((64,), tl.float32)
    for crs in range(C * R * S):
        h = pixel // Q * STRIDE - PADDING + crs // S % R
        w = pixel % Q * STRIDE - PADDING + crs % S
        inside = (h >= 0) & (h < H) & (w >= 0) & (w < W)  # starter: inside = (h >= 0) & (h < H)
        x = tl.load(x_ptr + (crs // (R * S) * H + h) * W + w, mask=inside, other=0.0)
        acc += x * tl.load(w_ptr + k * C * R * S + crs)
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=pixel < P * Q)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    K, P, Q = y.shape
    grid = triton.cdiv(P * Q, 64), K
    kernel[grid](x, w, y, *x.shape[1:], P, Q, *w.shape, stride, padding)
