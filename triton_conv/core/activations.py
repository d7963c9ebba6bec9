"""The activations that a convolution can apply before it stores its output.

Each is written twice. The Triton function takes a block of fp32 accumulators in the kernel. The
torch function is used where autograd needs a derivative. `triton_conv.add_activation` adds a pair.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, z)  # unlike tl.maximum, this keeps a NaN


@triton.jit
def leaky_relu(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, z * 0.01, z)


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """Use `exp2` and `rsqrt`, of one instruction each. `exp` and a division take four each."""
    root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def silu(z: tl.tensor) -> tl.tensor:
    return z * sigmoid(z)


@triton.jit
def gelu(z: tl.tensor) -> tl.tensor:
    return z * 0.5 * (1 + tl.erf(z * 0.7071067811865476))


@triton.jit
def gelu_tanh(z: tl.tensor) -> tl.tensor:
    """Approximate GELU with tanh, using that (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return z * sigmoid(1.5957691216057308 * (z + 0.044715 * z * z * z))


class Activation(NamedTuple):
    in_triton: Any
    in_torch: Callable[[torch.Tensor], torch.Tensor]


ACTIVATIONS = {
    "relu": Activation(relu, F.relu),
    "leaky_relu": Activation(leaky_relu, F.leaky_relu),
    "silu": Activation(silu, F.silu),
    "gelu": Activation(gelu, F.gelu),
    "gelu_tanh": Activation(gelu_tanh, functools.partial(F.gelu, approximate="tanh")),
}
BUILT_IN = frozenset(ACTIVATIONS)


def in_triton(name: str | None) -> Any:
    """Return the function that a kernel's epilogue calls."""
    return None if name is None else ACTIVATIONS[name].in_triton


def activated(z: torch.Tensor, name: str | None) -> torch.Tensor:
    """Apply an activation in torch, as a step of its own, which autograd can differentiate."""
    return z if name is None else ACTIVATIONS[name].in_torch(z)


def check_activation(name: Any) -> None:
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"activation must be None or one of {names}; got {name!r}")
