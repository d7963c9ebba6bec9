"""The weight's gradient on the tensors as they lie in memory, in any layout.

    dw[k, tap] = sum over pixels of dy[k, pixel] * patches[pixel, tap]

The result is small and the sum is long, so tiles of the result alone would leave most of the GPU
idle. The pixels are cut into shares too. As in `pointwise`, fp32 blocks are rounded or split into
TF32 in registers. With no TF32 products, it is the direct sum, for GPUs that have none.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.floats import (
    RAISED,
    raised_and_rounded,
    raised_halves,
    three_products,
)
from triton_conv.kernels.common.indices import count, divide, offset_of, times, unravel
from triton_conv.kernels.common.layout import gather
from triton_conv.kernels.common.rounding import add_compensated
from triton_conv.kernels.common.windows import is_inside, shifts_of, window_starts
from triton_conv.kernels.gradients.shares import find_tile


@triton.jit
def load_operands(
    pixel: tl.tensor, PIXELS: tl.tensor, input_size: tl.tuple, output_size: tl.tuple,
    x_ptr: tl.tensor, x_strides: tl.tuple, x_taps: tl.tensor, tap_exists: tl.tensor,
    shifts: tl.tuple, dy_ptr: tl.tensor, dy_strides: tl.tuple, dy_channels: tl.tensor,
    k_exists: tl.tensor, LAYER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """[K, PIXELS] of `dy`, and [PIXELS, TAPS] of the patches."""
    n, places = unravel(pixel, output_size)
    starts, exists = window_starts(places, LAYER), (pixel < PIXELS)[:, None]
    x_ptr += n * x_strides[0] + offset_of(starts, x_strides, pixel.dtype)
    dy_ptr += n * dy_strides[0] + offset_of(places, dy_strides, pixel.dtype)
    x_mask = is_inside(exists & tap_exists[None, :], starts, shifts, input_size, LAYER)
    dy = gather(dy_ptr, dy_channels, exists & k_exists[None, :], True)
    return dy.T, gather(x_ptr, x_taps, x_mask, True)


@triton.jit(do_not_specialize=["steps"])
def one_pass_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, shares_ptr: tl.tensor, bias_shares_ptr: tl.tensor,
    x_units: tl.tuple, dy_units: tl.tuple, extents: tl.tuple, steps: tl.tensor,  # of each share
    X_MULTIPLES: tl.constexpr, DY_MULTIPLES: tl.constexpr, RUNS: tl.constexpr, LAYER: tl.constexpr,
    PRODUCTS: tl.constexpr,  # on the tensor cores: 1 or 3. The direct sum has 0
    INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = LAYER.K
    C: tl.constexpr = LAYER.C
    TAPS: tl.constexpr = LAYER.taps
    N, input_size, output_units = extents
    x_strides, dy_strides = times(x_units, X_MULTIPLES), times(dy_units, DY_MULTIPLES)
    output_size = times(output_units, RUNS)
    PIXELS = count(N, output_size).to(INDEX)

    # The forward pass with the roles swapped: here the tap's part of an address is the fixed one.
    share, group, first_k, tap_block = find_tile(LAYER, BLOCK_K, BLOCK_TAPS)
    k = first_k + tl.arange(0, BLOCK_K)  # [K]
    tap = tap_block * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)  # [TAPS], as (r, s, c)
    k_exists, tap_exists = (k < K) | (K % BLOCK_K == 0), (tap < TAPS) | (TAPS % BLOCK_TAPS == 0)
    place, c = divide(tap, C)
    x_taps = (group * C + c).to(INDEX) * x_strides[1]
    if TAPS > C:
        x_taps += offset_of(shifts_of(place, LAYER), x_strides, INDEX)
    dy_channels = (group * K + k).to(INDEX) * dy_strides[1]
    shifts, first_step = shifts_of(place[None, :], LAYER), share.to(INDEX) * steps

    acc, bias = tl.zeros((BLOCK_K, BLOCK_TAPS), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    lost, bias_lost = tl.zeros_like(acc), tl.zeros_like(bias)
    tl.assume(steps > 0)  # if the loop might not run, the assembler serialises its products
    for step in range(steps):
        dy, x = load_operands(
            (first_step + step) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), PIXELS,
            input_size, output_size, x_ptr, x_strides, x_taps, tap_exists, shifts,
            dy_ptr, dy_strides, dy_channels, k_exists, LAYER,
        )  # fmt: skip
        bias, bias_lost = add_compensated(bias, bias_lost, tl.sum(dy.to(tl.float32), 1))
        if PRODUCTS == 0:  # this one takes sums of any length
            acc, lost = add_compensated(acc, lost, tl.dot(dy, x, input_precision="ieee"))
        elif PRODUCTS == 3:
            acc += three_products(raised_halves(dy), raised_halves(x))
        elif x.dtype == tl.float32:
            acc = tl.dot(raised_and_rounded(dy), raised_and_rounded(x), acc)
        else:
            acc = tl.dot(dy, x, acc)
    if PRODUCTS > 0 and x_ptr.dtype.element_ty == tl.float32:
        acc *= 1 / RAISED**2

    rows = (share.to(tl.int64) * LAYER.groups + group) * K + k  # [K]
    tile_ptr = shares_ptr + ((share.to(tl.int64) * LAYER.groups + group) * K + first_k) * TAPS
    offsets = tl.arange(0, BLOCK_K).to(INDEX)[:, None] * TAPS + tap[None, :]
    exists = k_exists[:, None] & tap_exists[None, :]
    tl.store(tile_ptr + offsets, acc, mask=exists)
    if bias_shares_ptr is not None:
        is_first = tap_block[None] == 0  # [1]: Triton 3.9's interpreter takes no scalar in a mask
        tl.store(bias_shares_ptr + rows, bias, mask=k_exists & is_first)
