"""Fit the cost model's coefficients to the trials in tuned tables, for each architecture in them.

python -m tools.measure.fit_model docs/results/tuning/fit*.json autotune/tables/*.json
"""

import argparse
import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import triton
from scipy.optimize import nnls

from triton_conv.autotune import configs, cost_model, gpus, select, store
from triton_conv.autotune.cost_model import Coefficients
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.registry import AUTO, AUTO_GRADIENTS
from triton_conv.autotune.rung import Features, Rung
from triton_conv.autotune.rungs import polyphase
from triton_conv.core.files import write_json
from triton_conv.core.problem import Problem, from_key
from triton_conv.lowering.forward import plain_of
from triton_conv.lowering.passes import as_run_by, core_of

# Every kernel pays for its launch and its bytes, even if its trials are too large to show it.
LEAST_COEFFICIENTS = {"call": 5000, "byte": 0.02}
# `polyphase` cannot be much quicker than the rung that it hands its work to.
LEAST_COEFFICIENTS |= {"inner nanosecond, transform": 0.8, "inner nanosecond, direct sum": 0.8}
LOWERING = "spreading launch", "spread weight", "filled byte"
SHARED_ERROR = 0.3  # its weight beside an error in the ranking. Cross-validation chose it
RIDGE = 1e-8  # features that rise together in every trial then share their time evenly
# A feature of these is the predicted time of other rungs, so they join in a second fit.
OUTER = polyphase.RUNG, polyphase.WGRAD
INNER = tuple(rung for rung in (*AUTO, *AUTO_GRADIENTS) if rung not in OUTER)


def timed_configs(rung: Rung, entry: store.Entry) -> dict[triton.Config, float]:
    """Return the milliseconds of each config that was timed, and that the rung still has."""
    by_label = {configs.label(config): config for config in rung.space.configs}
    outcomes = ((by_label.get(label), ms) for label, ms in entry.trials.items())
    return {config: ms for config, ms in outcomes if config and not isinstance(ms, str)}


def problem_of(rung: Rung, entry: store.Entry) -> Problem:
    """Return what the rung ran. A study's key is the whole layer's, and a tuner's is lowered."""
    return as_run_by(rung, core_of(from_key(entry.problem)))


def lowering_features(layer: Problem, gpu: Gpu) -> Features:
    """Count what a transposed layer costs on any rung. That is in a timing, and decides nothing."""
    if not layer.transposed:
        return {}
    _, writes_every_output = plain_of(layer)
    output_bytes = math.prod(layer.output_shape) * layer.dtype.itemsize
    weights = math.prod(layer.weight_shape)
    counts = 1, weights / gpu.sms, output_bytes / gpu.sms * (not writes_every_output)
    return dict(zip(LOWERING, counts, strict=True))


class Trial(NamedTuple):
    """One timed config."""

    problem: tuple[int, str]  # its table's number, and its key
    features: dict[tuple[str, str], float]  # by rung and name, divided by the trial's nanoseconds
    ms: float
    rungs_best_ms: float


def trials_of(rung: Rung, tables: Sequence[store.Table]) -> Iterator[Trial]:
    assert rung.space.features
    for number, table in enumerate(tables):
        gpu = gpus.gpu_named(table.gpu)
        for entry in (it for it in table.entries.values() if it.kernel == rung.name):
            problem = problem_of(rung, entry)
            common = lowering_features(from_key(entry.problem), gpu)
            for config, ms in timed_configs(rung, entry).items():
                counts = rung.space.features(config, problem, gpu) | common
                features = {(rung.name, name): it / ms / 1e6 for name, it in counts.items() if it}
                yield Trial((number, entry.problem), features, ms, entry.ms)


