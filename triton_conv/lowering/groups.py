"""Narrow groups, merged into wider ones whose weights are block-diagonal.

A group of 8 channels in 16 bits is half a sector of memory, and half of the narrowest product. Four
of them together do no more work on the tensor cores than one did, and their loads are whole.

fp32 layers are left alone: merged groups would share a pixel's scale, so a huge value in one would
cost its neighbours their precision.
"""

import dataclasses

import torch

from triton_conv.core.problem import Problem

MOST_INPUTS, MOST_OUTPUTS = 32, 64  # channels of a merged group


def merged(problem: Problem) -> Problem:
    """Of a forward problem. A depthwise layer has a rung of its own, and is left alone too."""
    C, K = problem.C // problem.groups, problem.K // problem.groups
    if problem.dtype == torch.float32 or C == 1:
        return problem
    most = max(min(MOST_INPUTS // C, MOST_OUTPUTS // K), 1)
    count = max(it for it in range(1, most + 1) if problem.groups % it == 0)
    if count == 1:
        return problem
    return dataclasses.replace(problem, groups=problem.groups // count, filled=True)
