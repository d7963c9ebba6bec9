"""Laying a call's scratch tensors out in one allocation."""

import collections
from collections.abc import Mapping, Sequence

from triton_conv.problem import cdiv
from triton_conv.runtime.program import Step, leaves

ALIGNMENT = 256  # bytes: whole cache lines, as if each had its own allocation


def lay_out(steps: Sequence[Step], sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """The offset of each buffer of `sizes` that the steps use, and the bytes of all together.

    A buffer lives until its last step, and takes the lowest gap that is free. So the chunks of a
    large problem use the same memory, one after the other. Buffers get their places in the order
    of `sizes`, in which the launcher made them. A small one that outlasts the chunks then lies
    below them, and cannot split the gap that one of them leaves.
    """
    used = [[it.buffer for it in leaves(step.args) if it.buffer in sizes] for step in steps]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    waiting = collections.deque(buffer for buffer in sizes if buffer in last)
    offsets: dict[int, int] = {}
    live: list[int] = []
    for index, buffers in enumerate(used):
        live = [buffer for buffer in live if last[buffer] >= index]
        while not all(buffer in offsets for buffer in buffers):
            new = waiting.popleft()
            start = 0
            for other in sorted(live, key=offsets.__getitem__):
                if start + sizes[new] <= offsets[other]:
                    break
                start = max(start, cdiv(offsets[other] + sizes[other], ALIGNMENT) * ALIGNMENT)
            offsets[new] = start
            live.append(new)
    end = max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
    return offsets, cdiv(end, 8) * 8  # so that it can be viewed as any dtype
