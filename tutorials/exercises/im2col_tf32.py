"""Find the bug: the patches are right, and the GEMM is nearly right.

Hint: what does tl.dot do with fp32 operands, unless told otherwise?
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    patches_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, pixels: tl.tensor,
    K: tl.constexpr, CRS: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]  # [64, 1]
    k = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]  # [1, 32]
    acc = tl.zeros((64, 32), tl.float32)
    for first in range(0, CRS, 16):
        crs = first + tl.arange(0, 16)
        across, down = crs[None, :], crs[:, None]
        a = tl.load(patches_ptr + across * pixels + pixel, (across < CRS) & (pixel < pixels), 0.0)
        b = tl.load(w_ptr + k * CRS + down, (down < CRS) & (k < K), 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")  # starter: acc = tl.dot(a, b, acc)
    tl.store(y_ptr + k * pixels + pixel, acc, mask=(pixel < pixels) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    patches = torch.nn.functional.unfold(x, w.shape[2:], padding=padding, stride=stride)
    (CRS, pixels), K = patches.shape, len(w)
    kernel[triton.cdiv(pixels, 64), triton.cdiv(K, 32)](patches, w, y, pixels, K, CRS)
