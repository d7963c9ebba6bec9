"""Summing the listed parts again, with one launch for each part.

How an addition rounds depends on the product and on the running sum's exponent, but hardly on the
sum's last bits. So a chain that starts from the FFT's checkpoint makes nearly the same errors as
the whole sequential sum does there. If all of an output's parts are summed, they are the same.

One thread takes one output. The L1 cache serves a warp 32 words a cycle, if they lie close
together. The list is ordered for that: a warp's outputs share one cache line of weights, and their
windows are neighbours.
"""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.indices import divide, index_type
from triton_conv.kernels.common.launching import (
    IN_INTERPRETER,
    count_multiprocessors,
    sizes_of,
    strides_of,
)
from triton_conv.kernels.fft_repair.chain import sum_part
from triton_conv.kernels.fft_repair.listing import Listing, stretch_of
from triton_conv.kernels.fft_repair.suspects import LINE, PIXELS

# Under this cap a multiprocessor holds five programs, so a part of the ranked shape is one wave.
BLOCK_OUTPUTS, REGISTERS, RESIDENT = 128, 96, 5
MOST_COLUMNS = 64  # of the filter at a time. Each takes two registers, so the cap suits only 32


@triton.jit
def add_parts(
    acc: tl.tensor, parts_ptr: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for part in tl.static_range(PARTS):
        wanted = tl.full(acc.shape, part, tl.int32)
        acc += tl.load(parts_ptr + stride * part, (wanted >= first) & (wanted < end), other=0.0)
    return acc


@triton.jit
def end_threads(idle: tl.tensor) -> None:
    """Only for speed. A warp's load takes as long with all its threads masked as with none."""
    if not IN_INTERPRETER:
        tl.inline_asm_elementwise(
            "{ .reg .pred idle; setp.ne.s32 idle, $1, 0; @idle exit; mov.s32 $0, 0; }",
            "=r,r", [idle.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def resum_outputs(
    place: tl.tensor, listed: tl.tensor, part: tl.tensor,  # `place` and `listed` are [OUTPUTS]
    x_ptr: tl.tensor, packed_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    parts_ptr: tl.tensor, x_strides: tl.tuple, y_strides: tl.tuple, sizes: tl.tuple,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, K: tl.constexpr,
    C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr,
    ALIGNED: tl.constexpr, INDEX: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    N, H, W, P, Q = sizes
    rest, lane = divide(place, LINE)
    rest, pixel = divide(rest, tl.cdiv(P * Q, PIXELS) * PIXELS)
    line, n = divide(rest, N)
    p, q = divide(pixel, Q)
    channel, plane = line * LINE + lane, tl.cast(P, tl.int64) * Q
    group, k = divide(channel, K)
    parts_ptr += ((n * GROUPS + group).to(tl.int64) * PARTS * K + k) * plane + pixel
    y_ptr += n * y_strides[0] + channel * y_strides[1] + p * y_strides[2] + q * y_strides[3]

    # The checkpoint is the sum of the earlier parts. This part takes their sum over, so if the next
    # part is summed again too, it starts from exactly where this one ends.
    acc = add_parts(tl.zeros(place.shape, tl.float32), parts_ptr, plane * K, 0, part, PARTS)
    for other in tl.static_range(PARTS - 1):
        tl.store(parts_ptr + plane * K * other, 0.0, mask=listed & (other < part[None]))

    top, left = p * STRIDE[0] - PADDING[0], q * STRIDE[1] - PADDING[1]
    x_ptr += n * x_strides[0] + (group * PARTS + part) * C * x_strides[1] + top * x_strides[2]
    packed_ptr += part.to(tl.int64) * (C * R * S * GROUPS * K) + channel
    acc = sum_part(
        acc, x_ptr, packed_ptr, top, left, H, W, x_strides,
        GROUPS * K, C, R, S, DILATION, PADDED, ALIGNED, INDEX, BLOCK_S,
    )  # fmt: skip
    tl.store(parts_ptr + plane * K * part, acc, mask=listed)
    acc = add_parts(acc, parts_ptr, plane * K, part + 1, PARTS, PARTS)
    tl.store(y_ptr, add_bias(acc, bias_ptr, channel, None), mask=listed)


@triton.jit(do_not_specialize=["part", "blocks"])
def resum_kernel(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    parts_ptr: tl.tensor, places_ptr: tl.tensor, ends_ptr: tl.tensor, overfull_ptr: tl.tensor,
    part: tl.tensor, blocks: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, sizes: tl.tuple,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, K: tl.constexpr,  # K of a group
    C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,  # C of a part
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr,
    ALIGNED: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    # Only the GPU knows the list's length. So the grid is one wave of programs, which takes as many
    # turns as it needs. The list is cut into even shares of whole warps, and the longer go first.
    if tl.load(overfull_ptr):
        return
    begin, count = stretch_of(ends_ptr, part, blocks)
    wave, warps = tl.num_programs(0), tl.cdiv(count, 32)
    shares = tl.cdiv(count, wave * BLOCK) * wave
    share = shares - wave + tl.program_id(0)
    while share >= 0:
        shorter = shares - warps % shares  # the other shares have one warp more
        first = (share * (warps // shares) + tl.maximum(share - shorter, 0)) * 32
        end = first + (warps // shares + (share >= shorter)) * 32
        slot = first + tl.arange(0, BLOCK)  # [OUTPUTS]
        end_threads(slot >= end)
        if first < end:
            resum_outputs(
                tl.load(places_ptr + begin + tl.minimum(slot, count - 1)).to(INDEX),
                slot < tl.minimum(end, count), part,
                x_ptr, packed_ptr, bias_ptr, y_ptr, parts_ptr, x_strides, y_strides, sizes,
                GROUPS, PARTS, K, C, R, S, STRIDE, PADDING, DILATION, PADDED,
                ALIGNED, INDEX, BLOCK_S,
            )  # fmt: skip
        share -= wave


def rows_are_aligned(x: torch.Tensor, problem: Problem) -> bool:
    """Whether every row is made of whole, aligned runs of four taps."""
    *outer, inner = x.stride()
    whole_runs = all(size % 16 == 0 for size in (problem.W, *outer))
    return whole_runs and inner == 1 and problem.dilation[1] == 1


def resum(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    parts: torch.Tensor, listing: Listing, problem: Problem,
) -> None:  # fmt: skip
    """Sum the listed parts again, and correct `parts` and `y`. An overfull list changes nothing."""
    (_, groups, PARTS, K, _, _), wave = parts.shape, RESIDENT * count_multiprocessors(x.device)
    block_s = max(n for n in range(1, MOST_COLUMNS + 1) if problem.S % n == 0)
    aligned, (N, H, W, P, Q) = rows_are_aligned(x, problem), sizes_of(problem)
    # For wide loads the compiler must see that the strides and the width are multiples of 16.
    x_strides, W = (x.stride(), problem.W) if aligned else (strides_of(x), W)
    for part in range(PARTS):
        resum_kernel[(wave,)](
            x, packed, bias, y, parts, *listing, part, listing.ends.shape[1],
            x_strides, strides_of(y), (N, H, W, P, Q), GROUPS=groups, PARTS=PARTS, K=K,
            C=problem.C // groups // PARTS, R=problem.R, S=problem.S,
            STRIDE=problem.stride, PADDING=problem.padding, DILATION=problem.dilation,
            PADDED=problem.padded, ALIGNED=aligned, INDEX=index_type(x, y, problem),
            BLOCK=BLOCK_OUTPUTS, BLOCK_S=block_s, num_warps=BLOCK_OUTPUTS // 32,
            maxnreg=REGISTERS if block_s <= 32 else None,
        )  # fmt: skip
