"""Reading the flags that several commands share."""

import argparse
import dataclasses
import importlib.util
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from triton_conv import registry
from triton_conv.autotune.hardware import Gpu
from triton_conv.bench.suites import EVERY_SUITE, SUITES
from triton_conv.cli import UsageError, check_destination
from triton_conv.layer import Layer, describe_layer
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


def workloads(args: argparse.Namespace) -> list[Problem | Layer]:
    """Those of --suite, or the one that the shape flags give. What is plain 2-D is a `Problem`."""
    shape = _shape(args)
    if shape and args.suite is not None:
        raise UsageError("--suite does not go with --input, --weight or their options")
    return [_with_format(p, args) for p in ([shape] if shape else _suite_problems(args.suite))]


def problems(args: argparse.Namespace) -> list[Problem]:
    return [*map(_plain, workloads(args))]


def one_problem(args: argparse.Namespace, default: Problem) -> Problem:
    return _plain(_with_format(_shape(args) or default, args))


def _plain(problem: Problem | Layer) -> Problem:
    if isinstance(problem, Layer):
        raise UsageError(
            f"this command takes plain 2-D shapes, not {problem.key}; triton_conv.tune takes any"
        )
    return problem


def _shape(args: argparse.Namespace) -> Layer | None:
    names = "stride", "padding", "dilation", "groups", "output_padding"
    options = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    if getattr(args, "transposed", False):
        options.setdefault("output_padding", 0)
    elif "output_padding" in options:
        raise UsageError("--output-padding needs --transposed")
    if not (args.input or args.weight or options):
        return None
    if not (args.input and args.weight):
        raise UsageError("one shape needs both --input and --weight")
    try:
        layer = describe_layer(args.input, args.weight, **options)
    except (ValueError, TypeError) as error:
        raise UsageError(error) from None
    if layer.input_shape[0] == 0:
        raise UsageError("--input has an empty batch: there is nothing to measure")
    return layer


def _with_format(problem: Problem | Layer, args: argparse.Namespace) -> Problem | Layer:
    if args.precision == "tf32" and args.dtype != "fp32":
        raise UsageError("--precision tf32 needs --dtype fp32")
    layer, layout = Layer.of(problem), "channels_last" if args.channels_last else "nchw"
    fields: Any = {"dtype": DTYPES[args.dtype], "precision": args.precision, "layout": layout}
    backward = getattr(args, "backward", False)
    try:
        workspace = workspace_limit()
        if backward or layer.transposed or layer.rank != 2:
            return dataclasses.replace(layer, backward=backward, **fields)
        return describe(
            layer.input_shape,
            layer.weight_shape,
            *layer.geometry,
            workspace_bytes=workspace,
            **fields,
        )
    except ValueError as error:
        raise UsageError(error) from None


def _suite_problems(names: str | None) -> list[Problem | Layer]:
    suites = pick("--suite", "board" if names is None else names, EVERY_SUITE, {})
    if registry.INTERPRETED and suites != [SUITES["smoke"]]:
        if names:
            print(f"--suite {names} needs a GPU; running smoke instead", file=sys.stderr)
        suites = [SUITES["smoke"]]
    return list(dict.fromkeys(problem for suite in suites for problem in suite))


def check_small(problems: Sequence[Problem | Layer], kernels: Sequence[str]) -> None:
    """The interpreter pays for each loop step of each program, almost whatever the block size."""
    for problem, name in itertools.product(problems, kernels):
        rung = registry.find(name, like := _about_as_large(problem))
        steps = 0 if rung.refusal(like) else rung.steps(like, rung.space.default(like))
        if steps > MOST_INTERPRETER_STEPS:
            raise UsageError(
                f"{problem.key} is too large without a GPU: {rung.name} would take "
                f"{steps:,} interpreter steps, and the limit is {MOST_INTERPRETER_STEPS:,}"
            )


def _about_as_large(problem: Problem | Layer) -> Problem:
    """A plain 2-D problem with a layer's channels, taps and outputs."""
    if isinstance(problem, Problem):
        return problem
    N, _, *size = problem.input_shape if problem.transposed else problem.output_shape
    K, C, *filter_size = problem.weight_shape
    (*depth, P, Q), (*layers, R, S) = (1, *size), (1, *filter_size)
    N, C = N * math.prod(depth) * (3 if problem.backward else 1), C * math.prod(layers)
    shape = N, C * (groups := problem.geometry.groups), P + R - 1, Q + S - 1
    return Problem(
        *shape, K, R, S, (1, 1), (0, 0), (0, 0), (1, 1), groups,
        problem.dtype, problem.precision, "nchw", workspace_limit(),
    )  # fmt: skip


def check_plot(path: Path) -> None:
    check_destination("--plot", path)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot {path} must end in {', '.join(PLOT_SUFFIXES)}")
    if not (registry.INTERPRETED or importlib.util.find_spec("matplotlib")):
        raise UsageError("--plot needs the package matplotlib")
