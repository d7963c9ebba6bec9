"""The winners of past searches, one JSON file for each GPU in tables/ (see docs/formats.md)."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import triton

from triton_conv.autotune import configs

FORMAT, VERSION = "triton-conv-table", 1
FOLDER = Path(__file__).parent / "tables"


class Table(NamedTuple):
    gpu: str
    capability: tuple[int, int]
    winners: dict[tuple[str, str], triton.Config]  # by (rung, Problem.key)


def read_fields(path: Path) -> dict[str, Any]:
    table = json.loads(path.read_bytes())
    if (table.get("format"), table.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{path} is not a version {VERSION} {FORMAT} file")
    return table


def read_table(path: Path) -> Table:
    table = read_fields(path)
    winners = {
        (entry["kernel"], entry["problem"]): configs.from_json(entry["config"])
        for entry in table["entries"]
    }
    return Table(table["gpu"], tuple(table["capability"]), winners)


@functools.cache
def table_for(gpu: str, capability: tuple[int, int]) -> Table | None:
    """This GPU's own table, or else one from the same architecture: an H200 gets the H100's."""
    tables = [read_table(path) for path in sorted(FOLDER.glob("*.json"))]
    usable = [table for table in tables if table.capability == capability]
    return max(usable, key=lambda table: table.gpu == gpu, default=None)
