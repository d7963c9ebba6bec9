"""Rung 8: one channel a group leaves no sum over channels, and no matrix product to speak of.

Either slide a window down each column in registers, or turn the filter into a banded matrix. The
window needs no workspace and takes any stride; the bands are for large filters.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.activations import in_triton
from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.finish import then_finish
from triton_conv.kernels.common.indices import index_type
from triton_conv.kernels.common.launching import (
    constants,
    options_of,
    sizes_of,
    strides_of,
    varying,
)
from triton_conv.kernels.common.packing import pack_weight
from triton_conv.kernels.common.rounding import most_roundings
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.common.suspects import Suspects, empty_marks
from triton_conv.kernels.depthwise.bands import (
    INPUTS,
    OUTPUTS,
    banded_kernel,
    bands_kernel,
    planes_kernel,
)
from triton_conv.kernels.depthwise.phases import phases_kernel
from triton_conv.kernels.depthwise.window import window_kernel
from triton_conv.kernels.guard.recompute import recompute

MOST_REACH = 128  # rows that the filter may span
# The window is unrolled, and its compile time grows with the square of these two.
MOST_COLUMN = 64  # rows of input that a strip steps over
MOST_UNROLLED = 24  # rows of input that one piece of the filter spans
TALL_PLANE = 512
WIDEST_BAND = INPUTS.value - OUTPUTS.value + 1


def strip_rows(problem: Problem, most: int) -> int:
    """A power of two, or 7/8 of one where that takes no more strips, as 28 does for 56 rows.

    The kernel is compiled for each height, so there must be few.
    """
    rows = min(most, next_power_of_2(problem.P), max(MOST_COLUMN // problem.stride[-2], 1))
    shorter = rows - rows // 8
    return shorter if cdiv(problem.P, shorter) == cdiv(problem.P, rows) else rows


def piece_rows(problem: Problem, most_span: int = MOST_UNROLLED) -> int:
    """Rows of the filter at a time, in pieces of nearly equal height."""
    return cdiv(problem.R, cdiv(problem.R, cdiv(most_span, problem.dilation[-2])))


def count_lanes(problem: Problem, rows: int) -> int:
    return math.prod(problem.output_shape[:-2]) * cdiv(problem.P, rows) * problem.Q


def volume_sizes(problem: Problem) -> tuple[int, ...]:
    """(N, D, H, W, Z, P, Q). An image is a volume of one layer."""
    N, H, W, P, Q = sizes_of(problem)
    D, Z = varying(problem.D, problem.output_shape[2]) if problem.rank == 3 else (1, 1)
    return N, D, H, W, Z, P, Q


def volume_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    strides = strides_of(tensor)
    return *strides[:2], *(0,) * (5 - len(strides)), *strides[2:]


def slide_window(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, rows: int, lanes: int, residual: torch.Tensor | None, **options: Any,
) -> None:  # fmt: skip
    # Channels-last lanes are neighbouring channels, whose weights should be neighbours too.
    packed = x.stride(1) == 1 and problem.C > 1
    flat = (1,) * (3 - problem.rank)
    window_kernel[(cdiv(count_lanes(problem, rows), lanes),)](
        x, pack_weight(w.flatten(2, -2)) if packed else w.contiguous(), bias, y, residual,
        volume_strides(x), volume_strides(y), volume_sizes(problem),
        W_STRIDES=(problem.K, 1) if packed else (1, problem.taps),
        C=problem.C, K=problem.K, L=problem.L, R=problem.R, S=problem.S,
        STRIDE=flat + problem.stride, PADDING=(0,) * len(flat) + problem.padding,
        DILATION=flat + problem.dilation, ACTIVATION=in_triton(problem.activation),
        CHANNELS_LAST=packed, INDEX=index_type(x, y, problem),
        COMPENSATED=problem.taps > most_roundings(problem),
        ROWS=rows, BLOCK_LANES=lanes, BLOCK_R=piece_rows(problem), **options,
    )  # fmt: skip


def slide_phases(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, rows: int, lanes: int, residual: torch.Tensor | None, **options: Any,
) -> None:  # fmt: skip
    phases, ones, zeros = problem.phases, (1,) * (3 - problem.rank), (0,) * (3 - problem.rank)
    assert phases
    phases_kernel[(cdiv(count_lanes(problem, rows), lanes),)](
        x, w.contiguous(), bias, y, residual, volume_strides(x), volume_strides(y),
        volume_sizes(problem), zeros + varying(*phases.offsets), ones + varying(*y.shape[2:]),
        C=problem.C, K=phases.K, FILTER=constants(ones + problem.weight_shape[2:]),
        PADDING=zeros + problem.padding, DILATION=ones + problem.dilation,
        PHASES=ones + phases.counts, STRIDE=ones + phases.stride, APART=ones + phases.dilation,
        TOGETHER=phases.together, ACTIVATION=in_triton(problem.activation),
        CHANNELS_LAST=y.stride(1) == 1 and y.shape[1] > 1, INDEX=index_type(x, y, problem),
        ROWS=rows, BLOCK_LANES=lanes, **options,
    )  # fmt: skip


def padded_width(problem: Problem) -> int:
    return (cdiv(problem.Q, OUTPUTS.value) - 1) * OUTPUTS.value + INPUTS.value


def banded_bytes(problem: Problem) -> int:
    """Workspace: the planes, the bands, their peaks, and the marks."""
    halves = problem.N * problem.C * problem.H * padded_width(problem)
    halves += problem.K * problem.R * OUTPUTS.value * INPUTS.value
    peaks = problem.N * problem.C + problem.K
    marks = problem.K * problem.N * problem.P * cdiv(problem.Q, OUTPUTS.value)
    return halves * (4 if has_two_parts(problem) else 2) + 4 * peaks + marks


def count_banded_programs(problem: Problem, rows: int, lanes: int) -> int:
    patches = problem.N * cdiv(problem.P, rows) * cdiv(problem.Q, OUTPUTS.value)
    return problem.K * cdiv(patches, lanes)


def multiply_bands(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, rows: int, lanes: int, **options: int | None,
) -> None:  # fmt: skip
    (N, C, H, W), (K, _, R, S), width = x.shape, w.shape, padded_width(problem)
    scaled, two_parts = x.dtype == torch.float32, has_two_parts(problem)
    dtype = torch.float16 if scaled else x.dtype
    bands = x.new_empty((1 + two_parts, K, R, OUTPUTS.value, INPUTS.value), dtype=dtype)
    planes = x.new_empty((1 + two_parts, N, C, H, width), dtype=dtype)
    w_peaks, x_peaks = (x.new_empty(n, dtype=torch.int32) if scaled else None for n in (K, N * C))
    tiles = cdiv(problem.Q, OUTPUTS.value)
    marks = empty_marks(x, (K, 1, N * problem.P * tiles))

    bands_kernel[(K * R,)](
        w.contiguous(), bands, w_peaks, bands.stride(0) if two_parts else None,
        R=R, S=S, BLOCK_TAPS=next_power_of_2(R * S),
    )  # fmt: skip
    warps = 4 if H < TALL_PLANE else 32  # a plane has one program, however large it is
    planes_kernel[(N * C,)](
        x, planes, x_peaks, planes.stride(0) if two_parts else None,
        strides_of(x), H, W, tiles, C=C, LEFT_PADDING=problem.padding[1],
        ROWS=16 * warps, num_warps=warps,
    )  # fmt: skip
    banded_kernel[(count_banded_programs(problem, rows, lanes),)](
        planes, x_peaks, bands, w_peaks, bias, y, marks, strides_of(y), sizes_of(problem), tiles,
        C=C, K=K, R=R, S=S, TOP_PADDING=problem.padding[0],
        TWO_PARTS=two_parts, ROWS=rows, BLOCK_LANES=lanes, **options,
    )  # fmt: skip
    suspects = Suspects(marks, 1, "check" if scaled else "plain", segmented=True)
    recompute(x, w, bias, y, None, problem, suspects)


def takes_bands(problem: Problem, config: triton.Config) -> bool:
    """The bands are for images, and cannot work in chunks. The window does whatever is left."""
    room = min(problem.workspace_bytes, 2**32)
    return config.kwargs["BANDED"] and problem.rank == 2 and banded_bytes(problem) <= room


def conv2d_depthwise(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config, residual: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `y`. Each group has one input channel."""
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    options: dict[str, Any] = options_of(config)
    if takes_bands(problem, config) and index_type(x, y, problem) == tl.int32:
        launch = functools.partial(multiply_bands, rows=rows, lanes=lanes, **options)
        return then_finish(launch, x, w, bias, y, problem, residual)
    slide: Any = slide_phases if problem.phases else slide_window
    slide(x, w, bias, y, problem, strip_rows(problem, rows), lanes, residual, **options)
