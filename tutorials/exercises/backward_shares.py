"""Find the bug: the weight's gradient of a 1x1 layer, right only on images of up to 64 pixels.

Hint: each program sums one split-K slice of the pixels. Where does it store its partial sum?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, partials_ptr: tl.tensor, pixels: tl.tensor,
    K: tl.constexpr, C: tl.constexpr,  # both are powers of two here
) -> None:  # fmt: skip
    slice_, k, c = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, C)[None, :]
    pixel = slice_ * 64 + tl.arange(0, 64)
    dy = tl.load(dy_ptr + k * pixels + pixel[None, :], mask=pixel[None, :] < pixels, other=0.0)
    x = tl.load(x_ptr + c * pixels + pixel[:, None], mask=pixel[:, None] < pixels, other=0.0)
    target = partials_ptr + (slice_ * K + k) * C + c  # starter: target = partials_ptr + k * C + c
    tl.store(target, tl.dot(dy, x, input_precision="ieee"))


def run(x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, stride: int, padding: int) -> None:
    (K, C, _, _), pixels = dw.shape, x[0].numel()
    partials = x.new_zeros(triton.cdiv(pixels, 64), *dw.shape)
    kernel[(len(partials),)](x, dy, partials, pixels, K, C)
    torch.sum(partials, 0, out=dw)
