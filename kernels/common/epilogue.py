"""What happens to a finished sum before it is stored."""

import triton
import triton.language as tl


@triton.jit
def add_bias(acc: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`channel` broadcasts against `acc`. With no bias, the compiler removes the branch."""
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, mask=mask)
    return acc
