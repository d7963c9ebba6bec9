"""The charts of `bench --plot` and `tune --plot`. Needs matplotlib."""

import io
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from triton_conv.autotune.registry import RUNGS
from triton_conv.bench.results import Peaks, Results, Row


def place(row: Row) -> tuple[float, float]:
    """Return a timed row's arithmetic intensity, and its TFLOP/s by its own `Cost`."""
    assert row.ms
    return row.cost.flops / row.cost.bytes, row.cost.flops / row.ms / 1e9


def draw_roof(axes: Axes, peaks: Peaks, unit: str, span: np.ndarray) -> float:
    """Draw one unit's roofline over a span of intensities, and return its peak in TFLOP/s."""
    peak = peaks.flops_per_second[unit] / 1e12
    axes.plot(span, np.minimum(span * peaks.bytes_per_second / 1e12, peak), "0.3", linewidth=1)
    axes.set(xscale="log", yscale="log")
    axes.set_xlabel("arithmetic intensity: FLOP for each byte that the algorithm must move")
    return peak


def roofline(results: Results) -> Figure:
    """Draw each timed row under the rooflines of the GPU."""
    if results.ceilings is None:
        raise ValueError("these results hold no timings")
    points: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for row in (row for shape in results.shapes for row in shape.rows):
        if row.ms is not None and row.kind != "prepared" and row.name != "auto":
            points[row.name, row.kind].append(place(row))

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    intensities = [intensity for series in points.values() for intensity, _ in series]
    span = np.geomspace(min([*intensities, 4]) / 2, max([*intensities, 1000]) * 2, 400)
    bandwidth = results.ceilings.bytes_per_second / 1e12
    for unit in results.ceilings.flops_per_second:
        peak = draw_roof(axes, results.ceilings, unit, span)
        label = f"{unit}: {peak:.0f} TFLOP/s"
        axes.annotate(label, (span[-1], peak), (4, -3), textcoords="offset points")

    hollow_markers = itertools.cycle("s^vD<>pPX")
    for (name, kind), series in points.items():
        x, y = zip(*series, strict=True)
        if kind == "rung":
            axes.plot(x, y, "o", markersize=7, label=name, zorder=3)
        elif kind == "file":
            axes.plot(x, y, "*", markersize=14, label=name.replace("$", r"\$"), zorder=4)
        else:
            axes.plot(x, y, next(hollow_markers), color="0.5", fillstyle="none", label=name)

    axes.set_ylabel("achieved TFLOP/s (baselines and files: direct-equivalent)")
    axes.set_title(f"Roofline of the {results.environment['gpu']} ({bandwidth:.2f} TB/s)")
    axes.set_xlim(span[0], span[-1] * 20)  # room for the roofs' labels
    axes.grid(alpha=0.25)
    if points:
        figure.legend(loc="outside right center", frameon=False)
    return figure


def encode(figure: Figure, suffix: str, metadata: dict[str, str] | None = None) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.lstrip("."), dpi=120, metadata=metadata)
    return buffer.getvalue()


Point = tuple[str, str, float]  # rung, config, milliseconds


def landscape(problems: Mapping[str, Sequence[Point]]) -> Figure:
    """Draw every config's time, the fastest first, in one panel for each problem."""
    heights = [1 + 0.16 * len(points) for points in problems.values()]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(problems), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, unordered) in zip(panels, problems.items(), strict=True):
        points = sorted(unordered, key=lambda point: point[2])
        for colour, rung in enumerate(RUNGS):
            if own := [(ms, row) for row, (name, _, ms) in enumerate(points) if name == rung]:
                axes.plot(*zip(*own, strict=True), "o", color=f"C{colour}", label=rung)
        axes.set_yticks(range(len(points)), [label for _, label, _ in points], fontsize=8)
        axes.set(xscale="log", xlabel="milliseconds (log scale)", ylim=(len(points), -1))
        if points[-1][2] < 100 * points[0][2]:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.25)
        axes.legend(loc="upper right")
    return figure
