"""From marks to a list of the marked outputs: first all of part 0, then all of part 1, and so on.

The list has a fixed size, so the host need not wait to learn how much of it is used.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.launching import call_packed, packed
from triton_conv.kernels.common.scaling import exponent_of, magnitude
from triton_conv.kernels.fft_repair.suspects import LINE, PIXELS


class Listing(NamedTuple):
    entries: torch.Tensor  # indices into the marks, in rising order within each part
    ends: torch.Tensor  # [parts, blocks]: where in `entries` each block's entries end
    overfull: torch.Tensor  # whether some did not fit


@triton.jit
def stretch_of(ends_ptr: tl.tensor, part: tl.tensor, blocks: tl.tensor) -> tl.tuple:
    """Return where a part's entries begin, and their number."""
    begin = tl.load(ends_ptr + part * blocks - 1, mask=part > 0, other=0)
    end = tl.load(ends_ptr + (part + 1) * blocks - 1)
    return begin, (end - begin).to(tl.int32)


@triton.jit(do_not_specialize=["capacity"])
def list_kernel(
    marks_ptr: tl.tensor, ends_ptr: tl.tensor, entries_ptr: tl.tensor, overfull_ptr: tl.tensor,
    capacity: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """List one block's marks, from where the entries of the block before it end."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    overfull = tl.max(stretch_of(ends_ptr, tl.arange(0, PARTS), blocks)[1]) > capacity
    tl.store(overfull_ptr, overfull, mask=block == 0)
    if not overfull:
        pixel, lane = block * PIXELS + tl.arange(0, PIXELS), tl.arange(0, LINE)[None, :]
        marks = tl.load(marks_ptr + pixel[:, None] * LINE + lane).to(tl.int32)  # [PIXELS, LINE]
        for part in range(PARTS):
            marked, earlier = marks >> part & 1, part * blocks + block
            count = tl.sum(marked, 1)
            slot = tl.load(ends_ptr + earlier - 1, mask=earlier > 0, other=0)
            slot += tl.cumsum(count) - count
            # A pixel seldom has more than two marks. So take them one at a time, the lowest first.
            lanes = tl.sum(marked << lane, 1)  # [PIXELS], with a bit for each marked channel
            while tl.max((lanes != 0).to(tl.int32)) != 0:
                lowest = exponent_of(magnitude((lanes & -lanes).to(tl.float32)))
                tl.store(entries_ptr + slot, pixel * LINE + lowest, mask=lanes != 0)
                slot, lanes = slot + 1, lanes & (lanes - 1)


def list_marks(marks: torch.Tensor, counts: torch.Tensor, capacity: int) -> Listing:
    """Return the list of the marked outputs, with at most `capacity` entries for each part."""
    ends = counts.new_empty(counts.shape)
    torch.cumsum(counts.flatten(), 0, out=ends.flatten())
    entries = marks.new_empty(len(counts) * capacity, dtype=torch.int32)
    overfull = marks.new_empty(1, dtype=torch.bool)
    list_kernel[(counts.shape[1],)](
        marks, ends, entries, overfull, capacity, PARTS=len(counts), num_warps=1
    )
    return Listing(entries, ends, overfull)


@triton.jit
def only_if_kernel(flag_ptr: tl.tensor, KERNEL: tl.constexpr, arguments: tl.tuple) -> None:
    if tl.load(flag_ptr) != 0:
        call_packed(KERNEL, arguments[0], arguments[1:])


class OnlyIf:
    """`OnlyIf(flag, kernel)[grid](...)` is `kernel[grid](...)`, unless the flag is zero by then.

    Only the GPU reads the flag, so the host never waits.
    """

    def __init__(self, flag: torch.Tensor, kernel: triton.JITFunction) -> None:
        self.flag, self.kernel = flag, kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        parameters = inspect.signature(self.kernel.fn).parameters

        def launch(*positional: Any, **keywords: Any) -> None:
            given = dict(zip(parameters, positional, strict=False)) | keywords
            programs = grid(given)
            arguments = packed(self.kernel, **{name: given.pop(name) for name in parameters})
            only_if_kernel[programs](self.flag, self.kernel, arguments, **given)

        return launch
