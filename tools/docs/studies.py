"""What the lessons quote from their own measurements, in docs/results/."""

import json
import re
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tabulate import tabulate

from tools.measure.repair_risk import failure_rate
from triton_conv.autotune import configs, gpus, select, store
from triton_conv.autotune.registry import RUNGS
from triton_conv.core.problem import from_key
from tutorials import counters


def markdown(rows: list[list[str]], *headers: str) -> str:
    return tabulate(rows, headers, "pipe", disable_numparse=True)


def shape_name(key: str) -> str:
    """Less what a table's heading says."""
    return "`{}`".format(re.sub(r"( backward)? (fp32|fp16|bf16|tf32) \w+$", "", key))


def repair(folder: Path) -> SimpleNamespace:
    found = json.loads((folder / "repair.json").read_bytes())
    scales, own = found["scales"], found["scales"]["1"]

    def chance(scale: dict[str, Any]) -> float:
        """Of a rejected element in any of 200 draws."""
        return 200 * failure_rate(dict(scale["missed"]), scale["draws"])

    draws = [
        [name, f"{s['draws']:,}", f"{s['share']:.2%}", str(s["rejected"])]
        + [f"{chance(s):.2%}" if s["missed"][0][1] else "nothing to repair"]
        for name, s in scales.items()
    ]
    parts = [
        [str(row["parts"]), f"{row['share']:.2%}", f"{row['fft_ms']:.2f}", f"{row['ms']:.2f}"]
        for row in found["by_parts"]
    ]
    margins, missed = zip(*own["missed"], strict=True)
    return SimpleNamespace(
        gpu=found["gpu"],
        draws=own["draws"],
        share=own["share"],
        chance=chance(own),
        **found["ms"],
        handed_over=SimpleNamespace(**found["handed_over_ms"]),
        fft_ms={row["parts"]: row["fft_ms"] for row in found["by_parts"]},
        by_scale=markdown(
            draws, "data scaled by", "draws", "summed again", "rejected", "risk in 200 draws"
        ),
        by_parts=markdown(parts, "parts", "summed again", "FFT, ms", "whole call, ms"),
        by_margin=markdown(
            [["rejected", *(f"{count:,}" for count in missed)]],
            "margin",
            *(f"{margin:g}" for margin in margins),
        ),
    )


def hard_data(folder: Path) -> SimpleNamespace:
    found = json.loads((folder / "hard_data.json").read_bytes())
    rows = [
        [name, shape_name(it["problem"]), f"`{it['rung']}`"]
        + [f"{it[time]:.3f}" for time in ("ordinary_ms", "ms")]
        + [f"{it['ms'] / it['torch_ms']:.2f}", f"{it['error']:.0e}", f"{it['torch_error']:.0e}"]
        for name, it in found["kinds"].items()
    ]
    times = "ms on Gaussian data", "ms", "of torch's time"
    table = markdown(rows, "data", "input * weight", "rung", *times, "error", "torch's error")
    return SimpleNamespace(gpu=found["gpu"], table=table)


def _untuned(entry: store.Entry, gpu: gpus.Gpu) -> tuple[float, str, float]:
    """The time that `auto` weighs, the rung, and the measured time of its config."""
    rung = RUNGS[entry.kernel]
    times = {label: ms for label, ms in entry.trials.items() if not isinstance(ms, str)}
    timed = [configs.from_label(label, rung.space) for label in times]
    guess, config = select.predict(rung, from_key(entry.problem), gpu, timed)
    return guess * rung.least_gain, rung.name, times[configs.label(config)]


def untuned_against_tuned(table: store.Table) -> list[tuple[str, str, float, str, float]]:
    """For each problem: what untuned `auto` runs and its measured time, then the fastest of all."""
    gpu, rows = gpus.gpu_named(table.gpu), []
    for key in dict.fromkeys(key for _, key in table.entries):
        entries = [entry for entry in table.entries.values() if entry.problem == key]
        _, rung, ms = min(_untuned(entry, gpu) for entry in entries)
        best = min(entries, key=lambda entry: entry.ms)
        rows.append((key, rung, ms, best.kernel, best.ms))
    return sorted(rows, key=lambda row: from_key(row[0]).R)


