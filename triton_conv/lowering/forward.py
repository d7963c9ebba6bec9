"""A convolution of any rank as 2-D ones."""

from collections.abc import Callable

import torch

from triton_conv.lowering import depth, views
from triton_conv.problem import Problem

Tensor = torch.Tensor
Launch = Callable[..., None]  # a rung's launcher, with its config already given


def convolve(
    launch: Launch, x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem
) -> None:
    """Write the convolution into `y`."""
    if views.is_cropped(problem):
        x, problem = views.crop(x, problem), views.cropped(problem)
    if not problem.N:
        fill_with_bias(y, bias)
    elif problem.rank == 1:
        launch(x.unsqueeze(2), w.unsqueeze(2), bias, y.unsqueeze(2), views.as_row(problem))
    elif problem.rank == 2:
        launch(x, w, bias, y, problem)
    else:
        _convolve_volumes(launch, x, w, bias, y, problem)


def _convolve_volumes(
    launch: Launch, x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem
) -> None:
    flat_w = depth.fold(w)
    for images, layers in depth.chunks(problem):
        stacked = depth.stack(x[images], layers, problem)
        target = y[images, :, layers].transpose(1, 2)  # [N, Z, K, P, Q]
        in_place = len(target) == 1 or target.stride(0) == target.shape[1] * target.stride(1)
        result = target if in_place else target.new_empty(target.shape)
        launch(stacked, flat_w, bias, result.flatten(0, 1), depth.flattened(problem, len(stacked)))
        if not in_place:
            target.copy_(result)
        del stacked, result  # before the next chunk asks for its own


def fill_with_bias(y: Tensor, bias: Tensor | None) -> None:
    """What an output holds where no tap meets the input."""
    if bias is None:
        y.zero_()
    else:
        y.movedim(1, -1).copy_(bias)
