"""Reading a subclass of torch's layer, for `convert`: what its methods call, and what they set."""

import dis
import inspect
import re
from itertools import pairwise
from typing import Any


def depends_on_its_class(kind: type) -> bool:
    """Return whether a layer would break if its class were one that is derived from this one.

    torch's quantisation finds its layers by their exact class. `super(type(self), self)` would
    recurse for ever, and a class's own `__reduce__` would clash with ours.
    """
    pattern = r"super (type|self __class__)\b|def __reduce"
    return kind.__module__.startswith("torch.") or bool(re.search(pattern, _own_words(kind)))


def forward_reaches(ends: tuple[type, ...], order: list[type]) -> bool:
    """Return whether `forward` can lead to a method of these `ends`, in this order of classes.

    It follows calls on `self`, on `super()` and on a base class by name. A mistake here costs only
    speed, since the layer's own code decides what runs.
    """
    starts = {it.__name__: index for index, it in enumerate(order)} | {"self": 0}
    calls = [("forward", 0)]
    for name, start in calls:  # the list grows as calls are found
        if owner := next((it for it in order[start:] if name in vars(it)), None):
            if owner in ends:
                return True
            words = _words(vars(owner)[name]).split()
            after = order.index(owner) + 1 if "super" in words else len(order)
            found = {(word, starts.get(before, after)) for before, word in pairwise(words)}
            calls += found.difference(calls)
    return False


def uses(layer: Any, kind: type, name: str) -> bool:
    """Return whether the layer has this attribute, or its own code may set it later."""
    return hasattr(layer, name) or f" self {name} " in _own_words(kind)


def _own_words(kind: type) -> str:
    """Return `_words` for all that the class and its bases outside torch define."""
    bases = [it for it in kind.__mro__[:-1] if not it.__module__.startswith("torch.")]
    return "".join(f"def {name} {_words(it)} " for base in bases for name, it in vars(base).items())


def _words(method: Any) -> str:
    """Return the names in a method's bytecode, in order: `self.f(x)` gives "self f x".

    The source would be easier to read, but a class from a prompt or a frozen program has none.
    """
    code = getattr(inspect.unwrap(method), "__code__", method)
    if not inspect.iscode(code):
        return ""
    steps = dis.get_instructions(code)  # from Python 3.12 on, `super().f` is one instruction
    values = (f"super {it.argval}" if it.opname == "LOAD_SUPER_ATTR" else it.argval for it in steps)
    text = " ".join(_words(it) or str(it) for it in values)  # a lambda has code of its own
    return " ".join(re.findall(r"\w+", text))
