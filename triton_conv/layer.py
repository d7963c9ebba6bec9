"""The description of any convolution that the public functions take, for judging and timing it.

The kernels never see one: `lowering` turns it into 2-D problems.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from triton_conv.geometry import (
    Geometry,
    Sizes,
    check_ranks,
    joined,
    options_in_words,
    read_geometry,
    result_shape,
)
from triton_conv.problem import Layout, Problem, format_name


@dataclasses.dataclass(frozen=True)
class Layer:
    input_shape: Sizes
    weight_shape: Sizes
    geometry: Geometry
    transposed: bool = False
    dtype: torch.dtype = torch.float32
    precision: str = "fp32"
    layout: Layout = "nchw"  # "nchw" stands for contiguous in any rank
    backward: bool = False  # whether the gradients are part of the work

    @classmethod
    def of(cls, problem: "Problem | Layer") -> "Layer":
        if isinstance(problem, Layer):
            return problem
        shapes = problem.input_shape, problem.weight_shape
        return cls(
            *shapes, problem.geometry, False, problem.dtype, problem.precision, problem.layout
        )

    @property
    def rank(self) -> int:
        return len(self.weight_shape) - 2

    @cached_property
    def output_shape(self) -> Sizes:
        return result_shape(self.input_shape, self.weight_shape, self.geometry, self.transposed)

    @property
    def adjoint(self) -> "Layer":
        """The layer that takes the output's gradient to the input's."""
        ends = self.input_shape, self.output_shape
        large, small = reversed(ends) if self.transposed else ends
        return dataclasses.replace(
            self, input_shape=self.output_shape, transposed=not self.transposed,
            geometry=self.geometry.exact(large, self.weight_shape, small),
        )  # fmt: skip

    @property
    def options(self) -> dict[str, Any]:
        """As keywords of the function in `torch.nn.functional`."""
        stride, (before, after), dilation, groups = self.geometry
        options = {"stride": stride, "padding": before, "dilation": dilation, "groups": groups}
        if self.transposed:
            return options | {"output_padding": tuple(map(int.__sub__, before, after))}
        return options if before == after else options | {"padding": "same"}

    @property
    def function(self) -> str:
        return f"conv{'_transpose' * self.transposed}{self.rank}d"

    @property
    def flops(self) -> int:
        N, _, *size = self.input_shape if self.transposed else self.output_shape
        return 2 * N * math.prod(size) * math.prod(self.weight_shape) * (3 if self.backward else 1)

    @property
    def least_bytes(self) -> int:
        elements = sum(map(math.prod, (self.input_shape, self.weight_shape, self.output_shape)))
        return elements * self.dtype.itemsize * (3 if self.backward else 1)

    @property
    def number_format(self) -> str:
        return format_name(self.dtype, self.precision)

    @property
    def key(self) -> str:
        """As `Problem.key`."""
        words = [joined(self.input_shape), "*", joined(self.weight_shape)]
        words += [*options_in_words(self.geometry), *["transposed"] * self.transposed]
        return " ".join([*words, *["backward"] * self.backward, self.number_format, self.layout])


def describe_layer(
    input_shape: Sequence[int], weight_shape: Sequence[int],
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, output_padding: Any = None, **fields: Any,
) -> Layer:  # fmt: skip
    """It is transposed if it has an `output_padding`, even of 0."""
    check_ranks(input_shape, weight_shape, min(max(len(input_shape) - 2, 1), 3))
    geometry = read_geometry(weight_shape[2:], stride, padding, dilation, groups, output_padding)
    transposed = output_padding is not None
    result_shape(input_shape, weight_shape, geometry, transposed)
    return Layer(tuple(input_shape), tuple(weight_shape), geometry, transposed, **fields)