def deviations(matrix: np.ndarray, trials: Sequence[Trial]) -> np.ndarray:
    """Return each trial's row, less the mean row of its problem's trials."""
    groups, found = collections.defaultdict(list), np.empty_like(matrix)
    for row, trial in enumerate(trials):
        groups[trial.problem].append(row)
    for rows in groups.values():
        ms = np.array([trials[row].ms for row in rows])
        weights = (ms.min() / ms) ** 3  # errors matter most near the winner
        mean = np.average(matrix[rows], axis=0, weights=weights)
        found[rows] = (matrix[rows] - mean) * np.sqrt(weights)[:, None]
    return found


def fit_trials(trials: Sequence[Trial]) -> Coefficients:
    """Fit all their rungs at once, by least squares. A feature that none has gets no coefficient.

    A row of the matrix times the coefficients is a predicted time over the measured one. That
    ratio should be 1. But an error which all trials of a problem share changes no choice, so it
    matters more that their ratios are equal.
    """
    columns = sorted({name for trial in trials for name in trial.features})
    if not columns:
        return {}
    matrix, index = np.zeros((len(trials), len(columns))), {it: i for i, it in enumerate(columns)}
    for row, trial in zip(matrix, trials, strict=True):
        row[[index[name] for name in trial.features]] = [*trial.features.values()]

    weights = np.array([SHARED_ERROR * (it.rungs_best_ms / it.ms) ** 4 for it in trials])
    system = np.vstack([matrix * weights[:, None], deviations(matrix, trials)])
    least = np.array([LEAST_COEFFICIENTS.get(name, 0) for _, name in columns])
    wanted = np.pad(weights, (0, len(trials))) - system @ least
    scale = np.linalg.norm(matrix, axis=0)  # the features' sizes differ widely
    # Its triangular factor has the same solution, with one row for each column.
    factor: Any = np.linalg.qr(np.column_stack([system / scale, wanted]), mode="r")
    system = np.vstack([factor[:, :-1], RIDGE * np.eye(len(columns))])
    rest, _ = nnls(system, np.pad(factor[:, -1], (0, len(columns))))

    found: Coefficients = collections.defaultdict(dict)
    for (rung, name), nanoseconds in zip(columns, least + rest / scale, strict=True):
        if name not in LOWERING:
            found[rung][name] = float(f"{nanoseconds:.3g}")
    return found


def fit(tables: Sequence[store.Table], earlier: Coefficients) -> Coefficients:
    """Fit one architecture's tables. What they say nothing of keeps its `earlier` coefficient."""
    found, trials = dict(earlier), list[Trial]()
    for rungs in (INNER, OUTER):
        # The penalty steers the choice, and is no part of the time that a config took.
        with in_use(found, name_of(tables[0])), mock.patch.object(cost_model, "SPILL_PENALTY", 1):
            trials += [trial for rung in rungs for trial in trials_of(rung, tables)]
        found |= {name: found.get(name, {}) | it for name, it in fit_trials(trials).items()}
    return found


@contextlib.contextmanager
def in_use(coefficients: Coefficients, architecture: str) -> Iterator[None]:
    """Make the cost model use these coefficients for an architecture, within the block."""
    with contextlib.ExitStack() as stack:
        for cached in (cost_model.coefficients, select.best_of_class, polyphase.best_for):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        stack.enter_context(mock.patch.dict(cost_model.fitted(), {architecture: coefficients}))
        yield


def name_of(table: store.Table) -> str:
    return f"sm{gpus.gpu_named(table.gpu).arch}"


def by_architecture(paths: Sequence[Path]) -> dict[str, list[store.Table]]:
    found: dict[str, list[store.Table]] = {}
    for table in map(store.read_table, paths):
        found.setdefault(name_of(table), []).append(table)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the cost model to tuned tables.")
    parser.add_argument("tables", type=Path, nargs="+")
    try:
        groups = by_architecture(parser.parse_args().tables)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    earlier = cost_model.fitted()
    new = {name: fit(tables, earlier.get(name, {})) for name, tables in groups.items()}
    write_json(cost_model.COEFFICIENTS, earlier | new)


if __name__ == "__main__":
    main()
