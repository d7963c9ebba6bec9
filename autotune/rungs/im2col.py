"""The config, the limit and the cost of `im2col`."""

import triton

from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import FP32_TENSORS, Rung, Space, no_groups, over_workspace
from triton_conv.core.problem import Cost, Problem
from triton_conv.kernels.im2col import conv2d_im2col, pixels_per_chunk


def one_patch_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    return None if pixels_per_chunk(problem) else over_workspace(4 * problem.reduction, "one patch")


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    patch_bytes = problem.pixels * problem.reduction * problem.dtype.itemsize
    return Cost(problem.flops, problem.least_bytes + 2 * patch_bytes)  # written, then read


RUNG = Rung(
    "im2col",
    "write the patches out, then multiply matrices",
    "03_im2col.md",
    conv2d_im2col,
    Space.of_one(triton.Config({"BLOCK_PIXELS": 32, "BLOCK_K": 64, "BLOCK_TAPS": 32}, num_warps=2)),
    (no_groups, one_patch_fits),
    cost,
    formats=FP32_TENSORS,
    takes_strides=False,
    packs_weight=True,
)
