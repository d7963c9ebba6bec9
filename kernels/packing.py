"""The weight as a matrix with a row for each tap: the order in which the kernels walk it."""

import torch


def pack_weight(w: torch.Tensor) -> torch.Tensor:
    """The same [K, C, R, S] tensor, stored as [C, R, S, K]. It is copied unless it already is."""
    return w.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
