"""`triton_conv.warm_up`: compile all of a model's kernels at once, before its first real call."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.core.problem import Refusal
from triton_conv.runtime.gradients import gradient_plans, needed_by
from triton_conv.runtime.internals import tree_leaves
from triton_conv.runtime.plan import Plan, heard_by, load_all
from triton_conv.runtime.replay import Tensors, misalignments_of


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
    """Return the plans of a call and of its gradients, each with its tensors' misalignments."""
    calls: dict[tuple[Plan, tuple[int, ...], tuple[bool, ...]], None] = {}
    trains, thread = torch.is_grad_enabled(), threading.get_ident()

    def note(plan: Plan, inputs: Tensors, result: Tensor) -> bool:
        convolves = plan.problem.pass_ in ("forward", "transposed")
        needed = needed_by(inputs) if trains and convolves else ()
        calls[plan, misalignments_of([*inputs, result]), needed] = None
        if plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return True  # torch.compile may be recording a graph, which later calls will replay
        result.normal_()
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
            if any(needed):
                gradients = gradient_plans(plan.target, needed, plan.channels_last)
                found += [(it, ()) for it in gradients.present]
    return found


def _show_progress(done: int, total: int, name: str) -> None:
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    print(f"triton-conv: [{done}/{total}] {name:24}", end=end, file=sys.stderr, flush=True)


def check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")


@contextlib.contextmanager
def unchanged(model: Callable[..., Any]) -> Iterator[None]:
    """Undo a trial run: a forward pass in training mode moves statistics and random generators."""
    saved: dict[tuple[Module, str], tuple[torch.Tensor, torch.Tensor]] = {}
    thread = threading.get_ident()  # torch's global hook is called for other threads' models too

    def save_buffers(root: Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if is_lazy(buffer):  # the module's first call makes it
                    hooks.enter_context(module.register_forward_pre_hook(save_buffers))
                elif (module, name) not in saved:
                    saved[module, name] = buffer, buffer.detach().clone()

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as hooks:
        if isinstance(owner := getattr(model, "__self__", model), Module):
            save_buffers(owner)
        if not isinstance(model, Module):  # a function's modules show only as it calls them
            hooks.enter_context(register_module_forward_pre_hook(save_buffers))
            hooks.enter_context(warnings.catch_warnings())  # this hook does not mind a second call
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        try:
            yield
        finally:
            for (module, name), (buffer, copy) in reversed(saved.items()):
                buffer.data.copy_(copy)
                setattr(module, name, buffer)  # the forward pass may have assigned a new tensor
