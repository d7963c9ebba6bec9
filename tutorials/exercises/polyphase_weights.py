"""Write the Toeplitz weights: a long filter on one row, as a short one on 16 phases.

The matrices are built on the chip, one in each iteration, and never stored. There is no padding.

Hint: output 16 * b + i meets input 16 * (b + r) + j. Their distance is the filter tap that
joins them, if the filter is that long and the distance is not negative.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor,
    W: tl.tensor, Q: tl.tensor, S: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]  # [1, BLOCKS]
    i, j = tl.arange(0, 16), tl.arange(0, 16)  # the phases of the output and of the input

    acc = tl.zeros((16, 64), tl.float32)
    for r in range(TAPS):
        sample = 16 * (b + r) + j[:, None]
        phases = tl.load(x_ptr + sample, mask=sample < W, other=0.0)  # [16, BLOCKS]
        matrix = tl.zeros((16, 16), tl.float32)
        # yours: set matrix[i, j] for the input that is r blocks further on, with one load
        s = 16 * r + j[None, :] - i[:, None]
        matrix = tl.load(w_ptr + s, mask=(s >= 0) & (s < S), other=0.0)
        # end
        acc = tl.dot(matrix, phases, acc, input_precision="ieee")
    q = 16 * b + i[:, None]
    tl.store(y_ptr + q, acc, mask=q < Q)


def run(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, stride: int, padding: int) -> None:
    W, S, Q = x.numel(), w.numel(), y.numel()
    kernel[(triton.cdiv(Q, 16 * 64),)](x, w, y, W, Q, S, triton.cdiv(S - 1, 16) + 1)
