"""The passes on a short depthwise layer over a channels-last signal, such as Mamba's.

    silu(conv1d(pad(x, (3, 0)), w))        or        silu(conv1d(x, w, padding=3)[..., :length])

Either becomes one call, and so does its backward pass, which computes SiLU's argument again. These
passes run on the *joint* graph of both directions, before autograd chooses which tensors to save.
So neither the padded input nor that argument is ever written. Each step keeps the graph's meaning
on its own, so one that does not match only leaves more to Inductor.
"""

import operator
import sys
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from triton_conv.pytorch.compiler import layers, lowerings
from triton_conv.pytorch.compiler.folding import fold_padding
from triton_conv.pytorch.compiler.formulas import formulas_of, silu_gradient
from triton_conv.pytorch.compiler.fusion import fuse_activation
from triton_conv.pytorch.compiler.layouts import counts_on_strides
from triton_conv.pytorch.compiler.nodes import (
    aten,
    erase_unused,
    hint,
    is_same,
    is_transpose,
    replace,
    source,
    transposed,
    value_of,
)
from triton_conv.pytorch.request import OperatorOptions
from triton_conv.runtime.gradients import has_fused_backward

ours = torch.ops.triton_conv
FORWARD = aten.convolution.default, ours.convolution.default
BACKWARD = aten.convolution_backward.default, ours.convolution_backward.default
PAD = aten.constant_pad_nd.default


def fuse_sequences(graph: Graph, precision: str) -> None:
    forwards = [it for it in graph.nodes if it.target in FORWARD and take(it, precision)]
    backwards = [it for it in graph.nodes if it.target in BACKWARD and take(it, precision)]
    for gradient in backwards:
        layers.take_bias_gradient(gradient)
        fold_pad_of_gradient(gradient)
        fold_slice_of_gradient(gradient)
    for layer in forwards:
        fold_pad(layer)
        fold_slice(layer)
        for gradient in backwards:
            fuse_silu_gradient(gradient, layer)
        fuse_silu(layer)

    for node in (*forwards, *backwards):
        for operand in filter(None, map(node.kwargs.get, ("x", "bias"))):
            save_input_itself(operand)
        make_operator(node)


def make_operator(node: Any) -> None:
    """Turn a node of our own into a call of an operator, since autograd can split only those."""
    if node.target is lowerings.forward:
        node.target, names = ours.fused_convolution.default, ["x", "w", "bias", "residual"]
    else:
        node.target = ours.fused_convolution_backward.default
        names = ["dy", "x", "w", "bias", "needed"]
    operands = [node.kwargs.get(name) for name in (*names, "activation")]
    node.args, node.kwargs = (*operands, *node.kwargs["options"]), {}


def take(node: Any, precision: str) -> bool:
    """Make a pass of such a layer a node of our own. Return whether it is one."""
    x, w = node.args[:2] if node.target in FORWARD else node.args[1:3]
    if x is None or w is None or value_of(w).dim() != 3:
        return False
    unpadded = x.args[0] if x.target is PAD else x
    if not has_adjacent_channels(value_of(unpadded)) or is_overwritten(unpadded):
        return False
    if x is not unpadded and is_given_away(unpadded):  # only the padded copy is safe to save
        return False
    if not (keywords := layers.keywords_of(node, precision)):
        return False
    options = OperatorOptions(*layers.constants(keywords["options"]))
    problem = options.request().problem(
        example := layers.example_of(x), (*map(int, value_of(w).shape),)
    )
    if options.kernel != "auto" or not has_fused_backward(problem, example, options.kernel):
        return False
    target = lowerings.forward if node.target in FORWARD else lowerings.backward
    replace(node, target, **keywords | {"options": [*options]})
    return True


def has_adjacent_channels(tensor: torch.Tensor) -> bool:
    return statically_known_true(tensor.stride(1) == 1)


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def options_of(node: Any) -> OperatorOptions:
    return OperatorOptions(*node.kwargs["options"])


def update(node: Any, replaced: Node, **keywords: Any) -> None:
    node.kwargs = {**node.kwargs, **keywords}
    erase_unused(replaced)


# The fused backward pass reads two tensors that torch's does not: the unpadded input and the bias.
# So a correct model may change them in place before it runs.


def base_of(node: Any) -> Node:
    """Return the node that owns the memory which this one shows."""
    view = node.args[0] if node.target is operator.getitem else node  # a piece of a split
    return base_of(view.args[0]) if getattr(view.target, "is_view", False) else node


def is_overwritten(node: Node) -> bool:
    """Return whether the compiled function changes this tensor in place.

    If the change has a gradient, the graph only returns the new value, and autograd copies it.
    """
    base, outputs = base_of(node), node.graph.output_node().meta.get("desc", ())
    copied = [it.mutated_input for it in outputs if isinstance(it, InputMutationAOTOutput)]
    is_written = any(it.target is aten.copy_.default and it.args[0] is base for it in base.users)
    return is_written or base.meta.get("desc") in copied


def is_given_away(node: Node) -> bool:
    """Return whether the caller gets this tensor's memory among the results."""
    return base_of(node) in map(base_of, node.graph.output_node().all_input_nodes)


def save_input_itself(node: Node) -> None:
    """If this is a view of an input, have autograd save that input, and take the view again.

    Autograd raises an error if a saved input has changed. It cannot tell that of Inductor's views.
    """
    base = base_of(node)
    while base.op == "placeholder" and node is not base:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta["ac_graph_id"] = sys.maxsize  # or a checkpoint that follows would save it
        node = node.all_input_nodes[0]


