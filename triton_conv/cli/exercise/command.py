"""`triton-conv exercise`: hand out a starter, or check and compile the reader's file."""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tabulate import tabulate

from triton_conv.autotune.gpus import KNOWN
from triton_conv.cli.exercise import patterns, speed
from triton_conv.cli.exercise.catalogue import EXERCISES, Exercise
from triton_conv.cli.exercise.trial import Run, Trial, Verdict, time_both
from triton_conv.core.files import UsageError, check_destination, write_for_user
from triton_conv.runtime import internals
from triton_conv.testing import child, compiling, imitation, interpreter, source
from triton_conv.testing.launches import NO_PIN, Pin, dry_run, pinned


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
    if not os.path.lexists(path):
        check_destination("the exercise's file", path)
        write_for_user(path, exercise.starter.encode())
        print(f"{exercise.title}\nWrote {path}. Edit it, then run this command again.")
        return 0

    text = source.read(path)
    faults = check(exercise, text, str(path))
    verdict = Verdict(False, faults) if faults else _in_a_child(compile_and_grade, exercise, text)
    if not verdict.passed:
        print("\n".join(verdict.lines).replace("\n", "\n  "))
        print(f"Not yet. For a nudge: triton-conv exercise {exercise.name} --hint")
        return 1
    print(f"{path} is right, and compiles for the H100.", *verdict.lines, sep="\n  ", flush=True)
    if not torch.cuda.is_available():
        print("No GPU in use: nothing was timed.")
        return 0
    verdict = _in_a_child(time_both, exercise, text)
    print(*verdict.lines, sep="\n  ")
    return 0 if verdict.passed else 1


def _in_a_child(
    job: Callable[[Exercise, str], Iterator[Verdict]], exercise: Exercise, text: str
) -> Verdict:
    """Run a job that compiles kernels. It needs another process, because this one interprets."""
    with child.scratch_folder(text) as folder:
        try:
            (verdict,) = child.run(folder, job, exercise, text)
        except child.Stopped as error:
            return Verdict(False, ["The interpreter let it pass, but:", f"it {error}"])
    return verdict


def check(exercise: Exercise, text: str, name: str) -> list[str]:
    """Return what is wrong with the first config and shape that fail in the interpreter."""
    if exercise.must_keep not in text:
        return [f"Keep `{exercise.must_keep}` as the starter has it, and mend the kernel."]
    try:
        for layer in exercise.layers[:-1]:
            trial = Trial.of(exercise, layer, "cpu")
            call, result = trial.bound(source.load(text, name).run)
            with imitation.cuda_on("cpu"):  # or the file's new tensors may hold an earlier answer
                pins = dry_run(call).pins
            if trial.passes(result):
                return ["The result is right even if no kernel runs. Compute it in Triton."]
            for pin in pins:
                if faults := _faults(trial, source.load(text, name).run, name, pin):
                    return faults
            if len({pin.code for pin in pins}) < exercise.least_configs:
                least = exercise.least_configs
                return [f"The result is right. Now give @triton.autotune {least} configs or more."]
    except (Exception, SystemExit) as error:
        return [f"{name} does not run:", source.in_words(error, name)]
    return []


def _faults(trial: Trial, run: Run, name: str, pin: Pin) -> list[str]:
    heading = f"With {trial.sizes}{'' if pin == NO_PIN else f', {pin}'}:"
    call, result = trial.bound(run)
    with interpreter.checked(name) as report, pinned(pin):
        call()
    if not trial.passes(result):
        suspects = report.suspects(trial.error_check.error(result[None]))
        return [heading, *patterns.diagnosis(trial, result), *suspects, *report.out_of_bounds]
    if report.out_of_bounds:
        return [heading, "The result is right, by luck.", *report.out_of_bounds]
    if trial.exercise.goal and (shortcuts := [*speed.shortcuts(trial, run, name, pin)]):
        return [heading, "The result is right, but it takes a shortcut.", *shortcuts]
    return []


def compile_and_grade(exercise: Exercise, text: str) -> Iterator[Verdict]:
    """Compile the file for an H100, as a child's job. The interpreter lets many errors pass."""
    internals.never_interpret()
    call, _ = Trial.of(exercise, exercise.layers[0], "cpu").bound(source.load(text).run)
    kernels = compiling.compile_call(call, KNOWN["H100"], bool(exercise.least_tile))
    yield _verdict(exercise, kernels)


def _verdict(exercise: Exercise, kernels: list[compiling.Compiled]) -> Verdict:
    for it in kernels:
        if it.fault:
            return Verdict(False, [f"The result is right, but {it.name} {it.failure}:", it.fault])
    graded = [it for it in kernels if it.dots and exercise.least_tile]
    for it in graded:
        if missed := [*speed.shortfalls(exercise, it)]:
            heading = "The result is right, but the code for the H100 is slow:"
            return Verdict(False, [heading, speed.figures(exercise, it), *missed])
    return Verdict(True, [speed.figures(exercise, it) for it in graded])
