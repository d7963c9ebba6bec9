"""The options of one call, and the way from them to its plan. Every entry point makes a request."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from torch import Tensor

from triton_conv.autotune import configs, registry
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.select import Choice
from triton_conv.core.activations import Spelled, activation_name
from triton_conv.core.formats import without_fp8
from triton_conv.core.geometry import (
    Geometry,
    Padding,
    Sizes,
    check_ranks,
    nearest_rank,
    read_geometry,
    result_shape,
)
from triton_conv.core.problem import Problem, describe
from triton_conv.runtime import tensors
from triton_conv.runtime.cache import key_of, plans, remember, workspace_limit
from triton_conv.runtime.internals import tf32_flags
from triton_conv.runtime.plan import Plan, given_config, make_plan
from triton_conv.runtime.target import target_of

Ints = Sequence[int]


class ConvRequest(NamedTuple):
    """All of a call but its tensors, as the caller spelled it. `read` checks it."""

    rank: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    kernel: str = "auto"
    precision: str = "fp32"
    config: triton.Config | None = None
    activation: Spelled = None
    transposed: bool = False
    output_padding: Any = 0
    strict: bool = True  # if not, `auto` takes over where the named rung refuses
    label: str = ""  # an operator gets this in place of a config

    def read(self, input_shape: Sizes, weight_shape: Sizes) -> tuple[Geometry, Sizes]:
        """Return the geometry and the result's shape. torch.compile can trace this."""
        check_ranks(input_shape, weight_shape, self.rank)
        registry.check_settings(self.kernel, self.precision)
        if self.transposed and self.output_padding is None:
            raise TypeError("output_padding takes integers, got None")
        # Under torch.jit.trace sizes are tensors, and the operator's padding must be integers.
        filter_size = [int(n) if isinstance(n, Tensor) else n for n in weight_shape[2:]]
        geometry = read_geometry(
            filter_size, self.stride, self.padding, self.dilation, self.groups,
            self.output_padding if self.transposed else None,
        )  # fmt: skip
        return geometry, result_shape(input_shape, weight_shape, geometry, self.transposed)

    def problem(self, x: Tensor, weight_shape: Sizes) -> Problem:
        geometry, _ = self.read(x.shape, weight_shape)
        problem = describe(
            x.shape, weight_shape, *geometry, dtype=x.dtype, precision=self.precision,
            layout=tensors.layout_of(x), workspace_bytes=workspace_limit(),
            pass_="transposed" if self.transposed else "forward",
        )  # fmt: skip
        activation = activation_name(self.activation)
        return dataclasses.replace(problem, activation=activation) if activation else problem

    def choice(self) -> Choice | None:
        """Return the config that the caller chose, if any."""
        if self.label:
            return Choice(configs.from_label(self.label, RUNGS[self.kernel].space), "argument")
        return given_config(self.kernel, self.config)


def aten_request(
    weight_shape: Sizes, options: Sequence[Any], kernel: str, precision: str
) -> ConvRequest:
    """Return the request for a call of torch's own operator. Its options follow its tensors."""
    stride, padding, dilation, transposed, output_padding, groups = options
    return ConvRequest(
        nearest_rank(weight_shape), stride, padding, dilation, groups, kernel, precision,
        transposed=transposed, output_padding=output_padding, strict=False,
    )  # fmt: skip


class OperatorOptions(NamedTuple):
    """A request as the operators' last arguments."""

    transposed: bool
    config: str  # a label, or empty
    stride: Ints
    before: Ints  # the padding
    after: Ints
    dilation: Ints
    groups: int
    kernel: str
    precision: str
    strict: bool  # the schema calls it `insist`, and exported programs store that name

    @property
    def geometry(self) -> Geometry:
        padding = Padding(tuple(self.before), tuple(self.after))
        return Geometry(tuple(self.stride), padding, tuple(self.dilation), self.groups)

    def for_gradients(self) -> "OperatorOptions":
        """A gradient is another problem: the config is not for it, and the rung may refuse it."""
        return self._replace(config="", strict=False, precision=without_fp8(self.precision))

    def request(self, activation: str | None = None) -> ConvRequest:
        """Check these options and make a request of them. Anyone may call an operator."""
        rank = len(self.stride)
        if rank not in (1, 2, 3) or {*map(len, (self.before, self.after, self.dilation))} != {rank}:
            raise ValueError(
                "stride, padding and dilation must all have one, two or three integers"
            )
        return ConvRequest(
            rank, *self.geometry, self.kernel, self.precision, activation=activation,
            transposed=self.transposed, strict=self.strict, label=self.config,
        )  # fmt: skip


OPTIONS_SCHEMA = (
    "bool transposed, str config, SymInt[] stride, SymInt[] before, SymInt[] after, "
    "SymInt[] dilation, SymInt groups, str kernel, str precision, bool insist"
)


def operator_options(
    geometry: Geometry, transposed: bool, kernel: str, precision: str, label: str = ""
) -> OperatorOptions:
    padding = geometry.padding
    return OperatorOptions(
        transposed, label, geometry.stride, padding.before, padding.after, geometry.dilation,
        geometry.groups, kernel, precision, True,
    )  # fmt: skip


def plan_request(
    request: ConvRequest, x: Tensor, w: Tensor, bias: Tensor | None,
    out: Tensor | None = None, residual: Tensor | None = None,
) -> Plan:  # fmt: skip
    """Plan a call that has a batch axis, and whose tensors have passed `check_operands`."""
    problem = request.problem(x, w.shape)
    tensors.check_bias(bias, problem.K)
    y = tensors.result_meta(x, w, problem.output_shape) if out is None else out
    tensors.check_shape(y, problem.output_shape)
    inputs = [x, w, bias]
    if residual is not None:
        tensors.check_broadcast(residual, problem.output_shape)
        problem, inputs = dataclasses.replace(problem, has_residual=True), [*inputs, residual]
    target = target_of(problem, inputs, y, request.kernel, request.strict)
    return make_plan(target, request.choice())


def find_plan(
    request: ConvRequest, x: Tensor, w: Tensor, bias: Tensor | None,
    out: Tensor | None = None, residual: Tensor | None = None,
) -> Plan:  # fmt: skip
    """Look a call's plan up, or check the call and plan it. Every microsecond of this shows."""
    by_value = request
    if request.config is not None:
        by_value = request._replace(config=getattr(request.config, "__dict__", request.config))
    # repr tells 1 from 1.0 and True, which are equal as keys but are not valid strides.
    spelling = tuple.__repr__(by_value), request.precision == "torch" and tf32_flags()
    if (plan := plans.get(key := key_of(x, w, bias, out, spelling, residual))) is None:
        tensors.check_operands(input=x, weight=w, bias=bias, out=out, residual=residual)
        plan = remember(key, plan_request(request, x, w, bias, out, residual))
    return plan
