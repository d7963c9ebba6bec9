"""The FFT and the second sum each need the weight in an order of their own. One pass makes both."""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.indices import divide

REORDER_BLOCK = 64


@triton.jit
def reorder_kernel(
    w_ptr: tl.tensor,  # [GROUPS, K, PARTS, TAPS]
    by_part_ptr: tl.tensor,  # [GROUPS, PARTS, K, TAPS]
    packed_ptr: tl.tensor,  # [PARTS, TAPS, GROUPS, K]
    GROUPS: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr, TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rest, channel_block = divide(tl.program_id(0).to(tl.int64), tl.cdiv(GROUPS * K, BLOCK))
    part, tap_block = divide(rest, tl.cdiv(TAPS, BLOCK))
    channel = channel_block * BLOCK + tl.arange(0, BLOCK)[:, None]
    tap = tap_block * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = (channel < GROUPS * K) & (tap < TAPS)

    w = tl.load(w_ptr + (channel * PARTS + part) * TAPS + tap, mask=exists)  # [channels, taps]
    tl.store(packed_ptr + (part * TAPS + tap) * (GROUPS * K) + channel, w, mask=exists)
    if PARTS > 1:
        group, k = divide(channel, K)
        tl.store(by_part_ptr + ((group * PARTS + part) * K + k) * TAPS + tap, w, mask=exists)


def reorder_weight(w: torch.Tensor, groups: int, parts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight with a group for each part, and the same tensor that `pack_weight` returns."""
    (K, C, R, S), w = w.shape, w.contiguous()
    by_part = w.new_empty((K * parts, C // parts, R, S)) if parts > 1 else w
    packed, taps = w.new_empty((C, R, S, K)), C // parts * R * S
    reorder_kernel[(parts * cdiv(taps, REORDER_BLOCK) * cdiv(K, REORDER_BLOCK),)](
        w, by_part, packed, GROUPS=groups, K=K // groups, PARTS=parts, TAPS=taps,
        BLOCK=REORDER_BLOCK, num_warps=8,
    )  # fmt: skip
    return by_part, packed.permute(3, 0, 1, 2)
