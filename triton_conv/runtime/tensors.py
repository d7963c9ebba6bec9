"""What a call must know about its tensors beyond their shapes: device, layout and overlap."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.core.formats import DTYPE_NAMES
from triton_conv.core.problem import Layout
from triton_conv.kernels.common.args import pixel_pitch
from triton_conv.runtime.internals import is_lazy_zeros, suggest_memory_format


def check_operands(meta: bool = False, **operands: Any) -> None:
    """Check that all are dense tensors like the first, on a device that the kernels can run on."""
    first, x = next(iter(operands.items()))
    for name, tensor in operands.items():
        if tensor is None and name in ("bias", "out", "residual"):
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


def why_not_here(x: torch.Tensor) -> str | None:
    """Why no kernel can take a tensor like this one. `convert` and `enabled` then use torch's."""
    if x.dtype not in DTYPE_NAMES:
        return f"the kernels do not take {x.dtype}"
    if not (x.is_cuda or x.is_meta or (x.is_cpu and INTERPRETED)):
        return f"the kernels do not run on {x.device.type}"
    if INTERPRETED and x.dtype == torch.bfloat16 and not x.is_meta:
        return "Triton's interpreter gets torch.bfloat16 wrong"
    return None


def _has_no_memory(tensor: torch.Tensor) -> bool:
    offset = tensor.storage_offset() * tensor.element_size()
    return tensor.numel() > 0 and tensor.data_ptr() in (0, offset)


def with_memory(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd may pass zeros as a tensor with no memory behind it. A kernel needs some."""
    if tensor is None or not _has_no_memory(tensor):
        return tensor
    if not is_lazy_zeros(tensor):
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: was it freed?")
    size = meta_like(tensor).untyped_storage().nbytes() // tensor.element_size()
    zeros = torch.zeros(size, dtype=tensor.dtype, device=tensor.device)
    return zeros.as_strided(tensor.shape, tensor.stride())


def resolved(tensor: Any) -> Any:
    """Kernels read raw memory, which for a lazily negated view holds the opposite sign."""
    return None if tensor is None else tensor.resolve_neg()


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.is_contiguous():
        return "nchw"
    is_nhwc = tensor.movedim(1, -1).is_contiguous() or pixel_pitch(tensor)
    return "channels_last" if is_nhwc else "strided"


def fits_both_layouts(tensor: torch.Tensor) -> bool:
    """Return whether contiguous and channels-last are the same: with one channel or one pixel."""
    shape = tensor.shape
    return shape[1] == 1 or tensor.numel() == shape[0] * shape[1]


def result_format(x: torch.Tensor, w: torch.Tensor) -> torch.memory_format:
    """Choose as torch does: channels-last if either's strides look so, but never in 1-D."""
    for tensor in (x, w):
        if (found := suggest_memory_format(tensor)) != torch.contiguous_format:
            return found
    return torch.contiguous_format


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor: the same shape, strides and dtype, with no memory behind them."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def dense_meta(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    if not channels_last:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty((shape[0], *shape[2:], shape[1]), dtype=dtype, device="meta").movedim(-1, 1)


def result_meta(x: torch.Tensor, w: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=x.dtype, device="meta", memory_format=result_format(x, w))


def is_channels_last(w: torch.Tensor) -> bool:
    """Return whether a weight is channels-last. Its gradient gets the same layout."""
    return w.stride(-1) != 1 and result_format(w, w) != torch.contiguous_format


def check_bias(bias: torch.Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape [{channels}], got {list(bias.shape)}")


def check_shape(tensor: torch.Tensor, shape: tuple[int, ...], name: str = "out") -> None:
    if tensor.shape != shape:
        wanted = "the result has" if name == "out" else "should have"
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but {wanted} {list(shape)}")


def check_broadcast(residual: torch.Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(residual.shape), reversed(shape), strict=False)
    if residual.dim() > len(shape) or any(own != 1 and own != size for own, size in sizes):
        raise ValueError(
            f"residual has shape {list(residual.shape)}, which does not broadcast to {list(shape)}"
        )


def check_overlap(out: torch.Tensor, *read: torch.Tensor | None) -> None:
    """Programs write `out` while others still read, so no element may share an address."""
    if out.numel() == 0:
        return
    if _has_no_memory(out):
        raise ValueError("out has no memory to write into")
    if out.is_neg():
        raise ValueError("out is a lazily negated view; call resolve_neg() on it first")
    reached = 0  # the highest offset that the axes with smaller strides reach
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reached:
            raise ValueError(f"out overlaps itself: its strides are {out.stride()}")
        reached += (size - 1) * stride
    for name, tensor in zip(("input", "weight", "bias", "residual"), read, strict=True):
        if tensor is not None and _share_memory(out, tensor):
            raise ValueError(f"out overlaps {name} in memory")


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Test for overlap exactly, so that two channel slices of one buffer pass."""
    first, second = a.untyped_storage(), b.untyped_storage()
    if not -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes():
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses, for numpy to reason about. Never read it."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
