"""Where a compiled graph's tensors lie: channels-last between layers, and as in torch outside.

Inductor leaves a tensor's strides open until something needs them. So a layer asks for the layout
that it wants, and the kernel that produces its input then writes that at no cost.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from triton_conv.core.accuracy import LONG_FILTER
from triton_conv.pytorch.compiler.nodes import aten, is_pointwise, value_of

# By the names of their targets, since lowerings.py defines some of those and imports this file.
LAYERS = "forward", "convolution", "fused_convolution"
KEEP_LAYOUT = "getitem", "cat", "cat_channels"


def nhwc_strides(size: Sequence[Any]) -> list[Any]:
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
    strides = nhwc_strides(size) if last else ir.FlexibleLayout.contiguous_strides(size)
    return ir.ExternKernel.require_exact_strides(tensor, strides)


def result_layout(node: Node, last: bool) -> ir.FixedLayout:
    """Return channels-last, or else torch's own strides. A result that leaves has those anyway."""
    value = value_of(node)
    strides = V.graph.user_visible_output_strides.get(node) or value.stride()
    size, strides = map(ir.convert_shape_to_inductor, (value.shape, strides))
    if last and not any(it.op == "output" for it in node.users):
        strides = nhwc_strides(size)
    return ir.FixedLayout(value.device, value.dtype, size, strides)


def gains_from_channels_last(weight_size: Sequence[Any], x: Any = None) -> bool:
    """A long filter is read along its rows, and a depthwise layer runs as well in either layout."""
    _, channels, *filter_size = V.graph.sizevars.guard_int_seq(weight_size)
    follows_input = channels == 1 and x and 1 not in (x.get_size()[1], x.get_stride()[1])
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


def near_layers(nodes: Sequence[Node]) -> set[Node]:
    """Return the layers, their inputs, and what follows from those by steps that keep a layout."""
    near = set[Node]()
    for node in nodes:
        name = getattr(node.target, "__name__", "").removesuffix(".default")
        if name in LAYERS and node.target is not aten.convolution.default:
            x, w, *_ = node.args or (node.kwargs["x"], node.kwargs["w"])
            near |= {node, x} if math.prod(value_of(w).shape[2:]) <= LONG_FILTER else set()
        keeps_layout = is_pointwise(node) or name in KEEP_LAYOUT or "pool" in name
        if keeps_layout and near.intersection(node.all_input_nodes):
            near.add(node)
    return near


def save_channels_last(graph: Any, outputs: Sequence[Node]) -> None:
    """Keep the tensors near layers channels-last, even where they are saved for the backward pass.

    Inductor gives each saved tensor the strides of its fake value, and would copy it to do so.
    """
    memories = collections.Counter(value_of(it).untyped_storage()._cdata for it in outputs)
    for node in near_layers(graph.module.graph.nodes).intersection(outputs):
        value = value_of(node)
        is_shared = memories[value.untyped_storage()._cdata] > 1 or value._is_view()
        # The user sees an output's strides, and `as_strided` reads by them.
        is_seen = node in graph.user_visible_output_strides
        is_seen |= any("as_strided" in it.name for it in node.users)
        if value.dim() > 2 and not (is_shared or is_seen):
            with V.fake_mode:
                moved = value.new_empty(value.movedim(1, -1).shape).movedim(-1, 1)
                node.meta["val"] = value.new_empty_strided(value.shape, moved.stride())
