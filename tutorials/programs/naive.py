# %% [markdown]
# # Lesson 1: the definition of convolution, in parallel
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
# A program computes one block of pixels, in one output channel of one image.


# %%
@triton.jit
def naive_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    K: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    P, Q = H - R + 1, W - S + 1
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]
    k, n = tl.program_id(1), tl.program_id(2)
    p, q = pixel // Q, pixel % Q  # the pixels are counted row by row
    exists = pixel < P * Q  # the last block runs past the last pixel

    acc = tl.zeros((BLOCK_PIXELS,), tl.float32)
    for c in range(C):
        for r in range(R):
            x_row = x_ptr + ((n * C + c) * H + p + r) * W + q  # [PIXELS] pointers
            w_row = w_ptr + ((k * C + c) * R + r) * S  # one pointer
            for s in range(S):
                inputs = tl.load(x_row + s, mask=exists, other=0.0)  # [PIXELS]
                acc = tl.fma(inputs, tl.load(w_row + s), acc)  # inputs * weight + acc

    tl.store(y_ptr + (n * K + k) * P * Q + pixel, acc, mask=exists)


# %% [markdown]
# The launcher runs on the host. It allocates the output and starts the grid of programs.


# %%
def conv2d(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q = H - R + 1, W - S + 1
    y = x.new_empty(N, K, P, Q)
    grid = triton.cdiv(P * Q, 128), K, N
    naive_kernel[grid](x, w, y, C, H, W, K, R, S, BLOCK_PIXELS=128)
    return y


# %% [markdown]
# Check it against torch in float64, on sizes that fit no block. With a GPU, time the ranked shape.

# %%
if __name__ == "__main__":
    x, w = torch.randn(2, 3, 19, 21, device=DEVICE), torch.randn(5, 3, 3, 2, device=DEVICE)
    exact = torch.conv2d(x.double(), w.double())
    error = (conv2d(x, w) - exact).norm() / exact.norm()
    print(f"error against float64: {error:.1e}")
    assert error < 2e-6

    if DEVICE == "cuda":
        x, w = torch.randn(1, 128, 256, 256).cuda(), torch.randn(128, 128, 32, 32).cuda()
        print(f"ranked shape: {triton.testing.do_bench(lambda: conv2d(x, w)):.2f} ms")
