"""`triton-conv export`: a rung as one file that needs only torch and triton."""

import argparse
import os
import sys

import triton

import triton_conv
from triton_conv import leaderboard, registry
from triton_conv.autotune import choice, shipped
from triton_conv.bench import arguments
from triton_conv.cli import UsageError, check_destination
from triton_conv.files import write_atomically
from triton_conv.problem import describe
from triton_conv.submit import join, rules

TEMPLATE = '''\
#!POPCORN leaderboard {board}
#!POPCORN gpu {gpu}
"""{rung.name}: {rung.idea}.

Exported from triton-conv {version}; tutorials/{rung.lesson} there explains it.
Each section is what the kernel needs of one source file. `custom_kernel` comes last.
"""

{source}


{banner}


# By (size, filter, channels, batch): the config's constants, warps, stages and register cap.
CONFIGS = {{
{configs}
}}


@functools.cache
def plan_for(input_shape: torch.Size, weight_shape: torch.Size) -> tuple[Problem, triton.Config]:
    """A shape that is not listed borrows the first config that was made for as large a filter."""
    problem = describe(input_shape, weight_shape)
    usable = [entry for shape, entry in CONFIGS.items() if shape[1] >= max(problem.R, problem.S)]
    if not usable:
        raise ValueError(f"CONFIGS has nothing for a filter of {{problem.R}}x{{problem.S}}")
    shape = problem.H, problem.R, problem.C, problem.N
    constants, warps, stages, registers = CONFIGS.get(shape, usable[0])
    return problem, triton.Config(constants, warps, stages, maxnreg=registers)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, w, y = data
    {launcher}(x, w, None, y, *plan_for(x.shape, w.shape))
    return y
'''


def submission(rung: registry.Rung, gpu: str) -> str:
    """The file's text, for one of `leaderboard.GPUS`."""
    entries = []
    for problem in leaderboard.TESTS + leaderboard.BENCHMARKS:
        if reason := rung.refusal(problem):
            raise UsageError(f"{rung.name} cannot do the leaderboard's task: it {reason}")
        config = choice.config_for(rung, problem, leaderboard.GPUS[gpu]).config
        entries.append(f"    {problem.H, problem.R, problem.C, problem.N}: {_literal(config)},")

    roots = [(function.__module__, function.__name__) for function in (describe, rung.launch)]
    return TEMPLATE.format(
        board=leaderboard.NAME,
        gpu=gpu,
        rung=rung,
        version=triton_conv.__version__,
        source=join.join(roots, [("", "functools"), ("", "torch"), ("", "triton")]),
        banner=join.banner("the leaderboard's entry point"),
        configs="\n".join(entries),
        launcher=rung.launch.__name__,
    )


def _literal(config: triton.Config) -> str:
    fields = config.kwargs, config.num_warps, config.num_stages, config.maxnreg
    return repr(fields).replace("'", '"')


def _cautions(rung: registry.Rung, gpu: str) -> list[str]:
    cautions, target = [], leaderboard.GPUS[gpu]
    if not rung.passes_leaderboard:
        cautions.append(
            f"{rung.name} is known to fail the leaderboard's check, which demands the reference's "
            "own rounding; implicit_gemm and fft_repair reproduce it"
        )
    table = shipped.table_for(target.name, target.capability)
    if not table or table.gpu != target.name:
        cautions.append(
            f"{rung.name} has not been measured on the {gpu}, where cuDNN may sum in another "
            "order; run `triton-conv check` on one"
        )
    return cautions


def run(args: argparse.Namespace) -> int:
    if args.gpu not in leaderboard.GPUS:
        raise UsageError(f"--gpu must be one of {', '.join(leaderboard.GPUS)}; got {args.gpu!r}")
    rung = arguments.one_rung(args.kernel, leaderboard.RANKED, leaderboard.GPUS[args.gpu])
    check_destination("-o", args.output)
    if os.path.lexists(args.output) and not args.force:
        raise UsageError(f"{args.output} exists; add --force to overwrite it")

    try:
        content = submission(rung, args.gpu).encode()
        findings = rules.review(rules.decode(content))
    except (join.Unjoinable, rules.Unreadable) as error:
        findings = [rules.Finding("FAIL", str(error))]
    if faults := [text for level, text in findings if level == "FAIL"]:
        print(f"triton-conv: {rung.name} was not exported: {'; '.join(faults)}", file=sys.stderr)
        return 1

    try:
        write_atomically(args.output, content)
    except OSError as error:
        raise UsageError(f"cannot write {args.output}: {error.strerror}") from None
    for text in _cautions(rung, args.gpu) + [text for level, text in findings if level != "ok"]:
        print(f"triton-conv: warning: {text}", file=sys.stderr)
    print(f"wrote {args.output}: {rung.name} for the {args.gpu}, {len(content.splitlines())} lines")
    return 0
