"""`triton_conv.explain`: which rung and config a call would run, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton

from triton_conv import api, registry
from triton_conv.autotune import configs, hardware, store

SOURCES = {
    "user's table": "it won when this problem was tuned on this GPU",
    "table": "it won when this problem was tuned for the shipped table",
    "cost model": "no table has this problem, and the cost model predicts this to be fastest",
    "default": "no table has this problem, and there is no cost model for this rung or device",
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
    options = (stride, padding, dilation, groups)
    plan = api.checked_plan(input, weight, bias, out, options, kernel, precision, config)
    problem, gpu = plan.problem, hardware.gpu_of(input.device)

    if kernel != "auto":
        reasons = ["rung: it was named with kernel="]
    elif not (gpu and gpu.has_tf32):
        reasons = ["rung: without TF32 tensor cores, the first that takes this dtype"]
    else:
        source, times = registry.compare(problem, gpu)
        reasons = [f"rung: the least time for a call, by the {source}"]
        for rung in registry.AUTO:
            if rung.name not in times:
                reasons.append(f"  {rung.name} {rung.refusal(problem)}")
                continue
            reasons.append(f"  {rung.name}: {times[rung.name]:.3f} ms on the GPU")
            if rung.host_ms > times[rung.name]:
                reasons[-1] += f", but about {rung.host_ms:.3f} ms for the host to launch"
    why = SOURCES.get(plan.source, f"it won when this problem was tuned for the {plan.source}")
    if gpu and plan.source == "user's table":
        why += f" ({store.user_table(gpu)[0]})"
    reasons.append(f"config: {why}")
    return Explanation(problem.key, plan.rung.name, plan.config, plan.source, tuple(reasons))
