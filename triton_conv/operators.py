"""The convolution and its gradients as `torch.library` operators.

A convolution ties three tensors together, and is linear in each. Given two, one operator or another
gives the third, so their derivatives are each other, to any order.

They share their last arguments: stride, padding before and after, dilation, groups, kernel,
precision, and whether to insist on that kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import custom_op

from triton_conv import registry, tensors
from triton_conv.autotune import configs
from triton_conv.geometry import Geometry, Padding, check_ranks, read_geometry, result_shape
from triton_conv.kernels.gradients import sums
from triton_conv.lowering import weight_gradient as lowered
from triton_conv.lowering.forward import convolve
from triton_conv.lowering.transposed import convolve_transposed
from triton_conv.plan import Settings, workspace_limit
from triton_conv.problem import format_name

Ints = Sequence[int]


def _convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, config: str,  # a label, or empty
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
) -> Tensor:  # fmt: skip
    tensors.check_operands(input=x, weight=w, bias=bias)
    geometry = _geometry(stride, before, after, dilation, groups)
    y = tensors.empty_result(x, w, shape := _checked(x.shape, w.shape, geometry, transposed))
    tensors.check_bias(bias, shape[1])
    settings = Settings(kernel, precision, _config(config, kernel), workspace_limit(), insist)
    (convolve_transposed if transposed else convolve)(x, w, bias, y, geometry, settings)
    return y


def _weight_gradient(
    x: Tensor, dy: Tensor, weight_shape: Ints, channels_last: bool,
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
) -> Tensor:  # fmt: skip
    tensors.check_operands(input=x, gradient=dy)
    geometry = _geometry(stride, before, after, dilation, groups)
    if dy.shape != (shape := _checked(x.shape, tuple(weight_shape), geometry, False)):
        raise ValueError(f"gradient has shape {list(dy.shape)}, but the result has {list(shape)}")
    dw = _empty_weight(x, dy, weight_shape, channels_last)
    settings = Settings(kernel, precision, None, workspace_limit(), insist)
    with torch.cuda.device(x.get_device()):
        lowered.weight_gradient(x.resolve_neg(), dy.resolve_neg(), dw, geometry, settings)
    return dw


def _bias_gradient(dy: Tensor) -> Tensor:
    tensors.check_operands(gradient=dy)
    if registry.INTERPRETED and format_name(dy.dtype, "fp32") == "bf16":
        raise ValueError(f"bias_gradient {registry.NO_BF16}")
    if dy.numel() == 0:
        return dy.new_zeros(dy.shape[1])
    with torch.cuda.device(dy.get_device()):
        sums.bias_gradient(dy.resolve_neg(), db := dy.new_empty(dy.shape[1]))
    return db


convolution = custom_op("triton_conv::convolution", _convolution, mutates_args=())
weight_gradient = custom_op("triton_conv::weight_gradient", _weight_gradient, mutates_args=())
bias_gradient = custom_op("triton_conv::bias_gradient", _bias_gradient, mutates_args=())

# Dispatching an operator takes the host longer than its launches do, so where neither autograd nor
# a tracer is watching, the functions are called as they are.
Three = tuple[Callable[..., Tensor], Callable[..., Tensor], Callable[..., Tensor]]
OPERATORS: Three = convolution, weight_gradient, bias_gradient
FUNCTIONS: Three = _convolution, _weight_gradient, _bias_gradient


def _geometry(stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int) -> Geometry:
    return Geometry(tuple(stride), Padding(tuple(before), tuple(after)), tuple(dilation), groups)


@functools.lru_cache(1024)
def _checked(
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    geometry: Geometry,
    transposed: bool,
) -> tuple[int, ...]:
    """The result's shape. Anyone may call an operator, and the kernels trust what they are told."""
    rank = len(geometry.stride)
    if rank not in (1, 2, 3) or {*map(len, (geometry.dilation, *geometry.padding))} != {rank}:
        raise ValueError("stride, padding and dilation must all have one, two or three integers")
    check_ranks(input_shape, weight_shape, rank)
    read_geometry(weight_shape[2:], *geometry)
    return result_shape(input_shape, weight_shape, geometry, transposed)


