"""Dropping configs by what the compiler reports, before any of them runs."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future

from triton_conv.autotune.gpus import Architecture
from triton_conv.autotune.tuner import Trial
from triton_conv.runtime.machine_code import Call, Resources
from triton_conv.tuning.workers import CompileError, Workers

MOST_SPILLED = 256  # bytes of a thread. A few spills outside the loop cost nothing


class Pruner:
    """It compiles in the background, while earlier trials are checked and timed."""

    def __init__(self, workers: Workers, architecture: Architecture) -> None:
        self._workers, self._architecture = workers, architecture
        self._listed: dict[int, Future[dict[str, int]]] = {}
        self._may_spill: set[str] = set()  # what would run anyway, so that something is left

    def start(self, trials: Sequence[Trial], deadline: float) -> None:
        self._listed = {id(trial): self._workers.list_kernels(_call(trial)) for trial in trials}
        for trial in trials:
            if not self._listed[id(trial)].exception(_left(deadline)):
                self._compile(trial)

    def _compile(self, trial: Trial) -> dict[str, Future[Resources]]:
        keys = self._listed[id(trial)].result()
        return {key: self._workers.compile(_call(trial), key) for key in keys}

    def objection(self, trial: Trial, deadline: float) -> str | None:
        try:
            kernels = {
                key: job.result(_left(deadline)) for key, job in self._compile(trial).items()
            }
        except CompileError as error:
            return f"does not compile: {error}"
        if trial.is_default:
            self._may_spill |= kernels.keys()
        for key, it in kernels.items():
            if shortage := it.shortage(self._architecture):
                return f"{it.kernel} {shortage}"
            if it.spilled > MOST_SPILLED and key not in self._may_spill:
                return f"{it.kernel} spills {it.spilled} bytes a thread"
        return None


def _left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


def _call(trial: Trial) -> Call:
    return Call(trial.kernel, trial.problem, trial.config, trial.bias, trial.gpu)
