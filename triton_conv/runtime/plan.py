"""All that is decided about a call before its data matters: its rung, config and program."""

import contextlib
import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton

from triton_conv.autotune import configs, gpus, registry
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.select import Choice, config_for
from triton_conv.core.problem import Problem, Refusal
from triton_conv.lowering.passes import as_run_by, core_of, whole_call
from triton_conv.runtime import dispatch, internals, tensors
from triton_conv.runtime.compiling import Report, Variant, compile_all, variants_of
from triton_conv.runtime.internals import current_device, is_profiling
from triton_conv.runtime.program import Program
from triton_conv.runtime.recorder import record
from triton_conv.runtime.replay import Operands, Replay

Tensor = torch.Tensor
Listener = Callable[["Plan", Operands], bool]  # it answers whether the call is to be made
LOW_ADDRESSES = 2**36  # a tensor with no memory has its offset for an address
_listener = contextvars.ContextVar[Listener | None]("listener", default=None)


@dataclasses.dataclass(eq=False)
class Plan:
    """For tensors of one shape, layout, dtype and device. It holds none of their data."""

    problem: Problem
    core: Problem  # the problem that the rung runs
    kernel: str  # as it was asked for: a rung's name, or "auto"
    rung: Rung
    config: triton.Config
    source: str  # of the config
    operands: Operands  # meta tensors, the result last
    device: torch.device
    gpu: gpus.Gpu | None
    named: bool  # whether the caller chose the rung. If not, a transform runs under its guard

    def __post_init__(self) -> None:
        result = self.operands[-1]
        assert result is not None
        self.gradients: dict[tuple[bool, ...], Any] = {}  # `GradientPlans`, by which are needed
        self.channels_last: bool | None = None  # of the gradients, if the caller dictates it
        self._allocate = internals.allocator(self.device)
        self._result = tuple(result.shape), result.stride(), result.dtype
        self._index = self.device.index if self.device.type == "cuda" else None
        self._too_large: list[tuple[Rung, triton.Config]] = []  # their kernels could not load
        self._record()

    def _record(self) -> None:
        rung = self.rung
        if rung.guarded and self.guarded:
            rung = dataclasses.replace(rung, launch=rung.guarded)
        call = whole_call(self.problem, rung.on(self.gpu), self.config)
        launcher = (lambda *it: call(*self._without_held(it))) if self._too_large else call
        self.program: Program | None = record(launcher, self.operands, self.device)
        self._replay: Any = (
            Replay(self.program, self.device) if self.program else SimpleNamespace(run=launcher)
        )

    def _without_held(self, operands: Operands) -> Operands:
        """What `prepare` holds suits only the rung, the config and the chunks it was made for."""
        holds = operands[4:] and not self.problem.has_residual
        return [*operands[:3], operands[-1]] if holds else operands

    def run(self, *inputs: Tensor | None, out: Tensor | None = None) -> Tensor:
        """The tensors must be like `operands`, and none may be a lazily negated view."""
        if self._index is not None and self._index != current_device():
            with torch.cuda.device(self._index):  # kernels launch on the current device
                return self.run(*inputs, out=out)
        for tensor in inputs:
            if tensor is not None and tensor.data_ptr() < LOW_ADDRESSES:
                inputs = tuple(map(tensors.with_memory, inputs))
                break
        if out is None:
            out = self._allocate(*self._result)
        if (listener := _listener.get()) is None or listener(self, (*inputs, out)):
            if is_profiling():
                with torch.profiler.record_function(f"triton_conv::{self.rung.name}"):
                    self._launch(*inputs, out)
            else:
                self._launch(*inputs, out)
        return out

    def _launch(self, *operands: Tensor | None) -> None:
        try:
            self._replay.run(*operands)
        except torch.OutOfMemoryError:
            if not self._run_leaner(operands):
                raise
        except internals.OutOfResources:
            if not self._fall_back():
                raise
            self._launch(*operands)

    def variants(self, misalignments: Sequence[int] = ()) -> list[Variant]:
        return variants_of(self.program, misalignments) if self.program else []

    def load(self, misalignments: Sequence[int] = ()) -> None:
        """Compile and load the kernels that a call would, with the same fallback."""
        try:
            compile_all(self.variants(misalignments), self.device)
        except internals.OutOfResources:
            if not self._fall_back():
                raise
            self.load(misalignments)

    def _fall_back(self) -> bool:
        """Change to the rung's default config, or else to another rung if none was named.

        The cost model only estimates a kernel's shared memory. What it takes is up to Triton.
        """
        if self.source == "argument":
            return False
        self._too_large.append((self.rung, self.config))
        core = core_of(self.problem)
        for rung in (self.rung, *([] if self.named else dispatch.reserves(core, self.gpu))):
            config = rung.space.default(own := as_run_by(rung, core), self.gpu)
            if (rung, config) in self._too_large:
                continue
            if self.source == "prepare" and self.rung.prepare:
                warnings.warn(
                    f"a prepared layer's {self.rung.name} kernel does not fit this GPU, so the "
                    "layer will use a smaller one, and transform its weight in every call",
                    stacklevel=1,  # the user's frame lies at no fixed depth
                )
            self.rung, self.core, self.config, self.source = rung, own, config, "default"
            self._record()
            return True
        return False

    def _run_leaner(self, operands: Operands) -> bool:
        """Find a plan whose workspace fits the free memory. It then stands in for this one."""
        own = self._without_held
        size = self.program.workspace_bytes if self.program else 0
        given = Choice(self.config, "argument") if self.source == "argument" else None
        for limit in (size // 2, size // 4, size // 8, size // 16, size // 64, 0):
            problem = dataclasses.replace(self.problem, workspace_bytes=limit)
            try:
                how = self.device, self.gpu, self.kernel, given, self.named
                leaner = make_plan(problem, own(self.operands), *how)
                if not leaner.program or leaner.program.workspace_bytes >= size:
                    continue
                size = leaner.program.workspace_bytes
                leaner._replay.run(*own(operands))
            except (Refusal, torch.OutOfMemoryError):
                continue
            self._replay = SimpleNamespace(run=lambda *it, plan=leaner: plan._launch(*own(it)))
            return True
        return False

    @property
    def guarded(self) -> bool:
        return self.rung.guarded is not None and not self.named

    @property
    def launches(self) -> int:
        """One that cannot be recorded counts as many, since its launcher runs on every call."""
        return len(self.program.steps) if self.program else 20


def load_all(plans: Sequence[tuple[Plan, Sequence[int]]], report: Report | None = None) -> None:
    """`Plan.load` for each plan and its operands' misalignments, compiling side by side."""
    for device in dict.fromkeys(plan.device for plan, _ in plans):
        own = [(plan, misalignments) for plan, misalignments in plans if plan.device == device]
        try:
            compile_all((it for plan, how in own for it in plan.variants(how)), device, report)
        except internals.OutOfResources:  # all are compiled by now, so this finds whose it is
            for plan, misalignments in own:
                plan.load(misalignments)


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    """Tell `listener` of every call that this thread makes in the block, before it is made."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def make_plan(
    problem: Problem, operands: Operands, device: torch.device, gpu: gpus.Gpu | None,
    kernel: str, given: Choice | None = None, insist: bool = True, rung: Rung | None = None,
) -> Plan:  # fmt: skip
    """`rung` settles what "auto" stands for. A `given` config is for it, or for the named rung."""
    core = core_of(problem)
    operands = [None if tensor is None else tensors.outline(tensor) for tensor in operands]
    plans: dict[str, Plan] = {}

    def plan_on(it: Rung) -> Plan:
        if it.name not in plans:
            named = kernel != "auto" and it is registry.rung_for_pass(kernel, core)
            own = as_run_by(it, core)
            config, source = given if given and (named or rung) else config_for(it, own, gpu)
            if source == "argument" and (reason := it.space.misfit(config, own)):
                raise Refusal(f"config does not fit this problem: {reason}")
            if source == "prepare" and not it.prepare and it.space.misfit(config, own):
                config, source = config_for(it, own, gpu)  # it was chosen for another input
            if gpu and gpu.amd:  # its compiler has no cap on registers
                config = configs.from_json(configs.to_json(config) | {"maxnreg": None})
            plans[it.name] = Plan(
                problem, own, kernel, it, config, source, operands, device, gpu, named
            )
        return plans[it.name]

    if problem.pass_ == "bias_gradient":
        return plan_on(dispatch.bias_gradient_rung(core, gpu))
    if problem.pass_ == "weight_gradient" and rung:
        return plan_on(rung)
    choose = (
        dispatch.weight_gradient_rung
        if problem.pass_ == "weight_gradient"
        else dispatch.forward_rung
    )
    asked = rung.name if rung else kernel
    plan = plan_on(choose(core, gpu, asked, insist, lambda it: plan_on(it).launches))
    if not plan.named and device.type != "meta":
        dispatch.warn_if_far_slower(core, plan.rung, gpu)
    return plan


def dense_operands(problem: Problem, bias: bool) -> Operands:
    """Meta tensors for any pass but the bias's gradient, all in its layout."""
    last = problem.layout == "channels_last"
    like = functools.partial(tensors.dense_outline, dtype=problem.dtype, channels_last=last)
    biases = tensors.dense_outline((problem.K,), problem.dtype, False) if bias else None
    y = like(problem.output_shape, channels_last=last and problem.rank > 1)  # as in torch
    if problem.pass_ == "weight_gradient":
        return like(problem.input_shape), y, biases, like(problem.weight_shape)
    added = [y] * problem.has_residual
    return like(problem.input_shape), like(problem.weight_shape), biases, *added, y


def sketch(
    problem: Problem, gpu: gpus.Gpu | None, kernel: str = "auto",
    config: triton.Config | None = None, bias: bool = False, insist: bool = True,
) -> Plan:  # fmt: skip
    """A plan to look at and not to run: it needs no tensors, and the GPU need not be present."""
    operands, given = dense_operands(problem, bias), given_config(kernel, config, problem)
    return make_plan(problem, operands, torch.device("meta"), gpu, kernel, given, insist)


def given_config(
    kernel: str, config: triton.Config | None, problem: Problem | None = None
) -> Choice | None:
    """A caller's `config` argument, checked and copied. With no problem, for a forward pass."""
    if config is None:
        return None
    registry.check_name(kernel)
    if kernel == "auto":
        raise ValueError("config belongs to one rung: name it with kernel=")
    rung = registry.rung_for_pass(kernel, problem) if problem else registry.RUNGS[kernel]
    return Choice(configs.checked(config, rung.space), "argument")
