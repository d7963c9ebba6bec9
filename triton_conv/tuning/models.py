"""`triton_conv.tune`: find the convolutions that a model runs, and tune each."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triton_conv import api, registry
from triton_conv.lowering.forward import Observer, observed_by
from triton_conv.plan import Plan
from triton_conv.problem import Problem
from triton_conv.tuning.session import Ranking, Session

# Each problem, with its device and whether it has a bias, and the rungs that are asked to run it.
Found = dict[tuple[Problem, torch.device], tuple[bool, dict[str, registry.Rung]]]

COUNTERPARTS = {getattr(torch, n): getattr(api, n) for n in api.__all__ if n.startswith("conv")}


def tune(
    model: Callable[..., Any],
    *example_inputs: Any,
    budget: float | None = None,
    force: bool = False,
    progress: bool = True,
) -> list[Ranking]:
    """Run `model(*example_inputs)` once, and tune every convolution that it makes.

    That covers torch's convolutions and this package's. The winners go to the user's table, where
    later calls and later processes find them. The search stops after about `budget` seconds, and a
    second one goes on from there; `force` starts afresh.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    if budget is not None and not budget > 0:
        raise ValueError(f"budget must be a number of seconds above 0, got {budget!r}")
    found = find_convolutions(model, example_inputs)
    devices = {device for _, device in found}
    if not devices:
        warnings.warn("the model ran no convolution that could be tuned", stacklevel=2)
    rankings = []
    for device in sorted(devices, key=str):
        with Session(device, budget and budget / len(devices), force, progress).open() as session:
            for (problem, where), (bias, rungs) in found.items():
                if where == device:
                    rankings.append(session.tune(problem, [*rungs.values()], bias))
    return rankings


def find_convolutions(model: Callable[..., Any], inputs: tuple[Any, ...]) -> Found:
    found: Found = {}

    def note(plan: Plan, x: torch.Tensor, bias: Any, kernel: str) -> None:
        if (problem := plan.problem).N:
            _, rungs = found.setdefault((problem, x.device), (bias is not None, {}))
            wanted = registry.AUTO if kernel == "auto" else [registry.RUNGS[kernel]]
            rungs |= {rung.name: rung for rung in wanted if not rung.refusal(problem)}

    with _unchanged(model), observed_by(note), _TorchConvolutions(note):
        model(*inputs)
    return found


class _TorchConvolutions(TorchFunctionMode):
    def __init__(self, note: Observer) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if counterpart := COUNTERPARTS.get(func):
            try:
                with observed_by(self._note, launch=False):
                    counterpart(*args, **(kwargs or {}))
            except TypeError as error:
                warnings.warn(f"a convolution is left untuned: {error}", stacklevel=1)
        return y


@contextlib.contextmanager
def _unchanged(model: Callable[..., Any]) -> Iterator[None]:
    """A forward pass in training mode moves batch statistics and the random generators."""
    buffers = [*model.buffers()] if isinstance(model, torch.nn.Module) else []
    copies = [buffer.clone() for buffer in buffers]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            yield
        finally:
            for buffer, copy in zip(buffers, copies, strict=True):
                buffer.data.copy_(copy)
