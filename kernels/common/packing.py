"""The weight as a matrix with a row for each tap: the order in which the kernels walk it."""

import torch


def pack_weight(w: torch.Tensor) -> torch.Tensor:
    """The same [K, C, R, S] tensor, stored as [C, R, S, K]. It is copied unless it already is."""
    K, _, R, S = w.shape
    strides = 1, R * S * K, S * K, K
    return w if w.stride() == strides else w.new_empty_strided(w.shape, strides).copy_(w)
