"""What all public convolutions do: autocast, then look a plan up or go through the operator.

Models saved by torch.fx name `call` and its arguments, so the name and their order must stay.
"""

import contextlib
import functools
from typing import Any

import torch
import triton
from torch.autograd import forward_ad

from triton_conv.autotune import configs, registry
from triton_conv.core.activations import activated
from triton_conv.core.geometry import Geometry, Sizes, check_ranks, read_geometry, result_shape
from triton_conv.core.problem import format_name
from triton_conv.pytorch import operators
from triton_conv.pytorch.autograd import track
from triton_conv.runtime import internals, tensors
from triton_conv.runtime.cache import key_of, plans, remember
from triton_conv.runtime.internals import any_autocast, is_traced, tf32_flags
from triton_conv.runtime.plan import Plan, given_config

Tensor = torch.Tensor
AUTOCAST_KERNELS = ("auto", *(name for name, rung in registry.RUNGS.items() if rung.takes_halves))


def call(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None,
    options: tuple[Any, ...],  # stride, padding, dilation, groups; if transposed, output_padding
    kernel: str, precision: str, config: triton.Config | None, out: Tensor | None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if any_autocast() and out is None:
        fp32 = kernel not in AUTOCAST_KERNELS
        input, weight, bias = _autocast(input, fp32), _autocast(weight, fp32), _autocast(bias, fp32)
        residual = _autocast(residual, fp32)
    if is_traced(input, weight, bias) or (
        residual is not None and is_traced(residual, weight, None)
    ):
        how = options, kernel, precision, config
        return _through_operator(rank, input, weight, bias, *how, out, activation, residual)
    if out is not None:
        check_out(out, input, weight, bias, residual)
    if input.dim() == rank + 1:  # no batch axis
        batch, how = None if out is None else out[None], (options, kernel, precision, config)
        y = call(rank, input[None], weight, bias, *how, batch, activation, residual)
        return y[0] if out is None else out
    if input.is_neg() or weight.is_neg() or (bias is not None and bias.is_neg()):
        input, weight, bias = map(tensors.resolved, (input, weight, bias))
    tracked = needs_gradients(input, weight, bias, residual)
    if tracked and activation is not None:
        operators.check_epilogue(activation, None, ())
        z = call(
            rank, input, weight, bias, options, kernel, precision, config, None, None, residual
        )
        return activated(z, activation)

    # repr tells 1 from 1.0 and True, which are equal as keys but are not valid strides.
    spelling = repr(options if config is None else (options, getattr(config, "__dict__", config)))
    settings = rank, spelling, kernel, precision, precision == "torch" and tf32_flags(), activation
    try:
        plan = plans.get(key := key_of(input, weight, bias, out, settings, residual))
    except TypeError:  # a name is not even hashable, as planning will say
        key = plan = None
    if plan is None:
        how = options, kernel, precision, config
        plan = remember(key, plan_call(rank, input, weight, bias, *how, out, activation, residual))

    if residual is None and out is None:  # the usual call, in which every microsecond shows
        return track(input, weight, bias, plan) if tracked else plan.run(input, weight, bias)
    added = () if residual is None else (residual.resolve_neg(),)
    if out is not None:
        torch.autograd.graph.increment_version(plan.run(input, weight, bias, *added, out=out))
        return out
    if tracked:
        return track(input, weight, bias, plan, *added)
    return plan.run(input, weight, bias, *added)


def needs_gradients(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        w.requires_grad
        or x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )


def plan_call(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, options: tuple[Any, ...],
    kernel: str, precision: str, config: triton.Config | None, out: Tensor | None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Plan:  # fmt: skip
    """Check a call that has a batch axis, and plan it."""
    tensors.check_operands(input=x, weight=w, bias=bias, out=out, residual=residual)
    geometry, _ = read(rank, x.shape, w, options, kernel, precision)
    how = kernel, precision, given_config(kernel, config), True, activation, residual
    return operators.plan_convolution(x, w, bias, out, geometry, len(options) == 5, *how)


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
    # Under torch.jit.trace sizes are tensors, and the operator's padding must be integers.
    filter_size = [int(n) if isinstance(n, Tensor) else n for n in weight.shape[2:]]
    geometry = read_geometry(filter_size, *options)
    return geometry, result_shape(input_shape, weight.shape, geometry, len(options) == 5)


def _through_operator(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...],
    kernel: str, precision: str, config: triton.Config | None, out: Tensor | None,
    activation: str | None, residual: Tensor | None,
) -> Tensor:  # fmt: skip
    """For tracers and tensor subclasses, whose sizes may be symbols."""
    for it in (input, weight, bias, out, residual):
        if isinstance(it, torch.fx.Proxy):  # torch.fx keeps the whole call as one node
            arguments = rank, input, weight, bias, options, kernel, precision, config, out
            return it.tracer.create_proxy(
                "call_function", call, (*arguments, activation, residual), {}
            )
    tensors.check_operands(
        meta=True, input=input, weight=weight, bias=bias, out=out, residual=residual
    )
    batched = input.dim() != rank + 1
    x = input if batched else input.unsqueeze(0)
    geometry, shape = read(rank, x.shape, weight, options, kernel, precision)
    tensors.check_bias(bias, shape[1])
    operators.check_epilogue(activation, residual, shape)
    refuse_tangents(input, weight, bias, out, residual)
    if out is not None:
        refuse_gradients(input, weight, bias, out, residual)
        tensors.check_shape(out, shape if batched else shape[1:])

    given = given_config(kernel, config)
    label = "" if given is None else configs.label(given.config)
    rest = len(options) == 5, label, *operators.shared_arguments(geometry, kernel, precision, True)
    stays = out is not None and not x.is_meta and any_autocast()  # a call with `out` is not cast
    with torch.autocast(x.device.type, enabled=False) if stays else contextlib.nullcontext():
        if (activation is None and residual is None) or needs_gradients(x, weight, bias, residual):
            y = torch.ops.triton_conv.convolution.default(x, weight, bias, *rest)
            y = activated(y if residual is None else y + residual, activation)
        else:
            fused = torch.ops.triton_conv.fused_convolution.default
            y = fused(x, weight, bias, residual, activation, *rest)
    y = y if batched else y[0]
    return y if out is None else out.copy_(y)


def check_out(
    out: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> None:
    """What no plan can know beforehand."""
    tensors.check_operands(input=x, weight=w, bias=bias, out=out, residual=residual)
    refuse_gradients(x, w, bias, out, residual)
    tensors.check_overlap(out, x, w, bias, residual)


def refuse_tangents(*operands: Tensor | None) -> None:
    if internals.in_forward_mode() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in operands
    ):
        raise NotImplementedError("triton_conv has no forward-mode derivatives")


def refuse_gradients(*operands: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in operands):
        raise ValueError("out cannot be used while a tensor requires grad; use torch.no_grad()")


def _autocast(tensor: Any, fp32: bool) -> Any:
    """As for torch's operators: float64 is left alone, and so is what is no tensor."""
    if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        device = "cuda" if tensor.is_cuda else tensor.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return tensor.to(torch.float32 if fp32 else torch.get_autocast_dtype(device))
    return tensor


def _operator_under_autocast(name: str, *args: Any) -> Tensor:
    """A saved graph holds the operator without `call`, so the operator must cast as well."""
    if name == "prepared":  # what it holds cannot be cast
        args = args[0].to(args[1].dtype), *args[1:]
    elif args[-1]:  # only a gradient does not insist on its kernel, and torch casts no gradient
        args = tuple(_autocast(it, args[-3] not in AUTOCAST_KERNELS) for it in args)
    with internals.no_autocast():
        return getattr(torch.ops.triton_conv, name).default(*args)


_library = torch.library.Library("triton_conv", "IMPL")
for _name in ("convolution", "fused_convolution", "prepared"):
    for _key in ("AutocastCUDA", "AutocastCPU"):
        _library.impl(_name, functools.partial(_operator_under_autocast, _name), _key)
