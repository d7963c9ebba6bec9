"""`triton_conv.warm_up`: compile all of a model's kernels at once, before its first real call."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.core.problem import Refusal
from triton_conv.pytorch.rehearsal import check_model, unchanged
from triton_conv.runtime.gradients import gradient_plans, needed_by
from triton_conv.runtime.internals import tree_leaves
from triton_conv.runtime.plan import Plan, heard_by, load_all
from triton_conv.runtime.replay import Operands, misalignments_of


def warm_up(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile, side by side, the kernels that `model(*args, **kwargs)` would need.

    If gradients are enabled, that includes those of its backward pass. It runs the model once with
    random values in place of each convolution's result, and tunes nothing.
    """
    check_model(model)
    found = find_plans(model, args, kwargs)
    if not found:
        warnings.warn(
            "the model ran none of triton_conv's convolutions; convert it first, or call this "
            "inside triton_conv.enabled()",
            stacklevel=2,
        )
    if not INTERPRETED:
        load_all(found, _show_progress)


def find_plans(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[Plan, tuple[int, ...]]]:
    """The plans of a call and of its gradients, each with the misalignments of its operands."""
    calls: dict[tuple[Plan, tuple[int, ...], tuple[bool, ...]], None] = {}
    trains, thread = torch.is_grad_enabled(), threading.get_ident()

    def note(plan: Plan, operands: Operands) -> bool:
        convolves = plan.problem.pass_ in ("forward", "transposed")
        calls[plan, misalignments_of(operands), needed_by(operands) * (trains and convolves)] = None
        if plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return True  # torch.compile may be recording a graph, which later calls will replay
        assert operands[-1] is not None
        operands[-1].normal_()
        return False

    def refuse_step(*_: Any) -> None:
        if threading.get_ident() == thread:
            raise ValueError("the model steps an optimizer; give warm_up the forward pass alone")

    with unchanged(model), heard_by(note), register_optimizer_step_pre_hook(refuse_step):
        result = model(*args, **kwargs)
    tensors = [it for it in tree_leaves((args, kwargs, result)) if isinstance(it, torch.Tensor)]
    if not calls and any(it.is_meta for it in tensors):
        raise ValueError("warm_up needs the model on the device that will run it, not on meta")
    found = [(plan, misalignments) for plan, misalignments, _ in calls]
    for plan, _, needed in calls:
        with contextlib.suppress(Refusal):  # under `enabled`, torch will run these gradients
            found += [(it, ()) for it in gradient_plans(plan, needed) if it] if any(needed) else []
    return found


def _show_progress(done: int, total: int, name: str) -> None:
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    print(f"triton-conv: [{done}/{total}] {name:24}", end=end, file=sys.stderr, flush=True)
