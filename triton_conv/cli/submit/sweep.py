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
from triton_conv.cli.submit.diagnose import diagnose
from triton_conv.cli.submit.rules import Finding
from triton_conv.core.problem import Problem
from triton_conv.runtime.internals import is_skippable
from triton_conv.testing import imitation, interpreter, source
from triton_conv.testing.child import Step
from triton_conv.testing.launches import NO_PIN, DryRun, Pin, dry_run, pinned, table_pins

SECONDS = 300  # for one config
UNCHECKED = "could not be checked"
RANKED_KEY = leaderboard.as_tuple(leaderboard.RANKED)


class Summary(NamedTuple):
    """What the stages after the interpreter need to know."""

    has_kernels: bool = False
    is_autotuned: bool = False
    tried_tf32: bool = False  # if so, the results have shown whether TF32 does harm
    channels: int = shapes.SMALLEST.C  # as many as the interpreter has time for
    was_run: bool = True  # false if a config has something that the interpreter lacks


class Outcome(NamedTuple):
    level: Literal["ok", "skipped", "unchecked", "stray", "wrong"]
    lines: Sequence[str] = ()


def _try_config(convolve: source.Convolve, pin: Pin, case: Case) -> tuple[Outcome, float]:
    """One call with one config. Also returns its relative error."""
    try:
        with pinned(pin) as allowed:
            y = convolve(case.x.clone(), case.w.clone(), imitation.poison(case.poisoned_output()))
    except Exception as error:
        if "CUDA" in str(error) and case.x.is_cuda:  # nothing more can run in this process
            raise
        if gap := interpreter.gap(error):
            return Outcome("unchecked", [gap]), math.inf
        level: Literal["skipped", "wrong"] = "skipped" if is_skippable(error) else "wrong"
        return Outcome(level, [source.in_words(error, source.FILE)]), math.inf
    if pin != NO_PIN and not allowed.get(pin):
        return Outcome("skipped", ["the file does not use it on this shape"]), math.inf
    with leaderboard.reference_flags():
        reference = case.in_torch()()
    if not (fault := diagnose(y, reference, case, [])):
        return Outcome("ok"), 0
    comparable = isinstance(y, torch.Tensor) and y.shape == reference.shape
    return Outcome("wrong", [fault]), case.reference().error(y) if comparable else math.inf


def _finding(pin: Pin, where: str, outcomes: dict[Problem, Outcome], strict: bool) -> Finding:
    """Unless `strict`, only a stray access fails: a GPU checks the results."""
    problem, (level, lines) = [*outcomes.items()][-1]
    if level in ("stray", "wrong"):
        text = "\n".join([f"{pin}, {where} ({in_words(problem)})", *lines])
        return Finding("FAIL" if strict or level == "stray" else "warning", text)
    if level == "unchecked":
        unknown = "results and bounds" if strict else "bounds"
        return Finding("warning", f"the {unknown} of {pin} {UNCHECKED}\n{lines[0]}")
    if passed := sum(outcome.level == "ok" for outcome in outcomes.values()):
        return Finding("ok", f"{pin}, {where} ({passed} shape{'s' * (passed > 1)})")
    return Finding("warning", f"{pin} was not run {where}: {lines[0]}")


