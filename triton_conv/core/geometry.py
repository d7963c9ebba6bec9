"""How a filter moves over an input of one, two or three axes, read from torch's arguments.

While a model is traced, any size may be a symbol. To test one would restrict it, so only the tests
that torch's own convolutions make are made then. The others are made when the operator runs.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Sizes = tuple[int, ...]
Paddings = int | str | Sequence[int | Sequence[int] | str]  # as a caller may spell it
AXES = {1: ("W", "S"), 2: ("H, W", "R, S"), 3: ("D, H, W", "L, R, S")}  # the input's, the filter's


class Padding(NamedTuple):
    """Zeros at each end of each axis. Below zero, it cuts the input short instead."""

    before: Sizes
    after: Sizes


class Geometry(NamedTuple):
    """The options of a convolution. A transposed one has those of the plain one that it undoes."""

    stride: Sizes
    padding: Padding
    dilation: Sizes
    groups: int

    def reach(self, filter_size: Sequence[int]) -> list[int]:
        """Return how much of the input the dilated filter spans."""
        return [(size - 1) * self.dilation[i] + 1 for i, size in enumerate(filter_size)]

    def padded(self, size: Sequence[int]) -> list[int]:
        return [self.padding.before[i] + n + self.padding.after[i] for i, n in enumerate(size)]

    def covered(self, size: Sequence[int], filter_size: Sequence[int]) -> list[int]:
        """Return how much of the input `size` windows span, from the first to the last."""
        return [(size[i] - 1) * self.stride[i] + n for i, n in enumerate(self.reach(filter_size))]

    def exact(self, input_shape: Sizes, weight_shape: Sizes, output_shape: Sizes) -> "Geometry":
        """Pad the input to end with the last window, so that the transpose has the input's size."""
        before, covered = self.padding.before, self.covered(output_shape[2:], weight_shape[2:])
        after = tuple(n - before[i] - input_shape[2 + i] for i, n in enumerate(covered))
        return self._replace(padding=Padding(before, after))


def nearest_rank(shape: Sequence[int]) -> int:
    """Return a tensor's spatial axes, from 1 to 3. `check_ranks` refuses any other number."""
    return min(max(len(shape) - 2, 1), 3)


def check_ranks(input_shape: Sequence[int], weight_shape: Sequence[int], rank: int) -> None:
    image, filter_axes = AXES[rank]
    if len(input_shape) != rank + 2 or input_shape[0] < 0 or _any_empty(input_shape[1:]):
        raise ValueError(
            f"input must be [N, C, {image}] with C, {image} >= 1, got {list(input_shape)}"
        )
    if len(weight_shape) != rank + 2 or _any_empty(weight_shape):
        raise ValueError(
            f"weight must be [K, C, {filter_axes}], each at least 1, got {list(weight_shape)}"
        )


def read_geometry(
    filter_size: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any,
    output_padding: Any = None,  # None, unless the convolution is transposed
) -> Geometry:  # fmt: skip
    """Read arguments as `torch.nn.functional` spells them; errors name the one at fault."""
    rank, groups = len(filter_size), _integer("groups", groups, least=1)
    stride, dilation = _sizes("stride", stride, rank, 1), _sizes("dilation", dilation, rank, 1)
    if output_padding is not None:
        given = isinstance(padding, Padding)
        before, after = padding if given else (_sizes("padding", padding, rank, 0),) * 2
        extra = _sizes("output_padding", output_padding, rank, 0)
        if any(extra[i] >= max(stride[i], dilation[i]) for i in range(rank)):
            raise ValueError(f"output_padding {extra} must be below the stride or the dilation")
        padding = Padding(before, tuple(after[i] - extra[i] for i in range(rank)))
    elif not isinstance(padding, Padding):
        spans = [(filter_size[i] - 1) * dilation[i] for i in range(rank)]
        named = isinstance(padding, str)
        padding = (
            _padding_named(padding, spans, stride) if named else _padding_by_axis(padding, spans)
        )
    return Geometry(stride, padding, dilation, groups)


def _padding_by_axis(given: Any, spans: list[int]) -> Padding:
    """Read one entry for all axes or one for each: a number, a (before, after) pair or "causal"."""
    ends = []
    for entry, span in zip(_for_each_axis("padding", given, len(spans)), spans, strict=True):
        if isinstance(entry, str) and entry == "causal":
            entry = span, 0
        pair = entry if isinstance(entry, (tuple, list)) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(f"padding takes a (before, after) pair for an axis, got {entry!r}")
        ends.append([_integer("padding", zeros, least=0) for zeros in pair])
    return Padding(tuple(it[0] for it in ends), tuple(it[1] for it in ends))


