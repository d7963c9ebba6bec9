"""The passes before the product: each operand goes to the 36 frequencies, and into fp16 parts.

Both come out as [2 parts, 36, tiles or filters, channels]. As in `tensor_core`, each filter has one
scale, and each tile has one for every run of its channels.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.floats import scales
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import constants, strides_of, varying
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.split import Split, store_parts
from triton_conv.kernels.common.statistics import size_from
from triton_conv.kernels.tensor_core.split import PEAK_EXPONENT
from triton_conv.kernels.winograd.tiling import FREQUENCIES, runs_of, tile_grid
from triton_conv.kernels.winograd.transforms import (
    along_both_axes,
    input_transform,
    peaks_of,
    stack_four,
    weight_transform,
)


@triton.jit
def store_frequencies(
    pointers: tl.tensor, step: tl.tensor, blocks: tl.tuple, mask: tl.tensor, shrink: tl.tensor
) -> None:
    """`pointers` are to the first frequency's high parts, and the next one's lie a `step` on.

    Threads exchange values before each store, so that it is coalesced. With four frequencies at a
    time, they wait for each other less often, and each has 16 bytes to store.
    """
    pointers = pointers[:, :, None] + tl.arange(0, 4).to(tl.int64) * step  # [rows, channels, 4]
    for first in tl.static_range(0, 36, 4):
        four = stack_four(blocks[first : first + 4]) * shrink
        store_parts(pointers + step * first, step * 36, four, mask[:, :, None])


@triton.jit(do_not_specialize=["first_tile", "tiles"])
def winograd_input_kernel(
    x_ptr: tl.tensor, parts_ptr: tl.tensor, scales_ptr: tl.tensor,  # the scales are [RUNS, tiles]
    sizes_ptr: tl.tensor,  # [all tiles, C], if the guard wants them
    strides: tl.tuple, size: tl.tuple, grid: tl.tuple, first_tile: tl.tensor, tiles: tl.tensor,
    C: tl.constexpr, PADDING: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One run of a few tiles. A tile reads 6x6 inputs, so it overlaps its neighbours by two."""
    block, run = divide(tl.program_id(0), RUNS)
    tile = block * BLOCK_TILES + tl.arange(0, BLOCK_TILES)  # [TILES]
    c = run * RUN + tl.arange(0, RUN)  # [RUN]
    n, place = unravel(first_tile + tile, grid)
    top, left = 4 * place[0] - PADDING[0], 4 * place[1] - PADDING[1]
    corners = x_ptr + n.to(tl.int64) * strides[0] + offset_of((top, left), strides)  # [TILES]
    channels = c.to(tl.int64) * strides[1]
    exists = (tile < tiles)[:, None] & ((c < C) | (C % RUN == 0))[None, :]

    inputs = ()  # 36 blocks of [TILES, RUN]
    for r in tl.static_range(6):
        for s in tl.static_range(6):
            inside = within(top + r, size[0]) & within(left + s, size[1])
            shift = tl.cast(strides[2], tl.int64) * r + tl.cast(strides[3], tl.int64) * s
            inputs += (gather(corners + shift, channels, exists & inside[:, None], True),)
    if sizes_ptr is not None:
        sizes_ptr += (first_tile + tile).to(tl.int64)[:, None] * C + c[None, :]
        tl.store(sizes_ptr, peaks_of(inputs).to(tl.float32, bitcast=True), mask=exists)
    transformed = along_both_axes(input_transform, inputs, 6)

    shrink, scale = scales(tl.max(peaks_of(transformed), 1), PEAK_EXPONENT)  # [TILES]
    tl.store(scales_ptr + run * tiles + tile, scale, mask=tile < tiles)
    pointers = parts_ptr + tile.to(tl.int64)[:, None] * (RUNS * RUN) + c[None, :]
    step = tiles.to(tl.int64) * (RUNS * RUN)
    store_frequencies(pointers, step, transformed, (tile < tiles)[:, None], shrink[:, None, None])


@triton.jit
def load_filter(w_ptr: tl.tensor, c: tl.tensor, C: tl.constexpr, STRIDES: tl.constexpr) -> tl.tuple:
    """The 9 places of these channels."""
    w_ptr += c.to(tl.int64) * STRIDES[1]
    places = ()
    for r in tl.static_range(3):
        for s in tl.static_range(3):
            places += (tl.load(w_ptr + r * STRIDES[2] + s * STRIDES[3], mask=c < C, other=0.0),)
    return places


@triton.jit
def winograd_weight_kernel(
    w_ptr: tl.tensor, parts_ptr: tl.tensor, scales_ptr: tl.tensor, gains_ptr: tl.tensor,
    STRIDES: tl.constexpr, K: tl.constexpr, C: tl.constexpr, PADDED_C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One filter. It reads it twice: the first time for the peak.

    The transform makes no value more than 1.93 times that peak, for which fp16 still has room.
    """
    k = tl.program_id(0).to(tl.int64)
    w_ptr += k * STRIDES[0]
    peaks = tl.zeros((1, BLOCK_C), tl.int32)
    for first in range(0, C, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)[None, :]
        taps = load_filter(w_ptr, c, C, STRIDES)
        peaks = tl.maximum(peaks, peaks_of(taps))
        if gains_ptr is not None:  # at least the root of the sum of the nine squares
            total = tl.zeros((1, BLOCK_C), tl.float32)
            for tap in tl.static_range(9):
                total += tl.abs(taps[tap])
            gains = 3 * size_from(total / 9, peaks_of(taps).to(tl.float32, bitcast=True))
            tl.store(gains_ptr + k * C + c, gains, mask=c < C)
    shrink, scale = scales(tl.max(peaks), PEAK_EXPONENT)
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
    runs, run = runs_of(problem, config)
    parts = x.new_empty((2, FREQUENCIES, len(tiles), runs * run), dtype=torch.float16)
    result = Split(parts, x.new_empty((runs, len(tiles))))
    block_tiles = 512 // run  # two channels of a tile for each thread, which makes 72 values
    winograd_input_kernel[(cdiv(len(tiles), block_tiles) * runs,)](
        x, *result, sizes, strides_of(x), varying(problem.H, problem.W),
        varying(*tile_grid(problem)), tiles.start, len(tiles),
        C=problem.C, PADDING=constants(problem.padding),
        RUNS=runs, RUN=run, BLOCK_TILES=block_tiles, num_warps=8, maxnreg=128,
    )  # fmt: skip
    return result


def transform_filters(
    w: torch.Tensor, problem: Problem, config: triton.Config, gains: torch.Tensor | None
) -> Split:
    runs, run = runs_of(problem, config)
    parts = w.new_empty((2, FREQUENCIES, problem.K, runs * run), dtype=torch.float16)
    result = Split(parts, w.new_empty(problem.K))
    winograd_weight_kernel[(problem.K,)](
        w, *result, gains, STRIDES=constants(w.stride()), K=problem.K, C=problem.C,
        PADDED_C=runs * run, BLOCK_C=min(next_power_of_2(runs * run), 256),
    )  # fmt: skip
    return result
