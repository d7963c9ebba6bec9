"""`winograd` as `auto` runs it: transform, judge each plane, and sum directly what is unsafe.

A tile has too few outputs to be worth a program. So a plane is one channel of 8x8 tiles, and has
the highest of their levels.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.fallback import originals_of
from triton_conv.kernels.common.floats import INFINITY, magnitude
from triton_conv.kernels.common.indices import ravel, unravel
from triton_conv.kernels.common.launching import strides_of
from triton_conv.kernels.guard.verdict import judge_plane, raise_flags
from triton_conv.kernels.winograd.launch import conv2d_winograd
from triton_conv.kernels.winograd.tiling import count_tiles
from triton_conv.problem import Problem, cdiv

PLANE_SIDE = 32  # outputs


@triton.jit(do_not_specialize=["P", "Q", "taps"])
def winograd_verdict_kernel(
    levels_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor,
    originals: tl.tuple, strides: tl.tuple, P: tl.tensor, Q: tl.tensor, taps: tl.tensor,
    K: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    n, plane = unravel(tl.program_id(0), (tl.cdiv(P, SIDE), tl.cdiv(Q, SIDE), K))
    top, left, k = plane[0] * SIDE, plane[1] * SIDE, plane[2]
    i, j = top // 4 + tl.arange(0, SIDE // 4)[:, None], left // 4 + tl.arange(0, SIDE // 4)[None, :]
    tile = ravel(n, (i, j), (tl.cdiv(P, 4), tl.cdiv(Q, 4)))
    levels = tl.load(levels_ptr + tile * K + k, mask=(4 * i < P) & (4 * j < Q), other=0.0)
    level = tl.max(magnitude(levels))

    # Beside an inf or a NaN a plane cannot be judged, and only a part of it was summed directly.
    raise_flags(flags_ptr, n, level >= INFINITY)
    judge_plane(
        y_ptr, bias_ptr, flags_ptr, originals, strides, (n, k, top, left), P, Q, taps,
        level.to(tl.float32, bitcast=True), SIDE, SIDE, 128 // SIDE, SIDE,
    )  # fmt: skip


def count_planes(problem: Problem) -> int:
    return problem.N * cdiv(problem.P, PLANE_SIDE) * cdiv(problem.Q, PLANE_SIDE) * problem.K


def conv2d_winograd_guarded(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config, prepared: Sequence[torch.Tensor] | None = None,
    *, redo: Callable[..., None],  # from redo.py, with its config given
) -> None:  # fmt: skip
    flags = x.new_zeros(1 + problem.N, dtype=torch.int32)
    levels = x.new_empty((count_tiles(problem), problem.K))
    conv2d_winograd(x, w, bias, y, problem, config, prepared, levels)
    winograd_verdict_kernel[(count_planes(problem),)](
        levels, bias, y, flags, originals_of(x, w, problem), strides_of(y),
        problem.P, problem.Q, problem.taps, K=problem.K, SIDE=PLANE_SIDE,
        num_warps=1,  # so no reduction waits at a barrier
        maxnreg=72,
    )  # fmt: skip
    del levels  # its workspace is free for the direct sum
    redo(x, w, bias, y, flags, problem)
