"""The leaderboard's stages, as jobs for the child process that holds the submission."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import torch

from triton_conv.bench import leaderboard, timing
from triton_conv.bench.case import Case
from triton_conv.cli.submit import sweep
from triton_conv.cli.submit.diagnose import diagnose
from triton_conv.cli.submit.rules import Finding
from triton_conv.core.problem import Problem
from triton_conv.testing import imitation, interpreter, source
from triton_conv.testing.child import Step

LEAST_RUNS, MOST_RUNS = 3, 100
SECONDS = {  # the stages, in order. Each runs only if those before it passed
    "test": leaderboard.TEST_SECONDS,
    "benchmark": leaderboard.BENCHMARK_SECONDS,
    "ranked runs": leaderboard.RANKED_SECONDS,
    "one value changed": leaderboard.TEST_SECONDS,
}


class Mismatch(Exception):
    """The submission's answer was rejected. The message says how it is wrong."""


def _flags() -> dict[str, object]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return {
        "cudnn.enabled": cudnn.enabled,
        "cudnn.benchmark": cudnn.benchmark,
        "cudnn.deterministic": cudnn.deterministic,
        "TF32 for cuDNN": cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "TF32 for matmul": matmul.fp32_precision == "tf32",
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


class Harness:
    """Calls the submission on fresh data, and checks every answer."""

    def __init__(self, kernel: source.Convolve, device: str, seed: int) -> None:
        self.kernel, self.device, self.seeds = kernel, device, itertools.count(seed)
        self.earlier: dict[Problem, list[Case]] = {}  # the first and the latest data of a shape

    def draw(self, problem: Problem) -> Case:
        return Case.random(problem, self.device, seed=next(self.seeds))

    def call(self, case: Case, timed: bool = False) -> float:
        """Call the submission, check its answer, and return its milliseconds (NaN if untimed)."""
        kept = Case(case.x.clone(), case.w.clone(), None, case.problem)  # it may write its inputs
        data = case.x, case.w, imitation.poison(case.poisoned_output())
        answers, ms = [], math.nan
        if timed:
            torch.cuda.synchronize()
            ms = timing.time_once(lambda: answers.append(self.kernel(*data)))
        else:
            answers.append(self.kernel(*data))
        with leaderboard.reference_flags():
            reference = kept.in_torch()()
        earlier = self.earlier.get(case.problem, [])
        if fault := diagnose(answers[0], reference, kept, earlier):
            raise Mismatch(fault)
        self.earlier[case.problem] = [*earlier[:1], kept]
        return ms

    def test(self, problem: Problem) -> str:
        self.call(self.draw(problem))
        return ""

    def benchmark(self, problem: Problem) -> str:
        """Warm up with one call, then time the same data again and again."""
        self.call(case := self.draw(problem))
        return self._repeat(lambda: case, "mean", most_ms=10_000)

    def rank(self, problem: Problem) -> str:
        """Warm up with one call, then time new data in every run."""
        self.test(problem)
        return self._repeat(functools.partial(self.draw, problem), "score", most_ms=30_000)

    def _repeat(self, data: Callable[[], Case], figure: str, most_ms: float) -> str:
        """Repeat the call until the mean is steady or the time is up."""
        if self.device != "cuda":
            self.call(data())
            return ": not timed"
        times: list[float] = []
        start = time.monotonic()
        while len(times) < MOST_RUNS:
            times.append(self.call(data(), timed=True))
            mean = statistics.fmean(times)
            if len(times) >= LEAST_RUNS and (
                statistics.stdev(times) / math.sqrt(len(times)) < mean / 1000
                or sum(times) > most_ms
                or time.monotonic() - start > 120
            ):
                break
        spread = f"best {min(times):.3f}, worst {max(times):.3f}, {len(times)} runs"
        return f": {figure} {mean:.3f} ms ({spread})"

    def change_one_value(self, problem: Problem) -> str:
        """Expose a cache that is keyed by a few sampled values. The leaderboard does not."""
        case = self.draw(problem)
        self.call(case)
        for tensor in (case.w, case.x):
            tensor.view(-1)[tensor.numel() * 3 // 7 | 1] += 3
            self.call(case)
        return ""


def _stage(
    name: str, harness: Harness, tests: Sequence[Problem], ranked: Problem
) -> Generator[Step | Finding, None, bool]:
    """Run one stage. The generator returns whether every shape passed."""
    work, problems = {
        "test": (harness.test, tests),
        "benchmark": (harness.benchmark, [ranked]),
        "ranked runs": (harness.rank, [ranked]),
        "one value changed": (harness.change_one_value, tests[:1]),
    }[name]
    passed = True
    for problem in problems:
        yield Step(title := f"{name} ({leaderboard.in_words(problem)})")
        try:
            yield Finding("ok", title + work(problem))
        except Mismatch as fault:
            passed = False
            yield Finding("FAIL", f"{title}\n{fault}")
    return passed


def _changed_flags(before: dict[str, object]) -> Iterator[Finding]:
    if changed := _flags().items() - before.items():
        names = ", ".join(sorted(name for name, _ in changed))
        why = "the reference runs in the same process, so leave them alone"
        yield Finding("warning", f"it changes torch's flags ({names}); {why}")


def on_the_gpu(seed: int, seconds: float | None, stage: str) -> Iterator[Step | Finding]:
    """Run one stage. As on the leaderboard, each has its own process, and they share a cache."""
    flags = _flags()
    yield Step("the import", seconds or SECONDS[stage])
    harness = Harness(source.custom_kernel(source.load()), "cuda", seed)
    yield from _stage(stage, harness, leaderboard.TESTS, leaderboard.RANKED)
    yield from _changed_flags(flags)


def in_the_interpreter(
    seed: int, seconds: float | None
) -> Iterator[Step | Finding | sweep.Summary]:
    """Check every config and then, if they pass, run every stage on tiny images."""
    flags = _flags()
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    with imitation.cuda_on("cpu"):
        harness = Harness(source.custom_kernel(source.load()), "cpu", seed)
    summary = yield from sweep.in_the_interpreter(seed, seconds)
    if summary and summary.was_run:
        tests = [leaderboard.task(size, 4, summary.channels, n) for size, n in ((8, 1), (6, 2))]
        for stage, limit in SECONDS.items():
            yield Step(stage, seconds or limit)
            with interpreter.checked(undefined=0):
                if not (yield from _stage(stage, harness, tests, tests[0])):
                    break
    yield from _changed_flags(flags)
