"""The leaderboard's rules for a file, which can be checked without running it."""

import ast
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from triton_conv.bench import leaderboard
from triton_conv.core.files import UsageError

GUARD_SECONDS = 300


class Finding(NamedTuple):
    level: Literal["ok", "warning", "FAIL"]
    text: str


class Unreadable(Exception):
    """The file is not a Python program that the leaderboard would take in."""


def read_file(path: Path) -> bytes:
    """Read up to one byte past the size limit, which is enough to tell that a file breaks it."""
    try:
        with path.open("rb") as file:
            return file.read(leaderboard.MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def decode(content: bytes) -> str:
    """Return the source, without a BOM and with plain line ends."""
    if len(content) > leaderboard.MOST_BYTES:
        raise Unreadable(f"the file is over the limit of {leaderboard.MOST_BYTES:,} bytes")
    try:
        source = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
        compile(source, "submission.py", "exec", dont_inherit=True)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line} is not UTF-8; save the file in that encoding") from None
    except SyntaxError as error:
        where = f" on line {error.lineno}" if error.lineno else ""
        raise Unreadable(f"syntax error{where}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:  # null bytes, or nesting too deep
        raise Unreadable(f"Python cannot compile it: {error or type(error).__name__}") from None
    return source


def review(source: str) -> list[Finding]:
    """Return every rule that the source breaks, and then KernelGuard's rating."""
    lines = source.split("\n")
    findings = [*_header(lines), *_forbidden_word(lines), *_imports(source), *_chains(source)]
    return [*(findings or [Finding("ok", "the file's rules")]), kernelguard(source)]


def _broken(number: int, line: str, why: str) -> Finding:
    return Finding("FAIL", f"line {number} {why}: {line.strip()[:100]!r}")


def _header(lines: list[str]) -> Iterator[Finding]:
    allowed = {"leaderboard": [leaderboard.NAME], "gpu": list(leaderboard.GPUS)}
    seen, opening = set(), True
    for number, line in enumerate(lines, 1):
        opening = opening and line.startswith("#")
        if line.split()[:1] != ["#!POPCORN"]:
            continue
        _, key, *values = line.split() if len(line.split()) > 1 else ("", "")
        key = {"gpus": "gpu"}.get(key.lower(), key.lower())
        if not opening:
            yield _broken(number, line, "must open the file, with no blank line or code above it")
        elif key not in allowed or key in seen:
            yield _broken(number, line, "must set leaderboard or gpu, each once")
        elif not values or not set(values) <= set(allowed[key]):
            yield _broken(number, line, f"must name {' or '.join(allowed[key])}")
        elif key == "gpu" and len(values) > 1:
            why = "names several GPUs, and popcorn-cli refuses such a file: submit to one at a time"
            yield Finding("warning", f"line {number} {why}")
        seen.add(key)
    for key, values in allowed.items():
        if key not in seen:
            advice = f"open the file with '#!POPCORN {key} {values[0]}', or submit with --{key}"
            yield Finding("warning", f"the header names no {key}: {advice}")


def target_gpus(source: str) -> list[str]:
    """Return the GPUs that the header names, or else the H100."""
    header = re.search(r"^#!POPCORN +gpus? +(.*)", source, re.MULTILINE | re.IGNORECASE)
    return [gpu for gpu in leaderboard.GPUS if header and gpu in header[1].split()] or ["H100"]


def _forbidden_word(lines: list[str]) -> Iterator[Finding]:
    for number, line in enumerate(lines, 1):
        if "stream" in line.lower():
            yield _broken(number, line, "has the word 'stream', which is refused even in a comment")


def _imports(source: str) -> Iterator[Finding]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            if any(module.split(".")[0] == "triton_conv" for module in modules):
                why = "imports triton_conv, which the leaderboard lacks (see `triton-conv export`)"
                yield _broken(node.lineno, ast.unparse(node), why)


def _chains(source: str) -> Iterator[Finding]:
    """Find chained comparisons. Newer Tritons compile them, so a run here may show no fault."""
    functions = (it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.FunctionDef))
    kernels = (it for it in functions if any("jit" in ast.unparse(d) for d in it.decorator_list))
    for node in (node for kernel in kernels for node in ast.walk(kernel)):
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            why = "has a chained comparison, which the leaderboard's Triton lacks; join two with &"
            yield _broken(node.lineno, ast.unparse(node), why)


def kernelguard(source: str) -> Finding:
    """Run KernelGuard, the leaderboard's screen for submissions that cheat its harness."""
    if importlib.util.find_spec("kernelguard"):
        command = [sys.executable, "-P", "-m", "kernelguard"]  # -P: not one in the working folder
    elif program := shutil.which("kernelguard"):
        command = [program]
    else:
        return Finding("warning", "KernelGuard was not run: `pip install kernelguard`")
    try:
        done = subprocess.run(
            [*command, "--api-mode"],
            input=source.encode(), capture_output=True, timeout=GUARD_SECONDS, check=True,
        )  # fmt: skip
        rating = json.loads(done.stdout.splitlines()[-1])
        patterns = sorted({match["pattern"] for match in rating["matched_patterns"]})
        text = f"KernelGuard rates it {rating['classification']}"
    except (subprocess.SubprocessError, OSError, ValueError, LookupError, TypeError) as error:
        return Finding("warning", f"KernelGuard gave no rating: {error}")
    text += f" ({', '.join(patterns)})" if patterns else ""
    if rating.get("should_filter"):
        return Finding("FAIL", text)
    return Finding("ok" if rating["classification"] == "valid" else "warning", text)
