"""The sum over channels: at each of the 36 frequencies, a plain GEMM of split operands.

products[f] = inputs[f] @ filters[f].T        [tiles, K] = [tiles, C] @ [C, K]
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.indexing import unravel
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.mma import (
    Mma,
    Operand,
    accumulate,
    final_sum,
    new_accumulator,
    unscaled,
)
from triton_conv.kernels.common.scaling import Split
from triton_conv.kernels.winograd.tiling import FREQUENCIES, scale_blocks_of


@triton.jit(do_not_specialize=["tiles"])
def winograd_gemm_kernel(
    x: Split,  # parts [2, 36, tiles, C], scales [C_BLOCKS, tiles]
    w: Split,  # parts [2, 36, K, C], scales [K]
    products_ptr: tl.tensor, tiles: tl.tensor,  # [36, tiles, K]
    K: tl.constexpr, C_BLOCKS: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_TILES: tl.constexpr, BLOCK_K: tl.constexpr, MMA: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = C_BLOCKS * BLOCK_C
    # The frequency changes slowest, so the programs that share an operand find it in the L2 cache.
    blocks = tl.cdiv(tiles, BLOCK_TILES), tl.cdiv(K, BLOCK_K)
    frequency, block = unravel(tl.program_id(0), blocks)
    tile = block[0] * BLOCK_TILES + tl.arange(0, BLOCK_TILES)[:, None]  # [TILES, 1]
    k = block[1] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]  # [1, K]

    # A block that hangs over the end reads the last row again, so the loop needs no masks.
    real_tile, real_k, c = tl.minimum(tile, tiles - 1), tl.minimum(k, K - 1), tl.arange(0, BLOCK_C)
    frequency = frequency.to(tl.int64)
    x_ptr = x.parts + ((frequency * tiles + real_tile) * C + c[None, :])  # [TILES, C]
    w_ptr = w.parts + ((frequency * K + real_k) * C + c[:, None])  # [C, K]
    x_low_ptr, w_low_ptr = x_ptr + tiles.to(tl.int64) * (36 * C), w_ptr + 36 * K * C

    acc = new_accumulator(BLOCK_TILES, BLOCK_K, MMA)
    for i in tl.range(C_BLOCKS, num_stages=STAGES):  # named here, the stages fetch the scales too
        x_high, x_low = tl.load(x_ptr + i * BLOCK_C), tl.load(x_low_ptr + i * BLOCK_C)
        filters = unscaled(tl.load(w_ptr + i * BLOCK_C), tl.load(w_low_ptr + i * BLOCK_C))
        scale = tl.load(x.scales + i * tiles + real_tile)  # [TILES, 1]
        acc = accumulate(acc, Operand(x_high, x_low, scale), filters, MMA)

    total = final_sum(acc, MMA) * tl.load(w.scales + real_k)
    tl.store(products_ptr + (frequency * tiles + tile) * K + k, total, (tile < tiles) & (k < K))


def count_gemm_programs(tiles: int, K: int, config: triton.Config) -> int:
    blocks = config.kwargs
    return FREQUENCIES * cdiv(tiles, blocks["BLOCK_TILES"]) * cdiv(K, blocks["BLOCK_K"])


def multiply_frequencies(
    inputs: Split, filters: Split, problem: Problem, config: triton.Config
) -> torch.Tensor:
    tiles, (c_blocks, block_c) = inputs.parts.shape[2], scale_blocks_of(problem, config)
    products = inputs.parts.new_empty((FREQUENCIES, tiles, problem.K), dtype=torch.float32)
    winograd_gemm_kernel[(count_gemm_programs(tiles, problem.K, config),)](
        inputs, filters, products, tiles, K=problem.K, C_BLOCKS=c_blocks, BLOCK_C=block_c,
        BLOCK_TILES=config.kwargs["BLOCK_TILES"], BLOCK_K=config.kwargs["BLOCK_K"],
        MMA=Mma("16-bit", parts=2, scaled=True), STAGES=config.num_stages, **options_of(config),
    )  # fmt: skip
    return products
