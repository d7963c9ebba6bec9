"""Rung 8: one channel a group leaves no sum over channels, and no matrix product to speak of.

Either slide a window down each column in registers, or turn the filter into a banded matrix. The
window needs no workspace and takes any stride; the bands are for large filters.
"""

import functools

import torch
import triton
import triton.language as tl

from triton_conv.kernels.depthwise.bands import (
    INPUTS,
    OUTPUTS,
    banded_kernel,
    bands_kernel,
    planes_kernel,
)
from triton_conv.kernels.depthwise.window import window_kernel
from triton_conv.kernels.implicit_gemm import index_type
from triton_conv.kernels.packing import pack_weight
from triton_conv.kernels.relaunch import launch, options_of
from triton_conv.kernels.tensor_core.launch import has_two_parts
from triton_conv.problem import Problem, cdiv, next_power_of_2

MOST_REACH = 128  # rows of the filter: the window's column is unrolled
MOST_COLUMN = 64  # rows of input that a strip may add to the filter's reach
WIDEST_BAND = INPUTS.value - OUTPUTS.value + 1
REDO_ROWS, REDO_LANES = 16, 256  # few programs, since they nearly always return at once


def strip_rows(problem: Problem, most: int) -> int:
    """Strips of equal height: 56 rows under a limit of 32 make two of 28, and nothing is wasted."""
    most = max(min(most, MOST_COLUMN // problem.stride[0]), 1)
    return cdiv(problem.P, cdiv(problem.P, most))


def count_lanes(problem: Problem, rows: int) -> int:
    return problem.N * problem.K * cdiv(problem.P, rows) * problem.Q


def slide_window(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    flag: torch.Tensor | None, problem: Problem, rows: int, lanes: int, **options: int | None,
) -> None:  # fmt: skip
    # Channels-last lanes are neighbouring channels, whose weights should be neighbours too.
    channels_last = x.stride(1) == 1 and problem.C > 1
    packed = channels_last and flag is None
    launch(
        window_kernel, cdiv(count_lanes(problem, rows), lanes),
        (x, pack_weight(w) if packed else w.contiguous(), bias, y, flag),
        (problem.K, 1) if packed else (1, problem.taps),
        x.stride(), y.stride(), (problem.N, problem.H, problem.W, problem.P, problem.Q),
        problem.C, problem.K, problem.R, problem.S,
        problem.stride, problem.padding, problem.dilation,
        channels_last, index_type(x.stride(), y.stride(), problem), rows, lanes, **options,
    )  # fmt: skip


def padded_width(problem: Problem) -> int:
    return (cdiv(problem.Q, OUTPUTS.value) - 1) * OUTPUTS.value + INPUTS.value


@functools.lru_cache
def banded_bytes(problem: Problem) -> int:
    """Workspace: the planes, the bands, their peaks and the flag."""
    halves = problem.N * problem.C * problem.H * padded_width(problem)
    halves += problem.K * problem.R * OUTPUTS.value * INPUTS.value
    return halves * (4 if has_two_parts(problem) else 2) + 4 * (
        problem.N * problem.C + problem.K + 1
    )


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
    flag = x.new_empty(1, dtype=torch.int32)
    w_peaks, x_peaks = (flag.new_empty(K), flag.new_empty(N * C)) if scaled else (None, None)

    launch(
        bands_kernel, K * R, (w.contiguous(), bands, w_peaks, flag),
        bands.stride(0) if two_parts else None, R, S, next_power_of_2(R * S),
    )  # fmt: skip
    launch(
        planes_kernel, N * C, (x, planes, x_peaks),
        planes.stride(0) if two_parts else None, x.stride(), H, W, C, problem.padding[1], width,
    )  # fmt: skip
    launch(
        banded_kernel, count_banded_programs(problem, rows, lanes),
        (planes, x_peaks, bands, w_peaks, bias, y, flag),
        y.stride(), (N, H, problem.P, problem.Q),
        C, K, R, problem.padding[0], width, two_parts, rows, lanes, **options,
    )  # fmt: skip
    slide_window(
        x, w, bias, y, flag, problem, strip_rows(problem, REDO_ROWS), REDO_LANES, num_warps=8
    )


def conv2d_depthwise(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config,
) -> None:
    """Write the convolution into `y`. Each group has one input channel."""
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    # The banded kernels count in 32 bits, and have no chunks: the window takes what is large.
    if (
        config.kwargs["BANDED"]
        and index_type(x.stride(), y.stride(), problem) == tl.int32
        and banded_bytes(problem) <= min(problem.workspace_bytes, 2**32)
    ):
        multiply_bands(x, w, bias, y, problem, rows, lanes, **options_of(config))
    else:
        rows = strip_rows(problem, rows)
        slide_window(x, w, bias, y, None, problem, rows, lanes, **options_of(config))
