"""The loader: from a file's text to a module, and from an error back to a line of that file."""

import contextlib
import inspect
import linecache
import re
import sys
import tokenize
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from triton_conv.core.files import UsageError

FILE = "submission.py"  # what a file is called in a child's folder, as on the leaderboard
Convolve = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]  # takes x, w and y; gives y


def read(path: Path) -> str:
    """Read a file as Python would, so with any BOM, line ending or declared encoding."""
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None


def load(text: str | None = None, name: str = FILE) -> types.ModuleType:
    """Execute the text as a new module. With no text, read the file of that name."""
    text = read(Path(name)) if text is None else text
    # Triton reads a kernel's text again, through `linecache`. `splitlines` would number the lines
    # wrongly, because it also breaks at a form feed.
    linecache.cache[name] = len(text), None, [f"{line}\n" for line in text.split("\n")], name
    module = sys.modules["submission"] = types.ModuleType("submission")
    module.__file__ = name
    exec(compile(text, name, "exec", dont_inherit=True), vars(module))
    return module


def custom_kernel(module: types.ModuleType) -> Convolve:
    """Return the leaderboard's entry point, as a function of x, w and y."""
    if not callable(kernel := getattr(module, "custom_kernel", None)):
        raise ImportError("the file defines no function custom_kernel")
    return lambda x, w, y: kernel((x, w, y))


def entry_point(module: types.ModuleType) -> Convolve:
    """Return a submission's `custom_kernel`, a lesson's `conv2d`, or an exercise's `run`."""
    if hasattr(module, "custom_kernel"):
        return custom_kernel(module)
    if hasattr(module, "conv2d"):
        return lambda x, w, y: module.conv2d(x, w)
    if not hasattr(module, "run"):
        raise ImportError("the file defines neither custom_kernel(data) nor conv2d(x, w)")

    def each_image(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for image, output in zip(x, y, strict=True):
            module.run(image, w, output, 1, 0)
        return y

    return each_image


def quote(name: str, number: int | None) -> str:
    """Quote a line of the file, as in 'Line 20: acc += x'."""
    return f"Line {number}: {linecache.getline(name, number).strip()}" if number else ""


def running_line(name: str) -> str:
    """Quote the line of this file that led to the current call."""
    frames = traceback.walk_stack(inspect.currentframe())
    lines = (line for frame, line in frames if frame.f_code.co_filename == name)
    return quote(name, next(lines, None))


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and its causes. The interpreter and the compiler wrap a kernel's errors."""
    yield error
    if error.__cause__:
        yield from causes(error.__cause__)


def locate(error: BaseException, name: str) -> tuple[int | None, str]:
    """Return the file's innermost line that an error passed through, and the error in words."""
    line = None
    for cause in causes(error):
        frames = traceback.extract_tb(cause.__traceback__)
        line = next((it.lineno for it in reversed(frames) if it.filename == name), line)
        line = _compiled_line(cause, name) or line
    words = getattr(cause, "error_message", str(cause)) or ""  # the compiler's, without a listing
    return line, f"{type(cause).__name__}: {words.strip()[:1000]}".removesuffix(": ")


def in_words(error: BaseException, name: str) -> str:
    line, words = locate(error, name)
    return f"{words.removesuffix('.')}. {quote(name, line)}".strip()


def _compiled_line(error: Any, name: str) -> int | None:
    """Return the line of a compiler's error. The compiler counts from the function's `def`."""
    with contextlib.suppress(AttributeError, TypeError, StopIteration):
        header = re.match(r"def \w+\(", error.src)[0]  # type: ignore[index]
        lines = enumerate(linecache.getlines(name))
        return next(i for i, line in lines if line.lstrip().startswith(header)) + error.node.lineno
    return None
