"""The ladder: every rung, and what the API, the benchmark, the tests and the lessons need of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton

from triton_conv import costs
from triton_conv.autotune import choice, search, spaces
from triton_conv.autotune.choice import Choice
from triton_conv.autotune.hardware import Gpu, gpu_of
from triton_conv.kernels.depthwise.launch import MOST_REACH, conv2d_depthwise
from triton_conv.kernels.fft import tiling
from triton_conv.kernels.fft.launch import conv2d_fft, transform_weight
from triton_conv.kernels.fft_repair import launch as repair
from triton_conv.kernels.im2col import conv2d_im2col, pixels_per_chunk
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm
from triton_conv.kernels.naive import conv2d_naive, naive_kernel
from triton_conv.kernels.tensor_core.launch import (
    chunk_size,
    conv2d_tensor_core,
    row_bytes,
    split_weight,
)
from triton_conv.kernels.tiled import conv2d_tiled
from triton_conv.problem import Cost, Problem

Tensor = torch.Tensor
Limit = Callable[[Problem], str | None]  # gives a reason to refuse a problem, or None

# `triton.jit` reads TRITON_INTERPRET when it decorates, so the kernels know better than os.environ.
INTERPRETED = not isinstance(naive_kernel, triton.JITFunction)
HOST_MS_PER_LAUNCH = 0.015  # a compromise: a plain call takes more, and a CUDA graph's replay none
NO_BF16 = "needs a GPU for dtype torch.bfloat16, which Triton's interpreter gets wrong"


@dataclass(frozen=True)
class Rung:
    name: str
    idea: str
    lesson: str  # a file in tutorials/
    launch: Callable[..., None]  # (x, w, bias, y, problem, config)
    space: spaces.Space
    limits: tuple[Limit, ...]
    cost: Callable[[Problem, triton.Config, bool], Cost] = costs.scalar
    steps: Callable[[Problem, triton.Config], int] = costs.direct_steps
    takes_strides: bool = True  # if not, `conv2d` hands it a contiguous input and output
    packs_weight: bool = False  # it starts with `pack_weight`
    # Its own work on the weight, whose result the launcher takes as `prepared=`.
    prepare: Callable[[Tensor, Problem, triton.Config], Any] | None = None
    autotuned: Callable[..., triton.Config] | None = None  # a search by `triton.autotune`
    launches: int = 0  # of a typical call, for the rungs that `auto` compares
    passes_leaderboard: bool = True  # its check demands the rounding of a sum in (c, r, s) order

    @property
    def host_ms(self) -> float:
        return self.launches * HOST_MS_PER_LAUNCH

    @property
    def takes_halves(self) -> bool:
        return _fp32_only not in self.limits

    def refusal(self, problem: Problem, compiled: bool = not INTERPRETED) -> str | None:
        """Why this rung cannot do the problem, or None if it can."""
        reason = next((reason for limit in self.limits if (reason := limit(problem))), None)
        if not (reason or compiled) and problem.dtype == torch.bfloat16:
            return NO_BF16
        return reason

    def choose(self, problem: Problem, device: torch.device) -> Choice:
        return self.choose_for(problem, gpu_of(device))

    def choose_for(self, problem: Problem, gpu: Gpu | None) -> Choice:
        """The config to run, on a GPU that need not be present."""
        return choice.config_for(self.name, self.space, problem, gpu)

    def search(
        self, x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem
    ) -> triton.Config:
        """Time the space's configs on these tensors, and return the fastest."""
        if self.autotuned:
            return self.autotuned(x, w, bias, y, problem)
        if not self.takes_strides:
            x, y = x.contiguous(), y.contiguous()
        return search.search_whole_calls(
            lambda config: self.launch(x, w, bias, y, problem, config), self.space.fitting(problem)
        )


def _fp32_only(problem: Problem) -> str | None:
    return None if problem.dtype == torch.float32 else f"does not take dtype {problem.dtype}"


def _no_groups(problem: Problem) -> str | None:
    return f"does not take groups={problem.groups}" if problem.groups > 1 else None


