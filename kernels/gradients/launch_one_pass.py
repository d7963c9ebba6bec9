"""The launchers of `one_pass_kernel`: on the tensor cores, and as the direct sum."""

import dataclasses

import torch
import triton

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.indices import index_type
from triton_conv.kernels.common.launching import (
    Varying,
    count_multiprocessors,
    in_units,
    loop_bound,
    options_of,
)
from triton_conv.kernels.common.split import has_two_parts
from triton_conv.kernels.common.windows import extents_of, layer_of
from triton_conv.kernels.gradients import shares as sums
from triton_conv.kernels.gradients.one_pass import one_pass_kernel
from triton_conv.kernels.guard.weight_gradient import guard_gradient
from triton_conv.kernels.pointwise.launch import pixel_run

Tensor = torch.Tensor
DIRECT = triton.Config(
    {"BLOCK_PIXELS": 16, "BLOCK_K": 64, "BLOCK_TAPS": 128, "PROGRAMS": 4}, num_warps=8, num_stages=2
)


def tile_for(problem: Problem, config: triton.Config) -> tuple[int, int, int]:
    """The config's blocks, but none wider than the layer."""
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    k = min(k, max(next_power_of_2(problem.K // problem.groups), 16))
    return pixels, k, min(taps, max(next_power_of_2(problem.taps), 16))


def count_tiles(problem: Problem, config: triton.Config) -> int:
    return sums.count_tiles(problem, problem.C // problem.groups, *tile_for(problem, config)[1:])


def sum_shares(
    x: Tensor, dy: Tensor, shares: Tensor, bias_shares: Tensor | None, count: int,
    problem: Problem, config: triton.Config, products: int,
) -> None:  # fmt: skip
    run = pixel_run(problem) if products and x.is_contiguous() and dy.is_contiguous() else 1
    if run > 1:  # see each image as one row, so that runs of pixels go on past the end of a row
        x, dy = (it.view(*it.shape[:2], *(1,) * (problem.rank - 1), -1) for it in (x, dy))
        problem = dataclasses.replace(problem, D=1, H=1, W=x.shape[-1])
    (x_units, x_multiples), (dy_units, dy_multiples) = in_units(x, run), in_units(dy, run)
    N, input_size, (*rows, row) = extents_of(problem)
    extents = N, input_size, (*rows, Varying(row // run))
    block_pixels, block_k, block_taps = tile_for(problem, config)
    one_pass_kernel[(count * count_tiles(problem, config),)](
        x, dy, shares, bias_shares, x_units, dy_units, extents,
        loop_bound(cdiv(problem.pixels, count * block_pixels)),
        X_MULTIPLES=x_multiples, DY_MULTIPLES=dy_multiples, RUNS=(*[1] * len(rows), run),
        LAYER=layer_of(problem, problem.C // problem.groups), PRODUCTS=products,
        INDEX=index_type(x, dy, problem),
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k, BLOCK_TAPS=block_taps, **options_of(config),
    )  # fmt: skip


def sum_and_add(
    x: Tensor, dy: Tensor, dw: Tensor, db: Tensor | None, problem: Problem, config: triton.Config,
    products: int,
) -> None:  # fmt: skip
    programs = config.kwargs["PROGRAMS"] * count_multiprocessors(x.device)
    fewest = sums.fewest_shares(problem) if products else 1
    count = sums.count_shares(problem, count_tiles(problem, config), programs, fewest)
    shares = sums.empty_shares(dw, count)
    bias_shares = None if db is None else db.new_empty((count, problem.K), dtype=torch.float32)
    sum_shares(x, dy, shares, bias_shares, count, problem, config, products)
    sums.add_shares(shares, dw, bias_shares, db)


def weight_gradient_pointwise(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    sum_and_add(x, dy, dw, db, problem, config, products=3 if has_two_parts(problem) else 1)
    if problem.dtype == torch.float32:  # an inf cannot be split or rounded, and makes NaN
        guard_gradient(x, dy, dw, problem)


def weight_gradient_direct(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    """For fp32, with no tensor cores."""
    sum_and_add(x, dy, dw, db, problem, config, products=0)
