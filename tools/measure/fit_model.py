"""Fit the cost model's prices to the trials in tuned tables of GPUs that are alike.

python -m tools.measure.fit_model docs/results/tuning/fit*.json autotune/tables/*.json
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triton_conv.autotune import configs, cost_model, gpus, store
from triton_conv.autotune.registry import AUTO, AUTO_GRADIENTS
from triton_conv.autotune.rungs import polyphase
from triton_conv.core.files import write_atomically
from triton_conv.core.problem import from_key

# No kernel escapes these, but a rung's trials may all be too large to show them.
LEAST_PRICES = {"call": 5000, "byte": 0.02}
# Nor is `polyphase` much quicker than the rung that it hands its work to.
LEAST_PRICES |= {"inner nanosecond, transform": 0.8, "inner nanosecond, direct sum": 0.8}


def _non_negative_solution(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares; a count whose price comes out negative is left out, the worst first."""
    scale = np.linalg.norm(matrix, axis=0)
    kept = scale > 0
    while True:
        solution = np.zeros(len(kept))
        solution[kept] = np.linalg.lstsq(matrix[:, kept] / scale[kept], target, rcond=None)[0]
        if solution.min() >= 0:
            return solution / np.where(kept, scale, 1)
        kept[solution.argmin()] = False


def fit(tables: Sequence[store.Table]) -> dict[str, dict[str, float]]:
    prices = {}
    for rung in (*AUTO, *AUTO_GRADIENTS):
        assert rung.space.counts
        by_label = {configs.label(config): config for config in rung.space.configs}
        rows, weights = [], []
        for table in tables:
            gpu = gpus.gpu_named(table.gpu)
            for entry in (entry for entry in table.entries.values() if entry.kernel == rung.name):
                for label, ms in entry.trials.items():
                    if label in by_label and not isinstance(ms, str):
                        counts = rung.space.counts(by_label[label], from_key(entry.problem), gpu)
                        rows.append({name: count / ms / 1e6 for name, count in counts.items()})
                        weights.append((entry.ms / ms) ** 4)  # errors matter most near the winner
        names = sorted({name for row in rows for name in row})
        matrix = np.array([[row.get(name, 0) for name in names] for row in rows])
        least, weight = np.array([LEAST_PRICES.get(name, 0) for name in names]), np.array(weights)
        rest = _non_negative_solution(matrix * weight[:, None], (1 - matrix @ least) * weight)
        solution = least + rest
        prices[rung.name] = {n: float(f"{p:.3g}") for n, p in zip(names, solution, strict=True)}
    return prices


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the cost model's prices to tuned tables.")
    parser.add_argument("tables", type=Path, nargs="+")
    try:
        tables = [store.read_table(path) for path in parser.parse_args().tables]
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    # `polyphase` counts the predicted time of other rungs, so its fit needs their new prices.
    for _ in range(2):
        fields = {"gpu": tables[0].gpu, "prices": fit(tables)}
        write_atomically(cost_model.PRICES, f"{json.dumps(fields, indent=1)}\n".encode())
        cost_model.prices.cache_clear()
        polyphase.best_for.cache_clear()


if __name__ == "__main__":
    main()
