"""torch's convolution modules on these kernels, and `convert` and `revert`, which swap them."""

import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from triton_conv import api
from triton_conv.autotune import registry
from triton_conv.pytorch import enabled
from triton_conv.runtime.internals import ConvModule, TorchConvModule, may_be_redefined
from triton_conv.runtime.tensors import why_not_here

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

Tensor = torch.Tensor
Model = TypeVar("Model", bound=torch.nn.Module)
PLAIN = {1: "conv1d", 2: "conv2d", 3: "conv3d"}
TRANSPOSED = {1: "conv_transpose1d", 2: "conv_transpose2d", 3: "conv_transpose3d"}


class _Default(str):
    """The default of an argument, which can be told from the same word passed on purpose."""


AUTO, FP32 = _Default("auto"), _Default("fp32")


class _OnTriton(ConvModule):
    """Takes the arguments of torch's module, and the keywords `kernel` and `precision`.

    They are kept as attributes of those names. If `convert` finds that a layer already has such an
    attribute, it leaves that alone, and uses `triton_kernel` or `triton_precision`.
    Unless the module is transposed, `padding` may also be "causal".
    """

    triton_kernel = triton_precision = ""

    def __init__(
        self, *args: Any, kernel: str = "auto", precision: str = "fp32",
        device: Any = None, **keywords: Any,  # `skip_init` looks for `device` by name
    ) -> None:  # fmt: skip
        registry.check_settings(kernel, precision)
        if device is not None:
            keywords["device"] = device
        # torch's constructor refuses the word, so it gets no padding. That is its fifth argument.
        padding = args[4] if args[4:] else keywords.get("padding")
        if causal := isinstance(self, _Plain) and _is_causal(padding):
            if args[4:]:
                args = (*args[:4], 0, *args[5:])
            else:
                keywords["padding"] = 0
        super().__init__(*args, **keywords)
        if causal:
            self.padding = "causal"
        self.kernel, self.precision = kernel, precision
        _mark_as_leaf(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _mark_as_leaf(self)

    def extra_repr(self) -> str:
        kernel, precision = _settings(self)
        return f"{super().extra_repr()}, kernel={kernel!r}, precision={precision!r}"


def _mark_as_leaf(layer: torch.nn.Module) -> None:
    """Make torch.fx keep such a layer whole.

    torch.fx keeps a layer as one `call_module` node if its `__module__` begins with "torch.nn".

    The mark is on the layer, since pickle finds a class by the class's own `__module__`.
    A user's subclass gets none, so it is traced through, like a subclass of torch's layer.
    """
    vars(layer).pop("__module__", None)
    if parametrize.type_before_parametrizations(layer) in ORIGINALS:
        layer.__module__ = "torch.nn"


def _is_causal(padding: Any) -> bool:
    return isinstance(padding, str) and padding == "causal"


def _settings(layer: _OnTriton) -> tuple[str, str]:
    return layer.triton_kernel or layer.kernel, layer.triton_precision or layer.precision


def _needs_torch(input: Any, weight: Any, bias: Any) -> bool:
    """Return whether the call must be made through `torch.nn.functional`."""
    return may_be_redefined(input, weight, bias) or (
        isinstance(input, Tensor) and why_not_here(input) is not None
    )


def _run(
    layer: _OnTriton, name: str, input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """Run one of `torch.nn.functional`'s convolutions, on these kernels if they can run it."""
    (kernel, precision), arguments = _settings(layer), (input, weight, bias, *options)
    if may_be_redefined(input, weight, bias):
        return enabled.under_torchs_rules(kernel, precision, getattr(F, name), *arguments)
    if isinstance(input, Tensor) and why_not_here(input):
        return getattr(F, name)(*arguments)
    return getattr(api, name)(*arguments, kernel=kernel, precision=precision)


class _Plain(_OnTriton):
    def pad_widths(self) -> list[int]:
        """Return the padding as `F.pad` takes it: the two ends of the last axis come first."""
        if not _is_causal(self.padding):
            return super().pad_widths()
        axes = zip(self.kernel_size[::-1], self.dilation[::-1], strict=True)
        return [zeros for size, step in axes for zeros in ((size - 1) * step, 0)]

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self.pad_widths(), mode=self.padding_mode), 0
        elif _is_causal(padding) and _needs_torch(input, weight, bias):
            input, padding = F.pad(input, self.pad_widths()), 0  # torch does not know the word
        options = self.stride, padding, self.dilation, self.groups
        return _run(self, PLAIN[len(self.kernel_size)], input, weight, bias, *options)


class _Transposed(_OnTriton):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        padding = tuple(map(int, self.padding))
        output_padding = self.output_padding_for(input, output_size)
        return _run(
            self, TRANSPOSED[len(self.kernel_size)], input, self.weight, self.bias,
            self.stride, padding, output_padding, self.groups, self.dilation,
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
ORIGINALS = {ours: theirs for theirs, ours in COUNTERPARTS.items()}


def convert(model: Model, *, kernel: str = AUTO, precision: str = FP32) -> Model:
    """Make every convolution module of `model` one of these, in place, and return `model`.

    Only each module's class changes, so parameters, hooks and optimizers carry on as they were.
    A module that is already one of these keeps each setting that is not passed.
    A subclass of torch's modules may compute something else, and is left alone with a warning.
    """
    _check_model(model)
    registry.check_settings(kernel, precision)
    layers = {name: it for name, it in model.named_modules() if isinstance(it, TorchConvModule)}
    for layer in layers.values():
        is_new = _swap_class(layer, COUNTERPARTS)
        for name, value in (("kernel", kernel), ("precision", precision)):
            if is_new or (isinstance(layer, _OnTriton) and not isinstance(value, _Default)):
                is_taken = hasattr(layer, name) if is_new else f"triton_{name}" in vars(layer)
                setattr(layer, f"triton_{name}" if is_taken else name, str(value))

    advice = "Under `with triton_conv.enabled():` every convolution runs on its kernels"
    if left := {name: it for name, it in layers.items() if not isinstance(it, _OnTriton)}:
        count = f"{len(left)} of {len(layers)} convolution layers"
        warnings.warn(f"convert left {count} alone: {_listed(left)}. {advice}", stacklevel=2)
    elif not layers:
        warnings.warn(f"convert found no convolution layer. {advice}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return `model`: each of these modules becomes torch's.

    torch has no causal padding, so a layer that uses it is left alone with a warning.
    """
    _check_model(model)
    for layer in model.modules():
        causal = isinstance(layer, _Plain) and _is_causal(layer.padding)
        if not causal and _swap_class(layer, ORIGINALS):
            for name in ("kernel", "precision"):
                delattr(layer, f"triton_{name}" if f"triton_{name}" in vars(layer) else name)
    if left := {name: it for name, it in model.named_modules() if isinstance(it, _OnTriton)}:
        warnings.warn(f"revert left these layers alone: {_listed(left)}", stacklevel=2)
    return model


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _swap_class(layer: torch.nn.Module, classes: dict[type, type]) -> bool:
    """Give the module the class that `classes` has for it, and return whether there was one."""
    if new := classes.get(parametrize.type_before_parametrizations(layer)):
        if parametrize.is_parametrized(layer):  # torch made it a subclass of its own
            new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
        layer.__class__ = new
        _mark_as_leaf(layer)
    return new is not None


def _listed(layers: dict[str, Any]) -> str:
    """Describe each class once: how many there are, the first one's name, and why."""
    names: dict[type, list[str]] = {}
    for name, layer in layers.items():
        names.setdefault(parametrize.type_before_parametrizations(layer), []).append(name)
    return "; ".join(
        f"{len(found)} of {kind.__name__} (such as {found[0] or 'the model itself'}), which "
        + _why_left(kind)
        for kind, found in names.items()
    )


def _why_left(kind: type) -> str:
    if kind in ORIGINALS:
        return "has causal padding"
    return "is lazy and has not run" if issubclass(kind, LazyModuleMixin) else "is a subclass"
