"""Where a measurement goes: a JSON file that names its format and its GPU (docs/formats.md)."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

from triton_conv.files import write_atomically


def destination(about: str, *packages: str) -> Path:
    """The file on the command line. Exits before the work if that could not be done or kept."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("file", type=Path, help="where to keep the figures")
    path = parser.parse_args().file
    if not (torch.cuda.is_available() and all(map(importlib.util.find_spec, packages))):
        parser.exit(2, f"this needs {' and '.join(['a GPU', *packages])}\n")
    if not path.parent.is_dir():
        parser.exit(2, f"{path.parent} is not a folder\n")
    return path


def save(path: Path, name: str, version: int, fields: dict[str, Any]) -> None:
    head = {
        "format": f"triton-conv-{name}",
        "version": version,
        "gpu": torch.cuda.get_device_name(),
    }
    write_atomically(path, f"{json.dumps(head | fields, indent=1)}\n".encode())
