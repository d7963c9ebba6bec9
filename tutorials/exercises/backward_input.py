"""Write the input's gradient: for a block of the input, add up the outputs that read it.

Hint: filter tap r of output row p read input row h = p * stride - padding + r. Solve for p, which
must be a whole number.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    dy_ptr: tl.tensor, w_ptr: tl.tensor, dx_ptr: tl.tensor,
    H: tl.tensor, W: tl.tensor, P: tl.tensor, Q: tl.tensor,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    c, pixel = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)
    h, w = pixel // W, pixel % W

    acc = tl.zeros((64,), tl.float32)
    for krs in range(K * R * S):
        k, r, s = krs // (R * S), krs // S % R, krs % S
        weight = tl.load(w_ptr + ((k * C + c) * R + r) * S + s)
        # yours: add weight times dy[k, p, q], where tap (r, s) of output (p, q) read (h, w)
        down, right = h + PADDING - r, w + PADDING - s
        p, q = down // STRIDE, right // STRIDE
        whole = (down >= 0) & (right >= 0) & (down % STRIDE == 0) & (right % STRIDE == 0)
        acc += weight * tl.load(dy_ptr + (k * P + p) * Q + q, whole & (p < P) & (q < Q), 0.0)
        # end
    tl.store(dx_ptr + c * H * W + pixel, acc, mask=pixel < H * W)


def run(dy: torch.Tensor, w: torch.Tensor, dx: torch.Tensor, stride: int, padding: int) -> None:
    C, H, W = dx.shape
    kernel[triton.cdiv(H * W, 64), C](dy, w, dx, H, W, *dy.shape[1:], *w.shape, stride, padding)
