"""`triton_conv.explain`: which rung and config a call would run, and why."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
import triton

from triton_conv.autotune import configs, registry, store
from triton_conv.core.geometry import nearest_rank
from triton_conv.core.problem import in_pass
from triton_conv.lowering.passes import core_of
from triton_conv.pytorch.call import plan_call
from triton_conv.pytorch.survey import Survey, survey
from triton_conv.runtime import dispatch, tensors
from triton_conv.runtime.gradients import gradient_plans
from triton_conv.runtime.plan import Plan, make_plan

SOURCES = {
    "user's table": "it won when this problem was tuned on this GPU",
    "table": "it won when this problem was tuned for the shipped table",
    "cost model": "no table has this problem, and the cost model predicts this to be fastest",
    "default": "no table has this problem, so it follows the rung's rule of thumb",
    "argument": "it was passed as config=",
}
GUARDED = "guarded. Every output is within the promise of docs/accuracy.md, or else is recomputed"


@dataclass(frozen=True)
class Explanation:
    """`print` shows it in words."""

    problem: str  # its key
    kernel: str
    config: triton.Config
    source: str  # of the config
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        head = f"{self.problem}: {self.kernel} {configs.label(self.config)}"
        return "\n  ".join([head, *self.reasons])


def explain_call(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str = "auto",
    precision: str = "fp32",
    config: triton.Config | None = None,
    out: torch.Tensor | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    output_padding: int | Sequence[int] | None = None,
    pass_: str = "forward",
) -> Explanation:
    """What a convolution would do with these arguments. Nothing is compiled or launched.

    The weight gives the rank. With an `output_padding`, even of 0, the convolution is transposed.
    `pass_` may also be "input_gradient" or "weight_gradient".
    `explain(model, *args, **kwargs)` gives a row for each convolution of that call instead.
    """
    tensors.check_operands(input=input, weight=weight, bias=bias, out=out)
    rank = nearest_rank(weight.shape)
    x = input.unsqueeze(0) if input.dim() == rank + 1 else input
    options = stride, padding, dilation, groups, *[output_padding] * (output_padding is not None)
    how = kernel, precision, config, None, activation, residual
    plan = plan_call(rank, x, weight, bias, options, *how)
    if in_pass(plan.problem, pass_) is plan.problem:
        return explain_plan(plan)
    gradient = gradient_plans(plan, (True, True, bias is not None))[pass_ == "weight_gradient"]
    assert gradient
    return explain_plan(gradient)


@overload
def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Survey: ...
@overload
def explain(
    input: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any
) -> Explanation: ...
@functools.wraps(explain_call, assigned=["__doc__"])
def explain(*args: Any, **kwargs: Any) -> Any:
    is_model = args and callable(args[0])
    return survey(*args, **kwargs) if is_model else explain_call(*args, **kwargs)


def explain_plan(plan: Plan) -> Explanation:
    reasons = _why_this_rung(plan) if not plan.named else ["rung: named with kernel="]
    why = SOURCES.get(plan.source, f"it won when this problem was tuned for the {plan.source}")
    if plan.gpu and plan.source == "user's table":
        why += f" ({store.user_table(plan.gpu)[0]})"
    reasons.append(f"data: {GUARDED if plan.guarded else plan.rung.accuracy}")
    reasons.append(f"config: {why}")
    return Explanation(plan.problem.key, plan.rung.name, plan.config, plan.source, tuple(reasons))


def _why_this_rung(plan: Plan) -> list[str]:
    source, times = dispatch.gpu_times(core := core_of(plan.problem), plan.gpu)
    if not times:
        return ["rung: there are no times to compare, so the first that takes this dtype"]
    lines = [f"rung: the least time for a call, by the {source}"]
    for rung in registry.auto_for(core):
        if rung.name not in times:
            lines.append(f"  {rung.name} {dispatch.refusal(rung, core, plan.gpu)}")
            continue
        lines.append(f"  {rung.name}: {times[rung.name]:.3f} ms on the GPU")
        where = torch.device("meta"), plan.gpu
        launches = make_plan(plan.problem, plan.operands, *where, "auto", rung=rung).launches
        if (host_ms := launches * dispatch.HOST_MS_PER_LAUNCH) > times[rung.name]:
            lines[-1] += f", but about {host_ms:.3f} ms for the host to make {launches} launches"
        if rung.least_gain > 1:
            lines[-1] += f"; as a transform it must win by {rung.least_gain}x"
    return lines
