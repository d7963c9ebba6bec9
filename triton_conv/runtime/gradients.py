"""Planning and running a convolution's gradients. Every way of asking for them ends here."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.autotune.rungs import depthwise
from triton_conv.core.problem import (
    Problem,
    adjoint,
    describe,
    in_own_precision,
    weight_gradient_of,
    without_epilogue,
)
from triton_conv.kernels.common.scaling import CHANNEL_MULTIPLE
from triton_conv.runtime.plan import Plan, load_all, make_plan
from triton_conv.runtime.replay import Tensors
from triton_conv.runtime.target import PlanTarget
from triton_conv.runtime.tensors import (
    dense_meta,
    is_channels_last,
    layout_of,
    meta_like,
    result_meta,
)

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, weight and bias


class Needed(NamedTuple):
    """Which of a convolution's operands need a gradient."""

    input: bool
    weight: bool
    bias: bool

    def spread(self, gradients: Iterable[Any]) -> tuple[Any, Any, Any]:
        """Give each of the needed gradients its place among the three."""
        given = iter(gradients)
        dx, dw, db = (next(given) if it else None for it in self)
        return dx, dw, db


def needed_by(inputs: Tensors) -> Needed:
    return Needed(*(it is not None and it.requires_grad for it in inputs[:3]))


class GradientPlans(NamedTuple):
    """None stands for one that is not needed. They take a `dy` that is laid out as `y` is."""

    dgrad: Plan | None  # it runs on (dy, w, None)
    wgrad: Plan | None  # on (x, dy, db), or if the layer is transposed on (dy, x, None)
    # These two run first. The second is needed only where neither of the others fills `db`.
    copy_dy: Plan | None  # on (dy, db). Its result is one channels-last `dy` for both GEMMs
    sum_dy: Plan | None  # on `dy`. Its result is `db`
    # Or this one alone, on (x, dy, db, bias, w, dw). It also goes back through the activation.
    fused: Plan | None = None

    @property
    def present(self) -> list[Plan]:
        return [it for it in self if it]


