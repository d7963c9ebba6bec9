"""Fast convolution in Triton, one idea at a time."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_conv import nn
    from triton_conv.api import (
        add_activation,
        conv1d,
        conv2d,
        conv3d,
        conv_transpose1d,
        conv_transpose2d,
        conv_transpose3d,
        prepare,
    )
    from triton_conv.nn import convert, revert
    from triton_conv.pytorch.explanation import explain
    from triton_conv.pytorch.takeover import disable, enable, enabled
    from triton_conv.pytorch.warming import warm_up
    from triton_conv.tuning.models import cudnn_convolution, tune

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "add_activation", "convert", "cudnn_convolution", "disable", "enable", "enabled", "explain",
    "nn", "prepare", "revert", "tune", "warm_up",
]  # fmt: skip
__version__ = "0.1.0"

_MODULES = {  # the rest are in api
    "convert": "nn",
    "cudnn_convolution": "tuning.models",
    "disable": "pytorch.takeover",
    "enable": "pytorch.takeover",
    "enabled": "pytorch.takeover",
    "explain": "pytorch.explanation",
    "nn": "nn",
    "revert": "nn",
    "tune": "tuning.models",
    "warm_up": "pytorch.warming",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can turn the interpreter on before Triton loads.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}")
    globals()[name] = module if name == "nn" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
