"""`triton_conv.explain(model, ...)`: every convolution that a model makes, and who runs it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch.nn import Module
from torch.nn.modules import module as hooks

from triton_conv.autotune import configs
from triton_conv.core.geometry import joined
from triton_conv.core.problem import Refusal
from triton_conv.pytorch import takeover
from triton_conv.pytorch.rehearsal import unchanged
from triton_conv.runtime import internals
from triton_conv.runtime.gradients import gradient_plans, needed_by
from triton_conv.runtime.plan import Plan, heard_by
from triton_conv.runtime.replay import Operands


class Row(NamedTuple):
    layer: str  # the innermost module that was running
    problem: str
    kernel: str  # a rung's name, or "torch"
    config: str
    reason: str


class Survey(list[Row]):
    """A row for each call, in order. `print` shows it as a table."""

    gradients: "Survey"  # a row for each gradient of an input or a weight in a backward pass

    def __str__(self) -> str:
        ours = sum(row.kernel != "torch" for row in self)
        summary = f"{ours} of {len(self)} convolutions run on triton_conv's kernels."
        table = f"{tabulate(self, Row._fields, disable_numparse=True)}\n\n" if self else ""
        return table + summary


def _row(layer: str, plan: Plan) -> Row:
    reason = (
        f"{'named' if plan.named else 'auto'}; config: {plan.source}" + "; guarded" * plan.guarded
    )
    return Row(layer, plan.problem.key, plan.rung.name, configs.label(plan.config), reason)


def survey(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Survey:
    """It runs the model once, with random values in place of what these kernels would compute."""
    owner, thread = getattr(model, "__self__", model), threading.get_ident()
    names = {it: name for name, it in owner.named_modules()} if isinstance(owner, Module) else {}
    rows, running, trains = Survey(), [""], torch.is_grad_enabled()
    rows.gradients = Survey()

    def enter(module: Module, *_: Any) -> None:
        if threading.get_ident() == thread:
            # A module with no name of its own, such as one made on the fly, takes its caller's.
            running.append(
                names.get(module) or (running[-1] if names else "") or type(module).__name__
            )

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            running.pop()

    def note_ours(plan: Plan, operands: Operands) -> bool:
        rows.append(_row(running[-1], plan))
        if trains and plan.core.pass_ == "forward":
            with contextlib.suppress(Refusal):  # a gradient may not fit the workspace
                gradients = gradient_plans(plan, needed_by(operands))[:2]
                rows.gradients += [_row(running[-1], it) for it in gradients if it]
        assert operands[-1] is not None
        operands[-1].normal_()
        return False

    def note_torchs(x: torch.Tensor, w: torch.Tensor, bias: Any, *options: Any) -> None:
        found = takeover.plan_or_reason(takeover.settings_here(), x, w, bias, options[:6])
        if isinstance(found, str):
            shapes = f"{joined(x.shape)} * {joined(w.shape)}"
            rows.append(Row(running[-1], shapes, "torch", "", found))

    with contextlib.ExitStack() as stack:
        for context in (
            torch.compiler.set_stance("force_eager"), unchanged(model),
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            heard_by(note_ours), _TorchConvolutions(note_torchs),
        ):  # fmt: skip
            stack.enter_context(context)
        model(*args, **kwargs)
    return rows


class _TorchConvolutions(internals.PlainTensorMode):
    """Tells `note` the arguments of each convolution that reaches torch's operator."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    def run(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func in internals.ATEN_CONVOLUTIONS:
            self._note(*args)
        elif func.namespace == "triton_conv" and args[0].is_meta:
            raise ValueError("explain needs the model on the device that will run it, not on meta")
        return func(*args, **kwargs)
