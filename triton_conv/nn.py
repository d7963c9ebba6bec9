"""torch's convolution modules on these kernels, and `convert` and `revert`, which swap them."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from triton_conv import api
from triton_conv.autotune import registry
from triton_conv.pytorch import enabled, subclasses
from triton_conv.runtime.internals import ConvModule, TorchConvModule, may_be_redefined
from triton_conv.runtime.tensors import why_not_here

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

Tensor = torch.Tensor
Model = TypeVar("Model", bound=torch.nn.Module)
PLAIN = {1: "conv1d", 2: "conv2d", 3: "conv3d"}
TRANSPOSED = {1: "conv_transpose1d", 2: "conv_transpose2d", 3: "conv_transpose3d"}
_class_of = parametrize.type_before_parametrizations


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
    if _class_of(layer) in ORIGINALS:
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
    def triton_pad_widths(self) -> list[int]:
        """Return the padding as `F.pad` takes it: the two ends of the last axis come first."""
        if not _is_causal(self.padding):
            return super().triton_pad_widths()
        axes = zip(self.kernel_size[::-1], self.dilation[::-1], strict=True)
        return [zeros for size, step in axes for zeros in ((size - 1) * step, 0)]

    def triton_convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self.triton_pad_widths(), mode=self.padding_mode), 0
        elif _is_causal(padding) and _needs_torch(input, weight, bias):
            input, padding = F.pad(input, self.triton_pad_widths()), 0  # torch lacks the word
        options = self.stride, padding, self.dilation, self.groups
        return _run(self, PLAIN[self.triton_rank], input, weight, bias, *options)


class _Transposed(_OnTriton):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        padding = tuple(map(int, self.padding))
        output_padding = self.triton_output_padding(input, output_size)
        return _run(
            self, TRANSPOSED[self.triton_rank], input, self.weight, self.bias,
            self.stride, padding, output_padding, self.groups, self.dilation,
        )  # fmt: skip


class Conv1d(_Plain, torch.nn.Conv1d):
    triton_rank = 1


class Conv2d(_Plain, torch.nn.Conv2d):
    triton_rank = 2


class Conv3d(_Plain, torch.nn.Conv3d):
    triton_rank = 3


class ConvTranspose1d(_Transposed, torch.nn.ConvTranspose1d):
    triton_rank = 1


class ConvTranspose2d(_Transposed, torch.nn.ConvTranspose2d):
    triton_rank = 2


class ConvTranspose3d(_Transposed, torch.nn.ConvTranspose3d):
    triton_rank = 3


COUNTERPARTS: dict[type, type] = {getattr(torch.nn, name): globals()[name] for name in __all__}
ORIGINALS = {ours: theirs for theirs, ours in COUNTERPARTS.items()}


class _Converted:
    """The first base of a converted subclass. The user's class follows, and then one of ours.

    That puts ours just before torch's in the order of methods, where the user's `super()` finds it.
    """

    triton_original: type

    def __init_subclass__(cls) -> None:
        """Skip the user's hook, which may want arguments or register the class by its name."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """Make `type(layer)(...)` a layer of the user's class, whose constructor expects that."""
        self.__class__ = self.triton_original
        type(self).__init__(self, *args, **keywords)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds a class by its name, and this one's name leads to the user's.
        return empty_converted, (self.triton_original,), *super().__reduce_ex__(2)[2:]


def empty_converted(subclass: type) -> Any:
    """Return a converted layer for pickle to fill in. Saved models call this by its name."""
    return object.__new__(_converted_class(subclass))


@functools.cache
def _converted_class(subclass: type) -> type:
    ours = next(COUNTERPARTS[it] for it in subclass.__mro__ if it in COUNTERPARTS)
    attributes = {"triton_original": subclass, "__module__": subclass.__module__}
    return type(subclass.__name__, (_Converted, subclass, ours), attributes)


def convert(model: Model, *, kernel: str = AUTO, precision: str = FP32) -> Model:
    """Make every convolution module of `model` one of these, in place, and return `model`.

    Only each module's class changes, so parameters, hooks and optimizers carry on as they were.
    A module that is already one of these keeps each setting that is not passed.
    A subclass keeps its own code. If that convolves by itself, it is left alone with a warning.
    """
    _check_model(model)
    registry.check_settings(kernel, precision)
    layers = {name: it for name, it in model.named_modules() if isinstance(it, TorchConvModule)}
    left = {name: it for name, it in layers.items() if _why_left(_class_of(it))}
    for path, layer in layers.items():
        kind = _class_of(layer)
        if is_new := path not in left and not isinstance(layer, _OnTriton):
            _swap_class(layer, COUNTERPARTS.get(kind) or _converted_class(kind))
        for name, value in (("kernel", kernel), ("precision", precision)):
            if is_new or (isinstance(layer, _OnTriton) and not isinstance(value, _Default)):
                is_taken = f"triton_{name}" in vars(layer)
                is_taken |= is_new and subclasses.uses(layer, kind, name)
                setattr(layer, f"triton_{name}" if is_taken else name, str(value))

    advice = "Under `with triton_conv.enabled():` every convolution runs on its kernels"
    if left:
        count = f"{len(left)} of {len(layers)} convolution layers"
        listed = _listed(left, _why_left)
        warnings.warn(f"convert left {count} alone: {listed}. {advice}", stacklevel=2)
    elif not layers:
        warnings.warn(f"convert found no convolution layer. {advice}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return `model`: each of these modules becomes torch's.

    torch has no causal padding, so a layer that uses it is left alone with a warning.
    """
    _check_model(model)
    for layer in model.modules():
        kind = _class_of(layer)
        causal = kind in ORIGINALS and _is_causal(layer.padding)
        if not causal and (original := ORIGINALS.get(kind) or vars(kind).get("triton_original")):
            _swap_class(layer, original)
            for name in ("kernel", "precision"):
                delattr(layer, f"triton_{name}" if f"triton_{name}" in vars(layer) else name)
    if left := {name: it for name, it in model.named_modules() if isinstance(it, _OnTriton)}:
        warnings.warn(f"revert left these layers alone: {_listed(left, _why_kept)}", stacklevel=2)
    return model


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _swap_class(layer: torch.nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):  # torch made it a subclass of its own
        new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
    layer.__class__ = new
    _mark_as_leaf(layer)


def _listed(layers: dict[str, Any], why: Callable[[type], str]) -> str:
    """Describe each class once: how many there are, the first one's name, and why."""
    names: dict[type, list[str]] = {}
    for name, layer in layers.items():
        names.setdefault(_class_of(layer), []).append(name)
    return "; ".join(
        f"{len(found)} of {kind.__name__} (such as {found[0] or 'the model itself'}), which "
        + why(kind)
        for kind, found in names.items()
    )


def _why_kept(kind: type) -> str:
    return "has causal padding" if kind in ORIGINALS else "is a subclass"


def _why_left(kind: type) -> str:
    """Return why this package would not run the convolution of such a layer, or "" if it would."""
    if kind in COUNTERPARTS or kind in ORIGINALS:
        return ""
    if issubclass(kind, LazyModuleMixin):
        return "is lazy and has not run"
    order = list(kind.__mro__)
    if not issubclass(kind, _OnTriton):
        if subclasses.depends_on_its_class(kind):
            return "depends on its exact class"
        if base := next((it for it in order if it in COUNTERPARTS), None):
            order[order.index(base) :] = COUNTERPARTS[base].__mro__
    reaches_us = subclasses.forward_reaches((ConvModule, _Transposed), order)
    return "" if reaches_us else "does not leave its convolution to torch's class"
