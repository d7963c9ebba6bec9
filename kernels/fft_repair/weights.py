"""The FFT and the second sum each need the weight in an order of their own. One pass makes both."""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.indexing import divide

REORDER_BLOCK = 64


@triton.jit
def reorder_kernel(
    w_ptr: tl.tensor,  # [GROUPS, K, PARTS, TERMS]
    by_part_ptr: tl.tensor,  # [GROUPS, PARTS, K, TERMS]
    packed_ptr: tl.tensor,  # [PARTS, TERMS, GROUPS, K]
    GROUPS: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr, TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rest, channel_block = divide(tl.program_id(0).to(tl.int64), tl.cdiv(GROUPS * K, BLOCK))
    part, crs_block = divide(rest, tl.cdiv(TERMS, BLOCK))
    channel = channel_block * BLOCK + tl.arange(0, BLOCK)[:, None]
    crs = crs_block * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = (channel < GROUPS * K) & (crs < TERMS)

    w = tl.load(w_ptr + (channel * PARTS + part) * TERMS + crs, mask=exists)  # [channels, terms]
    tl.store(packed_ptr + (part * TERMS + crs) * (GROUPS * K) + channel, w, mask=exists)
    if PARTS > 1:
        group, k = divide(channel, K)
        tl.store(by_part_ptr + ((group * PARTS + part) * K + k) * TERMS + crs, w, mask=exists)


def reorder_weight(w: torch.Tensor, groups: int, parts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a weight with a group for each part, and the tensor that `pack_weight` returns."""
    (K, C, R, S), w = w.shape, w.contiguous()
    by_part = w.new_empty((K * parts, C // parts, R, S)) if parts > 1 else w
    packed_w, terms = w.new_empty((C, R, S, K)), C // parts * R * S
    reorder_kernel[(parts * cdiv(terms, REORDER_BLOCK) * cdiv(K, REORDER_BLOCK),)](
        w, by_part, packed_w, GROUPS=groups, K=K // groups, PARTS=parts, TERMS=terms,
        BLOCK=REORDER_BLOCK, num_warps=8,
    )  # fmt: skip
    return by_part, packed_w.permute(3, 0, 1, 2)