class Interpreted:
    """The checked interpreter, on shapes that it has time for."""

    def __init__(self, seed: int) -> None:
        self.seed, self.tried_tf32 = seed, False
        self.channels = shapes.SMALLEST.C
        self.reliance: list[str] = []  # on what a masked load gives, once that has been seen
        self.shrunk: dict[Problem, Problem | None] = {}
        # Dry runs get a module of their own, or a table that the file fills once would stay empty.
        self.dry = source.entry_point(source.load())
        self.module = source.load()
        self.convolve = source.entry_point(self.module)

    def dry_run(self, pin: Pin, problem: Problem) -> DryRun:
        sizes = problem.input_shape, problem.weight_shape, problem.output_shape
        with imitation.cuda_on("cpu"):
            return dry_run(functools.partial(self.dry, *map(torch.ones, sizes)), pin)

    def grids(self, pin: Pin, problem: Problem) -> list[int]:
        return [launch.programs for launch in self.dry_run(pin, problem).launches]

    def try_config(self, pin: Pin, problem: Problem, most_accesses: float) -> Outcome:
        case = Case.random(problem, "cpu", seed=self.seed)

        def attempt(undefined: float) -> tuple[Outcome, float, interpreter.Notes]:
            with interpreter.checked(most_accesses=most_accesses, undefined=undefined) as notes:
                return *_try_config(self.convolve, pin, case), notes

        # NaN shows whether what a load masks off is used. The outcome goes by a GPU's zeros.
        outcome, error, notes = attempt(0 if self.reliance else math.nan)
        if outcome.level == "wrong" and notes.undefined and not self.reliance:
            outcome, error, notes = attempt(0)
            self.reliance = notes.reliance() if outcome.level == "ok" else []
        self.tried_tf32 |= bool(notes.tf32)
        if notes.strays:
            return Outcome("stray", notes.faults())
        if outcome.level == "wrong":
            return Outcome("wrong", [*outcome.lines, *notes.suspects(error)])
        return outcome

    def passes(self, pin: Pin, probe: Problem) -> bool:
        try:
            return self.try_config(pin, probe, interpreter.MOST_ACCESSES).level == "ok"
        except interpreter.TooSlow:
            return False

    def largest(self, pin: Pin, wanted: Problem) -> dict[Problem, Outcome]:
        """The outcome on the largest shape that there is time for. `SMALLEST` is never left out."""
        probe = functools.cache(functools.partial(self.passes, pin, shapes.FEW_CHANNELS_PROBE))
        for problem in shapes.shrinking(wanted, probe):
            with contextlib.suppress(interpreter.TooSlow):
                return {problem: self.try_config(pin, problem, interpreter.MOST_ACCESSES)}
        return (
            {problem: self.try_config(pin, problem, math.inf)} if wanted == shapes.SMALLEST else {}
        )

    def wanted(self, pin: Pin) -> Iterator[Problem]:
        yield from dict.fromkeys(
            [shapes.SMALLEST, *shapes.second_blocks(functools.partial(self.grids, pin))]
        )
        if self.passes(pin, shapes.OBLONG_PROBE):
            yield shapes.LONG_ROWS

    def sweep(self, pin: Pin) -> dict[Problem, Outcome]:
        """Up to the first fault."""
        outcomes: dict[Problem, Outcome] = {}
        for wanted in self.wanted(pin):
            outcomes |= (found := self.largest(pin, wanted))
            if wanted not in found:
                self.shrunk[wanted] = next(iter(found), None)
            if wanted == shapes.SMALLEST:
                self.channels = min(self.channels, *(it.C for it in found))
            if any(it.level in ("unchecked", "stray", "wrong") for it in found.values()):
                break
        return outcomes


def in_the_interpreter(
    seed: int, seconds: float | None, strict: bool = True
) -> Generator[Step | Finding | Summary, None, Summary | None]:
    """Returns None if a config failed."""
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    with imitation.cuda_on("cpu"):
        file = Interpreted(seed)
    yield Step("a dry run of its launcher")
    dry = file.dry_run(NO_PIN, shapes.SMALLEST)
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
        yield Finding("warning", "\n".join(file.reliance))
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
    """On the leaderboard's own shapes, where the autotuner has compiled them all by now."""
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    dry, convolve = (source.entry_point(source.load()) for _ in range(2))
    cases = [Case.random(it, "cuda", seed=seed) for it in (*leaderboard.TESTS, leaderboard.RANKED)]
    pins: dict[Pin, bool] = {}
    for case in cases:
        pins |= dry_run(functools.partial(dry, case.x, case.w, case.poisoned_output())).allowed
    for pin in pins:
        yield Step(f"the run of {pin} on the GPU", seconds or SECONDS)
        outcomes = {}
        for case in cases:
            # torch would otherwise hand out memory that still holds another config's right answer.
            with imitation.cuda_on("cuda"):
                outcomes[case.problem], _ = _try_config(convolve, pin, case)
            if outcomes[case.problem].level == "wrong":
                break
        yield _finding(pin, "on the GPU", outcomes, strict=True)
