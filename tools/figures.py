"""The generated pictures.

PNG bytes differ between matplotlib releases, so each file carries a digest of what it was drawn
from, and is stale when that digest is.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tools.facts import RESULTS, ROOT
from triton_conv.bench import plot, results
from triton_conv.bench.suites import RANKED

LADDER_BASELINES = ("cudnn", "cudnn_benchmark", "cudnn_chunked", "cudnn_tf32", "torch_fft_block")
COLOURS = {"rung": "#1f77b4", "baseline": "#b0b0b0"}


def ladder(board: results.Results) -> Figure:
    timed = {
        row.ms: row
        for row in board.shape(RANKED.key).rows
        if row.ms and (row.kind == "rung" or row.name in LADDER_BASELINES)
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


FIGURES: dict[str, Callable[[results.Results], Figure]] = {
    "ladder.png": ladder,
    "roofline.png": plot.roofline,
}


def stale_figures() -> dict[Path, bytes]:
    sources = (RESULTS / "board.json", Path(__file__), Path(plot.__file__))
    digest = hashlib.sha256("".join(p.read_text("utf-8-sig") for p in sources).encode()).hexdigest()
    stale = {}
    for name, draw in FIGURES.items():
        path = ROOT / "tutorials/figures" / name
        if not path.exists() or digest.encode() not in path.read_bytes():
            figure = draw(results.load(sources[0]))
            stale[path] = plot.encode(figure, ".png", {"Source": digest})
    return stale
