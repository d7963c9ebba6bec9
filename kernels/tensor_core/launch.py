"""Rung 5: tensor-core speed at fp32 accuracy, from operands split once into fp16 parts.

A call is two launches: the split, and the product. The same kernel serves fp16, bf16 and
`precision="tf32"`, with one part in place of two.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from triton_conv.kernels.common.folding import fold_rows
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.output import originals_if_needed, output_of
from triton_conv.kernels.common.split import LONGEST_SUM_INSIDE, Split, has_two_parts
from triton_conv.kernels.common.windows import extents_of, layer_of
from triton_conv.kernels.tensor_core.product import tensor_core_kernel
from triton_conv.kernels.tensor_core.split import run_length, split, split_kernel, stored_channels
from triton_conv.problem import Problem, cdiv

Index = tuple[slice, ...]
MOST_PIXELS = 2**30  # of one launch, which counts them in 32 bits
MOST_SCALED_SUMS = 64  # of a thread, which holds a step's sums beside the running ones


def blocks_for(problem: Problem, config: triton.Config) -> tuple[int, int, int]:
    """The config's blocks. For fp32 tensors a step is one run, and the tile fits the registers."""
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    if problem.dtype == torch.float32:
        pixels = min(pixels, max(MOST_SCALED_SUMS * 32 * config.num_warps // k, 16))
    return pixels, k, run_length(problem, config) or taps


def row_bytes(problem: Problem, config: triton.Config) -> int:
    """Workspace for one row of an image, or one layer of a volume: its parts and their scales."""
    channels, run = stored_channels(problem, config), run_length(problem, config)
    pixels = math.prod(problem.input_shape[3:])
    if not run:
        return pixels * problem.groups * channels * problem.dtype.itemsize
    parts = channels * (4 if has_two_parts(problem) else 2)
    return pixels * problem.groups * (parts + 4 * channels // run)


def chunk_size(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """How many whole images fit the workspace; if none does, how many output rows of one."""
    (H, *row), (P, *output_row) = problem.input_shape[2:], problem.output_shape[2:]
    room = problem.workspace_bytes // row_bytes(problem, config)  # in input rows
    room, most_rows = min(room, MOST_PIXELS // math.prod(row)), MOST_PIXELS // math.prod(output_row)
    if images := min(room // H, most_rows // P):
        return images, P
    return 0, min(P if room >= H else (room - problem.reach[0]) // problem.stride[0] + 1, most_rows)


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
    splitter: triton.KernelInterface = split_kernel,
    product: triton.KernelInterface = tensor_core_kernel,
) -> None:  # fmt: skip
    x_split, *w_split = split(x, None if prepared else w, problem, config, splitter)
    layer = layer_of(problem, stored_channels(problem, config))
    block_pixels, block_k, block_taps = blocks_for(problem, config)
    product[(cdiv(problem.pixels, block_pixels) * layer.groups * cdiv(layer.K, block_k),)](
        *x_split, *(prepared or w_split[0]), extents_of(problem),
        **output_of(y, bias, residual, problem, originals_if_needed(x, w, problem)),
        LAYER=layer, TWO_PARTS=has_two_parts(problem),
        SUM_OUTSIDE=problem.taps > LONGEST_SUM_INSIDE,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k, BLOCK_TAPS=block_taps, **options_of(config),
    )  # fmt: skip
