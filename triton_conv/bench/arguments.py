"""Reading the flags that several commands share."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch

from triton_conv import registry
from triton_conv.autotune.hardware import Gpu
from triton_conv.bench.suites import SUITES
from triton_conv.cli import UsageError, check_destination
from triton_conv.plan import workspace_limit
from triton_conv.problem import DTYPES, Problem, describe

T = TypeVar("T")
MOST_INTERPRETER_STEPS = 10_000  # a minute or two
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def pick(flag: str, text: str, known: Mapping[str, T], aliases: Mapping[str, list[T]]) -> list[T]:
    choices = {name: [item] for name, item in known.items()}
    choices |= {"all": list(known.values()), **aliases}
    picked: list[T] = []
    for name in map(str.strip, text.split(",")):
        if name not in choices:
            raise UsageError(f"{flag} has no {name!r}; choose from {', '.join(choices)}")
        picked += [item for item in choices[name] if item not in picked]
    return picked


def one_rung(name: str, problem: Problem, gpu: Gpu) -> registry.Rung:
    try:
        return registry.find(name, problem, gpu)
    except ValueError as error:
        raise UsageError(f"--{error}") from None


def problems(args: argparse.Namespace) -> list[Problem]:
    """Those of --suite, or the one that the shape flags give."""
    shape = _shape(args)
    if shape and args.suite is not None:
        raise UsageError("--suite does not go with --input, --weight or their options")
    return [_with_format(p, args) for p in ([shape] if shape else _suite_problems(args.suite))]


def one_problem(args: argparse.Namespace, default: Problem) -> Problem:
    return _with_format(_shape(args) or default, args)


def _shape(args: argparse.Namespace) -> Problem | None:
    options = {name: getattr(args, name) for name in ("stride", "padding", "dilation", "groups")}
    options = {name: value for name, value in options.items() if value is not None}
    if not (args.input or args.weight or options):
        return None
    if not (args.input and args.weight):
        raise UsageError("one shape needs both --input and --weight")
    try:
        problem = describe(args.input, args.weight, **options)
    except ValueError as error:
        raise UsageError(error) from None
    if problem.N == 0:
        raise UsageError("--input has an empty batch: there is nothing to measure")
    return problem


def _with_format(problem: Problem, args: argparse.Namespace) -> Problem:
    dtype = DTYPES[args.dtype]
    if args.precision == "tf32" and dtype != torch.float32:
        raise UsageError("--precision tf32 needs --dtype fp32")
    try:
        workspace = workspace_limit()
    except ValueError as error:
        raise UsageError(error) from None
    settings = {"dtype": dtype, "precision": args.precision, "workspace_bytes": workspace}
    return dataclasses.replace(
        problem, layout="channels_last" if args.channels_last else "nchw", **settings
    )


def _suite_problems(names: str | None) -> list[Problem]:
    suites = pick("--suite", "board" if names is None else names, SUITES, {})
    if registry.INTERPRETED and suites != [SUITES["smoke"]]:
        if names:
            print(f"--suite {names} needs a GPU; running smoke instead", file=sys.stderr)
        suites = [SUITES["smoke"]]
    return list(dict.fromkeys(problem for suite in suites for problem in suite))


def check_small(problems: list[Problem], rungs: list[registry.Rung]) -> None:
    """The interpreter pays for each loop step of each program, almost whatever the block size."""
    for problem in problems:
        for rung in (rung for rung in rungs if not rung.refusal(problem)):
            steps = rung.steps(problem, rung.space.default(problem))
            if steps > MOST_INTERPRETER_STEPS:
                raise UsageError(
                    f"{problem.key} is too large without a GPU: {rung.name} would take "
                    f"{steps:,} interpreter steps, and the limit is {MOST_INTERPRETER_STEPS:,}"
                )


def check_plot(path: Path) -> None:
    check_destination("--plot", path)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot {path} must end in {', '.join(PLOT_SUFFIXES)}")
    if not (registry.INTERPRETED or importlib.util.find_spec("matplotlib")):
        raise UsageError("--plot needs the package matplotlib")
