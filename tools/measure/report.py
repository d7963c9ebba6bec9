"""Where a measurement goes: a JSON file that names its format, GPU and source (docs/formats.md)."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

from triton_conv.bench import provenance
from triton_conv.core.files import write_atomically

RESULTS = Path(__file__).parents[2] / "docs/results"
SOURCE = provenance.source_digest()  # now, in case a file is edited while the measurement runs


def destination(about: str, *packages: str) -> Path:
    """The file on the command line. Exits before the work if that could not be done or kept."""
    parser = argparse.ArgumentParser(description=about)
    add_file(parser, required=True)
    args = parser.parse_args()
    if not (torch.cuda.is_available() and all(map(importlib.util.find_spec, packages))):
        parser.exit(2, f"this needs {' and '.join(['a GPU', *packages])}\n")
    exit_if_done(parser, args)
    return args.file


def add_file(parser: argparse.ArgumentParser, required: bool = False) -> None:
    about = "where to keep the figures"
    parser.add_argument("file", type=Path, nargs=None if required else "?", help=about)
    parser.add_argument("--resume", action="store_true", help="keep what the file already holds")


def kept(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Any]:
    """The fields that --resume need not measure again. Exits if the file cannot be used."""
    if args.file and not args.file.parent.is_dir():
        parser.exit(2, f"{args.file.parent} is not a folder\n")
    if args.resume and not args.file:
        parser.exit(2, "--resume needs a file\n")
    if not (args.resume and args.file.exists()):
        return {}
    try:
        fields, now = json.loads(args.file.read_bytes()), _origin()
        earlier = {name: fields.pop(name, None) for name in now}
        return fields if provenance.continues(earlier, now) else {}
    except (OSError, ValueError) as error:
        parser.exit(2, f"cannot resume {args.file}: {error}\n")


def exit_if_done(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """For a script that saves only once, at its end."""
    if kept(parser, args):
        parser.exit(0, f"{args.file} is up to date\n")


def _origin() -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(), "source": SOURCE}


def save(path: Path, name: str, version: int, fields: dict[str, Any]) -> None:
    head = {"format": f"triton-conv-{name}", "version": version} | _origin()
    write_atomically(path, f"{json.dumps(head | fields, indent=1)}\n".encode())
