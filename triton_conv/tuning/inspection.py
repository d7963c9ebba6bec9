"""`triton-conv inspect`: what the compiler makes of a config, with no GPU."""

import argparse
import sys

import triton
from tabulate import tabulate

from triton_conv import leaderboard, registry
from triton_conv.autotune import choice, configs, hardware
from triton_conv.bench import arguments
from triton_conv.cli import UsageError
from triton_conv.problem import Problem
from triton_conv.tuning.machine_code import Call
from triton_conv.tuning.workers import CompileError, Workers

KINDS = {
    "fp32 multiply-add": ("FFMA",),
    "tensor core": ("HMMA", "HGMMA", "UTCHMMA"),
    "global load": ("LDG",),
    "global to shared copy": ("LDGSTS", "UTMALDG"),
    "global store": ("STG",),
    "shared load": ("LDS", "LDSM"),
    "shared store": ("STS", "STSM"),
    "spill load or store": ("LDL", "STL"),
    "barrier": ("BAR",),
}


def run(args: argparse.Namespace) -> int:
    problem, gpu = arguments.one_problem(args, leaderboard.RANKED), arguments.one_gpu(args.arch)
    rung = arguments.fitting_rung(args.kernel, problem, gpu)
    config, source = choice.config_for(rung, problem, gpu)
    if args.config:
        config, source = _config(args.config, rung, problem), "as given"

    arch = "sm{}{}".format(*gpu.capability)
    print(f"{rung.name} {configs.label(config)} ({source})\n{problem.key}")
    print(
        f"{arch}, {gpu.multiprocessors} multiprocessors, Triton {triton.__version__}\n", flush=True
    )
    try:
        print(describe_kernels(Call(rung.launch, problem, config, args.bias), gpu))
    except CompileError as error:
        print(f"triton-conv: it does not compile for {arch}: {error}", file=sys.stderr)
        return 1
    print("\nInstructions are counted where they stand in the code, so a loop's body counts once.")
    return 0


def describe_kernels(call: Call, gpu: hardware.Gpu) -> str:
    """A table with a column for each kernel that the call launches."""
    with Workers(gpu.capability, most=2) as workers:
        programs = workers.list_kernels(call).result()
        compiled = [workers.compile(call, key) for key in programs]
        counted = [workers.count_instructions(call, key) for key in programs]
        columns = []
        for count, kernel, code in zip(programs.values(), compiled, counted, strict=True):
            name, warps, registers, spilled, shared = kernel.result()
            at_once = gpu.architecture.resident_programs(warps, registers, shared)
            columns.append(
                {
                    "": name.removesuffix("_kernel"),
                    "programs": count,
                    "warps": warps,
                    "registers a thread": registers,
                    "spilled bytes a thread": spilled,
                    "shared memory, KiB": f"{shared / 1024:.1f}",
                    "programs a multiprocessor": at_once or "DOES NOT FIT",
                    "occupancy": f"{at_once * warps / gpu.architecture.warps:.0%}",
                    "waves": f"{count / at_once / gpu.multiprocessors:.2f}" if at_once else "",
                    "instructions": code.result().total(),
                }
                | {
                    f"- {kind}": sum(code.result()[n] for n in names)
                    for kind, names in KINDS.items()
                }
            )
    rows = [[heading, *(column[heading] for column in columns)] for heading in columns[0]]
    return tabulate(
        rows, "firstrow", disable_numparse=True, colalign=["left"] + ["right"] * len(columns)
    )


def _config(text: str, rung: registry.Rung, problem: Problem) -> triton.Config:
    try:
        config = configs.from_label(text, rung.space)
    except ValueError as error:
        raise UsageError(f"--config: {error}") from None
    if reason := rung.space.misfit(config, problem):
        raise UsageError(f"--config does not fit this shape: {reason}")
    return config
