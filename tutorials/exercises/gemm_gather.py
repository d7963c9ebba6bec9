"""Write the gather: one block of the patch matrix, read straight from the input.

Hint: decode c, r and s as rows [1, 16], and add them to the columns top and left. Mask the
padding, and the reduction indices past C * R * S.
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
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    top, left = pixel // Q * STRIDE - PADDING, pixel % Q * STRIDE - PADDING

    acc = tl.zeros((64, 32), tl.float32)
    for first in range(0, C * R * S, 16):
        crs = first + tl.arange(0, 16)  # reduction indices, in (c, r, s) order
        patches = tl.zeros((64, 16), tl.float32)
        # yours: set patches to what each of the 16 terms reads for each of the 64 pixels
        term = crs[None, :]
        c, h, w = term // (R * S), top + term // S % R, left + term % S
        inside = (c < C) & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        patches = tl.load(x_ptr + (c * H + h) * W + w, mask=inside, other=0.0)
        # end
        exists = (crs[:, None] < C * R * S) & (k < K)
        weights = tl.load(w_ptr + k * C * R * S + crs[:, None], mask=exists, other=0.0)  # [16, 32]
        acc = tl.dot(patches, weights, acc, input_precision="ieee")
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    K, P, Q = y.shape
    grid = triton.cdiv(P * Q, 64), triton.cdiv(K, 32)
    kernel[grid](x, w, y, *x.shape[1:], P, Q, *w.shape, stride, padding)
