"""The tables that come with the package: one file for each GPU in tables/."""

import functools
from pathlib import Path

from triton_conv.autotune.store import FORMAT, VERSION, Table, read_fields, read_table

__all__ = ["FOLDER", "FORMAT", "VERSION", "Table", "read_fields", "read_table", "table_for"]

FOLDER = Path(__file__).parent / "tables"


@functools.cache
def table_for(gpu: str, capability: tuple[int, int]) -> Table | None:
    """This GPU's own table, or else one from the same architecture: an H200 gets the H100's."""
    tables = [read_table(path) for path in sorted(FOLDER.glob("*.json"))]
    usable = [table for table in tables if table.capability == capability]
    return max(usable, key=lambda table: table.gpu == gpu, default=None)
