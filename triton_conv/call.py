"""What all public convolutions do: autocast, check, then launch or go through the operator."""

from typing import Any

import torch
import triton
from torch.autograd import forward_ad

from triton_conv import operators, registry, tensors
from triton_conv.autotune import configs
from triton_conv.geometry import Geometry, Sizes, check_ranks, read_geometry, result_shape
from triton_conv.lowering.forward import convolve
from triton_conv.lowering.transposed import convolve_transposed
from triton_conv.plan import MOST_REMEMBERED, Settings, check_config, workspace_limit
from triton_conv.problem import format_name

Tensor = torch.Tensor
AUTOCAST_KERNELS = ("auto", *(name for name, rung in registry.RUNGS.items() if rung.takes_halves))

_read: dict[Any, tuple[Geometry, Sizes]] = {}  # by shapes and spelling


def call(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None,
    options: tuple[Any, ...],  # stride, padding, dilation, groups; if transposed, output_padding
    kernel: str, precision: str, config: triton.Config | None, out: Tensor | None,
) -> Tensor:  # fmt: skip
    if isinstance(input, torch.fx.Proxy):  # torch.fx keeps the whole call as one node
        arguments = rank, input, weight, bias, options, kernel, precision, config, out
        return input.tracer.create_proxy("call_function", call, arguments, {})
    if out is None and torch._C._is_any_autocast_enabled() and kernel in AUTOCAST_KERNELS:
        input, weight, bias = _autocast(input), _autocast(weight), _autocast(bias)
    tensors.check_operands(meta=True, input=input, weight=weight, bias=bias, out=out)
    batched, transposed = input.dim() != rank + 1, len(options) == 5
    x = input if batched else input.unsqueeze(0)
    traced = tensors.is_traced(x, weight, bias)
    reader = read if traced else remembered
    geometry, shape = reader(rank, x.shape, weight, options, kernel, precision)
    tensors.check_bias(bias, shape[1])
    tracked = needs_gradient(input, weight, bias, out)

    if traced or tracked:
        if config is not None:
            check_config(kernel, config)
        label = "" if config is None else configs.label(config)
        shared = operators.shared_arguments(geometry, kernel, precision, True)
        apply = torch.ops.triton_conv.convolution.default if traced else operators.Eager.apply
        y = apply(x, weight, bias, transposed, label, *shared)
        y = y if batched else y[0]
        if out is not None:
            tensors.check_shape(out, y.shape)
        return y if out is None else out.copy_(y)

    if out is None:
        y = tensors.empty_result(x, weight, shape)
    else:
        tensors.check_out(out, shape if batched else shape[1:], input, weight, bias)
        y = out if batched else out.unsqueeze(0)
    settings = Settings(kernel, precision, config, workspace_limit())
    (convolve_transposed if transposed else convolve)(x, weight, bias, y, geometry, settings)
    if out is None:
        return y if batched else y[0]
    torch.autograd.graph.increment_version(out)
    return out


def read(
    rank: int, input_shape: Sizes, weight: Tensor, options: tuple[Any, ...],
    kernel: str, precision: str,
) -> tuple[Geometry, Sizes]:  # fmt: skip
    """The geometry and the result's shape. torch.compile can trace this."""
    check_ranks(input_shape, weight.shape, rank)
    format_name(weight.dtype, precision)
    registry.check_name(kernel)
    if options[4:] and options[4] is None:
        raise TypeError("output_padding takes integers, got None")
    geometry = read_geometry(weight.shape[2:], *options)
    return geometry, result_shape(input_shape, weight.shape, geometry, len(options) == 5)


def remembered(
    rank: int, input_shape: Sizes, weight: Tensor, options: tuple[Any, ...],
    kernel: str, precision: str,
) -> tuple[Geometry, Sizes]:  # fmt: skip
    """The same as `read`, which takes longer than a small layer does."""
    # repr tells 1 from 1.0 and True, which are equal as keys but are not valid strides.
    key = rank, input_shape, weight.shape, weight.dtype, repr((options, kernel, precision))
    if (found := _read.get(key)) is None:
        if len(_read) >= MOST_REMEMBERED:
            _read.clear()
        found = _read[key] = read(rank, input_shape, weight, options, kernel, precision)
    return found


def needs_gradient(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None) -> bool:
    operands = x, w, bias, out
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in operands
    ):
        raise NotImplementedError("triton_conv has no forward-mode derivatives")
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)):
        return False
    if out is not None:
        raise ValueError("out cannot be used while a tensor requires grad; use torch.no_grad()")
    return True


def _autocast(tensor: Any) -> Any:
    """As for torch's convolutions: float64 is left alone, and so is what is no tensor."""
    if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        device = tensor.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
