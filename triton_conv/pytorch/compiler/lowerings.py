"""Our nodes and operators in Inductor's own terms. Each layer becomes one line of Python code.

Importing this file registers the operators' lowerings, which no other model meets.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from triton_conv.pytorch import operators  # noqa: F401
from triton_conv.pytorch.compiler import sites
from triton_conv.pytorch.compiler.layouts import (
    gains_from_channels_last,
    is_placed,
    may_choose_layouts,
    operand,
    result_layout,
)
from triton_conv.pytorch.compiler.nodes import UNKNOWN_SIZE, name_of, value_of
from triton_conv.pytorch.request import OperatorOptions
from triton_conv.runtime.gradients import Needed

Lowering = TypeVar("Lowering")
NORM = "mean", "variance", "scale", "shift"


def as_target(function: Lowering) -> Lowering:
    """Let this function be a node's target. Inductor then calls it on its own kind of tensor."""
    function._inductor_lowering_function = True  # type: ignore[attr-defined]
    return function


def vector(tensor: Any) -> Any:
    return operand(lowering.view(tensor, [tensor.get_numel()]), last=False)


# The generated code.


class SiteCall:
    """A line of the generated code that calls a site, which the top of that code defines."""

    def describe(
        self: Any, site: str, operands: Sequence[Any], *results: Any, **fields: Any
    ) -> None:
        self.site, self.operands, self.results, self.fields = site, operands, results, fields
        self.fields["layer"] = name_of(V.graph.current_node)
        self.python_kernel_name = f"{self.get_name()}_site"

    def codegen(self: Any, wrapper: Any) -> None:
        inputs = iter(self.inputs)
        tensors = [it and next(inputs) for it in self.operands] + [*self.results]
        layouts = [it and (it.get_layout() if isinstance(it, ir.IRNode) else it) for it in tensors]
        numbers = [n for it in layouts if it for n in (*it.size, *it.stride)]
        examples = [it and (hints(it.size), hints(it.stride), it.dtype) for it in layouts]
        fields = self.fields | {"examples": examples, "device": str(self.get_device())}
        fields["is_static"] = not any(getattr(it, "free_symbols", ()) for it in numbers)
        keywords = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        wrapper.header.writeline(f"import {sites.__name__} as sites")
        wrapper.header.writeline(
            f"{self.python_kernel_name} = sites.{self.site}(globals(), {keywords})"
        )
        super().codegen(wrapper)  # type: ignore[misc]

    def codegen_args(self: Any) -> list[str]:
        given = iter(super().codegen_args())  # type: ignore[misc]
        return [next(given) if it else "None" for it in self.operands]


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(int(V.graph.sizevars.optimization_hint(it, UNKNOWN_SIZE)) for it in sizes)


class ForwardCall(SiteCall, ir.ExternKernelOut):
    pass


class BackwardCall(SiteCall, ir.ExternKernelAlloc):
    def codegen_args(self) -> list[str]:
        as_text = V.graph.wrapper_code.codegen_shape_tuple
        layouts = [f"({as_text(it.size)}, {as_text(it.stride)})" for it in self.results]
        return [*super().codegen_args(), *layouts]


def constants(options: Any) -> Any:
    """Return an operator's options with each symbol fixed, since kernels are compiled for them."""
    if isinstance(options, list | tuple):
        return [*map(constants, options)]
    return options if isinstance(options, int | str) else V.graph.sizevars.guard_int(options)


