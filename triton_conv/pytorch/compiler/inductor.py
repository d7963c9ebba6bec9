"""Lowering our nodes and operators into Inductor's own: their layouts, and their generated code.

Every private name of Inductor that the package uses is here. Importing this file registers the
lowerings. They apply only to this package's operators, so other models compile as before.
"""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config, cudagraph_trees, ir, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from triton_conv.core.accuracy import LONG_FILTER
from triton_conv.pytorch.compiler import layers, sites
from triton_conv.pytorch.compiler.layers import aten, value_of
from triton_conv.pytorch.request import OperatorOptions
from triton_conv.runtime.gradients import Needed

__all__ = ["CustomGraphPass", "config", "get_hash_for_files"]

CAST = torch.ops.prims.convert_element_type.default
NORM = "mean", "variance", "scale", "shift"
ours = torch.ops.triton_conv


def settings_of(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Check torch.compile's arguments, and return them as changes to Inductor's config."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def compile_graph(module: Any, inputs: Any, settings: dict[str, Any]) -> Any:
    with config.patch(settings):
        decompositions = dict(select_decomp_table())
    # Inductor would sum the bias's gradient in a pass of its own over `dy`.
    del decompositions[aten.convolution_backward.default]
    return compile_fx(module, inputs, config_patches=settings, decompositions=decompositions)


def traced(function: Callable[[torch.Tensor], torch.Tensor]) -> Graph:
    """Return the graph of a function of one fp32 tensor, taken apart as Inductor does."""
    with unset_fake_temporarily():
        return make_fx(function, select_decomp_table())(torch.ones(2, device="cpu")).graph


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def reset() -> None:
    cudagraph_trees.reset_cudagraph_trees()


# Layouts.


def channels_last(size: Sequence[Any]) -> list[Any]:
    """Return the strides of a dense NHWC tensor, in any rank."""
    N, C, *image = size
    first, *others, last = ir.FlexibleLayout.contiguous_strides([N, *image, C])
    return [first, last, *others]


def is_placed(tensor: Any) -> bool:
    """Return whether its strides are settled. Until then, its producer can write any layout."""
    return ir.is_storage_and_layout(tensor) and not isinstance(
        tensor.get_layout(), ir.FlexibleLayout
    )


def operand(tensor: Any, last: bool = True) -> Any:
    """Return a tensor in memory: where it lies, even as a slice, or else written channels-last."""
    is_view = isinstance(tensor.data, ir.BaseView)
    if not is_view or is_placed(tensor.data.unwrap_view()):
        tensor = ir.ExternKernel.realize_input(tensor)
    if is_placed(tensor):
        return tensor
    size = tensor.get_size()
    strides = channels_last(size) if last else ir.FlexibleLayout.contiguous_strides(size)
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def vector(tensor: Any) -> Any:
    return operand(lowering.view(tensor, [tensor.get_numel()]), last=False)


def result_layout(node: Node, last: bool) -> ir.FixedLayout:
    """Return channels-last, or else torch's own strides. A result that leaves has those anyway."""
    value = value_of(node)
    strides = V.graph.user_visible_output_strides.get(node) or value.stride()
    size, strides = map(ir.convert_shape_to_inductor, (value.shape, strides))
    if last and not any(it.op == "output" for it in node.users):
        strides = channels_last(size)
    return ir.FixedLayout(value.device, value.dtype, size, strides)


def gains_from_channels_last(weight_size: Sequence[Any], x: Any = None) -> bool:
    """A long filter is read along its rows, and a depthwise layer runs as well in either layout."""
    _, channels, *filter_size = V.graph.sizevars.guard_int_seq(weight_size)
    follows_input = channels == 1 and x is not None and x.get_stride()[1] != 1
    return math.prod(filter_size) <= LONG_FILTER and not follows_input


def may_choose_layouts(graph: Any) -> bool:
    """Return whether tensors may lie otherwise than torch's do. The first call settles that.

    Autograd compiles the backward pass for the strides that the forward pass's saved tensors had in
    the first call, unless those are torch's own. So no stride of theirs may change with the size.
    """
    if not hasattr(graph, "chooses_layouts"):
        outputs = graph.module.graph.output_node().all_input_nodes
        tensors = [it for it in outputs if isinstance(value_of(it), torch.Tensor)]
        trains = not (graph.is_inference or graph.is_backward)
        strides = [it for node in tensors for it in value_of(node).stride()]
        graph.chooses_layouts = not trains or all(map(is_concrete_int, strides))
        if trains and graph.chooses_layouts:
            save_channels_last(graph, tensors)
    return graph.chooses_layouts


def save_channels_last(graph: Any, outputs: Sequence[Node]) -> None:
    """Keep what the backward pass gets channels-last too, where a layer reads it or leads to it.

    Inductor gives each such tensor the strides of its fake value, and would copy it to do so.
    """
    near = set[Node]()
    for node in graph.module.graph.nodes:
        if node.target in LAYERS:
            x, w, *_ = node.args or (node.kwargs["x"], node.kwargs["w"])
            near |= {node, x} if math.prod(value_of(w).shape[2:]) <= LONG_FILTER else set()
        keeps_layout = node.target in (operator.getitem, aten.cat.default, layers.cat_channels)
        keeps_layout |= is_pointwise(node) or "pool" in str(node.target)
        if keeps_layout and near.intersection(node.all_input_nodes):
            near.add(node)
    memories = collections.Counter(value_of(it).untyped_storage()._cdata for it in outputs)
    for node in near.intersection(outputs).difference(graph.user_visible_output_strides):
        value = value_of(node)
        is_alone = memories[value.untyped_storage()._cdata] == 1 and not value._is_view()
        if is_alone and value.dim() > 2 and not any("strided" in it.name for it in node.users):
            with V.fake_mode:
                moved = value.new_empty(value.movedim(1, -1).shape).movedim(-1, 1)
                node.meta["val"] = value.new_empty_strided(value.shape, moved.stride())


# The generated code.


class SiteCall:
    """A line of the generated code that calls a site, which the top of that code defines."""

    def describe(
        self: Any, site: str, operands: Sequence[Any], *results: Any, **fields: Any
    ) -> None:
        self.site, self.operands, self.results, self.fields = site, operands, results, fields
        self.fields["layer"] = layers.name_of(V.graph.current_node)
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
    return tuple(int(V.graph.sizevars.optimization_hint(it, layers.UNKNOWN_SIZE)) for it in sizes)


class ForwardCall(SiteCall, ir.ExternKernelOut):
    pass


class BackwardCall(SiteCall, ir.ExternKernelAlloc):
    def codegen_args(self) -> list[str]:
        as_text = V.graph.wrapper_code.codegen_shape_tuple
        layouts = [f"({as_text(it.size)}, {as_text(it.stride)})" for it in self.results]
        return [*super().codegen_args(), *layouts]


def plain_options(options: Sequence[Any]) -> list[Any]:
    def plain(it: Any) -> Any:
        if isinstance(it, list | tuple):
            return [*map(plain, it)]
        return it if isinstance(it, int | str) else V.graph.sizevars.guard_int(it)

    return plain(options)


def lower_forward(
    x: Any, w: Any, options: Sequence[Any], bias: Any = None, residual: Any = None,
    activation: str | None = None, residual_last: bool = False, eps: float = 0.0,
    unfused: str = "", **norm: Any,
) -> ir.TensorBox:  # fmt: skip
    node, size, chooses = V.graph.current_node, w.get_size(), may_choose_layouts(V.graph)
    last = gains_from_channels_last(size) if chooses else value_of(node).stride(1) == 1
    operands = [x := operand(x, last), operand(w, last), bias and vector(bias)]
    if residual:  # the operator's may broadcast
        operands += [operand(residual, last and len(residual.get_size()) == len(size))]
    operands += [norm.get(name) and vector(norm[name]) for name in NORM if norm]
    layout = result_layout(node, chooses and gains_from_channels_last(size, x))
    call = ForwardCall(layout, [it for it in operands if it])
    epilogue = {"activation": activation, "has_residual": bool(residual), "has_norm": bool(norm)}
    epilogue |= {"residual_last": residual_last, "eps": eps}
    call.describe(
        "Forward", [bool(it) or None for it in operands], call,
        options=plain_options(options), epilogue=epilogue, unfused=unfused,
    )  # fmt: skip
    return ir.TensorBox.create(call)


def lower_backward(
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
    options = [*OperatorOptions(*plain_options(options))._replace(config="", strict=False)]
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


def lower_cat(parts: Sequence[Any]) -> ir.TensorBox:
    """Allocate the whole, and make each part's memory a slice of it."""
    node = V.graph.current_node
    layout = result_layout(node, any(is_placed(it) and it.get_stride()[1] == 1 for it in parts))
    whole = ir.StorageBox(cat := ir.ConcatKernel(name=None, layout=layout, inputs=[]))
    start, written = 0, []
    for part, made_by in zip(parts, node.kwargs["parts"], strict=True):
        if made_by.target is layers.forward and len(made_by.users) == 1:
            part.data.data.layout = ir.FlexibleLayout(layout.device, layout.dtype, part.get_size())
        end = start + part.get_size()[1]
        written.append(
            cat.realize_into(part, ir.SliceView.create(whole, 1, start, end, clamp=False))
        )
        start = end
    cat.name, cat.inputs = V.graph.register_buffer(cat), cat.unwrap_storage(written)
    V.graph.register_operation(cat)
    return ir.TensorBox(whole)


# This package's operators, as a converted model has them under plain torch.compile.


def lower_convolution(x: Any, w: Any, bias: Any, *options: Any) -> ir.TensorBox:
    return lower_forward(x, w, options, bias)


def lower_fused(
    x: Any, w: Any, bias: Any, residual: Any, activation: str | None, *options: Any
) -> ir.TensorBox:
    return lower_forward(x, w, options, bias, residual, activation)


def lower_gradients(
    dy: Any, x: Any, w: Any, needed: Any, input_size: Any, weight_size: Any, _: bool, *options: Any
) -> list[Any]:
    return lower_backward(dy, x, w, needed, options, (input_size, weight_size))


def register(target: Any, lower: Callable[..., Any]) -> None:
    def lower_or_dispatch(*args: Any, **keywords: Any) -> Any:
        if V.graph.cpp_wrapper or V.graph.fx_wrapper:  # such code can call only an operator
            args, keywords = lowering.constrain_to_fx_strides(V.graph.current_node, *args)
            return lowering.fallback_handler(target, add_to_fallback_set=False)(*args)
        return lower(*args, **keywords)

    lowering.lowerings[target] = lower_or_dispatch
    lowering.add_layout_constraint(target, None)


LAYERS = layers.forward, ours.convolution.default, ours.fused_convolution.default
register(layers.forward, lower_forward)
register(layers.backward, lower_backward)
register(layers.cat_channels, lower_cat)
register(ours.convolution.default, lower_convolution)
register(ours.fused_convolution.default, lower_fused)
register(ours.convolution_backward.default, lower_gradients)
