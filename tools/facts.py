"""What a page may quote: source code, measured results, and what follows from the two."""

import ast
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tabulate import tabulate

from triton_conv.autotune import configs
from triton_conv.bench import results, table
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.suites import RANKED
from triton_conv.registry import RUNGS

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "docs/results"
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
    return _fenced("\n\n\n".join("\n".join(found[name]) for name in definitions))


def excerpt(path: str, first: str, last: str) -> str:
    """From the line that holds `first` to the next that holds `last`."""
    lines = (ROOT / path).read_text(encoding="utf-8").splitlines()
    start = [first in line for line in lines].index(True)
    end = [last in line for line in lines].index(True, start)
    return _fenced(textwrap.dedent("\n".join(lines[start : end + 1])))


def _fenced(text: str) -> str:
    return f"```python\n{text}\n```"


def _markdown(rows: list[list[str]], *headers: str) -> str:
    return tabulate(rows, headers, "pipe", disable_numparse=True)


def _shape_name(shape: results.ShapeResult) -> str:
    return f"`{shape.problem.removesuffix(' nchw').removesuffix(' fp32')}`"


def every_shape(run: results.Results) -> str:
    return "\n\n".join(
        f"### {_shape_name(shape)}\n\n{table.format_rows(shape.rows, style='pipe')}"
        for shape in run.shapes
    )


def across(run: results.Results, name: str, *columns: str) -> str:
    """One contender on every shape of a run."""
    rows = [
        [_shape_name(shape), *(table.COLUMNS[column](shape.row(name)) for column in columns)]
        for shape in run.shapes
    ]
    return _markdown(rows, "input * weight", *columns)


def names() -> dict[str, Any]:
    runs = {path.stem: results.load(path) for path in RESULTS.glob("*.json")}
    board = runs["board"]
    ranked, ceilings = board.shape(RANKED.key), board.ceilings
    assert ceilings is not None

    def ladder(lessons: str) -> str:
        rows = [
            [
                f"[`{rung.name}`]({lessons}{rung.lesson})",
                rung.idea,
                *(table.COLUMNS[column](ranked.row(rung.name)) for column in columns),
            ]
            for columns in [("ms", "vs one call", "vs best", "error")]
            for rung in RUNGS.values()
        ]
        return _markdown(rows, "rung", "idea", "ms", "vs one cuDNN call", "vs best cuDNN", "error")

    return runs | {
        "code": code,
        "excerpt": excerpt,
        "every_shape": every_shape,
        "across": across,
        "ladder": ladder,
        "compare": lambda *rows: table.format_rows([*map(ranked.row, rows)], BRIEF, "pipe"),
        "label": lambda row: configs.label(configs.from_json(row.config)),
        "environment": lambda run: table.format_environment(run).replace("\n", ".\n") + ".",
        "baselines": _markdown(
            [[f"`{b.name}`", b.about] for b in BASELINES.values()], "name", "what"
        ),
        "RUNGS": RUNGS,
        "problem": RANKED,
        "ranked": SimpleNamespace(**{row.name: row for row in ranked.rows}),
        "gpu": board.environment["gpu"],
        "rates": SimpleNamespace(bytes=ceilings.bytes_per_second, **ceilings.flops_per_second),
        "floor": lambda name: ceilings.floor_ms(ranked.row(name).cost),
    }
