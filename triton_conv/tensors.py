"""What a call must know about its tensors beyond their shapes: device, layout and overlap."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._prims_common import suggest_memory_format

from triton_conv.problem import Layout
from triton_conv.registry import INTERPRETED

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))


def check_operands(meta: bool = False, **operands: Any) -> None:
    """All are dense tensors like the first, on a device that the kernels can run on."""
    first, x = next(iter(operands.items()))
    for name, tensor in operands.items():
        if tensor is None and name in ("bias", "out"):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if tensor is x:
            continue
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {first} has {x.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on device {tensor.device}, but {first} is on {x.device}")
    if not (x.is_cuda or (x.is_cpu and INTERPRETED) or (x.is_meta and meta)):
        raise ValueError(
            f"{first} is on device {x.device}; use a CUDA tensor, or run CPU tensors in Triton's "
            "interpreter by setting TRITON_INTERPRET=1 before triton is first imported"
        )


def is_traced(x: torch.Tensor, w: torch.Tensor | None, bias: torch.Tensor | None) -> bool:
    """Whether something must see an operator. If not, a call can save the dispatcher's time."""
    return (
        torch.compiler.is_compiling()
        or not (type(x) in PLAIN_TYPES and type(w) in PLAIN_TYPES and type(bias) in PLAIN_TYPES)
        or x.is_meta
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.is_contiguous():
        return "nchw"
    return "channels_last" if tensor.is_contiguous(memory_format=torch.channels_last) else "strided"


def result_format(x: torch.Tensor, w: torch.Tensor) -> torch.memory_format:
    """As in torch: channels-last if the strides of either look so. 1-D results are contiguous."""
    for tensor in (x, w):
        if (found := suggest_memory_format(tensor)) != torch.contiguous_format:
            return found
    return torch.contiguous_format


_result_strides: dict[Any, tuple[int, ...]] = {}


def empty_result(x: torch.Tensor, w: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """In `result_format`, which takes too long to work out on every call."""
    key = x.shape, x.stride(), w.shape, w.stride(), shape
    if strides := _result_strides.get(key):
        return x.new_empty_strided(shape, strides)
    if len(_result_strides) >= 4096:
        _result_strides.clear()
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=result_format(x, w))
    _result_strides[key] = y.stride()
    return y


def check_bias(bias: torch.Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape [{channels}], got {list(bias.shape)}")


def check_shape(out: torch.Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result has {list(shape)}")


def check_out(out: torch.Tensor, shape: tuple[int, ...], *read: torch.Tensor | None) -> None:
    """Programs write `out` while others still read, so no element may share an address."""
    check_shape(out, shape)
    if out.numel() == 0:
        return
    if out.is_neg():
        raise ValueError("out is a lazily negated view; call resolve_neg() on it first")
    reached = 0  # the highest offset that the axes with smaller strides reach
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reached:
            raise ValueError(f"out overlaps itself: its strides are {out.stride()}")
        reached += (size - 1) * stride
    for name, tensor in zip(("input", "weight", "bias"), read, strict=True):
        if tensor is not None and _share_memory(out, tensor):
            raise ValueError(f"out overlaps {name} in memory")


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so two channel slices of one buffer pass although their address ranges interleave."""
    first, second = a.untyped_storage(), b.untyped_storage()
    if not -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes():
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, for numpy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
