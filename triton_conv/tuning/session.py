"""Tuning one problem after another: what is left to try, progress, and keeping the winners."""

import contextlib
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import triton
from tabulate import tabulate

from triton_conv.autotune import configs, gpus, select, store, tuner
from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.autotune.registry import rung_for_pass
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.tuner import Trial
from triton_conv.bench.case import Case
from triton_conv.bench.workbench import NO_MEMORY, Workbench
from triton_conv.core.problem import Problem, without_epilogue
from triton_conv.lowering.passes import as_run_by, core_of
from triton_conv.runtime import cache
from triton_conv.runtime.dispatch import refusal
from triton_conv.runtime.plan import typical_plan
from triton_conv.tuning.workers import DIED, Pruner, Workers

SAVE_SECONDS = 2  # about the most work that a kill can cost; an interrupt costs none
INTERPRETER_STEPS = 500  # of one config: a few seconds

Searches = dict[Problem, list[Rung]]


@dataclass
class Ranking:
    """What is known of one problem. `print` shows it as a table."""

    problem: Problem
    trials: list[Trial]  # the fastest first
    tried: int  # in this run; the others come from the table, or were not reached
    seconds: float

    def __str__(self) -> str:
        best = self.trials[0].ms if self.trials else None
        rows = [
            [t.kernel, t.label, f"{t.ms:.4f}", f"{t.ms / best:.2f}x", ""]
            if t.ms and best
            else [t.kernel, t.label, "", "", t.dropped or ("right" if t.checked else "not tried")]
            for t in self.trials
        ]
        table = tabulate(rows, ["kernel", "config", "ms", "vs best", "note"], disable_numparse=True)
        tried = f"{self.tried} of {len(self.trials)} configs tried now, in {self.seconds:.1f} s"
        return f"{self.problem.key}: {tried}\n{table}"


def searches(problem: Problem, rungs: Iterable[Rung], gpu: gpus.Gpu | None) -> Searches:
    """Return what to time for each rung that takes the problem.

    `rungs` are forward ones, which also stand for their gradients. What is timed is the problem
    itself, unless it is a volume and the rung gets it as chunks of images.
    """
    core, found = core_of(problem), Searches()
    for rung in dict.fromkeys(rung_for_pass(it.name, problem) for it in rungs):
        if core.N and not refusal(rung, core, gpu):
            own = as_run_by(rung, core)
            whole = without_epilogue(problem)
            found.setdefault(own if own.rank < core.rank else whole, []).append(rung)
    return found


class Session:
    def __init__(
        self, device: torch.device, budget: float | None, force: bool, progress: bool,
        keep: bool = True,
    ) -> None:  # fmt: skip
        """Unless it is to `keep` the winners, a session writes nothing to the user's table."""
        self._keep = keep
        self._device, self._force, self._progress = device, force, progress
        self._deadline = time.monotonic() + (math.inf if budget is None else budget)
        self.gpu = gpus.gpu_of(device)
        self._pruner: Pruner | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator["Session"]:
        with contextlib.ExitStack() as stack:
            if self.gpu and self._keep:
                store.save(self.gpu, [])  # a folder that cannot be written shows before the work
            if self.gpu and not INTERPRETED:
                stack.enter_context(torch.cuda.device(self._device))
                workers = stack.enter_context(Workers(self.gpu.arch))
                self._pruner = Pruner(workers, self.gpu.architecture)
            yield self

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def compile_ahead(self, searches: Searches) -> None:
        """Queue the kernels of several problems, so that no core idles while the GPU times one."""
        pairs = ((rung, problem) for problem, rungs in searches.items() for rung in rungs)
        trials = [it for pair in pairs for it in self._trials(*pair, bias=False) if not it.done]
        if self._pruner:
            with contextlib.suppress(TimeoutError):
                self._pruner.start(trials, self._deadline)

    def tune(self, problem: Problem, rungs: Sequence[Rung], bias: bool = False) -> Ranking:
        start = saved = time.monotonic()
        trials = [trial for rung in rungs for trial in self._trials(rung, problem, bias)]
        tried, waiting = 0, sum(not trial.done for trial in trials)
        if waiting and start < self._deadline:
            self._report(f"{problem.key}: {waiting} configs to try")
        bench = Workbench(lambda: Case.random(problem, str(self._device), bias))
        try:
            for trial in tuner.search(trials, bench, self._pruner, self._deadline):
                tried += 1
                outcome = f"{trial.ms:.4f} ms" if trial.ms else trial.dropped or "right"
                self._report(f"  [{tried}/{waiting}] {trial.kernel} {trial.label}: {outcome}")
                if time.monotonic() > saved + SAVE_SECONDS:
                    self._save(problem, trials)
                    saved = time.monotonic()
        finally:
            if tried:
                self._save(problem, trials)
        ranked = sorted(trials, key=lambda trial: trial.ms or math.inf)
        return Ranking(problem, ranked, tried, time.monotonic() - start)

    def _trials(self, rung: Rung, problem: Problem, bias: bool) -> list[Trial]:
        """List a rung's trials. The untuned choice comes first, so a short search cannot hurt."""
        if refusal(rung, core_of(problem), self.gpu):
            return []
        own = as_run_by(rung, core_of(problem))
        table = store.user_table(self.gpu).table if self.gpu and not self._force else None
        entry = table.entries.get((rung.name, own.key)) if table else None
        known = entry.trials if entry and entry.triton == triton.__version__ else {}

        trials: dict[str, Trial] = {}
        default = select.config_for(rung, own, gpu := self.gpu).config
        if (typical := typical_plan(problem, gpu)) and typical.rung.name == rung.name:
            default = typical.config
        most_steps = max(rung.steps(own, default), INTERPRETER_STEPS)
        suited = [it for it in rung.space.fitting(own) if not gpu or rung.space.suits(it, gpu)]
        for config in (default, *suited):
            trial = Trial(rung, problem, config, bias, is_default=not trials, gpu=self.gpu)
            if isinstance(before := known.get(trial.label), str):
                trial.dropped = before
            elif isinstance(before, int | float) and before > 0:
                trial.ms = before
            elif INTERPRETED and rung.steps(own, config) > most_steps:
                trial.dropped = "too slow for the interpreter"
            trials.setdefault(trial.label, trial)
        return list(trials.values())

    def _save(self, problem: Problem, trials: Sequence[Trial]) -> None:
        if self.gpu and self._keep and (entries := entries_of(problem, trials)):
            store.save(self.gpu, entries)
            cache.plans.clear()  # so that later calls look at the table again

    def _report(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr, flush=True)


def entries_of(problem: Problem, trials: Sequence[Trial]) -> list[store.Entry]:
    """Return a table's entry for each rung that has a time."""
    timed = dict.fromkeys(trial.kernel for trial in trials if trial.ms)
    return [_entry(problem, [t for t in trials if t.kernel == kernel]) for kernel in timed]


def _entry(problem: Problem, trials: Sequence[Trial]) -> store.Entry:
    """Record one rung's trials. What went wrong by accident is left out, to be tried again."""
    outcomes: dict[str, float | str] = {}
    for trial in trials:
        if trial.ms:
            outcomes[trial.label] = round(trial.ms, 5)
        elif trial.dropped and not trial.dropped.endswith((NO_MEMORY, DIED)):
            outcomes[trial.label] = trial.dropped
    best = min(trials, key=lambda trial: trial.ms or math.inf)
    config, ms = configs.to_json(best.config), float(outcomes[best.label])
    key = as_run_by(best.rung, core_of(problem)).key
    return store.Entry(best.kernel, key, config, ms, triton.__version__, outcomes)
