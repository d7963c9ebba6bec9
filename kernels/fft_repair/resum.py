"""Summing the listed parts again, with one launch for each part.

How an addition rounds depends on the product and on the running sum's exponent, but hardly on the
sum's last bits. So a chain that starts from the FFT's checkpoint makes nearly the same errors as
the whole sequential sum does there. If all of an output's parts are summed, they are the same.

One thread takes one output. The L1 cache serves a warp 32 words a cycle, if they lie close
together. The list is ordered for that: a warp's outputs share one cache line of weights, and their
windows are neighbours.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import ConvSizes, TensorView, shape_of, sizes_of, view_of
from triton_conv.kernels.common.epilogue import Output, add_bias
from triton_conv.kernels.common.indexing import divide, index_type, window_starts
from triton_conv.kernels.common.launching import count_sms
from triton_conv.kernels.common.workarounds import IN_INTERPRETER
from triton_conv.kernels.fft_repair.chain import Chain, Window, sum_part
from triton_conv.kernels.fft_repair.listing import Listing, stretch_of
from triton_conv.kernels.fft_repair.suspects import LINE, PIXELS

# Under this cap an SM holds five programs, so a part of the ranked shape is one wave.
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
    """End the idle threads, for speed: a load takes as long with all of its threads masked."""
    if not IN_INTERPRETER:
        tl.inline_asm_elementwise(
            "{ .reg .pred idle; setp.ne.s32 idle, $1, 0; @idle exit; mov.s32 $0, 0; }",
            "=r,r", [idle.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


class RepairTensors(NamedTuple):
    x: TensorView
    packed: tl.tensor  # the weight, as [parts, reduction of a part, groups * K]
    bias: tl.tensor
    y: TensorView
    parts: tl.tensor  # each output's sum over each part: [N, groups, parts, K, P, Q]


@triton.jit
def resum_outputs(
    entry: tl.tensor, listed: tl.tensor, part: tl.tensor,  # `entry` and `listed` are [OUTPUTS]
    tensors: RepairTensors, sizes: ConvSizes, SHAPE: tl.constexpr, CHAIN: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = SHAPE.K
    PARTS: tl.constexpr = CHAIN.parts
    x, y = tensors.x, tensors.y
    P, Q = sizes.output
    rest, lane = divide(entry, LINE)
    rest, pixel = divide(rest, tl.cdiv(P * Q, PIXELS) * PIXELS)
    line, n = divide(rest, sizes.N)
    p, q = divide(pixel, Q)
    channel, plane = line * LINE + lane, tl.cast(P, tl.int64) * Q
    group, k = divide(channel, K)
    first_part = ((n * SHAPE.groups + group).to(tl.int64) * PARTS * K + k) * plane + pixel
    parts_ptr = tensors.parts + first_part
    y_ptr = y.ptr + (
        n * y.strides[0] + channel * y.strides[1] + p * y.strides[2] + q * y.strides[3]
    )

    # The checkpoint is the sum of the earlier parts. This part takes their sum over, so if the next
    # part is summed again too, it starts from exactly where this one ends.
    acc = add_parts(tl.zeros(entry.shape, tl.float32), parts_ptr, plane * K, 0, part, PARTS)
    for other in tl.static_range(PARTS - 1):
        tl.store(parts_ptr + plane * K * other, 0.0, mask=listed & (other < part[None]))

    top, left = window_starts((p, q), SHAPE)
    first = n * x.strides[0] + (group * PARTS + part) * SHAPE.C * x.strides[1] + top * x.strides[2]
    weights = tensors.packed + (part.to(tl.int64) * (SHAPE.reduction * SHAPE.groups * K) + channel)
    window = Window(TensorView(x.ptr + first, x.strides), weights, top, left, sizes.input)
    acc = sum_part(acc, window, SHAPE, CHAIN)
    tl.store(parts_ptr + plane * K * part, acc, mask=listed)
    acc = add_parts(acc, parts_ptr, plane * K, part + 1, PARTS, PARTS)
    tl.store(y_ptr, add_bias(acc, tensors.bias, channel, None), mask=listed)


@triton.jit(do_not_specialize=["part", "blocks"])
def resum_kernel(
    tensors: RepairTensors, listing: Listing, part: tl.tensor, blocks: tl.tensor, sizes: ConvSizes,
    SHAPE: tl.constexpr, CHAIN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Only the GPU knows the list's length. So the grid is one wave of programs, which takes as many
    # turns as it needs. The list is cut into even pieces of whole warps, and the longer go first.
    if tl.load(listing.overfull):
        return
    begin, count = stretch_of(listing.ends, part, blocks)
    wave, warps = tl.num_programs(0), tl.cdiv(count, 32)
    pieces = tl.cdiv(count, wave * BLOCK) * wave
    piece = pieces - wave + tl.program_id(0)
    while piece >= 0:
        shorter = pieces - warps % pieces  # the other pieces have one warp more
        first = (piece * (warps // pieces) + tl.maximum(piece - shorter, 0)) * 32
        end = first + (warps // pieces + (piece >= shorter)) * 32
        slot = first + tl.arange(0, BLOCK)  # [OUTPUTS]
        end_threads(slot >= end)
        if first < end:
            entry = tl.load(listing.entries + begin + tl.minimum(slot, count - 1)).to(CHAIN.index)
            resum_outputs(entry, slot < tl.minimum(end, count), part, tensors, sizes, SHAPE, CHAIN)
        piece -= wave


def rows_are_aligned(x: torch.Tensor, problem: Problem) -> bool:
    *outer, inner = x.stride()
    whole_vectors = all(size % 16 == 0 for size in (problem.W, *outer))
    return whole_vectors and inner == 1 and problem.dilation[1] == 1


def resum(
    x: Tensor, packed_w: Tensor, out: Output, parts: Tensor, listing: Listing, problem: Problem
) -> None:
    """Sum the listed parts again, and correct `parts` and y. An overfull list changes nothing."""
    count, wave = parts.shape[2], RESIDENT * count_sms(x.device)
    columns = max(n for n in range(1, MOST_COLUMNS + 1) if problem.S % n == 0)
    aligned, index = rows_are_aligned(x, problem), index_type(x, out.y, problem)
    chain = Chain(count, columns, problem.padded, aligned, index)
    view = view_of(x)
    sizes = sizes_of(problem)
    if aligned:  # to vectorize, the compiler must see that the strides and W are multiples of 16
        view, sizes = TensorView(x, x.stride()), sizes._replace(input=(sizes.input[0], problem.W))
    tensors = RepairTensors(view, packed_w, out.bias, view_of(out.y), parts)
    shape = shape_of(problem, problem.C // problem.groups // count)
    for part in range(count):
        resum_kernel[(wave,)](
            tensors, listing, part, listing.ends.shape[1], sizes, shape, chain, BLOCK_OUTPUTS,
            num_warps=BLOCK_OUTPUTS // 32, maxnreg=REGISTERS if columns <= 32 else None,
        )  # fmt: skip
