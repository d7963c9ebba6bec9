"""Write the patch matrix, [C * R * S, pixels]. torch does the GEMM.

Hint: crs = (c * R + r) * S + s. Padding is a masked load that gives 0, and the 0 is stored.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, patches_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    R: tl.constexpr, S: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    crs, pixel = tl.program_id(1), tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.zeros((128,), tl.float32)
    # yours: set values to the input that term `crs` reads for each pixel
    c, r, s = crs // (R * S), crs // S % R, crs % S
    h, w = pixel // Q * STRIDE - PADDING + r, pixel % Q * STRIDE - PADDING + s
    inside = (h >= 0) & (h < H) & (w >= 0) & (w < W)
    values = tl.load(x_ptr + (c * H + h) * W + w, mask=inside, other=0.0)
    # end
    tl.store(patches_ptr + crs * P * Q + pixel, values, mask=pixel < P * Q)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (_, P, Q), CRS = y.shape, w[0].numel()
    patches = x.new_empty(CRS, P * Q)
    grid = triton.cdiv(P * Q, 128), CRS
    kernel[grid](x, patches, *x.shape[1:], P, Q, *w.shape[2:], stride, padding)
    torch.mm(w.flatten(1), patches, out=y.flatten(1))
