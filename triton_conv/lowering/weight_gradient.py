"""The weight's gradient of any rank as 2-D ones."""

import torch

from triton_conv.kernels.gradients.sums import added_up
from triton_conv.lowering import depth, views
from triton_conv.lowering.forward import Launch
from triton_conv.problem import Problem

Tensor = torch.Tensor


def weight_gradient(launch: Launch, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem) -> None:
    """Write into `dw` the gradient of the convolution that takes `x` to the shape of `dy`."""
    x, problem = views.crop(x, problem), views.cropped(problem)
    if not problem.N:
        dw.zero_()
    elif problem.rank < 3:
        launch(*map(views.as_image, (x, dy, dw)), views.as_row(problem))
    else:
        _of_volumes(launch, x, dy, dw, problem)


def _of_volumes(launch: Launch, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem) -> None:
    def compute(chunk: tuple[slice, slice], part: Tensor) -> None:
        images, layers = chunk
        stacked = depth.stack(x[images], layers, problem)
        flat_dy = dy[images, :, layers].transpose(1, 2).flatten(0, 1)
        launch(stacked, flat_dy, part, depth.flattened(problem, len(stacked)))

    total = added_up(depth.chunks(problem), compute, depth.fold(dw))
    dw.transpose(1, 2).copy_(total.unflatten(1, (problem.L, -1)))
