"""What a plan is made for: a problem, the shapes and strides of its tensors, and a GPU."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from triton_conv.autotune import gpus
from triton_conv.autotune.gpus import Gpu
from triton_conv.core.formats import FP8
from triton_conv.core.problem import Problem
from triton_conv.runtime.replay import Tensors
from triton_conv.runtime.tensors import dense_meta, meta_like


class PlanTarget(NamedTuple):
    """Its tensors are meta tensors."""

    problem: Problem
    # fprop: x, w, the bias, and then the further tensors that `whole_call` lists.
    # wgrad: x, dy and the bias's gradient. The bias's gradient alone: dy.
    # All three gradients at once: x, dy, db, the bias, w and dw.
    inputs: Tensors
    result: Tensor
    device: torch.device
    gpu: Gpu | None
    kernel: str = "auto"  # or a rung's name
    strict: bool = True  # if not, `auto` takes over where that rung refuses


def target_of(
    problem: Problem, inputs: Tensors, result: Tensor, kernel: str = "auto", strict: bool = True
) -> PlanTarget:
    """Return the target of a call on these tensors. The first input has the device."""
    first, *_ = inputs
    assert first is not None
    metas = [None if it is None else meta_like(it) for it in inputs]
    device = first.device
    return PlanTarget(
        problem, metas, meta_like(result), device, gpus.gpu_of(device), kernel, strict
    )


def dense_target(problem: Problem, gpu: Gpu | None, bias: bool = False) -> PlanTarget:
    """Return a target on the meta device, with all of its tensors in the problem's layout."""
    last = problem.layout == "channels_last"
    like = functools.partial(dense_meta, dtype=problem.dtype, channels_last=last)
    x, w = like(problem.input_shape), like(problem.weight_shape)
    biases = like((problem.K,), channels_last=False)
    y = like(problem.output_shape, channels_last=last and problem.rank > 1)  # as in torch
    inputs, result = [x, w, biases if bias else None, *[y] * problem.has_residual], y
    inputs += [biases] * 4 * problem.has_norm
    inputs += [biases.float()[None]] * 2 * problem.has_moments
    inputs += [biases, biases, None, None] * bool(problem.next_norm)
    if problem.is_quantized:
        inputs = [x.to(FP8), *inputs[1:], like((1,) * x.dim()).float()]
    if problem.pass_ == "weight_gradient":
        inputs, result = [x, y, biases if bias else None], w
    elif problem.pass_ == "bias_gradient":
        inputs, result = [x], biases
    elif problem.pass_ == "backward":
        inputs, result = [x, y, *[biases if bias else None] * 2, w, w], x
    return PlanTarget(problem, inputs, result, torch.device("meta"), gpu)
