# %% [markdown]
# # Lesson 3: convolution is a matrix product
#
# The input `x` is [N, C, H, W], the weight `w` is [K, C, R, S] and the output `y` is [N, K, P, Q].
# All three are contiguous fp32 tensors. The stride is 1, and there is no padding.

# %%
import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # this must come before triton is imported

import triton
import triton.language as tl

# %% [markdown]
# The first kernel copies one image's windows into the patch matrix, [CRS, pixels].
# Its rows go by the reduction index, `crs`. A program takes a block of pixels in one input channel.


# %%
@triton.jit
def unfold_kernel(
    x_ptr: tl.tensor, patches_ptr: tl.tensor, start: tl.tensor, count: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, R: tl.constexpr, S: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `count` columns of the patch matrix. Column i is the window of pixel `start + i`."""
    column = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    c, Q = tl.program_id(1), W - S + 1
    p, q = (start + column) // Q, (start + column) % Q
    for r in range(R):
        for s in range(S):
            inputs = tl.load(x_ptr + (c * H + p + r) * W + q + s, mask=column < count)
            crs = (c * R + r) * S + s
            tl.store(patches_ptr + crs * count + column, inputs, mask=column < count)


# %% [markdown]
# The second is a tiled GEMM: y[pixel, k] = sum over crs of patches[crs, pixel] * packed[crs, k].
# BLOCK_PIXELS, BLOCK_K and BLOCK_TAPS are its block sizes along a GEMM's M, N and K.


# %%
@triton.jit
def matmul_kernel(
    patches_ptr: tl.tensor, packed_ptr: tl.tensor, y_ptr: tl.tensor,
    start: tl.tensor, count: tl.tensor, PIXELS: tl.constexpr, K: tl.constexpr, CRS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]  # [PIXELS, 1]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]  # [1, K]

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for first in range(0, CRS, BLOCK_TAPS):
        crs = first + tl.arange(0, BLOCK_TAPS)  # [TAPS] reduction indices
        patches_mask = (column < count) & (crs[None, :] < CRS)  # [PIXELS, TAPS]
        weights_mask = (crs[:, None] < CRS) & (k < K)  # [TAPS, K]
        patches = tl.load(patches_ptr + crs[None, :] * count + column, patches_mask, other=0.0)
        weights = tl.load(packed_ptr + crs[:, None] * K + k, weights_mask, other=0.0)
        acc = tl.dot(patches, weights, acc, input_precision="ieee")  # the default is TF32

    tl.store(y_ptr + k * PIXELS + start + column, acc, mask=(column < count) & (k < K))


# %% [markdown]
# The patches are about R * S times as large as the input, so the launcher makes a chunk at a time.


# %%
def conv2d(x: torch.Tensor, w: torch.Tensor, chunk: int = 4096) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q, CRS = H - R + 1, W - S + 1, C * R * S
    y, patches = x.new_empty(N, K, P, Q), x.new_empty(CRS * min(chunk, P * Q))
    packed = w.permute(1, 2, 3, 0).contiguous()  # [C, R, S, K], which is the matrix [CRS, K]
    for n in range(N):
        for start in range(0, P * Q, chunk):
            count = min(chunk, P * Q - start)
            grid = triton.cdiv(count, 256), C
            unfold_kernel[grid](x[n], patches, start, count, H, W, R, S, BLOCK_PIXELS=256)
            grid = triton.cdiv(count, 32), triton.cdiv(K, 64)
            matmul_kernel[grid](
                patches, packed, y[n], start, count, P * Q, K, CRS,
                BLOCK_PIXELS=32, BLOCK_K=64, BLOCK_TAPS=32, num_warps=4, num_stages=3,
            )  # fmt: skip
    return y


# %% [markdown]
# Check it against torch in float64, on sizes that fit no block. With a GPU, time the ranked shape.

# %%
if __name__ == "__main__":
    x, w = torch.randn(2, 5, 9, 11, device=DEVICE), torch.randn(70, 5, 3, 4, device=DEVICE)
    exact = torch.conv2d(x.double(), w.double())
    error = (conv2d(x, w) - exact).norm() / exact.norm()
    print(f"error against float64: {error:.1e}")
    assert error < 2e-6

    if DEVICE == "cuda":
        x, w = torch.randn(1, 128, 256, 256).cuda(), torch.randn(128, 128, 32, 32).cuda()
        print(f"ranked shape: {triton.testing.do_bench(lambda: conv2d(x, w)):.2f} ms")
