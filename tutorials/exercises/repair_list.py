"""Write the second sum, for a list of scattered outputs.

Outputs near zero must have the very bits of a sum in (c, r, s) order.

Hint: each entry has its own k, p and q, so both operands are loaded as blocks.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, places_ptr: tl.tensor, count: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0) * 128 + tl.arange(0, 128)
    place = tl.load(places_ptr + tl.minimum(entry, count - 1))  # (k * P + p) * Q + q
    # yours: sum each listed output again, and store it at y_ptr + place
    k, p, q = place // (P * Q), place // Q % P, place % Q
    acc = tl.zeros((128,), tl.float32)
    for tap in range(C * R * S):
        x = tl.load(x_ptr + (tap // (R * S) * H + p + tap // S % R) * W + q + tap % S)
        acc = tl.fma(x, tl.load(w_ptr + k * C * R * S + tap), acc)
    tl.store(y_ptr + place, acc, mask=entry < count)
    # end


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    y.copy_(torch.nn.functional.conv2d(x.double(), w.double()))  # stands for the FFT's result
    places = (y.abs() < 2).flatten().nonzero()
    grid = (triton.cdiv(len(places), 128),)
    kernel[grid](x, w, y, places, len(places), *x.shape[1:], *y.shape[1:], *w.shape[1:])
