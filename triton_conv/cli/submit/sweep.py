"""Running and checking every config of a file, as jobs for a child process.

`triton.autotune` picks a config by its time alone, and on the leaderboard it may pick any of them.
"""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.bench.leaderboard import in_words
from triton_conv.cli.submit import shapes
from triton_conv.cli.submit.diagnose import bad_return, diagnose
from triton_conv.cli.submit.rules import Finding
from triton_conv.core.problem import Problem
from triton_conv.runtime.internals import is_skippable
from triton_conv.testing import imitation, interpreter, source
from triton_conv.testing.child import Step
from triton_conv.testing.launches import NO_PIN, LoadedFile, Pin, pinned, table_pins

SECONDS = 300  # for one config
UNCHECKED = "could not be checked"
RELIES_ON_ZEROS = (
    "It is right only because NVIDIA's compiler gives 0 where a load with no `other` is "
    "masked. Triton does not promise that, so add other=0.0."
)
RANKED_KEY = leaderboard.as_tuple(leaderboard.RANKED)


class Summary(NamedTuple):
    """What the stages after the interpreter need to know."""

    has_kernels: bool = False
    is_autotuned: bool = False
    tried_tf32: bool = False  # if so, the results have shown whether TF32 does harm
    channels: int = shapes.SMALLEST.C  # as many as the interpreter has time for
    was_run: bool = True  # false if a config has something that the interpreter lacks


class Outcome(NamedTuple):
    level: Literal["ok", "skipped", "unchecked", "out of bounds", "wrong"]
    lines: Sequence[str] = ()
    error: float = math.inf  # the relative error of a wrong result


def run_config(file: LoadedFile, pin: Pin, case: Case) -> torch.Tensor | Outcome:
    """Call the file with one config. Return its output, or else why there is none."""
    out = imitation.poison(case.poisoned_output())
    try:
        # `cuda_on` fills new tensors with NaN. They might hold another config's right answer.
        with pinned(pin) as allowed, imitation.cuda_on(file.device):
            y = file.convolve(case.x.clone(), case.w.clone(), out)
    except Exception as error:
        if "CUDA" in str(error) and case.x.is_cuda:  # nothing more can run in this process
            raise
        if limitation := interpreter.limitation(error):
            return Outcome("unchecked", [limitation])
        words = source.in_words(error, source.FILE)
        return Outcome("skipped" if is_skippable(error) else "wrong", [words])
    if pin != NO_PIN and not allowed.get(pin):
        return Outcome("skipped", ["the file does not use it on this shape"])
    return Outcome("wrong", [fault]) if (fault := bad_return(y, out)) else y


def _check_config(file: LoadedFile, pin: Pin, case: Case) -> Outcome:
    """Run one config, and hold its output to the leaderboard's check."""
    if isinstance(y := run_config(file, pin, case), Outcome):
        return y
    with leaderboard.reference_flags():
        reference = case.in_torch()()
    fault = diagnose(y, reference, case, [])
    return Outcome("wrong", [fault], case.reference().error(y)) if fault else Outcome("ok")


def _finding(pin: Pin, where: str, outcomes: dict[Problem, Outcome], strict: bool) -> Finding:
    """Sum up a config. Unless `strict`, a wrong result only warns, because a GPU checks it."""
    problem, last = [*outcomes.items()][-1]
    if last.level in ("out of bounds", "wrong"):
        text = "\n".join([f"{pin}, {where} ({in_words(problem)})", *last.lines])
        return Finding("FAIL" if strict or last.level == "out of bounds" else "warning", text)
    if last.level == "unchecked":
        unknown = "results and bounds" if strict else "bounds"
        return Finding("warning", f"the {unknown} of {pin} {UNCHECKED}\n{last.lines[0]}")
    if passed := sum(outcome.level == "ok" for outcome in outcomes.values()):
        return Finding("ok", f"{pin}, {where} ({passed} shape{'s' * (passed > 1)})")
    return Finding("warning", f"{pin} was not run {where}: {last.lines[0]}")