def _padding_named(name: str, spans: list[int], stride: Sizes) -> Padding:
    """Return the padding for a filter whose first and last taps are `spans` apart."""
    if name not in ("same", "valid", "causal"):
        raise ValueError(f"padding must be 'same', 'valid', 'causal' or integers, got {name!r}")
    if name == "same" and any(step != 1 for step in stride):
        raise ValueError(f"padding='same' needs stride 1, got stride {stride}")
    total = [0 if name == "valid" else n for n in spans]
    before = tuple(n if name == "causal" else n // 2 for n in total)
    return Padding(before, tuple(n - before[i] for i, n in enumerate(total)))


def result_shape(
    input_shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry, transposed: bool
) -> Sizes:
    """Return the output's shape. Raise ValueError if the shapes do not go together."""
    (N, C, *size), (K, group_channels, *filter_size) = input_shape, weight_shape
    groups, expected = geometry.groups, group_channels * geometry.groups
    if transposed:  # its weight is that of the convolution which it undoes
        K, expected = expected, K
    if _known(C % groups != 0) or _known(K % groups != 0):
        raise ValueError(f"groups={groups} must divide the {C} input and the {K} output channels")
    if _known(expected != C):
        raise ValueError(
            f"weight {joined(weight_shape)} with groups={groups} expects "
            f"{expected} input channels, but input {joined(input_shape)} has {C}"
        )

    if transposed:
        (before, after), covered = geometry.padding, geometry.covered(size, filter_size)
        result = [n - before[i] - after[i] for i, n in enumerate(covered)]
        if _any_empty(result):
            raise ValueError(f"padding {before} leaves nothing of an output of {joined(covered)}")
        _check_size("the output", covered)
        return N, K, *result
    padded, reach = geometry.padded(size), geometry.reach(filter_size)
    if any(_known(padded[i] < n) for i, n in enumerate(reach)):
        raise ValueError(
            f"weight's filter spans {joined(reach)} with dilation, "
            f"but input is only {joined(padded)} with padding"
        )
    _check_size("input", padded)
    return N, K, *((padded[i] - n) // geometry.stride[i] + 1 for i, n in enumerate(reach))


def _surely(condition: Any) -> bool:
    """Return whether a condition holds without any look at a symbol."""
    return condition is True


def _known(condition: Any) -> bool:
    """Test a condition. It is False if it depends on data, such as how many a mask selects."""
    if condition is True or condition is False or isinstance(condition, torch.Tensor):
        return bool(condition)  # under torch.jit.trace, sizes are tensors
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow, but a tracer has it

    return guard_or_false(condition)


def _any_empty(sizes: Sequence[int]) -> bool:
    return any(_known(n < 1) for n in sizes)


def _check_size(name: str, size: Sequence[int]) -> None:
    if any(_surely(n >= 2**30) for n in size):
        raise ValueError(f"{name} is {joined(size)} with padding but each size must be below 2**30")


def _sizes(name: str, value: Any, rank: int, least: int) -> Sizes:
    return tuple(_integer(name, item, least) for item in _for_each_axis(name, value, rank))


def _for_each_axis(name: str, value: Any, rank: int) -> list[Any]:
    is_one = isinstance(value, (int, torch.SymInt))  # a tracer cannot ask a symbol for `ndim`
    is_sequence = not is_one and (
        isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) == 1
    )
    values = list(value) if is_sequence else [value]
    if len(values) not in (1, rank):
        counts = ("one integer", "one or two integers", "one or three integers")
        raise ValueError(f"{name} must be {counts[rank - 1]}, got {value!r}")
    return values * (rank // len(values))


def _integer(name: str, value: Any, least: int) -> int:
    try:
        is_size = type(value) is int or isinstance(value, torch.SymInt)  # `index` fixes a symbol
        number = value if is_size else None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} takes integers, got {value!r}")
    if _surely(number < least) or _surely(number >= 2**31):
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {number}")
    return number


def joined(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def options_in_words(geometry: Geometry) -> list[str]:
    """Spell the options as a problem's key has them, with the defaults left out."""
    stride, (before, after), dilation, groups = geometry
    ones, zeros = (1,) * len(stride), (0,) * len(stride)
    options = (
        ("stride", stride, ones),
        ("padding", before, zeros),
        ("padding_end", after, before),
        ("dilation", dilation, ones),
        ("groups", (groups,), (1,)),
    )
    return [f"{name}={joined(value)}" for name, value, default in options if value != default]
