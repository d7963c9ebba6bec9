"""`triton_conv.prepare`: a 2-D convolution that holds its transformed weight."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from triton_conv import operators, tensors
from triton_conv.call import needs_gradient, read
from triton_conv.kernels.packing import pack_weight
from triton_conv.plan import Plan, Settings, make_plan, workspace_limit


class Prepared:
    """A convolution with its weight built in; call it with an input. Made by `prepare`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, plan: Plan) -> None:
        self._plan, problem = plan, plan.problem
        self._settings = Settings(plan.rung.name, problem.precision, None, problem.workspace_bytes)
        self._layout = torch.empty_strided(weight.shape, weight.stride(), device="meta")
        # Copies, so that the result never depends on what became of the originals.
        self._bias = None if bias is None else bias.detach().clone()
        self._weight = weight.detach().clone(memory_format=torch.contiguous_format)
        if plan.rung.packs_weight:
            self._weight = pack_weight(self._weight)
        self._held = None
        if plan.rung.prepare:
            with torch.cuda.device(weight.get_device()):
                self._held = plan.rung.prepare(self._weight, problem, plan.config)

    def __call__(self, input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """The input may differ from `input_shape` in batch and image size."""
        w, bias, plan = self._weight, self._bias, self._plan
        tensors.check_operands(input=input, weight=w, out=out)
        batched = input.dim() != 3
        x = input if batched else input.unsqueeze(0)
        geometry, layout = plan.problem.geometry, tensors.layout_of(x)
        problem = make_plan(x.shape, layout, w, geometry, self._settings).problem
        if problem is not plan.problem:  # the config stays, since what is held belongs to it
            plan = self._plan = Plan(problem, plan.rung, plan.config)
        shape, tracked = problem.output_shape, needs_gradient(input, w, None, out)

        if out is not None:
            tensors.check_out(out, shape if batched else shape[1:], input, w, bias)
            plan.launch(x, w, bias, out if batched else out.unsqueeze(0), self._held)
            torch.autograd.graph.increment_version(out)
            return out

        def compute() -> torch.Tensor:
            plan.launch(x, w, bias, y := tensors.empty_result(x, self._layout, shape), self._held)
            return y

        y = _Frozen.apply(x, w, plan, compute) if tracked else compute()
        return y if batched else y[0]


class _Frozen(torch.autograd.Function):
    """The held weight has no gradient, but the input's passes through."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w: torch.Tensor, plan: Plan, compute: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        p = plan.problem
        exact = p.geometry.exact(p.input_shape, p.weight_shape, p.output_shape)
        ctx.w, ctx.shared = w, operators.shared_arguments(exact, plan.rung.name, p.precision, False)
        return compute()

    @staticmethod
    def backward(ctx: Any, *dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return operators.convolution(*dy, ctx.w, None, True, "", *ctx.shared), None, None, None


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
    settings = Settings(kernel, precision, config, workspace_limit())
    return Prepared(weight, bias, make_plan(shape, layout, weight, geometry, settings))
