"""Lesson 14: with one channel a group, there is no sum over channels and no GEMM.

Either slide a window down each column in registers, or turn the filter into a banded matrix. The
window needs no workspace and takes any stride; the bands are for large filters. A channels-last
signal with a short filter has a kernel of its own, in sequence.py.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import (
    ConvShape,
    ConvSizes,
    TensorView,
    shape_of,
    sizes_of,
    strides_of,
)
from triton_conv.kernels.common.epilogue import Output, epilogue_of
from triton_conv.kernels.common.indexing import index_type
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.split_k import with_separate_epilogue
from triton_conv.kernels.common.weights import pack_weight
from triton_conv.kernels.common.workarounds import constants
from triton_conv.kernels.depthwise.bands import banded_bytes, multiply_bands
from triton_conv.kernels.depthwise.sequence import convolve_sequence, is_short_depthwise
from triton_conv.kernels.depthwise.window import Strips, transposed_window_kernel, window_kernel

MOST_REACH = 128  # rows that the filter may span
# The window is unrolled, and its compile time grows with the square of these two.
MOST_COLUMN = 64  # rows of input that a strip steps over
MOST_UNROLLED = 24  # rows of input that one piece of the filter spans


def strip_rows(problem: Problem, most: int) -> int:
    """Return a power of two, or 7/8 of one if that takes no more strips, as 28 does for 56 rows.

    The kernel is compiled for each height, so there must be few.
    """
    rows = min(most, next_power_of_2(problem.P), max(MOST_COLUMN // problem.stride[-2], 1))
    shorter = rows - rows // 8
    return shorter if cdiv(problem.P, shorter) == cdiv(problem.P, rows) else rows


def piece_rows(problem: Problem, most_span: int = MOST_UNROLLED) -> int:
    """Return the rows of the filter to take at a time, in pieces of nearly equal height."""
    return cdiv(problem.R, cdiv(problem.R, cdiv(most_span, problem.dilation[-2])))


def count_lanes(problem: Problem, rows: int) -> int:
    return math.prod(problem.output_shape[:-2]) * cdiv(problem.P, rows) * problem.Q


def in_3d(values: Sequence[Any], filler: Any) -> tuple[Any, ...]:
    """Put `filler` before an image's two values, since the window's kernels take only volumes."""
    return *(filler,) * (3 - len(values)), *values


def volume_shape(problem: Problem) -> ConvShape:
    return shape_of(problem)._replace(
        filter=constants(in_3d(problem.weight_shape[2:], 1)), stride=in_3d(problem.stride, 1),
        padding=in_3d(problem.padding, 0), dilation=in_3d(problem.dilation, 1), padded=(),
    )  # fmt: skip


def volume_sizes(problem: Problem) -> ConvSizes:
    sizes = sizes_of(problem)
    return ConvSizes(sizes.N, in_3d(sizes.input, 1), in_3d(sizes.output, 1))


def volume_view(tensor: Tensor) -> TensorView:
    strides = strides_of(tensor)
    return TensorView(tensor, (*strides[:2], *in_3d(strides[2:], 0)))


def slide_window(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config
) -> None:
    rows, lanes = strip_rows(problem, config.kwargs["BLOCK_ROWS"]), config.kwargs["BLOCK_LANES"]
    leading = out.y if problem.phases else x  # the lanes follow this tensor's memory
    channels_last = leading.stride(1) == 1 and leading.shape[1] > 1
    strips = Strips(rows, lanes, channels_last, index_type(x, out.y, problem))
    grid, sizes = (cdiv(count_lanes(problem, rows), lanes),), volume_sizes(problem)
    epilogue = epilogue_of(out, problem)._replace(y=volume_view(out.y))

    if it := epilogue.phases:
        one = tl.constexpr(1)
        phases = it._replace(
            offsets=in_3d(it.offsets, 0), size=in_3d(it.size, 1), counts=in_3d(it.counts, one),
            stride=in_3d(it.stride, one), dilation=in_3d(it.dilation, one),
        )  # fmt: skip
        transposed_window_kernel[grid](
            volume_view(x), w.contiguous(), sizes, epilogue._replace(phases=phases),
            SHAPE=volume_shape(problem), STRIPS=strips, **options_of(config),
        )  # fmt: skip
    else:
        w = pack_weight(w.flatten(2, -2)) if channels_last else w.contiguous()
        window_kernel[grid](
            volume_view(x), w, sizes, epilogue, SHAPE=volume_shape(problem), STRIPS=strips,
            BLOCK_R=piece_rows(problem), **options_of(config),
            COMPENSATED=problem.reduction > problem.format.most_roundings,
        )  # fmt: skip


def method_for(
    problem: Problem, config: triton.Config, channels_adjacent: bool
) -> Literal["sequence", "bands", "window"]:
    """Name the kernel that runs this layer.

    The bands are for images, and cannot work in chunks. The window does whatever is left.
    """
    if channels_adjacent and is_short_depthwise(problem):
        return "sequence"
    room = min(problem.workspace_bytes, 2**32)
    if config.kwargs["BANDED"] and problem.rank == 2 and banded_bytes(problem) <= room:
        return "bands"
    return "window"


def conv_depthwise(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config
) -> None:
    """Write the convolution into `out`. Each group has one input channel."""
    method = method_for(problem, config, channels_adjacent=x.stride(1) == 1)
    if method == "sequence":
        convolve_sequence(x, w, out, problem)
    elif method == "bands" and index_type(x, out.y, problem) == tl.int32:
        with_separate_epilogue(functools.partial(multiply_bands, config=config), x, w, out, problem)
    else:
        slide_window(x, w, out, problem, config)
