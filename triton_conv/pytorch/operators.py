"""The convolution and its gradients as `torch.library` operators.

A convolution ties three tensors together, and is linear in each. Given two, one operator or another
gives the third, so their derivatives are each other, to any order.

They share their last arguments: stride, padding before and after, dilation, groups, kernel,
precision, and whether to insist on that kernel.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils import flop_counter

from triton_conv.autotune import configs, gpus, registry
from triton_conv.autotune.select import Choice
from triton_conv.core.activations import ACTIVATIONS
from triton_conv.core.geometry import Geometry, Padding, check_ranks, result_shape
from triton_conv.core.problem import Pass, Problem, describe, settled
from triton_conv.runtime import internals, tensors
from triton_conv.runtime.cache import key_of, plans, remember, workspace_limit
from triton_conv.runtime.gradients import bias_gradient_problem
from triton_conv.runtime.plan import Plan, make_plan

Ints = Sequence[int]


@custom_op("triton_conv::convolution", mutates_args=())
def convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, config: str,  # a label, or empty
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
) -> Tensor:  # fmt: skip
    shared = stride, before, after, dilation, groups, kernel, precision, insist
    return convolve(x, w, bias, transposed, config, *shared)


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, config: str,
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    x, w, bias = map(tensors.resolved, (x, w, bias))
    geometry = geometry_of(stride, before, after, dilation, groups)
    precision = settled(precision, w.shape)
    spelling = geometry, transposed, config, kernel, precision, insist, activation
    if (plan := plans.get(key := key_of(x, w, bias, None, spelling, residual))) is None:
        tensors.check_operands(input=x, weight=w, bias=bias, residual=residual)
        given = None
        if config:
            given = Choice(configs.from_label(config, registry.RUNGS[kernel].space), "argument")
        how = kernel, precision, given, insist, activation, residual
        plan = remember(key, plan_convolution(x, w, bias, None, geometry, transposed, *how))
    return plan.run(x, w, bias) if residual is None else plan.run(x, w, bias, residual)


@custom_op("triton_conv::weight_gradient", mutates_args=())
def weight_gradient(
    x: Tensor, dy: Tensor, weight_shape: Ints, channels_last: bool,
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
) -> Tensor:  # fmt: skip
    x, dy, precision = x.resolve_neg(), dy.resolve_neg(), settled(precision, weight_shape)
    geometry, shape = geometry_of(stride, before, after, dilation, groups), tuple(weight_shape)
    key = key_of(x, dy, None, None, (geometry, shape, channels_last, kernel, precision, insist))
    if (plan := plans.get(key)) is None:
        tensors.check_operands(input=x, gradient=dy)
        problem = _problem(x, shape, geometry, precision, "weight_gradient")
        tensors.check_shape(dy, problem.output_shape, "gradient")
        operands = x, dy, None, tensors.dense_outline(shape, x.dtype, channels_last)
        where = x.device, gpus.gpu_of(x.device)
        plan = remember(key, make_plan(problem, operands, *where, kernel, insist=insist))
    return plan.run(x, dy, None)


@custom_op("triton_conv::bias_gradient", mutates_args=())
def bias_gradient(dy: Tensor) -> Tensor:
    dy = dy.resolve_neg() if dy.dim() <= 5 else dy.resolve_neg().flatten(2)
    if (plan := plans.get(key := key_of(dy, dy, None, None, "bias_gradient"))) is None:
        tensors.check_operands(gradient=dy)
        operands = dy, tensors.dense_outline(dy.shape[1:2], dy.dtype, False)
        where = dy.device, gpus.gpu_of(dy.device)
        plan = remember(key, make_plan(bias_gradient_problem(dy), operands, *where, "auto"))
    return plan.run(dy)


def plan_convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None,
    geometry: Geometry, transposed: bool,
    kernel: str, precision: str, given: Choice | None, insist: bool = True,
    activation: str | None = None, residual: Tensor | None = None,
) -> Plan:  # fmt: skip
    problem = _problem(x, w.shape, geometry, precision, "transposed" if transposed else "forward")
    tensors.check_bias(bias, problem.K)
    y = tensors.result_outline(x, w, problem.output_shape) if out is None else out
    tensors.check_shape(y, problem.output_shape)
    check_epilogue(activation, residual, problem.output_shape)
    problem = dataclasses.replace(problem, activation=activation, has_residual=residual is not None)
    operands = (x, w, bias, y) if residual is None else (x, w, bias, residual, y)
    return make_plan(problem, operands, w.device, gpus.gpu_of(w.device), kernel, given, insist)


def check_epilogue(activation: Any, residual: Tensor | None, shape: Ints) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"activation must be None or one of {names}; got {activation!r}")
    if residual is not None:
        tensors.check_broadcast(residual, shape)


def geometry_of(stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int) -> Geometry:
    return Geometry(tuple(stride), Padding(tuple(before), tuple(after)), tuple(dilation), groups)


def _problem(x: Tensor, w_shape: Ints, geometry: Geometry, precision: str, pass_: Pass) -> Problem:
    """Anyone may call an operator, and the kernels trust what they are told."""
    rank = len(geometry.stride)
    if rank not in (1, 2, 3) or {*map(len, (geometry.dilation, *geometry.padding))} != {rank}:
        raise ValueError("stride, padding and dilation must all have one, two or three integers")
    check_ranks(x.shape, w_shape, rank)
    return describe(
        x.shape, w_shape, *geometry, dtype=x.dtype, precision=precision,
        layout=tensors.layout_of(x), workspace_bytes=workspace_limit(), pass_=pass_,
    )  # fmt: skip


# What torch.compile runs in their place, on tensors with no data.


@convolution.register_fake
def empty_result(x: Tensor, w: Tensor, bias: Any, transposed: bool, _: str, *rest: Any) -> Tensor:
    shape = result_shape(x.shape, w.shape, geometry_of(*rest[:5]), transposed)
    layout = tensors.result_format(x, w)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


@weight_gradient.register_fake
def _empty_weight(x: Tensor, dy: Tensor, shape: Ints, channels_last: bool, *_: Any) -> Tensor:
    if channels_last:
        return x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1).detach()
    return x.new_empty(shape)


bias_gradient.register_fake(lambda dy: dy.new_empty(dy.shape[1]))


# What `FlopCounterMode` counts: the same as for torch's operators. It passes shapes for tensors.


def count_flops_as(name: str, formula: Callable[..., int]) -> None:
    operator = getattr(torch.ops.triton_conv, name)
    flop_counter.register_flop_formula(operator)(formula)
    for counter in internals.open_flop_counters():  # the package's first use may be inside one
        counter.flop_registry[operator] = flop_counter.flop_registry[operator]


def _convolution_flops(x: Any, w: Any, bias: Any, transposed: bool, *_: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(x, w, out_shape, transposed)


def _weight_gradient_flops(x: Any, dy: Any, *_: Any, out_shape: Any) -> int:
    x, dy, dw = ([shape[1], shape[0], *shape[2:]] for shape in (x, dy, out_shape))
    return flop_counter.conv_flop_count(x, dy, dw)


count_flops_as("convolution", _convolution_flops)
count_flops_as("weight_gradient", _weight_gradient_flops)


# Selective checkpointing asks a policy which operators' results to keep. Policies name torch's.


def _as_torchs(
    x: Tensor, w: Tensor, bias: Tensor | None, transposed: bool, config: str,
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int, *_: Any,
) -> tuple[Any, ...]:  # fmt: skip
    output_padding = [before[i] - n if transposed else 0 for i, n in enumerate(after)]
    options = stride, before, dilation, transposed, output_padding, groups
    return torch.ops.aten.convolution.default, x, w, bias, *options


internals.checkpoint_also_as(convolution, _as_torchs)


# The derivatives.


class Notes(NamedTuple):
    """What a convolution's gradients need to know of it, beside its operands."""

    transposed: bool
    weight: tuple[Ints, bool]  # its shape, and whether it is channels-last
    plain: list[Any]  # the shared arguments
    exact: list[Any]  # the same, padded so that the transpose has the input's size


