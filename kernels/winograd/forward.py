"""The passes before the GEMM: each operand goes to the 36 frequencies, and into fp16 parts.

Both come out as [2 parts, 36, tiles or filters, channels]. As in `tensor_core`, each filter has one
scale, and each tile has one for every scale block of its channels.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import TensorView, varying, view_of
from triton_conv.kernels.common.indexing import below, divide, offset_of, unravel, within
from triton_conv.kernels.common.marks import size_from
from triton_conv.kernels.common.scaling import AMAX_EXPONENT, Split, scales_for, store_parts
from triton_conv.kernels.common.workarounds import constants, gather
from triton_conv.kernels.winograd.tiling import FREQUENCIES, TileChunk, chunk_of, scale_blocks_of
from triton_conv.kernels.winograd.transforms import (
    along_both_axes,
    amax_of,
    input_transform,
    stack_four,
    weight_transform,
)


@triton.jit
def store_frequencies(
    pointers: tl.tensor, step: tl.tensor, blocks: tl.tuple, mask: tl.tensor, shrink: tl.tensor
) -> None:
    """Store a tile's 36 frequencies in two parts.

    `pointers` are to the first frequency's high parts, and the next one's lie a `step` on.

    Threads exchange values before each store, so that it is coalesced. With four frequencies at a
    time, they wait for each other less often, and each has 16 bytes to store.
    """
    pointers = pointers[:, :, None] + tl.arange(0, 4).to(tl.int64) * step  # [rows, channels, 4]
    for first in tl.static_range(0, 36, 4):
        four = stack_four(blocks[first : first + 4]) * shrink
        store_parts(pointers + step * first, step * 36, four, mask[:, :, None])


@triton.jit
def winograd_input_kernel(
    x: TensorView, size: tl.tuple, chunk: TileChunk, result: Split,  # its scales: [C_BLOCKS, tiles]
    sizes_ptr: tl.tensor,  # [all tiles, C], if the guard wants them
    C: tl.constexpr, PADDING: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Transform one scale block of a few tiles. A tile's 6x6 inputs include a halo of two."""
    C_BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    first_tile, tiles, strides = chunk.first, chunk.count, x.strides
    block, c_block = divide(tl.program_id(0), C_BLOCKS)
    tile = block * BLOCK_TILES + tl.arange(0, BLOCK_TILES)  # [TILES]
    c = c_block * BLOCK_C + tl.arange(0, BLOCK_C)  # [BLOCK_C]
    n, coords = unravel(first_tile + tile, chunk.grid)
    top, left = 4 * coords[0] - PADDING[0], 4 * coords[1] - PADDING[1]
    corners = x.ptr + n.to(tl.int64) * strides[0] + offset_of((top, left), strides)  # [TILES]
    channels = c.to(tl.int64) * strides[1]
    exists = (tile < tiles)[:, None] & below(c, C)[None, :]

    inputs = ()  # 36 blocks of [TILES, BLOCK_C]
    for r in tl.static_range(6):
        for s in tl.static_range(6):
            inside = within(top + r, size[0]) & within(left + s, size[1])
            shift = tl.cast(strides[2], tl.int64) * r + tl.cast(strides[3], tl.int64) * s
            inputs += (gather(corners + shift, channels, exists & inside[:, None], True),)
    if sizes_ptr is not None:
        sizes_ptr += (first_tile + tile).to(tl.int64)[:, None] * C + c[None, :]
        tl.store(sizes_ptr, amax_of(inputs).to(tl.float32, bitcast=True), mask=exists)
    transformed = along_both_axes(input_transform, inputs, 6)

    shrink, scale = scales_for(tl.max(amax_of(transformed), 1), AMAX_EXPONENT)  # [TILES]
    tl.store(result.scales + c_block * tiles + tile, scale, mask=tile < tiles)
    pointers = result.parts + tile.to(tl.int64)[:, None] * (C_BLOCKS * BLOCK_C) + c[None, :]
    step = tiles.to(tl.int64) * (C_BLOCKS * BLOCK_C)
    store_frequencies(pointers, step, transformed, (tile < tiles)[:, None], shrink[:, None, None])


