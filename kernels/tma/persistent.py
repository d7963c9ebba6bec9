"""The persistent kernel: each program sums tile after tile, and TMA stores them.

It shares fprop.py's main loop, and takes 16-bit and fp8 operands. While a tile is in registers, it
also gets its residual and gives its moments, so that neither needs a pass over memory of its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import ConvSizes
from triton_conv.kernels.common.epilogue import (
    Epilogue,
    apply_epilogue,
    load_per_channel,
    run_epilogue,
)
from triton_conv.kernels.common.indexing import below, divide, unravel
from triton_conv.kernels.common.mma import final_sum, pieces_of
from triton_conv.kernels.common.moments import TileMoments, merged, moments_of, store_moments
from triton_conv.kernels.common.split_k import OutputTile, store_marks
from triton_conv.kernels.common.workarounds import as_bound, zeros
from triton_conv.kernels.tma.fprop import Corner, locate_box, main_loop

LONGEST_FP8_SUM = 2**15  # terms
INTO_FP16 = tl.constexpr(2.0**-17)  # brings such a sum of the largest fp8 values into fp16's range


class Scales(NamedTuple):
    """What fp8 operands were divided by. For other operands, all are None."""

    images: Any = None
    stride: Any = None  # of those. It is 0 if all images share a scale
    filters: Any = None


class BoxPhases(NamedTuple):
    """The `Phases` of a transposed layer or of folded rows, along the height and the width."""

    counts: tuple[int, ...]
    offsets: tuple[int, ...]


class BoxStore(NamedTuple):
    """How TMA stores a tile. The kernel is compiled for it, as `STORE`."""

    K: int  # the output's channels
    pieces: tuple[tuple[int, ...], ...]  # where in the box each starts, along the descriptor's axes
    whole_boxes: bool  # none hangs over the output's edge. Only the moments ask
    phases: BoxPhases | None


@triton.jit
def in_phase(corner: Corner, k: tl.tensor, STORE: tl.constexpr) -> tuple[Corner, tl.tuple]:
    """Return where the main loop starts for the phase of channel `k`, and where y has its box."""
    PHASES: tl.constexpr = STORE.phases
    rest, k = divide(k, STORE.K)
    _, phase = unravel(rest, PHASES.counts)
    row, column = phase[0] + PHASES.offsets[0], phase[1] + PHASES.offsets[1]  # of its first output
    # If that would land before the edge, the phase starts one pixel further on.
    down, across = (row < 0).to(tl.int32), (column < 0).to(tl.int32)
    row, column = row + down * PHASES.counts[0], column + across * PHASES.counts[1]
    p, q = corner.coords
    return Corner(corner.n, (p + down, q + across)), (corner.n, p, q, row, column * STORE.K + k)


@triton.jit
def dequantized(
    total: tl.tensor, scales: Scales, tile: OutputTile, corner: Corner,
    SHAPE: tl.constexpr, LOOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    k = tile.first_k + tl.arange(0, total.shape[1])
    scale = tl.load(scales.filters + k, below(k, SHAPE.K), 0.0)[None, :]
    if LOOP.images == 1:
        scale *= tl.load(scales.images + corner.n * scales.stride)
    else:
        scale *= tl.load(scales.images + tile.pixels.n * scales.stride, tile.pixels.exists)[:, None]
    return total * scale


@triton.jit
def store_box(
    total: tl.tensor, at: tl.tuple, channel: tl.tensor, exists: tl.tensor,
    y_desc: tl.tensor_descriptor, residual_desc: tl.tensor_descriptor, moments_ptr: tl.tensor,
    box: tl.tensor, epilogue: Epilogue, STORE: tl.constexpr,
) -> None:  # fmt: skip
    """Finish a tile piece by piece. TMA stores and clips each piece, while the threads go on."""
    PIECES: tl.constexpr = len(STORE.pieces)
    per_channel = load_per_channel(epilogue, channel[None, :], below(channel, STORE.K)[None, :])
    pieces, exist = pieces_of(total, PIECES), pieces_of(exists[:, None], PIECES)
    if residual_desc is not None:  # the threads wait for it, so they load it all at once
        residuals = pieces_of(residual_desc.load(at).reshape(total.shape), PIECES)
    moments = TileMoments(0.0, 0.0, 0.0)
    for i in tl.static_range(PIECES):
        corner = ()
        for axis in tl.static_range(len(at)):
            corner += (at[axis] + STORE.pieces[i][axis],)
        residual = None if residual_desc is None else residuals[i]
        y = apply_epilogue(pieces[i], epilogue, per_channel, residual)
        y_desc.store(corner, y.reshape(y_desc.block_shape))
        if moments_ptr is not None:
            own = moments_of(y, None if STORE.whole_boxes else exist[i].reshape(y.shape[0]))
            moments = own if i == 0 else merged(moments, own)
    if moments_ptr is not None:
        store_moments(moments, moments_ptr + box.to(tl.int64) * (3 * STORE.K), channel, STORE.K)


@triton.jit(do_not_specialize=["tiles"])
def persistent_kernel(
    x_desc: tl.tensor_descriptor, w_desc: tl.tensor_descriptor, scales: Scales,
    y_desc: tl.tensor_descriptor,  # None, unless the output is NHWC. The next two need it
    residual_desc: tl.tensor_descriptor, moments_ptr: tl.tensor,
    sizes: ConvSizes, boxes: tl.tuple, tiles: tl.tensor, epilogue: Epilogue,
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr,
    STORE: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum tile after tile in each program.

    `flatten` makes this loop and the main loop into one, so that the next tile's first boxes are on
    their way while this tile is being stored.

    Hopper adds fp8 products in about 14 bits, so a long sum is cut into RUNS that start from zero.
    That is accumulator promotion, but a second fp32 tile would not fit. The total is kept in fp16.
    """
    first, programs = tl.program_id(0), tl.num_programs(0)
    earlier, finished = zeros(BLOCK.pixels, BLOCK.k).to(tl.float16), 0  # this tile's runs so far
    for step in tl.range(as_bound(tl.cdiv(tiles - first, programs) * RUNS), flatten=True):
        turn, run = divide(tl.cast(step, tl.int32), RUNS)
        index = first + turn * programs
        tile, corner = locate_box(index, boxes, sizes, SHAPE, BLOCK, LOOP)
        tile = OutputTile(tile.pixels, tile.index, tile.group, tile.first_k, slice=run)
        k = tile.group * SHAPE.K + tile.first_k
        at = (corner.n,) + corner.coords + (k,)
        if y_desc is not None and STORE.phases is not None:
            corner, at = in_phase(corner, k, STORE)

        acc = main_loop(x_desc, None, w_desc, tile, corner, sizes, SHAPE, MMA, BLOCK, LOOP)
        total = final_sum(acc, MMA)
        if RUNS > 1 and finished < RUNS - 1:
            earlier += (total * INTO_FP16).to(tl.float16)
        else:
            if RUNS > 1:
                total += earlier.to(tl.float32) * (1 / INTO_FP16)
                earlier = tl.zeros_like(earlier)
            if scales.filters is not None:
                total = dequantized(total, scales, tile, corner, SHAPE, LOOP)
            if epilogue.marks is not None:
                store_marks(total, None, tile, sizes, epilogue.marks, SHAPE, MMA, LOOP)
            if y_desc is None:
                run_epilogue(total, epilogue, tile.pixels, tile.group, tile.first_k, SHAPE.K)
            else:
                channel = k + tl.arange(0, BLOCK.k)
                if STORE.phases is not None:
                    channel %= STORE.K
                store_box(
                    total, at, channel, tile.pixels.exists, y_desc, residual_desc,
                    moments_ptr, index // tl.cdiv(STORE.K, BLOCK.k), epilogue, STORE,
                )  # fmt: skip
        # This equals the next `run`. Triton cannot flatten a loop whose last statement is an `if`.
        finished = (finished + 1) % RUNS
