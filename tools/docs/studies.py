"""What the pages quote from the studies of tools/measure/ and the profiler."""

import functools
import json
import re
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tabulate import tabulate

from tools.measure import cross_validate
from tools.measure.repair_risk import failure_rate
from triton_conv.autotune import configs, gpus, select, store
from triton_conv.autotune.registry import RUNGS
from triton_conv.bench import counters
from triton_conv.core.problem import from_key


def markdown(rows: list[list[str]], *headers: str) -> str:
    return tabulate(rows, headers, "pipe", disable_numparse=True)


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def shape_name(key: str) -> str:
    """Return a problem's key without its number format and layout, which the page states."""
    return "`{}`".format(re.sub(r"( backward)? (fp32|fp16|bf16|tf32) \w+$", "", key))


def repair(folder: Path) -> SimpleNamespace:
    found = read_json(folder / "repair.json")
    scales, own = found["scales"], found["scales"]["1"]

    def chance(scale: dict[str, Any]) -> float:
        """Return the probability of a rejected element in any of 200 draws."""
        return 200 * failure_rate(dict(scale["missed"]), scale["draws"])

    draws = [
        [name, f"{s['draws']:,}", f"{s['share']:.2%}", str(s["rejected"])]
        + [f"{chance(s):.2%}" if any(dict(s["missed"]).values()) else "nothing to repair"]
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
        **found["ms"],
        handed_over=SimpleNamespace(**found["handed_over_ms"]),
        fft_ms={row["parts"]: row["fft_ms"] for row in found["by_parts"]},
        by_scale=markdown(
            draws, "data scaled by", "draws", "recomputed", "rejected", "risk in 200 draws"
        ),
        by_parts=markdown(parts, "parts", "recomputed", "FFT, ms", "whole call, ms"),
        by_margin=markdown(
            [["rejected", *(f"{count:,}" for count in missed)]],
            "margin",
            *(f"{margin:g}" for margin in margins),
        ),
    )


def hard_data(folder: Path) -> SimpleNamespace:
    found = read_json(folder / "hard_data.json")
    rows = [
        [name, shape_name(it["problem"]), f"`{it['rung']}`"]
        + [f"{it[time]:.3f}" for time in ("ordinary_ms", "ms")]
        + [f"{it['ms'] / it['torch_ms']:.2f}", f"{it['error']:.0e}", f"{it['torch_error']:.0e}"]
        for name, it in found["kinds"].items()
    ]
    times = "ms on Gaussian data", "ms", "time / torch's"
    table = markdown(rows, "data", "input * weight", "rung", *times, "error", "torch's error")
    return SimpleNamespace(gpu=found["gpu"], table=table)


class Choice(NamedTuple):
    predicted: float  # the cost model's time, as `auto` weighs it
    rung: str
    ms: float  # as measured


def untuned_choice(entry: store.Entry, gpu: gpus.Gpu) -> Choice:
    """Return the config that the cost model picks among those that were timed for this entry."""
    rung = RUNGS[entry.kernel]
    times = {label: ms for label, ms in entry.trials.items() if not isinstance(ms, str)}
    timed = [configs.from_label(label, rung.space) for label in times]
    best = select.predict(rung, from_key(entry.problem), gpu, timed)
    return Choice(best.ms * rung.least_gain, rung.name, times[configs.label(best.config)])


def tuning(folder: Path) -> SimpleNamespace:
    study = read_json(folder / "tuning/study.json")
    table = store.read_table(folder / "tuning/unseen.json")
    problems = dict.fromkeys(key for _, key in table.entries)
    rows, ratios = [], []
    for key in sorted(problems, key=lambda key: from_key(key).R):
        entries = [entry for entry in table.entries.values() if entry.problem == key]
        untuned = min(untuned_choice(entry, gpus.gpu_named(table.gpu)) for entry in entries)
        tuned = min(entries, key=lambda entry: entry.ms)
        ratios.append(tuned.ms / untuned.ms)
        times = untuned.rung, f"{untuned.ms:.3f}", tuned.kernel, f"{tuned.ms:.3f}"
        rows.append([shape_name(key), *times, f"{ratios[-1]:.0%}"])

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


def fresh(folder: Path) -> SimpleNamespace:
    table = store.read_table(folder / "tuning/fresh.json")
    shares = cross_validate.shares_of_auto([table])[cross_validate.ANY_RUNG]
    mean = statistics.geometric_mean(shares)
    return SimpleNamespace(gpu=table.gpu, count=len(shares), mean=mean, worst=min(shares))


