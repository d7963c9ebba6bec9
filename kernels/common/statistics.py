"""What a transform notes of its operands, from which guard/floors.py finds its error floor."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Statistics(NamedTuple):
    sizes: torch.Tensor  # [tiles, channels] of the input
    gains: torch.Tensor  # [output channels, inputs of a group, parts]. The largest part counts
    levels: torch.Tensor  # [tiles, output channels]: about the size of a tile's outputs


@triton.jit
def size_from(mean: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """A size for values whose magnitudes have this mean and this maximum. It keeps a NaN.

    It is never below their root mean square, and needs no squares, which could leave fp32's range.
    It is also well above that for a lone spike, whose errors gather in its own row and column.
    """
    return mean + tl.where(amax < 2.0**-120, amax, amax * 0.25)  # which must not round to zero
