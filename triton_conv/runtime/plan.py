"""All that is decided about a call before its data matters: its rung, config and program."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton

from triton_conv import registry
from triton_conv.autotune import configs, hardware
from triton_conv.autotune.choice import Choice, config_for
from triton_conv.lowering.passes import core_of, whole_call
from triton_conv.problem import Problem
from triton_conv.registry import Rung
from triton_conv.runtime import choice, internals, tensors
from triton_conv.runtime.internals import current_device
from triton_conv.runtime.program import Program
from triton_conv.runtime.recorder import record
from triton_conv.runtime.replay import Operands, Replay

Tensor = torch.Tensor
Listener = Callable[["Plan", Operands], bool]  # it answers whether the call is to be made
_listener = contextvars.ContextVar[Listener | None]("listener", default=None)


@dataclasses.dataclass(eq=False)
class Plan:
    """For tensors of one shape, layout, dtype and device. It holds none of their data."""

    problem: Problem
    core: Problem  # the 2-D problem that the rung runs
    kernel: str  # as it was asked for: a rung's name, or "auto"
    rung: Rung
    config: triton.Config
    source: str  # of the config
    operands: Operands  # meta tensors, the result last
    device: torch.device
    gpu: hardware.Gpu | None

    def __post_init__(self) -> None:
        launcher, result = whole_call(self.problem, self.rung, self.config), self.operands[-1]
        assert result is not None
        self.program: Program | None = record(launcher, self.operands, self.device)
        self.gradients: dict[tuple[bool, ...], list[Plan | None]] = {}  # by which are needed
        self._replay: Any = (
            Replay(self.program, self.device) if self.program else SimpleNamespace(run=launcher)
        )
        self._allocate = internals.allocator(self.device)
        self._result = tuple(result.shape), result.stride(), result.dtype
        self._index = self.device.index if self.device.type == "cuda" else None

    def run(self, *inputs: Tensor | None, out: Tensor | None = None) -> Tensor:
        """The tensors must be like `operands`, and none may be a lazily negated view."""
        if self._index is not None and self._index != current_device():
            with torch.cuda.device(self._index):  # kernels launch on the current device
                return self.run(*inputs, out=out)
        if out is None:
            out = self._allocate(*self._result)
        if (listener := _listener.get()) is None or listener(self, (*inputs, out)):
            self._replay.run(*inputs, out)
        return out

    @property
    def launches(self) -> int:
        """One that cannot be recorded counts as many, since its launcher runs on every call."""
        return len(self.program.steps) if self.program else 20


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    """Tell `listener` of every call that this thread makes in the block, before it is made."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def make_plan(
    problem: Problem, operands: Operands, device: torch.device, gpu: hardware.Gpu | None,
    kernel: str, given: Choice | None = None, insist: bool = True,
) -> Plan:  # fmt: skip
    """A `given` config belongs to the rung that `kernel` names."""
    core = core_of(problem)
    operands = [None if tensor is None else tensors.outline(tensor) for tensor in operands]
    plans: dict[str, Plan] = {}

    def plan_on(rung: Rung) -> Plan:
        if rung.name not in plans:
            config, source = given if given and rung.name == kernel else config_for(rung, core, gpu)
            if source == "argument" and (reason := rung.space.misfit(config, core)):
                raise ValueError(f"config does not fit this problem: {reason}")
            plans[rung.name] = Plan(
                problem, core, kernel, rung, config, source, operands, device, gpu
            )
        return plans[rung.name]

    if problem.pass_ == "bias_gradient":
        return plan_on(choice.bias_gradient_rung(core, gpu))
    if problem.pass_ == "weight_gradient":
        forward = sketch(
            dataclasses.replace(core, pass_="forward"), gpu, kernel, insist=insist
        ).rung
        return plan_on(choice.weight_gradient_rung(core, gpu, forward, forward.name == kernel))
    return plan_on(choice.forward_rung(core, gpu, kernel, insist, lambda it: plan_on(it).launches))


def dense_operands(problem: Problem, bias: bool) -> Operands:
    """Meta tensors for a forward or transposed problem, all in its layout."""
    last = problem.layout == "channels_last"
    like = functools.partial(tensors.dense_outline, dtype=problem.dtype, channels_last=last)
    biases = tensors.dense_outline((problem.K,), problem.dtype, False) if bias else None
    return like(problem.input_shape), like(problem.weight_shape), biases, like(problem.output_shape)


def sketch(
    problem: Problem, gpu: hardware.Gpu | None, kernel: str = "auto",
    config: triton.Config | None = None, bias: bool = False, insist: bool = True,
) -> Plan:  # fmt: skip
    """A plan to look at and not to run: it needs no tensors, and the GPU need not be present."""
    operands, given = dense_operands(problem, bias), given_config(kernel, config)
    return make_plan(problem, operands, torch.device("meta"), gpu, kernel, given, insist)


def given_config(kernel: str, config: triton.Config | None) -> Choice | None:
    """A caller's `config` argument, checked and copied."""
    if config is None:
        return None
    registry.check_name(kernel)
    if kernel == "auto":
        raise ValueError("config belongs to one rung: name it with kernel=")
    return Choice(configs.checked(config, registry.RUNGS[kernel].space), "argument")
