"""From a call's arguments to a checked problem, a rung and a config; and from those to a launch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton

from triton_conv import registry
from triton_conv.autotune import configs, hardware
from triton_conv.geometry import Geometry
from triton_conv.problem import DEFAULT_WORKSPACE_BYTES, Layout, Problem, describe
from triton_conv.replay import Replays

MOST_REMEMBERED = 1024


class Settings(NamedTuple):
    """How a convolution is to be computed."""

    kernel: str
    precision: str
    config: triton.Config | None
    workspace_bytes: int
    insist: bool = True  # if not, `auto` takes over a problem that the named rung refuses


@dataclass(frozen=True)
class Plan:
    problem: Problem
    rung: registry.Rung
    config: triton.Config
    source: str = "argument"  # of the config
    _replays: Replays = field(default_factory=Replays, init=False, repr=False, compare=False)

    def launch(
        self,
        x: torch.Tensor,
        w: torch.Tensor,
        bias: torch.Tensor | None,
        y: torch.Tensor,
        prepared: Any = None,
    ) -> None:
        if self.problem.N == 0:
            return
        if x.is_cuda and x.get_device() != torch.cuda.current_device():
            with torch.cuda.device(x.device):  # Triton launches on the current device
                return self.launch(x, w, bias, y, prepared)
        # Kernels read raw memory, which for a lazily negated view holds the opposite sign.
        if x.is_neg() or w.is_neg():
            x, w = x.resolve_neg(), w.resolve_neg()
        bias = None if bias is None else bias.resolve_neg().contiguous()
        target = y
        if not self.rung.takes_strides:
            x, target = x.contiguous(), y if y.is_contiguous() else y.new_empty(y.shape)

        held = {} if prepared is None else {"prepared": prepared}
        self._replays.run(
            (x, w, bias, target, *(prepared if isinstance(prepared, tuple) else ())),
            lambda: self.rung.launch(x, w, bias, target, self.problem, self.config, **held),
        )
        if target is not y:
            y.copy_(target)


_plans: dict[Any, Plan] = {}  # by shapes and options: nothing here depends on a tensor's contents


def forget() -> None:
    """Make later calls look at the tables again."""
    _plans.clear()


def make_plan(
    input_shape: Sequence[int],
    layout: Layout,
    weight: torch.Tensor,
    geometry: Geometry,
    settings: Settings,
) -> Plan:
    kernel, precision, config, workspace_bytes, insist = settings
    key = (
        input_shape, layout, weight.shape, weight.dtype, weight.device,
        geometry, kernel, precision, workspace_bytes, insist,
    )  # fmt: skip
    plan = _plans.get(key)
    if plan is None:
        problem = describe(
            input_shape, weight.shape, *geometry,
            dtype=weight.dtype, precision=precision, layout=layout, workspace_bytes=workspace_bytes,
        )  # fmt: skip
        gpu = hardware.gpu_of(weight.device)
        rung = _able_rung(kernel, problem, gpu, insist)
        if len(_plans) >= MOST_REMEMBERED:
            forget()
        plan = _plans[key] = Plan(problem, rung, *rung.choose_for(problem, gpu))
    if config is None:
        return plan

    check_config(kernel, config)
    if reason := plan.rung.space.misfit(config, plan.problem):
        raise ValueError(f"config does not fit this problem: {reason}")
    return Plan(plan.problem, plan.rung, config)


def check_config(kernel: str, config: triton.Config) -> None:
    if kernel == "auto":
        raise ValueError("config belongs to one rung: name it with kernel=")
    configs.check(config, registry.RUNGS[kernel].space)


def _able_rung(
    kernel: str, problem: Problem, gpu: hardware.Gpu | None, insist: bool
) -> registry.Rung:
    rung = registry.find(kernel, problem, gpu)
    if reason := rung.refusal(problem):
        other = registry.find("auto", problem, gpu)
        if not (insist or other.refusal(problem)):
            return other
        advice = "" if other.refusal(problem) else f"; kernel={other.name!r} can run this"
        raise ValueError(f"kernel={rung.name!r} {reason}{advice}")
    return rung


def workspace_limit() -> int:
    """In bytes, from TRITON_CONV_WORKSPACE_MB."""
    text = os.environ.get("TRITON_CONV_WORKSPACE_MB", "").strip()
    if not text:
        return DEFAULT_WORKSPACE_BYTES
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"TRITON_CONV_WORKSPACE_MB must be a whole number above 0, got {text!r}")
    return int(text) * 2**20
