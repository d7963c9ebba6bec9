"""Find the bug: this implicit GEMM blurs and sharpens correctly, yet fails on random filters.

Hint: a blur is symmetric. In the weight, which of r and s runs fastest?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    windows = pixel // Q * W + pixel % Q  # no stride, no padding
    acc = tl.zeros((64, 32), tl.float32)
    for first in range(0, C * R * S, 16):
        crs = first + tl.arange(0, 16)
        r, s = crs // S % R, crs % S  # starter: r, s = crs % R, crs // R % S
        offsets = (crs // (R * S) * H + r) * W + s
        mask = (pixel < P * Q) & (crs < C * R * S)[None, :]
        patches = tl.load(x_ptr + windows + offsets[None, :], mask=mask, other=0.0)
        exists = (crs[:, None] < C * R * S) & (k < K)
        weights = tl.load(w_ptr + k * C * R * S + crs[:, None], mask=exists, other=0.0)  # [16, 32]
        acc = tl.dot(patches, weights, acc, input_precision="ieee")
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    K, P, Q = y.shape
    grid = triton.cdiv(P * Q, 64), triton.cdiv(K, 32)
    kernel[grid](x, w, y, *x.shape[1:], P, Q, *w.shape)
