"""`triton-conv check`: judge anyone's submission as the leaderboard would."""

import argparse
import codecs
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from triton_conv import leaderboard, registry
from triton_conv.cli import UsageError
from triton_conv.submit import child, procedure, rules
from triton_conv.submit.rules import Finding


def read_file(path: Path) -> bytes:
    """One byte past the limit is enough to tell that a file breaks it."""
    try:
        with path.open("rb") as file:
            return file.read(leaderboard.MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def findings(content: bytes, on_gpu: bool, seed: int, seconds: float | None) -> Iterator[Finding]:
    """A file that breaks a rule is still run, if it can be, so that one check shows every fault."""
    try:
        source = rules.decode(content)
    except rules.Unreadable as error:
        yield Finding("FAIL", str(error))
        return
    if content.startswith(codecs.BOM_UTF8 + b"#!"):
        yield Finding("warning", "save it without the BOM, which hides line 1 from the leaderboard")
    yield from rules.review(source)

    with child.scratch_folder(source) as folder:
        try:
            child.run_as_script(folder, seconds or leaderboard.SCRIPT_SECONDS)
        except child.Stopped as error:  # the leaderboard goes on, too
            yield Finding("warning", f"run as a script, it {error}")
        try:
            for message in child.run(folder, procedure.run, on_gpu, seed, seconds):
                if isinstance(message, Finding):
                    yield message
                elif sys.stderr.isatty():
                    print(f"{message.name} ...\033[K", end="\r", file=sys.stderr, flush=True)
        except child.Stopped as error:
            needs_gpu = not on_gpu and any(
                word in str(error) for word in ("CUDA", "cuda", "NVIDIA")
            )
            yield Finding("FAIL", f"it {error}" + "\nit seems to need a GPU" * needs_gpu)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seed < 2**62:
        raise UsageError(f"--seed must be at least 0 and below 2**62, got {args.seed}")
    on_gpu, failed = not registry.INTERPRETED, False
    for level, text in findings(read_file(args.file), on_gpu, args.seed, args.timeout):
        if sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)
        print(f"{level:8}{textwrap.indent(text, ' ' * 8).lstrip()}", flush=True)
        failed |= level == "FAIL"

    if failed:
        print(f"triton-conv: {args.file} fails the check", file=sys.stderr)
    elif on_gpu:
        print(f"{args.file} passes")
    else:
        print(
            f"{args.file} passes on small shapes. No GPU in use: nothing was timed, and the "
            "interpreter shows neither TF32 nor the order of a long sum."
        )
    return int(failed)
