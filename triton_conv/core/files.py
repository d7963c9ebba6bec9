"""Writing files, and the error that a command reports in one line."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that an interruption leaves either the old content or the new."""
    path = path.resolve()  # through a symbolic link, not over it
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():  # before the content, which may be private
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class UsageError(Exception):
    """A wrong call: reported in one line, without a traceback."""


def check_destination(flag: str, path: Path) -> None:
    """Raise if a file could not be written, so that a command can fail before it does its work."""
    if os.path.isdir(path):
        raise UsageError(f"{flag} {path} is a folder")
    if os.path.isfile(path) and not os.stat(path).st_mode & 0o222:
        raise UsageError(f"{flag} {path} is read-only")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise UsageError(f"{flag} {path}: {path.parent} is not a folder that can be written")


def write_for_user(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Write JSON with one record on each line, such as a result's row or a table's entry."""

    def text(value: Any, indent: str, is_item: bool) -> str:
        inner = indent + " "
        is_record = is_item and not any(map(holds_records, getattr(value, "values", tuple)()))
        if holds_records(value):
            lines = [text(it, inner, True) for it in value]
        elif isinstance(value, dict) and not is_record and len(json.dumps(value)) > 100:
            lines = [f"{json.dumps(str(k))}: {text(it, inner, False)}" for k, it in value.items()]
        else:
            return json.dumps(value)
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"

    def holds_records(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(it, dict) for it in value)

    write_atomically(path, f"{text(fields, '', False)}\n".encode())
