"""The plans of a convolution's gradients, which its own plan links to."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from triton_conv.core.problem import Problem, adjoint, describe, weight_gradient_of
from triton_conv.kernels.common.split import CHANNEL_MULTIPLE
from triton_conv.runtime import tensors
from triton_conv.runtime.plan import Plan, make_plan

Tensor = torch.Tensor


class GradientPlans(NamedTuple):
    """None stands for one that is not needed. They take a `dy` that is laid out as `y` is."""

    for_input: Plan | None  # it runs on (dy, w, None)
    for_weight: Plan | None  # on (x, dy, db), or if the layer is transposed on (dy, x, None)
    # It runs first, on (dy, db) if its result is a channels-last `dy` for the other two, or else on
    # `dy` alone. It is needed only where `for_weight` does not fill `db`.
    for_bias: Plan | None


def bias_gradient_problem(dy: Tensor) -> Problem:
    """It needs only the shape of `dy`, so any layer that makes such an output describes it."""
    K, ones = dy.shape[1], (1,) * (dy.dim() - 2)
    return describe(dy.shape, (K, 1, *ones), groups=K, dtype=dy.dtype, pass_="bias_gradient")


def needed_by(operands: Sequence[Tensor | None]) -> tuple[bool, ...]:
    """Which of a convolution's input, weight and bias require a gradient."""
    return tuple(it is not None and it.requires_grad for it in operands[:3])


def gradient_plans(plan: Plan, needed: Sequence[bool]) -> GradientPlans:
    """`needed` says whether for the input, the weight and the bias."""
    (x, w, *_, dy), last, problem = plan.operands, plan.channels_last, plan.problem
    assert x is not None and w is not None and dy is not None
    dx = tensors.result_outline(dy, w, x.shape)
    dx = dx if last is None else tensors.dense_outline(x.shape, x.dtype, last)
    dw = tensors.dense_outline(
        w.shape, w.dtype, tensors.is_channels_last(w) if last is None else last
    )
    db = tensors.dense_outline((problem.K,), dy.dtype, False) if needed[2] else None

    def planned(problem: Problem, *operands: Tensor | None) -> Plan:
        return make_plan(problem, operands, plan.device, plan.gpu, plan.kernel, insist=False)

    def on(gradient: Tensor, db: Tensor | None) -> tuple[Plan | None, Plan | None]:
        backward = dataclasses.replace(adjoint(problem), layout=tensors.layout_of(dy))
        pair = (gradient, x) if problem.transposed else (x, gradient)
        of_weight = weight_gradient_of(problem)
        if problem.transposed:
            of_weight = dataclasses.replace(of_weight, layout=backward.layout)
        return (
            planned(backward, gradient, w, None, dx) if needed[0] else None,
            planned(of_weight, *pair, db, dw) if needed[1] else None,
        )

    with_weight = needed[1] and not problem.transposed
    both = on(dy, db if with_weight else None)
    if all(it and it.rung.reads_channels_last for it in both) and _can_share(dy, problem):
        copy = tensors.dense_outline(dy.shape, dy.dtype, True)
        return GradientPlans(*on(copy, None), planned(bias_gradient_problem(dy), dy, db, copy))
    alone = db is not None and not with_weight
    return GradientPlans(*both, planned(bias_gradient_problem(dy), dy, db) if alone else None)


def _can_share(dy: Tensor, problem: Problem) -> bool:
    """Whether two rungs would make the same copy of `dy`. In fp32 their scales differ."""
    return (
        dy.dtype != torch.float32
        and not dy.movedim(1, -1).is_contiguous()
        and problem.K // problem.groups % CHANNEL_MULTIPLE == 0
        and dy.nbytes <= problem.workspace_bytes // 4
    )
