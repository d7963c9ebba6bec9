"""Reading the flags that several commands share."""

import argparse
import dataclasses
import importlib.util
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from triton_conv.autotune import registry
from triton_conv.autotune.gpus import INTERPRETED, KNOWN, Gpu
from triton_conv.autotune.rung import Rung
from triton_conv.bench import zoo
from triton_conv.bench.suites import RANKED, SUITES
from triton_conv.core.files import UsageError, check_destination
from triton_conv.core.formats import FORMATS, settled
from triton_conv.core.problem import PASSES, Problem, describe, in_pass
from triton_conv.lowering.passes import as_run_by, core_of
from triton_conv.runtime import dispatch
from triton_conv.runtime.cache import workspace_limit
from triton_conv.runtime.plan import sketch

T = TypeVar("T")
MOST_INTERPRETER_STEPS = 10_000  # a minute or two
MOST_INTERPRETER_BYTES = 10**9
MOST_BYTES = 10**12  # several times the memory of the largest GPU
MOST_CHANNELS = 2**26  # past this, some rungs need so many launches that planning takes minutes
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Workload(NamedTuple):
    """One pass of one layer."""

    problem: Problem
    bias: bool  # whether it adds one, or for the weight's gradient also computes its gradient
    pass_: str


def pick(flag: str, text: str, known: Mapping[str, T], aliases: Mapping[str, list[T]]) -> list[T]:
    choices = {name: [item] for name, item in known.items()}
    choices |= {"all": list(known.values()), **aliases}
    picked: list[T] = []
    for name in map(str.strip, text.split(",")):
        if name not in choices:
            raise UsageError(f"{flag} has no {name!r}; choose from {', '.join(choices)}")
        picked += [item for item in choices[name] if item not in picked]
    return picked


def one_gpu(text: str) -> Gpu:
    choices = {name.lower(): gpu for name, gpu in KNOWN.items()}
    choices |= {f"sm{gpu.arch}": gpu for gpu in reversed(KNOWN.values())}
    if gpu := choices.get(text.lower().replace("_", "")):
        return gpu
    raise UsageError(f"--arch has no {text!r}; choose from {', '.join(sorted(choices))}")


def one_rung(name: str, problem: Problem, gpu: Gpu) -> Rung:
    try:
        registry.check_name(name)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    return rung_for(name, problem, gpu)


def fitting_rung(name: str, problem: Problem, gpu: Gpu) -> Rung:
    """`one_rung`, which must also take the problem."""
    rung = one_rung(name, problem, gpu)
    if reason := dispatch.refusal(rung, core_of(problem), gpu):
        raise UsageError(f"{rung.name} {reason}")
    return rung


def rung_for(name: str, problem: Problem, gpu: Gpu | None) -> Rung:
    """The named rung, or the one that `auto` stands for. It may still refuse the problem."""
    if name != "auto":
        return registry.rung_for_pass(name, problem)
    try:
        return sketch(problem, gpu).rung
    except dispatch.Refusal:
        return dispatch.fastest(core_of(problem), gpu, lambda rung: 0)


def workloads(args: argparse.Namespace) -> list[Workload]:
    return [it for layer in _layers(args) for it in _passes_of(layer, args)]


def _layers(args: argparse.Namespace) -> list[Problem]:
    """Those of --suite, or the one that the shape flags give."""
    shape = _shape(args)
    if shape and args.suite is not None:
        raise UsageError("--suite does not go with --input, --weight or their options")
    return [_with_format(p, args) for p in ([shape] if shape else _suite_problems(args.suite))]


def _passes_of(layer: Problem, args: argparse.Namespace) -> list[Workload]:
    """Some layers of the `zoo` suite have a bias of their own."""
    bias = args.bias or (getattr(args, "suite", None) is not None and zoo.has_bias(layer))
    # The weight's gradient of a transposed layer reads `dy` as its input, and does not sum it.
    with_bias = {"forward": bias, "weight_gradient": bias and not layer.transposed}
    given = "forward" if args.passes is None else args.passes
    names = pick("--pass", given, {it: it for it in PASSES}, {})
    return [Workload(in_pass(layer, it), with_bias.get(it, False), it) for it in names]


def one_workload(args: argparse.Namespace) -> Workload:
    """Of the ranked shape, unless the flags give another."""
    first, *others = _passes_of(_with_format(_shape(args) or RANKED, args), args)
    if others:
        raise UsageError("--pass takes one name here")
    return first


def problems_for_a_file(args: argparse.Namespace, *unused: str) -> list[Problem]:
    """The ranked shape, unless the flags give others. `unused` are flags that only a rung takes."""
    for name in (name for name in (*unused, "passes") if getattr(args, name)):
        raise UsageError(f"--{name.replace('passes', 'pass')} does not go with a file")
    found = _layers(args) if getattr(args, "suite", None) else [one_workload(args).problem]
    plain = [it for it in found if it.rank == 2 and it.key.split()[3:] == ["fp32", "nchw"]]
    if args.bias or not plain:
        raise UsageError("a file takes fp32 NCHW images with no stride, padding, groups or bias")
    return plain


