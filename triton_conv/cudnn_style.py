"""`triton_conv.cudnn_convolution`: the signature of `torch.cudnn_convolution`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from triton_conv.call import call
from triton_conv.tuning.models import tune

_tuned: set[Any] = set()


def cudnn_convolution(
    input: torch.Tensor, weight: torch.Tensor,
    padding: Sequence[int], stride: Sequence[int], dilation: Sequence[int], groups: int,
    benchmark: bool, deterministic: bool, allow_tf32: bool, *, out: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """A 1-D, 2-D or 3-D convolution. The padding comes before the stride.

    `benchmark` tunes a problem the first time that it is seen, and keeps the winners in the user's
    table. Every kernel here is `deterministic`, so that holds whether it is asked for or not.
    """
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"weight must be a torch.Tensor, got {type(weight).__name__}")
    if weight.dim() not in (3, 4, 5):
        raise ValueError(f"weight must have 3, 4 or 5 axes, got {list(weight.shape)}")
    options, precision = (stride, padding, dilation, groups), "tf32" if allow_tf32 else "fp32"
    run = functools.partial(
        call, weight.dim() - 2, input, weight, None, options, "auto", precision, None
    )
    if benchmark and _may_tune(input):
        autocast = torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
        tensors = input.shape, input.stride(), input.dtype, input.device, weight.shape
        if (key := (tensors, repr(options), precision, autocast)) not in _tuned:
            tune(run, None, progress=False)
            _tuned.add(key)
    return run(out)


def _may_tune(input: Any) -> bool:
    """Tuning waits for the GPU, which a trace or a capture cannot."""
    if torch.compiler.is_compiling() or not isinstance(input, torch.Tensor) or input.is_meta:
        return False
    return input.numel() > 0 and not (input.is_cuda and torch.cuda.is_current_stream_capturing())
