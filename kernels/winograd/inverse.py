"""The pass after the GEMM: a tile's 36 products become its 4x4 outputs."""

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import varying
from triton_conv.kernels.common.epilogue import Epilogue, Pixels, run_epilogue
from triton_conv.kernels.common.indexing import divide, ravel, unravel
from triton_conv.kernels.common.marks import marks_of
from triton_conv.kernels.winograd.tiling import TileChunk, chunk_of
from triton_conv.kernels.winograd.transforms import (
    along_both_axes,
    amax_of,
    output_transform,
    stack_four,
)

OUTPUT_CHANNELS = 32  # of a program


@triton.jit
def as_pixels(outputs: tl.tuple, TILES: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """Turn 16 blocks of [TILES, K] into one of [PIXELS, K], in (row, tile, column) order.

    The rows of neighbouring tiles then join up as they do in y, and the store is coalesced.
    """
    rows = ()
    for row in tl.static_range(4):
        rows += (stack_four(outputs[4 * row : 4 * row + 4]),)
    square = stack_four(rows)  # [TILES, K, column, row]
    return square.permute(3, 0, 2, 1).reshape(16 * TILES, K)


@triton.jit(do_not_specialize=["N"])
def winograd_output_kernel(
    products_ptr: tl.tensor, levels_ptr: tl.tensor,  # [36, tiles, K], [all tiles, K] or None
    N: tl.tensor, size: tl.tuple, chunk: TileChunk, epilogue: Epilogue,
    K: tl.constexpr, BLOCK_TILES: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first_tile, tiles = chunk.first, chunk.count
    tile_block, k_block = divide(tl.program_id(0), tl.cdiv(K, BLOCK_K))
    start, first_k = tile_block * BLOCK_TILES, k_block * BLOCK_K
    tile, k = start + tl.arange(0, BLOCK_TILES)[:, None], first_k + tl.arange(0, BLOCK_K)[None, :]
    offsets, mask = tile.to(tl.int64) * K + k, (tile < tiles) & (k < K)

    products, step = (), tiles.to(tl.int64) * K  # 36 blocks of [TILES, K]
    for frequency in tl.static_range(36):
        products += (tl.load(products_ptr + step * frequency + offsets, mask=mask, other=0.0),)
    if levels_ptr is not None:  # on random data, an eighth of the amax is about an output's size
        levels = amax_of(products).to(tl.float32, bitcast=True) / 8
        tl.store(levels_ptr + first_tile.to(tl.int64) * K + offsets, levels, mask=mask)
    acc = as_pixels(along_both_axes(output_transform, products, 6), BLOCK_TILES, BLOCK_K)

    pixel = tl.arange(0, 16 * BLOCK_TILES)  # [PIXELS]
    row, owner, column = pixel // (4 * BLOCK_TILES), start + pixel // 4 % BLOCK_TILES, pixel % 4
    n, coords = unravel(first_tile + owner, chunk.grid)
    p, q = 4 * coords[0] + row, 4 * coords[1] + column
    exists = (owner < tiles) & (p < size[0]) & (q < size[1])
    run_epilogue(acc, epilogue, Pixels(n, (p, q), exists), 0, first_k, K)
    if epilogue.marks is not None:  # an inf or a NaN has spread over its tile
        marks_ptr = epilogue.marks + ravel(k_block.to(tl.int64) * N + n, (p, q), size)
        tl.store(marks_ptr, marks_of(acc), mask=exists)


def write_tiles(
    products: Tensor, levels: Tensor | None, epilogue: Epilogue, tiles: range, problem: Problem
) -> None:
    block_tiles, block_k = 16, OUTPUT_CHANNELS
    winograd_output_kernel[(cdiv(len(tiles), block_tiles) * cdiv(problem.K, block_k),)](
        products, levels, problem.N, varying(problem.P, problem.Q), chunk_of(tiles, problem),
        epilogue, K=problem.K, BLOCK_TILES=block_tiles, BLOCK_K=block_k, num_warps=8, maxnreg=128,
    )  # fmt: skip
