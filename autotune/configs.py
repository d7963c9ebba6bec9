"""A `triton.Config` as JSON, as a short label, and checked against a space."""

import re
from typing import Any

import triton

from triton_conv.autotune.rung import Space

FIELDS = {"kwargs", "num_warps", "num_stages", "maxnreg"}
MOST_SHARES = 256
LEAST = {"BLOCK_TAPS": 16, "BLOCK_C": 8}  # tl.dot sums 16 terms or more; a complex channel is two


def to_json(config: triton.Config) -> dict[str, Any]:
    return {
        "kwargs": config.kwargs,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "maxnreg": config.maxnreg,
    }


def from_json(fields: dict[str, Any]) -> triton.Config:
    return triton.Config(**fields)


def label(config: triton.Config) -> str:
    """Blocks, options, warps, stages and register cap: '32x128x16 along_pixels w2 s3 r168'."""
    blocks = [str(size) for name, size in config.kwargs.items() if name.startswith("BLOCK_")]
    options = [
        name.lower() if value is True else f"{name}={value}"
        for name, value in config.kwargs.items()
        if not name.startswith("BLOCK_") and value is not False and (name, value) != ("SHARES", 1)
    ]
    cap = [f"r{config.maxnreg}"] if config.maxnreg else []
    return " ".join(
        ["x".join(blocks), *options, f"w{config.num_warps}", f"s{config.num_stages}", *cap]
    )


def from_label(text: str, space: Space) -> triton.Config:
    """The inverse of `label`, for a config of this space's kernel."""
    example = space.configs[0]
    names = [name for name in example.kwargs if name.startswith("BLOCK_")]
    flags = {
        name.lower(): name for name, value in example.kwargs.items() if isinstance(value, bool)
    }
    blocks, *words = text.split() or [""]
    kwargs: dict[str, Any] = dict.fromkeys(flags.values(), False)
    kwargs |= {"SHARES": 1} if "SHARES" in example.kwargs else {}
    options = {}
    try:
        kwargs |= dict(zip(names, map(int, blocks.split("x")), strict=True))
        for word in words:
            if word in flags:
                kwargs[flags[word]] = True
            elif re.fullmatch(r"[wsr]\d+", word):
                options[{"w": "num_warps", "s": "num_stages", "r": "maxnreg"}[word[0]]] = int(
                    word[1:]
                )
            else:
                name, value = word.split("=")
                kwargs[name] = int(value)
    except ValueError:
        raise ValueError(f"expected a label such as {label(example)!r}, got {text!r}") from None
    return checked(triton.Config(kwargs, **options), space)


def checked(config: triton.Config, space: Space) -> triton.Config:
    """A copy with its keys in the space's order, which labels rely on.

    Raises if the config was not written for this space's kernel. It need not be in the space.
    """
    if not isinstance(config, triton.Config):
        raise TypeError(f"config must be a triton.Config, got {type(config).__name__}")
    example = space.configs[0].kwargs
    if config.kwargs.keys() != example.keys():
        raise ValueError(f"config must set {', '.join(example)}; got {', '.join(config.kwargs)}")
    for name, value in {**config.kwargs, "num_warps": config.num_warps}.items():
        if isinstance(example.get(name), bool):
            if not isinstance(value, bool):
                raise ValueError(f"config's {name} must be True or False, got {value!r}")
            continue
        if name == "SHARES" and isinstance(value, int) and 0 < value <= MOST_SHARES:
            continue  # any number of them may suit the GPU's number of multiprocessors
        least = LEAST.get(name, 1)
        if not isinstance(value, int) or value < least or value & (value - 1):
            raise ValueError(f"config's {name} must be a power of two >= {least}, got {value!r}")
    for name, value in (("num_stages", config.num_stages), ("maxnreg", config.maxnreg)):
        if value is not None and not (isinstance(value, int) and value >= 0):
            raise ValueError(f"config's {name} must be a whole number, got {value!r}")
    ordered = {name: config.kwargs[name] for name in example}
    return from_json(to_json(config) | {"kwargs": ordered})
