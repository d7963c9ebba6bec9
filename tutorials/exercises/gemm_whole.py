"""Write a whole implicit GEMM from nothing: the kernel, and the code that launches it.

The stride is 1 and the padding 0. Any correct kernel passes, but try to use tl.dot.

Hint: give a program 64 pixels by 32 channels, and loop over the reduction 16 terms at a time. Three
things need a mask: pixels past P * Q, channels past K, and reduction indices past C * R * S. The
weight arrives as the matrix [K, C * R * S], so index it that way or repack it.
"""

import torch
import triton
import triton.language as tl


# yours: the kernel, under @triton.jit
@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    windows = x_ptr + pixel // Q * W + pixel % Q

    acc = tl.zeros((64, 32), tl.float32)
    for first in range(0, C * R * S, 16):
        crs = first + tl.arange(0, 16)
        c, r, s = crs // (R * S), crs // S % R, crs % S
        x_mask, w_mask = (pixel < P * Q) & (c < C)[None, :], (c < C)[:, None] & (k < K)
        patches = tl.load(windows + ((c * H + r) * W + s)[None, :], mask=x_mask, other=0.0)
        weights = tl.load(w_ptr + k * C * R * S + crs[:, None], mask=w_mask, other=0.0)
        acc = tl.dot(patches, weights, acc, input_precision="ieee")
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))
    # end


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (C, H, W), (K, _, R, S), (_, P, Q) = x.shape, w.shape, y.shape
    # yours: launch it
    kernel[triton.cdiv(P * Q, 64), triton.cdiv(K, 32)](x, w, y, H, W, P, Q, K, C, R, S)
    # end
