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
from torch import Tensor

from triton_conv.autotune import configs, fp8, registry, select
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.registry import rung_for_pass
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.select import Choice, config_for
from triton_conv.core.problem import Problem, Refusal, in_own_precision
from triton_conv.lowering.passes import as_run_by, core_of, count_inputs, whole_call
from triton_conv.runtime import dispatch, internals
from triton_conv.runtime.cache import plans, remember
from triton_conv.runtime.compiling import Report, Variant, compile_all, variants_of
from triton_conv.runtime.internals import current_device, is_profiling
from triton_conv.runtime.recorder import record
from triton_conv.runtime.replay import Replay, Tensors
from triton_conv.runtime.target import PlanTarget, dense_target
from triton_conv.runtime.tensors import with_memory

LOW_ADDRESSES = 2**36  # a tensor with no memory has its offset for an address


# It hears of each call with its inputs and its result, and answers whether the call is to be made.
Listener = Callable[["Plan", Tensors, Tensor], bool]
_listener = contextvars.ContextVar[Listener | None]("listener", default=None)


@dataclasses.dataclass(eq=False)
class Plan:
    """For tensors of one shape, layout, dtype and device. It holds none of their data."""

    target: PlanTarget
    rung: Rung
    config: triton.Config
    source: str  # of the config
    named: bool  # whether the caller chose the rung. If not, a transform runs under its guard
    why_not_fp8: str = ""  # if the caller permitted it
    follows: "Plan | None" = None  # the plan for a typical length, if the choice was made there

    def __post_init__(self) -> None:
        self.problem = self.target.problem
        self.device = self.target.device
        self.gpu = self.target.gpu
        self.gradients: dict[Any, Any] = {}  # `GradientPlans`, by which are needed and dy's strides
        self.channels_last: bool | None = None  # of the gradients, if the caller dictates it
        result = self.target.result
        self._allocate = internals.allocator(self.device)
        self._result = tuple(result.shape), result.stride(), result.dtype
        self._index = self.device.index if self.device.type == "cuda" else None
        self._too_large: list[tuple[Rung, triton.Config]] = []  # their kernels could not load
        self._record()

    @property
    def core(self) -> Problem:
        """Return the problem that the rung runs."""
        return as_run_by(self.rung, core_of(self.problem))

    @property
    def guarded(self) -> bool:
        return self.rung.guarded is not None and not self.named

    @property
    def launches(self) -> int:
        return len(self.program.steps)

    def _record(self) -> None:
        rung = self.rung
        if rung.guarded and self.guarded:
            rung = dataclasses.replace(rung, launch=rung.guarded)
        call = whole_call(self.problem, rung.on(self.gpu), self.config)

        def launcher(*tensors: Tensor | None) -> None:
            *inputs, result = tensors
            call(*(self._without_prepared(inputs) if self._too_large else inputs), result)

        operands = [*self.target.inputs, self.target.result]
        self.program = record(launcher, operands, self.device, rung.keeps_tables)
        self._replay: Any = Replay(self.program, self.device)

    def _without_prepared(self, inputs: Tensors) -> Tensors:
        """Drop what `prepare` holds, which suits only its own rung, config and chunks."""
        return inputs[: count_inputs(self.problem)]

    def run(self, *inputs: Tensor | None, out: Tensor | None = None) -> Tensor:
        """Run the plan on tensors like its target's. None of them may be a lazily negated view."""
        if self._index is not None and self._index != current_device():
            with torch.cuda.device(self._index):  # kernels launch on the current device
                return self.run(*inputs, out=out)
        for tensor in inputs:
            if tensor is not None and tensor.data_ptr() < LOW_ADDRESSES:
                inputs = tuple(map(with_memory, inputs))
                break
        if out is None:
            out = self._allocate(*self._result)
        if (listener := _listener.get()) is None or listener(self, inputs, out):
            if is_profiling():
                with torch.profiler.record_function(f"triton_conv::{self.rung.name}"):
                    self._launch(*inputs, out)
            else:
                self._launch(*inputs, out)
        return out

    def _launch(self, *tensors: Tensor | None) -> None:
        try:
            self._replay.run(*tensors)
        except torch.OutOfMemoryError:
            if not self._run_leaner(tensors):
                raise
        except internals.OutOfResources:
            if not self._fall_back():
                raise
            self._launch(*tensors)

    def variants(self, misalignments: Sequence[int] = ()) -> list[Variant]:
        return variants_of(self.program, misalignments)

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
            config = rung.space.default(as_run_by(rung, core), self.gpu)
            if (rung, config) in self._too_large:
                continue
            if self.source == "prepare" and self.rung.prepare:
                warnings.warn(
                    f"a prepared layer's {self.rung.name} kernel does not fit this GPU, so the "
                    "layer will use a smaller one, and transform its weight in every call",
                    stacklevel=1,  # the user's frame lies at no fixed depth
                )
            self.rung, self.config, self.source = rung, config, "default"
            self._record()
            return True
        return False

    def _run_leaner(self, tensors: Tensors) -> bool:
        """Find a plan whose workspace fits the free memory. It then runs in place of this one."""

        def own(*given: Tensor | None) -> Tensors:
            *inputs, result = given
            return *self._without_prepared(inputs), result

        size, inputs = self.program.workspace_bytes, self._without_prepared(self.target.inputs)
        choice = Choice(self.config, "argument") if self.source == "argument" else None
        for limit in (size // 2, size // 4, size // 8, size // 16, size // 64, 0):
            problem = dataclasses.replace(self.problem, workspace_bytes=limit)
            try:
                target = self.target._replace(problem=problem, inputs=inputs, strict=self.named)
                leaner = make_plan(target, choice)
                if leaner.program.workspace_bytes >= size:
                    continue
                size = leaner.program.workspace_bytes
                leaner._replay.run(*own(*tensors))
            except (Refusal, torch.OutOfMemoryError):
                continue
            self._replay = SimpleNamespace(run=lambda *it, plan=leaner: plan._launch(*own(*it)))
            return True
        return False


def load_all(wanted: Sequence[tuple[Plan, Sequence[int]]], report: Report | None = None) -> None:
    """Do `Plan.load` for each plan and its misalignments, compiling side by side."""
    for device in dict.fromkeys(plan.device for plan, _ in wanted):
        own = [(plan, misalignments) for plan, misalignments in wanted if plan.device == device]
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


def is_heard() -> bool:
    return _listener.get() is not None


def make_plan(target: PlanTarget, given: Choice | None = None, rung: Rung | None = None) -> Plan:
    """Choose a rung and a config, and record them. `rung` settles what "auto" stands for."""
    core, gpu = core_of(target.problem), target.gpu
    is_fp8 = core.precision == "fp8"
    if is_fp8 and not rung and (reason := fp8.why_not(target.problem, core, gpu, target.kernel)):
        if core.is_quantized:
            raise Refusal(f"this layer was compiled for fp8, but now {reason}", reason)
        plan = make_plan(target._replace(problem=in_own_precision(target.problem)), given)
        plan.why_not_fp8 = reason
        return plan

    @functools.cache
    def plan_on(it: Rung) -> Plan:
        named = target.kernel != "auto" and it is rung_for_pass(target.kernel, core)
        own = as_run_by(it, core)
        choice = given if given and (named or rung) else config_for(it, own, gpu)
        reason = choice is given and it.space.cannot_implement(choice.config, own)
        if reason and choice.source == "argument":
            raise Refusal(f"config does not fit this problem: {reason}")
        if reason and not it.prepare:  # a prepared layer's config was chosen for another input
            choice = config_for(it, own, gpu)
        config = choice.config
        if gpu and gpu.amd:  # its compiler has no cap on registers
            config = configs.from_json(configs.to_json(config) | {"maxnreg": None})
        return Plan(target, it, config, choice.source, named)

    if rung and core.pass_ == "weight_gradient":
        return plan_on(rung)
    asked = rung.name if rung else fp8.RUNG.name if is_fp8 else target.kernel
    if asked == "auto" and (typical := typical_plan(target.problem, gpu)):
        plan = Plan(target, typical.rung, typical.config, typical.source, False, follows=typical)
    else:
        plan = plan_on(
            dispatch.choose_rung(core, gpu, asked, target.strict, lambda it: plan_on(it).launches)
        )
    if not plan.named and target.device.type != "meta":
        dispatch.warn_if_far_slower(core, plan.rung, gpu)
    return plan


def typical_plan(problem: Problem, gpu: Gpu | None) -> Plan | None:
    """Return the plan for a signal's typical length, if `auto` takes its rung and config here too.

    Lengths seldom repeat. Choosing once for many of them saves time, and kernels to compile.
    """
    typical = select.typical_signal(problem)
    if typical is problem or not (gpu and gpu.has_tf32):
        return None
    core = core_of(problem)
    if select.is_tuned(registry.auto_for(core), core, gpu):
        return None
    typical = dataclasses.replace(typical, workspace_bytes=select.NO_CAP)
    key = repr((typical, gpu))
    try:
        plan = plans.pop(key, None) or sketch(typical, gpu)
    except Refusal:
        return None
    remember(key, plan)  # it is the newest again, so the lengths that follow it never push it out
    if 2 * plan.program.workspace_bytes > problem.workspace_bytes:
        return None  # near the limit, the exact length decides which rung is best
    rung, own = plan.rung, as_run_by(plan.rung, core)
    takes_it = not dispatch.refusal(rung, core, gpu) and rung.suits_auto(own, gpu)
    return plan if takes_it and select.can_run(rung, plan.config, own, gpu) else None


def sketch(
    problem: Problem, gpu: Gpu | None, kernel: str = "auto",
    config: triton.Config | None = None, bias: bool = False, strict: bool = True,
) -> Plan:  # fmt: skip
    """Make a plan to look at and not to run. It needs no tensors, and no GPU that is present."""
    target = dense_target(problem, gpu, bias)._replace(kernel=kernel, strict=strict)
    return make_plan(target, given_config(kernel, config, problem))


def given_config(
    kernel: str, config: triton.Config | None, problem: Problem | None = None
) -> Choice | None:
    """Check and copy a caller's `config` argument. With no problem, it is for a forward pass."""
    if config is None:
        return None
    registry.check_name(kernel)
    if kernel == "auto":
        raise ValueError("config belongs to one rung: name it with kernel=")
    rung = registry.rung_for_pass(kernel, problem) if problem else registry.RUNGS[kernel]
    return Choice(configs.checked(config, rung.space), "argument")
