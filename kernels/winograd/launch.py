"""Winograd's F(4x4, 3x3): 36 products for 16 outputs of a 3x3 filter, where a direct sum has 144.

Transform the weight and the input's tiles, multiply at each frequency, transform back.

Rounding errors are relative to a whole tile, not to each output: a small output that shares a tile
with a huge input is less precise than a direct sum would make it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from triton_conv.kernels.common.split import Split
from triton_conv.kernels.winograd.forward import transform_filters, transform_tiles
from triton_conv.kernels.winograd.inverse import write_tiles
from triton_conv.kernels.winograd.product import multiply_frequencies
from triton_conv.kernels.winograd.tiling import tile_chunks
from triton_conv.problem import Problem


def conv2d_winograd(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config,
    prepared: Sequence[Any] | None = None, levels: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `y`. `prepared` is the result of `transform_filters`.

    `levels`, if given, is [tiles, K], and receives the sizes that the errors are relative to.
    """
    filters = Split(*prepared) if prepared else transform_filters(w, problem, config)
    for tiles in tile_chunks(problem, config):
        inputs = transform_tiles(x, tiles, problem, config)
        products = multiply_frequencies(inputs, filters, problem, config)
        write_tiles(products, levels, x, w, bias, y, tiles, problem)
        del inputs, products  # free each chunk's workspace before the next asks for its own
