# %% [markdown]
# # Lesson 2: use each loaded value again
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
# A program computes a tile: a block of pixels by a block of output channels, in one image.


# %%
@triton.jit
def tiled_kernel(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, y_ptr: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    K: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    P, Q = H - R + 1, W - S + 1
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]  # [PIXELS, 1]
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]  # [1, K]
    n, p, q = tl.program_id(2), pixel // Q, pixel % Q

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for c in range(C):
        for r in range(R):
            x_row = x_ptr + ((n * C + c) * H + p + r) * W + q  # [PIXELS, 1] pointers
            w_row = packed_ptr + (c * R + r) * S * K + k  # [1, K] pointers
            # Unrolled, the next taps' loads are under way while this tap's products are added.
            for s in tl.range(S, loop_unroll_factor=16):
                inputs = tl.load(x_row + s, mask=pixel < P * Q, other=0.0)  # [PIXELS, 1]
                weights = tl.load(w_row + s * K, mask=k < K, other=0.0)  # [1, K]
                acc = tl.fma(inputs, weights, acc)  # adds their outer product, [PIXELS, K]

    tl.store(y_ptr + (n * K + k) * P * Q + pixel, acc, mask=(pixel < P * Q) & (k < K))


# %% [markdown]
# The launcher first repacks the weight, so that the output channels are adjacent in memory.


# %%
def conv2d(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q = H - R + 1, W - S + 1
    y = x.new_empty(N, K, P, Q)
    packed = w.permute(1, 2, 3, 0).contiguous()  # [C, R, S, K]
    grid = triton.cdiv(P * Q, 128), triton.cdiv(K, 16), N
    tiled_kernel[grid](
        x, packed, y, C, H, W, K, R, S, BLOCK_PIXELS=128, BLOCK_K=16, num_warps=1, maxnreg=168
    )
    return y


# %% [markdown]
# Check it against torch in float64, on sizes that fit no block. With a GPU, time the ranked shape.

# %%
if __name__ == "__main__":
    x, w = torch.randn(2, 3, 13, 15, device=DEVICE), torch.randn(21, 3, 3, 2, device=DEVICE)
    exact = torch.conv2d(x.double(), w.double())
    error = (conv2d(x, w) - exact).norm() / exact.norm()
    print(f"error against float64: {error:.1e}")
    assert error < 2e-6

    if DEVICE == "cuda":
        x, w = torch.randn(1, 128, 256, 256).cuda(), torch.randn(128, 128, 32, 32).cuda()
        print(f"ranked shape: {triton.testing.do_bench(lambda: conv2d(x, w)):.2f} ms")
