"""The public convolutions. Positional arguments mean what they do in `torch.nn.functional`."""

from collections.abc import Sequence

import triton
from torch import Tensor

from triton_conv.prepared import Prepared, prepare
from triton_conv.pytorch.call import call
from triton_conv.pytorch.fusion import add_activation

__all__ = [
    "Prepared", "add_activation", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "prepare",
]  # fmt: skip

Ints = int | Sequence[int]


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv2d` on Triton kernels.

    `padding` may also be "causal": `dilation * (size - 1)` zeros before each axis, and none after.
    `kernel` names a rung, and `config` is a `triton.Config` for it. `precision="tf32"` permits
    TF32 products; it does not demand them. `"torch"` permits them where torch's own flags do.
    `out` receives the result, and is returned.
    The result is `activation(convolution + bias + residual)`, computed before it is stored.
    Bad arguments raise TypeError or ValueError before anything is written.
    """
    options = stride, padding, dilation, groups
    return call(
        2, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv1d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups
    return call(
        1, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv3d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups
    return call(
        3, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )


def conv_transpose1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose1d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, output_padding
    return call(
        1, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose2d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, output_padding
    return call(
        2, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )


def conv_transpose3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1,
    *, kernel: str = "auto", precision: str = "fp32",
    config: triton.Config | None = None, out: Tensor | None = None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose3d`, with the keywords of `conv2d`."""
    options = stride, padding, dilation, groups, output_padding
    return call(
        3, input, weight, bias, options, kernel, precision, config, out, activation, residual
    )
