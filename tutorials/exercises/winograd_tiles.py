"""Find the bug: F(2x2, 3x3) in one kernel, which makes 2x2 outputs from each tile of 4x4 inputs.

Hint: which inputs do the outputs of the second tile need? Neighbouring tiles must overlap.
"""

import functools

import torch
import triton
import triton.language as tl

# Zeros fill each matrix up to 4x4.
BT = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]]
G = [[1, 0, 0, 0], [0.5, 0.5, 0.5, 0], [0.5, -0.5, 0.5, 0], [0, 0, 1, 0]]
AT = [[1, 1, 1, 0], [0, 1, -1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]


@triton.jit
def transform(matrix: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Return matrix @ square @ matrix.T for each square. Both arguments are [1 or tiles, 4, 4]."""
    half_done = tl.sum(matrix[:, :, :, None] * squares[:, None, :, :], 2)
    return tl.sum(half_done[:, :, None, :] * matrix[:, None, :, :], 3)


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, matrices_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    tile, k = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None, None], tl.program_id(1)
    r, s = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    P, Q, matrix = H - 2, W - 2, matrices_ptr + r * 4 + s
    i, j = tile // tl.cdiv(Q, 2), tile % tl.cdiv(Q, 2)
    h, w = 2 * i + r, 2 * j + s  # starter: h, w = 4 * i + r, 4 * j + s

    acc = tl.zeros((128, 4, 4), tl.float32)
    for c in range(C):
        d = tl.load(x_ptr + (c * H + h) * W + w, (h < H) & (w < W), 0.0)
        g = tl.load(w_ptr + ((k * C + c) * 3 + r) * 3 + s, (r < 3) & (s < 3), 0.0)
        acc += transform(tl.load(matrix), d) * transform(tl.load(matrix + 16), g)

    y, p, q = transform(tl.load(matrix + 32), acc), 2 * i + r, 2 * j + s
    tl.store(y_ptr + (k * P + p) * Q + q, y, mask=(r < 2) & (s < 2) & (p < P) & (q < Q))


@functools.cache
def matrices(device: torch.device) -> torch.Tensor:
    return torch.tensor([BT, G, AT], device=device)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    """Launch the kernel. It takes a 3x3 filter, with no stride or padding."""
    (C, H, W), (K, P, Q) = x.shape, y.shape
    tiles = triton.cdiv(P, 2) * triton.cdiv(Q, 2)
    kernel[(triton.cdiv(tiles, 128), K)](x, w, y, matrices(x.device), H, W, C)
