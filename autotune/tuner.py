"""The search: prune, check, time, and time the leaders again."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import triton

from triton_conv.autotune import absent, configs
from triton_conv.autotune.hardware import Architecture
from triton_conv.autotune.workers import CompileError, Workers

MOST_SPILLED = 256  # bytes of a thread. A few spills outside the loop cost nothing
FIRST_RUNS, FINAL_RUNS, ENOUGH_MS = 5, 15, 100  # a slow config gets fewer runs
FINALISTS, WITHIN = 4, 1.15  # of each rung, and how near its best they must be

Timer = Callable[[], float]  # runs a call once, and returns its milliseconds


@dataclass
class Trial:
    kernel: str  # the rung's name
    call: absent.Call
    is_default: bool = False  # it is what would run without this search
    ms: float | None = None
    dropped: str | None = None  # the reason
    checked: bool = False

    @property
    def label(self) -> str:
        return configs.label(self.call.config)

    @property
    def done(self) -> bool:
        return self.checked or self.ms is not None or self.dropped is not None


class Workbench(Protocol):
    """Data for one problem, with its reference."""

    def check(self, kernel: str, config: triton.Config) -> str | None:
        """Run on a poisoned output. Returns why the config cannot be used, or None."""

    def timer(self, kernel: str, config: triton.Config) -> Timer | None:
        """None where nothing can be timed."""


class Pruner:
    """Compiles trials in the background, and judges them by what the compiler reports."""

    def __init__(self, workers: Workers, architecture: Architecture) -> None:
        self._workers, self._architecture = workers, architecture
        self._listed: dict[int, Future[dict[str, int]]] = {}
        self._may_spill: set[str] = set()  # what would run anyway, so that something is left

    def start(self, trials: Sequence[Trial], deadline: float) -> None:
        self._listed = {id(trial): self._workers.list_kernels(trial.call) for trial in trials}
        for trial in trials:
            if not self._listed[id(trial)].exception(_left(deadline)):
                self._compile(trial)

    def _compile(self, trial: Trial) -> dict[str, Future[absent.Resources]]:
        keys = self._listed[id(trial)].result()
        return {key: self._workers.compile(trial.call, key) for key in keys}

    def objection(self, trial: Trial, deadline: float) -> str | None:
        try:
            kernels = {
                key: job.result(_left(deadline)) for key, job in self._compile(trial).items()
            }
        except CompileError as error:
            return f"does not compile: {error}"
        if trial.is_default:
            self._may_spill |= kernels.keys()
        for key, (name, warps, registers, spilled, shared) in kernels.items():
            if shared > (limit := self._architecture.shared_kib) * 1024:
                return f"{name} needs {shared / 1024:.0f} KiB of shared memory, of {limit}"
            if not self._architecture.resident_programs(warps, registers, shared):
                return f"{name} needs {registers} registers for each of {32 * warps} threads"
            if spilled > MOST_SPILLED and key not in self._may_spill:
                return f"{name} spills {spilled} bytes a thread"
        return None


def _left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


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
            trial.dropped = trial.dropped or bench.check(trial.kernel, trial.call.config)
            if not trial.dropped and (timer := bench.timer(trial.kernel, trial.call.config)):
                (trial.ms,) = _time_in_turn([timer], FIRST_RUNS, deadline)
            trial.checked = True
            yield trial
    except TimeoutError:
        return
    if any(trial.ms for trial in waiting) and time.monotonic() < deadline:
        _final(trials, bench, deadline)


def _final(trials: Sequence[Trial], bench: Workbench, deadline: float) -> None:
    """Of many noisy times the least is a lucky one, so the leaders run again, side by side."""
    timers: dict[int, Timer] = {}
    for kernel in dict.fromkeys(trial.kernel for trial in trials):
        ranked = sorted((t.ms, i) for i, t in enumerate(trials) if t.kernel == kernel and t.ms)
        for ms, index in ranked[:FINALISTS]:
            if ms <= WITHIN * ranked[0][0] and (
                timer := bench.timer(kernel, trials[index].call.config)
            ):
                timers[index] = timer
    for index, ms in zip(
        timers, _time_in_turn([*timers.values()], FINAL_RUNS, deadline), strict=True
    ):
        trials[index].ms = ms


def _time_in_turn(timers: Sequence[Timer], runs: int, deadline: float) -> list[float]:
    """Medians. In turn, so that a drift of the GPU's clock falls on all alike."""
    times = [[timer()] for timer in timers]
    for done in range(1, runs):
        if time.monotonic() >= deadline:
            break
        for timer, own in zip(timers, times, strict=True):
            if done < runs // 3 or sum(own) < ENOUGH_MS:
                own.append(timer())
    return [statistics.median(own) for own in times]
