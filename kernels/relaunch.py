"""Launching a kernel with less work on the host.

`kernel[grid](...)` inspects every argument on every call to find the compiled variant, which takes
longer than a small layer's kernels run. From lesson 4 on, the rungs remember the answer.
"""

import contextvars
from typing import Any

import torch
import triton

MOST_REMEMBERED = 4096
_compiled: dict[Any, Any] = {}  # machine code only: nothing here depends on a tensor's contents

Made = tuple[Any, int, list[int | None], tuple[Any, ...]]  # code, programs, addresses, values
log = contextvars.ContextVar[list[Made] | None]("log", default=None)  # for a caller who wants one


def launch(
    kernel: triton.JITFunction,
    programs: int,
    tensors: tuple[torch.Tensor, *tuple[torch.Tensor | None, ...]],
    *values: Any,
    **options: int | None,
) -> None:
    """The same as `kernel[(programs,)](*tensors, *values, **options)`; `options` are Triton's."""
    # Triton specialises on a tensor's dtype and 16-byte alignment, and on the other values.
    key, addresses = (id(kernel), tensors[0].get_device(), values, *options.items()), []
    for tensor in tensors:
        addresses.append(address := None if tensor is None else tensor.data_ptr())
        key += (None if tensor is None else tensor.dtype, address and address % 16)
    if compiled := _compiled.get(key):
        compiled[(programs, 1, 1)](*addresses, *values)
    else:
        if len(_compiled) >= MOST_REMEMBERED:
            _compiled.clear()
        compiled = kernel[(programs,)](*tensors, *values, **options)  # None in the interpreter
        _compiled[key] = compiled
    if (made := log.get()) is not None:
        made.append((compiled, programs, addresses, values))


def options_of(config: triton.Config) -> dict[str, int | None]:
    return {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "maxnreg": config.maxnreg,
    }
