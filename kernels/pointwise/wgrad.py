"""wgrad in one pass over the tensors as they lie in memory, in any layout. See common/wgrad.py.

As in this rung's fprop, fp32 blocks are rounded or split into TF32 in registers. With plain fp32
multiplications, the same kernel is the direct sum, for GPUs and rungs that have nothing better.
"""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import (
    AlignedView,
    ConvSizes,
    aligned_view_of,
    in_pixels,
    shape_of,
    strides_in,
)
from triton_conv.kernels.common.indexing import (
    below,
    count_pixels,
    divide,
    index_type,
    is_inside,
    offset_of,
    tap_shifts,
    unravel,
    window_starts,
)
from triton_conv.kernels.common.launching import count_sms, options_of
from triton_conv.kernels.common.mma import (
    Mma,
    accumulate,
    final_sum,
    in_registers,
    mma_in_registers,
    new_accumulator,
)
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.wgrad import (
    Partials,
    add_slices,
    count_pixel_slices,
    count_weight_tiles,
    empty_weight_partials,
    fewest_slices,
    locate_weight_tile,
)
from triton_conv.kernels.common.workarounds import gather, loop_bound
from triton_conv.kernels.guard.wgrad import guard_wgrad
from triton_conv.kernels.pointwise.launch import (
    as_one_row,
    narrowed_blocks,
    pixels_in_a_load,
    sizes_in_vectors,
)


@triton.jit(do_not_specialize=["iterations"])
def pointwise_wgrad_kernel(
    x: AlignedView, dy: AlignedView, partials: Partials, sizes: ConvSizes,
    iterations: tl.tensor,  # of each slice
    SHAPE: tl.constexpr, MMA: tl.constexpr, BLOCK: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr,  # `sizes` counts a row of the output in vectors
) -> None:  # fmt: skip
    x_strides, dy_strides = strides_in(x), strides_in(dy)
    output_size = in_pixels(sizes.output, VECTOR)
    PIXELS = count_pixels(sizes.N, output_size).to(INDEX)

    # An input address is a pixel's part plus a reduction index's part, as in fprop. Here the loop
    # goes over the pixels, so it is the second part that is worked out once.
    tile = locate_weight_tile(SHAPE, BLOCK)
    k = tile.first_k + tl.arange(0, BLOCK.k)  # [K]
    rsc = tile.first_rsc + tl.arange(0, BLOCK.terms)  # [TERMS]
    k_exists = below(k, SHAPE.K)
    rsc_exists = below(rsc, SHAPE.reduction)
    tap, c = divide(rsc, SHAPE.C)
    in_window = (tile.group * SHAPE.C + c).to(INDEX) * x_strides[1]
    if SHAPE.taps > 1:
        in_window += offset_of(tap_shifts(tap, SHAPE), x_strides, INDEX)
    dy_channels = (tile.group * SHAPE.K + k).to(INDEX) * dy_strides[1]
    shifts, first = tap_shifts(tap[None, :], SHAPE), tile.slice.to(INDEX) * iterations

    acc = new_accumulator(BLOCK.k, BLOCK.terms, MMA)
    db, db_lost = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    tl.assume(iterations > 0)  # if the loop might not run, the assembler serialises its MMAs
    for i in range(iterations):
        pixel = (first + i) * BLOCK.pixels + tl.arange(0, BLOCK.pixels)  # [PIXELS]
        n, coords = unravel(pixel, output_size)
        starts, exists = window_starts(coords, SHAPE), (pixel < PIXELS)[:, None]
        windows = x.ptr + (n * x_strides[0] + offset_of(starts, x_strides, pixel.dtype))
        dy_pixels = dy.ptr + (n * dy_strides[0] + offset_of(coords, dy_strides, pixel.dtype))
        x_mask = is_inside(exists & rsc_exists[None, :], starts, shifts, sizes.input, SHAPE)

        dy_mask = exists & k_exists[None, :]
        gradients = gather(dy_pixels, dy_channels, dy_mask, True).T  # [K, PIXELS]
        patches = gather(windows, in_window, x_mask, True)  # [PIXELS, TERMS]
        db, db_lost = add_compensated(db, db_lost, tl.sum(gradients.to(tl.float32), 1))
        acc = accumulate(acc, in_registers(gradients, MMA), in_registers(patches, MMA), MMA)

    first_row = (tile.slice.to(tl.int64) * SHAPE.groups + tile.group) * SHAPE.K
    tile_ptr = partials.dw + (first_row + tile.first_k) * SHAPE.reduction
    offsets = tl.arange(0, BLOCK.k).to(INDEX)[:, None] * SHAPE.reduction + rsc[None, :]
    tl.store(tile_ptr + offsets, final_sum(acc, MMA), k_exists[:, None] & rsc_exists[None, :])
    if partials.db is not None:
        is_first = tile.first_rsc[None] == 0  # [1]: Triton 3.9's interpreter takes no scalar here
        tl.store(partials.db + (first_row + k), db, mask=k_exists & is_first)


def wgrad_in_one_pass(
    x: Tensor, dy: Tensor, dw: Tensor, db: Tensor | None, problem: Problem, config: triton.Config,
    mma: Mma,
) -> None:  # fmt: skip
    is_direct = mma.operands == "fp32"  # its sums are compensated, and may have any length
    blocks, shape = narrowed_blocks(problem, config, least_k=16), shape_of(problem)
    tiles, fewest = count_weight_tiles(problem, shape.C, blocks), fewest_slices(problem)
    slices = count_pixel_slices(
        problem, config, tiles, count_sms(x.device), 1 if is_direct else fewest
    )
    partials = empty_weight_partials(dw, db, slices)

    in_vectors = x.is_contiguous() and dy.is_contiguous() and not is_direct
    if (vector := pixels_in_a_load(problem) if in_vectors else 1) > 1:
        x, dy = as_one_row(x), as_one_row(dy)
        problem = dataclasses.replace(problem, D=1, H=1, W=x.shape[-1])
    pointwise_wgrad_kernel[(slices * tiles,)](
        aligned_view_of(x, vector), aligned_view_of(dy, vector), partials,
        sizes_in_vectors(problem, vector), loop_bound(cdiv(problem.pixels, slices * blocks.pixels)),
        SHAPE=shape, MMA=mma, BLOCK=blocks, VECTOR=vector, INDEX=index_type(x, dy, problem),
        **options_of(config),
    )  # fmt: skip
    add_slices(partials, dw, db)


def wgrad_pointwise(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    wgrad_in_one_pass(x, dy, dw, db, problem, config, mma_in_registers(problem))
    if problem.dtype == torch.float32:  # an inf cannot be split or rounded, and makes NaN
        guard_wgrad(x, dy, dw, problem)


def wgrad_direct(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None,
) -> None:  # fmt: skip
    wgrad_in_one_pass(x, dy, dw, db, problem, config, Mma("fp32"))
