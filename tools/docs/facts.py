"""What a page may quote: source code, measured results, and what follows from the two."""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tools import notebooks
from tools.docs import programs, studies, suites, whole_models
from tools.docs.studies import markdown
from triton_conv.autotune.registry import RUNGS
from triton_conv.bench import results, table
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.suites import RANKED
from triton_conv.cli.exercise.catalogue import EXERCISES
from triton_conv.kernels.fft import tiling

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
# The rungs of lessons 1 to 8, which all work on the ranked shape.
LADDER = "naive", "tiled", "im2col", "implicit_gemm", "tensor_core", "fft", "fft_repair"
BRIEF = ("kernel", "ms", "TFLOP/s", "vs best", "vs one call", "roofline", "extra MB", "error")


def code(path: str, *definitions: str) -> str:
    """Quote top-level functions, classes or assignments of a file, with their decorators."""
    source = (ROOT / path).read_text(encoding="utf-8")
    lines, found = source.replace("  # fmt: skip", "").splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min([node.lineno, *(line.lineno for line in node.decorator_list)])
            found[node.name] = lines[first - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = lines[node.lineno - 1 : node.end_lineno]
    text = "\n\n\n".join("\n".join(found[name]) for name in definitions)
    return f"```python\n{text}\n```"


def exercises(lesson: str) -> str:
    chosen = [exercise for exercise in EXERCISES.values() if exercise.lesson == lesson]
    commands = "\n".join(f"triton-conv exercise {exercise.name}" for exercise in chosen)
    tasks = "\n".join(f"- `{exercise.name}`. {exercise.title}" for exercise in chosen)
    return f"{tasks}\n\n```sh\n{commands}\n```"


def names() -> dict[str, Any]:
    """Return all that a page's fields may use. Each result file goes by its own name."""
    paths = [path for path in RESULTS.glob("*.json") if results.FORMAT in path.read_text()]
    measured = {path.stem: results.load(path) for path in paths}
    board = measured["board"]
    ranked, peaks = board.shape(RANKED.key), board.ceilings
    fft_config = ranked.row("fft").config
    assert peaks and fft_config

    def compare(*contenders: str, run: results.Results = board, shape: int = -1) -> str:
        """Tabulate contenders on one shape of a run. The board's last is the ranked shape."""
        return table.format_rows([*map(run.shapes[shape].row, contenders)], BRIEF, "pipe")

    def ladder(lessons: str) -> str:
        columns = ("ms", "vs one call", "vs best", "error")
        rows = [
            [
                f"[`{rung.name}`]({lessons}{rung.lesson})",
                rung.idea,
                *(table.COLUMNS[column](ranked.row(rung.name)) for column in columns),
            ]
            for rung in map(RUNGS.__getitem__, LADDER)
        ]
        return markdown(rows, "rung", "idea", "ms", "vs one cuDNN call", "vs best cuDNN", "error")

    return measured | {
        **studies.names(RESULTS),
        **whole_models.names(RESULTS),
        **suites.names(measured),
        **programs.names(RESULTS, measured),
        "exercises": exercises,
        "code": code,
        "install": f"```sh\n{notebooks.install_line()}\n```",
        "colab_links": notebooks.colab_links(),
        "ladder": ladder,
        "compare": compare,
        "environment": lambda run: table.format_environment(run).replace("\n", ".\n") + ".",
        "baselines": markdown(
            [[f"`{b.name}`", b.about] for b in BASELINES.values()], "name", "what"
        ),
        "spectra": tiling.spectrum_bytes(RANKED, fft_config["kwargs"]["T"]),
        "problem": RANKED,
        "ranked": SimpleNamespace(**{row.name: row for row in ranked.rows}),
        "gpu": board.environment["gpu"],
        "rates": SimpleNamespace(bytes=peaks.bytes_per_second, **peaks.flops_per_second),
        "speed_of_light": lambda name: peaks.speed_of_light_ms(ranked.row(name).cost),
    }
