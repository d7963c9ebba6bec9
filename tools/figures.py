"""The generated pictures.

PNG bytes differ between matplotlib releases, so each file carries a digest of what it was drawn
from, and is stale when that digest is.
"""

import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tools.facts import RESULTS, ROOT
from triton_conv import leaderboard
from triton_conv.autotune import shipped, store
from triton_conv.autotune.hardware import KNOWN, gpu_named
from triton_conv.bench import plot, results
from triton_conv.bench.suites import RANKED
from triton_conv.registry import RUNGS
from triton_conv.tuning.plot import landscape
from tutorials.tuning_study import LAYER

LADDER_BASELINES = ("cudnn", "cudnn_benchmark", "cudnn_chunked", "cudnn_tf32", "torch_fft_block")
COLOURS = {"rung": "#1f77b4", "baseline": "#b0b0b0"}


def ladder(board: results.Results) -> Figure:
    timed = {
        row.ms: row
        for row in board.shape(RANKED.key).rows
        if row.ms and (row.name in RUNGS or row.name in LADDER_BASELINES)
    }
    times = sorted(timed)
    figure = Figure(figsize=(8, 0.3 * len(times) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [timed[ms].name for ms in times], times, color=[COLOURS[timed[ms].kind] for ms in times]
    )
    labels = [f"{ms:.3g} ms, error {timed[ms].error:.0e}".replace("e-0", "e-") for ms in times]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set(xscale="log", xlim=(times[0] / 2, times[-1] * 7), xlabel="milliseconds (log scale)")
    axes.set_title(
        f"128 channels, 256x256 image, 32x32 filter, fp32: {board.environment['gpu']}", fontsize=10
    )
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    axes.legend(handles=handles, loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def tolerance(repair: dict[str, Any]) -> Figure:
    edges = np.array(repair["differences"]["edges"])
    middles = np.sqrt(edges[:-1] * edges[1:])
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    allowed = leaderboard.TOLERANCE * (1 + edges)
    axes.fill_between(edges, allowed, 10, color="C3", alpha=0.1, linewidth=0)
    axes.plot(edges, allowed, color="C3", label="the tolerance: above it, rejected")
    for name, style in (
        ("cudnn_tf32", {"color": "0.5"}),
        ("float64", {"color": "black", "linestyle": ":"}),
        ("fft", {"color": "C0"}),
        ("fft_repair", {"color": "C2", "marker": "o", "markersize": 3}),
    ):
        largest = np.array(repair["differences"][name])
        axes.plot(middles, np.where(largest > 0, largest, np.nan), label=name, **style)
    axes.text(0.12, 3e-4, "fft_repair: no difference at all", color="C2")
    axes.set(xscale="log", yscale="log", xlim=edges[[0, -1]], ylim=(2e-4, 3))
    axes.set(xlabel="|y| of the reference", ylabel="largest difference from the reference")
    axes.set_title(f"One draw of the ranked shape: {repair['gpu']}", fontsize=10)
    axes.legend(loc="lower right", frameon=False)
    return figure


def staircase(study: dict[str, Any]) -> Figure:
    programs, ms = np.array(study["staircase"]).T
    multiprocessors = gpu_named(study["gpu"]).multiprocessors
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(programs / multiprocessors, ms, "o-", markersize=3)
    axes.set(xlabel="programs for each multiprocessor", ylabel="milliseconds", xlim=0, ylim=0)
    axes.set_xticks(range(int(programs[-1] / multiprocessors) + 1))
    axes.set_title(f"One config of implicit_gemm as the batch grows: {study['gpu']}", fontsize=10)
    axes.grid(alpha=0.25)
    return figure


def one_landscape(path: Path) -> Figure:
    entries = [e for e in store.read_table(path).entries.values() if e.problem == LAYER.key]
    points = [
        (entry.kernel, label, ms)
        for entry in entries
        for label, ms in entry.trials.items()
        if not isinstance(ms, str)
    ]
    return landscape({LAYER.key: points})


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def stale_figures() -> dict[Path, bytes]:
    figures: dict[str, tuple[Path, Callable[[Path], Figure]]] = {
        "ladder.png": (RESULTS / "board.json", lambda path: ladder(results.load(path))),
        "roofline.png": (RESULTS / "board.json", lambda path: plot.roofline(results.load(path))),
        "tolerance.png": (RESULTS / "repair.json", lambda path: tolerance(_json(path))),
        "staircase.png": (RESULTS / "tuning/study.json", lambda path: staircase(_json(path))),
        "landscape.png": (shipped.FOLDER / store.file_name(KNOWN["H100"].name), one_landscape),
    }
    code = [Path(inspect.getfile(drawn_by)) for drawn_by in (ladder, plot.roofline, landscape)]
    stale = {}
    for name, (source, draw) in figures.items():
        text = "".join(path.read_text("utf-8-sig") for path in (source, *code))
        digest, path = hashlib.sha256(text.encode()).hexdigest(), ROOT / "tutorials/figures" / name
        if not path.exists() or digest.encode() not in path.read_bytes():
            stale[path] = plot.encode(draw(source), ".png", {"Source": digest})
    return stale