def _one_channel_a_group(problem: Problem) -> str | None:
    if (channels := problem.C // problem.groups) > 1:
        return f"takes one input channel a group, not {channels}"
    if problem.reach[0] > MOST_REACH:
        return f"takes filters that span up to {MOST_REACH} rows, not {problem.reach[0]}"
    return None


def _over_workspace(size: int, what: str) -> str:
    return f"needs {size} bytes for {what}, more than TRITON_CONV_WORKSPACE_MB allows"


def _one_patch_fits(problem: Problem) -> str | None:
    return None if pixels_per_chunk(problem) else _over_workspace(4 * problem.taps, "one patch")


def _one_row_fits(problem: Problem) -> str | None:
    size = row_bytes(problem) * min(problem.reach[0], problem.H)
    return None if chunk_size(problem)[1] > 0 else _over_workspace(size, "one output row")


def _one_tile_fits(problem: Problem) -> str | None:
    sizes = tiling.TILE_SIZES
    smallest = next((T for T in sizes if max(problem.reach) <= T), sizes[-1])
    reason = spaces.fft_tile_misfit(smallest, problem)
    return reason and f"has no tile size to use: {reason}"


def _one_image_fits(problem: Problem) -> str | None:
    if repair.images_per_chunk(problem, 1):
        return _one_tile_fits(repair.in_parts(problem, 1))
    if repair.marks_per_image(problem) > repair.MOST_MARKS:
        return f"takes images of at most 2**30 outputs, not {repair.marks_per_image(problem)}"
    return _over_workspace(2 * repair.image_bytes(problem, 1), "one image")


RUNGS = {
    rung.name: rung
    for rung in (
        Rung(
            "naive",
            "the definition, a block of pixels at a time",
            "01_naive.md",
            conv2d_naive,
            spaces.NAIVE,
            (_fp32_only, _no_groups),
            takes_strides=False,
        ),
        Rung(
            "tiled",
            "use each loaded pixel for several output channels",
            "02_tiled.md",
            conv2d_tiled,
            spaces.TILED,
            (_fp32_only, _no_groups),
            takes_strides=False,
            packs_weight=True,
        ),
        Rung(
            "im2col",
            "write the patches out, then multiply matrices",
            "03_im2col.md",
            conv2d_im2col,
            spaces.IM2COL,
            (_fp32_only, _no_groups, _one_patch_fits),
            costs.im2col,
            takes_strides=False,
            packs_weight=True,
        ),
        Rung(
            "implicit_gemm",
            "gather the patches inside the matrix product; autotuned",
            "04_implicit_gemm.md",
            conv2d_implicit_gemm,
            spaces.IMPLICIT_GEMM,
            (_fp32_only,),
            packs_weight=True,
            autotuned=search.search_implicit_gemm,
            launches=2,
        ),
        Rung(
            "tensor_core",
            "split fp32 into fp16 parts, for tensor cores at fp32 accuracy",
            "05_tensor_core.md",
            conv2d_tensor_core,
            spaces.TENSOR_CORE,
            (_one_row_fits,),
            costs.tensor_core,
            prepare=split_weight,
            launches=6,
            passes_leaderboard=False,
        ),
        Rung(
            "fft",
            "do less arithmetic: overlap-save FFT, transforms as `tl.dot`",
            "06_fft.md",
            conv2d_fft,
            spaces.FFT,
            (_fp32_only, _one_tile_fits),
            costs.fft,
            costs.fft_steps,
            prepare=transform_weight,
            launches=6,
            passes_leaderboard=False,
        ),
        Rung(
            "fft_repair",
            "`fft`, then the outputs near zero summed again in cuDNN's order",
            "07_leaderboard.md",
            repair.conv2d_fft_repair,
            spaces.FFT_REPAIR,
            (_fp32_only, _one_image_fits),
            costs.fft_repair,
            costs.fft_repair_steps,
        ),
        Rung(
            "depthwise",
            "one channel a group: slide a window, or make the filter a banded matrix",
            "09_depthwise.md",
            conv2d_depthwise,
            spaces.DEPTHWISE,
            (_one_channel_a_group,),
            costs.depthwise,
            costs.depthwise_steps,
            launches=1,
            passes_leaderboard=False,
        ),
    )
}


# What `auto` picks from: the rungs that can be fastest, and that aim at the true result.
AUTO = tuple(RUNGS[name] for name in ("implicit_gemm", "tensor_core", "fft", "depthwise"))


def compare(problem: Problem, gpu: Gpu) -> tuple[str, dict[str, float]]:
    """The GPU's milliseconds for each rung of `AUTO` that takes the problem, and their source."""
    able = {rung.name: rung.space for rung in AUTO if not rung.refusal(problem, compiled=True)}
    return choice.times_for(able, problem, gpu)


def find(name: str, problem: Problem, gpu: Gpu | None = None) -> Rung:
    """The named rung, or the one that `auto` stands for. It may still refuse the problem."""
    if name == "auto":
        if gpu and gpu.has_tf32 and (times := compare(problem, gpu)[1]):
            # Launches overlap the GPU's work, so a run of calls goes at the pace of the slower.
            pace = {name: (max(ms, RUNGS[name].host_ms), ms) for name, ms in times.items()}
            return RUNGS[min(pace, key=pace.__getitem__)]
        if problem.groups > 1 and not RUNGS["depthwise"].refusal(problem):
            return RUNGS["depthwise"]
        return RUNGS["implicit_gemm" if problem.dtype == torch.float32 else "tensor_core"]
    check_name(name)
    return RUNGS[name]


def check_name(name: str) -> None:
    if not isinstance(name, str) or (name != "auto" and name not in RUNGS):
        raise ValueError(f"kernel must be one of auto, {', '.join(RUNGS)}; got {name!r}")
