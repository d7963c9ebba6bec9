"""Where a pixel's window lies in an image or a volume. Tuples have an entry for each axis."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.indices import unravel, within
from triton_conv.kernels.common.launching import Varying, constants


class Layer(NamedTuple):
    """What a kernel is compiled for. A channel count is of one group."""

    groups: int
    K: int
    C: int
    filter: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    padded: tuple[bool, ...]  # whether a window can reach past the input
    taps: int


def layer_of(problem: Problem, channels: int) -> Layer:
    """With so many channels in each group of the input, as it is stored."""
    groups, places = problem.groups, problem.taps // problem.weight_shape[1]
    padded = tuple(map(any, zip(problem.padding, problem.padding_end, strict=True)))
    return Layer(
        groups, problem.K // groups, channels, constants(problem.weight_shape[2:]),
        problem.stride, problem.padding, problem.dilation, padded, channels * places,
    )  # fmt: skip


def extents_of(problem: Problem) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """N, the input's size and the output's. A signal's one row is a constant, and costs nothing."""
    shapes = problem.input_shape[2:], problem.output_shape[2:]
    row = int(shapes[0][0] == shapes[1][0] == problem.weight_shape[2] == 1)
    inputs, outputs = ((*it[:row], *map(Varying, it[row:])) for it in shapes)
    return Varying(problem.N), inputs, outputs


@triton.jit
def window_starts(places: tl.tuple, LAYER: tl.constexpr) -> tl.tuple:
    """The first input of the windows of the outputs at `places`. It may lie in the padding."""
    starts = ()
    for axis in tl.static_range(len(places)):
        starts += (places[axis] * LAYER.stride[axis] - LAYER.padding[axis],)
    return starts


@triton.jit
def shifts_of(place: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """How far from a window's start a place of the filter lies. In 2-D, place = r * S + s."""
    _, indices = unravel(place, LAYER.filter)
    shifts = ()
    for axis in tl.static_range(len(indices)):
        shifts += (indices[axis] * LAYER.dilation[axis],)
    return shifts


@triton.jit
def is_inside(
    mask: tl.tensor, starts: tl.tuple, shifts: tl.tuple, size: tl.tuple, LAYER: tl.constexpr
) -> tl.tensor:
    """[PIXELS, TAPS]: `mask`, and not in the padding. A scalar shift gives [PIXELS, 1]."""
    for axis in tl.static_range(len(starts)):
        if LAYER.padded[axis]:
            mask = mask & within(starts[axis][:, None] + shifts[axis], size[axis])
    return mask