# The padding, in both of its spellings.


def fold_pad(node: Any) -> None:
    x = node.kwargs["x"]
    update(node, x, **fold_padding(node, x, options_of(node)))


def fold_pad_of_gradient(gradient: Any) -> None:
    """Read the input from before `F.pad`, if all that is used of `dx` is that input's part."""
    x = gradient.kwargs["x"]
    if not fold_padding(gradient, x, options_of(gradient)):
        return
    results = [it for it in gradient.users if it.args[1] == 0]
    crops, widths = [it for dx in results for it in dx.users], [-it for it in x.args[1]]
    if all(it.target is PAD and [*it.args[1]] == widths for it in crops):
        for crop in crops:
            crop.replace_all_uses_with(dx := crop.args[0])
            dx.meta["val"] = value_of(crop)
            gradient.meta["val"] = (value_of(crop), *value_of(gradient)[1:])
            gradient.graph.erase_node(crop)
        fold_pad(gradient)


def with_less_padding(node: Node, whole: Node, part: Node, where: Any) -> list[Any] | None:
    """Return the options that make only `part` of an output, if `whole` just has more at its end.

    `where` are the last arguments of `slice` or `slice_scatter`: the axis, start, end and step.
    """
    defaults = [0, None, None, 1]
    axis, start, _, step = list(where) + defaults[len(where) :]
    long, short, options = value_of(whole).shape[2], value_of(part).shape[2], options_of(node)
    dropped = hint(long) - hint(short)
    is_prefix = axis in (2, -1) and start in (0, None) and step == 1 and hint(short) > 0
    if is_prefix and dropped <= options.after[0] and statically_known_true(long == short + dropped):
        return [*options._replace(after=[options.after[0] - dropped])]
    return None


def fold_slice(layer: Any) -> None:
    part = only_user(layer)
    if not part or part.target is not aten.slice.Tensor or counts_on_strides([part]):
        return
    if options := with_less_padding(layer, layer, part, part.args[1:]):
        layer.meta["val"] = value_of(part).new_empty(value_of(part).shape)
        part.replace_all_uses_with(layer)
        update(layer, part, options=options)


def fold_slice_of_gradient(gradient: Any) -> None:
    """Read `dy` from before the zeros that stand for the outputs which were sliced off."""
    dy = gradient.kwargs["dy"]
    if dy.target is not aten.slice_scatter.default:
        return
    background, part, *where = dy.args
    is_zeros = background.target is aten.full.default and background.args[1] == 0
    if is_zeros and (options := with_less_padding(gradient, dy, part, where)):
        update(gradient, dy, dy=part, options=options)


# SiLU. A model may transpose the layer's result back first.


def fuse_silu(layer: Any) -> None:
    user, y = only_user(layer), value_of(layer)
    z = user if user and is_transpose(user) else layer
    match = fuse_activation(z, y)
    if match and match.fields["activation"] == "silu" and value_of(match.last).dtype == y.dtype:
        match.last.replace_all_uses_with(z)
        update(layer, match.last, activation="silu")


def fuse_silu_gradient(gradient: Any, layer: Any) -> None:
    """Read the gradient from before SiLU's derivative, if that is taken of this layer's result."""
    is_own = all(gradient.kwargs[name] is layer.kwargs[name] for name in ("x", "w"))
    if not is_own or options_of(gradient).geometry != options_of(layer).geometry:
        return
    dz, bias = gradient.kwargs["dy"], layer.kwargs["bias"]
    if "activation" in gradient.kwargs or (bias and is_overwritten(bias)):
        return
    transposes = is_transpose(dz)
    for z in [*filter(is_transpose, layer.users)] if transposes else [layer]:
        if dy := before_silu_gradient(dz.args[0] if transposes else dz, z):
            with gradient.graph.inserting_before(gradient):
                dy = transposed(dy) if transposes else dy
            return update(gradient, dz, dy=dy, bias=bias, activation="silu")


def before_silu_gradient(dz: Node, z: Node) -> Node | None:
    """Return `dy`, if `dz` is `dy * silu'(z)`. It is one of the tensors that meet `z`."""
    like = value_of(z)

    def is_alike(node: Node) -> bool:
        value = value_of(node)
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.dtype == like.dtype and is_same(value.shape, like.shape)

    steps = [user for node, _ in formulas_of(z, like.dtype) for user in node.users]
    for dy in (source(it, through=()) for step in steps for it in step.all_input_nodes):
        if (dz, silu_gradient()) in formulas_of(z, like.dtype, dy) and is_alike(dy):
            return dy if is_alike(dz) else None
    return None


# After autograd has split the graph.


def store_transposed(graph: Graph) -> None:
    """Have a layer on a channels-last signal write `y.transpose(1, 2).contiguous()` itself."""
    for layer in graph.find_nodes(op="call_function", target=lowerings.forward):
        view = only_user(layer)
        copy = view and is_transpose(view) and only_user(view)
        if not copy or copy.target is not aten.clone.default:
            continue
        if all(map(has_adjacent_channels, (value_of(layer.kwargs["x"]), value_of(copy).mT))):
            layer.meta["val"], view.meta["val"] = value_of(copy).mT, value_of(copy)
            copy.replace_all_uses_with(view)
            graph.erase_node(copy)
