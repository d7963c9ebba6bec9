"""The epilogue as a launch of its own, for sums that were stored unfinished.

That happens in split-K, where several programs each sum a *share* of a tile's taps, and after a
rung that has no epilogue. The shares are added in a fixed order, so the result is deterministic.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.fallback import originals_of
from triton_conv.kernels.common.indices import offset_of, times, unravel
from triton_conv.kernels.common.launching import in_units, varying
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.output import finish_tile, originals_if_needed, output_of
from triton_conv.problem import Problem, cdiv, next_power_of_2

TILE_SUMS = 1024


@triton.jit(do_not_specialize=["N"])
def finish_kernel(
    sums_ptr: tl.tensor,  # [SHARES * N, K, *size]
    units: tl.tuple, N: tl.tensor, size: tl.tuple, output: tl.tuple,
    MULTIPLES: tl.constexpr, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
    K: tl.constexpr, SHARES: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    program, k_blocks = tl.program_id(0).to(INDEX), tl.cdiv(K, BLOCK_K)
    first_k = program % k_blocks * BLOCK_K
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    n, places = unravel(program // k_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), size)
    strides, mask = times(units, MULTIPLES), (n < N)[:, None] & (k < K)[None, :]

    sums_ptr += n.to(tl.int64) * strides[0] + offset_of(places, strides)  # [PIXELS]
    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for share in tl.static_range(SHARES):
        start = N.to(tl.int64) * share * strides[0]
        acc += gather(sums_ptr + start, k.to(tl.int64) * strides[1], mask, True)
    finish_tile(acc, (n, places, n < N), 0, first_k, K, BLOCK_K, output, STORE, ACTIVATION)


def finish(sums: torch.Tensor, shares: int, output: dict[str, Any]) -> None:
    (N, K, *size), (units, multiples) = sums.shape, in_units(sums)
    pixels, block_k = N // shares * math.prod(size), 64 if sums.stride(1) == 1 else 8
    block_k = min(block_k, next_power_of_2(K))
    block_pixels = TILE_SUMS // block_k
    finish_kernel[(cdiv(pixels, block_pixels) * cdiv(K, block_k),)](
        sums, units, N // shares, varying(*size), **output, MULTIPLES=multiples,
        K=K, SHARES=shares, INDEX=tl.int32 if pixels < 2**30 else tl.int64,
        BLOCK_PIXELS=block_pixels, BLOCK_K=block_k,
    )  # fmt: skip


def empty_sums(y: torch.Tensor, problem: Problem, shares: int, dtype: torch.dtype) -> torch.Tensor:
    """Laid out as y is, so that finishing them reads and writes along the same axis."""
    N, K, *size = problem.output_shape
    if y.stride(1) == 1:
        return y.new_empty((shares * N, *size, K), dtype=dtype).movedim(-1, 1)
    return y.new_empty((shares * N, K, *size), dtype=dtype)


def count_shares(steps: int, problem: Problem, config: triton.Config, taken: int = 0) -> int:
    """As many as the config allows, if they are of equal length and fit the free workspace."""
    room = (problem.workspace_bytes - taken) // max(4 * problem.pixels * problem.K, 1)
    most = max(min(config.kwargs["SHARES"], room, steps), 1)
    return max(shares for shares in range(1, most + 1) if steps % shares == 0)


def in_shares(
    product: Callable[..., None], shares: int,
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    residual: torch.Tensor | None, problem: Problem, run: int = 1,
) -> None:  # fmt: skip
    """`product` takes the keywords of `output_of`, and stores share s of image n as s * N + n."""
    output = output_of(y, bias, residual, problem, originals_if_needed(x, w, problem), run)
    if shares == 1:
        return product(**output)
    sums = empty_sums(y, problem, shares, torch.float32)
    product(**output_of(sums, run=run))
    finish(sums, shares, output)


def then_finish(
    launch: Callable[..., None],
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, residual: torch.Tensor | None,
) -> None:  # fmt: skip
    """For a `launch(x, w, bias, y, problem)` that knows no epilogue but the bias, and no phases."""
    plain = dataclasses.replace(problem, activation=None, phases=None)
    if problem.phases:
        sums = empty_sums(y, problem, 1, y.dtype)
        launch(x, w, None, sums, plain)
        finish(sums, 1, output_of(y, bias, residual, problem, originals_of(x, w, problem)))
    else:
        launch(x, w, bias, y, plain)
        if (problem.activation or residual is not None) and y.numel():
            finish(y, 1, output_of(y, None, residual, problem))
