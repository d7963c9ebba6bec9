"""Turning a launcher into a `Program`, by running it once on fake tensors.

The launcher is ordinary code that says `kernel[grid](...)`. While it is being recorded, such a
launch is written down and does not run.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.core.problem import cdiv
from triton_conv.runtime.compiling import Threads
from triton_conv.runtime.fake_tensor import FakeTensor, Unrecordable
from triton_conv.runtime.internals import dispatch_modes, is_recorded, launches_go_to
from triton_conv.runtime.program import (
    Descriptor,
    Launch,
    Pointer,
    Program,
    Step,
    TorchCall,
    leaves,
    replaced,
)

Tensor = torch.Tensor
TENSORS = FakeTensor, Tensor, TensorDescriptor


class Recording:
    """Until it is finished, every scratch tensor and every constant is a buffer of its own."""

    def __init__(self, operands: int, device: torch.device) -> None:
        self.device, self.operands = device, operands
        self.steps: list[Step] = []
        self.scratch: dict[int, int] = {}  # bytes, by buffer
        self.outside: dict[int, weakref.ref[Tensor]] = {}  # real tensors, by buffer

    def _next_buffer(self) -> int:
        return self.operands + len(self.scratch) + len(self.outside)

    def allocate(self, meta: Tensor) -> FakeTensor:
        self.scratch[buffer := self._next_buffer()] = meta.untyped_storage().nbytes()
        return FakeTensor(self, buffer, meta)

    def _pointer(self, tensor: FakeTensor | Tensor | TensorDescriptor) -> Pointer:
        if isinstance(tensor, TensorDescriptor):
            seen = map(tuple, (tensor.shape, tensor.strides, tensor.block_shape))
            return Descriptor(*vars(self._pointer(tensor.base)).values(), *seen)
        if isinstance(tensor, FakeTensor):
            return tensor.pointer
        known = (buffer for buffer, held in self.outside.items() if held() is tensor)
        self.outside[buffer := next(known, self._next_buffer())] = weakref.ref(tensor)
        return Pointer(buffer, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def note_launch(self, kernel: Any, grid: Any, args: Any, keywords: Any) -> None:
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        if not given.keys() >= set(kernel.arg_names):
            raise Unrecordable("a launch that leaves out an argument")
        x, y, z = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
        args = replaced(tuple(map(given.pop, kernel.arg_names)), self._pointer, TENSORS)
        self.steps.append(Launch(kernel, (x, y, z), args, given))

    def note_call(self, function: Callable[..., Any], args: Any, keywords: Any) -> None:
        if [*leaves(tuple(keywords.values()), FakeTensor)]:
            raise Unrecordable("a tensor that is passed to torch by keyword")
        args = replaced(args, self._pointer, TENSORS)
        self.steps.append(TorchCall(function, args, keywords))

    def finish(self) -> Program:
        # A real tensor that outlives the launcher is a table that it keeps. Any other was scratch
        # memory that it took from torch directly, and calls must not share that.
        constants = tuple(
            tensor for held in self.outside.values() if (tensor := held()) is not None
        )
        if len(constants) < len(self.outside):
            raise Unrecordable("a tensor that is not made from an operand's new_empty")
        offsets, size = lay_out(self.steps, self.scratch)
        places = {buffer: (self.operands, offset) for buffer, offset in offsets.items()}
        places |= {buffer: (self.operands + 1 + i, 0) for i, buffer in enumerate(self.outside)}

        def moved(it: Pointer) -> Pointer:
            if it.buffer < self.operands:
                return it
            buffer, offset = places[it.buffer]
            return dataclasses.replace(it, buffer=buffer, offset=offset + it.offset)

        steps = (dataclasses.replace(step, args=replaced(step.args, moved)) for step in self.steps)
        return Program(tuple(steps), size, constants)


def record(
    launcher: Callable[..., object], operands: Sequence[Tensor | None], device: torch.device,
    keeps_tables: bool = True,
) -> Program:  # fmt: skip
    """Return what `launcher(*operands)` would do, for meta tensors."""
    recording = Recording(len(operands), device)
    fakes = [it if it is None else FakeTensor(recording, i, it) for i, it in enumerate(operands)]

    def run() -> None:
        with launches_go_to(recording.note_launch):
            launcher(*fakes)

    # A table that is made in a new thread does not land in the memory pool of a CUDA graph that
    # torch.compile is warming up. Nor can a tracer or a dispatch mode see what that thread does.
    # But starting a thread takes about as long as the recording.
    if keeps_tables or dispatch_modes() or is_recorded():
        with Threads(1) as thread:
            thread.submit(run).result()
    else:
        run()
    program = recording.finish()
    if program.constants and not keeps_tables:
        raise Unrecordable("a table, in a rung without `keeps_tables`")
    return program


ALIGNMENT = 256  # bytes: whole cache lines, as if each had its own allocation


def lay_out(steps: Sequence[Step], sizes: Mapping[int, int]) -> tuple[dict[int, int], int]:
    """Return the offset in the workspace of each buffer that the steps use, and its whole size.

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
