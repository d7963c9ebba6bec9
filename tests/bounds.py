"""A bounds check for Triton's interpreter, which reads and writes raw addresses."""

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


def _addresses(tensor):
    addresses = np.array([tensor.data_ptr()], dtype=np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = np.arange(size) * stride * tensor.element_size()
        addresses = (addresses[:, None] + steps).ravel()
    return addresses


def install(monkeypatch):
    """Allow only the elements of the running kernel's arguments: not even the gaps of a view."""
    allowed = None
    to_host = GridExecutor._init_args_hst

    def note_arguments(self, *arguments):
        nonlocal allowed
        args, kwargs = to_host(self, *arguments)
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
        allowed = np.sort(np.concatenate([_addresses(tensor) for tensor in tensors]))
        return args, kwargs

    def guard(name, mask_position):
        access = getattr(InterpreterBuilder, name)

        def checked(self, *args, **kwargs):
            pointers, mask = args[0].data, args[mask_position].data
            touched = pointers[np.broadcast_to(mask, pointers.shape)].astype(np.int64)
            nearest = allowed[np.searchsorted(allowed, touched).clip(max=len(allowed) - 1)]
            assert (nearest == touched).all(), f"{name} is out of bounds"
            return access(self, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    monkeypatch.setattr(GridExecutor, "_init_args_hst", note_arguments)
    guard("create_masked_load", 1)
    guard("create_masked_store", 2)
