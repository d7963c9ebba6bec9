"""Rung 10: a layer that is bound by memory should touch each byte once.

So the input gets no pass of its own. That suits 1x1 layers above all, and also layers with few
input channels and very small problems, for which a launch costs more than the arithmetic.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
import triton

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.finish import count_shares, in_shares
from triton_conv.kernels.common.indices import index_type
from triton_conv.kernels.common.launching import Varying, constants, in_units, options_of
from triton_conv.kernels.common.rounding import is_too_long_inside
from triton_conv.kernels.common.split import has_two_parts, lies_ready
from triton_conv.kernels.common.windows import extents_of, layer_of
from triton_conv.kernels.pointwise.product import pack_kernel, pointwise_kernel

PACK_BLOCK = 512
MOST_UNROLLED_STEPS = 5


def is_one_by_one(problem: Problem) -> bool:
    """Whether each output pixel reads the input pixel at its own place, and no other."""
    return max(*problem.weight_shape[2:], *problem.stride) == 1 and not problem.padded


def pixel_run(problem: Problem) -> int:
    """How many pixels of a 1x1 layer one load can take, if its tensors are contiguous."""
    if not is_one_by_one(problem) or problem.phases or problem.layout != "nchw":
        return 1
    run = math.gcd(math.prod(problem.input_shape[2:]), 16 // problem.dtype.itemsize)
    return run if run >= 4 else 1


def tile_for(problem: Problem, config: triton.Config) -> tuple[int, int, int]:
    """The config's blocks, but none wider than the layer."""
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    k = min(k, max(next_power_of_2(problem.K // problem.groups), 8))
    return pixels, k, min(taps, max(next_power_of_2(problem.taps), 16))


def pack_taps(w: torch.Tensor, problem: Problem, config: triton.Config) -> list[torch.Tensor]:
    """The weight with its channels fastest, and rounded or split, unless the product does that."""
    dense = w.is_contiguous() or lies_ready(w, w.shape[1])
    ready = w.dtype != torch.float32 and lies_ready(w, w.shape[1])
    if ready or (dense and not config.kwargs["PACKED"]):
        return []
    packed = w.new_empty((1 + has_two_parts(problem), w.numel()))
    pack_kernel[(cdiv(w.numel(), PACK_BLOCK),)](
        w, packed, STRIDES=constants(w.stride()), FILTER=constants(w.shape[2:]),
        C=w.shape[1], COUNT=w.numel(), TWO_PARTS=has_two_parts(problem), BLOCK=PACK_BLOCK,
    )  # fmt: skip
    return [packed]


def conv2d_pointwise(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config,
    prepared: Sequence[torch.Tensor] | None = None, residual: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Write the convolution into `y`. `prepared` is the result of `pack_taps`."""
    packed = prepared or pack_taps(w, problem, config)
    run = pixel_run(problem) if x.is_contiguous() and y.is_contiguous() else 1
    if run > 1:  # see each image as one row, so that runs of pixels go on past the end of a row
        ones = (1,) * (problem.rank - 1)
        x, y = (tensor.view(*tensor.shape[:2], *ones, -1) for tensor in (x, y))
        residual = None if residual is None else residual.view(y.shape)
        problem = dataclasses.replace(problem, D=1, H=1, W=x.shape[-1])

    layer, (units, multiples) = layer_of(problem, w.shape[1]), in_units(x, run)
    (N, input_size, (*rows, row)), runs = extents_of(problem), (*[1] * (problem.rank - 1), run)
    block_pixels, block_k, block_taps = tile_for(problem, config)
    steps = cdiv(problem.taps, block_taps)
    shares = count_shares(steps, problem, config)
    programs = cdiv(problem.pixels, block_pixels) * layer.groups * cdiv(layer.K, block_k)
    # In an unrolled loop, the place of each tap is worked out at compile time.
    unroll = layer.C % block_taps and shares == 1 and steps <= MOST_UNROLLED_STEPS
    product = functools.partial(
        pointwise_kernel[programs, shares], x, packed[0] if packed else w,
        units, (N, input_size, (*rows, Varying(row // run))), X_MULTIPLES=multiples, RUNS=runs,
        LAYER=layer, TWO_PARTS=has_two_parts(problem),
        SUM_OUTSIDE=is_too_long_inside(problem), PACKED=bool(packed),
        CHANNELS_FASTEST=bool(packed) or lies_ready(w, layer.C),
        STEPS=steps // shares, UNROLL=steps if unroll else None, INDEX=index_type(x, y, problem),
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k, BLOCK_TAPS=block_taps, **options_of(config),
    )  # fmt: skip
    in_shares(product, shares, block_k, x, w, bias, y, residual, problem, run=run)
