"""Writing a file so that an interruption leaves either the old content or the new."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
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
    """Refuse before the work, not after it, a file that could not be written."""
    if os.path.isdir(path):
        raise UsageError(f"{flag} {path} is a folder")
    if os.path.isfile(path) and not os.stat(path).st_mode & 0o222:
        raise UsageError(f"{flag} {path} is read-only")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise UsageError(f"{flag} {path}: {path.parent} is not a folder that can be written")
