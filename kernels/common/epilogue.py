"""What happens to a finished sum before it is stored."""

import triton
import triton.language as tl


@triton.jit
def add_bias(acc: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`channel` broadcasts against `acc`. With no bias, the compiler removes the branch."""
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, mask=mask)
    return acc


@triton.jit
def add_and_activate(
    acc: tl.tensor, residual_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The residual lies in memory as the output does, so the two share their offsets."""
    if residual_ptr is not None:
        acc += tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if ACTIVATION is not None:
        acc = ACTIVATION(acc)
    return acc
