"""The fusing passes: each moves one step that follows a convolution into its epilogue.

By now the graph is functional, so `relu_` is `relu`, and Inductor has taken BatchNorm and most
activations apart. An eval-mode BatchNorm reads

    (z - mean) * (1 / sqrt(variance + eps)) * scale + shift

and so is four steps here. Other layers are some of the same four, such as a scale for each channel.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from triton_conv.core.activations import BUILT_IN, activated, activation_name
from triton_conv.pytorch.compiler.inductor import CAST, is_pointwise, traced
from triton_conv.pytorch.compiler.layers import aten, forward, value_of

ADD, SUB, MUL, DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
RESHAPES = aten.unsqueeze.default, aten.reshape.default, aten.view.default
LONGEST_ACTIVATION = 24  # nodes


class Match(NamedTuple):
    last: Node  # the step's result
    fields: dict[str, Any]  # keywords for the convolution's node


# The passes. Each gets the result so far, `z`, and the convolution's own, `y`, for its dtype.


def fuse_bias(z: Node, y: torch.Tensor) -> Match | None:
    match = per_channel(z, ADD, "bias")
    return match if match and value_of(match.fields["bias"]).dtype == y.dtype else None


def fuse_mean(z: Node, y: torch.Tensor) -> Match | None:
    return per_channel(z, SUB, "mean")


def fuse_variance(z: Node, y: torch.Tensor) -> Match | None:
    if not (match := per_channel(z, MUL, "factor")):
        return None
    factor = match.fields["factor"]
    if factor.target is aten.reciprocal.default:
        root, wanted = source(factor.args[0]), aten.sqrt.default
    else:
        root, wanted = factor, aten.rsqrt.default
    if root.target is wanted and (total := source(root.args[0])).target is ADD and not total.kwargs:
        variance, eps = total.args
        if isinstance(eps, int | float) and math.isfinite(eps):
            return Match(match.last, {"variance": source(variance), "eps": float(eps)})
    return None


def fuse_scale(z: Node, y: torch.Tensor) -> Match | None:
    return per_channel(z, MUL, "scale")


def fuse_shift(z: Node, y: torch.Tensor) -> Match | None:
    return per_channel(z, ADD, "shift")


def fuse_residual(z: Node, y: torch.Tensor) -> Match | None:
    if match := other_operand(z, ADD, "residual"):
        residual = source(match.fields["residual"], through=())
        if value_of(residual).dtype == y.dtype and is_same(value_of(residual).shape, y.shape):
            return Match(match.last, {"residual": residual})
    return None


def fuse_activation(z: Node, y: torch.Tensor) -> Match | None:
    """Find the longest function of `z` alone that is spelled as one of our activations is."""
    found, used = None, [z]
    for node, formula in formulas_of(z, y.dtype):
        used.append(node)
        name = name_of_formula(formula, node)
        if name and all(user in used for it in used[:-1] for user in it.users):
            found = Match(node, {"activation": name})
    return found


def fuse_last_residual(z: Node, y: torch.Tensor) -> Match | None:
    match = fuse_residual(z, y)
    return match and Match(match.last, match.fields | {"residual_last": True})


# In the order of the epilogue, each with the keyword that it fills. Any of them may be missing.
STEPS: tuple[tuple[str, Callable[[Node, torch.Tensor], Match | None]], ...] = (
    ("bias", fuse_bias),
    ("mean", fuse_mean),
    ("variance", fuse_variance),
    ("scale", fuse_scale),
    ("shift", fuse_shift),
    ("residual", fuse_residual),
    ("activation", fuse_activation),
    ("residual", fuse_last_residual),
)


def fuse_epilogues(graph: Graph) -> None:
    # Backwards, so that where two layers are added up, the later one reads the earlier one.
    for layer in reversed([it for it in graph.nodes if it.target is forward]):
        last, fields = longest_epilogue(layer)
        if last is not layer:
            last.append(layer)  # by now the graph has computed all that the epilogue reads
            last.replace_all_uses_with(layer)
            layer.kwargs, layer.meta["val"] = fields, value_of(last)
            erase_unused(last)
        layer.update_kwarg("unfused", why_no_more(layer))


def longest_epilogue(layer: Node) -> Match:
    """Apply the passes in turn. The epilogue can end only where the dtype is the layer's again."""
    y, best = value_of(layer), Match(layer, {**layer.kwargs})
    z, fields = after_casts(layer, y.dtype), best.fields
    filled = [[name for name, _ in STEPS].index(it) for it in dict(STEPS) if fields.get(it)]
    for name, step in STEPS[max(filled, default=-1) + 1 :]:
        if fields.get(name) is None and (match := step(z, y)):
            z, fields = after_casts(match.last, y.dtype), fields | match.fields
            for end in (it for it in (match.last, z) if value_of(it).dtype == y.dtype):
                best = Match(end, fields) if can_move(layer, end) else best
    return best


