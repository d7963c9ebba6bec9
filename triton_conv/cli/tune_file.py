"""`triton-conv tune FILE`: check every config of anyone's file, and rank those that are right."""

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.bench import leaderboard, timing
from triton_conv.bench.case import Case
from triton_conv.bench.runner import count_rejected
from triton_conv.cli import arguments
from triton_conv.cli.submit import check, rules
from triton_conv.cli.submit.diagnose import FP32_ERROR
from triton_conv.core.problem import Problem
from triton_conv.runtime.internals import is_skippable
from triton_conv.testing import child, imitation, source
from triton_conv.testing.launches import NO_PIN, Pin, dry_run, pinned, table_pins

SECONDS = 300  # for one config


class Entry(NamedTuple):
    pin: Pin
    fault: str = ""
    is_wrong: bool = False  # or else it was only unable to run here
    ms: float = float("inf")
    error: float | None = None
    rejected: int | None = None  # by the leaderboard's check

    def cells(self) -> list[str]:
        scores = [] if self.error is None else [f"{self.error:.1e}", f"{self.rejected:,}"]
        config = self.pin.code or "(the file has no configs to choose from)"
        return [self.pin.kernel, config, self.fault or f"{self.ms:.3f}", *scores]


def run(args: argparse.Namespace) -> int:
    problems = arguments.problems_for_a_file(args, "kernel", "budget", "force", "plot")
    text = source.read(args.file)
    with child.scratch_folder(text) as folder:
        if INTERPRETED:
            return _check_only(folder, rules.target_gpus(text))
        try:
            wrong = [_rank(folder, problem, args.file) for problem in problems]
        except child.Stopped as error:
            print(f"triton-conv: {args.file} {error}", file=sys.stderr)
            return 1
    return 1 if any(wrong) else 0


def _check_only(folder: Path, gpus: list[str]) -> int:
    failed = check.show(check.Check(folder, 0, None).configs_alone(gpus))
    print(
        "No GPU in use: the configs were checked and compiled, but not ranked. `triton-conv "
        "inspect` compares their costs, and `popcorn submit --mode benchmark` times the file."
    )
    return int(failed)


def _rank(folder: Path, problem: Problem, name: Path) -> bool:
    """Print the ranking. Returns whether a config was wrong, or none ran."""
    print(f"{name} on {problem.key}, {torch.cuda.get_device_name()}", flush=True)
    entries = sorted(_entries(folder, problem), key=lambda it: (bool(it.fault), it.ms))
    rows = [it.cells() for it in entries]
    headings = "kernel", "config", "ms", "error", "rejected"
    print(tabulate(rows, headings, disable_numparse=True))

    right = sorted((it for it in entries if not it.fault), key=lambda it: bool(it.rejected))
    for kernel in dict.fromkeys(it.pin.kernel for it in right if it.pin != NO_PIN):
        winner = next(it for it in right if it.pin.kernel == kernel)
        print(f"\nThe winner for {kernel}, ready to paste:\n    {winner.pin.code},")
    if right and right[0].rejected:
        print("It is accurate, but the leaderboard's check rejects it: lesson 7 says why.")
    print(flush=True)
    return not right or any(it.is_wrong for it in entries)


def _entries(folder: Path, problem: Problem) -> list[Entry]:
    """A config that faults the GPU takes its process along, so a new one goes on after it."""
    entries: list[Entry] = []
    while True:
        running = None
        try:
            for message in child.results(child.run(folder, _measure, problem, len(entries))):
                running = message if isinstance(message, Pin) else None
                entries += [message] * isinstance(message, Entry)
            return entries
        except child.Stopped as error:
            if running is None:
                raise
            entries.append(Entry(running, str(error).partition("\n")[0], is_wrong=True))


def _measure(problem: Problem, first: int) -> Iterator[child.Step | Pin | Entry]:
    """A child's job: each config from the `first` on, announced and then measured."""
    case = Case.random(problem, "cuda")
    exact, out = case.reference(), case.poisoned_output()
    with leaderboard.reference_flags():
        reference = case.in_torch()()
    yield child.Step("the import", SECONDS)
    dry, module = source.load(), source.load()
    pins = dry_run(functools.partial(source.entry_point(dry), case.x, case.w, out)).pins
    call = functools.partial(source.entry_point(module), case.x, case.w, out)
    if pins == [NO_PIN]:
        pins = [*table_pins(module)] or pins

    for pin in pins[first:]:
        yield child.Step(f"a call of {pin}", SECONDS)
        yield pin
        with pinned(pin):
            # What a new tensor holds must not be the last config's right answer.
            out.fill_(torch.nan)
            try:
                with imitation.cuda_on("cuda"):
                    y = call()
            except Exception as error:
                if not is_skippable(error):
                    raise
                yield Entry(pin, f"cannot run: {source.place(error, source.FILE)[1][:80]}")
                continue
            if not isinstance(y, torch.Tensor) or y.shape != out.shape:
                yield Entry(pin, "WRONG: it returns no tensor like the output", is_wrong=True)
                continue
            entry = Entry(pin, error=exact.error(y), rejected=count_rejected(y.float(), reference))
            if exact.error(y) < FP32_ERROR:
                yield entry._replace(ms=timing.measure(call).ms)
            else:
                yield entry._replace(fault="WRONG", is_wrong=True)
