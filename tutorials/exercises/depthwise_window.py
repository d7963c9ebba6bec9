"""Find the bug: a window that slides down four rows of a depthwise layer, with no padding.

Hint: every channel has an image of its own, and what else?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    c, top = tl.program_id(2), tl.program_id(1) * 4
    q = tl.program_id(0) * 32 + tl.arange(0, 32)
    filter_ptr = w_ptr + c * R * S  # starter: filter_ptr = w_ptr

    row = tl.arange(0, 4)[:, None]
    acc = tl.zeros((4, 32), tl.float32)
    for s in range(S):
        for i in range(4 + R - 1):  # input row i is loaded once, and serves output row i - r
            x = tl.load(x_ptr + (c * H + top + i) * W + q + s, (top + i < H) & (q < Q), 0.0)
            r = i - row
            acc += x[None, :] * tl.load(filter_ptr + r * S + s, (r >= 0) & (r < R), 0.0)
    p = top + row
    tl.store(y_ptr + (c * P + p) * Q + q[None, :], acc, mask=(p < P) & (q < Q)[None, :])


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    C, P, Q = y.shape
    kernel[triton.cdiv(Q, 32), triton.cdiv(P, 4), C](x, w, y, *x.shape[1:], P, Q, *w.shape[2:])
