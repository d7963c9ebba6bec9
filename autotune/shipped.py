"""The tables that come with the package: one file for each GPU in tables/."""

import functools
from pathlib import Path

from triton_conv.autotune.store import FORMAT, VERSION, Table, read_fields, read_table

__all__ = [
    "FOLDER",
    "FORMAT",
    "VERSION",
    "Table",
    "read_fields",
    "read_table",
    "table_for",
    "tables_for",
]

FOLDER = Path(__file__).parent / "tables"


@functools.cache
def tables_for(gpu: str, capability: tuple[int, int]) -> list[Table]:
    """This GPU's own table first, then the others of its architecture: an H200 gets the H100's."""
    tables = [read_table(path) for path in sorted(FOLDER.glob("*.json"))]
    usable = [table for table in tables if table.capability == capability]
    return sorted(usable, key=lambda table: table.gpu != gpu)


def table_for(gpu: str, capability: tuple[int, int]) -> Table | None:
    return next(iter(tables_for(gpu, capability)), None)