def lengths(folder: Path) -> str:
    found = read_json(folder / "lengths.json")
    rows = [
        [f"`{name}`", *(f"{it[field]:.1f}" for field in ("new_ms", "mean_new_ms", "known_ms"))]
        for name, it in found["contenders"].items()
    ]
    headings = "contender", "a new length, median ms", "mean ms", "a known length, ms"
    return f"On an {found['gpu']}:\n\n{markdown(rows, *headings)}"


def networks(folder: Path) -> SimpleNamespace:
    found = read_json(folder / "networks.json")
    times, errors = [], []
    for name, network in found["networks"].items():
        for mode, ms in network["ms"].items():
            ours, theirs, cells = ms["ours"], ms["cudnn"], []
            speedups = {how: f"{theirs[how] / ours[how]:.2f}x" for how in ("eager", "graph")}
            for how, speedup in speedups.items():
                cells += [f"{ours[how]:.1f}", f"{theirs[how]:.1f}", speedup]
            memory = (
                f"{ours['peak_bytes'] / theirs['peak_bytes']:.2f}" if "peak_bytes" in ours else ""
            )
            times.append([f"`{name}`", mode, *cells, memory])
        for what, error in network["errors"]["ours"].items():
            cudnn_error = network["errors"]["cudnn"][what]
            errors.append([f"`{name}`", what, f"{error:.1e}", f"{cudnn_error:.1e}"])
    columns = "eager, ms", "cuDNN", "speed-up", "graph, ms", "cuDNN", "speed-up"
    return SimpleNamespace(
        batch=found["batch"],
        times=markdown(times, "network", "mode", *columns, "peak memory / torch's"),
        errors=markdown(errors, "network", "result", "converted", "cuDNN in fp32"),
    )


def host(folder: Path) -> str:
    def table(calls: dict[str, dict[str, float]]) -> str:
        rows = [
            [name, str(it["launches"]), f"{it['us']:.0f}", f"{it['torch_us']:.0f}"]
            + [f"{it['us'] / it['torch_us']:.2f}"]
            for name, it in calls.items()
        ]
        return markdown(rows, "call", "launches", "microseconds", "torch", "ratio")

    found = read_json(folder / "host.json")
    return f"{found['gpu']}.\n\n" + "\n\n".join(
        f"On {name}, {shape_name(it['problem'])}:\n\n{table(it['calls'])}"
        for name, it in found["layers"].items()
    )


def models(folder: Path) -> SimpleNamespace:
    found = read_json(folder / "models.json")
    rows = [
        [name, f"{it['ms']:.2f}", f"{it['torch_ms']:.2f}", f"{it['torch_ms'] / it['ms']:.2f}x"]
        + [f"{it['torch_graph_ms'] / it['graph_ms']:.2f}x" if "graph_ms" in it else ""]
        + [str(it["kernels"])]
        + [f"{it['warm_up_seconds']:.1f}" if "warm_up_seconds" in it else ""]
        for name, it in found["models"].items()
    ]
    headings = "model", "ms", "torch, ms", "speed", "as CUDA graphs", "kernels", "`warm_up`, s"
    return SimpleNamespace(
        gpu=found["gpu"],
        cores=found["cores"],
        table=markdown(rows, *headings),
    )


def failure(folder: Path, name: str, heading: str) -> str:
    """Return one of the two tables of errors that tools/measure/failures.py measured."""
    cases = read_json(folder / "failures.json")[name]
    rows = [[case, *(f"{e:.1e}" for e in errors.values())] for case, errors in cases.items()]
    words = {"inside": "no promotion", "outside": "accumulator promotion"}
    columns = [f"error, {words.get(it, it)}" for it in next(iter(cases.values()))]
    return markdown(rows, heading, *columns)


def names(folder: Path) -> dict[str, Any]:
    found = read_json(folder / "counters.json")
    calls = found["calls"]

    def evidence(name: str) -> str:
        command = f"python -m triton_conv.bench.counters --only {name}  # needs a GPU"
        tables = counters.tables(calls[name], "pipe")
        return f"```sh\n{command}\n```\n\nOn an {found['gpu']}:\n\n{tables}"

    def counter(name: str, kernel: str) -> SimpleNamespace:
        kernels = calls[name]["kernels"]
        time = 100 * kernels[kernel]["ns"] / sum(other["ns"] for other in kernels.values())
        return SimpleNamespace(**kernels[kernel], time=time)

    studies = repair, hard_data, tuning, fresh, lengths, networks, host, models
    return {study.__name__: study(folder) for study in studies} | {
        "failure": functools.partial(failure, folder),
        "evidence": evidence,
        "counter": counter,
    }
