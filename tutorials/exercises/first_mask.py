"""Find the bug: a 1x1 filter on one channel, which multiplies every pixel by one number.

It works when the image has a multiple of 64 pixels.

Hint: which offsets does the last program have, and which of them exist?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, pixels: tl.tensor) -> None:
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)
    exists = pixel < pixels  # starter: exists = pixel >= 0
    tl.store(y_ptr + pixel, tl.load(x_ptr + pixel, mask=exists) * tl.load(w_ptr), mask=exists)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    kernel[(triton.cdiv(x.numel(), 64),)](x, w, y, x.numel())
