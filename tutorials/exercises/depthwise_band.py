"""Write the band: the matrix that takes 32 inputs of a row to 16 outputs.

The layer is depthwise, with no padding, and its filter has at most 17 columns.

Hint: output j reads input i through filter tap i - j, if that is between 0 and S - 1.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    c, left = tl.program_id(2), tl.program_id(0) * 16
    p = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]  # [16, 1]
    i, j = tl.arange(0, 32), tl.arange(0, 16)  # a row's inputs and outputs, from `left` on

    acc = tl.zeros((16, 16), tl.float32)
    for r in range(R):
        w = left + i[None, :]
        rows = tl.load(x_ptr + (c * H + p + r) * W + w, (p < P) & (w < W), 0.0)  # [16, 32]
        band = tl.zeros((32, 16), tl.float32)
        # yours: set band[i, j] from row r of channel c's filter, with one load
        s = i[:, None] - j[None, :]
        band = tl.load(w_ptr + (c * R + r) * S + s, mask=(s >= 0) & (s < S), other=0.0)
        # end
        acc = tl.dot(rows, band, acc, input_precision="ieee")
    q = left + j[None, :]
    tl.store(y_ptr + (c * P + p) * Q + q, acc, mask=(p < P) & (q < Q))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    C, P, Q = y.shape
    kernel[triton.cdiv(Q, 16), triton.cdiv(P, 16), C](x, w, y, *x.shape[1:], P, Q, *w.shape[2:])
