"""Configs for the weight's gradient. They follow rules of thumb; the tuner does not search them.

PROGRAMS is how many programs to aim for, and so sets the number of shares.
"""

import dataclasses

import triton

from triton_conv.autotune import choice, spaces
from triton_conv.autotune.hardware import Gpu
from triton_conv.kernels.gradients.window import MOST_SUMS
from triton_conv.kernels.tensor_core.launch import has_two_parts
from triton_conv.problem import Problem, next_power_of_2

LEAST_FLOPS = 2e8  # under this, splitting takes longer to launch than the direct sum takes to run


def tensor_core(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Each takes at most 96 KiB of shared memory, so two fit a multiprocessor of the H100."""
    K, two_parts = problem.K // problem.groups, has_two_parts(problem)
    block_k = min(max(next_power_of_2(K), 16), 64 if two_parts else 128)
    blocks = {
        "BLOCK_PIXELS": 32 if two_parts else 64,
        "BLOCK_K": block_k,
        "BLOCK_TAPS": 128 if problem.taps > 64 else 64,
        "PROGRAMS": 2 * (gpu.multiprocessors if gpu else 2),
    }
    return triton.Config(blocks, num_warps=4, num_stages=3 if block_k == 128 else 4)


def depthwise(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """A program ends with a sum over its lanes for each tap, so a small filter wants few."""
    each = 4 if problem.taps <= MOST_SUMS else 16
    blocks = {
        "BLOCK_ROWS": 16 if problem.P > 16 else 8,
        "PROGRAMS": each * (gpu.multiprocessors if gpu else 2),
    }
    return triton.Config(blocks, num_warps=4, num_stages=1)


def fft(swapped: Problem, T: int, gpu: Gpu | None) -> triton.Config:
    """The best of the `fft` rung's configs with this tile size."""
    configs = tuple(config for config in spaces.FFT.configs if config.kwargs["T"] == T)
    if not gpu:
        return spaces.fft_config_for_tile(swapped, T)
    return choice.predict("fft", dataclasses.replace(spaces.FFT, configs=configs), swapped, gpu)[1]
