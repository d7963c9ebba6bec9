"""Write a `triton.Config` as JSON or as a short label, read it back, check it, and vary it."""

import math
import re
from typing import Any

import triton

from triton_conv.autotune.rung import Space

OPTIONS = {"w": "num_warps", "s": "num_stages", "r": "maxnreg"}  # by their letters in a label
FIELDS = "kwargs", *OPTIONS.values()
MOST_TILE = 2**20  # elements, which is Triton's limit for one block
COUNTS = {  # the least and the most of the settings that need not be powers of two
    "SHARES": (1, 256),  # split-K slices: any number of them may suit the GPU's number of SMs
    "num_stages": (0, 64),
    "maxnreg": (0, 256),
}
MOST = {"num_warps": 32}  # a thread block has at most 1,024 threads
LEAST = {"BLOCK_TAPS": 16, "BLOCK_C": 8}  # tl.dot sums 16 terms or more; a complex channel is two


def to_json(config: triton.Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in FIELDS}


def from_json(fields: dict[str, Any]) -> triton.Config:
    """Undo `to_json`. It takes 64.0 for 64, since JSON has only one type of number."""

    def whole(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: whole(it) for name, it in value.items()}
        return int(value) if isinstance(value, float) and value.is_integer() else value

    if not (fields.keys() <= set(FIELDS) and isinstance(fields.get("kwargs"), dict)):
        raise ValueError(
            "config must have the object kwargs, and besides only num_warps, num_stages and "
            f"maxnreg; got {fields}"
        )
    return triton.Config(**whole(fields))


def variants(config: triton.Config, name: str, *values: int) -> list[triton.Config]:
    """Return a copy of the config for each value of one of its `kwargs`."""
    return [from_json(to_json(config) | {"kwargs": config.kwargs | {name: it}}) for it in values]


def label(config: triton.Config) -> str:
    """Name a config by its blocks, options, warps, stages and register cap: '32x16 w2 s3 r168'."""
    blocks = [str(size) for name, size in config.kwargs.items() if name.startswith("BLOCK_")]
    options = [
        name.lower() if value is True else f"{name}={value}"
        for name, value in config.kwargs.items()
        if not name.startswith("BLOCK_") and value is not False and (name, value) != ("SHARES", 1)
    ]
    words = ["x".join(blocks), *options, f"w{config.num_warps}", f"s{config.num_stages}"]
    return " ".join([*words, f"r{config.maxnreg}"] if config.maxnreg else words)


def from_label(text: str, space: Space) -> triton.Config:
    """Undo `label`, for a config of this space's kernel."""
    example = space.configs[0]
    names = [name for name in example.kwargs if name.startswith("BLOCK_")]
    flags = {name.lower(): name for name, it in example.kwargs.items() if isinstance(it, bool)}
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
                options[OPTIONS[word[0]]] = int(word[1:])
            else:
                name, value = word.split("=")
                kwargs[name] = int(value)
    except ValueError:
        raise ValueError(f"expected a label such as {label(example)!r}, got {text!r}") from None
    return checked(triton.Config(kwargs, **options), space)


def checked(config: triton.Config, space: Space) -> triton.Config:
    """Return a copy with its keys in the space's order, which labels rely on.

    It raises if the config was not written for this space's kernel. It need not be in the space.
    """
    if not isinstance(config, triton.Config):
        raise TypeError(f"config must be a triton.Config, got {type(config).__name__}")
    example = space.configs[0].kwargs
    if config.kwargs.keys() != example.keys():
        raise ValueError(f"config must set {', '.join(example)}; got {', '.join(config.kwargs)}")
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    if config.maxnreg is not None:
        settings["maxnreg"] = config.maxnreg
    for name, value in settings.items():
        if wanted := _unmet(name, value, is_flag=isinstance(example.get(name), bool)):
            raise ValueError(f"config's {name} must be {wanted}, got {value!r}")
    blocks = sorted(size for name, size in config.kwargs.items() if name.startswith("BLOCK_"))
    if (tile := math.prod(blocks[-2:])) > MOST_TILE:
        raise ValueError(f"config's blocks make a tile of {tile} elements, of at most {MOST_TILE}")
    ordered = {name: config.kwargs[name] for name in example}
    return from_json(to_json(config) | {"kwargs": ordered})


def _unmet(name: str, value: object, is_flag: bool) -> str | None:
    """Say what a setting must be, or None if it is sound. True is an `int`, but it is no size."""
    if is_flag:
        return None if isinstance(value, bool) else "True or False"
    if name in COUNTS:
        least, most = COUNTS[name]
        fits = type(value) is int and least <= value <= most
        return None if fits else f"a whole number from {least} to {most}"
    least, most = LEAST.get(name, 1), MOST.get(name, MOST_TILE)
    fits = type(value) is int and least <= value <= most and value.bit_count() == 1
    return None if fits else f"a power of two >= {least} and <= {most}"
