#!POPCORN leaderboard conv2d_v2
#!POPCORN gpu H100

# %% [markdown]
# # Lesson 4: an autotuned implicit GEMM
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
# Triton times every config on the first call with a new shape, and then keeps the fastest.

# %%
CONFIGS = [
    triton.Config({"BLOCK_PIXELS": 32, "BLOCK_K": 128}, num_warps=2, num_stages=3, maxnreg=168),
    triton.Config({"BLOCK_PIXELS": 64, "BLOCK_K": 128}, num_warps=4, num_stages=3, maxnreg=168),
    triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 64}, num_warps=4, num_stages=3, maxnreg=168),
]
# With no GPU there is nothing to time: every config scores 0, and the first one runs.
TIMER = None if DEVICE == "cuda" else lambda call, quantiles: 0
# If no axis of a load is known to be contiguous, Triton 3.6 spreads the threads along the first
# axis, and later releases spread them along the last.
FIRST_AXIS_WINS = tl.constexpr(triton.__version__.startswith("3.6."))


# %%
@triton.jit
def gather(windows: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the block [PIXELS, TAPS], with neighbouring threads on neighbouring pixels."""
    if FIRST_AXIS_WINS:
        block = tl.load(windows[:, None] + offsets[None, :], mask=mask, other=0.0)
    else:
        block = tl.load(windows[None, :] + offsets[:, None], mask=mask.T, other=0.0).T
    return block


@triton.autotune(CONFIGS, key=["N", "C", "H", "W", "K", "R", "S"], do_bench=TIMER)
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


# %%
def conv2d(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    P, Q = H - R + 1, W - S + 1
    y = x.new_empty(N, K, P, Q)
    w = w.permute(1, 2, 3, 0).contiguous()  # [C, R, S, K], which is the matrix [CRS, K]

    def grid(config: dict[str, int]) -> tuple[int, int]:  # it depends on the config that is chosen
        return triton.cdiv(N * P * Q, config["BLOCK_PIXELS"]), triton.cdiv(K, config["BLOCK_K"])

    gemm_kernel[grid](x, w, y, N, C, H, W, K, R, S, BLOCK_TAPS=16)
    return y


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Convolve the leaderboard's input and weight. Its third tensor is a spare output."""
    return conv2d(data[0], data[1])


# %% [markdown]
# Check it against torch in float64, on sizes that fit no block. With a GPU, time the ranked shape.

# %%
if __name__ == "__main__":
    x, w = torch.randn(2, 3, 11, 13, device=DEVICE), torch.randn(130, 3, 3, 2, device=DEVICE)
    exact = torch.conv2d(x.double(), w.double())
    error = (conv2d(x, w) - exact).norm() / exact.norm()
    print(f"error against float64: {error:.1e}")
    assert error < 2e-6

    if DEVICE == "cuda":
        x, w = torch.randn(1, 128, 256, 256).cuda(), torch.randn(128, 128, 32, 32).cuda()
        print(f"ranked shape: {triton.testing.do_bench(lambda: conv2d(x, w)):.2f} ms")
        print(f"the fastest config: {gemm_kernel.best_config}")
