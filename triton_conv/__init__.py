"""Fast convolution in Triton, one idea at a time."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_conv.api import conv2d, prepare
    from triton_conv.explanation import explain
    from triton_conv.tuning.models import tune

__all__ = ["conv2d", "explain", "prepare", "tune"]
__version__ = "0.1.0"

_MODULES = {"conv2d": "api", "prepare": "api", "explain": "explanation", "tune": "tuning.models"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can turn the interpreter on before Triton loads.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
