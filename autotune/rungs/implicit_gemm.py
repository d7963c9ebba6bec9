"""The configs of `implicit_gemm`, their search by `triton.autotune`, and their predicted times."""

import functools
import math
from collections.abc import Sequence

import triton
from torch import Tensor

from triton_conv.autotune.cost_model import per_thread, schedule
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import FP32_TENSORS, Features, Rung, Space, gemm_config, sums_at_most
from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import blocks_of
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.guard.launch import implicit_gemm_guarded
from triton_conv.kernels.implicit_gemm import (
    conv2d_implicit_gemm,
    count_programs,
    implicit_gemm_kernel,
)

gather_config = functools.partial(gemm_config, ALONG_PIXELS=True)
CONFIGS = tuple(
    gather_config(pixels, k, taps, warps=warps, stages=stages, registers=cap, ALONG_PIXELS=along)
    for along in (True, False)
    for pixels, k, taps, warps, stages, cap in (
        # 64 accumulators a thread: the fewest shared-memory reads for each multiply-add. A cap
        # of 168 registers lets 12 warps share an SM, where 8 fit without it.
        (32, 128, 16, 2, 3, None),
        (32, 128, 16, 2, 3, 168),
        (64, 128, 16, 4, 3, 168),
        (32, 64, 16, 1, 3, 168),
        (64, 64, 16, 2, 3, 168),
        # 32 accumulators a thread or fewer: more programs, for problems too small to fill the GPU.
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
    x: Tensor, w: Tensor, out: Output, problem: Problem, configs: Sequence[triton.Config]
) -> triton.Config:
    """Time these configs on these tensors, and return the fastest."""
    # What `@triton.autotune(...)` above the kernel would make, leaving the plain kernel usable.
    kernel = triton.autotune(list(configs), key=KEY)(implicit_gemm_kernel)
    conv2d_implicit_gemm(x, w, out, problem, config=None, kernel=kernel)
    return kernel.best_config


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Take a tile no wider than the layer. Small filters and padding make the gather costly."""
    k = problem.K // problem.groups
    pixels, block_k = (32, 128) if k > 64 else (64, 64) if k > 16 else (128, 16)
    along_pixels = problem.S % 8 == 0 and not problem.padded
    return gemm_config(pixels, block_k, 16, warps=4, ALONG_PIXELS=along_pixels)


def shared(config: triton.Config, problem: Problem) -> int:
    """Count one block of each operand for each stage. Older GPUs need less than that."""
    blocks = blocks_of(config)
    return config.num_stages * (blocks.pixels + blocks.k) * blocks.terms * 4


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    pixels, k, terms = blocks_of(config)
    accumulators = per_thread(pixels * k, config)
    programs = count_programs(problem, pixels, k)
    load, waves = schedule(programs, config, 64 + 2 * accumulators, shared(config, problem), gpu)
    iterations = cdiv(problem.reduction, terms)
    gathered = load * iterations * pixels * terms
    # A warp's loads follow a row of outputs or a filter row, and pay for each break in that run.
    along_pixels = config.kwargs["ALONG_PIXELS"] != (problem.layout == "channels_last")
    breaks = min(problem.stride[1], 8) - 1 if along_pixels else 1 / problem.S
    return {
        "call": 1,
        # A wide stride leaves most of the input unread.
        "byte": min(problem.least_bytes / gpu.sms, 32 * gathered + 4 * load * pixels * k),
        "multiply-add": gathered * k,
        "shared word": gathered * k / math.sqrt(accumulators),  # a thread reuses what it reads
        "gathered word": gathered,
        "masked word": gathered * problem.padded,
        "uncoalesced word": gathered * breaks,
        "output": load * pixels * k,
        "iteration of a wave": waves * iterations * terms * accumulators,  # which nothing overlaps
    }


RUNG = Rung(
    "implicit_gemm",
    "gather the patches inside the matrix product; autotuned",
    "04_implicit_gemm.md",
    conv2d_implicit_gemm,
    Space(CONFIGS, default, features=features, shared=shared),
    formats=FP32_TENSORS,
    packs_weight=True,
    autotuned=search,
    auto_limits=(sums_at_most(lambda problem: problem.format.most_roundings),),
    guarded=implicit_gemm_guarded,  # for a GPU that has no other rung for a longer sum
)
