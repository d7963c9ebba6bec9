"""`triton_conv.prepare`: a 2-D convolution that holds its transformed weight."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton

from triton_conv import eager, retired
from triton_conv.autotune import configs, hardware
from triton_conv.autotune.choice import Choice
from triton_conv.call import check_out, read, refuse_tangents
from triton_conv.geometry import Padding, check_ranks
from triton_conv.kernels.common.packing import pack_weight
from triton_conv.problem import Problem, derived, describe, from_key
from triton_conv.registry import RUNGS
from triton_conv.runtime import tensors
from triton_conv.runtime.cache import key_of, plans, remember, workspace_limit
from triton_conv.runtime.plan import Plan, make_plan, sketch

Tensor = torch.Tensor


class Prepared:
    """A convolution with its weight built in; call it with an input. Made by `prepare`."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, strides: Sequence[int],
        problem: Problem, kernel: str, config: triton.Config,
    ) -> None:  # fmt: skip
        """`strides` are those of the caller's weight, whose layout has a say in the result's."""
        self._problem, self._kernel, self._config = problem, kernel, config
        self._like_weight = torch.empty_strided(weight.shape, strides, device="meta")
        # Copies, so that the result never depends on what became of the originals.
        self._bias = None if bias is None else bias.detach().clone()
        self._weight = weight.detach().clone(memory_format=torch.contiguous_format)
        self._spelling = repr((problem, kernel, vars(config), strides))
        self._held: Sequence[Tensor | None] | None = None

    def transform(self) -> Sequence[Tensor | None]:
        """The rung's work on the weight. An unpickled layer does it in its first call."""
        if self._held is None:
            rung = RUNGS[self._kernel]
            with torch.cuda.device(self._weight.get_device()), torch.inference_mode(False):
                w = self._weight = pack_weight(self._weight) if rung.packs_weight else self._weight
                self._held = rung.prepare(w, self._problem, self._config) if rung.prepare else ()
        return self._held

    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """The input may differ from `input_shape` in batch and image size."""
        if torch.compiler.is_compiling():  # a replay works on addresses, which it cannot trace
            return torch.compiler.disable(self.__call__)(input, out=out)
        held, w, bias = self.transform(), self._weight, self._bias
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
            torch.autograd.graph.increment_version(plan.run(x, w, bias, *held, out=out))
            return out
        if torch.is_grad_enabled() and x.requires_grad:
            return _Frozen.apply(x, plan, w, bias, *held)
        return plan.run(x, w, bias, *held)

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
            problem, (x, w, self._bias, *self.transform(), y), w.device, hardware.gpu_of(w.device),
            self._kernel, Choice(self._config, "prepare"),
        )  # fmt: skip

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain values only, so that a later release can open it whatever its kernels hold."""
        return from_version_2, (
            self._weight, self._bias, self._like_weight.stride(), self._problem.key,
            self._problem.workspace_bytes, self._kernel, configs.to_json(self._config),
        )  # fmt: skip

    def __new__(cls, *args: Any) -> "Prepared":
        if not args:  # so it is called by pickle, which is about to read a version 1 state
            retired.let_pickle_find_them()
        return super().__new__(cls)

    def __setstate__(self, version_1: dict[str, Any]) -> None:
        w, bias, plan = version_1["_weight"], version_1["_bias"], version_1["_plan"]
        old, strides = plan.problem, version_1["_layout"].stride()
        problem = describe(
            (old.N, old.C, old.H, old.W), w.shape,
            old.stride, Padding(old.padding, old.padding_end), old.dilation, old.groups,
            dtype=old.dtype, precision=old.precision, workspace_bytes=old.workspace_bytes,
        )  # fmt: skip
        vars(self).update(vars(Prepared(w, bias, strides, problem, plan.rung.name, plan.config)))


def from_version_2(
    weight: Tensor, bias: Tensor | None, strides: Sequence[int],
    key: str, workspace_bytes: int, kernel: str, config: dict[str, Any],
) -> Prepared:  # fmt: skip
    problem = dataclasses.replace(from_key(key), workspace_bytes=workspace_bytes)
    return Prepared(weight, bias, strides, problem, kernel, configs.from_json(config))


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
    plan = sketch(problem, hardware.gpu_of(weight.device), kernel, config)
    layer = Prepared(weight, bias, weight.stride(), problem, plan.rung.name, plan.config)
    layer.transform()
    return layer
