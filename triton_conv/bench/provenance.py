"""What a result was measured on and with, and whether a later run may add to it."""

import argparse
import datetime
import hashlib
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import triton_conv

NOT_MEASURED = {"command", "module", "json", "plot", "resume"}  # these change no figure


def _digest(texts: Sequence[Sequence[str]]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]


def source_digest(package: Path = Path(triton_conv.__file__).parent) -> str:
    """Of the code, tables and prices. Unlike a commit's name, it also covers uncommitted edits."""
    paths = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith((".py", ".json")) and not name.startswith(".")
    )
    return _digest([(str(it.relative_to(package)), it.read_text("utf-8-sig")) for it in paths])


def machine(timed: bool) -> dict[str, Any]:
    cudnn = torch.backends.cudnn.version() if timed else None
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if timed else None,
        "capability": list(torch.cuda.get_device_capability()) if timed else None,
        "triton_conv": triton_conv.__version__,
        "source": source_digest(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": cudnn and f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
    }


def flags(args: argparse.Namespace, files: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """As they will be read back. A user's file, given as its name and text, gets a digest."""
    given = vars(args) | {"file": {name: _digest([[text]]) for name, text in files}}
    return json.loads(json.dumps({k: v for k, v in given.items() if v and k not in NOT_MEASURED}))


def continues(earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the earlier figures still hold. Those of another source do not, and may be replaced.

    Any other difference is an error, because starting afresh would throw good figures away.
    """
    if earlier.get("source") != now["source"]:
        return False
    then, now = _flattened(earlier), _flattened(now)
    for name in sorted((then.keys() | now.keys()) - {"date"}):
        if then.get(name) != now.get(name):
            raise ValueError(f"its {name} was {then.get(name)}, and is now {now.get(name)}")
    return True


def _flattened(environment: dict[str, Any]) -> dict[str, Any]:
    given = {f"`{name}` flag": value for name, value in environment.get("flags", {}).items()}
    return given | {name: value for name, value in environment.items() if name != "flags"}
