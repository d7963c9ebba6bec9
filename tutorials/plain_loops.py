"""Lesson 0's convolution as plain Python loops. It is for reading, and far too slow to use."""

import itertools

import torch


def conv2d_loops(
    x: torch.Tensor, w: torch.Tensor, stride: int = 1, padding: int = 0, dilation: int = 1
) -> torch.Tensor:
    N, C, H, W = x.shape
    K, C, R, S = w.shape
    P = (H + 2 * padding - (R - 1) * dilation - 1) // stride + 1
    Q = (W + 2 * padding - (S - 1) * dilation - 1) // stride + 1

    y = x.new_zeros(N, K, P, Q)
    for n, k, p, q in itertools.product(range(N), range(K), range(P), range(Q)):  # each output
        for c, r, s in itertools.product(range(C), range(R), range(S)):  # its reduction
            row = p * stride - padding + r * dilation
            column = q * stride - padding + s * dilation
            if 0 <= row < H and 0 <= column < W:  # outside the image lie zeros
                y[n, k, p, q] += x[n, c, row, column] * w[k, c, r, s]
    return y
