"""The records that kernels take as arguments, and the host functions that fill them.

A `NamedTuple` can be a kernel's argument, and the kernel reads its fields by name. One that is
passed as a `tl.constexpr` has an upper-case name there, and costs nothing at run time. A field that
holds a size or a position has an entry for each spatial axis, so one kernel serves 2-D and 3-D.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.workarounds import constants, each_constant


class Varying(int):
    """An integer that changes with the batch or the image. To Triton itself it is a plain int.

    Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. Its
    `do_not_specialize` prevents that for a scalar, but is ignored inside a tuple. So sizes and
    strides get this type, and the runtime compiles one kernel for all of their values.
    """


def varying(*values: int) -> tuple[int, ...]:
    return tuple(map(Varying, values))


class ConvShape(NamedTuple):
    """The geometry that a layer keeps for life. Kernels are compiled for it, as `SHAPE`."""

    groups: int
    K: int  # output channels of one group
    C: int  # input channels of one group, as they are stored: perhaps padded with zeros
    filter: tuple[int, ...]  # (R, S)
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis
    dilation: tuple[int, ...]
    padded: tuple[bool, ...]  # whether a window can reach past the input
    taps: int  # R * S
    reduction: int  # C * R * S
    pitch: int  # between the pixels of an NHWC input: groups * C, or more if it is a slice


def shape_of(problem: Problem, stored_channels: int = 0, pitch: int = 0) -> ConvShape:
    C, taps = stored_channels or problem.C // problem.groups, problem.filter_taps
    padded = tuple(map(any, zip(problem.padding, problem.padding_end, strict=True)))
    return ConvShape(
        problem.groups, problem.K // problem.groups, C, constants(problem.weight_shape[2:]),
        problem.stride, problem.padding, problem.dilation, padded, taps, C * taps,
        pitch or problem.groups * C,
    )  # fmt: skip


class ConvSizes(NamedTuple):
    """The sizes that may change from one call to the next."""

    N: int
    input: tuple[int, ...]  # (H, W)
    output: tuple[int, ...]  # (P, Q)
    end: None = None  # Triton 3.6 can lose a nested size of 1, unless a constant ends the record


def sizes_of(problem: Problem) -> ConvSizes:
    """Return the problem's sizes. A 1-D layer's one row stays a constant, to save a division."""
    shapes = problem.input_shape[2:], problem.output_shape[2:]
    row = int(problem.input_shape[2] == problem.output_shape[2] == problem.weight_shape[2] == 1)
    input_size, output_size = ((*it[:row], *varying(*it[row:])) for it in shapes)
    return ConvSizes(Varying(problem.N), input_size, output_size)


class Blocks(NamedTuple):
    """A config's BLOCK_PIXELS, BLOCK_K and BLOCK_TAPS. In fprop they are a GEMM's M, N and K."""

    pixels: int
    k: int
    terms: int  # of the reduction, each one (c, r, s)


def blocks_of(config: triton.Config) -> Blocks:
    return Blocks(*(config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS")))


class TensorView(NamedTuple):
    """A tensor of any layout. Its strides go in the order of its axes: (N, C, H, W)."""

    ptr: tl.tensor
    strides: tl.tuple


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return strides from which the compiler learns only what holds at any size.

    That is which axis is contiguous, and whether pixels lie a multiple of 16 elements apart, as
    NHWC ones often do. Both allow vectorized loads.
    """
    if tensor.stride(-1) % 16 == 0:
        return tensor.stride()
    return tuple(stride if stride == 1 else Varying(stride) for stride in tensor.stride())


def view_of(tensor: torch.Tensor) -> TensorView:
    return TensorView(tensor, strides_of(tensor))


class AlignedView(NamedTuple):
    """A `TensorView` with each stride written as a run-time count times a compile-time unit.

    A vectorized access needs an aligned address, and Triton itself notices only multiples of 16.
    In this form it also sees multiples of 2, 4 and 8.
    """

    ptr: tl.tensor
    counts: tl.tuple
    units: tl.tuple


def aligned_view_of(tensor: torch.Tensor, vector: int = 1) -> AlignedView:
    """Return a view. The caller vouches that `vector` pixels at a time are adjacent and aligned."""
    strides = tensor.stride()
    others = (stride for stride in strides if stride != 1)
    unit = math.gcd(8 if strides[1] == 1 else vector, *others)
    counts = tuple(1 if stride == 1 else Varying(stride // unit) for stride in strides)
    return AlignedView(tensor, counts, each_constant(1 if it == 1 else unit for it in strides))


@triton.jit
def strides_in(view: AlignedView) -> tl.tuple:
    """Multiply the strides out again, inside the kernel."""
    strides = ()
    for axis in tl.static_range(len(view.counts)):
        strides += (view.counts[axis] * view.units[axis],)
    return strides


def is_dense_nhwc(tensor: torch.Tensor, channels: int) -> bool:
    """Return whether it is channels-last with no gaps, and has this many channels."""
    return tensor.shape[1] == channels and tensor.movedim(1, -1).is_contiguous()


def pixel_pitch(tensor: torch.Tensor) -> int:
    """Return the distance between pixels if the tensor is NHWC, or some channels of such a one.

    Return 0 for any other layout, and unless the pixels lie whole 16-byte vectors apart.
    """
    N, C, *size = tensor.shape
    lengths, strides = (N, *size), (tensor.stride(0), *tensor.stride()[2:])
    axes = [axis for axis, length in enumerate(lengths) if length > 1]
    pitch = strides[axes[-1]] if axes else C
    is_even = all(strides[axis] == pitch * math.prod(lengths[axis + 1 :]) for axis in axes)
    return pitch if is_even and tensor.stride(1) == 1 and pitch >= C and pitch % 8 == 0 else 0


def vector_width(pixels: int, dtype: torch.dtype) -> int:
    """Return how many of a row's adjacent pixels one load can take. Two are not worth it."""
    vector = math.gcd(pixels, 16 // dtype.itemsize)
    return vector if vector >= 4 else 1


@triton.jit
def in_pixels(size: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """Multiply out a size whose last axis is in vectors. The compiler then knows it a multiple."""
    LAST: tl.constexpr = len(size) - 1
    return size[:LAST] + (size[LAST] * VECTOR,)


class Complex(NamedTuple):
    """A block of complex numbers, in a kernel."""

    re: tl.tensor
    im: tl.tensor