def shared_arguments(geometry: Geometry, kernel: str, precision: str, insist: bool) -> list[Any]:
    stride, (before, after), dilation, groups = geometry
    return [stride, before, after, dilation, groups, kernel, precision, insist]


def notes_on(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    transposed: bool,
    geometry: Geometry,
    kernel: str,
    precision: str,
) -> Notes:
    large, small = (y, x) if transposed else (x, y)
    geometries = geometry, geometry.exact(large.shape, w.shape, small.shape)
    plain, exact = (shared_arguments(it, kernel, precision, False) for it in geometries)
    return Notes(transposed, (w.shape, tensors.is_channels_last(w)), plain, exact)


def save_operands(ctx: Any, x: Tensor, w: Tensor) -> None:
    """Each gradient needs only the other operand: a frozen layer lets go of its input.

    Under a checkpoint both are saved, as by torch. A layer's two runs must save the same tensors,
    and a mode may send just one of them through torch's operator.
    """
    if internals.in_checkpoint():
        ctx.save_for_backward(x, w)
    else:
        ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)


def gradients(
    notes: Notes, dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    large, small = (dy, x) if notes.transposed else (x, dy)
    return (
        convolution(dy, w, None, not notes.transposed, "", *notes.exact) if needed[0] else None,
        weight_gradient(large, small, *notes.weight, *notes.plain) if needed[1] else None,
        bias_gradient(dy) if needed[2] else None,
    )


def _save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, transposed, _, *shared = inputs
    save_operands(ctx, x, w)
    ctx.notes = notes_on(x, w, output, transposed, geometry_of(*shared[:5]), *shared[5:7])


def _convolution_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    return *gradients(ctx.notes, dy, x, w, ctx.needs_input_grad), *[None] * 10


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, dy, _, _, *shared = inputs
    ctx.save_for_backward(x, dy)
    ctx.notes = notes_on(x, output, dy, False, geometry_of(*shared[:5]), *shared[5:7])


def _weight_gradient_backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    (x, dy), needed = ctx.saved_tensors, ctx.needs_input_grad
    dx = convolution(dy, ddw, None, True, "", *ctx.notes.exact) if needed[0] else None
    ddy = convolution(x, ddw, None, False, "", *ctx.notes.plain) if needed[1] else None
    return dx, ddy, *[None] * 10


def _save_shape(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _bias_gradient_backward(ctx: Any, ddb: Tensor) -> Tensor:
    return ddb.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape)


convolution.register_autograd(_convolution_backward, setup_context=_save_convolution)
weight_gradient.register_autograd(_weight_gradient_backward, setup_context=_save_weight_gradient)
bias_gradient.register_autograd(_bias_gradient_backward, setup_context=_save_shape)
