"""The rungs as `auto` runs them, where a rung alone could break the promise of docs/accuracy.md.

A transform records the size of its operands. Those give its error floors, every output is checked
against its floor, and the outputs that fall short are recomputed.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.marks import Statistics
from triton_conv.kernels.common.workarounds import zeros
from triton_conv.kernels.fft.forward import gains_shape
from triton_conv.kernels.fft.launch import conv2d_fft
from triton_conv.kernels.fft.tiling import MOST_KEPT, cut_tiles
from triton_conv.kernels.fft.wgrad import wgrad_fft
from triton_conv.kernels.guard.check import check
from triton_conv.kernels.guard.floors import floor_or_inf, over_channels
from triton_conv.kernels.guard.recompute import recompute
from triton_conv.kernels.guard.wgrad import Floors
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm
from triton_conv.kernels.winograd.launch import conv2d_winograd
from triton_conv.kernels.winograd.tiling import count_tiles

Tensor = torch.Tensor
FFT_FACTOR, WINOGRAD_FACTOR = tl.constexpr(0.2), 0.6  # of the error floors: see floors.py
KEPT = tl.constexpr(MOST_KEPT)


def empty_statistics(x: Tensor, tiles: int, problem: Problem, gains: Tensor) -> Statistics:
    return Statistics(x.new_empty((tiles, problem.C)), gains, x.new_empty((tiles, problem.K)))


def fft_with_statistics(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Tensor] = (),
) -> Statistics:  # fmt: skip
    T = config.kwargs["T"]
    gains = prepared[-1] if prepared else w.new_empty(gains_shape(problem, T))
    statistics = empty_statistics(x, cut_tiles(problem, T).total, problem, gains)
    conv2d_fft(x, w, out, problem, config, prepared, statistics)
    return over_channels(statistics, problem.groups)


def conv2d_fft_guarded(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Tensor] = (),
) -> None:  # fmt: skip
    statistics = fft_with_statistics(x, w, out, problem, config, prepared)
    kept = cut_tiles(problem, config.kwargs["T"]).kept
    suspects = check(x, w, problem, kept, FFT_FACTOR.value, statistics)
    recompute(x, w, out, problem, suspects)


@triton.jit
def fft_gradient_floors(
    statistics: Statistics, group: tl.tensor, k: tl.tensor, c: tl.tensor, pixels: tl.tensor,
    SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the error floors of `dw`. The transform's images were x's channels, its filters dy's.

    An image's outputs are the filter's taps. They are several tiles only if the filter is long.
    """
    DOWN: tl.constexpr = (SHAPE.filter[0] + KEPT - 1) // KEPT
    TILES: tl.constexpr = DOWN * ((SHAPE.filter[1] + KEPT - 1) // KEPT)
    gain = tl.load(statistics.gains + group * SHAPE.K + k)
    floor = zeros(LOOP.rows, LOOP.columns)
    for i in tl.static_range(TILES):
        tile = (c.to(tl.int64) * TILES + i) * SHAPE.groups + group
        floor = tl.maximum(floor, floor_or_inf(tl.load(statistics.sizes + tile), gain))
        floor = tl.maximum(floor, tl.load(statistics.levels + tile * SHAPE.K + k))
    return floor * FFT_FACTOR


def wgrad_fft_guarded(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config
) -> None:
    def convolve(*arguments: Any) -> Floors:
        return Floors(fft_with_statistics(*arguments), fft_gradient_floors, tl.constexpr(True))

    wgrad_fft(x, dy, dw, problem, config, convolve)


def conv2d_winograd_guarded(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config,
    prepared: Sequence[Tensor] = (),
) -> None:  # fmt: skip
    gains = prepared[-1] if prepared else w.new_empty((problem.K, problem.C, 1))
    statistics = empty_statistics(x, count_tiles(problem), problem, gains)
    conv2d_winograd(x, w, out, problem, config, prepared, statistics)
    suspects = check(x, w, problem, (4, 4), WINOGRAD_FACTOR, over_channels(statistics, 1))
    recompute(x, w, out, problem, suspects)


def implicit_gemm_guarded(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config
) -> None:
    """Run `implicit_gemm` if its chain of additions is short enough, or else the guard's sum."""
    if problem.reduction > problem.format.most_roundings:
        return recompute(x, w, out, problem)
    conv2d_implicit_gemm(x, w, out, problem, config)