@as_target
def forward(
    x: Any, w: Any, options: Sequence[Any], bias: Any = None, residual: Any = None,
    activation: str | None = None, residual_last: bool = False, eps: float = 0.0,
    unfused: str = "", moments: dict[str, Any] | None = None, **norm: Any,
) -> ir.TensorBox:  # fmt: skip
    node, size, chooses = V.graph.current_node, w.get_size(), may_choose_layouts(V.graph)
    last = gains_from_channels_last(size) if chooses else value_of(node).stride(1) == 1
    operands = [x := operand(x, last), operand(w, last), bias and vector(bias)]
    if residual:  # the operator's may broadcast
        operands += [operand(residual, last and len(residual.get_size()) == len(size))]
    operands += [norm.get(name) and vector(norm[name]) for name in NORM if norm]
    layout = result_layout(node, chooses and gains_from_channels_last(size, x))
    written = node.meta["moments"] = [empty_moment(layout, **moments) for _ in range(2) if moments]
    call = ForwardCall(layout, [it for it in (*operands, *written) if it])
    nowhere = ir.NoneLayout(device=layout.device)
    call.mutation_outputs += [ir.MutationOutput(nowhere, it, call) for it in written]
    epilogue = {
        "has_norm": bool(norm), "eps": eps, "has_residual": bool(residual),
        "residual_last": residual_last, "activation": activation, "has_moments": bool(moments),
    }  # fmt: skip
    call.describe(
        "Forward", [bool(it) or None for it in (*operands, *written)], call,
        options=constants(options), epilogue=epilogue, unfused=unfused,
    )  # fmt: skip
    return ir.TensorBox.create(call)


def empty_moment(y: ir.FixedLayout, per_image: bool, groups: int) -> ir.TensorBox:
    size = [y.size[0] if per_image else 1, groups]
    return lowering.empty_strided(size, [groups, 1], dtype=torch.float32, device=y.device)


@as_target
def moment(layer: Any, index: int) -> ir.TensorBox:
    node = V.graph.current_node
    size = ir.convert_shape_to_inductor(value_of(node).shape)
    return lowering.view(node.kwargs["layer"].meta["moments"][index], size)


@as_target
def backward(
    dy: Any, x: Any, w: Any, needed: Sequence[bool], options: Sequence[Any],
    shapes: Sequence[Any] = (),
) -> list[Any]:  # fmt: skip
    node, need = V.graph.current_node, Needed(*needed)
    input_size, weight_size = shapes or (x.get_size(), w.get_size())
    last = gains_from_channels_last(weight_size)
    dy = operand(dy, last)
    operands = [dy, need.weight and operand(x, last), need.input and operand(w, last)]

    device, dtype = dy.get_device(), dy.get_dtype()
    sizes = input_size, weight_size, dy.get_size()[1:2]
    layouts = [ir.FixedLayout(device, dtype, [*it]) for it in sizes]
    for user in node.users:  # the weight's gradient lies as the optimizer expects it
        index, last = user.args[1], gains_from_channels_last(weight_size, dy)
        layouts[index] = result_layout(user, last and index == 0)

    call = BackwardCall(ir.MultiOutputLayout(device=device), [it for it in operands if it])
    options = [*OperatorOptions(*constants(options))._replace(config="", strict=False)]
    call.describe(
        "Backward", [bool(it) or None for it in operands], *layouts[:2],
        options=options, needed=[*need],
    )  # fmt: skip
    outputs = [
        ir.MultiOutput(layout, call, [(tuple, index)]) if need[index] else None
        for index, layout in enumerate(layouts)
    ]
    call.outputs = [it for it in outputs if it]
    return [it and ir.TensorBox.create(it) for it in outputs]


@as_target
def cat_channels(parts: Sequence[Any]) -> ir.TensorBox:
    """Allocate the whole, and make each part's memory a slice of it."""
    node = V.graph.current_node
    layout = result_layout(node, any(is_placed(it) and it.get_stride()[1] == 1 for it in parts))
    whole = ir.StorageBox(cat := ir.ConcatKernel(name=None, layout=layout, inputs=[]))
    start, written = 0, []
    for part, made_by in zip(parts, node.kwargs["parts"], strict=True):
        if made_by.target is forward and len(made_by.users) == 1:
            part.data.data.layout = ir.FlexibleLayout(layout.device, layout.dtype, part.get_size())
        end = start + part.get_size()[1]
        written.append(
            cat.realize_into(part, ir.SliceView.create(whole, 1, start, end, clamp=False))
        )
        start = end
    cat.name, cat.inputs = V.graph.register_buffer(cat), cat.unwrap_storage(written)
    V.graph.register_operation(cat)
    return ir.TensorBox(whole)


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