def gradient_metas(dy: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Return meta tensors in the layouts that the input's and the weight's gradients get."""
    return result_meta(dy, w, x.shape), dense_meta(w.shape, w.dtype, is_channels_last(w))


def has_fused_backward(problem: Problem, x: Tensor, kernel: str) -> bool:
    """Return whether one kernel should give all of a layer's gradients, through its activation."""
    suits = kernel in ("auto", "depthwise") and problem.rank == 1 and x.stride(1) == 1
    adds_more = problem.activation and (problem.has_residual or problem.has_norm)
    return suits and not adds_more and not depthwise.short_filter_on_a_signal(problem, None)


def gradient_plans(
    layer: PlanTarget, needed: Sequence[bool], channels_last: bool | None = None,
    results: tuple[Tensor, Tensor] | None = None, activated: bool = False,
) -> GradientPlans:  # fmt: skip
    """Plan the gradients of this forward pass.

    `channels_last` dictates their layout, or else `results`, which are meta tensors for dx and dw.
    They go back through an activation only where `has_fused_backward`. `activated` insists on it.
    """
    (x, w, *_), dy, problem, need = layer.inputs, layer.result, layer.problem, Needed(*needed)
    assert x is not None and w is not None
    dx, dw = results or gradient_metas(dy, x, w)
    if channels_last is not None:
        dx, dw = (dense_meta(it.shape, it.dtype, channels_last) for it in (x, w))
    db = dense_meta((problem.K,), dy.dtype, False) if need.bias else None

    def planned(problem: Problem, result: Tensor, *inputs: Tensor | None) -> Plan:
        return make_plan(
            layer._replace(problem=problem, inputs=inputs, result=result, strict=False)
        )

    is_worth_fusing = problem.activation or (need.input and need.weight)
    if activated or (is_worth_fusing and has_fused_backward(problem, x, layer.kernel)):
        bare = in_own_precision(without_epilogue(problem))
        whole = dataclasses.replace(bare, pass_="backward", activation=problem.activation)
        bias = layer.inputs[2] if problem.activation else None
        return GradientPlans(None, None, None, None, planned(whole, dx, x, dy, db, bias, w, dw))

    def gemms(gradient: Tensor, db: Tensor | None) -> tuple[Plan | None, Plan | None]:
        backward = dataclasses.replace(adjoint(problem), layout=layout_of(dy))
        of_weight, pair = weight_gradient_of(problem), (x, gradient)
        if problem.transposed:
            of_weight, pair = dataclasses.replace(of_weight, layout=backward.layout), (gradient, x)
        return (
            planned(backward, dx, gradient, w, None) if need.input else None,
            planned(of_weight, dw, *pair, db) if need.weight else None,
        )

    # Summing `dy` needs only its shape, so any layer that makes such an output describes that.
    K, ones = problem.K, (1,) * problem.rank
    summing = describe(dy.shape, (K, 1, *ones), groups=K, dtype=dy.dtype, pass_="bias_gradient")
    wgrad_sums = need.weight and not problem.transposed
    both = gemms(dy, db if wgrad_sums else None)
    if all(it and it.rung.reads_channels_last for it in both) and _can_share(dy, problem):
        copy = dense_meta(dy.shape, dy.dtype, True)
        return GradientPlans(*gemms(copy, None), planned(summing, copy, dy, db), None)
    alone = None if db is None or wgrad_sums else planned(summing, db, dy)
    return GradientPlans(*both, None, alone)


def _can_share(dy: Tensor, problem: Problem) -> bool:
    """Return whether two rungs would make the same copy of `dy`. Scaled copies differ."""
    return (
        not problem.format.scaled
        and not dy.movedim(1, -1).is_contiguous()
        and problem.K // problem.groups % CHANNEL_MULTIPLE == 0
        and dy.nbytes <= problem.workspace_bytes // 4
    )


def compile_gradients(plans: GradientPlans) -> GradientPlans:
    """Compile their kernels side by side, which is quicker than one plan after the other."""
    if not INTERPRETED:
        load_all([(it, ()) for it in plans.present])
    return plans


def is_read_in_place(dy: Tensor, y: Tensor) -> bool:
    """Return whether `dy` needs no copy. A signal's `y` is never channels-last, but `dy` may be."""
    return dy.stride() == y.stride() or (dy.dim() == 3 and layout_of(dy) == "channels_last")


def linked_plans(plan: Plan, needed: Sequence[bool], dy: Tensor) -> GradientPlans:
    """Return the gradients' plans that a forward plan keeps. Its first backward pass makes them."""
    like = dy if is_read_in_place(dy, plan.target.result) else plan.target.result
    if not (plans := plan.gradients.get(key := (tuple(needed), like.stride()))):
        layer = plan.target._replace(result=meta_like(like))
        plans = plan.gradients[key] = compile_gradients(
            gradient_plans(layer, needed, plan.channels_last)
        )
    return plans


def run_gradients(
    plans: GradientPlans, dy: Tensor, x: Tensor | None, w: Tensor | None,
    transposed: bool, with_bias: bool, bias: Tensor | None = None,
    out: Gradients = (None, None, None),
) -> Gradients:  # fmt: skip
    """Run the plans, and return the gradients. Each is allocated unless `out` has a tensor for it.

    An operand that no plan reads may be None.
    """
    dx, dw, db = out
    if with_bias and db is None:
        db = dy.new_empty(dy.shape[1])
    if plans.fused:
        like: Any = plans.fused.target.inputs[-1]
        dw = dy.new_empty_strided(like.shape, like.stride()) if dw is None else dw
        return plans.fused.run(x, dy, db, bias, w, dw, out=dx), dw, db
    if plans.copy_dy:
        dy = plans.copy_dy.run(dy, db)
    elif plans.sum_dy:
        plans.sum_dy.run(dy, out=db)
    if plans.dgrad:
        dx = plans.dgrad.run(dy, w, None, out=dx)
    if plans.wgrad:
        large, small = (dy, x) if transposed else (x, dy)
        dw = plans.wgrad.run(large, small, None if plans.copy_dy or plans.sum_dy else db, out=dw)
    return dx, dw, db


def gradients_of(
    plan: Plan, dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool],
    bias: Tensor | None = None,
) -> Gradients:  # fmt: skip
    """Run the gradients of a forward plan, for operands like the ones that it ran on.

    The bias is needed only to compute an activation's argument again.
    """
    y, (_, _, with_bias) = plan.target.result, needed
    if not is_read_in_place(dy, y) or dy.is_neg():
        dy = dy.new_empty_strided(y.shape, y.stride()).copy_(dy)
    plans = linked_plans(plan, needed, dy)
    return run_gradients(plans, dy, x, w, plan.problem.transposed, with_bias, bias)