def _shape(args: argparse.Namespace) -> Problem | None:
    names = "stride", "padding", "dilation", "groups", "output_padding"
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.transposed:
        options.setdefault("output_padding", 0)
    elif "output_padding" in options:
        raise UsageError("--output-padding needs --transposed")
    if not (args.input or args.weight or options):
        return None
    if not (args.input and args.weight):
        raise UsageError("one shape needs both --input and --weight")
    try:
        problem = describe(args.input, args.weight, **options)
    except (ValueError, TypeError) as error:
        raise UsageError(error) from None
    if problem.N == 0:
        raise UsageError("--input has an empty batch: there is nothing to measure")
    # Even planning such a layer would overflow torch's sizes, or take hours.
    if max(problem.least_bytes, _padded_elements(problem) * problem.dtype.itemsize) > MOST_BYTES:
        raise UsageError(
            f"{problem.key} is too large for any GPU: its tensors, with any padding, would take "
            f"over {MOST_BYTES // 10**9:,} GB"
        )
    if (channels := max(problem.C, problem.K)) > MOST_CHANNELS:
        raise UsageError(f"--weight has {channels:,} channels; the limit is {MOST_CHANNELS:,}")
    return problem


def _with_format(problem: Problem, args: argparse.Namespace) -> Problem:
    if args.precision == "tf32" and args.dtype != "fp32":
        raise UsageError("--precision tf32 needs --dtype fp32")
    # torch has no channels-last format for signals, so a model's 1-D layers are contiguous.
    stays = problem.rank == 1 and getattr(args, "suite", None) and zoo.name_of(problem)
    layout: Any = "channels_last" if args.channels_last and not stays else "nchw"
    try:
        workspace = workspace_limit()
    except ValueError as error:
        raise UsageError(error) from None
    precision = settled(args.precision, problem.weight_shape) if args.dtype == "fp32" else "fp32"
    return dataclasses.replace(
        problem, dtype=FORMATS[args.dtype].dtype, precision=precision, layout=layout,
        workspace_bytes=workspace,
    )  # fmt: skip


def _suite_problems(names: str | None) -> list[Problem]:
    suites = pick("--suite", "board" if names is None else names, SUITES, {})
    if INTERPRETED and suites != [SUITES["smoke"]]:
        if names:
            print(f"--suite {names} needs a GPU; running smoke instead", file=sys.stderr)
        suites = [SUITES["smoke"]]
    return list(dict.fromkeys(problem for suite in suites for problem in suite))


def _padded_elements(problem: Problem) -> int:
    return problem.N * problem.C * math.prod(problem.padded_size) * (not problem.transposed)


def check_room(problems: Sequence[Problem]) -> None:
    """The operands and the output are held again in float64, and so is the padded input."""
    room = MOST_INTERPRETER_BYTES
    if not INTERPRETED:
        room = torch.cuda.get_device_properties().total_memory
    for problem in problems:
        padded = _padded_elements(problem)
        if (size := problem.least_bytes * (1 + 8 // problem.dtype.itemsize) + 8 * padded) > room:
            where = "without a GPU" if INTERPRETED else "for this GPU"
            raise UsageError(
                f"{problem.key} is too large {where}: its data and reference would take "
                f"{size / 1e9:,.1f} GB, and the limit is {room / 1e9:,.1f}"
            )


def check_small(
    problems: Sequence[Problem], kernels: Sequence[str], backward: bool = False
) -> None:
    """The interpreter pays for each loop step of each program, almost whatever the block size."""
    for problem, name in itertools.product(problems, kernels):
        # With no limit on its workspace, a volume is one chunk, and so one 2-D problem.
        whole = (
            dataclasses.replace(problem, workspace_bytes=2**62) if problem.rank == 3 else problem
        )
        rung = rung_for(name, whole, None)
        if dispatch.refusal(rung, core_of(whole), None):
            continue
        own = as_run_by(rung, core_of(whole))
        steps = rung.steps(own, rung.space.default(own, None))
        if (steps := steps * (3 if backward else 1)) > MOST_INTERPRETER_STEPS:
            raise UsageError(
                f"{problem.key} is too large without a GPU: {rung.name} would take "
                f"{steps:,} interpreter steps, and the limit is {MOST_INTERPRETER_STEPS:,}"
            )
    check_room(problems)  # a large stride makes huge tensors in few steps


def check_plot(path: Path) -> None:
    check_destination("--plot", path)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot {path} must end in {', '.join(PLOT_SUFFIXES)}")
    if not (INTERPRETED or importlib.util.find_spec("matplotlib")):
        raise UsageError("--plot needs the package matplotlib")
