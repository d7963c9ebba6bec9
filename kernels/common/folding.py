"""Filling a tile that is wider than the layer with further rows of the output.

An implicit GEMM fetches each input once for every tap that reads it. With few output channels, too
little arithmetic comes of each fetch, and the L2 cache sets the pace. F adjacent output rows share
most of their inputs. So they can be one row with F times the channels, made by a filter that is
F - 1 rows taller and moves F rows at a time. Each of its filters is the old one, shifted down and
filled with zeros. For R = 3 and F = 4, that fetches 6 rows in place of 12.
"""

import dataclasses

import torch
import triton

from triton_conv.core.problem import Phases, Problem
from triton_conv.kernels.common.spreading import spread

NARROWEST_TILE, FEWEST_INPUTS, MOST_ROWS = 64, 16, 8


def folded(problem: Problem, config: triton.Config) -> Problem:
    """The same problem if nothing is gained. It depends on the layer, not on the input's size."""
    K, block_k, size = problem.K // problem.groups, config.kwargs["BLOCK_K"], problem.weight_shape
    rows = min(block_k // K, MOST_ROWS)
    # Of a volume's two outer axes, the one along which the filter is longer.
    axes = [it for it in range(problem.rank - 1) if problem.stride[it] == problem.dilation[it] == 1]
    axis = max(axes, key=lambda it: size[2 + it], default=None)
    if (
        axis is None or min(rows, size[2 + axis]) < 2 or block_k < NARROWEST_TILE
        or size[1] < FEWEST_INPUTS or problem.filled or problem.phases or problem.flipped
    ):  # fmt: skip
        return problem

    def along_axis(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *values[:axis], value, *values[axis + 1 :]

    ones, extra = (1,) * problem.rank, -problem.output_shape[2 + axis] % rows
    counts, taller = along_axis(ones, rows), size[2 + axis] + rows - 1
    return dataclasses.replace(
        problem, K=problem.K * rows, stride=along_axis(problem.stride, rows),
        padding_end=along_axis(problem.padding_end, problem.padding_end[axis] + extra),
        R=taller if axis == problem.rank - 2 else problem.R,
        L=taller if axis == problem.rank - 3 else problem.L,
        filled=True, phases=Phases(counts, counts, ones, (0,) * problem.rank, K, 1),
    )  # fmt: skip


def fold_rows(
    w: torch.Tensor, problem: Problem, config: triton.Config
) -> tuple[torch.Tensor, Problem]:
    """The weight and the problem that the product gets."""
    wide = folded(problem, config)
    return (w, problem) if wide is problem else (spread(w, problem, wide), wide)
