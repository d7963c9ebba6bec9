"""Copying between tensors of any strides. A recorded call repacks and clears with this kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.indices import divide
from triton_conv.kernels.common.launching import varying

COPY_BLOCK = 1024


@triton.jit(do_not_specialize=["start"])
def copy_kernel(
    source_ptr: tl.tensor, target_ptr: tl.tensor,
    sizes: tl.tuple, source_strides: tl.tuple, target_strides: tl.tuple, start: tl.tensor,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first axis is the fastest. With no `source_ptr`, it writes zeros."""
    LAST: tl.constexpr = len(sizes) - 1
    rest = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    source, target = start, 0
    for axis in tl.static_range(LAST):
        rest, index = divide(rest, sizes[axis])
        source += index * source_strides[axis]
        target += index * target_strides[axis]
    exists = rest < sizes[LAST]
    block = 0
    if source_ptr is not None:
        block = tl.load(source_ptr + (source + rest * source_strides[LAST]), mask=exists)
    tl.store(target_ptr + (target + rest * target_strides[LAST]), block, mask=exists)


def copy(source: torch.Tensor | None, target: torch.Tensor, flipped: Sequence[int] = ()) -> None:
    """`target.copy_(source.flip(flipped))` for tensors of one shape, or `target.zero_()`."""
    if not target.numel():
        return
    start, reads = 0, [0] * target.dim() if source is None else list(source.stride())
    for axis in flipped:
        start, reads[axis] = start + (target.shape[axis] - 1) * reads[axis], -reads[axis]

    # Follow the target's memory. Two axes that run on in both tensors merge, and save a division.
    axes: list[tuple[int, int, int]] = []
    for write, read, size in sorted(zip(target.stride(), reads, target.shape, strict=True)):
        if axes and (write, read) == (axes[-1][0] * axes[-1][2], axes[-1][1] * axes[-1][2]):
            axes[-1] = *axes[-1][:2], axes[-1][2] * size
        elif size > 1:
            axes.append((write, read, size))
    writes, steps, sizes = zip(*axes or [(0, 0, 1)], strict=True)

    extent = sum(size * (write + abs(read)) for write, read, size in axes)
    copy_kernel[(cdiv(target.numel(), COPY_BLOCK),)](
        source, target, varying(*sizes), varying(*steps), varying(*writes), start,
        INDEX=tl.int32 if extent < 2**30 else tl.int64, BLOCK=COPY_BLOCK,
    )  # fmt: skip
