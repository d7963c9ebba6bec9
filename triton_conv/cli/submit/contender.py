"""Anyone's file as a row of the benchmark, measured in a child process."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.bench.results import Peaks, Row
from triton_conv.bench.runner import Runner
from triton_conv.cli.submit import rules
from triton_conv.cli.submit.diagnose import bad_return
from triton_conv.core.files import UsageError
from triton_conv.core.problem import Problem
from triton_conv.runtime.internals import is_skippable
from triton_conv.testing import child, imitation, interpreter, source
from triton_conv.testing.launches import NO_PIN, LoadedFile, pinned

MOST_ACCESSES = 10 * interpreter.MOST_ACCESSES  # the user chose this shape, so wait a little longer


class Contender(NamedTuple):
    name: str
    source: str

    @classmethod
    def read(cls, path: Path) -> "Contender":
        # Rows are looked up by name, so a file must not be named like a rung.
        name = str(path) if path.suffix else f"./{path}"
        try:
            return cls(name, rules.decode(rules.read_file(path)))
        except rules.Unreadable as error:
            raise UsageError(f"--file {path}: {error}") from None

    def row(self, runner: Runner) -> Row:
        case = runner.case
        row = Row(self.name, "file", case.direct_cost)
        if case.bias is not None or not leaderboard.is_task(case.problem):
            row.status, row.note = "skipped", "not a shape of the leaderboard's task"
            return row
        settings = case.problem, case.x.device.type, runner.ceilings, runner.cuda_graph
        try:
            with child.scratch_folder(self.source) as folder:
                (row,) = child.run(folder, _measure, row, *settings, interpret=not case.x.is_cuda)
        except child.Stopped as error:
            row.status, row.note = "failed", str(error).partition("\n")[0]
        return row


def _measure(
    row: Row, problem: Problem, device: str, ceilings: Peaks | None, cuda_graph: bool
) -> Iterator[child.Step | Row]:
    """Fill in the row on the other rows' data. References come first: the file may set flags."""
    runner = Runner(Case.random(problem, device), ceilings, cuda_graph=cuda_graph)
    yield child.Step("the import", leaderboard.TEST_SECONDS)
    if device == "cuda":
        convolve = source.entry_point(source.load())
        yield child.Step("a call")
        _check_then_time(runner, row, convolve)
    else:
        yield from _check_each_config(row, runner)
    yield row


def _check_each_config(row: Row, runner: Runner) -> Iterator[child.Step]:
    """Check every config, because with no GPU there is no telling which one would win."""
    file = LoadedFile("cpu")
    yield child.Step("a call")
    pins, skipped = file.dry_run(runner.case.problem).pins, 0
    for pin in pins:
        step = "a call" if pin == NO_PIN else f"a call of {pin}"
        yield child.Step(step, leaderboard.TEST_SECONDS)
        checks = interpreter.checked(most_accesses=MOST_ACCESSES, undefined=0)
        try:
            with checks as report, pinned(pin):
                _check_then_time(runner, row, file.convolve)
        except interpreter.TooSlow:
            row.status, row.note = "skipped", "the interpreter would take minutes on this shape"
        except Exception as error:
            skipped += 1
            if limitation := interpreter.limitation(error):
                row.status, row.note = "skipped", limitation
            elif skipped == len(pins) or not is_skippable(error):
                raise
        if report.out_of_bounds:
            row.status, row.note = "wrong", next(iter(report.out_of_bounds))
        if row.status != "ok":
            row.note += "" if pin == NO_PIN else f" ({pin})"
            return
    row.note = f"{len(pins) - skipped} of {len(pins)} configs ran" * (len(pins) > 1)


def _check_then_time(runner: Runner, row: Row, convolve: source.Convolve) -> None:
    """Hold the file to a baseline's accuracy, and time it if there is a GPU."""
    call = functools.partial(convolve, runner.case.x, runner.case.w)
    out = runner.case.poisoned_output()
    with runner.attempt(row):
        call(out)  # a first call may differ from the rest, by compiling or capturing
        with imitation.cuda_on(out.device.type):  # its own tensors start as NaN too
            y = call(out.fill_(torch.nan))
        if fault := bad_return(y, out):
            row.status, row.note = "wrong", fault
            return
        runner.check_then_time(row, y.float(), lambda: call(out), runner.baseline_violation)
        if y is out and row.extra_bytes is not None:
            row.extra_bytes += out.nbytes  # the call did not allocate its output
