"""Searching a config space: `triton.autotune` for one kernel, a plain loop for several."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import triton

from triton_conv.autotune import spaces
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm, implicit_gemm_kernel
from triton_conv.problem import Problem

# A new search starts when one of these arguments changes. Triton adds the dtypes, not the strides.
IMPLICIT_GEMM_KEY = [
    "x_strides", "y_strides", "sizes", "GROUPS", "K", "C", "R", "S", "STRIDE", "PADDING", "DILATION"
]  # fmt: skip


@functools.cache
def autotuned_implicit_gemm() -> triton.runtime.Autotuner:
    """What `@triton.autotune(...)` above the kernel would make, leaving the plain kernel usable."""
    configs = list(spaces.IMPLICIT_GEMM.configs)
    return triton.autotune(configs, key=IMPLICIT_GEMM_KEY)(implicit_gemm_kernel)


def search_implicit_gemm(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor, problem: Problem
) -> triton.Config:
    """Time every config on these tensors and return the fastest."""
    kernel = autotuned_implicit_gemm()
    conv2d_implicit_gemm(x, w, bias, y, problem, config=None, kernel=kernel)
    return kernel.best_config


def search_whole_calls(
    call: Callable[[triton.Config], None], configs: Sequence[triton.Config]
) -> triton.Config:
    """For rungs whose config changes several launches, which `triton.autotune` cannot see."""

    def milliseconds(config: triton.Config) -> float:
        try:
            call(config)
        except triton.OutOfResources:
            return math.inf
        graph = torch.cuda.CUDAGraph()  # a replay, or the host's time would hide the differences
        with torch.cuda.graph(graph):
            call(config)
        return triton.testing.do_bench(graph.replay, warmup=5, rep=30, return_mode="median")

    return min(configs, key=milliseconds)
