"""One part of an output's sum, as a chain of multiply-adds in (c, r, s) order.

One thread takes one output, so nothing loaded is used twice and the L1 cache sets the pace. A
*step* of the chain is one row of the filter, or BLOCK_S columns of a wide one.
"""

import triton
import triton.language as tl

from triton_conv.kernels.common.indices import divide
from triton_conv.kernels.common.launching import IN_INTERPRETER

STEPS_AHEAD = tl.constexpr(8)  # whose weights are on their way from device memory


@triton.jit
def load_row(
    x_row: tl.tensor, row_inside: tl.tensor, left: tl.tensor, W: tl.tensor, stride: tl.tensor,
    S: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The words that cover S columns of each window, from column `left`: vectors [OUTPUTS]."""
    words: tl.tuple = ()
    if ALIGNED:
        # A warp's windows start too far apart for one cycle to serve them a word each. Asked for
        # 16 bytes each, the cache takes 8 threads at a time, and those are close enough. So load
        # aligned runs of four around the row, which `shifted` puts into place.
        for first in tl.static_range(0, S + 3, 4):
            column = left - (left & 3) + first
            inside = (row_inside & (column >= 0) & (column < W)) | (first < S and not PADDED)
            pointers = x_row[:, None] + (left >> 2)[:, None] * 4 + first + tl.arange(0, 4)
            run = tl.load(pointers, mask=inside[:, None], other=0.0)  # [OUTPUTS, 4]
            even, odd = tl.split(run.reshape(left.shape[0], 2, 2))
            words += (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    else:
        for s in tl.static_range(S):
            column = left + s * DILATION
            inside = (row_inside & (column >= 0) & (column < W)) | (not PADDED)
            words += (tl.load(x_row + column * stride, mask=inside, other=0.0),)
    return words


@triton.jit
def shifted(words: tl.tuple, s: tl.constexpr, shift: tl.tensor) -> tl.tensor:
    """words[s + shift], where each thread has its own shift from 0 to 3."""
    this = tl.where(shift >= 2, words[s + 2], words[s])
    following = tl.where(shift >= 2, words[s + 3], words[s + 1])  # the next tap's `this`
    return tl.where(shift % 2 == 1, following, this)


@triton.jit
def fetch_into_l2(pointers: tl.tensor) -> None:
    """Only for speed. Unlike a load, it needs no register and nothing waits for it."""
    if not IN_INTERPRETER:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.s32 $0, 0;",
            "=r,l", [pointers], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def load_step(
    step: tl.tensor, x_ptr: tl.tensor, packed_ptr: tl.tensor,
    top: tl.tensor, left: tl.tensor, H: tl.tensor, W: tl.tensor, strides: tl.tuple,
    FILTERS: tl.constexpr, R: tl.constexpr, S: tl.constexpr, DILATION: tl.constexpr,
    PADDED: tl.constexpr, ALIGNED: tl.constexpr, BLOCK_S: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """The step's words of the input, and its BLOCK_S weights."""
    filter_row, block = divide(step, S // BLOCK_S)
    c, r = divide(filter_row, R)
    down, start = r * DILATION[0], left + block * (BLOCK_S * DILATION[1])
    x_row = x_ptr + (c * strides[1] + down * strides[2])
    row_inside = ((top + down >= 0) & (top + down < H)) | (not PADDED)
    words = load_row(x_row, row_inside, start, W, strides[3], BLOCK_S, DILATION[1], PADDED, ALIGNED)

    # The input goes first: its words must be shifted before they are used.
    packed_ptr += step * (BLOCK_S * FILTERS)
    weights: tl.tuple = ()
    for s in tl.static_range(BLOCK_S):
        weights += (tl.load(packed_ptr + s * FILTERS),)
    return words, weights


@triton.jit
def sum_part(
    acc: tl.tensor, x_ptr: tl.tensor, packed_ptr: tl.tensor,  # to the part's first tap: [OUTPUTS]
    top: tl.tensor, left: tl.tensor, H: tl.tensor, W: tl.tensor, strides: tl.tuple,
    FILTERS: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    DILATION: tl.constexpr, PADDED: tl.constexpr, ALIGNED: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Few warps share a multiprocessor, so a step's loads must all be under way together. If they
    # stood just before their sum, the compiler would take them a few at a time to save registers.
    # So each turn of the loop ends with the loads for the next.
    LAST: tl.constexpr = C * R * S // BLOCK_S - 1
    words, weights = load_step(
        tl.cast(0, INDEX), x_ptr, packed_ptr, top, left, H, W, strides,
        FILTERS, R, S, DILATION, PADDED, ALIGNED, BLOCK_S,
    )  # fmt: skip
    for step in range(LAST + 1):
        # All programs walk the filter at about the same pace, so each fetches one tap of a step.
        ahead = tl.minimum(step + STEPS_AHEAD, LAST).to(INDEX) * BLOCK_S
        fetch_into_l2(packed_ptr + (ahead + tl.program_id(0) % BLOCK_S) * FILTERS)
        tl.debug_barrier()  # only for speed: warps that keep in step share their weights in L1
        shift = (left + step % (S // BLOCK_S) * BLOCK_S) & 3
        for s in tl.static_range(BLOCK_S):
            acc = tl.fma(shifted(words, s, shift) if ALIGNED else words[s], weights[s], acc)
        words, weights = load_step(
            tl.minimum(step + 1, LAST).to(INDEX), x_ptr, packed_ptr, top, left, H, W, strides,
            FILTERS, R, S, DILATION, PADDED, ALIGNED, BLOCK_S,
        )  # fmt: skip
    return acc
