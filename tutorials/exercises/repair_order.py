"""Find the bug: this repair is as accurate as the reference, and is still rejected.

Outputs near zero must equal a sum in (c, r, s) order, bit for bit.

Hint: in fp32, (a + b) + c is not a + (b + c).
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
    window = x_ptr + index // Q % P * W + index % Q
    weights = w_ptr + index // (P * Q) * C * R * S
    acc = tl.zeros((128,), tl.float32)
    for i in range(C * R * S):
        c, rs = i // (R * S), i % (R * S)  # starter: c, rs = i % C, i // C
        x = tl.load(window + (c * H + rs // S) * W + rs % S)
        acc = tl.fma(x, tl.load(weights + c * R * S + rs), acc)
    tl.store(y_ptr + index, acc, mask=entry < count)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    y.copy_(torch.nn.functional.conv2d(x.double(), w.double()))  # stands for the FFT's result
    indices = (y.abs() < 2).flatten().nonzero()
    grid = (triton.cdiv(len(indices), 128),)
    kernel[grid](x, w, y, indices, len(indices), *x.shape[1:], *y.shape[1:], *w.shape[1:])
