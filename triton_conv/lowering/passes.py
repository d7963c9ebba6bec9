"""What the runtime needs of a problem: its core, and one launcher for the whole call."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from triton_conv.autotune.rung import Rung
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.finish import then_finish
from triton_conv.lowering import depth, views
from triton_conv.lowering.forward import convolve, layer_by_layer, plain_of, plain_weight
from triton_conv.lowering.transposed import without_one_phase
from triton_conv.lowering.weight_gradient import weight_gradient

Tensor = torch.Tensor


def core_of(problem: Problem) -> Problem:
    """The problem that a rung is chosen for: on images or on volumes."""
    if problem.pass_ == "bias_gradient":
        return problem
    if problem.pass_ == "weight_gradient":
        return views.as_row(views.cropped(problem))
    return views.as_row(views.cropped(without_one_phase(plain_of(problem)[0])[0]))


def as_run_by(rung: Rung, core: Problem) -> Problem:
    """What this rung's launcher gets. If there are chunks, it is the first one's problem."""
    if rung.takes_any_layer or core.pass_ == "bias_gradient":
        return core
    return _on_images(dataclasses.replace(core, activation=None, phases=None))


def _on_images(core: Problem) -> Problem:
    return core if core.rank == 2 else depth.flattened(core, math.prod(depth.chunk_size(core)))


def core_weight(w: Tensor, problem: Problem, rung: Rung) -> Tensor:
    """The weight as this rung's launcher gets it."""
    w = views.as_image(plain_weight(w, problem))
    return w if rung.takes_any_layer or w.dim() == 4 else depth.fold(w)


def from_core_weight(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `core_weight` for a rung that takes only images, as a view."""
    if len(shape) == 5:
        return flat.unflatten(1, (shape[2], -1)).transpose(1, 2)
    return flat.squeeze(2) if len(shape) == 3 else flat


def whole_call(problem: Problem, rung: Rung, config: triton.Config) -> Callable[..., None]:
    """A function of the pass's tensors, the result last.

    A forward pass takes (x, w, bias, y). Before y comes the residual, if the problem has one, or
    else whatever `Rung.prepare` made of the weight. The weight's gradient takes (x, dy, db, dw).
    """
    if problem.pass_ == "bias_gradient":
        return rung.launch
    if problem.pass_ == "weight_gradient":
        launch = functools.partial(rung.launch, config=config)
        return functools.partial(weight_gradient, launch, rung.takes_any_layer, problem=problem)

    def forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Tensor) -> None:
        *prepared, y = rest
        residual = prepared.pop() if problem.has_residual else None
        if residual is not None and not _lie_alike(residual, y):
            residual = y.new_empty_strided(y.shape, y.stride()).copy_(residual)
        held = {"prepared": prepared} if prepared else {}

        def on_rung(*operands: Any, **keywords: Any) -> None:
            rung.launch(*operands, config, **held, **keywords)

        launch = functools.partial(_launch_forward, rung, on_rung)
        bias = None if bias is None else bias.contiguous()
        convolve(launch, x, w, bias, y, problem, residual, rung.reads_flipped)

    return forward


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=False)
    return a.shape == b.shape and all(size == 1 or own == other for size, own, other in strides)


def _launch_forward(
    rung: Rung, launch: Callable[..., None],
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem, residual: Tensor | None,
) -> None:  # fmt: skip
    if rung.takes_any_layer:
        return launch(x, w, bias, y, problem, residual=residual)
    if not rung.takes_strides:
        launch = functools.partial(_on_contiguous, launch)
    if problem.rank == 3:
        launch = functools.partial(layer_by_layer, launch)
    then_finish(launch, x, w, bias, y, problem, residual)


def _on_contiguous(
    launch: Callable[..., None],
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem,
) -> None:  # fmt: skip
    target = y if y.is_contiguous() else y.new_empty(y.shape)
    launch(x.contiguous(), w, bias, target, problem)
    if target is not y:
        y.copy_(target)
