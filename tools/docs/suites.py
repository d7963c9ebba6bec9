"""What the pages quote of the suites `zoo` and `long`, training, the guard, lessons 12 and 13."""

import functools
import statistics
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from tools.docs.studies import markdown, shape_name
from triton_conv.autotune.gpus import KNOWN
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.select import predict
from triton_conv.bench import results, table
from triton_conv.bench.baselines import BEST_FFT
from triton_conv.bench.suites import LONG
from triton_conv.bench.zoo import NETWORKS, ZOO
from triton_conv.core.problem import PASSES, Cost
from triton_conv.lowering.passes import core_of

Runs = dict[str, results.Results]
Shape = results.ShapeResult
FORMATS = {"fp32": "fp32", "tf32": "TF32", "bf16": "bf16, channels-last"}
ORDINARY, GUARDED = ("gaussian", "relu", "photo"), ("mask", "hot")


def ms(shape: results.ShapeResult, name: str) -> float:
    assert (found := shape.row(name).ms), f"{name} was not timed on {shape.problem}"
    return found


def by_format(
    names: Sequence[str],
    shapes_of: Callable[[str], list[Shape]],
    formats: Sequence[str] = (*FORMATS,),
) -> SimpleNamespace:
    """`auto` on each named layer, in each number format."""
    rows, summary, means = [[f"`{name}`"] for name in names], [], {}
    for name in formats:
        found = [shape.row("auto") for shape in shapes_of(name)]
        ratios = [it.speedups["best"] for it in found]
        for row, it, ratio in zip(rows, found, ratios, strict=True):
            row += [rung_of(it), f"{it.ms:.3f}", f"{ratio:.2f}x"]
        mean = means[name] = statistics.geometric_mean(ratios)
        losses = sum(round(ratio, 2) < 1 for ratio in ratios)
        summary.append([FORMATS[name], f"{mean:.2f}x", f"{min(ratios):.2f}x", str(losses)])
    headings = [it for name in formats for it in (name, "ms", "speed-up")]
    return SimpleNamespace(
        summary=markdown(summary, "format", "geometric mean", "worst layer", "layers under 1x"),
        layers=markdown(rows, "layer", *headings),
        means=means,
    )


def rung_of(row: results.Row) -> str:
    """That of the forward pass, if the row has several passes."""
    return row.note.partition(",")[0].removesuffix("_weight_gradient")


def in_each_pass(runs: Runs, number_format: str) -> dict[str, list[Shape]]:
    """The layers of the `networks` suite."""
    shapes = runs[f"passes_{number_format}"].shapes
    return {name: shapes[i :: len(PASSES)] for i, name in enumerate(PASSES)}


def training(runs: Runs) -> SimpleNamespace:
    tables = by_format(NETWORKS, lambda it: runs[f"training_{it}"].shapes)
    for name in PASSES[1:]:
        shapes = {it: in_each_pass(runs, it)[name] for it in ("tf32", "bf16")}
        setattr(tables, name, by_format(NETWORKS, shapes.__getitem__, [*shapes]).layers)
    return tables


def rooflines(runs: Runs, layer: str, number_format: str) -> str:
    """Each pass of one layer: the least times for its arithmetic and its bytes, and its time."""
    ceilings, rows = runs[f"passes_{number_format}"].ceilings, []
    assert ceilings
    for name, shapes in zip(
        ("y", "dx", "dw"), in_each_pass(runs, number_format).values(), strict=True
    ):
        shape = shapes[NETWORKS.index(layer)]
        flops, traffic, unit = (row := shape.row("auto")).cost
        least = (
            1e3 * flops / ceilings.flops_per_second[unit],
            1e3 * traffic / ceilings.bytes_per_second,
        )
        times = *least, ms(shape, "auto"), ms(shape, shape.rivals["best"])
        rows.append([f"`{name}`", f"`{rung_of(row)}`", f"{traffic / 1e6:.0f}"])
        rows[-1] += [f"{it:.3f}" for it in times]
    return markdown(
        rows, "result", "rung", "MB", "arithmetic, ms", "memory, ms", "measured, ms", "cuDNN, ms"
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


def long_table(run: results.Results) -> str:
    """`auto` beside the fastest `torch.fft` method, on each row of the `long` suite in this run."""
    named, rows = {shape_name(it.key): name for name, it in LONG.items()}, []
    for shape in run.shapes:
        key, auto = shape_name(shape.problem), shape.row("auto")
        theirs, ours = ms(shape, BEST_FFT.name), ms(shape, "auto")
        method = shape.row(BEST_FFT.name).note.partition(" (")[0]
        rows.append([f"`{named[key]}`", key, method, f"{theirs:.3f}", f"`{rung_of(auto)}`"])
        rows[-1] += [f"{ours:.3f}", f"{theirs / ours:.2f}x", table.COLUMNS["error"](auto)]
    headings = "best `torch.fft` method", "ms", "`auto`'s rung", "ms", "speed-up", "error"
    return markdown(rows, "row", "input * weight", *headings)


def long_summary(run: results.Results) -> str:
    rows = [
        [shape_name(it.problem.partition(" padding")[0]), f"{ms(it, 'auto'):.3f}"]
        + [f"{ms(it, BEST_FFT.name) / ms(it, 'auto'):.2f}x"]
        for it in run.shapes[:-1]  # the last is the first again, ten times as long
    ]
    return markdown(rows, "input * weight", "ms", "speed-up")


def predicted(name: str, layer: str) -> Cost:
    """A rung's own count for a layer of `zoo` or `long`, with the config that an H100 gets."""
    rung, problem = RUNGS[name], core_of((ZOO | LONG)[layer])
    return rung.cost(problem, predict(rung, problem, KNOWN["H100"])[1], False)


def limits(run: results.Results, rung: str | Cost) -> str:
    """Three cells: a rung's megabytes, and the least time for them and for its arithmetic."""
    assert run.ceilings
    flops, traffic, unit = run.shapes[0].row(rung).cost if isinstance(rung, str) else rung
    seconds = traffic / run.ceilings.bytes_per_second, flops / run.ceilings.flops_per_second[unit]
    return " | ".join([f"{traffic / 1e6:.0f}", *(f"{it * 1e3:.3f}" for it in seconds)])


def with_configs(run: results.Results, *contenders: str) -> str:
    rows = [*map(run.shapes[0].row, contenders)]
    return table.format_rows(rows, ("kernel", "ms", "vs best", "config or note"), "pipe")


def names(runs: Runs) -> dict[str, Any]:
    return {
        "zoo": by_format([*ZOO], lambda it: runs[f"zoo_{it}"].shapes),
        "training": training(runs),
        "rooflines": functools.partial(rooflines, runs),
        "fused_table": fused(runs["fused"]),
        "guard": guard(runs),
        "long_table": long_table,
        "long_summary": long_summary,
        "predicted": predicted,
        "limits": limits,
        "with_configs": with_configs,
    }
