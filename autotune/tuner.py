"""The tuner's search: it prunes, checks and times the configs, then times the leaders again."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import triton

from triton_conv.autotune import configs
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Rung
from triton_conv.core.problem import Problem

FIRST_RUNS, FINAL_RUNS, ENOUGH_MS = 5, 15, 100  # a slow config gets fewer runs
FINALISTS, WITHIN = 4, 1.15  # of each rung, and how near its best they must be

Timer = Callable[[], float]  # runs a call once, and returns its milliseconds


@dataclass
class Trial:
    rung: Rung
    problem: Problem
    config: triton.Config
    bias: bool = False
    is_default: bool = False  # it is what would run without this search
    ms: float | None = None
    dropped: str | None = None  # the reason
    checked: bool = False
    gpu: Gpu | None = None

    @property
    def kernel(self) -> str:
        return self.rung.name

    @property
    def label(self) -> str:
        return configs.label(self.config)

    @property
    def done(self) -> bool:
        return self.checked or self.ms is not None or self.dropped is not None


class Workbench(Protocol):
    """Data for one problem, with its reference."""

    def check(self, kernel: str, config: triton.Config) -> str | None:
        """Run on a poisoned output, and return why the config cannot be used, or None."""

    def timer(self, kernel: str, config: triton.Config) -> Timer | None:
        """Return the config's timer, or None where nothing can be timed."""


class Pruner(Protocol):
    """It compiles the trials ahead, and raises TimeoutError once the deadline has passed."""

    def start(self, trials: Sequence[Trial], deadline: float) -> None: ...

    def objection(self, trial: Trial, deadline: float) -> str | None:
        """Return why the compiled config is not worth running, or None."""


def search(
    trials: Sequence[Trial], bench: Workbench, pruner: Pruner | None, deadline: float = math.inf
) -> Iterator[Trial]:
    """Fill in the trials that are not done, and yield each. `deadline` is a `time.monotonic`."""
    waiting = [trial for trial in trials if not trial.done]
    try:
        if pruner:
            pruner.start(waiting, deadline)
        for trial in waiting:
            if time.monotonic() >= deadline:
                break
            if pruner:
                trial.dropped = pruner.objection(trial, deadline)
            trial.dropped = trial.dropped or bench.check(trial.kernel, trial.config)
            if not trial.dropped and (timer := bench.timer(trial.kernel, trial.config)):
                (trial.ms,) = _time_in_turn([timer], FIRST_RUNS, deadline)
            trial.checked = True
            yield trial
    except TimeoutError:
        return
    if any(trial.ms for trial in waiting) and time.monotonic() < deadline:
        _final(trials, bench, deadline)


def _final(trials: Sequence[Trial], bench: Workbench, deadline: float) -> None:
    """Time the leaders again, side by side, since the least of many noisy times is a lucky one."""
    timers: dict[int, Timer] = {}
    for kernel in dict.fromkeys(trial.kernel for trial in trials):
        ranked = sorted((t.ms, i) for i, t in enumerate(trials) if t.kernel == kernel and t.ms)
        for ms, index in ranked[:FINALISTS]:
            if ms <= WITHIN * ranked[0][0] and (timer := bench.timer(kernel, trials[index].config)):
                timers[index] = timer
    times = _time_in_turn([*timers.values()], FINAL_RUNS, deadline)
    for index, ms in zip(timers, times, strict=True):
        trials[index].ms = ms


def _time_in_turn(timers: Sequence[Timer], runs: int, deadline: float) -> list[float]:
    """Return median times. The timers take turns, so a drift of the clock falls on all alike."""
    times = [[timer()] for timer in timers]
    for done in range(1, runs):
        if time.monotonic() >= deadline:
            break
        for timer, own in zip(timers, times, strict=True):
            if done < runs // 3 or sum(own) < ENOUGH_MS:
                own.append(timer())
    return [statistics.median(own) for own in times]
