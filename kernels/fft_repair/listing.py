"""From marks to a list of their places: first all of part 0, then all of part 1, and so on.

The list has a fixed size, so the host need not wait to learn how much of it is used.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import exponent_of, magnitude
from triton_conv.kernels.fft_repair.suspects import LINE, PIXELS


class Listing(NamedTuple):
    places: torch.Tensor  # indices into the marks, in rising order within each part
    ends: torch.Tensor  # [parts, blocks]: where in `places` each block's entries end
    overfull: torch.Tensor  # whether some did not fit


@triton.jit
def stretch_of(ends_ptr: tl.tensor, part: tl.tensor, blocks: tl.tensor) -> tl.tuple:
    """Where a part's entries begin, and their number."""
    begin = tl.load(ends_ptr + part * blocks - 1, mask=part > 0, other=0)
    end = tl.load(ends_ptr + (part + 1) * blocks - 1)
    return begin, (end - begin).to(tl.int32)


@triton.jit(do_not_specialize=["capacity"])
def list_kernel(
    marks_ptr: tl.tensor, ends_ptr: tl.tensor, places_ptr: tl.tensor, overfull_ptr: tl.tensor,
    capacity: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists one block's marks, from where the entries of the block before it end."""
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
                tl.store(places_ptr + slot, pixel * LINE + lowest, mask=lanes != 0)
                slot, lanes = slot + 1, lanes & (lanes - 1)


def list_marks(marks: torch.Tensor, counts: torch.Tensor, capacity: int) -> Listing:
    """`capacity` is the most entries that one part may have."""
    ends = counts.new_empty(counts.shape)
    torch.cumsum(counts.flatten(), 0, out=ends.flatten())
    places = marks.new_empty(len(counts) * capacity, dtype=torch.int32)
    overfull = marks.new_empty(1, dtype=torch.bool)
    list_kernel[(counts.shape[1],)](
        marks, ends, places, overfull, capacity, PARTS=len(counts), num_warps=1
    )
    return Listing(places, ends, overfull)
