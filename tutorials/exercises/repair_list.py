"""Write the second sum, for a list of scattered outputs.

Outputs near zero must equal a sum in (c, r, s) order, bit for bit.

Hint: each entry has its own k, p and q, so both operands are loaded as blocks.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, indices_ptr: tl.tensor, count: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0) * 128 + tl.arange(0, 128)
    index = tl.load(indices_ptr + tl.minimum(entry, count - 1))  # (k * P + p) * Q + q
    # yours: sum each listed output again, and store it at y_ptr + index
    k, p, q = index // (P * Q), index // Q % P, index % Q
    acc = tl.zeros((128,), tl.float32)
    for crs in range(C * R * S):
        c, r, s = crs // (R * S), crs // S % R, crs % S
        x = tl.load(x_ptr + (c * H + p + r) * W + q + s)
        acc = tl.fma(x, tl.load(w_ptr + k * C * R * S + crs), acc)
    tl.store(y_ptr + index, acc, mask=entry < count)
    # end


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    y.copy_(torch.nn.functional.conv2d(x.double(), w.double()))  # stands for the FFT's result
    indices = (y.abs() < 2).flatten().nonzero()
    grid = (triton.cdiv(len(indices), 128),)
    kernel[grid](x, w, y, indices, len(indices), *x.shape[1:], *y.shape[1:], *w.shape[1:])
