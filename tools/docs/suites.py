"""What the pages quote of the `zoo` suite, of the guard, and of the last two lessons' layers."""

import statistics
from types import SimpleNamespace
from typing import Any

from tools.docs.studies import markdown, shape_name
from triton_conv.bench import results, table
from triton_conv.bench.zoo import ZOO

Runs = dict[str, results.Results]
FORMATS = {"fp32": "fp32", "tf32": "TF32", "bf16": "bf16, channels-last"}
ORDINARY, GUARDED = ("gaussian", "relu", "photo"), ("mask", "hot")


def ms(shape: results.ShapeResult, name: str) -> float:
    assert (found := shape.row(name).ms), f"{name} was not timed on {shape.problem}"
    return found


def zoo(runs: Runs) -> SimpleNamespace:
    rows, summary = [[f"`{name}`"] for name in ZOO], []
    for name, title in FORMATS.items():
        found = [shape.row("auto") for shape in runs[f"zoo_{name}"].shapes]
        ratios = [it.speedups["best"] for it in found]
        for row, it, ratio in zip(rows, found, ratios, strict=True):
            row += [it.note.partition(",")[0], f"{it.ms:.3f}", f"{ratio:.2f}x"]
        mean = statistics.geometric_mean(ratios)
        losses = sum(round(ratio, 2) < 1 for ratio in ratios)
        summary.append([title, f"{mean:.2f}x", f"{min(ratios):.2f}x", str(losses)])
    headings = [it for name in FORMATS for it in (name, "ms", "speed-up")]
    return SimpleNamespace(
        summary=markdown(summary, "format", "geometric mean", "worst layer", "layers under 1x"),
        layers=markdown(rows, "layer", *headings),
    )


def fused(run: results.Results) -> str:
    rivals = "cudnn_benchmark", "torch_compile"
    rows = [
        [shape_name(shape.problem.replace(" residual silu", "")), f"{ms(shape, 'auto'):.3f}"]
        + [f"{ms(shape, rival) / ms(shape, 'auto'):.2f}x" for rival in rivals]
        for shape in run.shapes
    ]
    return markdown(rows, "input * weight", "ms", "over eager torch", "over `torch.compile`")


def guard(runs: Runs) -> str:
    """`auto`'s time over that of a named `fft` on ordinary data, and of cuDNN on guarded data."""
    rows = [[shape_name(shape.problem)] for shape in runs["guard_gaussian"].shapes]
    for data in (*ORDINARY, *GUARDED):
        rival = "fft" if data in ORDINARY else "cudnn_benchmark"
        for row, shape in zip(rows, runs[f"guard_{data}"].shapes, strict=True):
            row.append(f"{ms(shape, 'auto') / ms(shape, rival):.2f}")
    headings = [f"`{it}`, of `fft`" for it in ORDINARY] + [f"`{it}`, of cuDNN" for it in GUARDED]
    return markdown(rows, "input * weight", *headings)


def limits(run: results.Results, name: str) -> str:
    """Three cells: a rung's megabytes, and the least time for them and for its arithmetic."""
    assert run.ceilings
    flops, traffic, unit = run.shapes[0].row(name).cost
    seconds = traffic / run.ceilings.bytes_per_second, flops / run.ceilings.flops_per_second[unit]
    return " | ".join([f"{traffic / 1e6:.0f}", *(f"{it * 1e3:.3f}" for it in seconds)])


def with_configs(run: results.Results, *contenders: str) -> str:
    rows = [*map(run.shapes[0].row, contenders)]
    return table.format_rows(rows, ("kernel", "ms", "vs best", "config or note"), "pipe")


def names(runs: Runs) -> dict[str, Any]:
    tables = {"zoo": zoo(runs), "fused_table": fused(runs["fused"]), "guard": guard(runs)}
    return tables | {"limits": limits, "with_configs": with_configs}
