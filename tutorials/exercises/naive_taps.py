"""Write the reduction over c, r and s, for a block of pixels of one output channel.

There is no stride and no padding.

Hint: x[c, h, w] is at (c * H + h) * W + w. For pixel (p, q), the filter tap (r, s) reads the input
at (p + r, q + s).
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
    k, pixel = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)
    p, q, exists = pixel // Q, pixel % Q, pixel < P * Q

    acc = tl.zeros((64,), tl.float32)
    # yours: for each c, r and s, load 64 inputs and one weight, and add their product to acc
    for c in range(C):
        for r in range(R):
            for s in range(S):
                x = tl.load(x_ptr + (c * H + p + r) * W + q + s, mask=exists, other=0.0)
                acc += x * tl.load(w_ptr + ((k * C + c) * R + r) * S + s)
    # end
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=exists)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    K, P, Q = y.shape
    grid = triton.cdiv(P * Q, 64), K
    kernel[grid](x, w, y, *x.shape[1:], P, Q, *w.shape)
