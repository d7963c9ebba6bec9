"""`triton-conv bench`: turn the flags into work, refuse a wrong call early, print and save."""

import argparse
import dataclasses
import datetime
import importlib.util
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

import triton_conv
from triton_conv import registry
from triton_conv.bench import results, roofline, table
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.case import Case
from triton_conv.bench.runner import Runner
from triton_conv.bench.suites import SUITES
from triton_conv.cli import UsageError, check_destination
from triton_conv.files import write_atomically
from triton_conv.plan import workspace_limit
from triton_conv.problem import DTYPE_NAMES, Problem, describe
from triton_conv.submit.contender import Contender

T = TypeVar("T")
TIMED = not registry.INTERPRETED
MOST_INTERPRETER_STEPS = 10_000  # a minute or two
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(args: argparse.Namespace) -> int:
    if args.list:
        print(_listing())
        return 0
    problems = _problems(args)
    auto = registry.find("auto", problems[0])
    rungs = _pick("--kernel", args.kernel, registry.RUNGS, {"auto": [auto], "none": []})
    files = [Contender.read(path) for path in dict.fromkeys(args.file)]
    default_baselines = "all" if TIMED else "none"
    names = default_baselines if args.baseline is None else args.baseline
    baselines = _pick("--baseline", names, BASELINES, {"none": []})
    if not (rungs or files or baselines):
        raise UsageError("--kernel none leaves nothing to run: add --file or --baseline")
    _check_destinations(args)
    if not TIMED:
        _check_small(problems, rungs)

    report = results.Results(_environment(), args.cuda_graph and TIMED, None, [])
    try:
        report.ceilings = roofline.measure_ceilings() if TIMED else None
        print(table.format_environment(report))
        for problem in problems:
            case = Case.random(problem, "cuda" if TIMED else "cpu", args.bias)
            runner = Runner(case, report.ceilings, args.autotune and TIMED, report.cuda_graph)
            rows = [file.row(runner) for file in files]
            report.shapes.append(runner.run(rungs, baselines, rows))
            print(f"\n{table.format_shape(report.shapes[-1])}", flush=True)
    except torch.OutOfMemoryError as error:
        size = ". ".join(str(error).split(". ")[:2])
        raise UsageError(f"no room for the benchmark's data and references: {size}") from None
    finally:
        if report.shapes:  # an interrupted run keeps the shapes that it finished
            _save(report, args)

    wrong = {
        row.name
        for shape in report.shapes
        for row in shape.rows
        if row.status == "wrong" or (row.kind, row.status) == ("file", "failed")
    }
    print(
        f"\n{table.LEGEND if TIMED else 'No GPU in use: results were checked, nothing was timed.'}"
    )
    if wrong:
        print(f"triton-conv: wrong result from {', '.join(sorted(wrong))}", file=sys.stderr)
    return 1 if wrong else 0


def _pick(flag: str, text: str, known: Mapping[str, T], aliases: Mapping[str, list[T]]) -> list[T]:
    choices = {name: [item] for name, item in known.items()}
    choices |= {"all": list(known.values()), **aliases}
    picked: list[T] = []
    for name in map(str.strip, text.split(",")):
        if name not in choices:
            raise UsageError(f"{flag} has no {name!r}; choose from {', '.join(choices)}")
        picked += [item for item in choices[name] if item not in picked]
    return picked


def _problems(args: argparse.Namespace) -> list[Problem]:
    options = {name: getattr(args, name) for name in ("stride", "padding", "dilation", "groups")}
    options = {name: value for name, value in options.items() if value is not None}
    try:
        workspace = workspace_limit()
        if not (args.input or args.weight or options):
            problems = _suite_problems(args.suite)
        elif args.suite is not None:
            raise UsageError("--suite does not go with --input, --weight or their options")
        elif not (args.input and args.weight):
            raise UsageError("one shape needs both --input and --weight")
        else:
            problems = [describe(args.input, args.weight, **options)]
    except ValueError as error:
        raise UsageError(error) from None
    if problems[0].N == 0:
        raise UsageError("--input has an empty batch: there is nothing to measure")
    layout: Any = "channels_last" if args.channels_last else "nchw"
    dtype = {name: dtype for dtype, name in DTYPE_NAMES.items()}[args.dtype]
    if args.precision == "tf32" and dtype != torch.float32:
        raise UsageError("--precision tf32 needs --dtype fp32")
    settings = {"dtype": dtype, "precision": args.precision, "workspace_bytes": workspace}
    return [dataclasses.replace(problem, layout=layout, **settings) for problem in problems]


def _suite_problems(names: str | None) -> list[Problem]:
    suites = _pick("--suite", "board" if names is None else names, SUITES, {})
    if not TIMED and suites != [SUITES["smoke"]]:
        if names:
            print(f"--suite {names} needs a GPU; running smoke instead", file=sys.stderr)
        suites = [SUITES["smoke"]]
    return list(dict.fromkeys(problem for suite in suites for problem in suite))


def _check_small(problems: list[Problem], rungs: list[registry.Rung]) -> None:
    """The interpreter pays for each loop step of each program, almost whatever the block size."""
    for problem in problems:
        for rung in (rung for rung in rungs if not rung.refusal(problem)):
            steps = rung.steps(problem, rung.space.default(problem))
            if steps > MOST_INTERPRETER_STEPS:
                raise UsageError(
                    f"{problem.key} is too large without a GPU: {rung.name} would take "
                    f"{steps:,} interpreter steps, and the limit is {MOST_INTERPRETER_STEPS:,}"
                )


def _check_destinations(args: argparse.Namespace) -> None:
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path:
            check_destination(flag, path)
    if not args.plot:
        return
    if args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot {args.plot} must end in {', '.join(PLOT_SUFFIXES)}")
    if args.json and args.json.resolve() == args.plot.resolve():
        raise UsageError("--json and --plot name the same file")
    if TIMED and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs the package matplotlib")


def _save(report: results.Results, args: argparse.Namespace) -> None:
    path: Path | None = args.json
    try:
        if path:
            results.save(report, path)
        if (path := args.plot) and TIMED:
            from triton_conv.bench import plot

            write_atomically(path, plot.encode(plot.roofline(report), path.suffix))
        elif path:
            print(f"nothing was timed, so {path} was not drawn", file=sys.stderr)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _environment() -> dict[str, Any]:
    cudnn = torch.backends.cudnn.version() if TIMED else None
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if TIMED else None,
        "capability": list(torch.cuda.get_device_capability()) if TIMED else None,
        "triton_conv": triton_conv.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": cudnn and f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
    }


def _listing() -> str:
    lines = ["Kernels"]
    lines += [f"  {rung.name:21}{rung.idea}" for rung in registry.RUNGS.values()]
    lines += [f"  {'auto':21}implicit_gemm for fp32, tensor_core for fp16 and bf16", "Baselines"]
    lines += [f"  {baseline.name:21}{baseline.about}" for baseline in BASELINES.values()]
    for name, problems in SUITES.items():
        lines += [f"Suite {name}", *(f"  {problem.key}" for problem in problems)]
    return "\n".join(lines)
