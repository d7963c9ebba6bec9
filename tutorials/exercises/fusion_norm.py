"""Write the epilogue: a 1x1 layer and an eval-mode BatchNorm, from the norm's four vectors.

Hint: the norm is (acc - mean) / sqrt(variance + eps) * scale + shift. Load each vector at `k`,
which is a row, so that it broadcasts over the pixels. Mask the loads with k < K.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    mean_ptr: tl.tensor, variance_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor,
    eps: tl.tensor, K: tl.tensor, PIXELS: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    pixel, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, C, 16):
        c = first + tl.arange(0, 16)
        x = tl.load(x_ptr + c[None, :] * PIXELS + pixel, pixel < PIXELS, 0.0)
        w = tl.load(w_ptr + k * C + c[:, None], k < K, 0.0)
        acc = tl.dot(x, w, acc, input_precision="ieee")
    # yours: apply the norm to acc, and store it. Each of the four vectors is [K].
    a = tl.load(scale_ptr + k, k < K, 0.0) * tl.rsqrt(tl.load(variance_ptr + k, k < K, 1.0) + eps)
    b = tl.load(shift_ptr + k, k < K, 0.0) - tl.load(mean_ptr + k, k < K, 0.0) * a
    tl.store(y_ptr + k * PIXELS + pixel, acc * a + b, mask=(k < K) & (pixel < PIXELS))
    # end


def run(
    x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int,
    norm: list[torch.Tensor], eps: float,
) -> None:  # fmt: skip
    """Launch the kernel. It takes a multiple of 16 input channels, and up to 64 output channels."""
    pixels = y[0].numel()
    kernel[(triton.cdiv(pixels, 64),)](x, w, y, *norm, eps, len(y), pixels, len(x))
