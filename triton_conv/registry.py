"""The ladder: every rung, and what the API, the benchmark, the tests and the lessons need of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from triton_conv.autotune import shipped, spaces
from triton_conv.autotune.search import search_implicit_gemm
from triton_conv.kernels.im2col import conv2d_im2col, pixels_per_chunk
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm
from triton_conv.kernels.naive import conv2d_naive, naive_kernel
from triton_conv.kernels.tiled import conv2d_tiled
from triton_conv.problem import Cost, Problem

Tensor = torch.Tensor
Launcher = Callable[[Tensor, Tensor, Tensor | None, Tensor, Problem, triton.Config], None]
Search = Callable[[Tensor, Tensor, Tensor | None, Tensor, Problem], triton.Config]

# `triton.jit` reads TRITON_INTERPRET when it decorates, so the kernels know better than os.environ.
INTERPRETED = not isinstance(naive_kernel, triton.JITFunction)


class Choice(NamedTuple):
    config: triton.Config
    source: str  # where it came from, for people to read


def direct_cost(problem: Problem) -> Cost:
    return Cost(problem.flops, problem.least_bytes)


def im2col_cost(problem: Problem) -> Cost:
    patch_bytes = problem.pixels * problem.taps * problem.dtype.itemsize
    return Cost(problem.flops, problem.least_bytes + 2 * patch_bytes)  # written, then read


def no_groups(problem: Problem) -> str | None:
    return f"does not take groups={problem.groups}" if problem.groups > 1 else None


def one_patch_must_fit(problem: Problem) -> str | None:
    if pixels_per_chunk(problem):
        return None
    size = problem.taps * problem.dtype.itemsize
    return f"needs {size} bytes for one patch, more than TRITON_CONV_WORKSPACE_MB allows"


@dataclass(frozen=True)
class Rung:
    name: str
    idea: str
    launch: Launcher
    space: spaces.Space
    lesson: str  # a file in tutorials/
    cost: Callable[[Problem], Cost] = direct_cost
    search: Search | None = None  # what `--autotune` runs
    limits: tuple[Callable[[Problem], str | None], ...] = ()  # each may give a reason to refuse
    takes_strides: bool = False  # if not, `conv2d` hands it contiguous copies

    def refusal(self, problem: Problem) -> str | None:
        """Why this rung cannot do the problem, or None if it can."""
        return next((reason for limit in self.limits if (reason := limit(problem))), None)

    def choose(self, problem: Problem, device: torch.device) -> Choice:
        """The shipped winner for this problem and GPU, or else the space's default."""
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            table = shipped.table_for(gpu.name, (gpu.major, gpu.minor))
            if table and (config := table.winners.get((self.name, problem.key))):
                return Choice(config, "table" if table.gpu == gpu.name else f"{table.gpu} table")
        return Choice(self.space.default(problem), "default")


RUNGS = {
    rung.name: rung
    for rung in (
        Rung(
            "naive",
            "the definition, a block of pixels at a time",
            conv2d_naive,
            spaces.NAIVE,
            "01_naive.md",
            limits=(no_groups,),
        ),
        Rung(
            "tiled",
            "use each loaded pixel for several output channels",
            conv2d_tiled,
            spaces.TILED,
            "02_tiled.md",
            limits=(no_groups,),
        ),
        Rung(
            "im2col",
            "write the patches out, then multiply matrices",
            conv2d_im2col,
            spaces.IM2COL,
            "03_im2col.md",
            cost=im2col_cost,
            limits=(no_groups, one_patch_must_fit),
        ),
        Rung(
            "implicit_gemm",
            "gather the patches inside the matrix product; autotuned",
            conv2d_implicit_gemm,
            spaces.IMPLICIT_GEMM,
            "04_implicit_gemm.md",
            search=search_implicit_gemm,
            takes_strides=True,
        ),
    )
}
AUTO = RUNGS["implicit_gemm"]


def find(name: str) -> Rung:
    if name == "auto":
        return AUTO
    if not isinstance(name, str) or name not in RUNGS:
        raise ValueError(f"kernel must be one of auto, {', '.join(RUNGS)}; got {name!r}")
    return RUNGS[name]
