"""Find the bug: rows of 32 pixels through a Fourier transform, as the textbook has it.

There is one channel, and the filter has one row.

Hint: a textbook's convolution reverses the filter, and PyTorch's does not.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, H: tl.tensor, S: tl.constexpr
) -> None:
    row, i = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 32)
    angle = (i[:, None] * i[None, :] % 32).to(tl.float32) * 0.19634954084936207  # 2 pi / 32
    cos, sin = tl.cos(angle), tl.sin(angle)

    x = tl.load(x_ptr + row * 32 + i[None, :], mask=row < H, other=0.0)
    tap = S - 1 - i  # starter: tap = i
    w = tl.load(w_ptr + tap, mask=i < S, other=0.0)[:, None]
    x_re, x_im = tl.dot(x, cos, input_precision="ieee"), tl.dot(x, sin, input_precision="ieee")
    w_re, w_im = tl.sum(w * cos, 0)[None, :], tl.sum(w * sin, 0)[None, :]

    y_re, y_im = x_re * w_re - x_im * w_im, x_re * w_im + x_im * w_re
    y = tl.dot(y_re, cos, tl.dot(y_im, sin, input_precision="ieee"), input_precision="ieee") / 32
    q = i[None, :] - (S - 1)  # the first S - 1 have wrapped around
    tl.store(y_ptr + row * (33 - S) + q, y, mask=(row < H) & (q >= 0))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    kernel[(triton.cdiv(x.shape[1], 16),)](x, w, y, x.shape[1], w.shape[3])
