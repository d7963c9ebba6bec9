"""The weight's gradient of any rank, as the problem that a rung runs."""

import torch

from triton_conv.core.problem import Problem
from triton_conv.kernels.gradients.shares import added_up
from triton_conv.kernels.gradients.split import bias_gradient
from triton_conv.lowering import depth, views
from triton_conv.lowering.forward import Launch

Tensor = torch.Tensor


def weight_gradient(
    launch: Launch, takes_any_layer: bool,
    x: Tensor, dy: Tensor, db: Tensor | None, dw: Tensor, problem: Problem,
) -> None:  # fmt: skip
    """Write the gradients of the convolution that takes `x` to the shape of `dy`."""
    x, problem = views.crop(x, problem), views.cropped(problem)
    if problem.N and takes_any_layer:
        return launch(*map(views.as_image, (x, dy, dw)), views.as_row(problem), db=db)
    if not problem.N:
        dw.zero_()
    elif problem.rank < 3:
        launch(*map(views.as_image, (x, dy, dw)), views.as_row(problem))
    else:
        _layer_by_layer(launch, x, dy, dw, problem)
    bias_gradient(dy, db)


def _layer_by_layer(launch: Launch, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem) -> None:
    def compute(chunk: tuple[slice, slice], part: Tensor) -> None:
        images, layers = chunk
        stacked = depth.stack(x[images], layers, problem)
        flat_dy = dy[images, :, layers].transpose(1, 2).flatten(0, 1)
        launch(stacked, flat_dy, part, depth.flattened(problem, len(stacked)))

    total = added_up(depth.chunks(problem), compute, depth.fold(dw))
    dw.transpose(1, 2).copy_(total.unflatten(1, (problem.L, -1)))
