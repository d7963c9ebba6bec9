"""What the lessons quote of their short programs: times, and the changes from step to step."""

import difflib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tools.docs.studies import markdown, read_json
from triton_conv.bench import results, table

FOLDER = "tutorials/programs"
ROOT = Path(__file__).parents[2]
STEPS = sorted(path.stem for path in (ROOT / FOLDER / "gemm_steps").glob("*.py"))
COLUMNS = "kernel", "ms", "TFLOP/s", "vs one call", "roofline", "extra MB", "error"


def step_path(number: int) -> str:
    return f"{FOLDER}/gemm_steps/{STEPS[number - 1]}.py"


def step_diff(number: int) -> str:
    """Return a diff of the lines of the kernel and its launcher that this step changes."""
    before, after = (
        (ROOT / step_path(it)).read_text(encoding="utf-8").partition("def gemm_kernel")[2]
        for it in (number - 1, number)
    )
    lines = [*difflib.unified_diff(before.split("\n"), after.split("\n"), n=0, lineterm="")][3:]
    return "\n".join(["```diff", *("  ..." if it[:2] == "@@" else it for it in lines), "```"])


def names(folder: Path, measured: dict[str, results.Results]) -> dict[str, Any]:
    runs = measured["programs"], measured["steps_triton_3_7"]
    (shape,) = measured["programs"].shapes
    calls = read_json(folder / "step_counters.json")["calls"]

    def short(name: str) -> SimpleNamespace:
        """Return a short program's row. `over_rung` is its time over that of the library's rung."""
        row = shape.row(f"{FOLDER}/{name}.py")
        assert row.ms and (rung_ms := shape.row(name).ms)
        text = table.format_rows([row], COLUMNS, "pipe")
        return SimpleNamespace(**vars(row), over_rung=row.ms / rung_ms, table=text)

    def step_row(title: str, path: str) -> list[str]:
        cells = [f"[{title}]({path.removeprefix('tutorials/')})"]
        cells += [f"{run.shapes[0].row(path).ms:.1f}" for run in runs]
        if path not in calls:
            return [*cells, "", ""]
        kernel = calls[path]["kernels"]["gemm"]
        conflicts = kernel["conflicts"] / kernel["shared_passes"]
        return [*cells, f"{conflicts:.0%}", f"{kernel['occupancy']:.0f}%"]

    rows = [
        step_row(name.replace("_", ". ", 1).replace("_", " "), step_path(number))
        for number, name in enumerate(STEPS, 1)
    ]
    rows.append(step_row("5. autotuned", f"{FOLDER}/implicit_gemm.py"))
    times = [f"ms, Triton {run.environment['triton']}" for run in runs]
    steps = markdown(rows, "step", *times, "conflicts", "occupancy")
    return {"short": short, "steps": steps, "step_diff": step_diff}
