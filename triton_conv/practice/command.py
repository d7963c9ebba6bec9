"""`triton-conv exercise`: hand out a starter, or check the reader's file in the interpreter."""

import argparse
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

from triton_conv.cli import UsageError, check_destination
from triton_conv.files import write_atomically
from triton_conv.practice import interpreter, patterns, trial
from triton_conv.practice.catalogue import EXERCISES, Exercise


def run(args: argparse.Namespace) -> int:
    if args.name is None:
        rows = [[e.name, e.lesson, e.title] for e in EXERCISES.values()]
        print(tabulate(rows, ["name", "lesson", "task"]))
        return 0
    if not (exercise := EXERCISES.get(args.name.removesuffix(".py"))):
        raise UsageError(f"there is no exercise {args.name!r}; choose from {', '.join(EXERCISES)}")
    if args.hint or args.solution:
        print(exercise.hint if args.hint else exercise.solution.rstrip())
        return 0

    path = args.file or Path(f"{exercise.name}.py")
    try:
        if not os.path.lexists(path):
            check_destination("the exercise's file", path)
            write_atomically(path, exercise.starter.encode())
            print(f"{exercise.title}\nWrote {path}. Edit it, then run this command again.")
            return 0
        source = trial.read(path)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None

    if faults := check(exercise, source, str(path)):
        print("\n  ".join(faults))
        print(f"Not yet. For a nudge: triton-conv exercise {exercise.name} --hint")
        return 1
    print(f"{path} is right.", flush=True)
    if not torch.cuda.is_available():
        print("No GPU in use: nothing was timed.")
        return 0
    # This process interprets kernels, so another must compile them.
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-P", "-m", "triton_conv.practice.race", exercise.name, str(path)]
    return int(subprocess.run(command, env=env).returncode != 0)


def check(exercise: Exercise, source: str, name: str) -> list[str]:
    """What is wrong on the first shape that fails; nothing if all pass."""
    strays: dict[str, None] = {}

    def note_stray(kind: str) -> None:
        line = _last_line(traceback.extract_stack(), name)
        strays[f"A {kind} reaches outside its tensor, which a mask should prevent. {line}"] = None

    for layer in exercise.layers[:-1]:
        attempt, heading = trial.Trial.of(exercise, layer, "cpu"), f"On {layer.key}:"
        try:
            call, result = attempt.bound(trial.load(source, name))
            with (
                interpreter.checked_bounds(note_stray),
                interpreter.real_tf32(),
                interpreter.boolean_masks(),
                warnings.catch_warnings(action="ignore", category=RuntimeWarning),
            ):
                call()
        except (Exception, SystemExit) as error:
            return [f"{name} does not run:", _in_words(error, name)]
        if not attempt.passes(result):
            return [heading, *patterns.diagnosis(attempt, result), *strays]
        if strays:
            return [heading, "The result is right, by luck.", *strays]
    return []


def _in_words(error: BaseException, name: str) -> str:
    while error.__cause__:  # the interpreter wraps what a kernel raises
        error = error.__cause__
    line = _last_line(traceback.extract_tb(error.__traceback__), name)
    return f"{type(error).__name__}: {error}. {line}".strip()


def _last_line(frames: traceback.StackSummary, name: str) -> str:
    own = [frame for frame in frames if frame.filename == name]
    return f"Line {own[-1].lineno}: {own[-1].line}" if own else ""
