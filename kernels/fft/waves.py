"""The transform's matrices: cosines and sines of the frequencies (f + 1/2) / T, for f < T/2."""

import functools
import math

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Pair


@functools.cache
def wave_table(T: int, device: torch.device) -> torch.Tensor:
    """[cos or sin, high or low, position, f] in fp16. It depends on no data, so it is made once."""
    # In float64, because an fp32 angle near 2 pi is itself wrong by 2e-7.
    position = torch.arange(T, dtype=torch.float64, device="cpu")
    angle = position[:, None] * (2 * position[: T // 2] + 1) % (2 * T) * (math.pi / T)
    waves = torch.stack([angle.cos(), angle.sin()]).float()
    return torch.stack([waves.half(), (waves - waves.half()).half()], dim=1).to(device)


@triton.jit
def load_waves(
    waves_ptr: tl.tensor, position: tl.tensor, f: tl.tensor, T: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The pair of cosines and the pair of sines, shaped as `position` and `f` broadcast."""
    pointers = waves_ptr + position % T * (T // 2) + f  # a position past the tile is never used
    cos = tl.load(pointers), tl.load(pointers + T * T // 2)
    sin = tl.load(pointers + T * T), tl.load(pointers + T * T + T * T // 2)
    return cos, sin


@triton.jit
def load_stacked_waves(waves_ptr: tl.tensor, position: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """One pair of [T, positions]: the cosines of all the frequencies, with the sines below them."""
    row = tl.arange(0, T)[:, None]
    pointers = waves_ptr + row // (T // 2) * (T * T) + position % T * (T // 2) + row % (T // 2)
    return tl.load(pointers), tl.load(pointers + T * T // 2)


def within_tile(spacing: Pair, T: int) -> Pair:
    """Past T only position 0 is used, and the other positions must not overflow 32 bits."""
    return min(spacing[0], T), min(spacing[1], T)
