"""A submission as a row of the benchmark, measured in a child process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from triton_conv import leaderboard
from triton_conv.bench.case import Case
from triton_conv.bench.results import Ceilings, Row
from triton_conv.bench.runner import Runner
from triton_conv.cli import UsageError
from triton_conv.problem import Problem
from triton_conv.submit import child, procedure, rules
from triton_conv.submit.check import read_file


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
                *_, row = child.run(folder, _measure, row, *settings)
        except child.Stopped as error:
            row.status, row.note = "failed", str(error).partition("\n")[0]
        return row


def _measure(
    row: Row, problem: Problem, device: str, ceilings: Ceilings | None, cuda_graph: bool
) -> Iterator[child.Step | Row]:
    """On the same data as the other rows. The references are made before the file sets any flag."""
    runner = Runner(case := Case.random(problem, device), ceilings, cuda_graph=cuda_graph)
    yield child.Step("the import", leaderboard.TEST_SECONDS)
    kernel = procedure.load_submission()
    yield child.Step("a call")
    runner.measure_submission(row, lambda out: kernel((case.x, case.w, out)))
    yield row
