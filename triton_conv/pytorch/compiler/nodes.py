"""Reading and editing the nodes of a graph of ATen operators."""

import re
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from triton_conv.core.formats import DTYPE_NAMES

aten = torch.ops.aten
ADD, SUB, MUL, DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = aten.unsqueeze.default, aten.reshape.default, aten.view.default
Lowering = TypeVar("Lowering")
UNKNOWN_SIZE = 1024  # stands for a size that depends on data


def as_target(function: Lowering) -> Lowering:
    """Let this function be a node's target. Inductor then calls it on its own kind of tensor."""
    function._inductor_lowering_function = True  # type: ignore[attr-defined]
    return function


def value_of(node: Any) -> Any:
    """Return the fake tensor or the symbol that the node computes."""
    return node.meta.get("val") if isinstance(node, Node) else node


def hint(size: Any) -> int:
    """Return what a size is in the call that is being compiled, without making it a constant."""
    found = size if isinstance(size, int) else size.node.hint
    return UNKNOWN_SIZE if found is None else int(found)


def name_of(node: Node) -> str:
    """Return the path of the innermost module that made this node, such as "layer1.0.conv1"."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path, _ = [("", None), *modules.values()][-1]
    return ".".join(re.findall(r"\w+", re.sub(r"^\w\['\w+'\]|\b_modules\b", "", path)))


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_same(a: Any, b: Any) -> bool:
    """Compare two shapes. If the answer could change with the sizes, torch compiles again then."""
    return len(a) == len(b) and all(guard_or_false(own == b[i]) for i, own in enumerate(a))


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
        if value_of(node.args[0]).dtype not in DTYPE_NAMES:
            break
        node = node.args[0]
    return node


def call(operator: Any, *args: Any) -> Node:
    """Add a call of an ATen operator to the graph, at the place where that is inserting."""
    node = next(it for it in args if isinstance(it, Node)).graph.call_function(operator, args)
    node.meta["val"] = operator(*map(value_of, args))
    return node


def is_transpose(node: Any) -> bool:
    """Return whether this swaps a signal's channels and positions."""
    return node.target is aten.permute.default and [it % 3 for it in node.args[1]] == [0, 2, 1]


def transposed(signal: Node) -> Node:
    return call(aten.permute.default, signal, [0, 2, 1])


def constant(number: float, like: Node) -> Node:
    """Add an fp32 tensor of one value, with as many axes as `like` has."""
    value = value_of(like)
    args, keywords = ([1] * value.dim(), number), {"dtype": torch.float32, "device": value.device}
    node = like.graph.call_function(aten.full.default, args, keywords)
    node.meta["val"] = value.new_empty(args[0], dtype=torch.float32)
    return node


def replace(node: Node, target: Any, **keywords: Any) -> None:
    node.target, node.args, node.kwargs = target, (), keywords


def erase_unused(node: Node) -> None:
    """Erase the node if nothing uses it, and then whatever only it used."""
    waiting = {node}
    while waiting:
        waiting.remove(node := max(waiting))  # the last in the graph, whose users are settled
        if node.op == "call_function" and not node.users and not node.is_impure():
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)
