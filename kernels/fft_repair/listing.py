"""From marks to a list of their places: first all of part 0, then all of part 1, and so on.

The list has a fixed size, so the host need not wait to learn how much of it is used.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.kernels.fft_repair.suspects import LINE, PIXELS


class Listing(NamedTuple):
    places: torch.Tensor  # indices into the marks, in rising order within each part
    ends: torch.Tensor  # [parts, blocks]: where in `places` each block's entries end
    overfull: torch.Tensor  # whether some did not fit


@triton.jit(do_not_specialize=["capacity"])
def list_kernel(
    marks_ptr: tl.tensor, ends_ptr: tl.tensor, places_ptr: tl.tensor, overfull_ptr: tl.tensor,
    capacity: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one block. Its entries begin where those of the block before it end."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    overfull = tl.load(ends_ptr + PARTS * blocks - 1) > capacity
    tl.store(overfull_ptr, overfull, mask=block == 0)
    if not overfull:
        place = block * (PIXELS * LINE) + tl.arange(0, PIXELS * LINE)
        marks = tl.load(marks_ptr + place).to(tl.int32)
        for part in tl.static_range(PARTS):
            marked, earlier = marks >> part & 1, part * blocks + block
            begin = tl.load(ends_ptr + earlier - 1, mask=earlier > 0, other=0)
            tl.store(places_ptr + begin + tl.cumsum(marked) - 1, place, mask=marked != 0)


def list_marks(marks: torch.Tensor, counts: torch.Tensor, capacity: int) -> Listing:
    ends = counts.new_empty(counts.shape)
    torch.cumsum(counts.flatten(), 0, out=ends.flatten())
    places = marks.new_empty(capacity, dtype=torch.int32)
    overfull = marks.new_empty(1, dtype=torch.bool)
    list_kernel[(counts.shape[1],)](marks, ends, places, overfull, capacity, PARTS=len(counts))
    return Listing(places, ends, overfull)