def can_move(layer: Node, last: Node) -> bool:
    """Return whether the layer may run as late as `last`: nothing between may change a tensor."""
    while layer is not last and not layer.is_impure(impure_random=False):
        layer = layer.next
    return layer is last


def erase_unused(node: Node) -> None:
    if node.op == "call_function" and not node.users and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for it in inputs:
            erase_unused(it)


def why_no_more(layer: Node) -> str:
    """Say, for `explain`, why the epilogue ends before the next elementwise step."""
    z = after_casts(layer, value_of(layer).dtype)
    if not (steps := [it for it in z.users if is_pointwise(it)]):
        return ""
    name = steps[0].name.rstrip("0123456789_")
    if len(z.users) > 1:
        return f"{name}, since more than one step needs the result before it"
    if value_of(after_casts(steps[0], value_of(layer).dtype)).dtype != value_of(layer).dtype:
        return f"{name}, since it gives another dtype"
    return f"{name}, since the epilogue has no such step at this place"


# Operands.


def changes_nothing(node: Node, dtype: torch.dtype) -> bool:
    """Return whether this is a product with 1, or a cast to fp32 or to the layer's `dtype`.

    The epilogue rounds once, at its end. Inductor leaves out the roundings between steps too.
    """
    if node.target is CAST:
        return node.args[1] in (dtype, torch.float32)
    return node.target in (MUL, DIV) and node.args[1] == 1


def after_casts(z: Node, dtype: torch.dtype) -> Node:
    while len(z.users) == 1 and changes_nothing(user := next(iter(z.users)), dtype):
        z = user
    return z


def source(node: Any, through: Any = RESHAPES) -> Any:
    """Return the tensor from which this one was made with no change to its values."""
    while node.target in through or changes_nothing(node, torch.float32):
        if value_of(node.args[0]).dtype not in (torch.float16, torch.bfloat16, torch.float32):
            break
        node = node.args[0]
    return node


def other_operand(z: Node, operator: Any, field: str) -> Match | None:
    """Match `operator(z, other)` with another tensor, if nothing else needs `z`."""
    user, *others = z.users or [z]
    if others or user.target is not operator or user.kwargs:
        return None
    first, second = user.args
    other = second if first is z else None if operator is SUB else first
    if other is z or not isinstance(value_of(other), torch.Tensor):
        return None
    is_alike = value_of(other).device == value_of(z).device and value_of(other).is_floating_point()
    return Match(user, {field: other}) if is_alike else None


def per_channel(z: Node, operator: Any, field: str) -> Match | None:
    """Match `operator(z, vector)`, where the vector has one value for each channel."""
    if not (match := other_operand(z, operator, field)):
        return None
    vector, (_, K, *size) = value_of(match.fields[field]), value_of(z).shape
    shape = (K, *[1] * len(size))
    is_vector = is_same(vector.shape, shape) or is_same(vector.shape, (1, *shape))
    if is_vector and vector.dtype != torch.float64:
        return Match(match.last, {field: source(match.fields[field])})
    return None


def is_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


# Activations. Both the model's nodes and torch's function become a formula, such as "relu(z)".


def formulas_of(z: Node, dtype: torch.dtype) -> Iterator[tuple[Node, str]]:
    """Yield the nodes that are elementwise functions of `z` alone, in order, with formulas."""
    known = {z: "z"}
    while len(known) <= LONGEST_ACTIVATION:
        users = (user for it in known for user in it.users if user not in known)
        ready = [it for it in users if is_pointwise(it) and known.keys() >= {*it.all_input_nodes}]
        if not ready:
            return
        node: Any = min(ready)
        terms = [known[it] if isinstance(it, Node) else repr(it) for it in node.args]
        terms = sorted(terms) if node.target in (ADD, MUL) else terms
        formula = f"{node.target}({', '.join(terms)}, {node.kwargs})".replace(".0,", ",")
        known[node] = known[node.args[0]] if changes_nothing(node, dtype) else formula
        yield node, known[node]


def name_of_formula(formula: str, node: Any) -> str | None:
    names = [*sorted(BUILT_IN)]
    if node.target is aten.where.self and (negative := node.args[2]).target is MUL:
        slope = negative.args[1]
        if isinstance(slope, int | float) and math.isfinite(slope):
            names += [activation_name(("leaky_relu", slope))]
    return next((it for it in names if formula in spellings(it)), None)


@functools.cache
def spellings(name: str) -> list[str]:
    """Return the formulas of an activation, as this release of Inductor takes it apart."""
    functions = [lambda z: activated(z, name), *[lambda z: z * z.sigmoid()] * (name == "silu")]
    found = []
    for function in functions:
        z, *_ = traced(function).nodes
        *_, (_, formula) = formulas_of(z, torch.float32)
        found.append(formula)
    return found
