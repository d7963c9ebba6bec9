"""Rung 6: do less arithmetic. Overlap-save FFT convolution, each transform a `tl.dot`.

Transform the weight and the input's tiles, multiply at each frequency, transform back.

Rounding errors are relative to a whole tile, not to each output: a small output that shares a tile
with a huge input is less precise than a direct sum would make it.
"""

from collections.abc import Iterator, Sequence

import torch
import triton

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.fallback import originals_of
from triton_conv.kernels.common.statistics import Statistics
from triton_conv.kernels.fft.forward import gains_shape, input_spectrum, weight_spectrum
from triton_conv.kernels.fft.inverse import write_output
from triton_conv.kernels.fft.product import multiply
from triton_conv.kernels.fft.spectrum import input_channels
from triton_conv.kernels.fft.tiling import Chunk, choose_chunk, cut_tiles


def channel_slices(problem: Problem, chunk: Chunk) -> Iterator[tuple[int, slice, slice]]:
    """Whole groups, or a part of one: their number, their input and their output channels."""
    C, K = problem.C // problem.groups, problem.K // problem.groups
    for first in range(0, problem.groups, chunk.groups):
        end = min(first + chunk.groups, problem.groups)
        for k in range(first * K, end * K, chunk.groups * chunk.K):
            outputs = slice(k, min(k + chunk.groups * chunk.K, end * K))
            yield end - first, slice(first * C, end * C), outputs


def transform_weight(
    w: torch.Tensor, problem: Problem, config: triton.Config
) -> list[torch.Tensor]:
    """The weight's spectrum, one piece for each of `channel_slices`, and last its gains."""
    T = config.kwargs["T"]
    slices, gains = (
        channel_slices(problem, choose_chunk(problem, T)),
        w.new_empty(gains_shape(problem, T)),
    )
    return [*(weight_spectrum(w[some], problem, T, gains[some]) for _, _, some in slices), gains]


def conv2d_fft(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config,
    prepared: Sequence[torch.Tensor] | None = None,
    statistics: Statistics | None = None,
) -> None:
    """Write the convolution into `y`. `prepared` is the result of `transform_weight`.

    The guard passes `statistics` to be filled in. It then also sees to inf and NaN.
    """
    T = config.kwargs["T"]
    tiling, chunk = cut_tiles(problem, T), choose_chunk(problem, T)
    C = input_channels(problem.C // problem.groups, problem)

    for piece, (groups, inputs, outputs) in enumerate(channel_slices(problem, chunk)):
        some_w = w[outputs]  # the other views can wait until the GPU has work
        gains = statistics.gains[outputs] if statistics else None
        w_spectrum = prepared[piece] if prepared else weight_spectrum(some_w, problem, T, gains)
        some_x, some_y = x[:, inputs], y[:, outputs]
        some_bias, K = None if bias is None else bias[outputs], len(some_w) // groups
        sizes = statistics.sizes[:, inputs] if statistics else None
        levels = statistics.levels[:, outputs] if statistics else None
        for first in range(0, tiling.total, chunk.tiles):
            tiles = range(first, min(first + chunk.tiles, tiling.total))
            spectrum = input_spectrum(some_x, problem, tiling, tiles, sizes)
            spectrum = multiply(spectrum, w_spectrum, len(tiles), groups, K, C, config)
            originals = None if statistics else originals_of(some_x, some_w, problem)
            write_output(spectrum, originals, some_bias, some_y, problem, tiling, tiles, levels)
            del spectrum  # free each chunk's workspace before the next asks for its own
        del w_spectrum
