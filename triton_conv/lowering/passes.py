"""What the runtime needs of a problem: its *core*, which a rung runs, and the whole launcher."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.autotune.rung import Rung
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import pixel_pitch
from triton_conv.kernels.common.epilogue import Norm, Output, lies_like
from triton_conv.kernels.common.group_norm import NormTensors, apply_group_norm
from triton_conv.kernels.common.moments import Moments, finish_moments
from triton_conv.kernels.common.split_k import with_separate_epilogue
from triton_conv.kernels.tensor_core.wgrad_split import bias_gradient
from triton_conv.lowering import depth, views
from triton_conv.lowering.depth import Launch
from triton_conv.lowering.forward import convolve, plain_of, plain_weight
from triton_conv.lowering.transposed import without_one_phase


@functools.lru_cache(1)  # making a plan asks several times
def core_of(problem: Problem) -> Problem:
    """Return the problem that a rung is chosen for: on images or on volumes."""
    if problem.pass_ == "bias_gradient":
        return problem
    if problem.pass_ != "weight_gradient":
        plain, _ = plain_of(problem)
        problem, _ = without_one_phase(plain)
    return views.viewed(problem)


def as_run_by(rung: Rung, core: Problem) -> Problem:
    """Return what this rung's launcher gets. If there are chunks, it is the first one's problem."""
    if rung.takes_any_layer or core.pass_ == "bias_gradient":
        return core
    core = dataclasses.replace(core, activation=None, phases=None)
    return core if core.rank == 2 else depth.flattened(core, math.prod(depth.chunk_size(core)))


def core_weight(w: Tensor, problem: Problem, rung: Rung) -> Tensor:
    """Return the weight as this rung's launcher gets it."""
    w = views.as_image(plain_weight(w, problem))
    return w if rung.takes_any_layer or w.dim() == 4 else depth.fold(w)


def from_core_weight(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `core_weight` for a rung that takes only images, as a view."""
    if len(shape) == 5:
        return flat.unflatten(1, (shape[2], -1)).transpose(1, 2)
    return flat.squeeze(2) if len(shape) == 3 else flat


def whole_call(problem: Problem, rung: Rung, config: triton.Config) -> Callable[..., None]:
    """Return a function of the pass's tensors, the result last.

    A forward pass takes (x, w, bias, y). Before y come those that the problem has of the residual,
    the norm's four vectors, the two moments, the four `NormTensors` and x's scales, or else
    whatever `Rung.prepare` made of the weight. The weight's gradient takes (x, dy, db, dw), and
    all three gradients at once take (x, dy, db, bias, w, dw, dx).
    """
    if problem.pass_ == "bias_gradient":
        return rung.launch
    if problem.pass_ == "weight_gradient":
        return _wgrad_call(problem, rung, config)
    if problem.pass_ == "backward":
        return functools.partial(_backward_call, rung.launch, core_of(problem))

    def forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Tensor) -> None:
        *further, y = rest
        out, prepared = output_of(problem, y, bias, further)
        held = {"prepared": prepared} if prepared else {}
        launch = functools.partial(rung.launch, config=config, **held)
        if not rung.takes_strides:
            launch = functools.partial(_on_contiguous, launch)
        if not rung.takes_any_layer:
            launch = functools.partial(depth.fprop, launch) if problem.rank == 3 else launch
            launch = functools.partial(with_separate_epilogue, launch)
        convolve(launch, x, w, out, problem, rung.reads_flipped)
        if out.moments:
            finish_moments(out.moments)
        if problem.next_norm:
            apply_group_norm(out.moments, problem.next_norm, out.next_norm)

    return forward


def count_inputs(problem: Problem) -> int:
    """Return how many tensors a pass takes before the result, if nothing was prepared."""
    optional = problem.has_residual + 4 * problem.has_norm + 2 * problem.has_moments
    return 3 + optional + 4 * bool(problem.next_norm) + problem.is_quantized


def output_of(
    problem: Problem, y: Tensor, bias: Tensor | None, further: Sequence[Any]
) -> tuple[Output, list[Tensor]]:
    """Return the epilogue's record of a forward pass's tensors, and those that are left over."""
    out, given = Output(y, _dense(bias)), iter(further)
    if problem.has_residual:  # TMA can read one that is NHWC, whatever y's strides are
        residual = next(given)
        is_nhwc = residual.shape == y.shape and pixel_pitch(residual)
        out = out._replace(
            residual=residual if is_nhwc else lies_like(residual, y),
            residual_last=problem.residual_last, residual_slope=problem.residual_slope,
        )  # fmt: skip
    if problem.has_norm:
        mean, variance, scale, shift = (_dense(next(given)) for _ in range(4))
        out = out._replace(norm=Norm(mean, variance, scale, shift, tl.constexpr(problem.eps)))
    if problem.has_moments:
        out = out._replace(moments=Moments(next(given), next(given), y))
    if problem.next_norm:
        tensors = NormTensors(_dense(next(given)), _dense(next(given)), next(given), next(given))
        shape = len(y), problem.next_norm.groups
        variance, mean, reach = (y.new_empty(shape, dtype=torch.float32) for _ in range(3))
        moments = out.moments or Moments(variance, mean, y)
        moments.reach = None if tensors.z_scales is None else reach
        out = out._replace(moments=moments, next_norm=tensors)
    if problem.is_quantized:
        out = out._replace(x_scales=next(given).expand(y.shape))
    return out, [*given]


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _on_contiguous(launch: Launch, x: Tensor, w: Tensor, out: Output, problem: Problem) -> None:
    y = out.y if out.y.is_contiguous() else out.y.new_empty(out.y.shape)
    launch(x.contiguous(), w, out._replace(y=y), problem)
    if y is not out.y:
        out.y.copy_(y)


def _wgrad_call(problem: Problem, rung: Rung, config: triton.Config) -> Callable[..., None]:
    launch, core = functools.partial(rung.launch, config=config), core_of(problem)

    def wgrad(x: Tensor, dy: Tensor, db: Tensor | None, dw: Tensor) -> None:
        x, dy_image, dw = map(views.as_image, (views.crop(x, problem), dy, dw))
        if core.N and rung.takes_any_layer:
            return launch(x, dy_image, dw, core, db=db)
        if not core.N:
            dw.zero_()
        elif core.rank == 2:
            launch(x, dy_image, dw, core)
        else:
            depth.wgrad(launch, x, dy, dw, core)
        bias_gradient(dy, db)

    return wgrad


def _backward_call(
    launch: Callable[..., None], core: Problem,
    x: Tensor, dy: Tensor, db: Tensor | None, bias: Tensor | None,
    w: Tensor, dw: Tensor, dx: Tensor,
) -> None:  # fmt: skip
    x, dy, w, dx, dw = map(views.as_image, (x, dy, w, dx, dw))
    launch(x, dy, w, _dense(bias), dx, dw, db, core)
