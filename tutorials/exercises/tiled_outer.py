"""Write one iteration of the main loop, for a tile of 64 pixels by 8 output channels.

The weight arrives packed as [C, R, S, K]. There is no stride and no padding.

Hint: load a [64, 1] column of inputs and a [1, 8] row of weights. Their product broadcasts.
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
    k = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]  # [1, 8]

    acc = tl.zeros((64, 8), tl.float32)
    for crs in range(C * R * S):
        c, h, w = crs // (R * S), pixel // Q + crs // S % R, pixel % Q + crs % S
        # yours: add this term's 64 x 8 products to acc, with two loads
        x = tl.load(x_ptr + (c * H + h) * W + w, mask=pixel < P * Q, other=0.0)
        acc += x * tl.load(w_ptr + crs * K + k, mask=k < K, other=0.0)
        # end
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    K, P, Q = y.shape
    grid = triton.cdiv(P * Q, 64), triton.cdiv(K, 8)
    kernel[grid](x, w.permute(1, 2, 3, 0).contiguous(), y, *x.shape[1:], P, Q, *w.shape)
