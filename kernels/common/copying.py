"""Copying between tensors of any strides. A recorded call repacks and clears with this kernel."""

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import cdiv
from triton_conv.kernels.common.args import TensorView, varying
from triton_conv.kernels.common.indexing import divide

COPY_BLOCK = 1024


@triton.jit
def copy_kernel(
    source: TensorView, target: TensorView, sizes: tl.tuple,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy a tile, the first axis fastest. If the source has no pointer, write zeros."""
    LAST: tl.constexpr = len(sizes) - 1
    rest = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    read, write = 0, 0
    for axis in tl.static_range(LAST):
        rest, index = divide(rest, sizes[axis])
        read += index * source.strides[axis]
        write += index * target.strides[axis]
    exists = rest < sizes[LAST]
    block = 0
    if source.ptr is not None:
        block = tl.load(source.ptr + (read + rest * source.strides[LAST]), mask=exists)
    tl.store(target.ptr + (write + rest * target.strides[LAST]), block, mask=exists)


def copy(source: torch.Tensor | None, target: torch.Tensor) -> None:
    """Do `target.copy_(source)` for tensors of one shape, or with no source `target.zero_()`."""
    if not target.numel():
        return
    # Follow the target's memory. Two axes that run on in both tensors merge, and save a division.
    sizes, reads, writes = list[int](), list[int](), list[int]()
    source_strides = [0] * target.dim() if source is None else source.stride()
    for write, read, size in sorted(
        zip(target.stride(), source_strides, target.shape, strict=True)
    ):
        if sizes and (write, read) == (writes[-1] * sizes[-1], reads[-1] * sizes[-1]):
            sizes[-1] *= size
        elif size > 1 or target.numel() == 1:
            sizes, reads, writes = [*sizes, size], [*reads, read], [*writes, write]

    extent = sum(size * (writes[axis] + reads[axis]) for axis, size in enumerate(sizes))
    copy_kernel[(cdiv(target.numel(), COPY_BLOCK),)](
        TensorView(source, varying(*reads)), TensorView(target, varying(*writes)), varying(*sizes),
        INDEX=tl.int32 if extent < 2**30 else tl.int64, BLOCK=COPY_BLOCK,
    )  # fmt: skip
