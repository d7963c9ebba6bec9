"""Putting the phases of a transposed convolution in their places.

Along each axis, element j of phase f lands at j * stride + f * dilation + offset, if that exists.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.layout import gather, scatter
from triton_conv.kernels.relaunch import launch
from triton_conv.problem import cdiv, next_power_of_2

Sizes = tuple[int, ...]


@triton.jit
def interleave_kernel(
    phases_ptr: tl.tensor, y_ptr: tl.tensor,  # phases: [N, GROUPS * phase * K, *lengths]
    strides: tl.tuple, y_strides: tl.tuple, lengths: tl.tuple, y_sizes: tl.tuple, N: tl.tensor,
    GROUPS: tl.constexpr, K: tl.constexpr, PHASES: tl.constexpr, ALL_PHASES: tl.constexpr,
    STRIDE: tl.constexpr, DILATION: tl.constexpr, OFFSET: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    program, k_blocks = tl.program_id(0).to(INDEX), tl.cdiv(GROUPS * K, BLOCK_K)
    k = program % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    rest = program // k_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    # Peel one axis after another off the pixel's number. Phases go fastest, as they do in y.
    source, target, exists, phase_stride = 0, 0, True, K * strides[1]
    for axis in tl.static_range(len(lengths) - 1, -1, -1):
        f, j = rest % PHASES[axis], rest // PHASES[axis] % lengths[axis]
        rest = rest // PHASES[axis] // lengths[axis]
        place = j * STRIDE[axis] + f * DILATION[axis] + OFFSET[axis]
        exists &= (place >= 0) & (place < y_sizes[axis])
        source += f * phase_stride + j * strides[2 + axis]
        target += place * y_strides[2 + axis]
        phase_stride *= PHASES[axis]

    mask = (exists & (rest < N))[:, None] & (k < GROUPS * K)[None, :]
    channel = k // K * ALL_PHASES * K + k % K
    block = gather(phases_ptr + rest * strides[0] + source, channel * strides[1], mask, True)
    scatter(y_ptr + rest * y_strides[0] + target, k * y_strides[1], block, mask)


def interleave_phases(
    phases: torch.Tensor, y: torch.Tensor, groups: int,
    counts: Sizes, stride: Sizes, dilation: Sizes, offset: Sizes,
) -> None:  # fmt: skip
    """`counts` gives the phases along each axis."""
    N, K, *y_sizes = y.shape
    block_k = min(next_power_of_2(K), 32 if y.stride(1) == 1 else 8)
    block_pixels = 2048 // block_k
    extent = max(phases.numel(), sum(map(math.prod, zip(y.shape, y.stride(), strict=True))))
    launch(
        interleave_kernel, cdiv(phases.numel() // K, block_pixels) * cdiv(K, block_k), (phases, y),
        phases.stride(), y.stride(), tuple(phases.shape[2:]), tuple(y_sizes), N,
        groups, K // groups, counts, math.prod(counts), stride, dilation, offset,
        tl.int32 if extent < 2**30 else tl.int64, block_pixels, block_k,
    )  # fmt: skip
