"""What a page may quote: source code, measured results, and what follows from the two."""

import ast
import json
import math
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tools.docs import programs, studies, suites
from tools.docs.studies import markdown, shape_name
from triton_conv.autotune import configs
from triton_conv.autotune.registry import RUNGS
from triton_conv.bench import results, table
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.suites import RANKED
from triton_conv.cli.exercise.catalogue import EXERCISES
from triton_conv.kernels.fft import tiling

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
# The rungs of lessons 1 to 7, which all work on the ranked shape.
LADDER = "naive", "tiled", "im2col", "implicit_gemm", "tensor_core", "fft", "fft_repair"
BRIEF = ("kernel", "ms", "TFLOP/s", "vs best", "vs one call", "roofline", "extra MB", "error")


def code(path: str, *definitions: str) -> str:
    """Top-level functions or assignments of a file, decorators included, as a fenced block."""
    source = (ROOT / path).read_text(encoding="utf-8")
    lines, found = source.replace("  # fmt: skip", "").splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(line.lineno for line in node.decorator_list)])
            found[node.name] = lines[first - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = lines[node.lineno - 1 : node.end_lineno]
    text = "\n\n\n".join("\n".join(found[name]) for name in definitions)
    return f"```python\n{text}\n```"


def every_shape(run: results.Results) -> str:
    return "\n\n".join(
        f"### {shape_name(shape.problem)}\n\n{table.format_rows(shape.rows, style='pipe')}"
        for shape in run.shapes
    )


def across(run: results.Results, name: str, *columns: str, first: int | None = None) -> str:
    """One contender on every shape of a run, or on the first few."""
    rows = [
        [shape_name(shape.problem), *(table.COLUMNS[column](shape.row(name)) for column in columns)]
        for shape in run.shapes[:first]
    ]
    return markdown(rows, "input * weight", *columns)


def speedups(run: results.Results) -> list[float]:
    """Of `auto` over cuDNN in benchmark mode, on each shape."""
    times = [(shape.row("cudnn_benchmark").ms, shape.row("auto").ms) for shape in run.shapes]
    return [theirs / ours if theirs and ours else math.nan for theirs, ours in times]


def mean_speedup(run: results.Results) -> float:
    """Geometric, over the `cnn` suite without its last row, which would drown the others."""
    return statistics.geometric_mean(speedups(run)[:-1])


def versus(graph: results.Results, eager: results.Results) -> str:
    """`auto` against cuDNN in benchmark mode: as graph replays, then as plain calls."""
    names = "auto", "cudnn_benchmark"
    rows = [
        [shape_name(shape.problem), *(f"{shape.row(name).ms:.3f}" for name in names)]
        for shape in graph.shapes
    ]
    ratios = {"speed-up": speedups(graph)}
    if any(row.name == "cudnn_channels_last" for row in graph.shapes[0].rows):
        ratios["over its best"] = [shape.row("auto").speedups["best"] for shape in graph.shapes]
    ratios["as plain calls"] = speedups(eager)
    for row, *values in zip(rows, *ratios.values(), strict=True):
        row += [f"{value:.2f}x" for value in values]
    return markdown(rows, "input * weight", "ms", "cuDNN, ms", *ratios)


def exercises(lesson: str) -> str:
    chosen = [exercise for exercise in EXERCISES.values() if exercise.lesson == lesson]
    commands = "\n".join(f"triton-conv exercise {exercise.name}" for exercise in chosen)
    tasks = "\n".join(f"- `{exercise.name}`. {exercise.title}" for exercise in chosen)
    return f"{tasks}\n\n```sh\n{commands}\n```"


def failure(name: str, heading: str) -> str:
    """A table of errors that tools/measure/failures.py measured."""
    cases = json.loads((RESULTS / "failures.json").read_bytes())[name]
    rows = [[case, *(f"{e:.1e}" for e in errors.values())] for case, errors in cases.items()]
    return markdown(rows, heading, *(f"error, {where}" for where in next(iter(cases.values()))))


def runs() -> dict[str, results.Results]:
    paths = [path for path in RESULTS.glob("*.json") if results.FORMAT in path.read_text()]
    return {path.stem: results.load(path) for path in paths}


def names() -> dict[str, Any]:
    measured = runs()
    board = measured["board"]
    ranked, ceilings = board.shape(RANKED.key), board.ceilings
    fft_config = ranked.row("fft").config
    assert ceilings and fft_config

    def compare(*contenders: str, run: results.Results = board, shape: int = -1) -> str:
        """On one shape of a run. The board's last is the ranked one."""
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
        "repair": studies.repair(RESULTS),
        "hard_data": studies.hard_data(RESULTS),
        "tuning": studies.tuning(RESULTS),
        "networks": studies.networks(RESULTS),
        "models": studies.models(RESULTS),
        "host": studies.host(RESULTS),
        **studies.profiles(RESULTS),
        **suites.names(measured),
        **programs.names(RESULTS, measured),
        "speedups": speedups,
        "mean_speedup": mean_speedup,
        "versus": versus,
        "exercises": exercises,
        "code": code,
        "failure": failure,
        "every_shape": every_shape,
        "across": across,
        "ladder": ladder,
        "compare": compare,
        "label": lambda row: configs.label(configs.from_json(row.config)),
        "environment": lambda run: table.format_environment(run).replace("\n", ".\n") + ".",
        "baselines": markdown(
            [[f"`{b.name}`", b.about] for b in BASELINES.values()], "name", "what"
        ),
        "spectra": tiling.spectrum_bytes(RANKED, fft_config["kwargs"]["T"]),
        "problem": RANKED,
        "ranked": SimpleNamespace(**{row.name: row for row in ranked.rows}),
        "gpu": board.environment["gpu"],
        "rates": SimpleNamespace(bytes=ceilings.bytes_per_second, **ceilings.flops_per_second),
        "speed_of_light": lambda name: ceilings.speed_of_light_ms(ranked.row(name).cost),
    }
