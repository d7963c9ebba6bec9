"""A forward or a transposed convolution of any rank, as the forward problem that a rung runs."""

import dataclasses
import functools

import torch
from torch import Tensor

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import is_dense_nhwc
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.split_k import with_separate_epilogue
from triton_conv.kernels.common.weights import spread
from triton_conv.lowering import views
from triton_conv.lowering.depth import Launch
from triton_conv.lowering.transposed import as_forward, without_one_phase

MOST_INPUTS, MOST_OUTPUTS = 32, 64  # channels of a merged group


def plain_of(problem: Problem) -> tuple[Problem, bool]:
    """Return a forward problem with the same input, and whether it writes every output."""
    plain, complete = as_forward(problem) if problem.transposed else (problem, True)
    return merge_groups(plain), complete and views.cropped(plain).N > 0


def plain_weight(w: Tensor, problem: Problem) -> Tensor:
    """Return the weight of `plain_of(problem)`."""
    plain, _ = plain_of(problem)
    return spread(w, problem, plain) if problem.transposed or plain.filled else w


def can_flip(w: Tensor, problem: Problem, plain: Problem) -> bool:
    """Return whether a transposed layer's weight serves as it lies: 16-bit, in 128-byte rows."""
    is_simple = problem.transposed and problem.groups == 1 and not (plain.phases or plain.filled)
    has_whole_rows = w.dtype != torch.float32 and problem.K % 64 == 0
    return is_simple and has_whole_rows and is_dense_nhwc(w, problem.K)


def convolve(
    launch: Launch, x: Tensor, w: Tensor, out: Output, problem: Problem, reads_flipped: bool = False
) -> None:
    """Write the convolution into `out`. `launch` takes the same arguments, in rank 2 or 3."""
    plain, complete = plain_of(problem)
    if not complete:  # some outputs meet no input, so the rung does not write them
        if problem.activation or out.reads_more_than_bias:
            return with_separate_epilogue(functools.partial(convolve, launch), x, w, out, problem)
        if out.bias is None:
            out.y.zero_()
        else:
            out.y.movedim(1, -1).copy_(out.bias)
    if not views.cropped(plain).N:
        return
    plain, reached = without_one_phase(plain)
    flipped = reads_flipped and can_flip(w, problem, plain)
    w = w.transpose(0, 1) if flipped else plain_weight(w, problem)
    x, out = views.crop(x, plain), out.part(reached).viewed(views.as_image)
    core = views.viewed(plain)
    core = dataclasses.replace(core, flipped=True) if flipped else core
    launch(views.as_image(x), views.as_image(w), out, core)


def merge_groups(problem: Problem) -> Problem:
    """Merge narrow groups into wider ones whose weights are block-diagonal.

    A group of 8 channels in 16 bits is half a sector of memory, and half of the narrowest MMA. Four
    of them together do no more work on the tensor cores than one did, and their loads are whole.
    Scaled formats are left alone: merged groups would share a pixel's scale, so a huge value in one
    would cost its neighbours their precision. A depthwise layer has a rung of its own.
    """
    C, K = problem.C // problem.groups, problem.K // problem.groups
    if problem.format.scaled or C == 1:
        return problem
    most = max(min(MOST_INPUTS // C, MOST_OUTPUTS // K), 1)
    count = max(it for it in range(1, most + 1) if problem.groups % it == 0)
    if count == 1:
        return problem
    return dataclasses.replace(problem, groups=problem.groups // count, filled=True)
