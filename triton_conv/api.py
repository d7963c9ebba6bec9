"""The public convolutions. Positional arguments mean what they do in `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from triton_conv.core.activations import ACTIVATIONS, BUILT_IN, Activation, Spelled
from triton_conv.core.geometry import Paddings
from triton_conv.prepared import Prepared, prepare
from triton_conv.pytorch.call import call
from triton_conv.pytorch.request import ConvRequest
from triton_conv.runtime import internals
from triton_conv.runtime.cache import plans

__all__ = [
    "Prepared", "add_activation", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "prepare",
]  # fmt: skip

Ints = int | Sequence[int]


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Paddings = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv2d` on Triton kernels.

    `padding` may also be "causal": `dilation * (size - 1)` zeros before each axis, and none after.
    Or it has an entry for each axis: a number, a (before, after) pair, or "causal".
    `kernel` names a rung, and `config` is a `triton.Config` for it. `precision="tf32"` permits
    TF32 products; it does not demand them. `"torch"` permits them where torch's own flags do.
    `out` receives the result, and is returned.
    The result is `activation(convolution + bias + residual)`, computed before it is stored.
    Bad arguments raise TypeError or ValueError before anything is written.
    """
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    return call(ConvRequest(2, *options), input, weight, bias, out, residual)


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Paddings = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv1d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    return call(ConvRequest(1, *options), input, weight, bias, out, residual)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Paddings = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv3d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    return call(ConvRequest(3, *options), input, weight, bias, out, residual)


def conv_transpose1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv_transpose1d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    request = ConvRequest(1, *options, transposed=True, output_padding=output_padding)
    return call(request, input, weight, bias, out, residual)


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv_transpose2d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    request = ConvRequest(2, *options, transposed=True, output_padding=output_padding)
    return call(request, input, weight, bias, out, residual)


def conv_transpose3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: Spelled = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Compute `torch.nn.functional.conv_transpose3d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, kernel, precision, config, activation
    request = ConvRequest(3, *options, transposed=True, output_padding=output_padding)
    return call(request, input, weight, bias, out, residual)


def add_activation(name: str, in_triton: Any, in_torch: Callable[[Tensor], Tensor]) -> None:
    """Make `activation=name` available to every convolution in this process.

    `in_triton` is a `triton.jit` function from a block of fp32 accumulators to their results.
    `in_torch` is the same function of a tensor. It runs instead where gradients are needed.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise ValueError(f"name must be a string, and none of the built-in names; got {name!r}")
    if not isinstance(in_triton, internals.KERNEL_TYPES) or len(in_triton.arg_names) != 1:
        raise TypeError("in_triton must be a triton.jit function of one argument")
    if not callable(in_torch):
        raise TypeError(f"in_torch must be a function, got {type(in_torch).__name__}")
    ACTIVATIONS[name] = Activation(in_triton, in_torch)
    plans.clear()  # some may have been made for an earlier function of this name
