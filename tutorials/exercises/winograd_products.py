"""Write the four products of F(2, 3): two outputs of a 1x3 filter, with no fifth multiplication.

Hint: m1 and m2 belong to the points 1 and -1. Expand m1 + m2 and m1 - m2, and see what is missing
from each output. That is m0 for the first, and m3 for the second.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    q = 2 * (tl.program_id(0) * 64 + tl.arange(0, 64))  # the first output of each pair
    p, k, Q = tl.program_id(1), tl.program_id(2), W - 2
    zeros = tl.zeros((64,), tl.float32)
    m0, m1, m2, m3 = zeros, zeros, zeros, zeros  # each is summed over the channels
    for c in range(C):
        inputs, taps = x_ptr + (c * H + p) * W + q, w_ptr + (k * C + c) * 3
        d0, d1 = tl.load(inputs, q < W, 0.0), tl.load(inputs + 1, q + 1 < W, 0.0)
        d2, d3 = tl.load(inputs + 2, q + 2 < W, 0.0), tl.load(inputs + 3, q + 3 < W, 0.0)
        g0, g1, g2 = tl.load(taps), tl.load(taps + 1), tl.load(taps + 2)
        # yours: add one product to each of m0, m1, m2 and m3
        m0 += (d0 - d2) * g0
        m1 += (d1 + d2) * ((g0 + g1 + g2) / 2)
        m2 += (d2 - d1) * ((g0 - g1 + g2) / 2)
        m3 += (d3 - d1) * g2
        # end
    outputs = y_ptr + (k * H + p) * Q + q
    tl.store(outputs, m0 + m1 + m2, mask=q < Q)
    tl.store(outputs + 1, m1 - m2 + m3, mask=q + 1 < Q)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    """Launch the kernel. It takes a 1x3 filter, with no stride or padding."""
    (C, H, W), (K, _, Q) = x.shape, y.shape
    kernel[(triton.cdiv(Q, 128), H, K)](x, w, y, H, W, C)
