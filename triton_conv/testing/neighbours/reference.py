"""A substitute for the leaderboard's `reference.py`. With no GPU, its tensors are on the CPU."""

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.testing.neighbours.task import input_t, output_t
from triton_conv.testing.neighbours.utils import (
    DeterministicContext,
    get_device,
    make_match_reference,
)


def ref_kernel(data: input_t) -> output_t:
    with DeterministicContext():
        return torch.conv2d(data[0], data[1])


def generate_input(size: int, kernelsize: int, channels: int, batch: int, seed: int) -> input_t:
    problem = leaderboard.task(size, kernelsize, channels, batch)
    case = Case.random(problem, get_device().type, seed=seed)
    return case.x, case.w, case.poisoned_output()


check_implementation = make_match_reference(
    ref_kernel, rtol=leaderboard.TOLERANCE, atol=leaderboard.TOLERANCE
)
