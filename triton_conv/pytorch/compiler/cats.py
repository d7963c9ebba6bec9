"""The passes on `torch.cat`, and their lowerings. A part is written straight into its place."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from triton_conv.pytorch.compiler.layouts import (
    is_placed,
    may_choose_layouts,
    result_layout,
    views_of,
)
from triton_conv.pytorch.compiler.lowerings import backward, forward
from triton_conv.pytorch.compiler.nodes import (
    as_target,
    aten,
    erase_unused,
    is_pointwise,
    is_transpose,
    replace,
    transposed,
    value_of,
)

ours = torch.ops.triton_conv
OUR_GRADIENTS = backward, ours.convolution_backward.default, ours.fused_convolution_backward.default


def write_into_cats(graph: Graph) -> None:
    """Let the parts of a `cat` be written straight into their places, if a layer is involved.

    Either a layer's result is joined to other channels, or a layer reads frames that follow others.
    """
    for node in map(along_channels, graph.find_nodes(op="call_function", target=aten.cat.default)):
        parts, axis, rank = node.args[0], axis_of(node), value_of(node).dim()
        kinds = {(value_of(it).dim(), value_of(it).dtype) for it in parts}
        if len(kinds) > 1 or len({*parts}) < len(parts):
            continue
        is_written = axis == 1 and any(map(is_written_by_a_layer, parts))
        is_read = (axis, rank) == (2, 5) and any(it.kwargs.get("x") is node for it in node.users)
        if is_written or is_read:
            replace(node, cat, parts=parts, axis=axis)


def axis_of(cat: Any) -> int:
    return (cat.args[1] if cat.args[1:] else 0) % value_of(cat).dim()


def is_written_by_a_layer(part: Any) -> bool:
    """Return whether this is an output or an input's gradient, and has no other reader."""
    is_first = part.target is operator.getitem and part.args[1] == 0
    is_dx = is_first and part.args[0].target in OUR_GRADIENTS
    return (part.target is forward or is_dx) and len(part.users) == 1


def along_channels(node: Any) -> Any:
    """Return the `cat`, transposed if it joins a layer's signal as (batch, length, channels).

    That is how autograd joins the gradients of a projection's two halves in Mamba.
    """

    def is_signal(part: Any) -> bool:
        return is_transpose(part) and len(part.users) == 1 and is_written_by_a_layer(part.args[0])

    given = node.args[0]
    if axis_of(node) != 2 or not any(map(is_signal, given)) or len({*given}) < len(given):
        return node
    with node.graph.inserting_before(node):
        parts = [it.args[0] if is_signal(it) else transposed(it) for it in given]
        joined = node.graph.call_function(aten.cat.default, (parts, 1))
    joined.meta["val"] = value_of(node).mT
    node.target, node.args = aten.permute.default, (joined, [0, 2, 1])
    for part in given:
        erase_unused(part)
    return joined


def carry_frames(graph: Graph) -> None:
    """Give the frames that a causal decoder keeps for its next chunk memory of their own.

    The model copies them out of a layer's input, but Inductor has removed that copy. As a view,
    they would keep the whole input in memory until the next chunk.
    """
    for layer in graph.find_nodes(op="call_function", target=forward):
        x: Any = layer.kwargs["x"]
        parts = x.kwargs["parts"] if x.target is cat else [x]
        for kept in [it for part in filter(is_pointwise, parts) for it in kept_frames(part)]:
            if kept > layer:
                layer.prepend(kept)
            with graph.inserting_after(kept):
                copy = store(kept)
            kept.replace_all_uses_with(copy, lambda user: user.target is not stored)


def kept_frames(part: Node) -> list[Node]:
    """Return the slices of a volume's frames where the caller cannot tell a copy from a view."""
    returned = {it for it in views_of(part) if any(user.op == "output" for user in it.users)}
    slices = (it for it in part.users if it.target is aten.slice.Tensor and value_of(it).dim() == 5)
    fixed = (it for it in slices if it.args[1] == 2 and it.all_input_nodes == [part])
    return [it for it in fixed if returned <= {it}]


@as_target
def cat(parts: Sequence[Any], axis: int) -> ir.TensorBox:
    """Allocate the whole, and make each part's memory a slice of it."""
    node = V.graph.current_node
    last = axis > 1 or any(is_placed(it) and it.get_stride()[1] == 1 for it in parts)
    layout = result_layout(node, last and may_choose_layouts(V.graph))
    whole = ir.StorageBox(kernel := ir.ConcatKernel(name=None, layout=layout, inputs=[]))
    start, written = 0, []
    for part, made_by in zip(parts, node.kwargs["parts"], strict=True):
        if is_written_by_a_layer(made_by):
            part.data.data.layout = ir.FlexibleLayout(layout.device, layout.dtype, part.get_size())
        end = start + part.get_size()[axis]
        written.append(
            kernel.realize_into(part, ir.SliceView.create(whole, axis, start, end, clamp=False))
        )
        start = end
    for copy, made_by in zip(written[:-1], node.kwargs["parts"], strict=False):
        if made_by.target is stored:  # to copy carried frames early would allocate the whole early
            V.graph.additional_buffer_deps[copy.get_operation_name()].add(written[-1].get_name())
    kernel.name, kernel.inputs = V.graph.register_buffer(kernel), kernel.unwrap_storage(written)
    V.graph.register_operation(kernel)
    return ir.TensorBox(whole)


@as_target
def stored(tensor: Any) -> ir.TensorBox:
    """Compute a tensor here and into memory of its own, where Inductor might inline or alias it."""
    copy = lowering.clone(tensor)
    layout = result_layout(V.graph.current_node, may_choose_layouts(V.graph))
    return ir.ExternKernel.require_exact_strides(copy, layout.stride)


def store(node: Node) -> Node:
    """Add a `stored` node to the graph."""
    copy = node.graph.call_function(stored, (node,))
    copy.meta["val"] = torch.empty_like(value_of(node))
    return copy
