"""Tuned tables on disk: their format (see docs/formats.md), and the user's own."""

import dataclasses
import fcntl
import functools
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import triton

from triton_conv.autotune import configs
from triton_conv.autotune.gpus import Gpu
from triton_conv.core.files import write_json

FORMAT, VERSION = "triton-conv-table", 2  # version 1 is version 2 without `trials`
SHIPPED = Path(__file__).parent / "tables"
Key = tuple[str, str]  # (rung, Problem.key)


def _is_time(ms: object) -> bool:
    return isinstance(ms, int | float) and not isinstance(ms, bool) and 0 < ms < math.inf


@dataclasses.dataclass(frozen=True)
class Entry:
    """The winner of one rung on one problem."""

    kernel: str
    problem: str
    config: dict[str, Any]
    ms: float
    triton: str
    # Every config that was tried, by label: its milliseconds, or why it was dropped.
    trials: dict[str, float | str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        kinds = str, str, dict, int | float, str, dict
        for (name, value), kind in zip(vars(self).items(), kinds, strict=True):
            if not isinstance(value, kind) or (name == "ms" and not _is_time(value)):
                raise ValueError(f"its {name} cannot be {value!r}")
        for label, value in self.trials.items():
            if not (isinstance(value, str) or _is_time(value)):
                raise ValueError(f"its trial {label!r} cannot be {value!r}")

    def merged_with(self, newer: "Entry") -> "Entry":
        """Merge two entries, since two tuners may each have tried a part of the space."""
        if self.triton != newer.triton:
            return newer
        tried_again = any(self.trials.get(label) == self.ms for label in newer.trials)
        winner = self if self.trials and not tried_again and self.ms < newer.ms else newer
        return dataclasses.replace(winner, trials=self.trials | newer.trials)


class Table(NamedTuple):
    gpu: str
    capability: tuple[int, int]
    winners: dict[Key, triton.Config]  # of the entries whose config can be read
    entries: dict[Key, Entry]
    path: Path | None = None

    def warn_of(self, key: Key, fault: Exception) -> None:
        """Warn that one entry is skipped. It stays in the file, and the others are still used."""
        entry = f"{self.path}: the entry for {key[0]} on {key[1]}"
        warnings.warn(f"{entry} is skipped: {fault}. Mend it or delete it", stacklevel=1)


def read_table(path: Path) -> Table:
    try:
        fields = json.loads(path.read_bytes())  # bytes, so that json copes with a BOM
        kind, version = fields["format"], fields["version"]
        if kind == FORMAT and version in range(1, VERSION + 1):
            return _table(fields, path)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    raise ValueError(f"{path} is version {version!r} of {kind}, which this release cannot read")


def _table(fields: dict[str, Any], path: Path) -> Table:
    listed = itertools.starmap(_entry, enumerate(fields["entries"], 1))
    entries = {(it.kernel, it.problem): it for it in listed}
    table = Table(fields["gpu"], tuple(fields["capability"]), {}, entries, path)
    for key, entry in entries.items():
        try:
            table.winners[key] = configs.from_json(entry.config)
        except ValueError as error:
            table.warn_of(key, error)
    return table


def _entry(number: int, fields: Any) -> Entry:
    try:
        return Entry(**fields)
    except (ValueError, TypeError) as error:
        known = fields if isinstance(fields, dict) else {}
        name = f"entry {number}, for {known.get('kernel')} on {known.get('problem')}"
        raise ValueError(f"{name}: {error}") from None


def file_name(gpu: str) -> str:
    return re.sub("[^a-z0-9]+", "_", gpu.lower()) + ".json"


def add(path: Path, gpu: str, capability: Iterable[int], new: Iterable[Entry]) -> None:
    """Merge entries into a file. If it cannot be read, raise ValueError and leave it alone."""
    entries = read_table(path).entries if path.exists() else {}
    for entry in new:
        key = entry.kernel, entry.problem
        entries[key] = entries[key].merged_with(entry) if key in entries else entry
    head = {"format": FORMAT, "version": VERSION, "gpu": gpu, "capability": list(capability)}
    table = head | {"entries": [dataclasses.asdict(entries[key]) for key in sorted(entries)]}
    write_json(path, table)


def user_folder() -> Path:
    if chosen := os.environ.get("TRITON_CONV_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton-conv")


class UserTable(NamedTuple):
    path: Path  # where new entries go
    table: Table | None  # None until there are some


def user_table(gpu: Gpu) -> UserTable:
    """Find the user's table. An unreadable file stays, and the next number takes its place."""
    first = user_folder() / file_name(gpu.name)
    for number in itertools.count(1):
        path = first if number == 1 else first.with_suffix(f".{number}.json")
        try:
            status = path.stat()
        except OSError:
            break
        if table := _read_or_warn(path, (status.st_ino, status.st_mtime_ns, status.st_size)):
            return UserTable(path, table)
    return UserTable(path, None)


@functools.lru_cache(16)
def _read_or_warn(path: Path, stamp: tuple[int, int, int]) -> Table | None:
    try:
        return read_table(path)
    except (ValueError, OSError) as error:
        warnings.warn(f"{error}; it is ignored, and will not be overwritten", stacklevel=1)
        return None


def save(gpu: Gpu, entries: Iterable[Entry]) -> Path:
    """Add to the user's table. The lock spans reading and writing, so that no tuner loses work."""
    user_folder().mkdir(parents=True, exist_ok=True)
    with (user_folder() / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system lets go of it if the process dies
        path = user_table(gpu).path
        add(path, gpu.name, gpu.capability, entries)
    return path


@functools.cache
def tables_for(gpu: str, capability: tuple[int, int]) -> list[Table]:
    """List an architecture's shipped tables, this GPU's own first. An H200 gets the H100's."""
    tables = [read_table(path) for path in sorted(SHIPPED.glob("*.json"))]
    usable = [table for table in tables if table.capability == capability]
    return sorted(usable, key=lambda table: table.gpu != gpu)