def tuning(folder: Path) -> SimpleNamespace:
    study = json.loads((folder / "tuning/study.json").read_bytes())
    unseen = untuned_against_tuned(table := store.read_table(folder / "tuning/unseen.json"))
    ratios = [best / ms for _, _, ms, _, best in unseen]
    rows = [
        [shape_name(key), rung, f"{ms:.3f}", winner, f"{best:.3f}", f"{best / ms:.0%}"]
        for key, rung, ms, winner, best in unseen
    ]

    (entry,) = store.read_table(folder / "tuning/warps_and_stages.json").entries.values()

    def cell(warps: int, stages: int) -> str:
        outcome = entry.trials.get(f"128x64x64 w{warps} s{stages}", "does not fit")
        return "dropped" if isinstance(outcome, str) else f"{outcome:.3f}"

    grid = [[str(w), *(cell(w, s) for s in range(1, 6))] for w in (4, 8, 16)]
    return SimpleNamespace(
        gpu=study["gpu"],
        cores=study["cores"],
        **study["seconds"],
        count=len(ratios),
        rungs=", ".join(f"`{name}`" for name in dict.fromkeys(name for name, _ in table.entries)),
        mean=statistics.geometric_mean(ratios),
        worst=min(ratios),
        unseen=markdown(rows, "input * weight", "untuned", "ms", "tuned", "ms", "speed"),
        layer=shape_name(entry.problem),
        warps_and_stages=markdown(grid, "`num_warps`", "1 stage", "2", "3", "4", "5"),
    )


def networks(folder: Path) -> SimpleNamespace:
    found = json.loads((folder / "networks.json").read_bytes())
    times, errors = [], []
    for name, network in found["networks"].items():
        for mode, ms in network["ms"].items():
            times.append([f"`{name}`", mode])
            for how in ("eager", "graph"):
                ours, theirs = ms["ours"][how], ms["cudnn"][how]
                times[-1] += [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"]
            if "peak_bytes" in ms["ours"]:  # earlier files have none
                times[-1].append(f"{ms['ours']['peak_bytes'] / ms['cudnn']['peak_bytes']:.2f}")
        for what, ours in network["errors"]["ours"].items():
            errors.append(
                [f"`{name}`", what, f"{ours:.1e}", f"{network['errors']['cudnn'][what]:.1e}"]
            )
    columns = "cuDNN", "speed-up"
    headings = "network", "mode", "eager, ms", *columns, "graph, ms", *columns, "memory, of torch's"
    return SimpleNamespace(
        batch=found["batch"],
        times=markdown(times, *headings[: len(times[0])]),
        errors=markdown(errors, "network", "result", "converted", "cuDNN in fp32"),
        speeds=markdown([[*it[:2], it[4], it[7]] for it in times], *headings[:2], "eager", "graph"),
    )


def host(folder: Path) -> str:
    def table(calls: dict[str, dict[str, float]]) -> str:
        rows = [
            [name, str(it["launches"]), f"{it['us']:.0f}", f"{it['torch_us']:.0f}"]
            + [f"{it['us'] / it['torch_us']:.2f}"]
            for name, it in calls.items()
        ]
        return markdown(rows, "call", "launches", "microseconds", "torch", "ratio")

    found = json.loads((folder / "host.json").read_bytes())
    return f"{found['gpu']}.\n\n" + "\n\n".join(
        f"On {name}, {shape_name(it['problem'])}:\n\n{table(it['calls'])}"
        for name, it in found["layers"].items()
    )


def models(folder: Path) -> SimpleNamespace:
    found = json.loads((folder / "models.json").read_bytes())
    speeds = [[name, f"{it['torch_ms'] / it['ms']:.2f}x"] for name, it in found["models"].items()]
    rows = [
        [name, f"{it['ms']:.2f}", f"{it['torch_ms']:.2f}", speed]
        + [f"{it['torch_graph_ms'] / it['graph_ms']:.2f}x" if "graph_ms" in it else ""]
        + [str(it["kernels"])]
        + [f"{it['warm_up_seconds']:.1f}" if "warm_up_seconds" in it else ""]
        for (name, speed), it in zip(speeds, found["models"].values(), strict=True)
    ]
    headings = "model", "ms", "torch, ms", "speed", "as graphs", "kernels", "`warm_up`, s"
    return SimpleNamespace(
        gpu=found["gpu"],
        cores=found["cores"],
        speeds=markdown(speeds, "model", "speed"),
        table=markdown(rows, *headings),
    )


def profiles(folder: Path) -> dict[str, Any]:
    found = json.loads((folder / "counters.json").read_bytes())
    calls = found["calls"]

    def evidence(name: str) -> str:
        command = f"python -m tutorials.counters --only {name}  # needs a GPU"
        tables = counters.tables(calls[name], "pipe")
        return f"```sh\n{command}\n```\n\nOn an {found['gpu']}:\n\n{tables}"

    def counter(name: str, kernel: str) -> SimpleNamespace:
        kernels = calls[name]["kernels"]
        time = 100 * kernels[kernel]["ns"] / sum(other["ns"] for other in kernels.values())
        return SimpleNamespace(**kernels[kernel], time=time)

    return {"evidence": evidence, "counter": counter}
