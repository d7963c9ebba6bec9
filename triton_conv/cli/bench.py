"""`triton-conv bench`: turn the flags into work, refuse a wrong call early, print and save."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from triton_conv.autotune import registry
from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.bench import provenance, results, table, timing
from triton_conv.bench.baselines import BASELINES, usual_baselines
from triton_conv.bench.case import Case
from triton_conv.bench.data import KINDS
from triton_conv.bench.runner import Runner
from triton_conv.bench.suites import SUITES
from triton_conv.cli import arguments, bench_model
from triton_conv.cli.submit.contender import Contender
from triton_conv.core.activations import activation_name
from triton_conv.core.files import UsageError, check_destination, write_atomically

TIMED = not INTERPRETED
DEVICE = "cuda" if TIMED else "cpu"


def run(args: argparse.Namespace) -> int:
    if args.list:
        print(_listing())
        return 0
    if args.model is not None:
        return bench_model.run(args)
    workloads = arguments.workloads(args)
    problems = [it.problem for it in workloads]
    known = {name: name for name in registry.RUNGS}
    rungs = arguments.pick("--kernel", args.kernel, known, {"auto": ["auto"], "none": []})
    files = [Contender.read(path) for path in dict.fromkeys(args.file)]
    usual = TIMED and args.baseline is None  # then they depend on the shape
    names = "none" if args.baseline is None else args.baseline
    baselines = arguments.pick("--baseline", names, BASELINES, {"none": []})
    if not (rungs or files or baselines or usual):
        raise UsageError("--kernel none leaves nothing to run: add --file or --baseline")
    gradients = any(it.pass_ != "forward" for it in workloads)
    if gradients and args.backward:
        raise UsageError("--backward times all passes together, so it does not go with --pass")
    gradients |= args.backward
    plain = not gradients and all(it.rank == 2 and not it.transposed for it in problems)
    fused = _check_epilogue(args, gradients)
    if (files or args.autotune) and (fused or not plain):
        raise UsageError("--file and --autotune are for plain 2-D forward passes")
    _check_data(args, bool(files))
    _check_destinations(args)
    arguments.check_size(problems, rungs, args.backward)

    about = provenance.machine(TIMED) | {"data": args.data, "flags": provenance.flags(args, files)}
    report = _resumed(args, about) or results.Results(about, args.cuda_graph and TIMED, None, [])
    try:
        if TIMED and not report.ceilings:
            report.ceilings = timing.measure_peaks()
        print(table.format_environment(report))
        for shape in report.shapes:
            print(f"\n{table.format_shape(shape)}")
        for work in workloads[len(report.shapes) :]:
            case = Case.random(work.problem, DEVICE, work.bias, backward=args.backward)
            case = case.with_epilogue(args.activation, args.residual)
            KINDS[args.data](case)
            runner = Runner(case, report.ceilings, args.autotune and TIMED, report.cuda_graph)
            baselines = usual_baselines(work.problem) if usual else baselines
            report.shapes.append(runner.run(rungs, baselines, [file.row(runner) for file in files]))
            del case, runner  # before the next shape asks for its memory
            print(f"\n{table.format_shape(report.shapes[-1])}", flush=True)
            for row in report.shapes[-1].rows:
                if row.kind == "file" and row.ms and report.ceilings:
                    print(table.place_on_roofline(row, report.ceilings))
    except torch.OutOfMemoryError as error:
        size = ". ".join(str(error).split(". ")[:2])
        raise UsageError(f"no room for the benchmark's data and references: {size}") from None
    finally:
        if report.shapes:  # an interrupted run keeps the shapes that it finished
            _save(report, args)
    return _sum_up(report, [it.pass_ for it in workloads])


def _sum_up(report: results.Results, passes: list[str]) -> int:
    """Print a summary of each pass, and return the exit status. `passes` has each shape's."""
    for name in dict.fromkeys(passes):
        own = [shape for shape, it in zip(report.shapes, passes, strict=True) if it == name]
        if summary := table.format_summary(own):
            print(f"\n{name}:\n{summary}" if len({*passes}) > 1 else f"\n{summary}")
    rows = [row for shape in report.shapes for row in shape.rows]
    wrong = sorted({row.name for row in rows if row.status == "wrong"})
    crashed = {row.name: row.note for row in rows if (row.kind, row.status) == ("file", "failed")}
    legend = table.LEGEND if TIMED else "No GPU in use: results were checked, nothing was timed."
    print(f"\n{legend}")
    if wrong:
        print(f"triton-conv: wrong result from {', '.join(wrong)}", file=sys.stderr)
    for name, fate in crashed.items():
        print(f"triton-conv: {name} gave no result: it {fate}", file=sys.stderr)
    return 1 if wrong or crashed else 0


def _check_epilogue(args: argparse.Namespace, gradients: bool) -> bool:
    """Check the epilogue's flags, and return whether they ask for one."""
    with arguments.as_usage_error("--"):
        args.activation = activation_name(args.activation)
    if (fused := args.activation is not None or args.residual) and gradients:
        raise UsageError("--activation and --residual do not go with --backward or a gradient")
    return fused


def _check_data(args: argparse.Namespace, has_files: bool) -> None:
    if args.data not in KINDS:
        raise UsageError(f"--data has no {args.data!r}; choose from {', '.join(KINDS)}")
    if has_files and args.data != "gaussian":
        raise UsageError("--file is timed on the leaderboard's data, so it does not go with --data")
    if args.data == "photo" and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--data photo needs the package matplotlib")


def _check_destinations(args: argparse.Namespace) -> None:
    if args.json:
        check_destination("--json", args.json)
    if args.plot:
        arguments.check_plot(args.plot)
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise UsageError("--json and --plot name the same file")
    if args.resume and not args.json:
        raise UsageError("--resume needs --json, the file to go on with")


def _resumed(args: argparse.Namespace, environment: dict[str, object]) -> results.Results | None:
    """Return the part of this run that is already done."""
    if not (args.resume and args.json.is_file()):
        return None
    try:
        earlier = results.load(args.json)
        if provenance.continues(earlier.environment, environment):
            print(f"keeping the {len(earlier.shapes)} shape(s) in {args.json}", file=sys.stderr)
            return earlier
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot resume {args.json}: {error}") from None
    print(f"{args.json} measured other kernels, so this run starts afresh", file=sys.stderr)
    return None


def _save(report: results.Results, args: argparse.Namespace) -> None:
    path: Path | None = args.json
    try:
        if path:
            earlier = report.environment.get("plans", {})
            report.environment["plans"] = earlier | provenance.digests_of_this_process()
            results.save(report, path)
        if (path := args.plot) and TIMED:
            from triton_conv.bench import plot

            write_atomically(path, plot.encode(plot.roofline(report), path.suffix))
        elif path:
            print(f"nothing was timed, so {path} was not drawn", file=sys.stderr)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _listing() -> str:
    lines = ["Kernels"]
    lines += [f"  {rung.name:21}{rung.idea}" for rung in registry.RUNGS.values()]
    compared = ", ".join(rung.name for rung in registry.AUTO)
    lines += [f"  {'auto':21}the fastest of {compared}", "Baselines"]
    lines += [f"  {baseline.name:21}{baseline.about}" for baseline in BASELINES.values()]
    for name, problems in SUITES.items():
        lines += [f"Suite {name}", *(f"  {problem.key}" for problem in problems)]
    return "\n".join([*lines, "Data", f"  {', '.join(KINDS)}"])
