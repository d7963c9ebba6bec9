"""The pictures of measurements, and which pictures are stale. All have an opaque white ground, so
that they read alike on a light page and a dark one.

PNG bytes differ between matplotlib releases, so each file carries a digest of what it was drawn
from, and is stale when that digest is.
"""

import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from tools.docs import diagrams, hardware_diagrams
from tools.docs.facts import LADDER, RESULTS, ROOT
from tools.measure.tuning_study import LAYER
from triton_conv.autotune import store
from triton_conv.autotune.gpus import KNOWN, gpu_named
from triton_conv.bench import leaderboard, plot, results
from triton_conv.bench.plot import landscape
from triton_conv.bench.suites import RANKED
from triton_conv.core.problem import from_key

FOLDER = ROOT / "tutorials/figures"
LADDER_BASELINES = ("cudnn", "cudnn_benchmark", "cudnn_chunked", "cudnn_tf32", "torch_fft_block")
COLOURS = {"rung": "#1f77b4", "baseline": "#b0b0b0"}


def ladder(board: results.Results) -> Figure:
    timed = {
        row.ms: row
        for row in board.shape(RANKED.key).rows
        if row.ms and row.name in LADDER + LADDER_BASELINES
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


def path_on_roofline(board: results.Results) -> Figure:
    assert board.ceilings
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes, span = figure.subplots(), np.geomspace(3, 4e5, 400)
    for unit, words in (("fp32", "fp32"), ("fp16", "fp16 tensor cores")):
        roof = board.ceilings.flops_per_second[unit] / 1e12
        axes.plot(
            span, np.minimum(span * board.ceilings.bytes_per_second / 1e12, roof), color="0.3"
        )
        axes.text(3.6e5, roof * 1.1, f"{words}: {roof:.0f} TFLOP/s", ha="right", color="0.3")
    axes.text(4, 17, "device memory", rotation=55, color="0.3")

    shifts = {"naive": (8, -3), "tiled": (8, -13), "implicit_gemm": (8, -1), "im2col": (-20, -16)}
    points = []
    for step, name in enumerate(LADDER[:-1]):
        row = board.shape(RANKED.key).row(name)
        assert row.ms
        points.append((row.cost.flops / row.cost.bytes, row.cost.flops / row.ms / 1e9))
        shift = shifts.get(name, (8, -13))
        axes.annotate(
            f"{step + 1} {name}, {row.ms:.3g} ms",
            points[-1],
            shift,
            textcoords="offset points",
            fontsize=9,
        )
    for start, end in itertools.pairwise(points):
        arrow = {"arrowstyle": "->", "color": COLOURS["rung"], "shrinkA": 4, "shrinkB": 4}
        axes.annotate("", end, start, arrowprops=arrow)
    axes.plot(*zip(*points, strict=True), "o", color=COLOURS["rung"])
    axes.set(xscale="log", yscale="log", xlim=(3, 4e5), ylim=(4, 1500), ylabel="TFLOP/s done")
    axes.set_xlabel("FLOP for each byte of device memory that the algorithm must move")
    axes.set_title(f"The ladder on the ranked shape: {board.environment['gpu']}", fontsize=10)
    return figure


def speed_and_error(board: results.Results) -> Figure:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    names = "naive", "implicit_gemm", "tensor_core", "fft", "fft_repair", *LADDER_BASELINES[1:]
    shifts = {"implicit_gemm": (-72, -3), "tensor_core": (-62, -3), "cudnn_benchmark": (-4, 8)}
    for row in map(board.shape(RANKED.key).row, names):
        assert row.ms and row.error
        axes.plot(row.ms, row.error, "o", color=COLOURS[row.kind], markeredgecolor="0.3")
        shift = shifts.get(row.name, (7, -3))
        axes.annotate(row.name, (row.ms, row.error), shift, textcoords="offset points", fontsize=9)
    axes.set(xscale="log", yscale="log", xlim=(0.4, 900), ylim=(2e-7, 1e-3))
    axes.set(xlabel="milliseconds", ylabel="relative error against float64")
    axes.set_title(
        f"Lower left is better. The ranked shape: {board.environment['gpu']}", fontsize=10
    )
    axes.grid(alpha=0.25)
    return figure


def winners(run: results.Results) -> Figure:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, problems = figure.subplots(), [from_key(shape.problem) for shape in run.shapes]
    filters, channels = sorted({p.R for p in problems}), sorted({p.C for p in problems})
    tints = {"implicit_gemm": "#fdd9b5", "tensor_core": "#c6dbef", "fft": "#c7e9c0"}
    for problem, shape in zip(problems, run.shapes, strict=True):
        best = max(map(shape.row, tints), key=lambda row: row.speedups["best"])
        x, y = filters.index(problem.R), channels.index(problem.C)
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=tints[best.name], ec="white", lw=2))
        axes.text(x, y, f"{best.name}\n{best.speedups['best']:.1f}x", ha="center", va="center")
    axes.set_xticks(range(len(filters)), [f"{R}x{R}" for R in filters])
    axes.set_yticks(range(len(channels)), [*map(str, channels)])
    axes.set(xlim=(-0.5, len(filters) - 0.5), ylim=(-0.5, len(channels) - 0.5))
    axes.set(xlabel="filter", ylabel="channels, in and out")
    images = f"{problems[0].N} images of {problems[0].H}x{problems[0].W}"
    axes.set_title(
        f"Fastest rung, and its gain on cuDNN. {images}: {run.environment['gpu']}", fontsize=10
    )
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
        ("float64", {"color": "black", "linestyle": ":", "zorder": 3}),  # fft lies right under it
        ("fft", {"color": "C0"}),
        ("fft_repair", {"color": "C2", "marker": "o", "markersize": 3}),
    ):
        largest = np.array(repair["differences"][name])
        axes.plot(middles, np.where(largest > 0, largest, np.nan), label=name, **style)
    axes.text(0.12, 3e-4, "fft_repair: no difference", color="C2")
    axes.set(xscale="log", yscale="log", xlim=edges[[0, -1]], ylim=(2e-4, 3))
    axes.set(xlabel="|y| of the reference", ylabel="largest difference from the reference")
    axes.set_title(f"One draw of the ranked shape: {repair['gpu']}", fontsize=10)
    axes.legend(loc="lower right", frameon=False)
    return figure