@functools.lru_cache
def _config(label: str, kernel: str) -> triton.Config | None:
    return configs.from_label(label, registry.RUNGS[kernel].space) if label else None


# What torch.compile runs in their place, on tensors with no data.


@convolution.register_fake
def _empty_result(x: Tensor, w: Tensor, bias: Any, transposed: bool, _: str, *rest: Any) -> Tensor:
    shape = result_shape(x.shape, w.shape, _geometry(*rest[:5]), transposed)
    layout = tensors.result_format(x, w)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _empty_weight(x: Tensor, dy: Tensor, shape: Ints, channels_last: bool, *_: Any) -> Tensor:
    if channels_last:
        return x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1).detach()
    return x.new_empty(shape)


weight_gradient.register_fake(_empty_weight)
bias_gradient.register_fake(lambda dy: dy.new_empty(dy.shape[1]))


# The derivatives.


def shared_arguments(geometry: Geometry, kernel: str, precision: str, insist: bool) -> list[Any]:
    stride, (before, after), dilation, groups = geometry
    return [stride, before, after, dilation, groups, kernel, precision, insist]


def _note_arguments(ctx: Any, shared: Sequence[Any], *shapes: tuple[int, ...]) -> None:
    """`shapes` are those of the plain convolution's input, weight and output."""
    geometry, (kernel, precision, _) = _geometry(*shared[:5]), shared[5:]
    ctx.plain = shared_arguments(geometry, kernel, precision, False)
    ctx.exact = shared_arguments(geometry.exact(*shapes), kernel, precision, False)


def _save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, ctx.transposed, _, *shared = inputs
    # Each gradient needs only the other operand: a frozen layer lets go of its input.
    ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)
    ctx.weight = (
        w.shape,
        w.stride(-1) != 1 and tensors.result_format(w, w) != torch.contiguous_format,
    )
    large, small = (output, x) if ctx.transposed else (x, output)
    _note_arguments(ctx, shared, large.shape, w.shape, small.shape)


def _convolution_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), needed = ctx.saved_tensors, ctx.needs_input_grad
    watched = torch.is_grad_enabled() or tensors.is_traced(dy, x, w)
    for_input, for_weight, for_bias = OPERATORS if watched else FUNCTIONS
    large, small = (dy, x) if ctx.transposed else (x, dy)
    return (
        for_input(dy, w, None, not ctx.transposed, "", *ctx.exact) if needed[0] else None,
        for_weight(large, small, *ctx.weight, *ctx.plain) if needed[1] else None,
        for_bias(dy) if needed[2] else None,
        *[None] * 10,
    )


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, dy, _, _, *shared = inputs
    ctx.save_for_backward(x, dy)
    _note_arguments(ctx, shared, x.shape, output.shape, dy.shape)


def _weight_gradient_backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    (x, dy), needed = ctx.saved_tensors, ctx.needs_input_grad
    dx = convolution(dy, ddw, None, True, "", *ctx.exact) if needed[0] else None
    ddy = convolution(x, ddw, None, False, "", *ctx.plain) if needed[1] else None
    return dx, ddy, *[None] * 10


def _save_shape(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradient_backward(ctx: Any, ddb: Tensor) -> Tensor:
    return ddb.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape)


convolution.register_autograd(_convolution_backward, setup_context=_save_convolution)
weight_gradient.register_autograd(_weight_gradient_backward, setup_context=_save_weight_gradient)
bias_gradient.register_autograd(_bias_gradient_backward, setup_context=_save_shape)


class Eager(torch.autograd.Function):
    """`convolution` with its derivative, for a call that only autograd is watching."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_convolution(ctx, inputs, output := _convolution(*inputs))
        return output

    backward = staticmethod(_convolution_backward)
