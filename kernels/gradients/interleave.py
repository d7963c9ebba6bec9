"""Putting the phases of a transposed convolution in their places."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.geometry import Geometry
from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.launching import strides_of, varying
from triton_conv.kernels.common.layout import gather, scatter
from triton_conv.problem import cdiv, next_power_of_2


class Phases(NamedTuple):
    """Along each axis, element j of phase f lands at j * stride + f * dilation + offset."""

    counts: tuple[int, ...]
    lengths: tuple[int, ...]
    offsets: tuple[int, ...]


@triton.jit
def transposed_sum(
    x_ptrs: tl.tensor, w_ptrs: tl.tensor, places: tl.tuple, mask: tl.tensor,
    x_strides: tl.tuple, w_strides: tl.tuple, x_sizes: tl.tuple,
    C: tl.constexpr, FILTER: tl.constexpr, TAPS: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The definition, slowly: each tap that leads from an input to one of these outputs."""
    acc = tl.zeros(mask.shape, tl.float32)
    for term in range(C * TAPS):
        c, rest = tl.cast(term // TAPS, tl.int64), term % TAPS
        x_offsets, w_offset, meets = c * x_strides[1], c * w_strides[0], mask
        for axis in tl.static_range(len(x_sizes)):
            r, rest = tl.cast(rest % FILTER[axis], tl.int64), rest // FILTER[axis]
            start = places[axis][:, None] + PADDING[axis] - r * DILATION[axis]  # [PIXELS, 1]
            i = start // STRIDE[axis]
            meets &= (start >= 0) & (start == i * STRIDE[axis]) & (i < x_sizes[axis])
            x_offsets += i * x_strides[2 + axis]
            w_offset += r * w_strides[2 + axis]
        x = tl.load(x_ptrs + x_offsets, mask=meets, other=0.0).to(tl.float32)
        acc += x * tl.load(w_ptrs + w_offset, mask=meets, other=0.0).to(tl.float32)
    return acc


@triton.jit(do_not_specialize=["N"])
def interleave_kernel(
    phases_ptr: tl.tensor,  # [N, GROUPS * phase * K, *lengths]
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    strides: tl.tuple, x_strides: tl.tuple, w_strides: tl.tuple, y_strides: tl.tuple,
    N: tl.tensor, lengths: tl.tuple, x_sizes: tl.tuple, y_sizes: tl.tuple,
    GROUPS: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    FILTER: tl.constexpr, TAPS: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    PHASES: tl.constexpr, ALL_PHASES: tl.constexpr, OFFSET: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    program, k_blocks = tl.program_id(0).to(INDEX), tl.cdiv(GROUPS * K, BLOCK_K)
    k = program % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    rest = program // k_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    # Peel one axis after another off the pixel's number. Phases go fastest, as they do in y.
    source, target, places, exists, phase_stride = 0, 0, (), True, K * strides[1]
    for axis in tl.static_range(len(lengths) - 1, -1, -1):
        f, j = rest % PHASES[axis], rest // PHASES[axis] % lengths[axis]
        rest = rest // PHASES[axis] // lengths[axis]
        place = j * STRIDE[axis] + f * DILATION[axis] + OFFSET[axis]
        places = (place,) + places
        exists = (place >= 0) & (place < y_sizes[axis]) & exists
        source = f * phase_stride + j * strides[2 + axis] + source
        target = place * y_strides[2 + axis] + target
        phase_stride = phase_stride * PHASES[axis]

    n, group = rest, k // K
    mask = (exists & (n < N))[:, None] & (k < GROUPS * K)[None, :]
    channel = group * ALL_PHASES * K + k % K
    block = gather(phases_ptr + n * strides[0] + source, channel * strides[1], mask, True)

    # A zero that fills a short phase turns an inf into NaN, in outputs that it does not reach.
    if tl.max((block != block).to(tl.int32)):
        images, filters = n.to(tl.int64)[:, None], (group * C).to(tl.int64)[None, :]
        total = transposed_sum(
            x_ptr + images * x_strides[0] + filters * x_strides[1],
            w_ptr + filters * w_strides[0] + (k % K).to(tl.int64)[None, :] * w_strides[1],
            places, mask, x_strides, w_strides, x_sizes, C, FILTER, TAPS, STRIDE, PADDING, DILATION,
        )  # fmt: skip
        block = add_bias(total, bias_ptr, k[None, :], (k < GROUPS * K)[None, :]).to(block.dtype)
    scatter(y_ptr + n * y_strides[0] + target, k * y_strides[1], block, mask)


def interleave_phases(
    result: torch.Tensor, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None,
    y: torch.Tensor, geometry: Geometry, phases: Phases,
) -> None:  # fmt: skip
    """Move `result`, the phases of the transposed convolution of `x`, into `y`."""
    (N, K, *y_sizes), (C, _, *filter_size), groups = y.shape, w.shape, geometry.groups
    block_k = min(next_power_of_2(K), 32 if y.stride(1) == 1 else 8)
    block_pixels = 1024 // block_k
    extent = max(result.numel(), sum(map(math.prod, zip(y.shape, y.stride(), strict=True))))
    interleave_kernel[(cdiv(result.numel() // K, block_pixels) * cdiv(K, block_k),)](
        result, x, w, bias, y, strides_of(result), strides_of(x), w.stride(), strides_of(y),
        N, varying(*phases.lengths), varying(*x.shape[2:]), varying(*y_sizes),
        GROUPS=groups, K=K // groups, C=C // groups,
        FILTER=tuple(filter_size), TAPS=math.prod(filter_size),
        STRIDE=geometry.stride, PADDING=geometry.padding.before, DILATION=geometry.dilation,
        PHASES=phases.counts, ALL_PHASES=math.prod(phases.counts), OFFSET=phases.offsets,
        INDEX=tl.int32 if extent < 2**30 else tl.int64, BLOCK_PIXELS=block_pixels, BLOCK_K=block_k,
    )  # fmt: skip
