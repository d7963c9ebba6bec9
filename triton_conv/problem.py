"""The description of one convolution: validated once, then trusted by everything above it.

Notation: the input is [N, C, H, W], the weight [K, C / groups, R, S], the output [N, K, P, Q].
A *pixel* is one output position (n, p, q). A *tap* is one term (c, r, s) of an output's sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

import torch

from triton_conv.geometry import (
    Geometry,
    Padding,
    check_ranks,
    joined,
    options_in_words,
    read_geometry,
    result_shape,
)

Pair = tuple[int, int]  # (along the height, along the width)
Shape = tuple[int, int, int, int]
Layout = Literal["nchw", "channels_last", "strided"]

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
DEFAULT_WORKSPACE_BYTES = 2048 * 2**20


def cdiv(a: int, b: int) -> int:
    """As `triton.cdiv`, which on the host costs microseconds that a small layer does not have."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


class Cost(NamedTuple):
    """What an algorithm cannot avoid: arithmetic on one kind of unit, and device-memory traffic."""

    flops: int
    bytes: int
    unit: str = "fp32"


@dataclass(frozen=True)
class Problem:
    """One 2-D convolution. Build it with `describe`, which checks the arguments."""

    N: int
    C: int
    H: int
    W: int
    K: int
    R: int
    S: int
    stride: Pair
    padding: Pair  # zeros above and to the left
    padding_end: Pair  # zeros below and to the right
    dilation: Pair
    groups: int
    dtype: torch.dtype
    precision: str  # "tf32" permits fp32 operands to be rounded to 11 bits
    layout: Layout  # of the input
    workspace_bytes: int  # the most scratch memory that a rung may take

    def __hash__(self) -> int:
        return hash(self.key)  # which is computed once: launchers look a problem up on every call

    @cached_property
    def geometry(self) -> Geometry:
        padding = Padding(self.padding, self.padding_end)
        return Geometry(self.stride, padding, self.dilation, self.groups)

    @cached_property
    def padded(self) -> bool:
        return any(self.padding + self.padding_end)

    @cached_property
    def padded_size(self) -> Pair:
        return (
            self.padding[0] + self.H + self.padding_end[0],
            self.padding[1] + self.W + self.padding_end[1],
        )

    @cached_property
    def pad_widths(self) -> tuple[int, int, int, int]:
        """As `torch.nn.functional.pad` takes them: left, right, top, bottom."""
        return self.padding[1], self.padding_end[1], self.padding[0], self.padding_end[0]

    @cached_property
    def reach(self) -> Pair:
        """The rows and columns of the input that the dilated filter spans."""
        return (self.R - 1) * self.dilation[0] + 1, (self.S - 1) * self.dilation[1] + 1

    @cached_property
    def P(self) -> int:
        return (self.padded_size[0] - self.reach[0]) // self.stride[0] + 1

    @cached_property
    def Q(self) -> int:
        return (self.padded_size[1] - self.reach[1]) // self.stride[1] + 1

    @cached_property
    def input_shape(self) -> Shape:
        return self.N, self.C, self.H, self.W

    @cached_property
    def weight_shape(self) -> Shape:
        return self.K, self.C // self.groups, self.R, self.S

    @cached_property
    def output_shape(self) -> Shape:
        return self.N, self.K, self.P, self.Q

    @cached_property
    def pixels(self) -> int:
        return self.N * self.P * self.Q

    @cached_property
    def taps(self) -> int:
        return self.C // self.groups * self.R * self.S

    @cached_property
    def flops(self) -> int:
        """Of the direct sum: a multiplication and an addition for each tap of each output."""
        return 2 * self.pixels * self.K * self.taps

    @cached_property
    def least_bytes(self) -> int:
        """Input and weight read once, output written once."""
        elements = self.N * self.C * self.H * self.W + self.K * (self.taps + self.pixels)
        return elements * self.dtype.itemsize

    @cached_property
    def key(self) -> str:
        """The problem in one line, defaults left out. Tuned tables and results are keyed by it."""
        shapes = joined(self.input_shape), "*", joined(self.weight_shape)
        return " ".join(
            [*shapes, *options_in_words(self.geometry), self.number_format, self.layout]
        )

    @cached_property
    def number_format(self) -> str:
        """fp32, tf32, fp16 or bf16."""
        return format_name(self.dtype, self.precision)


def format_name(dtype: torch.dtype, precision: str) -> str:
    """Raises if the kernels do not take this dtype or precision."""
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"input has dtype {dtype}; supported: {', '.join(map(str, DTYPE_NAMES))}")
    if precision not in ("fp32", "tf32"):
        raise ValueError(f"precision must be 'fp32' or 'tf32', got {precision!r}")
    return precision if dtype == torch.float32 else DTYPE_NAMES[dtype]


def describe(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str | Padding = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    dtype: torch.dtype = torch.float32,
    precision: str = "fp32",
    layout: Layout = "nchw",
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
) -> Problem:
    """Read arguments as `torch.nn.functional.conv2d` spells them; errors name the one at fault."""
    check_ranks(input_shape, weight_shape, 2)
    (N, C, H, W), (K, _, R, S) = input_shape, weight_shape
    precision = "tf32" if format_name(dtype, precision) == "tf32" else "fp32"
    steps = read_geometry((R, S), stride, padding, dilation, groups)
    result_shape(input_shape, weight_shape, steps, transposed=False)
    pairs = cast(tuple[Pair, Pair, Pair, Pair], (steps.stride, *steps.padding, steps.dilation))
    problem = Problem(
        N, C, H, W, K, R, S, *pairs, steps.groups, dtype, precision, layout, workspace_bytes
    )
    if problem.taps >= 2**30:
        raise ValueError(f"weight has {problem.taps} taps; they must be below 2**30")
    return problem


def from_key(key: str) -> Problem:
    """The inverse of `Problem.key`."""
    x, _, w, *words, number_format, layout = key.split()
    options: dict[str, Any] = {name: _split(value) for name, value in (w.split("=") for w in words)}
    if after := options.pop("padding_end", None):
        options["padding"] = Padding(options.get("padding", (0, 0)), after)
    options |= {"groups": options.get("groups", (1,))[0], "layout": layout}
    dtype = DTYPES.get(number_format, torch.float32)
    precision = "tf32" if number_format == "tf32" else "fp32"
    return describe(_split(x), _split(w), **options, dtype=dtype, precision=precision)


def _split(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
