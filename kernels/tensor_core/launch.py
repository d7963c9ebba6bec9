"""Rung 5: tensor-core speed at fp32 accuracy, from operands split once into fp16 parts.

A call launches the split, the product, and a recomputation that usually finds nothing to do. The
same product serves fp16, bf16 and `precision="tf32"`, with one part in place of two.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.finish import in_shares
from triton_conv.kernels.common.folding import fold_rows
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.rounding import is_too_long_inside, most_iterations
from triton_conv.kernels.common.split import Split, has_two_parts
from triton_conv.kernels.common.suspects import marks_shape, may_spoil
from triton_conv.kernels.common.windows import extents_of, layer_of
from triton_conv.kernels.tensor_core.product import tensor_core_kernel
from triton_conv.kernels.tensor_core.split import run_length, split, stored_channels

Index = tuple[slice, ...]
MOST_PIXELS = 2**30  # of one launch, which counts them in 32 bits
MOST_SCALED_SUMS = 64  # of a thread, which holds a step's sums beside the running ones


def blocks_for(problem: Problem, config: triton.Config) -> tuple[int, int, int]:
    """The config's blocks. For fp32 tensors a step is one run, and the tile fits the registers."""
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    if problem.dtype == torch.float32:
        pixels = min(pixels, max(MOST_SCALED_SUMS * 32 * config.num_warps // k, 16))
    return pixels, k, run_length(problem, config) or taps


def cut_reduction(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """The split-K slices and the iterations of each. Only a very long sum needs more than one."""
    block_taps = blocks_for(problem, config)[2]
    steps = cdiv(stored_channels(problem, config) * math.prod(problem.weight_shape[2:]), block_taps)
    shares = cdiv(steps, most_iterations(problem, block_taps))
    return shares, cdiv(steps, shares)


def row_bytes(problem: Problem, config: triton.Config) -> int:
    """Workspace for one row of an image, or one layer of a volume: its parts and their scales."""
    channels, run = stored_channels(problem, config), run_length(problem, config)
    pixels = math.prod(problem.input_shape[3:])
    if not run:
        return pixels * problem.groups * channels * problem.dtype.itemsize
    parts = channels * (4 if has_two_parts(problem) else 2)
    return pixels * problem.groups * (parts + 4 * channels // run)


def output_row_bytes(problem: Problem, config: triton.Config) -> int:
    """Workspace for one row of the output: its marks, and its sums if there are split-K slices."""
    shares = cut_reduction(problem, config)[0]
    marks = marks_shape(problem, config.kwargs["BLOCK_K"])[0] * may_spoil(problem)
    return math.prod(problem.output_shape[3:]) * shares * (marks + 4 * problem.K * (shares > 1))


def chunk_size(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """How many whole images fit the workspace; if none does, how many output rows of one."""
    (H, *row), (P, *output_row) = problem.input_shape[2:], problem.output_shape[2:]
    room, stride, reach = problem.workspace_bytes, problem.stride[0], problem.reach[0]
    reading, writing = row_bytes(problem, config), output_row_bytes(problem, config)
    most_inputs, most_outputs = (MOST_PIXELS // math.prod(it) for it in (row, output_row))
    if images := min(room // (H * reading + P * writing), most_inputs // H, most_outputs // P):
        return images, P
    # A band of p output rows reads (p - 1) * stride + reach rows, or else the whole image.
    rows = (room - (reach - stride) * reading) // (stride * reading + writing)
    if room > H * reading:
        rows = max(rows, (room - H * reading) // max(writing, 1))
    if most_inputs < H:
        rows = min(rows, (most_inputs - reach) // stride + 1)
    return 0, min(rows, most_outputs, P)


def split_weight(w: torch.Tensor, problem: Problem, config: triton.Config) -> Split:
    return split(None, *fold_rows(w, problem, config), config)[0]


def pieces(problem: Problem, config: triton.Config) -> Iterator[tuple[Index, Index, Problem]]:
    """The problem in pieces that fit the workspace: each one's part of x and of y, and itself."""
    (images, rows), everything = chunk_size(problem, config), slice(None)
    if images >= problem.N:
        yield (slice(0, problem.N),), (everything,), problem
        return

    (H, P), stride = (problem.input_shape[2], problem.output_shape[2]), problem.stride[0]
    images, rows = max(images, 1), max(rows, 1)
    for n in range(0, problem.N, images):
        batch = slice(n, min(n + images, problem.N))
        for p in range(0, P, rows):
            # The input rows under this band; at least one, even if it lies in the padding.
            top = p * stride - problem.padding[0]
            end = top + (min(rows, P - p) - 1) * stride + problem.reach[0]
            start = min(max(top, 0), H - 1)
            stop = min(max(end, start + 1), H)
            height: dict[str, Any] = {"H" if problem.rank == 2 else "D": stop - start}
            band = dataclasses.replace(
                problem, N=batch.stop - n, padding=(start - top, *problem.padding[1:]),
                padding_end=(end - stop, *problem.padding_end[1:]),
                phases=problem.phases and problem.phases.from_row(p), **height,
            )  # fmt: skip
            outputs = everything if problem.phases else slice(p, p + rows)
            yield (batch, everything, slice(start, stop)), (batch, everything, outputs), band


def piece_by_piece(
    multiply: Callable[..., None],
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor | None] | None, residual: torch.Tensor | None,
) -> None:  # fmt: skip
    w, problem = fold_rows(w, problem, config)
    if chunk_size(problem, config)[0] < problem.N:  # several pieces share one split of the weight
        prepared = prepared or split(None, w, problem, config)[0]
    for inputs, outputs, piece in pieces(problem, config):
        some = None if residual is None else residual[outputs]
        multiply(x[inputs], w, bias, y[outputs], some, piece, config, prepared)


def conv2d_tensor_core(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor | None] | None = None, residual: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `y`. `prepared` is the result of `split_weight`."""
    piece_by_piece(split_and_multiply, x, w, bias, y, problem, config, prepared, residual)


def split_and_multiply(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor | None] | None,
) -> None:  # fmt: skip
    x_split, *w_split = split(x, None if prepared else w, problem, config)
    w_parts, w_scales = prepared or w_split[0]
    layer = layer_of(problem, stored_channels(problem, config))
    block_pixels, block_k, block_taps = blocks_for(problem, config)
    shares, steps = cut_reduction(problem, config)
    tiles = cdiv(problem.pixels, block_pixels) * layer.groups * cdiv(layer.K, block_k)
    product = functools.partial(
        tensor_core_kernel[tiles, shares], *x_split, w_parts, w_scales, extents_of(problem),
        LAYER=layer, TWO_PARTS=has_two_parts(problem), SUM_OUTSIDE=is_too_long_inside(problem),
        SHARES=shares, STEPS=steps,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k, BLOCK_TAPS=block_taps, **options_of(config),
    )  # fmt: skip
    in_shares(product, shares, block_k, x, w, bias, y, residual, problem, w_scales)
