"""A call's launches as data. `recorder.py` makes a program, and `replay.py` runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

Tensor = torch.Tensor


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A tensor, by its place in one of the program's buffers."""

    buffer: int
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, buffers: Sequence[Any]) -> Tensor:
        buffer, start = buffers[self.buffer], self.offset // self.dtype.itemsize
        if buffer.dtype != self.dtype:  # the workspace is bytes
            buffer = buffer.view(self.dtype)
        return buffer.as_strided(self.shape, self.strides, buffer.storage_offset() + start)


@dataclasses.dataclass(frozen=True)
class Descriptor(Pointer):
    """A tensor descriptor: the tensor in memory, and the shape and blocks in which TMA sees it."""

    seen_shape: tuple[int, ...]
    seen_strides: tuple[int, ...]
    block: tuple[int, ...]

    def over(self, base: Any) -> TensorDescriptor:
        return TensorDescriptor(base, [*self.seen_shape], [*self.seen_strides], [*self.block])

    def view(self, buffers: Sequence[Any]) -> Any:
        return self.over(super().view(buffers))


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: triton.KernelInterface
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # all of them, in the order of the kernel's parameters
    options: dict[str, Any]  # Triton's own, such as num_warps

    def run(self, buffers: Sequence[Any]) -> None:
        """Launch the kernel in the ordinary way, which is the only one in the interpreter."""
        self.kernel[self.grid](*replaced(self.args, lambda it: it.view(buffers)), **self.options)


@dataclasses.dataclass(frozen=True)
class TorchCall:
    """A function of torch that writes into `out=`, which is the last of `args`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, buffers: Sequence[Any]) -> None:
        *args, out = replaced(self.args, lambda it: it.view(buffers))
        self.function(*args, out=out, **self.options)


Step = Launch | TorchCall


@dataclasses.dataclass(frozen=True)
class Program:
    """Its buffers are the call's operands, then one workspace, then the constants."""

    steps: tuple[Step, ...]
    workspace_bytes: int
    constants: tuple[Tensor, ...]  # tables that a launcher keeps, and that depend on no data

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def leaves(values: tuple[Any, ...], kind: type = Pointer) -> list[Any]:
    """Return the values of this kind in nested tuples."""
    found = []
    for it in values:
        if isinstance(it, tuple):
            found += leaves(it, kind)
        elif isinstance(it, kind):
            found.append(it)
    return found


def replaced(values: tuple[Any, ...], change: Callable[[Any], Any], kind: Any = Pointer) -> Any:
    """Return the same nested tuples, with each value of this kind changed."""
    items = []
    for it in values:
        if isinstance(it, tuple):
            it = replaced(it, change, kind)
        elif isinstance(it, kind):
            it = change(it)
        items.append(it)
    return getattr(values, "_make", tuple)(items)  # a named tuple stays one
