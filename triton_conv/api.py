"""The public functions: `conv2d` and `prepare`."""

import contextlib
import contextvars
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import triton

from triton_conv import tensors
from triton_conv.kernels.packing import pack_weight
from triton_conv.plan import Plan, make_plan, workspace_limit
from triton_conv.problem import Problem

Observer = Callable[[Problem, torch.Tensor, torch.Tensor | None, str], None]  # input, bias, kernel
_observer = contextvars.ContextVar[Observer | None]("observer", default=None)


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str = "auto",
    precision: str = "fp32",
    config: triton.Config | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d` on Triton kernels, forward only.

    `kernel` names a rung, and `config` is a `triton.Config` for it. `precision="tf32"` permits
    TF32 products; it does not demand them. `out` receives the result, and is returned.
    Bad arguments raise TypeError or ValueError before anything is written.
    """
    options = (stride, padding, dilation, groups)
    plan = checked_plan(input, weight, bias, out, options, kernel, precision, config)
    if observer := _observer.get():
        observer(plan.problem, input, bias, kernel)
    return _run(plan, input, weight, bias, out, tensors.layout_of(weight) == "channels_last")


def checked_plan(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None,
    options: tuple[Any, Any, Any, Any], kernel: str, precision: str, config: triton.Config | None,
) -> Plan:  # fmt: skip
    tensors.check_operands(input=input, weight=weight, bias=bias, out=out)
    plan = make_plan(
        _batched(input.shape), tensors.layout_of(input), weight, options,
        kernel, precision, config, workspace_limit(),
    )  # fmt: skip
    _check_bias(bias, plan)
    return plan


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Tell `observer` of every `conv2d` call that this thread makes in the block."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Prepared:
    """A convolution with its weight built in; call it with an input. Made by `prepare`."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        plan: Plan,
        options: tuple[Any, Any, Any, Any],
    ) -> None:
        self._plan, self._options = plan, options
        self._channels_last = tensors.layout_of(weight) == "channels_last"
        # Copies, so that the result never depends on what became of the originals.
        self._bias = None if bias is None else bias.detach().clone()
        self._weight = weight.detach().clone(memory_format=torch.contiguous_format)
        if plan.rung.packs_weight:
            self._weight = pack_weight(self._weight)
        self._held = None
        if plan.rung.prepare:
            with torch.cuda.device(weight.get_device()):
                self._held = plan.rung.prepare(self._weight, plan.problem, plan.config)

    def __call__(self, input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """The input may differ from `input_shape` in batch and image size."""
        tensors.check_operands(input=input, weight=self._weight, out=out)
        plan = self._plan
        problem = make_plan(
            _batched(input.shape), tensors.layout_of(input), self._weight, self._options,
            plan.rung.name, plan.problem.precision, None, plan.problem.workspace_bytes,
        ).problem  # fmt: skip
        if problem is not plan.problem:  # the config stays, since what is held belongs to it
            plan = self._plan = Plan(problem, plan.rung, plan.config)
        return _run(plan, input, self._weight, self._bias, out, self._channels_last, self._held)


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
    options = copy.deepcopy((stride, padding, dilation, groups))  # lists can change too
    layout: Any = "channels_last" if tensors.layout_of(weight) == "channels_last" else "nchw"
    plan = make_plan(
        _batched(shape), layout, weight, options, kernel, precision, config, workspace_limit()
    )
    _check_bias(bias, plan)
    return Prepared(weight, bias, plan, options)


def _batched(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape) if len(shape) == 3 else shape


def _check_bias(bias: torch.Tensor | None, plan: Plan) -> None:
    if bias is not None and bias.shape != (plan.problem.K,):
        raise ValueError(f"bias must have shape [{plan.problem.K}], got {list(bias.shape)}")


def _run(
    plan: Plan,
    input: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    channels_last: bool,
    held: Any = None,
) -> torch.Tensor:
    batched, shape = input.dim() == 4, plan.problem.output_shape
    x = input if batched else input.unsqueeze(0)
    tracked = torch.is_grad_enabled() and (
        input.requires_grad
        or w.requires_grad
        or (bias is not None and bias.requires_grad)
        or (out is not None and out.requires_grad)
    )

    if out is not None:
        if tracked:
            raise ValueError("out cannot be used while a tensor requires grad; use torch.no_grad()")
        read = {"input": input, "weight": w} | ({} if bias is None else {"bias": bias})
        tensors.check_out(out, shape if batched else shape[1:], read)
        plan.launch(x, w, bias, out if batched else out.unsqueeze(0), held)
        torch.autograd.graph.increment_version(out)
        return out

    def compute() -> torch.Tensor:
        # As in torch, the output is channels-last if the input or the weight is.
        _, K, P, Q = shape
        last = channels_last or plan.problem.layout == "channels_last"
        y = x.new_empty_strided(shape, (P * Q * K, *((1, Q * K, K) if last else (P * Q, Q, 1))))
        plan.launch(x, w, bias, y, held)
        return y

    y = _ForwardOnly.apply(compute, input, w, bias) if tracked else compute()
    return y if batched else y[0]


class _ForwardOnly(torch.autograd.Function):
    """Makes `backward` fail aloud, where a plain result would silently cut the graph."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *_: Any) -> torch.Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise NotImplementedError("triton_conv.conv2d computes no gradients")
