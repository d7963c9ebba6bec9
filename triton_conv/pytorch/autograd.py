"""A call that only autograd is watching. It skips the dispatcher, in both directions."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.pytorch import operators
from triton_conv.runtime.gradients import GradientPlans, gradient_plans
from triton_conv.runtime.internals import bare_apply, is_traced
from triton_conv.runtime.plan import Plan, load_all

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class TritonConv(torch.autograd.Function):
    """Its name shows in the profiler, and in a result's `grad_fn`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, plan: Plan, *residual: Tensor
    ) -> Tensor:
        ctx.plan = plan
        operators.save_operands(ctx, x, w)
        return plan.run(x, w, bias, *residual)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        of_residual = dy if ctx.plan.problem.has_residual else ()
        return *gradients(ctx.plan, dy[0], x, w, ctx.needs_input_grad[:3]), None, *of_residual


track = bare_apply(TritonConv)  # (x, w, bias, plan), and the residual if there is one


def gradients(
    plan: Plan, dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool]
) -> Gradients:
    """Of the input, the weight and the bias. An operand that none of them reads may be None."""
    x_like, w_like, *_, y_like = plan.operands
    assert x_like is not None and w_like is not None and y_like is not None
    if (
        torch.is_grad_enabled()  # the gradients may be differentiated again
        or is_traced(dy, dy if x is None else x, w)
        or _has_changed(x, x_like, plan.device)
        or _has_changed(w, w_like, plan.device)
    ):
        problem = plan.problem
        how = problem.geometry, plan.kernel, problem.precision
        notes = operators.notes_on(x_like, w_like, y_like, problem.transposed, *how)
        return operators.gradients(notes, dy, x, w, needed)
    return run_gradients(plan, dy, x, w, needed)


def run_gradients(
    plan: Plan, dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool]
) -> Gradients:
    """The same where nothing is watching, and `x` and `w` are like the plan's."""
    y_like = plan.operands[-1]
    assert y_like is not None
    if dy.stride() != y_like.stride() or dy.is_neg():
        dy = dy.new_empty_strided(y_like.shape, y_like.stride()).copy_(dy)
    for_input, for_weight, for_bias = linked_plans(plan, needed)
    db = dy.new_empty(plan.problem.K) if needed[2] else None
    if for_bias and len(for_bias.operands) == 3:
        dy = for_bias.run(dy, db)
    elif for_bias:
        for_bias.run(dy, out=db)
    dx, dw = for_input.run(dy, w, None) if for_input else None, None
    if for_weight:
        large, small = (dy, x) if plan.problem.transposed else (x, dy)
        dw = for_weight.run(large, small, None if for_bias else db)
    return dx, dw, db


def _has_changed(saved: Tensor | None, like: Tensor, device: torch.device) -> bool:
    """A hook on saved tensors, or an assignment to `.data`, may give back a different tensor."""
    return saved is not None and (
        saved.stride() != like.stride()
        or saved.shape != like.shape
        or saved.dtype != like.dtype
        or saved.device != device
    )


def linked_plans(plan: Plan, needed: Sequence[bool]) -> GradientPlans:
    """On a layer's first backward pass, plan its gradients and compile them side by side."""
    if plans := plan.gradients.get(tuple(needed)):
        return plans
    plans = plan.gradients[tuple(needed)] = gradient_plans(plan, needed)
    if not INTERPRETED:
        load_all([(it, ()) for it in plans if it])
    return plans
