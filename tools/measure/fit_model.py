"""Fit the cost model's coefficients to the trials in tuned tables, for each architecture in them.

python -m tools.measure.fit_model docs/results/tuning/fit*.json autotune/tables/*.json
"""

import argparse
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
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
RIDGE = 1e-8  # features that rise together in every trial then share their time evenly
# A feature of these is the predicted time of other rungs, so they are fitted after the others.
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


def trials_of(rung: Rung, table: store.Table) -> Iterator[tuple[Features, float]]:
    """Yield each timed config's features, divided by its nanoseconds, and its weight in the fit."""
    assert rung.space.features
    gpu = gpus.gpu_named(table.gpu)
    for entry in (entry for entry in table.entries.values() if entry.kernel == rung.name):
        problem, common = problem_of(rung, entry), lowering_features(from_key(entry.problem), gpu)
        for config, ms in timed_configs(rung, entry).items():
            features = rung.space.features(config, problem, gpu) | common
            weight = (entry.ms / ms) ** 4  # errors matter most near the winner
            yield {name: count / ms / 1e6 for name, count in features.items() if count}, weight


def fit_rung(rung: Rung, tables: Sequence[store.Table]) -> dict[str, float]:
    """Minimise the relative errors. A feature that no trial has gets no coefficient."""
    trials = [trial for table in tables for trial in trials_of(rung, table)]
    if not trials:
        return {}
    rows, weights = zip(*trials, strict=True)
    names = sorted({name for row in rows for name in row})
    matrix = np.array([[row.get(name, 0) for name in names] for row in rows])
    least, weight = np.array([LEAST_COEFFICIENTS.get(it, 0) for it in names]), np.array(weights)
    scale = np.linalg.norm(matrix, axis=0)  # the features' sizes differ widely
    system = np.vstack([matrix / scale * weight[:, None], RIDGE * np.eye(len(names))])
    rest, _ = nnls(system, np.pad((1 - matrix @ least) * weight, (0, len(names))))
    found = zip(names, least + rest / scale, strict=True)
    return {name: float(f"{it:.3g}") for name, it in found if name not in LOWERING}


def fit(tables: Sequence[store.Table], earlier: Coefficients) -> Coefficients:
    """Fit one architecture's tables. What they say nothing of keeps its `earlier` coefficient."""
    found = dict(earlier)
    for rungs in (INNER, OUTER):
        # The penalty steers the choice, and is no part of the time that a config took.
        with in_use(found, name_of(tables[0])), mock.patch.object(cost_model, "SPILL_PENALTY", 1):
            new = {rung.name: fit_rung(rung, tables) for rung in rungs}
        found |= {name: found.get(name, {}) | it for name, it in new.items() if it}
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
