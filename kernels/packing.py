"""The weight as a matrix with a row for each tap: the order in which the kernels walk it."""

import torch


def pack_weight(w: torch.Tensor, groups: int = 1) -> torch.Tensor:
    """[groups * K, C, R, S] -> [groups, C, R, S, K], so that one tap's weights are adjacent."""
    return w.unflatten(0, (groups, -1)).permute(0, 2, 3, 4, 1).contiguous()
