"""`activation=` and `residual=`: adding an activation, and the operator that tracers see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils import flop_counter

from triton_conv.core.activations import ACTIVATIONS, Activation, activated
from triton_conv.pytorch import operators
from triton_conv.runtime import internals, tensors
from triton_conv.runtime.cache import plans

Ints = Sequence[int]
BUILT_IN = frozenset(ACTIVATIONS)


def add_activation(name: str, in_triton: Any, in_torch: Callable[[Tensor], Tensor]) -> None:
    """Make `activation=name` available to every convolution in this process.

    `in_triton` is a `triton.jit` function from a block of fp32 sums to a block of results.
    `in_torch` is the same function of a tensor. It runs instead where gradients are needed.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise ValueError(f"name must be a string, and none of the built-in names; got {name!r}")
    if not isinstance(in_triton, internals.KERNEL_TYPES) or len(in_triton.arg_names) != 1:
        raise TypeError("in_triton must be a triton.jit function of one argument")
    if not callable(in_torch):
        raise TypeError(f"in_torch must be a function, got {type(in_torch).__name__}")
    ACTIVATIONS[name] = Activation(in_triton, in_torch)
    plans.clear()  # some may have been made for an earlier function of this name


@custom_op("triton_conv::fused_convolution", mutates_args=())
def fused_convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None,
    transposed: bool, config: str,
    stride: Ints, before: Ints, after: Ints, dilation: Ints, groups: int,
    kernel: str, precision: str, insist: bool,
) -> Tensor:  # fmt: skip
    """`triton_conv::convolution` with an epilogue."""
    shared = stride, before, after, dilation, groups, kernel, precision, insist
    return operators.convolve(
        x, w, bias, transposed, config, *shared, activation, tensors.resolved(residual)
    )


@fused_convolution.register_fake
def _empty_result(x: Tensor, w: Tensor, bias: Any, residual: Any, _: Any, *rest: Any) -> Tensor:
    return operators.empty_result(x, w, bias, *rest)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.activation, ctx.rest = inputs[4], inputs[5:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Only a model that was traced without gradients gets here. It computes the sums again."""
    (x, w, bias, residual), (transposed, _, *shared) = ctx.saved_tensors, ctx.rest
    with internals.no_autocast():  # the saved operands have the forward pass's dtype
        z = fused_convolution(x, w, bias, residual, None, *ctx.rest)
    (dz,) = torch.func.vjp(lambda z: activated(z, ctx.activation), z)[1](dy)
    notes = operators.notes_on(
        x, w, z, transposed, operators.geometry_of(*shared[:5]), *shared[5:7]
    )
    gradients = operators.gradients(notes, dz, x, w, ctx.needs_input_grad)
    return *gradients, dz if ctx.needs_input_grad[3] else None, *[None] * 11


def _flops(x: Any, w: Any, *rest: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(x, w, out_shape, transposed=rest[3])


fused_convolution.register_autograd(_backward, setup_context=_save)
operators.count_flops_as("fused_convolution", _flops)
