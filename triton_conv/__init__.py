"""Fast convolution in Triton, one idea at a time."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_conv.api import conv2d, prepare

__all__ = ["conv2d", "prepare"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can turn the interpreter on before Triton loads.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from triton_conv import api

    globals()[name] = getattr(api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
