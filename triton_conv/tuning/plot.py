"""The landscape: every config's time, one panel for each problem. Needs matplotlib."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from triton_conv.registry import RUNGS

Point = tuple[str, str, float]  # rung, config, milliseconds


def landscape(problems: Mapping[str, Sequence[Point]]) -> Figure:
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
