"""wgrad of a large filter, as a forward convolution on the `fft` rung.

    dw[k, c, r, s] = sum over n, p, q of x[n, c, p + r, q + s] * dy[n, k, p, q]

That is a convolution in which dy is the weight, the images are the channels, and stride and
dilation have changed places. Its filter is as large as the output, so dy is cut into tiles, which
become further channels.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
import triton

from triton_conv.core.problem import Pair, Problem
from triton_conv.kernels.common.args import Varying
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.wgrad import in_chunks_of_images
from triton_conv.kernels.fft.launch import conv2d_fft
from triton_conv.kernels.fft.tiling import cut_tiles
from triton_conv.kernels.guard.wgrad import Floors, guard_wgrad


def swapped(problem: Problem, T: int) -> Problem:
    """Return the forward problem, for tiles of T x T. Its output is [C, K, R, S]."""
    tiling = cut_tiles(problem, T)
    H, W = ((tiling.kept[i] - 1) * problem.stride[i] + problem.reach[i] for i in (0, 1))
    return dataclasses.replace(
        problem, N=problem.C // problem.groups, C=Varying(problem.groups * tiling.total),
        H=H, W=W, R=tiling.kept[0], S=tiling.kept[1],
        stride=problem.dilation, dilation=problem.stride,
        padding=(0, 0), padding_end=(0, 0), layout="nchw", pass_="forward",
        workspace_bytes=problem.workspace_bytes // 2,  # the other half holds the tiles
    )  # fmt: skip


def images_whose_tiles_fit(problem: Problem, T: int) -> int:
    """Return how many images fit the workspace, once they are padded and cut into tiles."""
    rows, columns = cut_tiles(problem, T).grid
    each = 2 * 4 * rows * columns * T * T * (problem.C + problem.K)
    return min(problem.workspace_bytes // 2 // each, problem.N)


def framed(x: torch.Tensor, corner: Pair, size: Pair) -> torch.Tensor:
    """Return images of this size that hold `x` from `corner` on, as far as it fits, and zeros."""
    frame = x.new_zeros((*x.shape[:2], *size))
    inside = frame[:, :, corner[0] : corner[0] + x.shape[2], corner[1] : corner[1] + x.shape[3]]
    inside.copy_(x[:, :, : inside.shape[2], : inside.shape[3]])
    return frame


def wgrad_fft(
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config,
    convolve: Callable[..., Floors | None] = conv2d_fft,
) -> None:  # fmt: skip
    """Write `dw`, with a config of `fft`. Under the guard, `convolve` returns its error floors."""
    images = images_whose_tiles_fit(problem, config.kwargs["T"])
    launch = functools.partial(correlate_tiles, convolve)
    in_chunks_of_images(launch, images, x, dy, dw, problem, config)


def correlate_tiles(
    convolve: Callable[..., Floors | None],
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    inner, grid = swapped(problem, T := config.kwargs["T"]), cut_tiles(problem, T).grid
    step = inner.R * problem.stride[0], inner.S * problem.stride[1]
    size = (grid[0] - 1) * step[0] + inner.H, (grid[1] - 1) * step[1] + inner.W

    tiles = framed(x, problem.padding, size).unfold(2, inner.H, step[0]).unfold(3, inner.W, step[1])
    tiles = tiles.unflatten(1, (problem.groups, -1))  # [N, groups, C, i, j, H, W]
    tiles = tiles.permute(2, 1, 0, 3, 4, 5, 6).reshape(inner.input_shape)

    filters = framed(dy, (0, 0), (grid[0] * inner.R, grid[1] * inner.S))
    filters = filters.unfold(2, inner.R, inner.R).unfold(3, inner.S, inner.S)  # [N, K, i, j, R, S]
    filters = filters.transpose(0, 1).reshape(inner.weight_shape)

    floors = convolve(tiles, filters, Output(dw.transpose(0, 1)), inner, config)
    # Even with no floors: the zeros that fill the last tiles turn an inf into NaN in taps that it
    # does not reach.
    guard_wgrad(x, dy, dw, problem, floors)
