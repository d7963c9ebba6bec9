"""The plans of a convolution's gradients, which its own plan links to."""

import dataclasses
from collections.abc import Sequence

import torch

from triton_conv.problem import Problem, adjoint, describe, without_epilogue
from triton_conv.runtime import tensors
from triton_conv.runtime.plan import Plan, make_plan


def bias_gradient_problem(dy: torch.Tensor) -> Problem:
    """It needs only the shape of `dy`, so any layer that makes such an output describes it."""
    K, ones = dy.shape[1], (1,) * (dy.dim() - 2)
    return describe(dy.shape, (K, 1, *ones), groups=K, dtype=dy.dtype, pass_="bias_gradient")


def gradient_plans(plan: Plan, needed: Sequence[bool]) -> list[Plan | None]:
    """For the input, the weight and the bias, where needed. They take a `dy` laid out as `y` is.

    They are run on `(dy, w, None)`, on `(x, dy)` or if transposed `(dy, x)`, and on `dy`.
    """
    (x, w, *_, dy), last = plan.operands, plan.channels_last
    problem = without_epilogue(plan.problem)
    assert x is not None and w is not None and dy is not None
    backward = dataclasses.replace(adjoint(problem), layout=tensors.layout_of(dy))

    def planned(problem: Problem, *operands: torch.Tensor | None) -> Plan:
        return make_plan(problem, operands, plan.device, plan.gpu, plan.kernel, insist=False)

    def for_input() -> Plan:
        dx = tensors.result_outline(dy, w, x.shape)
        dx = dx if last is None else tensors.dense_outline(x.shape, x.dtype, last)
        return planned(backward, dy, w, None, dx)

    def for_weight() -> Plan:
        plain, large, small = (backward, dy, x) if problem.transposed else (problem, x, dy)
        channels_last = tensors.is_channels_last(w) if last is None else last
        dw = tensors.dense_outline(w.shape, w.dtype, channels_last)
        return planned(dataclasses.replace(plain, pass_="weight_gradient"), large, small, dw)

    def for_bias() -> Plan:
        db = tensors.dense_outline((problem.K,), dy.dtype, False)
        return planned(bias_gradient_problem(dy), dy, db)

    makers = zip((for_input, for_weight, for_bias), needed, strict=True)
    return [make() if wanted else None for make, wanted in makers]
