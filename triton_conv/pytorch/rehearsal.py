"""Running a user's model once to see what it calls, as `tune` and `warm_up` do, with no trace."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy


def check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")


@contextlib.contextmanager
def unchanged(model: Callable[..., Any]) -> Iterator[None]:
    """A forward pass in training mode moves batch statistics and the random generators."""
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
        try:
            yield
        finally:
            for (module, name), (buffer, copy) in reversed(saved.items()):
                buffer.data.copy_(copy)
                setattr(module, name, buffer)  # the forward pass may have assigned a new tensor
