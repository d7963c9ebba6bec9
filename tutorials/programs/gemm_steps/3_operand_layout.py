"""Lesson 4, step 3: make the pixels the rows of the GEMM, and repack the weight."""

import torch
import triton
import triton.language as tl

# If no axis of a load is known to be contiguous, Triton 3.6 spreads the threads along the first
# axis, and later releases spread them along the last.
FIRST_AXIS_WINS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def gather(windows: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the block [PIXELS, TAPS], with neighbouring threads on neighbouring pixels."""
    if FIRST_AXIS_WINS:
        block = tl.load(windows[:, None] + offsets[None, :], mask=mask, other=0.0)
    else:
        block = tl.load(windows[None, :] + offsets[:, None], mask=mask.T, other=0.0).T
    return block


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

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for first in range(0, CRS, BLOCK_TAPS):
        crs = first + tl.arange(0, BLOCK_TAPS)  # [TAPS] reduction indices
        c, r, s = crs // (R * S), crs // S % R, crs % S
        offsets = tl.max_contiguous((c * H + r) * W + s, 1)  # hide that filter taps are adjacent
        patches = gather(windows, offsets, (n < N)[:, None] & (crs < CRS)[None, :])
        w_mask = (crs < CRS)[:, None] & (k < K)[None, :]
        weights = tl.load(w_ptr + crs[:, None] * K + k[None, :], mask=w_mask, other=0.0)
        acc = tl.dot(patches, weights, acc, input_precision="ieee")  # the default is TF32

    y_ptrs = y_ptr + ((n * K * P + p) * Q + q)[:, None] + k[None, :] * P * Q
    tl.store(y_ptrs, acc, mask=(n < N)[:, None] & (k < K)[None, :])


def conv2d(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q = H - R + 1, W - S + 1
    y = x.new_empty(N, K, P, Q)
    w = w.permute(1, 2, 3, 0).contiguous()  # [C, R, S, K], which is the matrix [CRS, K]
    grid = triton.cdiv(N * P * Q, 64), triton.cdiv(K, 128)
    gemm_kernel[grid](
        x, w, y, N, C, H, W, K, R, S,
        BLOCK_PIXELS=64, BLOCK_K=128, BLOCK_TAPS=16, num_warps=4, num_stages=3,
    )  # fmt: skip
    return y
