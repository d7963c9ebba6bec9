"""torch's convolution modules on these kernels, and `convert`, which swaps them into a model."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize

from triton_conv import api, registry
from triton_conv.problem import format_name
from triton_conv.runtime.internals import ConvModule

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

Tensor = torch.Tensor
Model = TypeVar("Model", bound=torch.nn.Module)
PLAIN = {1: api.conv1d, 2: api.conv2d, 3: api.conv3d}
TRANSPOSED = {1: api.conv_transpose1d, 2: api.conv_transpose2d, 3: api.conv_transpose3d}


def _check(kernel: str, precision: str) -> None:
    registry.check_name(kernel)
    format_name(torch.float32, precision)


class _OnTriton(ConvModule):
    """Takes the arguments of torch's module, and the keywords `kernel` and `precision`."""

    def __init__(
        self, *args: Any, kernel: str = "auto", precision: str = "fp32",
        device: Any = None, **keywords: Any,  # `skip_init` looks for `device` by name
    ) -> None:  # fmt: skip
        _check(kernel, precision)
        if device is not None:
            keywords["device"] = device
        super().__init__(*args, **keywords)
        self.kernel, self.precision = kernel, precision

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.kernel!r}, precision={self.precision!r}"


class _Plain(_OnTriton):
    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self.pad_widths(), mode=self.padding_mode)
            padding = 0
        return PLAIN[len(self.kernel_size)](
            input, weight, bias, self.stride, padding, self.dilation, self.groups,
            kernel=self.kernel, precision=self.precision,
        )  # fmt: skip


class _Transposed(_OnTriton):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        padding, output_padding = (
            tuple(map(int, self.padding)),
            self.output_padding_for(input, output_size),
        )
        return TRANSPOSED[len(self.kernel_size)](
            input, self.weight, self.bias, self.stride, padding, output_padding,
            self.groups, self.dilation, kernel=self.kernel, precision=self.precision,
        )  # fmt: skip


class Conv1d(_Plain, torch.nn.Conv1d):
    pass


class Conv2d(_Plain, torch.nn.Conv2d):
    pass


class Conv3d(_Plain, torch.nn.Conv3d):
    pass


class ConvTranspose1d(_Transposed, torch.nn.ConvTranspose1d):
    pass


class ConvTranspose2d(_Transposed, torch.nn.ConvTranspose2d):
    pass


class ConvTranspose3d(_Transposed, torch.nn.ConvTranspose3d):
    pass


COUNTERPARTS: dict[type, type] = {getattr(torch.nn, name): globals()[name] for name in __all__}


def convert(model: Model, *, kernel: str = "auto", precision: str = "fp32") -> Model:
    """Make every convolution module of `model` one of these, in place, and return `model`.

    Only each module's class changes, so parameters, hooks and optimizers carry on as they were.
    A subclass of torch's modules may compute something else, and is left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    _check(kernel, precision)
    for module in model.modules():
        kind = type(module)
        if counterpart := COUNTERPARTS.get(parametrize.type_before_parametrizations(module)):
            if parametrize.is_parametrized(module):  # torch made it a subclass of its own
                counterpart = type(kind.__name__, (counterpart,), dict(vars(kind)))
            module.__class__ = counterpart
        if isinstance(module, _OnTriton):
            module.kernel, module.precision = kernel, precision
    return model
