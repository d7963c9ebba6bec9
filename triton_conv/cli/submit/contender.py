"""Anyone's file as a row of the benchmark, measured in a child process."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.bench.results import Peaks, Row
from triton_conv.bench.runner import Runner
from triton_conv.cli.submit import rules
from triton_conv.cli.submit.check import read_file
from triton_conv.core.files import UsageError
from triton_conv.core.problem import Problem
from triton_conv.runtime.internals import is_skippable
from triton_conv.testing import child, imitation, interpreter, source
from triton_conv.testing.launches import NO_PIN, dry_run, pinned

MOST_ACCESSES = 10 * interpreter.MOST_ACCESSES  # the user chose this shape, so wait a little longer


class Contender(NamedTuple):
    name: str
    source: str

    @classmethod
    def read(cls, path: Path) -> "Contender":
        try:
            # A row is known by its name, and a file may be called what a rung is.
            return cls(str(path) if path.suffix else f"./{path}", rules.decode(read_file(path)))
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
                *_, row = child.run(folder, _measure, row, *settings, interpret=not case.x.is_cuda)
        except child.Stopped as error:
            row.status, row.note = "failed", str(error).partition("\n")[0]
        return row


def _measure(
    row: Row, problem: Problem, device: str, ceilings: Peaks | None, cuda_graph: bool
) -> Iterator[child.Step | Row]:
    """On the same data as the other rows. The references are made before the file sets any flag."""
    runner = Runner(case := Case.random(problem, device), ceilings, cuda_graph=cuda_graph)
    yield child.Step("the import", leaderboard.TEST_SECONDS)
    if device == "cuda":
        convolve = source.entry_point(source.load())
        yield child.Step("a call")
        measure_submission(runner, row, functools.partial(convolve, case.x, case.w))
    else:
        yield from _check_each_config(row, runner)
    yield row


def _check_each_config(row: Row, runner: Runner) -> Iterator[child.Step]:
    """With no GPU there is no telling which config would win, so all of them must be right."""
    x, w = runner.case.x, runner.case.w
    with imitation.cuda_on("cpu"):
        dry, convolve = (source.entry_point(source.load()) for _ in range(2))
        yield child.Step("a call")
        pins = dry_run(functools.partial(dry, x, w, runner.case.poisoned_output())).pins
    skipped = 0
    for pin in pins:
        yield child.Step(
            "a call" if pin == NO_PIN else f"a call of {pin}", leaderboard.TEST_SECONDS
        )
        try:
            with (
                interpreter.checked(most_accesses=MOST_ACCESSES, undefined=0) as notes,
                pinned(pin),
            ):
                measure_submission(runner, row, functools.partial(convolve, x, w))
        except interpreter.TooSlow:
            row.status, row.note = "skipped", "the interpreter would take minutes on this shape"
        except Exception as error:
            skipped += 1
            if gap := interpreter.gap(error):
                row.status, row.note = "skipped", gap
            elif skipped == len(pins) or not is_skippable(error):
                raise
        if notes.strays:
            row.status, row.note = "wrong", notes.faults()[0]
        if row.status != "ok":
            row.note += "" if pin == NO_PIN else f" ({pin})"
            return
    row.note = f"{len(pins) - skipped} of {len(pins)} configs ran" * (len(pins) > 1)


def measure_submission(
    runner: Runner, row: Row, call: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """`call` takes the tensor to write into. It is held to a baseline's accuracy."""
    out = runner.case.poisoned_output()
    with runner.attempt(row):
        call(out)  # a first call may differ from the rest, by compiling or capturing
        with imitation.cuda_on(out.device.type):  # its own tensors start as NaN too
            y = call(out.fill_(torch.nan))
        if not isinstance(y, torch.Tensor) or (y.shape, y.device) != (out.shape, out.device):
            row.status, row.note = "wrong", "it returns no tensor like the output"
            return
        runner.check_then_time(row, y.float(), lambda: call(out), runner.baseline_violation)
        if y is out and row.extra_bytes is not None:
            row.extra_bytes += out.nbytes  # the call did not allocate its output
