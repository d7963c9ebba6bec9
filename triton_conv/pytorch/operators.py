"""The convolution and its gradients as `torch.library` operators, for tracers and subclasses.

A convolution ties three tensors together, and is linear in each. So the derivatives of
`convolution` and `convolution_backward` are each other, to any order.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils import flop_counter

from triton_conv.core.activations import activated
from triton_conv.core.geometry import result_shape
from triton_conv.pytorch.request import OPTIONS_SCHEMA, Ints, OperatorOptions, find_plan
from triton_conv.runtime import internals, tensors
from triton_conv.runtime.cache import key_of, plans, remember
from triton_conv.runtime.gradients import (
    Gradients,
    Needed,
    compile_gradients,
    gradient_metas,
    gradient_plans,
    run_gradients,
)
from triton_conv.runtime.internals import tf32_flags
from triton_conv.runtime.target import target_of


def operator(name: str, parameters: str, results: str = "Tensor") -> Any:
    """Define an operator whose last arguments are the `OperatorOptions`."""
    schema = f"({parameters}, {OPTIONS_SCHEMA}) -> {results}"
    return custom_op(f"triton_conv::{name}", mutates_args=(), schema=schema)


@operator("convolution", "Tensor x, Tensor w, Tensor? bias")
def convolution(x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    x, w, bias = map(tensors.resolved, (x, w, bias))
    return find_plan(OperatorOptions(*options).request(), x, w, bias).run(x, w, bias)


@operator(
    "fused_convolution", "Tensor x, Tensor w, Tensor? bias, Tensor? residual, str? activation"
)
def fused_convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None,
    *options: Any,
) -> Tensor:  # fmt: skip
    x, w, bias, residual = map(tensors.resolved, (x, w, bias, residual))
    plan = find_plan(OperatorOptions(*options).request(activation), x, w, bias, None, residual)
    return plan.run(x, w, bias) if residual is None else plan.run(x, w, bias, residual)


class Layer(NamedTuple):
    """What a convolution's gradients need to know of it, even if an operand was not saved."""

    input_shape: Ints
    weight_shape: Ints
    channels_last: bool  # of the weight, whose gradient gets the same layout
    options: OperatorOptions

    @classmethod
    def of(cls, x: Tensor, w: Tensor, options: OperatorOptions) -> "Layer":
        return cls(x.shape, w.shape, tensors.is_channels_last(w), options.for_gradients())

    def gradients(
        self, dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool]
    ) -> Gradients:
        shapes = self.input_shape, self.weight_shape, self.channels_last
        found = convolution_backward(dy, x, w, [*needed[:3]], *shapes, *self.options)
        dx, dw, db = (it if wanted else None for it, wanted in zip(found, needed, strict=False))
        return dx, dw, db


def _layer_from(input_shape: Ints, weight_shape: Ints, last: bool, *options: Any) -> Layer:
    return Layer(input_shape, weight_shape, last, OperatorOptions(*options))


def _operands_like(dy: Tensor, x: Tensor | None, w: Tensor | None, layer: Layer) -> list[Tensor]:
    """Return `x` and `w`, with a meta tensor in place of one that was not saved."""
    return [
        tensors.dense_meta(layer.input_shape, dy.dtype, False) if x is None else x,
        tensors.dense_meta(layer.weight_shape, dy.dtype, layer.channels_last) if w is None else w,
    ]


