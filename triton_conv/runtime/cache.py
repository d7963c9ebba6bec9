"""The one cache between a call and its launches: plans, by all that they depend on."""

import collections
import os
from typing import Any, TypeVar

from triton_conv.core.problem import DEFAULT_WORKSPACE_BYTES
from triton_conv.runtime.internals import environment

Kept = TypeVar("Kept")  # a `Plan`, or the `GradientPlans` of the backward operator
MOST_PLANS = 4096
plans: collections.OrderedDict[Any, Any] = collections.OrderedDict()


def key_of(x: Any, w: Any, bias: Any, out: Any, spelling: Any, residual: Any = None) -> Any:
    """Return None for what is no dense tensor: making its plan then raises the proper error."""
    try:
        return (
            spelling, environment.get(b"TRITON_CONV_WORKSPACE_MB"),
            x.shape, x.stride(), x.dtype, x.device, w.shape, w.stride(), w.dtype, w.device,
            None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
            None if out is None else (out.shape, out.stride(), out.dtype, out.device),
            None if residual is None
            else (residual.shape, residual.stride(), residual.dtype, residual.device),
        )  # fmt: skip
    except (AttributeError, RuntimeError):
        return None


def remember(key: Any, plan: Kept) -> Kept:
    """Cache a plan, in place of the oldest. Two threads may both make one, which does no harm.

    No part of a key may compare in Python code, as a dataclass does. Another thread could then
    change the cache in the middle of a lookup, which an `OrderedDict` does not survive.
    """
    plans[key] = plan
    if len(plans) > MOST_PLANS:
        plans.popitem(last=False)
    return plan


def workspace_limit() -> int:
    """Return it in bytes, from TRITON_CONV_WORKSPACE_MB."""
    text = os.environ.get("TRITON_CONV_WORKSPACE_MB", "").strip()
    if not text:
        return DEFAULT_WORKSPACE_BYTES
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"TRITON_CONV_WORKSPACE_MB must be a whole number above 0, got {text!r}")
    return int(text) * 2**20