def staircase(study: dict[str, Any]) -> Figure:
    programs, ms = np.array(study["staircase"]).T
    sms = gpu_named(study["gpu"]).sms
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(programs / sms, ms, "o-", markersize=3)
    axes.set(xlabel="programs for each multiprocessor", ylabel="milliseconds", xlim=0, ylim=0)
    axes.set_xticks(range(int(programs[-1] / sms) + 1))
    axes.set_title(f"One config of implicit_gemm as the batch grows: {study['gpu']}", fontsize=10)
    axes.grid(alpha=0.25)
    return figure


def one_landscape(path: Path) -> Figure:
    table = store.read_table(path)
    entries = [table.entries[name, LAYER.key] for name in ("fft", "implicit_gemm", "tensor_core")]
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
    board, load = RESULTS / "board.json", results.load
    figures: dict[str, tuple[Path, Callable[[Path], Figure]]] = {
        "ladder": (board, lambda path: ladder(load(path))),
        "roofline": (board, lambda path: path_on_roofline(load(path))),
        "speed_and_error": (board, lambda path: speed_and_error(load(path))),
        "winners": (RESULTS / "map.json", lambda path: winners(load(path))),
        "tolerance": (RESULTS / "repair.json", lambda path: tolerance(_json(path))),
        "staircase": (RESULTS / "tuning/study.json", lambda path: staircase(_json(path))),
        "landscape": (store.SHIPPED / store.file_name(KNOWN["H100"].name), one_landscape),
    }
    code = [Path(inspect.getfile(drawn_by)) for drawn_by in (ladder, landscape)]
    sources = {name: [source, *code] for name, (source, _) in figures.items()}
    drawings: dict[str, Callable[[], Figure]] = {
        name: functools.partial(draw, source) for name, (source, draw) in figures.items()
    }
    for module in (diagrams, hardware_diagrams):
        sources |= {name: [Path(inspect.getfile(module))] for name in module.DIAGRAMS}
        drawings |= module.DIAGRAMS

    stale = {}
    for name, drawing in drawings.items():
        text = "".join(path.read_text("utf-8-sig") for path in sources[name])
        digest, path = hashlib.sha256(text.encode()).hexdigest(), FOLDER / f"{name}.png"
        if not path.exists() or digest.encode() not in path.read_bytes():
            stale[path] = plot.encode(drawing(), ".png", {"Source": digest})
    return stale