@operator(
    "convolution_backward",
    "Tensor dy, Tensor? x, Tensor? w, bool[] needed, "
    "SymInt[] input_shape, SymInt[] weight_shape, bool channels_last",
    results="(Tensor, Tensor, Tensor)",
)
def convolution_backward(
    dy: Tensor, x: Tensor | None, w: Tensor | None, needed: Sequence[bool], *rest: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, the weight and the bias. One not needed is empty."""
    (dy, x, w), layer, need = map(tensors.resolved, (dy, x, w)), _layer_from(*rest), Needed(*needed)
    spelling = repr((need, layer)), tf32_flags()
    if (found := plans.get(key := key_of(dy, dy, x, w, spelling))) is None:
        if (need.input and w is None) or (need.weight and x is None):
            raise ValueError("the input's gradient needs w, and the weight's gradient needs x")
        given = {name: it for name, it in (("input", x), ("weight", w)) if it is not None}
        tensors.check_operands(gradient=dy, **given)
        x_like, w_like = _operands_like(dy, x, w, layer)
        tensors.check_shape(x_like, tuple(layer.input_shape), "input")
        tensors.check_shape(w_like, tuple(layer.weight_shape), "weight")
        problem = layer.options.request().problem(x_like, w_like.shape)
        tensors.check_shape(dy, problem.output_shape, "gradient")
        target = target_of(problem, [dy], dy, layer.options.kernel)
        target = target._replace(inputs=[*map(tensors.meta_like, (x_like, w_like))])
        found = remember(key, compile_gradients(gradient_plans(target, need)))
    results = run_gradients(found, dy, x, w, layer.options.transposed, need.bias)
    return tuple(dy.new_empty(0) if it is None else it for it in results)


@operator(
    "fused_convolution_backward",
    "Tensor dy, Tensor x, Tensor w, Tensor? bias, bool[] needed, str? activation",
    results="(Tensor, Tensor, Tensor)",
)
def fused_convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, needed: Sequence[bool],
    activation: str | None, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Do `convolution_backward` through an activation. Only `compile` puts this in a graph."""
    operands = x, w, bias, None
    found = gradients_through(activation, dy, operands, OperatorOptions(*options), needed)
    return tuple(dy.new_empty(0) if it is None else it for it in found[:3])


# What torch.compile runs in their place, on fake tensors.


@convolution.register_fake
def _fake_result(x: Tensor, w: Tensor, bias: Any, *arguments: Any) -> Tensor:
    if internals.has_inductor():  # importing it takes seconds, so the lowerings wait until now
        importlib.import_module("triton_conv.pytorch.compiler.lowerings")
    options = OperatorOptions(*arguments)
    shape = result_shape(x.shape, w.shape, options.geometry, options.transposed)
    layout = tensors.result_format(x, w)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


@fused_convolution.register_fake
def _fake_fused(x: Tensor, w: Tensor, bias: Any, residual: Any, _: Any, *options: Any) -> Tensor:
    return _fake_result(x, w, bias, *options)


@convolution_backward.register_fake
def _fake_gradients(dy: Tensor, x: Any, w: Any, needed: Any, *rest: Any) -> tuple[Tensor, ...]:
    x, w = _operands_like(dy, x, w, _layer_from(*rest))
    like = (dy.new_empty_strided(it.shape, it.stride()) for it in gradient_metas(dy, x, w))
    results = zip((*like, dy.new_empty(dy.shape[1])), needed, strict=True)
    return tuple(it if wanted else dy.new_empty(0) for it, wanted in results)


@fused_convolution_backward.register_fake
def _fake_fused_gradients(
    dy: Tensor, x: Tensor, w: Tensor, bias: Any, needed: Any, _: Any, *options: Any
) -> tuple[Tensor, ...]:
    return _fake_gradients(dy, x, w, needed, x.shape, w.shape, False, *options)


# The derivatives.


def save_operands(ctx: Any, x: Tensor, w: Tensor) -> None:
    """Save what the gradients need.

    Each needs only the other operand, so a frozen layer keeps no input.

    Under a checkpoint both are saved, as by torch. A layer's two runs must save the same tensors,
    and a mode may send just one of them through torch's operator.
    """
    if internals.in_checkpoint():
        ctx.save_for_backward(x, w)
    else:
        ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)


def _padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Add a None for each of the operator's further arguments."""
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, *options = inputs
    save_operands(ctx, x, w)
    ctx.layer = Layer.of(x, w, OperatorOptions(*options))


def _convolution_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, *ctx.layer.gradients(dy, *ctx.saved_tensors, ctx.needs_input_grad))


