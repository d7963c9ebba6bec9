"""Making Triton's interpreter judge a kernel as a GPU would: its accesses, TF32 and masks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl

from triton_conv.runtime.internals import (
    ARGUMENTS_TO_HOST,
    GridExecutor,
    InterpreterBuilder,
    TensorHandle,
)
from triton_conv.runtime.program import leaves


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    addresses = np.array([tensor.data_ptr()], dtype=np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = np.arange(size) * stride * tensor.element_size()
        addresses = (addresses[:, None] + steps).ravel()
    return addresses


@contextlib.contextmanager
def checked_bounds(report: Callable[[str], None]) -> Iterator[None]:
    """Allow only the elements of the running kernel's arguments: not even the gaps of a view.

    A stray access is masked off, and `report` gets "load" or "store".
    """
    allowed, to_host = np.empty(0), getattr(GridExecutor, ARGUMENTS_TO_HOST)

    def note_arguments(self: Any, *arguments: Any) -> Any:
        nonlocal allowed
        args, kwargs = to_host(self, *arguments)
        tensors = leaves((*args, *kwargs.values()), torch.Tensor)
        allowed = np.sort(np.concatenate([_addresses(tensor) for tensor in tensors]))
        return args, kwargs

    def guarded(kind: str, mask_position: int) -> Any:
        access = getattr(InterpreterBuilder, name := f"create_masked_{kind}")

        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            pointers, mask = args[0].data.astype(np.int64), args[mask_position]
            used = np.broadcast_to(mask.data, pointers.shape).astype(bool)
            touched = pointers[used]
            found = allowed[np.searchsorted(allowed, touched).clip(max=len(allowed) - 1)] == touched
            if not found.all():
                report(kind)
                used[used.copy()] = found
                args = (
                    *args[:mask_position],
                    TensorHandle(used, mask.dtype),
                    *args[mask_position + 1 :],
                )
            return access(self, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, name, checked)

    noting = mock.patch.object(GridExecutor, ARGUMENTS_TO_HOST, note_arguments)
    with noting, guarded("load", 1), guarded("store", 2):
        yield


@contextlib.contextmanager
def real_tf32() -> Iterator[None]:
    """Cut the operands of a TF32 product to 11 significant bits, as a tensor core does."""
    dot = InterpreterBuilder.create_dot

    def cut(operand: Any) -> Any:
        bits = np.ascontiguousarray(operand.data).view(np.int32) & -0x2000
        return TensorHandle(bits.view(np.float32), operand.dtype)

    def truncating(self: Any, a: Any, b: Any, acc: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = cut(a), cut(b)
        return dot(self, a, b, acc, precision, *rest)

    with mock.patch.object(InterpreterBuilder, "create_dot", truncating):
        yield


@contextlib.contextmanager
def boolean_masks() -> Iterator[None]:
    """Keep a comparison of scalars boolean when it is spread over a block.

    The interpreter makes integers of it; Triton 3.9's then refuses `(h < H) & (q < Q)` as a mask.
    """
    splat = InterpreterBuilder.create_splat

    def spreading(self: Any, block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == np.bool_:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(self, block_type, scalar)

    with mock.patch.object(InterpreterBuilder, "create_splat", spreading):
        yield