class Interpreted(LoadedFile):
    """A file in the checked interpreter, on shapes that the interpreter has time for."""

    def __init__(self, seed: int) -> None:
        super().__init__("cpu")
        self.seed, self.tried_tf32 = seed, False
        self.channels = shapes.SMALLEST.C
        self.reliance: list[str] = []  # the masked loads with no `other` that must give 0
        self.shrunk: dict[Problem, Problem | None] = {}

    def grids(self, pin: Pin, problem: Problem) -> list[int]:
        return [launch.programs for launch in self.dry_run(problem, pin).launches]

    def try_config(self, pin: Pin, problem: Problem, most_accesses: float) -> Outcome:
        case = Case.random(problem, "cpu", seed=self.seed)

        def attempt(undefined: float) -> tuple[Outcome, interpreter.Report]:
            with interpreter.checked(most_accesses=most_accesses, undefined=undefined) as report:
                return _check_config(self, pin, case), report

        # NaN shows whether a masked-off value is used. If it is, the zeros of a GPU decide.
        outcome, report = attempt(0 if self.reliance else math.nan)
        if outcome.level == "wrong" and report.undefined and not self.reliance:
            outcome, report = attempt(0)
            self.reliance = [*report.undefined] if outcome.level == "ok" else []
        self.tried_tf32 |= bool(report.tf32)
        if report.out_of_bounds:
            return Outcome("out of bounds", [*report.out_of_bounds])
        if outcome.level == "wrong":
            return Outcome("wrong", [*outcome.lines, *report.suspects(outcome.error)])
        return outcome

    def passes(self, pin: Pin, probe: Problem) -> bool:
        try:
            return self.try_config(pin, probe, interpreter.MOST_ACCESSES).level == "ok"
        except interpreter.TooSlow:
            return False

    def largest(self, pin: Pin, wanted: Problem) -> dict[Problem, Outcome]:
        """Run the largest form of `wanted` that there is time for. `SMALLEST` always runs."""
        probe = functools.cache(functools.partial(self.passes, pin, shapes.FEW_CHANNELS_PROBE))
        for problem in shapes.shrinking(wanted, probe):
            with contextlib.suppress(interpreter.TooSlow):
                return {problem: self.try_config(pin, problem, interpreter.MOST_ACCESSES)}
        if wanted == shapes.SMALLEST:
            return {problem: self.try_config(pin, problem, math.inf)}
        return {}

    def wanted(self, pin: Pin) -> Iterator[Problem]:
        second_blocks = shapes.second_blocks(functools.partial(self.grids, pin))
        yield from dict.fromkeys([shapes.SMALLEST, *second_blocks])
        if self.passes(pin, shapes.OBLONG_PROBE):
            yield shapes.LONG_ROWS

    def sweep(self, pin: Pin) -> dict[Problem, Outcome]:
        """Run one config on each shape, up to the first fault."""
        outcomes: dict[Problem, Outcome] = {}
        for wanted in self.wanted(pin):
            outcomes |= (found := self.largest(pin, wanted))
            if wanted not in found:
                self.shrunk[wanted] = next(iter(found), None)
            if wanted == shapes.SMALLEST:
                self.channels = min(self.channels, *(it.C for it in found))
            if any(it.level not in ("ok", "skipped") for it in found.values()):
                break
        return outcomes


def in_the_interpreter(
    seed: int, seconds: float | None, strict: bool = True
) -> Generator[Step | Finding | Summary, None, Summary | None]:
    """Check every config on small shapes. The generator returns None if one of them failed."""
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    file = Interpreted(seed)
    yield Step("a dry run of its launcher")
    dry = file.dry_run(shapes.SMALLEST)
    passed = was_run = True
    # Small shapes would never reach the config that an export has for the ranked shape.
    ranked = [pin for pin, keys in table_pins(file.module).items() if RANKED_KEY in keys]
    for pin in [*dry.allowed] or [NO_PIN, *ranked] * bool(dry.launches):
        yield Step(f"the run of {pin} in the interpreter", seconds or SECONDS)
        finding = _finding(pin, "in the interpreter", outcomes := file.sweep(pin), strict)
        was_run &= all(it.level != "unchecked" for it in outcomes.values())
        passed &= finding.level != "FAIL"
        yield finding
    if file.reliance:
        yield Finding("warning", "\n".join([RELIES_ON_ZEROS, *file.reliance]))
    if file.shrunk:
        changes = [
            f"({in_words(new) if new else 'none'}) for ({in_words(old)})"
            for old, new in file.shrunk.items()
        ]
        why = "the interpreter would take minutes, so it used smaller shapes, with fewer blocks:"
        yield Finding("warning", "\n".join([why, *changes]))
    summary = Summary(
        bool(dry.launches), bool(dry.allowed), file.tried_tf32, file.channels, was_run
    )
    yield summary
    return summary if passed else None


def on_the_gpu(seed: int, seconds: float | None) -> Iterator[Step | Finding]:
    """Check every config on the leaderboard's shapes, for which all are compiled by now."""
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    file = LoadedFile("cuda")
    cases = [Case.random(it, "cuda", seed=seed) for it in (*leaderboard.TESTS, leaderboard.RANKED)]
    pins: dict[Pin, bool] = {}
    for case in cases:
        pins |= file.dry_run(case.problem).allowed
    for pin in pins:
        yield Step(f"the run of {pin} on the GPU", seconds or SECONDS)
        outcomes = {}
        for case in cases:
            outcomes[case.problem] = _check_config(file, pin, case)
            if outcomes[case.problem].level == "wrong":
                break
        yield _finding(pin, "on the GPU", outcomes, strict=True)
