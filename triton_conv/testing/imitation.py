"""As much of CUDA as a launcher commonly asks for, on a machine that has none."""

import contextlib
import linecache
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from triton_conv.autotune.gpus import KNOWN

GPU = KNOWN["H100"]
PROPERTIES = SimpleNamespace(
    name=GPU.name,
    major=GPU.capability[0],
    minor=GPU.capability[1],
    multi_processor_count=GPU.sms,
)
ANSWERS = {  # of the functions of `torch.cuda`
    "synchronize": None,
    "current_device": 0,
    "device": contextlib.nullcontext(),
    "get_device_properties": PROPERTIES,
    "get_device_capability": GPU.capability,
    "get_device_name": GPU.name,
}
UNINITIALISED = torch.empty, torch.empty_like, torch.Tensor.new_empty
UNWRITTEN = 0x7FA5A5A5  # the bits of a signalling NaN: no arithmetic gives it, not even on itself


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fill a tensor with NaN. In fp32, it is a NaN that no kernel can compute."""
    if tensor.dtype == torch.float32:
        tensor.detach().view(torch.int32).fill_(UNWRITTEN)
    elif tensor.is_floating_point():
        tensor.detach().fill_(torch.nan)
    return tensor


def unwritten(tensor: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements that are as `poison` left them."""
    if tensor.dtype == torch.float32:
        return tensor.view(torch.int32) == UNWRITTEN
    return tensor.isnan()


@contextlib.contextmanager
def cuda_on(device: str) -> Iterator[None]:
    """Put what a file allocates on "cuda" on this device, and fill empty tensors with NaN."""
    answers = {name: lambda *_, it=it, **__: it for name, it in ANSWERS.items()}
    cuda = torch.cuda if torch.cuda.is_available() else _ForTheFile(answers)
    with mock.patch.object(torch, "cuda", cuda), _Relocated(device):
        yield


class _ForTheFile:
    """`torch.cuda` with other answers for the file. torch's own code must still see no GPU."""

    def __init__(self, answers: dict[str, Any]) -> None:
        self.answers = answers

    def __getattr__(self, name: str) -> Any:
        if name in self.answers and sys._getframe(1).f_globals.get("__name__") == "submission":
            return self.answers[name]
        return getattr(sys.modules["torch.cuda"], name)


class _Relocated(TorchFunctionMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        # With no GPU, a file that asks which device there is gets "cpu", and means the GPU by it.
        self.names = ("cuda",) if torch.cuda.is_available() else ("cuda", "cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            is_named = isinstance(value, str | torch.device) and str(value).startswith(self.names)
            return self.device if is_named else value

        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda and _is_asserted():
            return True  # only then: behind `if x.is_cuda` there may be code that needs a real GPU
        args = [*map(moved, args)] if func is torch.Tensor.to else args
        result = func(*args, **{name: moved(value) for name, value in (kwargs or {}).items()})
        return poison(result) if func in UNINITIALISED else result


def _is_asserted() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("assert")
