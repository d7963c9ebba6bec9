"""`triton-conv export`: a rung as one file that needs only torch and triton."""

import argparse
import os
import sys
import textwrap
from pathlib import Path

import triton_conv
from triton_conv.autotune import select
from triton_conv.autotune.rung import Rung
from triton_conv.bench import leaderboard
from triton_conv.cli import arguments
from triton_conv.cli.submit import join, rules
from triton_conv.core.files import UsageError, check_destination, write_for_user
from triton_conv.kernels.common.epilogue import Output
from triton_conv.testing.launches import as_code

TEMPLATE = '''\
{header}"""{rung.name}: {rung.idea}.

Exported from triton-conv {version}, where tutorials/{rung.lesson} explains it.

1. Configs: one for each shape. `triton-conv tune FILE` times them all on the ranked shape.
{kernel_names}
3. Launcher: `custom_kernel`, at the very end, calls `{launcher}`.
"""

{source.imports}

{banners[0]}
CONFIGS = {{  # by (size, filter, channels, batch)
{configs}
}}

{banners[1]}
{source.kernels}


{banners[2]}
{source.host}


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, w, y = data
    (N, C, H, W), (K, _, R, S) = x.shape, w.shape
    # A shape that is not listed borrows the first config that was made for as large a filter.
    usable = [config for shape, config in CONFIGS.items() if shape[1] >= max(R, S)]
    config = CONFIGS.get((H, R, C, N), usable[0])
    {launcher}(x, w, Output(y), Problem(N, C, H, W, K, R, S), config)
    return y
'''


def header(gpu: str) -> str:
    return f"#!POPCORN leaderboard {leaderboard.NAME}\n#!POPCORN gpu {gpu}\n"


def submission(rung: Rung, gpu: str) -> str:
    """Return the text of the exported file, for one of `leaderboard.GPUS`."""
    entries = []
    for problem in leaderboard.TESTS + leaderboard.BENCHMARKS:
        if reason := rung.refusal(problem):
            raise UsageError(f"{rung.name} cannot do the leaderboard's task: it {reason}")
        config = select.config_for(rung, problem, leaderboard.GPUS[gpu]).config
        entries.append(f"    {leaderboard.as_tuple(problem)}: {as_code(config)},")

    source = join.join([(it.__module__, it.__name__) for it in (rung.launch, Output)])
    names = ", ".join(f"`{name}`" for name in source.launched)
    parts = "1. Configs", "2. Kernels", "3. Launcher"
    return TEMPLATE.format(
        header=header(gpu),
        rung=rung,
        version=triton_conv.__version__,
        kernel_names=textwrap.fill(
            f"2. Kernels: {names}, with helpers.", 100, subsequent_indent="   "
        ),
        source=source,
        banners=[join.banner(part, "=") for part in parts],
        configs="\n".join(entries),
        launcher=rung.launch.__name__,
    )


def cautions(rung: Rung, gpu: str) -> list[str]:
    """Warn if the rung may fail the check. That depends on cuDNN's summation order on the GPU."""
    measured = leaderboard.MEASURED_ON
    if rung.refusal(leaderboard.RANKED):  # only its lesson's short program takes that shape
        return [
            f"{rung.name} is not made for the leaderboard's shapes and has not been measured on "
            "them. Expect it to fail the check, which demands the reference's own rounding"
        ]
    if gpu != measured:
        return [
            f"{rung.name} has not been measured on the {gpu}, so whether it passes there is not "
            f"known. On the {measured} it {'passes' if rung.passes_leaderboard else 'fails'}, but "
            "cuDNN may sum in another order on another GPU; try `popcorn submit --mode benchmark`"
        ]
    if rung.passes_leaderboard:
        return []
    return [
        f"on the {measured}, {rung.name} is known to fail the leaderboard's check, which demands "
        "the reference's own rounding; implicit_gemm and fft_repair reproduce it"
    ]


def check_call(gpu: str, flag: str, path: Path, force: bool) -> None:
    """Refuse a wrong GPU or destination, for a command that writes a submission."""
    if gpu not in leaderboard.GPUS:
        raise UsageError(f"--gpu must be one of {', '.join(leaderboard.GPUS)}; got {gpu!r}")
    check_destination(flag, path)
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists; add --force to overwrite it")


def run(args: argparse.Namespace) -> int:
    check_call(args.gpu, "-o", args.output, args.force)
    rung = arguments.rung_for(args.kernel, leaderboard.RANKED, leaderboard.GPUS[args.gpu])
    try:
        content = submission(rung, args.gpu).encode()
        findings = rules.review(rules.decode(content))
    except (join.Unjoinable, rules.Unreadable) as error:
        findings = [rules.Finding("FAIL", str(error))]
    if faults := [it.text for it in findings if it.level == "FAIL"]:
        print(f"triton-conv: {rung.name} was not exported: {'; '.join(faults)}", file=sys.stderr)
        return 1

    write_for_user(args.output, content)
    for text in cautions(rung, args.gpu) + [it.text for it in findings if it.level != "ok"]:
        print(f"triton-conv: warning: {text}", file=sys.stderr)
    print(f"wrote {args.output}: {rung.name} for the {args.gpu}, {len(content.splitlines())} lines")
    return 0
