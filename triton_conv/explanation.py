"""`triton_conv.explain`: which rung and config a call would run, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton

from triton_conv import registry, tensors
from triton_conv.autotune import configs, hardware, store
from triton_conv.call import read
from triton_conv.plan import Settings, make_plan, workspace_limit
from triton_conv.problem import Problem

SOURCES = {
    "user's table": "it won when this problem was tuned on this GPU",
    "table": "it won when this problem was tuned for the shipped table",
    "cost model": "no table has this problem, and the cost model predicts this to be fastest",
    "default": "no table has this problem, so it follows the rung's rule of thumb",
    "argument": "it was passed as config=",
}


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


def explain(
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
) -> Explanation:
    """What `conv2d` would do with these arguments. Nothing is compiled or launched."""
    tensors.check_operands(input=input, weight=weight, bias=bias, out=out)
    x = input.unsqueeze(0) if input.dim() == 3 else input
    geometry, _ = read(2, x.shape, weight, (stride, padding, dilation, groups), kernel, precision)
    tensors.check_bias(bias, len(weight))
    settings = Settings(kernel, precision, config, workspace_limit())
    plan = make_plan(x.shape, tensors.layout_of(x), weight, geometry, settings)
    problem, gpu = plan.problem, hardware.gpu_of(input.device)

    reasons = _why_this_rung(problem, gpu) if kernel == "auto" else ["rung: named with kernel="]
    why = SOURCES.get(plan.source, f"it won when this problem was tuned for the {plan.source}")
    if gpu and plan.source == "user's table":
        why += f" ({store.user_table(gpu)[0]})"
    reasons.append(f"config: {why}")
    return Explanation(problem.key, plan.rung.name, plan.config, plan.source, tuple(reasons))


def _why_this_rung(problem: Problem, gpu: hardware.Gpu | None) -> list[str]:
    source, times = registry.compare(problem, gpu) if gpu and gpu.has_tf32 else ("", {})
    if not times:
        return ["rung: there are no times to compare, so the first that takes this dtype"]
    lines = [f"rung: the least time for a call, by the {source}"]
    for rung in registry.AUTO:
        if rung.name not in times:
            lines.append(f"  {rung.name} {rung.refusal(problem)}")
            continue
        lines.append(f"  {rung.name}: {times[rung.name]:.3f} ms on the GPU")
        if rung.host_ms > times[rung.name]:
            lines[-1] += f", but about {rung.host_ms:.3f} ms for the host to launch"
    return lines
