"""The `triton-conv` command. Exit status: 0 success, 1 a wrong result, 2 a wrong call."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import triton_conv


class UsageError(Exception):
    """A wrong call: reported in one line, without a traceback."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(argv)
        _interpret_if_no_gpu()
        from triton_conv.bench import command  # imports Triton, so it must come second

        return command.run(args)
    except UsageError as error:
        print(f"triton-conv: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("triton-conv: interrupted", file=sys.stderr)
        return 130


def _interpret_if_no_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="triton-conv", description=triton_conv.__doc__)
    parser.add_argument("--version", action="version", version=triton_conv.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser(
        "bench",
        help="check kernels, then time them against cuDNN",
        description="Check kernels against float64, then time them against cuDNN.",
        allow_abbrev=False,
    )
    add = bench.add_argument
    add("--kernel", default="all", metavar="NAME[,NAME]", help="rungs, or all (the default)")
    add("--baseline", metavar="NAME[,NAME]", help="baselines, all (the default on a GPU) or none")
    add("--suite", metavar="NAME[,NAME]", help="board (the default), ranked, batch, cnn, smoke")
    add("--dtype", choices=["fp32", "fp16", "bf16"], default="fp32", help="of all tensors")
    add("--precision", choices=["fp32", "tf32"], default="fp32", help="of fp32 products")
    add("--channels-last", action="store_true", help="store input and weight channels-last")
    add("--autotune", action="store_true", help="search configs with triton.autotune first")
    add("--cuda-graph", action="store_true", help="time replays of a CUDA graph")
    add("--json", type=Path, metavar="FILE", help="keep the figures, with GPU and versions")
    add("--plot", type=Path, metavar="FILE", help="draw the roofline (.png, .svg or .pdf)")
    add("--list", action="store_true", help="list rungs, baselines and suites")

    add = bench.add_argument_group("one shape, in place of a suite").add_argument
    add("--input", type=_sizes, metavar="NxCxHxW")
    add("--weight", type=_sizes, metavar="KxCxRxS")
    add("--stride", type=_sizes, metavar="A[xB]")
    add("--padding", type=_padding, metavar="A[xB]|same|valid")
    add("--dilation", type=_sizes, metavar="A[xB]")
    add("--groups", type=int, metavar="G")
    add("--bias", action="store_true", help="add a bias (to a suite's shapes too)")
    return parser


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in re.split("[xX×,]", text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers joined by x, got {text!r}") from None


def _padding(text: str) -> tuple[int, ...] | str:
    return text if text.isalpha() else _sizes(text)
