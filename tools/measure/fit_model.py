"""Fit the cost model's coefficients to the trials in tuned tables of GPUs that are alike.

python -m tools.measure.fit_model docs/results/tuning/fit*.json autotune/tables/*.json
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from triton_conv.autotune import configs, cost_model, gpus, store
from triton_conv.autotune.registry import AUTO, AUTO_GRADIENTS
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.rungs import polyphase
from triton_conv.core.files import write_json
from triton_conv.core.problem import from_key

# Every kernel pays for its launch and its bytes, even if its trials are too large to show it.
LEAST_COEFFICIENTS = {"call": 5000, "byte": 0.02}
# `polyphase` cannot be much quicker than the rung that it hands its work to.
LEAST_COEFFICIENTS |= {"inner nanosecond, transform": 0.8, "inner nanosecond, direct sum": 0.8}
RIDGE = 1e-8  # features that rise together in every trial then share their time evenly


def trials_of(rung: Rung, table: store.Table) -> Iterator[tuple[dict[str, float], float]]:
    """Yield each timed config's features, divided by its nanoseconds, and its weight in the fit."""
    assert rung.space.features
    by_label = {configs.label(config): config for config in rung.space.configs}
    gpu = gpus.gpu_named(table.gpu)
    for entry in (entry for entry in table.entries.values() if entry.kernel == rung.name):
        for label, ms in entry.trials.items():
            if label in by_label and not isinstance(ms, str):
                features = rung.space.features(by_label[label], from_key(entry.problem), gpu)
                weight = (entry.ms / ms) ** 4  # errors matter most near the winner
                yield {name: count / ms / 1e6 for name, count in features.items()}, weight


def fit_rung(rung: Rung, tables: Sequence[store.Table]) -> dict[str, float]:
    """Minimise the relative errors, with no coefficient below its least value."""
    rows, weights = zip(*(it for table in tables for it in trials_of(rung, table)), strict=True)
    names = sorted({name for row in rows for name in row})
    matrix = np.array([[row.get(name, 0) for name in names] for row in rows])
    least, weight = np.array([LEAST_COEFFICIENTS.get(it, 0) for it in names]), np.array(weights)
    scale = np.linalg.norm(matrix, axis=0).clip(min=1e-300)  # the features' sizes differ widely
    system = np.vstack([matrix / scale * weight[:, None], RIDGE * np.eye(len(names))])
    rest, _ = nnls(system, np.pad((1 - matrix @ least) * weight, (0, len(names))))
    return {name: float(f"{it:.3g}") for name, it in zip(names, least + rest / scale, strict=True)}


def fit(tables: Sequence[store.Table]) -> dict[str, dict[str, float]]:
    return {rung.name: fit_rung(rung, tables) for rung in (*AUTO, *AUTO_GRADIENTS)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the cost model to tuned tables.")
    parser.add_argument("tables", type=Path, nargs="+")
    try:
        tables = [store.read_table(path) for path in parser.parse_args().tables]
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    # A feature of `polyphase` is the predicted time of other rungs, so it needs their new fit.
    for _ in range(2):
        fields = {"gpu": tables[0].gpu, "coefficients": fit(tables)}
        write_json(cost_model.COEFFICIENTS, fields)
        cost_model.coefficients.cache_clear()
        polyphase.best_for.cache_clear()


if __name__ == "__main__":
    main()
