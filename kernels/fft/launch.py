"""Rung 6: do less arithmetic. Overlap-save FFT convolution, each transform a `tl.dot`.

Transform the weight and the input's tiles, multiply at each frequency, transform back.

Rounding errors are relative to a whole tile, not to each output: a small output that shares a tile
with a huge input is less precise than a direct sum would make it.
"""

import math
from collections.abc import Iterator

import torch
import triton

from triton_conv.kernels.fft import tiling
from triton_conv.kernels.fft.product import product_kernel
from triton_conv.kernels.fft.transforms import forward_kernel, inverse_kernel
from triton_conv.kernels.fft.waves import waves_kernel
from triton_conv.kernels.implicit_gemm import redo_if_flagged
from triton_conv.kernels.relaunch import launch, options_of
from triton_conv.problem import Problem, cdiv, next_power_of_2

# By tile size: (planes, block, warps, register cap). Four planes fill a 32-byte sector of memory.
FORWARD = {32: (4, 16, 4, None), 64: (4, 32, 8, 128), 128: (1, 16, 4, None)}
INVERSE = {32: (4, 32, 4, None), 64: (4, 64, 8, 128), 128: (1, 32, 4, None)}


def make_waves(like: torch.Tensor, T: int) -> tuple[torch.Tensor, torch.Tensor]:
    waves, flag = (
        like.new_empty(2 * T * T, dtype=torch.float16),
        like.new_empty(1, dtype=torch.int32),
    )
    launch(waves_kernel, T, (waves, flag), T, num_warps=1)
    return waves, flag


def empty_spectrum(like: torch.Tensor, planes: int, T: int) -> torch.Tensor:
    return like.new_empty(T * T // 2, tiling.padded_planes(planes), 2)


def forward(
    source: torch.Tensor, waves: torch.Tensor, T: int, tiles: range, grid: tuple[int, int],
    step: tuple[int, int], padding: tuple[int, int], spacing: tuple[int, int], size: tuple[int, int],
) -> torch.Tensor:  # fmt: skip
    """The spectrum of some tiles of [images, C, H, W]; see `forward_kernel` for the geometry."""
    _, C, H, W = source.shape
    planes, (together, block, warps, registers) = len(tiles) * C, FORWARD[T]
    spectrum = empty_spectrum(source, planes, T)
    launch(
        forward_kernel, cdiv(planes, together), (source, spectrum, waves),
        source.stride(), H, W, C, grid, tiles.start, planes, step, padding, spacing, *size,
        T, together, block, 1, 1, num_warps=warps, maxnreg=registers,
    )  # fmt: skip
    return spectrum


def weight_spectrum(w: torch.Tensor, waves: torch.Tensor, problem: Problem, T: int) -> torch.Tensor:
    """A weight is K images of one tile each. Only the filter is read, not the zeros around it."""
    size = max(next_power_of_2(problem.R), 16), max(next_power_of_2(problem.S), 16)
    return forward(w, waves, T, range(w.shape[0]), (1, 1), (0, 0), (0, 0), problem.dilation, size)


def channel_slices(problem: Problem, chunk: tiling.Chunk) -> Iterator[tuple[int, slice, slice]]:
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
    """The weight's spectrum, one piece for each of `channel_slices`."""
    T = config.kwargs["T"]
    waves, _ = make_waves(w, T)
    slices = channel_slices(problem, tiling.chunk(problem, T))
    return [weight_spectrum(w[outputs], waves, problem, T) for _, _, outputs in slices]


def convolve_tiles(
    x: torch.Tensor, w_spectrum: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    waves: torch.Tensor, flag: torch.Tensor, groups: int, tiles: range,
    problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    T, blocks = (
        config.kwargs["T"],
        [config.kwargs[f"BLOCK_{axis}"] for axis in ("F", "TILES", "K", "C")],
    )
    layout = tiling.tile(problem, T)
    step = layout.kept[0] * problem.stride[0], layout.kept[1] * problem.stride[1]
    x_spectrum = forward(x, waves, T, tiles, layout.grid, step, problem.padding, (1, 1), (T, T))

    C, K, planes = x.shape[1] // groups, y.shape[1] // groups, len(tiles) * y.shape[1]
    y_spectrum = empty_spectrum(x, planes, T)
    programs = groups * math.prod(map(cdiv, (layout.frequencies, len(tiles), K), blocks))
    launch(
        product_kernel, programs, (x_spectrum, w_spectrum, y_spectrum),
        len(tiles), groups, K, C, *blocks, **options_of(config),
    )  # fmt: skip

    together, block, warps, registers = INVERSE[T]
    rows, columns = (max(next_power_of_2(kept), 16) for kept in layout.kept)
    launch(
        inverse_kernel, cdiv(planes, together), (y_spectrum, bias, y, waves, flag),
        y.stride(), problem.P, problem.Q, groups * K, layout.grid, tiles.start, planes,
        layout.kept, problem.stride, columns, T, together, min(block, rows), 1, 1,
        num_warps=warps, maxnreg=registers,
    )  # fmt: skip


def conv2d_fft(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config,
    prepared: list[torch.Tensor] | None = None,
) -> None:
    """Write the convolution into `y`. `prepared` is the result of `transform_weight`."""
    T = config.kwargs["T"]
    all_tiles, chunk = range(tiling.tile(problem, T).count), tiling.chunk(problem, T)
    waves, flag = make_waves(x, T)

    for piece, (groups, inputs, outputs) in enumerate(channel_slices(problem, chunk)):
        w_spectrum = prepared[piece] if prepared else weight_spectrum(w[outputs], waves, problem, T)
        for first in all_tiles[:: chunk.tiles]:
            convolve_tiles(
                x[:, inputs], w_spectrum, None if bias is None else bias[outputs], y[:, outputs],
                waves, flag, groups, all_tiles[first : first + chunk.tiles], problem, config,
            )  # fmt: skip
        del w_spectrum  # before the next piece is allocated

    redo_if_flagged(x, w, bias, y, problem, flag)
