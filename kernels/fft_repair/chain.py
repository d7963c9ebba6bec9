"""One part of an output's sum, as a chain of multiply-adds in (c, r, s) order.

One thread takes one output, so nothing loaded is used twice and the L1 cache sets the pace. An
iteration of the chain is one row of the filter, or `CHAIN.columns` taps of a wide one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_conv.kernels.common.args import TensorView
from triton_conv.kernels.common.indexing import divide
from triton_conv.kernels.common.workarounds import IN_INTERPRETER

AHEAD = tl.constexpr(8)  # iterations whose weights are on their way from device memory


class Chain(NamedTuple):
    """How a part is summed, at compile time. `SHAPE.C` is then the channels of one part."""

    parts: int
    columns: int  # of the filter, in each iteration
    padded: bool
    aligned: bool  # every row of the input is made of whole, aligned vectors of four
    index: tl.dtype


class Window(NamedTuple):
    """Each output's window and filter, as [OUTPUTS]. The pointers are to the part's first term."""

    x: TensorView
    packed_ptr: tl.tensor
    top: tl.tensor
    left: tl.tensor
    input_size: tl.tuple


@triton.jit
def load_row(
    x_row: tl.tensor, row_inside: tl.tensor, left: tl.tensor, W: tl.tensor, stride: tl.tensor,
    DILATION: tl.constexpr, CHAIN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load the words that cover S columns of each window from `left` on, each as [OUTPUTS]."""
    S: tl.constexpr = CHAIN.columns
    words: tl.tuple = ()
    if CHAIN.aligned:
        # A warp's windows start too far apart for one cycle to serve them a word each. Asked for
        # 16 bytes each, the cache takes 8 threads at a time, and those are close enough. So load
        # aligned vectors of four around the row, which `shifted` puts into place.
        for first in tl.static_range(0, S + 3, 4):
            column = left - (left & 3) + first
            inside = (row_inside & (column >= 0) & (column < W)) | (first < S and not CHAIN.padded)
            pointers = x_row[:, None] + (left >> 2)[:, None] * 4 + first + tl.arange(0, 4)
            vector = tl.load(pointers, mask=inside[:, None], other=0.0)  # [OUTPUTS, 4]
            even, odd = tl.split(vector.reshape(left.shape[0], 2, 2))
            words += (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    else:
        for s in tl.static_range(S):
            column = left + s * DILATION
            inside = (row_inside & (column >= 0) & (column < W)) | (not CHAIN.padded)
            words += (tl.load(x_row + column * stride, mask=inside, other=0.0),)
    return words


@triton.jit
def shifted(words: tl.tuple, s: tl.constexpr, shift: tl.tensor) -> tl.tensor:
    """Return words[s + shift], where each thread has its own shift from 0 to 3."""
    this = tl.where(shift >= 2, words[s + 2], words[s])
    following = tl.where(shift >= 2, words[s + 3], words[s + 1])  # the next tap's `this`
    return tl.where(shift % 2 == 1, following, this)


@triton.jit
def fetch_into_l2(pointers: tl.tensor) -> None:
    """Prefetch into the L2 cache. Unlike a load, that needs no register and nothing waits."""
    if not IN_INTERPRETER:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.s32 $0, 0;",
            "=r,l", [pointers], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def load_iteration(
    i: tl.tensor, window: Window, SHAPE: tl.constexpr, CHAIN: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Load an iteration's words of the input, and its weights."""
    FILTERS: tl.constexpr = SHAPE.groups * SHAPE.K
    COLUMNS: tl.constexpr = CHAIN.columns
    H, W = window.input_size
    filter_row, block = divide(i, SHAPE.filter[1] // COLUMNS)
    c, r = divide(filter_row, SHAPE.filter[0])
    down, start = r * SHAPE.dilation[0], window.left + block * (COLUMNS * SHAPE.dilation[1])
    x_row = window.x.ptr + (c * window.x.strides[1] + down * window.x.strides[2])
    row_inside = ((window.top + down >= 0) & (window.top + down < H)) | (not CHAIN.padded)
    words = load_row(x_row, row_inside, start, W, window.x.strides[3], SHAPE.dilation[1], CHAIN)

    # The input goes first: its words must be shifted before they are used.
    packed_ptr = window.packed_ptr + i * (COLUMNS * FILTERS)
    weights: tl.tuple = ()
    for s in tl.static_range(COLUMNS):
        weights += (tl.load(packed_ptr + s * FILTERS),)
    return words, weights


@triton.jit
def sum_part(acc: tl.tensor, window: Window, SHAPE: tl.constexpr, CHAIN: tl.constexpr) -> tl.tensor:
    # Few warps share an SM, so an iteration's loads must all be under way together. If they stood
    # just before their sum, the compiler would take them a few at a time to save registers. So each
    # iteration ends with the loads for the next.
    COLUMNS: tl.constexpr = CHAIN.columns
    LAST: tl.constexpr = SHAPE.reduction // COLUMNS - 1
    words, weights = load_iteration(tl.cast(0, CHAIN.index), window, SHAPE, CHAIN)
    for i in range(LAST + 1):
        # All programs walk the filter at about the same pace, so each fetches one tap of a row.
        ahead = tl.minimum(i + AHEAD, LAST).to(CHAIN.index) * COLUMNS + tl.program_id(0) % COLUMNS
        fetch_into_l2(window.packed_ptr + ahead * (SHAPE.groups * SHAPE.K))
        tl.debug_barrier()  # only for speed: warps that keep in step share their weights in L1
        shift = (window.left + i % (SHAPE.filter[1] // COLUMNS) * COLUMNS) & 3
        for s in tl.static_range(COLUMNS):
            acc = tl.fma(shifted(words, s, shift) if CHAIN.aligned else words[s], weights[s], acc)
        following = tl.minimum(i + 1, LAST).to(CHAIN.index)
        words, weights = load_iteration(following, window, SHAPE, CHAIN)
    return acc
