"""The sum over channels: at each of the 36 frequencies, a plain matrix product of split operands.

products[f] = inputs[f] @ filters[f].T        [tiles, K] = [tiles, C] @ [C, K]
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.indices import unravel
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.split import Split
from triton_conv.kernels.tensor_core.product import add_split_product, fma_here
from triton_conv.kernels.winograd.tiling import FREQUENCIES, runs_of


@triton.jit(do_not_specialize=["tiles"])
def winograd_product_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor,  # [2, 36, tiles, C], [RUNS, tiles]
    w_ptr: tl.tensor, w_scales_ptr: tl.tensor,  # [2, 36, K, C], [K]
    products_ptr: tl.tensor, tiles: tl.tensor,  # [36, tiles, K]
    K: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
    BLOCK_TILES: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = RUNS * RUN
    # The frequency changes slowest, so the programs that share an operand find it in the L2 cache.
    blocks = tl.cdiv(tiles, BLOCK_TILES), tl.cdiv(K, BLOCK_K)
    frequency, block = unravel(tl.program_id(0), blocks)
    tile = block[0] * BLOCK_TILES + tl.arange(0, BLOCK_TILES)[:, None]  # [TILES, 1]
    k = block[1] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]  # [1, K]

    # A block that hangs over the end reads the last row again, so the loop needs no masks.
    real_tile, real_k, c = tl.minimum(tile, tiles - 1), tl.minimum(k, K - 1), tl.arange(0, RUN)
    frequency = frequency.to(tl.int64)
    x_ptr += (frequency * tiles + real_tile) * C + c[None, :]  # [TILES, RUN]
    w_ptr += (frequency * K + real_k) * C + c[:, None]  # [RUN, K]
    x_low_ptr, w_low_ptr = x_ptr + tiles.to(tl.int64) * (36 * C), w_ptr + 36 * K * C

    acc = tl.zeros((BLOCK_TILES, BLOCK_K), tl.float32)
    sums = acc, acc, acc
    for run in tl.range(RUNS, num_stages=STAGES):  # named here, the stages fetch the scales too
        x_high, x_low = tl.load(x_ptr + run * RUN), tl.load(x_low_ptr + run * RUN)
        w_high, w_low = tl.load(w_ptr + run * RUN), tl.load(w_low_ptr + run * RUN)
        scale = tl.load(x_scales_ptr + run * tiles + real_tile)  # [TILES, 1]
        sums = add_split_product(sums, x_high, x_low, w_high, w_low, scale)

    acc = fma_here(sums[1], sums[2], sums[0]) * tl.load(w_scales_ptr + real_k)
    tl.store(products_ptr + (frequency * tiles + tile) * K + k, acc, mask=(tile < tiles) & (k < K))


def count_product_programs(tiles: int, K: int, config: triton.Config) -> int:
    blocks = config.kwargs
    return FREQUENCIES * cdiv(tiles, blocks["BLOCK_TILES"]) * cdiv(K, blocks["BLOCK_K"])


def multiply_frequencies(
    inputs: Split, filters: Split, problem: Problem, config: triton.Config
) -> torch.Tensor:
    tiles, (runs, run) = inputs.parts.shape[2], runs_of(problem, config)
    products = inputs.parts.new_empty((FREQUENCIES, tiles, problem.K), dtype=torch.float32)
    winograd_product_kernel[(count_product_programs(tiles, problem.K, config),)](
        *inputs, *filters, products, tiles, K=problem.K, RUNS=runs, RUN=run,
        BLOCK_TILES=config.kwargs["BLOCK_TILES"], BLOCK_K=config.kwargs["BLOCK_K"],
        STAGES=config.num_stages, **options_of(config),
    )  # fmt: skip
    return products
