"""Our nodes and operators in Inductor's own terms. Each layer becomes one line of Python code.

Importing this file registers the operators' lowerings, which no other model meets.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from triton_conv.kernels.common.epilogue import Norm
from triton_conv.pytorch import operators  # noqa: F401
from triton_conv.pytorch.compiler import sites
from triton_conv.pytorch.compiler.layouts import (
    gains_from_channels_last,
    lie_like_the_weight,
    may_choose_layouts,
    operand,
    result_layout,
)
from triton_conv.pytorch.compiler.nodes import UNKNOWN_SIZE, as_target, name_of, value_of
from triton_conv.pytorch.compiler.side_results import MOMENTS, empty_side_results, replaces_y
from triton_conv.pytorch.request import OperatorOptions
from triton_conv.runtime.gradients import Needed


def vector(tensor: Any) -> Any:
    return None if tensor is None else operand(lowering.view(tensor, [tensor.get_numel()]))


# The generated code.


class SiteCall(ir.ExternKernelOut):
    """A line of the generated code that calls a site, which the top of that code defines.

    An operand may be None. Those in `written` are further results. `fields` are the site's own.
    """

    def __init__(
        self, site: type[sites.Site], layout: Any, operands: Sequence[Any], written: Iterable[Any],
        **fields: Any,
    ) -> None:  # fmt: skip
        super().__init__(layout, [it for it in operands if it is not None])
        nowhere = ir.NoneLayout(device=layout.device)
        self.mutation_outputs += [ir.MutationOutput(nowhere, it, self) for it in written]
        self.absent = [index for index, it in enumerate(operands) if it is None]
        self.site, self.python_kernel_name = site.__name__, f"{self.get_name()}_site"
        self.fields = fields | {
            "layer": name_of(V.graph.current_node),
            "device": str(layout.device),
        }

    def with_gaps(self, values: list[Any], gap: Any) -> list[Any]:
        for index in self.absent:
            values.insert(index, gap)
        return values

    def codegen_args(self) -> list[str]:
        return self.with_gaps(super().codegen_args(), "None")

    def codegen(self, wrapper: Any) -> None:
        if self.get_name() in V.graph.removed_buffers:  # only its further results are read
            V.graph.removed_buffers.remove(self.get_name())
            wrapper.codegen_allocation(self)
        layouts = [it.get_layout() for it in (*self.inputs, self)]
        numbers = [number for it in layouts for number in (*it.size, *it.stride)]
        examples = [(hints(it.size), hints(it.stride), it.dtype) for it in layouts]
        fields = self.fields | {"examples": self.with_gaps(examples, None)}
        fields["is_static"] = not any(getattr(it, "free_symbols", ()) for it in numbers)
        keywords = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        wrapper.header.writeline(f"import {sites.__name__} as sites")
        wrapper.header.writeline(
            f"{self.python_kernel_name} = sites.{self.site}(globals(), {keywords})"
        )
        super().codegen(wrapper)


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(int(V.graph.sizevars.optimization_hint(it, UNKNOWN_SIZE)) for it in sizes)


def nodes_of(*names: str) -> list[Any]:
    """Return the nodes of the first operands: ours have them by name, and an operator in order."""
    node = V.graph.current_node
    return [*node.args[: len(names)]] or [node.kwargs[name] for name in names]


def constants(options: Any) -> Any:
    """Return an operator's options with each symbol fixed, since kernels are compiled for them."""
    if isinstance(options, list | tuple):
        return [*map(constants, options)]
    return options if isinstance(options, int | str) else V.graph.sizevars.guard_int(options)


@as_target
def forward(
    x: Any, w: Any, options: Sequence[Any], bias: Any = None, residual: Any = None,
    activation: str | None = None, residual_last: bool = False, eps: float = 0.0,
    unfused: str = "", moments: dict[str, Any] | None = None, upsamples: bool = False,
    x_scales: Any = None, next_norm: Any = None, next_scale: Any = None, next_shift: Any = None,
    residual_slope: float | None = None, **norm: Any,
) -> ir.TensorBox:  # fmt: skip
    node, (x_node, w_node) = V.graph.current_node, nodes_of("x", "w")
    last = may_choose_layouts(V.graph) and gains_from_channels_last(w.get_size())
    x = operand(x, x_node, last or x_scales is not None)
    # The operands go in the order that `whole_call` in lowering/passes.py gives.
    operands = [x, operand(w, w_node, last), vector(bias)]
    last = last and gains_from_channels_last(w.get_size(), x)
    if residual is not None:  # the operator's may broadcast
        is_whole = len(residual.get_size()) == len(x.get_size())
        operands.append(
            operand(residual, node.kwargs.get("residual") or node.args[3], last and is_whole)
        )
    if norm:
        operands += [vector(norm.get(name)) for name in Norm._fields[:4]]

    layout = result_layout(node, last or replaces_y(node))
    written = empty_side_results(node, layout)
    operands += [written[name] for name in MOMENTS if moments]
    if next_norm:
        operands += [vector(next_scale), vector(next_shift)]
        operands += [written.get("z"), written.get("z_scales")]
    operands += [] if x_scales is None else [operand(x_scales)]
    epilogue = {
        "has_norm": bool(norm), "eps": eps, "has_residual": residual is not None,
        "residual_last": residual_last, "activation": activation, "has_moments": bool(moments),
        "upsamples": upsamples, "is_quantized": x_scales is not None,
        "next_norm": next_norm and tuple(next_norm), "residual_slope": residual_slope,
    }  # fmt: skip
    fields = {"options": constants(options), "epilogue": epilogue, "unfused": unfused}
    return ir.TensorBox.create(
        SiteCall(sites.Forward, layout, operands, written.values(), **fields)
    )