def _save_fused(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, residual, ctx.activation, *options = inputs
    ctx.save_for_backward(x, w, bias, residual)
    ctx.options = OperatorOptions(*options)


def gradients_through(
    activation: str | None, dy: Tensor, operands: Sequence[Any], options: OperatorOptions,
    needed: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Return the gradients of (x, w, bias, residual), by running the convolution again."""
    x, w, bias, residual = operands
    with internals.no_autocast():  # the saved operands have the forward pass's dtype
        z = fused_convolution(x, w, bias, residual, None, *options)
    if activation == "silu":  # eager code comes here, and torch.func refuses saved-tensor hooks
        gate = z.float().sigmoid()
        dz = (dy * gate * (1 + z * (1 - gate))).to(z.dtype)
    else:
        _, pull_back = torch.func.vjp(lambda z: activated(z, activation), z)  # type: ignore[misc]
        (dz,) = pull_back(dy)
    return *Layer.of(x, w, options).gradients(dz, x, w, needed), None if residual is None else dz


def _fused_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Give the gradients of a model that was traced without them."""
    *needed, of_residual = ctx.needs_input_grad[:4]
    *gradients, dz = gradients_through(ctx.activation, dy, ctx.saved_tensors, ctx.options, needed)
    return _padded(ctx, *gradients, dz if of_residual else None)


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    dy, x, w, _, *rest = inputs
    ctx.save_for_backward(dy, x, w)
    ctx.layer = _layer_from(*rest)
    ctx.set_materialize_grads(False)


def _double_backward(ctx: Any, ddx: Any, ddw: Any, ddb: Any) -> tuple[Tensor | None, ...]:
    (dy, x, w), layer = ctx.saved_tensors, ctx.layer
    of_dy, of_x, of_w = ctx.needs_input_grad[:3]
    pairs = [(a, b) for a, b in ((ddx, w), (x, ddw)) if of_dy and a is not None and b is not None]
    terms = [convolution(a, b, None, *layer.options) for a, b in pairs]
    if of_dy and ddb is not None:
        terms.append(ddb.reshape(-1, *[1] * (dy.dim() - 2)).expand(dy.shape))
    needed = Needed(of_x and ddw is not None, of_w and ddx is not None, False)
    dx, dw, _ = layer.gradients(dy, ddx, ddw, needed) if any(needed) else (None, None, None)
    return _padded(ctx, functools.reduce(torch.add, terms) if terms else None, dx, dw)


convolution.register_autograd(_convolution_backward, setup_context=_save_convolution)
fused_convolution.register_autograd(_fused_backward, setup_context=_save_fused)
convolution_backward.register_autograd(_double_backward, setup_context=_save_backward)


# What `FlopCounterMode` counts: the same as for torch's operators. It passes shapes for tensors.


def count_flops_as(name: str, formula: Callable[..., int]) -> None:
    operator = getattr(torch.ops.triton_conv, name)
    flop_counter.register_flop_formula(operator)(formula)
    for counter in internals.open_flop_counters():  # the package's first use may be inside one
        counter.flop_registry[operator] = flop_counter.flop_registry[operator]


def _convolution_flops(x: Any, w: Any, bias: Any, *options: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(x, w, out_shape, OperatorOptions(*options).transposed)


def _fused_flops(
    x: Any, w: Any, bias: Any, residual: Any, _: Any, *options: Any, **out: Any
) -> int:
    return _convolution_flops(x, w, bias, *options, **out)


def _backward_flops(dy: Any, x: Any, w: Any, needed: Any, *rest: Any, out_shape: Any) -> int:
    layer, need = _layer_from(*rest), Needed(*needed)
    x, w, transposed = layer.input_shape, layer.weight_shape, layer.options.transposed
    dgrad = flop_counter.conv_flop_count(dy, w, x, not transposed)
    large, small = (dy, x) if transposed else (x, dy)
    large, small, w = ([it[1], it[0], *it[2:]] for it in (large, small, w))  # N and C swap roles
    wgrad = flop_counter.conv_flop_count(large, small, w)
    return need.input * dgrad + need.weight * wgrad


count_flops_as("convolution", _convolution_flops)
count_flops_as("fused_convolution", _fused_flops)
count_flops_as("convolution_backward", _backward_flops)


def _as_torchs(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> tuple[Any, ...]:
    """Ask selective checkpointing's policy about torch's operator, which policies name."""
    it = OperatorOptions(*arguments)
    output_padding = [it.before[i] - n if it.transposed else 0 for i, n in enumerate(it.after)]
    options = it.stride, it.before, it.dilation, it.transposed, output_padding, it.groups
    return torch.ops.aten.convolution.default, x, w, bias, *options


internals.checkpoint_also_as(convolution, _as_torchs)
