"""Autotune this implicit GEMM: give it three configs or more, a key and a grid function.

The kernel is right as it stands. Every config will be run and checked, and must compile. The
check supplies a timer, so you need no `do_bench`.

Hint: put @triton.autotune(configs, key=[...]) above @triton.jit. The launch no longer passes the
block sizes, so the grid must be a function that reads them from its argument.
"""

import torch
import triton
import triton.language as tl


# yours: the decorator, with configs that differ in BLOCK_PIXELS and BLOCK_K
@triton.autotune(
    [
        triton.Config({"BLOCK_PIXELS": 64, "BLOCK_K": 32}, num_warps=4),
        triton.Config({"BLOCK_PIXELS": 32, "BLOCK_K": 64}, num_warps=2),
        triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 64}, num_warps=4),
    ],
    key=["H", "W", "K", "C", "R", "S"],
)
# end
@triton.jit
def kernel(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, y_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]  # [PIXELS, 1]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]  # [1, K]
    windows = x_ptr + pixel // Q * W + pixel % Q

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for first in range(0, C * R * S, 16):
        crs = first + tl.arange(0, 16)
        c, r, s = crs // (R * S), crs // S % R, crs % S
        x_mask, w_mask = (pixel < P * Q) & (c < C)[None, :], (c < C)[:, None] & (k < K)
        patches = tl.load(windows + ((c * H + r) * W + s)[None, :], mask=x_mask, other=0.0)
        weights = tl.load(packed_ptr + crs[:, None] * K + k, mask=w_mask, other=0.0)
        acc = tl.dot(patches, weights, acc, input_precision="ieee")
    tl.store(y_ptr + k * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    (C, H, W), (K, _, R, S), (_, P, Q) = x.shape, w.shape, y.shape
    args = x, w.permute(1, 2, 3, 0).contiguous(), y, H, W, P, Q, K, C, R, S

    # yours: a grid function. Then launch with it below, and stop passing the block sizes
    def grid(config: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(P * Q, config["BLOCK_PIXELS"]), triton.cdiv(K, config["BLOCK_K"])

    # end
    kernel[grid](*args)  # starter: kernel[(P * Q + 63) // 64, (K + 31) // 32](*args, 64, 32)
