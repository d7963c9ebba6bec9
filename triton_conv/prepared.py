"""`triton_conv.prepare`: a 2-D convolution that holds its transformed weight."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton

from triton_conv import eager
from triton_conv.autotune import hardware
from triton_conv.autotune.choice import Choice
from triton_conv.call import check_out, read, refuse_tangents
from triton_conv.geometry import check_ranks
from triton_conv.kernels.common.packing import pack_weight
from triton_conv.problem import derived, describe
from triton_conv.runtime import tensors
from triton_conv.runtime.cache import key_of, plans, remember, workspace_limit
from triton_conv.runtime.plan import Plan, make_plan, sketch

Tensor = torch.Tensor


class Prepared:
    """A convolution with its weight built in; call it with an input. Made by `prepare`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, plan: Plan) -> None:
        self._problem, self._kernel, self._config = plan.problem, plan.rung.name, plan.config
        self._like_weight = tensors.outline(weight)  # its layout has a say in the result's
        # Copies, so that the result never depends on what became of the originals.
        self._bias = None if bias is None else bias.detach().clone()
        self._weight = weight.detach().clone(memory_format=torch.contiguous_format)
        if plan.rung.packs_weight:
            self._weight = pack_weight(self._weight)
        self._held: Sequence[Tensor | None] = ()
        if plan.rung.prepare:
            with torch.cuda.device(weight.get_device()):
                self._held = plan.rung.prepare(self._weight, plan.problem, plan.config)
        self._spelling = repr((plan.problem, self._kernel, vars(plan.config), weight.stride()))

    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """The input may differ from `input_shape` in batch and image size."""
        w, bias = self._weight, self._bias
        if not isinstance(input, Tensor) or input.dim() == 3:
            tensors.check_operands(input=input, out=out)
            y = self(input[None], out=None if out is None else out[None])
            return y[0] if out is None else out
        x = input.resolve_neg()
        key = key_of(x, w, bias, out, self._spelling)
        plan = plans.get(key) or remember(key, self._plan(x, out))
        refuse_tangents(input, out)

        if out is not None:
            check_out(out, input, w, bias)
            torch.autograd.graph.increment_version(plan.run(x, w, bias, *self._held, out=out))
            return out
        if torch.is_grad_enabled() and x.requires_grad:
            return _Frozen.apply(x, plan, w, bias, *self._held)
        return plan.run(x, w, bias, *self._held)

    def _plan(self, x: Tensor, out: Tensor | None) -> Plan:
        """The rung and the config stay, since what is held belongs to them."""
        w, first = self._weight, self._problem
        tensors.check_operands(input=x, weight=w, out=out)
        check_ranks(x.shape, w.shape, 2)
        problem = derived(first, x.shape, w.shape, first.geometry, layout=tensors.layout_of(x))
        shape = problem.output_shape
        y = tensors.result_outline(x, self._like_weight, shape) if out is None else out
        tensors.check_shape(y, shape)
        return make_plan(
            problem, (x, w, self._bias, *self._held, y), w.device, hardware.gpu_of(w.device),
            self._kernel, Choice(self._config, "prepare"),
        )  # fmt: skip


class _Frozen(torch.autograd.Function):
    """The held weight has no gradient, but the input's passes through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, w: Tensor, *held: Tensor | None) -> Tensor:
        ctx.plan, ctx.w = plan, w
        return plan.run(x, w, *held)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, _, _ = eager.gradients(ctx.plan, dy[0], None, ctx.w, (True, False, False))
        return dx, *[None] * (len(ctx.needs_input_grad) - 1)


def prepare(
    weight: torch.Tensor,
    input_shape: Sequence[int],
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str = "auto",
    precision: str = "fp32",
    config: triton.Config | None = None,
) -> Prepared:
    """Repack or transform a weight once, to apply it to many inputs.

    The arguments are `conv2d`'s; `input_shape` chooses the config. The result keeps the weight and
    the bias as they are now, and does not see later changes to them.
    """
    tensors.check_operands(weight=weight, bias=bias)
    try:
        shape = tuple(map(operator.index, input_shape))
    except TypeError:
        raise TypeError("input_shape must be a sequence of integers, such as x.shape") from None
    shape = (1, *shape) if len(shape) == 3 else shape
    geometry, _ = read(2, shape, weight, (stride, padding, dilation, groups), kernel, precision)
    tensors.check_bias(bias, len(weight))
    layout: Any = "channels_last" if tensors.layout_of(weight) == "channels_last" else "nchw"
    problem = describe(
        shape, weight.shape, *geometry,
        dtype=weight.dtype, precision=precision, layout=layout, workspace_bytes=workspace_limit(),
    )  # fmt: skip
    return Prepared(weight, bias, sketch(problem, hardware.gpu_of(weight.device), kernel, config))
