"""The transform's matrices: cosines and sines of the frequencies (f + 1/2) / T, for f < T/2."""

import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.fft.halves import halves
from triton_conv.kernels.relaunch import launch
from triton_conv.problem import Pair

PI = tl.constexpr(math.pi)


@triton.jit
def waves_kernel(waves_ptr: tl.tensor, flag_ptr: tl.tensor, T: tl.constexpr) -> None:
    """Write [cos or sin, high or low, position, f] in fp16. As the first launch, clear the flag."""
    position, f = tl.program_id(0), tl.arange(0, T // 2)
    # In float64, because an fp32 angle near 2 pi is itself wrong by 2e-7.
    angle = ((2 * f + 1) * position % (2 * T)).to(tl.float64) * tl.full((), PI / T, tl.float64)
    for which in tl.static_range(2):
        high, low = halves((tl.sin(angle) if which else tl.cos(angle)).to(tl.float32))
        pointers = waves_ptr + which * T * T + position * (T // 2) + f
        tl.store(pointers, high)
        tl.store(pointers + T * T // 2, low)
    tl.store(flag_ptr, 0)


@triton.jit
def load_waves(
    waves_ptr: tl.tensor, position: tl.tensor, f: tl.tensor, T: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The pair of cosines and the pair of sines, shaped as `position` and `f` broadcast."""
    pointers = waves_ptr + position % T * (T // 2) + f  # a position past the tile is never used
    cos = tl.load(pointers), tl.load(pointers + T * T // 2)
    sin = tl.load(pointers + T * T), tl.load(pointers + T * T + T * T // 2)
    return cos, sin


def within_tile(spacing: Pair, T: int) -> Pair:
    """Past T only position 0 is used, and the other positions must not overflow 32 bits."""
    return min(spacing[0], T), min(spacing[1], T)


def make_waves(like: torch.Tensor, T: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The waves, and a cleared flag."""
    waves = like.new_empty(2 * T * T, dtype=torch.float16)
    flag = like.new_empty(1, dtype=torch.int32)
    launch(waves_kernel, T, (waves, flag), T, num_warps=1)
    return waves, flag
