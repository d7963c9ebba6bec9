"""The leaderboard's procedure, as a job for the child process that holds the submission."""

import contextlib
import importlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from triton_conv import leaderboard
from triton_conv.bench import timing
from triton_conv.bench.case import Case
from triton_conv.problem import Problem
from triton_conv.submit.child import Step
from triton_conv.submit.diagnose import diagnose
from triton_conv.submit.rules import Finding

CustomKernel = Callable[[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], Any]

# For the interpreter: the filter and channels of the leaderboard's first tests, on tiny images.
SMALL_TESTS = (leaderboard.task(8, 4, 16, 1), leaderboard.task(6, 4, 16, 2))
LEAST_RUNS, MOST_RUNS = 3, 100


class Mismatch(Exception):
    """The submission's answer was rejected. The message says how it is wrong."""


def load_submission() -> CustomKernel:
    kernel = getattr(importlib.import_module("submission"), "custom_kernel", None)
    if not callable(kernel):
        raise ImportError("the file defines no function custom_kernel")
    return kernel


@contextlib.contextmanager
def reference_flags() -> Iterator[None]:
    """Only those that the leaderboard sets: any other that a submission changed stays changed."""
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.deterministic
    cudnn.allow_tf32, cudnn.deterministic = False, True
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic = before
        torch.use_deterministic_algorithms(False)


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


class Judge:
    """Calls the submission on fresh data, and checks every answer."""

    def __init__(self, kernel: CustomKernel, device: str, seed: int) -> None:
        self.kernel, self.device, self.seeds = kernel, device, itertools.count(seed)
        self.earlier: dict[Problem, list[Case]] = {}  # the first and the latest data of a shape

    def draw(self, problem: Problem) -> Case:
        return Case.random(problem, self.device, seed=next(self.seeds))

    def call(self, case: Case, timed: bool = False) -> float:
        """Returns the call's milliseconds, or NaN if it is not timed."""
        kept = Case(case.x.clone(), case.w.clone(), None, case.problem)  # it may write its inputs
        data, answers, ms = (case.x, case.w, case.poisoned_output()), [], math.nan
        if timed:
            torch.cuda.synchronize()
            ms = timing.time_once(lambda: answers.append(self.kernel(data)))
        else:
            answers.append(self.kernel(data))
        with reference_flags():
            reference = kept.in_torch()()
        earlier = self.earlier.get(case.problem, [])
        if fault := diagnose(answers[0], reference, kept, earlier):
            raise Mismatch(fault)
        self.earlier[case.problem] = [*earlier[:1], kept]
        return ms

    def test(self, problem: Problem) -> str:
        self.call(self.draw(problem))
        return ""

    def rank(self, problem: Problem) -> str:
        """One call to warm up, then fresh data until the mean is steady or the time is up."""
        self.test(problem)
        if self.device != "cuda":
            for _ in range(LEAST_RUNS - 1):
                self.test(problem)
            return f": {LEAST_RUNS} runs, not timed"
        times: list[float] = []
        start = time.monotonic()
        while len(times) < MOST_RUNS:
            times.append(self.call(self.draw(problem), timed=True))
            mean = statistics.fmean(times)
            if len(times) >= LEAST_RUNS and (
                statistics.stdev(times) / math.sqrt(len(times)) < mean / 1000
                or sum(times) > 30_000
                or time.monotonic() - start > 120
            ):
                break
        spread = f"best {min(times):.3f}, worst {max(times):.3f}, {len(times)} runs"
        return f": {'score' if problem == leaderboard.RANKED else 'mean'} {mean:.3f} ms ({spread})"

    def change_one_value(self, problem: Problem) -> str:
        """Not the leaderboard's: fresh data cannot expose a cache keyed by a few sampled values."""
        case = self.draw(problem)
        self.call(case)
        for tensor in (case.w, case.x):
            tensor.view(-1)[tensor.numel() * 3 // 7 | 1] += 3
            self.call(case)
        return ""


def _stage(
    title: str, work: Callable[[Problem], str], problems: Sequence[Problem]
) -> Generator[Step | Finding, None, bool]:
    """Returns whether every shape passed."""
    passed = True
    for problem in problems:
        shape = f"size {problem.H}, filter {problem.R}, channels {problem.C}, batch {problem.N}"
        yield Step(name := f"{title} ({shape})")
        try:
            yield Finding("ok", name + work(problem))
        except Mismatch as fault:
            passed = False
            yield Finding("FAIL", f"{name}\n{fault}")
    return passed


def run(on_gpu: bool, seed: int, seconds: float | None) -> Iterator[Step | Finding]:
    """The tests and, if they pass, the ranked runs and a look for a cache."""
    tests = leaderboard.TESTS if on_gpu else SMALL_TESTS
    flags = _flags()
    yield Step("the import", seconds or leaderboard.TEST_SECONDS)
    judge = Judge(load_submission(), "cuda" if on_gpu else "cpu", seed)
    changed = _flags().items() - flags.items()

    if (yield from _stage("test", judge.test, tests)):
        yield Step("the ranked runs", seconds or leaderboard.RANKED_SECONDS)
        yield from _stage(
            "ranked runs", judge.rank, leaderboard.BENCHMARKS if on_gpu else tests[:1]
        )
        yield from _stage("one value changed", judge.change_one_value, tests[:1])

    if changed := changed | (_flags().items() - flags.items()):
        names = ", ".join(sorted(name for name, _ in changed))
        why = "the reference runs in the same process, so leave them alone"
        yield Finding("warning", f"it changes torch's flags ({names}); {why}")