@as_target
def backward(
    dy: Any, x: Any, w: Any, needed: Sequence[bool], options: Sequence[Any],
    shapes: Sequence[Any] = (), bias: Any = None, activation: str | None = None,
) -> list[Any]:  # fmt: skip
    (dy_node, x_node, w_node), need = nodes_of("dy", "x", "w"), Needed(*needed)
    if not (need.input or need.weight or activation):
        return [None, None, lowering.sum_(dy, [0, *range(2, len(dy.get_size()))])]
    input_size, weight_size = shapes or (x.get_size(), w.get_size())
    last = may_choose_layouts(V.graph) and gains_from_channels_last(weight_size)
    dy = operand(dy, dy_node, last)
    x = operand(x, x_node, last) if need.weight or activation else None
    w = operand(w, w_node, last) if need.input or activation else None
    last = last and gains_from_channels_last(weight_size, dy)

    device, sizes = dy.get_device(), (input_size, weight_size, dy.get_size()[1:2])
    layouts = [ir.FixedLayout(device, dy.get_dtype(), [*it]) for it in sizes]
    for user in V.graph.current_node.users:  # each takes one of the three gradients
        index = user.args[1]
        if index == 1 and not shapes and may_choose_layouts(V.graph):
            lie_like_the_weight(user, w_node)
        layouts[index] = result_layout(user, last and index == 0)

    options = [*OperatorOptions(*constants(options)).for_gradients()]
    fields = {"options": options, "needed": [*need], "activation": activation}
    first, *others = itertools.compress(layouts, need)
    written = [
        lowering.empty_strided(it.size, it.stride, dtype=it.dtype, device=device) for it in others
    ]
    operands = [dy, x, w, vector(bias) if activation else None, *written]
    call = SiteCall(sites.Backward, first, operands, written, **fields)
    return [*need.spread([ir.TensorBox.create(call), *written])]


@as_target
def folded_weight(w: Any, factors: Sequence[int]) -> ir.TensorBox:
    """Return the transposed layer's weight: reversed, and summed over each axis's shifts."""
    axes = [*range(2, len(w.get_size()))]
    total = lowering.rev(lowering.permute(lowering.to_dtype(w, torch.float32), [1, 0, *axes]), axes)
    for later_axes, factor in enumerate(reversed(factors)):
        widths = ([0, 0] * later_axes + [shift, factor - 1 - shift] for shift in range(factor))
        total = functools.reduce(
            lowering.add, [lowering.constant_pad_nd(total, it) for it in widths]
        )
    return lowering.to_dtype(total, w.get_dtype())


@as_target
def known_size() -> Any:
    return value_of(V.graph.current_node).node.expr


# This package's operators, as a converted model has them under plain torch.compile.


def lower_convolution(x: Any, w: Any, bias: Any, *options: Any) -> ir.TensorBox:
    return forward(x, w, options, bias)


def lower_fused(
    x: Any, w: Any, bias: Any, residual: Any, activation: str | None, *options: Any
) -> ir.TensorBox:
    return forward(x, w, options, bias, residual, activation)


def lower_gradients(
    dy: Any, x: Any, w: Any, needed: Any, input_size: Any, weight_size: Any, _: bool, *options: Any
) -> list[Any]:
    return backward(dy, x, w, needed, options, (input_size, weight_size))


def lower_fused_gradients(
    dy: Any, x: Any, w: Any, bias: Any, needed: Any, activation: str | None, *options: Any
) -> list[Any]:
    return backward(dy, x, w, needed, options, bias=bias, activation=activation)


def register(target: Any, lower: Callable[..., Any]) -> None:
    def lower_or_dispatch(*args: Any, **keywords: Any) -> Any:
        if V.graph.cpp_wrapper or V.graph.fx_wrapper:  # such code can call only an operator
            args, keywords = lowering.constrain_to_fx_strides(V.graph.current_node, *args)
            return lowering.fallback_handler(target, add_to_fallback_set=False)(*args)
        return lower(*args, **keywords)

    lowering.lowerings[target] = lower_or_dispatch
    lowering.add_layout_constraint(target, None)


register(torch.ops.triton_conv.convolution.default, lower_convolution)
register(torch.ops.triton_conv.fused_convolution.default, lower_fused)
register(torch.ops.triton_conv.convolution_backward.default, lower_gradients)
register(torch.ops.triton_conv.fused_convolution_backward.default, lower_fused_gradients)
