"""The configs of `implicit_gemm`, their search by `triton.autotune`, and their predicted times."""

import math
from collections.abc import Sequence

import torch
import triton

from triton_conv.autotune.cost_model import schedule
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Counts, Rung, Space, fp32_only, sums_at_most
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.rounding import most_roundings
from triton_conv.kernels.guard.launch import implicit_gemm_guarded
from triton_conv.kernels.implicit_gemm import (
    count_programs,
    implicit_gemm_kernel,
    launch_implicit_gemm,
)


def gemm_config(
    pixels: int,
    k: int,
    taps: int,
    *,
    warps: int,
    stages: int = 3,
    registers: int | None = None,
    along_pixels: bool = True,
) -> triton.Config:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return triton.Config(
        {**blocks, "ALONG_PIXELS": along_pixels},
        num_warps=warps,
        num_stages=stages,
        maxnreg=registers,
    )


CONFIGS = tuple(
    gemm_config(pixels, k, taps, warps=warps, stages=stages, registers=cap, along_pixels=along)
    for along in (True, False)
    for pixels, k, taps, warps, stages, cap in (
        # 64 sums a thread: the fewest shared-memory reads for each multiply-add. A cap of
        # 168 registers lets 12 warps share a multiprocessor, where 8 fit without it.
        (32, 128, 16, 2, 3, None),
        (32, 128, 16, 2, 3, 168),
        (64, 128, 16, 4, 3, 168),
        (32, 64, 16, 1, 3, 168),
        (64, 64, 16, 2, 3, 168),
        # 32 sums a thread or fewer: more programs, for problems that would not fill the GPU.
        (32, 128, 16, 4, 3, None),
        (32, 128, 32, 4, 2, None),
        (64, 64, 16, 4, 3, None),
        (32, 64, 16, 2, 3, None),
        (128, 16, 16, 4, 3, None),
    )
)

# A new search starts when one of these arguments changes. Triton adds the dtypes, not the strides.
KEY = [
    "x_strides", "y_strides", "sizes",
    "GROUPS", "K", "C", "R", "S", "STRIDE", "PADDING", "DILATION",
]  # fmt: skip


def search(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, configs: Sequence[triton.Config],
) -> triton.Config:  # fmt: skip
    """Time these configs on these tensors, and return the fastest."""
    # What `@triton.autotune(...)` above the kernel would make, leaving the plain kernel usable.
    kernel = triton.autotune(list(configs), key=KEY)(implicit_gemm_kernel)
    launch_implicit_gemm(x, w, bias, y, problem, config=None, kernel=kernel)
    return kernel.best_config


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """A tile no wider than the layer. Small filters and padding make the gather the costly part."""
    k = problem.K // problem.groups
    along_pixels = problem.S % 8 == 0 and not problem.padded
    if k > 64:
        return gemm_config(32, 128, 16, warps=4, along_pixels=along_pixels)
    if k > 16:
        return gemm_config(64, 64, 16, warps=4, along_pixels=along_pixels)
    return gemm_config(128, 16, 16, warps=4, along_pixels=along_pixels)


def shared(config: triton.Config, problem: Problem) -> int:
    """Bytes of shared memory: each stage holds one block of each operand. Older GPUs need less."""
    blocks = config.kwargs
    return (
        config.num_stages * (blocks["BLOCK_PIXELS"] + blocks["BLOCK_K"]) * blocks["BLOCK_TAPS"] * 4
    )


def counts(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    pixels, k, taps = (config.kwargs[f"BLOCK_{axis}"] for axis in ("PIXELS", "K", "TAPS"))
    sums = pixels * k // (32 * config.num_warps)  # of one thread
    programs = count_programs(problem, pixels, k)
    load, waves = schedule(programs, config, 64 + 2 * sums, shared(config, problem), gpu)
    steps = cdiv(problem.taps, taps)
    gathered = load * steps * pixels * taps
    # A warp's loads follow a row of outputs or a filter row, and pay for each break in that run.
    along_pixels = config.kwargs["ALONG_PIXELS"] != (problem.layout == "channels_last")
    return {
        "call": 1,
        # A wide stride leaves most of the input unread.
        "byte": min(
            problem.least_bytes / gpu.multiprocessors, 32 * gathered + 4 * load * pixels * k
        ),
        "multiply-add": gathered * k,
        "shared word": gathered * k / math.sqrt(sums),  # a thread's tile reuses what it reads
        "gathered word": gathered,
        "masked word": gathered * problem.padded,
        "decoded tap": load * steps * taps * config.num_warps * along_pixels,
        "broken run": gathered * (min(problem.stride[1], 8) - 1 if along_pixels else 1 / problem.S),
        "output": load * pixels * k,
        "step of a wave": waves * steps * taps * sums,  # what a lone program cannot overlap
    }


RUNG = Rung(
    "implicit_gemm",
    "gather the patches inside the matrix product; autotuned",
    "04_implicit_gemm.md",
    launch_implicit_gemm,
    Space(CONFIGS, default, counts=counts, shared=shared),
    (fp32_only,),
    packs_weight=True,
    autotuned=search,
    auto_limits=(sums_at_most(most_roundings),),
    guarded=implicit_gemm_guarded,  # for a GPU that has no other rung for a longer sum
)
