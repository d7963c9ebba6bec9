"""A substitute for the leaderboard's `task.py`, which a submission may import."""

import torch

input_t = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
output_t = torch.Tensor
TestSpec = dict