@triton.jit
def load_filter(w_ptr: tl.tensor, c: tl.tensor, C: tl.constexpr, STRIDES: tl.constexpr) -> tl.tuple:
    """Load the 9 taps of these channels."""
    w_ptr += c.to(tl.int64) * STRIDES[1]
    taps = ()
    for r in tl.static_range(3):
        for s in tl.static_range(3):
            taps += (tl.load(w_ptr + r * STRIDES[2] + s * STRIDES[3], mask=c < C, other=0.0),)
    return taps


@triton.jit
def winograd_weight_kernel(
    w_ptr: tl.tensor, parts_ptr: tl.tensor, scales_ptr: tl.tensor, gains_ptr: tl.tensor,
    STRIDES: tl.constexpr, K: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Transform one filter. It reads it twice: the first time for the amax.

    The transform makes no value more than 1.93 times that amax, for which fp16 still has room.
    """
    k = tl.program_id(0).to(tl.int64)
    w_ptr += k * STRIDES[0]
    amax = tl.zeros((1, BLOCK_C), tl.int32)
    for first in range(0, C, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)[None, :]
        taps = load_filter(w_ptr, c, C, STRIDES)
        amax = tl.maximum(amax, amax_of(taps))
        if gains_ptr is not None:  # at least the root of the sum of the nine squares
            total = tl.zeros((1, BLOCK_C), tl.float32)
            for tap in tl.static_range(9):
                total += tl.abs(taps[tap])
            gains = 3 * size_from(total / 9, amax_of(taps).to(tl.float32, bitcast=True))
            tl.store(gains_ptr + k * C + c, gains, mask=c < C)
    shrink, scale = scales_for(tl.max(amax), AMAX_EXPONENT)
    tl.store(scales_ptr + k, scale)

    for first in range(0, PADDED_C, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)[None, :]
        transformed = along_both_axes(weight_transform, load_filter(w_ptr, c, C, STRIDES), 3)
        pointers = parts_ptr + k * PADDED_C + c
        store_frequencies(pointers, K * PADDED_C, transformed, c < PADDED_C, shrink)


def transform_tiles(
    x: torch.Tensor, tiles: range, problem: Problem, config: triton.Config,
    sizes: torch.Tensor | None,
) -> Split:  # fmt: skip
    c_blocks, block_c = scale_blocks_of(problem, config)
    parts = x.new_empty((2, FREQUENCIES, len(tiles), c_blocks * block_c), dtype=torch.float16)
    result = Split(parts, x.new_empty((c_blocks, len(tiles))))
    block_tiles = 512 // block_c  # two channels of a tile for each thread, which makes 72 values
    winograd_input_kernel[(cdiv(len(tiles), block_tiles) * c_blocks,)](
        view_of(x), varying(problem.H, problem.W), chunk_of(tiles, problem), result, sizes,
        C=problem.C, PADDING=constants(problem.padding), BLOCK_C=block_c, BLOCK_TILES=block_tiles,
        num_warps=8, maxnreg=128,
    )  # fmt: skip
    return result


def transform_filters(
    w: torch.Tensor, problem: Problem, config: triton.Config, gains: torch.Tensor | None
) -> Split:
    c_blocks, block_c = scale_blocks_of(problem, config)
    parts = w.new_empty((2, FREQUENCIES, problem.K, c_blocks * block_c), dtype=torch.float16)
    result = Split(parts, w.new_empty(problem.K))
    winograd_weight_kernel[(problem.K,)](
        w, *result, gains, STRIDES=constants(w.stride()), K=problem.K, C=problem.C,
        PADDED_C=c_blocks * block_c, BLOCK_C=min(next_power_of_2(c_blocks * block_c), 256),
    )  # fmt: skip
    return result
