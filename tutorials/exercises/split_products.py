"""Write the split: a 1x1 convolution at fp32 accuracy, from fp16 products alone.

As it stands, the kernel only rounds its operands to fp16, which gives their high parts.

Hint: low = ((v - high.to(tl.float32)) * 2048).to(tl.float16).
Three of the four products matter. You can leave out low times low.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, pixels: tl.tensor,
    K: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    c = tl.arange(0, C)  # C is a power of two here, so one block holds the whole sum
    x = tl.load(x_ptr + c[None, :] * pixels + pixel, mask=pixel < pixels, other=0.0)  # [64, C]
    w = tl.load(w_ptr + k * C + c[:, None], mask=k < K, other=0.0)  # [C, 32]

    x_high, w_high = x.to(tl.float16), w.to(tl.float16)
    acc = tl.dot(x_high, w_high)
    # yours: add to acc what the rounding dropped. Give tl.dot only fp16 operands
    x_low = ((x - x_high.to(tl.float32)) * 2048).to(tl.float16)
    w_low = ((w - w_high.to(tl.float32)) * 2048).to(tl.float16)
    acc += tl.dot(x_low, w_high, tl.dot(x_high, w_low)) / 2048
    # end
    tl.store(y_ptr + k * pixels + pixel, acc, mask=(pixel < pixels) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (K, C, _, _), pixels = w.shape, y[0].numel()
    kernel[triton.cdiv(pixels, 64), triton.cdiv(K, 32)](x, w, y, pixels, K, C)
