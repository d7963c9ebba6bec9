"""What a launcher gets in place of a tensor while it is being recorded."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from triton_conv.kernels.common.copying import copy
from triton_conv.runtime.program import Pointer

FACTS = {"shape", "dtype", "dim", "size", "stride", "numel", "element_size", "is_contiguous"}
VIEWS = {"view", "permute", "transpose", "movedim", "unsqueeze", "unflatten", "expand", "unfold"}
VIEWS |= {"split", "unbind"}
VIEWS_OR_COPIES = {"contiguous", "flatten", "reshape"}


class Unrecordable(Exception):
    """The launcher did something that a program cannot hold. docs/adding_a_rung.md has the list."""


class FakeTensor:
    """It knows its shape and its buffer, and has no data. Its methods do what a tensor's do.

    Views are worked out on a meta tensor, new tensors become a part of the workspace, and copying
    or clearing becomes a launch. Anything else raises `Unrecordable`.
    """

    def __init__(self, recording: Any, buffer: int, meta: torch.Tensor) -> None:
        self.recording, self.buffer, self.meta = recording, buffer, meta
        self.device = recording.device

    @property
    def pointer(self) -> Pointer:
        it = self.meta
        offset = int(it.storage_offset()) * it.element_size()
        return Pointer(self.buffer, offset, tuple(it.shape), it.stride(), it.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in FACTS:
            return getattr(self.meta, name)
        if name in VIEWS or name in VIEWS_OR_COPIES:
            return functools.partial(self._reshaped, name)
        raise Unrecordable(f"a launcher cannot use Tensor.{name}")

    def data_ptr(self) -> int:
        """Return a number that is as aligned as the real address. Launchers ask no more."""
        return self.pointer.offset

    def __len__(self) -> int:
        return len(self.meta)

    def __getitem__(self, index: Any) -> Any:
        return self._reshaped("__getitem__", index)

    def _reshaped(self, name: str, *args: Any, **keywords: Any) -> Any:
        result = getattr(self.meta, name)(*args, **keywords)
        if isinstance(result, tuple):
            return tuple(FakeTensor(self.recording, self.buffer, part) for part in result)
        if result.untyped_storage() is self.meta.untyped_storage():
            return self if result is self.meta else FakeTensor(self.recording, self.buffer, result)
        if name not in VIEWS_OR_COPIES:
            raise Unrecordable(f"Tensor.{name} with these arguments")
        new = self.new_empty_strided(result.shape, result.stride())
        new.view(self.shape).copy_(self)
        return new

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> Any:
        return self.recording.allocate(torch.empty(shape, dtype=dtype or self.dtype, device="meta"))

    def new_empty_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Any:
        meta = torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")
        return self.recording.allocate(meta)

    def new_zeros(self, shape: Any, dtype: torch.dtype | None = None) -> Any:
        return self.new_empty(shape, dtype).zero_()

    def zero_(self: Any) -> Any:
        copy(None, self)
        return self

    def copy_(self: Any, source: Any) -> Any:
        if not isinstance(source, FakeTensor):
            raise Unrecordable("a copy from outside the call")
        copy(source.expand(self.shape), self)
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if not isinstance(out := keywords.pop("out", None), cls):
            raise Unrecordable(f"{function.__name__} with no out=")
        out.recording.note_call(function, (*args, out), keywords)
        return out
