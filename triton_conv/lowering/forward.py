"""A forward or a transposed convolution of any rank, as the forward problem that a rung runs."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.finish import then_finish
from triton_conv.kernels.common.split import lies_ready
from triton_conv.kernels.common.spreading import spread
from triton_conv.lowering import depth, groups, views
from triton_conv.lowering.transposed import as_forward, without_one_phase

Tensor = torch.Tensor
Launch = Callable[..., None]  # a rung's launcher, with its config already given


def plain_of(problem: Problem) -> tuple[Problem, bool]:
    """A forward problem with the same input, and whether it writes every output."""
    plain, complete = as_forward(problem) if problem.transposed else (problem, True)
    return groups.merged(plain), complete and views.cropped(plain).N > 0


def plain_weight(w: Tensor, problem: Problem) -> Tensor:
    plain = plain_of(problem)[0]
    return spread(w, problem, plain) if problem.transposed or plain.filled else w


def can_flip(w: Tensor, problem: Problem, plain: Problem) -> bool:
    """Whether a transposed layer's weight can serve as it lies: 16-bit, in rows of 128 bytes."""
    is_simple = problem.transposed and problem.groups == 1 and not (plain.phases or plain.filled)
    return (
        is_simple and w.dtype != torch.float32 and lies_ready(w, problem.K) and not problem.K % 64
    )


def convolve(
    launch: Launch, x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor,
    problem: Problem, residual: Tensor | None = None, reads_flipped: bool = False,
) -> None:  # fmt: skip
    """Write the convolution into `y`. `launch` takes the same arguments, in rank 2 or 3."""
    plain, complete = plain_of(problem)
    if not complete:
        if problem.activation or residual is not None:  # they reach outputs that the rung does not
            return then_finish(
                functools.partial(convolve, launch), x, w, bias, y, problem, residual
            )
        fill_with_bias(y, bias)
    if not views.cropped(plain).N:
        return
    plain, places = without_one_phase(plain)
    flipped = reads_flipped and can_flip(w, problem, plain)
    w = w.transpose(0, 1) if flipped else plain_weight(w, problem)
    x, plain = views.crop(x, plain), views.as_row(views.cropped(plain))
    tensors = x, w, y[places], None if residual is None else residual[places]
    x, w, y, residual = (it if it is None else views.as_image(it) for it in tensors)  # type: ignore[assignment]
    launch(x, w, bias, y, dataclasses.replace(plain, flipped=flipped), residual)


def layer_by_layer(
    launch: Launch, x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem
) -> None:
    """A volume, on a rung that takes only images."""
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
