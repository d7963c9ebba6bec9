"""Lesson 4, step 1: y[k, pixel] = w[k, crs] @ patches[crs, pixel], written the obvious way."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    K: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    P, Q = H - R + 1, W - S + 1
    CRS: tl.constexpr = C * R * S
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    n, p, q = pixel // (P * Q), pixel // Q % P, pixel % Q
    windows = x_ptr + (n * C * H + p) * W + q  # [PIXELS] pointers to each window's corner

    acc = tl.zeros((BLOCK_K, BLOCK_PIXELS), tl.float32)
    for first in range(0, CRS, BLOCK_TAPS):
        crs = first + tl.arange(0, BLOCK_TAPS)  # [TAPS] reduction indices
        c, r, s = crs // (R * S), crs // S % R, crs % S
        offsets = (c * H + r) * W + s  # [TAPS] from a window's corner to each term's input
        x_mask = (crs < CRS)[:, None] & (n < N)[None, :]
        patches = tl.load(offsets[:, None] + windows[None, :], mask=x_mask, other=0.0)
        w_mask = (k < K)[:, None] & (crs < CRS)[None, :]
        weights = tl.load(w_ptr + k[:, None] * CRS + crs[None, :], mask=w_mask, other=0.0)
        acc = tl.dot(weights, patches, acc, input_precision="ieee")  # the default is TF32

    y_ptrs = y_ptr + k[:, None] * P * Q + ((n * K * P + p) * Q + q)[None, :]
    tl.store(y_ptrs, acc, mask=(k < K)[:, None] & (n < N)[None, :])


def conv2d(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q = H - R + 1, W - S + 1
    y = x.new_empty(N, K, P, Q)
    grid = triton.cdiv(N * P * Q, 64), triton.cdiv(K, 128)
    gemm_kernel[grid](
        x, w, y, N, C, H, W, K, R, S,
        BLOCK_PIXELS=64, BLOCK_K=128, BLOCK_TAPS=16, num_warps=4, num_stages=3,
    )  # fmt: skip
    return y
