"""What a result was measured on, and whether its figures still hold (see docs/formats.md).

A result names each plan that ran, with a digest of that plan's config, grids and compiled code. So
it is outdated when one of those changes, and not by a rename, a comment or another rung.
"""

import argparse
import dataclasses
import datetime
import hashlib
import importlib.util
import json
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import triton_conv
from triton_conv.autotune import configs, gpus
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.registry import rung_for_pass
from triton_conv.core.files import UsageError, check_destination, write_json
from triton_conv.core.problem import NextNorm, from_key
from triton_conv.runtime.cache import plans, workspace_limit
from triton_conv.runtime.machine_code import anonymous_ptx
from triton_conv.runtime.plan import Plan, sketch

NOT_MEASURED = {"command", "module", "json", "plot", "resume"}  # these change no figure
Digests = dict[str, str | None]  # by the name of a plan


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def name_of_plan(plan: Plan) -> str:
    """Return all that `digest_of_plan` needs to make the plan again, on dense tensors."""
    problem, kernel, label = plan.problem, plan.target.kernel, ""
    if plan.source in ("argument", "prepare") and plan.named:
        label = configs.label(plan.config)
    has_bias = any(it is not None for it in plan.target.inputs[2:3])
    epilogue = ["bias"] * has_bias + ["residual"] * problem.has_residual
    epilogue += ["last"] * problem.residual_last + [f"norm={problem.eps}"] * problem.has_norm
    epilogue += ["moments"] * problem.has_moments + ["upsamples"] * problem.upsamples
    epilogue += ["quantized"] * problem.is_quantized
    epilogue += [f"slope={problem.residual_slope}"] if problem.residual_slope else []
    epilogue += [f"groups={problem.next_norm.groups}"] if problem.next_norm else []
    return "; ".join([problem.key, kernel, label, " ".join(epilogue), problem.activation or ""])


def digest_of_plan(name: str, gpu: Gpu | None) -> str | None:
    """Plan and compile that call with the present source. Return None if it can run no more."""
    key, kernel, label, epilogue, activation = name.split("; ")
    words = dict(it.partition("=")[::2] for it in epilogue.split())
    problem = dataclasses.replace(
        from_key(key), workspace_bytes=workspace_limit(),
        has_residual="residual" in words, activation=activation or None,
        residual_last="last" in words, has_norm="norm" in words,
        eps=float(words.get("norm") or 0), has_moments="moments" in words,
        upsamples="upsamples" in words, is_quantized="quantized" in words,
        residual_slope=float(words["slope"]) if "slope" in words else None,
        next_norm=NextNorm(int(words["groups"]), 0.0, None) if "groups" in words else None,
    )  # fmt: skip
    try:
        config = configs.from_label(label, rung_for_pass(kernel, problem).space) if label else None
        plan = sketch(problem, gpu, kernel, config, bias="bias" in words, strict=False)
    except (ValueError, KeyError):
        return None
    code = [anonymous_ptx(it.compile()) for it in plan.variants()] if gpu else []
    return digest([configs.to_json(plan.config), [it.grid for it in plan.program.launches], code])


def digests_of_this_process() -> Digests:
    """Return the digests of the plans in the cache, and of their gradients' plans."""
    found: list[Plan] = []
    for it in [*plans.values()]:
        if not isinstance(it, Plan):  # the backward operator's `GradientPlans`
            found += it.present
        elif it.device.type != "meta":  # the plan for a typical length never runs
            found += [it, *(plan for linked in it.gradients.values() for plan in linked.present)]
    gpus_by_name = {name_of_plan(plan): plan.gpu for plan in found}
    return {name: digest_of_plan(name, gpu) for name, gpu in gpus_by_name.items()}


def machine(timed: bool) -> dict[str, Any]:
    cudnn = torch.backends.cudnn.version() if timed else None
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if timed else None,
        "capability": list(torch.cuda.get_device_capability()) if timed else None,
        "triton_conv": triton_conv.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": cudnn and f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
    }


def flags(args: argparse.Namespace, files: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Return the flags as JSON will give them back, with a digest of each (name, text) file."""
    given = vars(args) | {"file": {name: digest([[text]]) for name, text in files}}
    return json.loads(json.dumps({k: v for k, v in given.items() if v and k not in NOT_MEASURED}))


def continues(earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """Return whether earlier figures still hold. If one of their plans has changed, they do not.

    Any other difference is an error, because starting afresh would throw good figures away.
    """
    if "plans" not in earlier:
        return False
    then, now = _flattened(earlier), _flattened(now)
    for name in sorted((then.keys() | now.keys()) - {"date", "plans"}):
        if then.get(name) != now.get(name):
            raise ValueError(f"its {name} was {then.get(name)}, and is now {now.get(name)}")
    gpu = gpus.gpu_of(torch.device("cuda"))
    return all(digest_of_plan(name, gpu) == it for name, it in earlier["plans"].items())


def _flattened(environment: dict[str, Any]) -> dict[str, Any]:
    given = {f"`{name}` flag": value for name, value in environment.get("flags", {}).items()}
    return given | {name: value for name, value in environment.items() if name != "flags"}


def study_parser(description: str | None) -> argparse.ArgumentParser:
    """Return the command line of a study, which is a measurement that `bench` does not make."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", type=Path, nargs="?", help="where to keep the figures")
    parser.add_argument("--resume", action="store_true", help="keep the file if it still holds")
    return parser


def run_study(
    name: str, measure: Callable[[], dict[str, Any]], parser: argparse.ArgumentParser,
    packages: Sequence[str] = (), version: int = 1,
) -> None:  # fmt: skip
    """Run a study, and keep its figures if the command line names a file.

    If `measure` runs plans in other processes, it returns their digests under "plans".
    """
    args = parser.parse_args()
    if not (torch.cuda.is_available() and all(map(importlib.util.find_spec, packages))):
        parser.exit(2, f"this needs {' and '.join(['a GPU', *packages])}\n")
    if not args.file:
        measure()
        return
    origin = {"gpu": torch.cuda.get_device_name(), "triton": triton.__version__}
    try:
        check_destination("the file", args.file)
        if args.resume and args.file.exists():
            earlier = json.loads(args.file.read_bytes())
            if continues({it: earlier[it] for it in (*origin, "plans") if it in earlier}, origin):
                parser.exit(0, f"{args.file} is up to date\n")
    except (UsageError, OSError, ValueError) as error:
        parser.exit(2, f"cannot use {args.file}: {error}\n")

    fields = measure()
    fields["plans"] = fields.get("plans", {}) | digests_of_this_process()
    write_json(args.file, {"format": f"triton-conv-{name}", "version": version} | origin | fields)
