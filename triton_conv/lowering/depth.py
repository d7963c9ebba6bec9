"""3-D as 2-D: each layer of the output is an image, and the filter's L layers become channels.

The input is [N, C, D, H, W], the weight [K, C, L, R, S], the output [N, K, Z, P, Q]. It is im2col
along the depth alone: the input is copied L times, in chunks that take half the workspace.
"""

import torch

from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Problem, Refusal, cdiv, derived


def flattened(problem: Problem, images: int) -> Problem:
    """Return the 2-D problem of a chunk that holds this many layers of output."""
    stride, (before, after), dilation, groups = problem.geometry
    return derived(
        problem,
        (images, problem.L * problem.C, problem.H, problem.W),
        (problem.K, problem.L * problem.C // groups, problem.R, problem.S),
        Geometry(stride[1:], Padding(before[1:], after[1:]), dilation[1:], groups),
        layout="channels_last" if problem.layout == "channels_last" else "nchw",
        workspace_bytes=problem.workspace_bytes // 2,
    )


def fold(w: torch.Tensor) -> torch.Tensor:
    """[K, C, L, R, S] -> [K, L * C, R, S]."""
    return w.transpose(1, 2).flatten(1, 2)


def chunk_size(problem: Problem) -> tuple[int, int]:
    """Return a chunk's images and layers of output: whole images if one fits, or else layers."""
    N, K, Z, P, Q = problem.output_shape
    elements = problem.L * problem.C * problem.H * problem.W + K * P * Q
    room = problem.workspace_bytes // 2 // (elements * problem.dtype.itemsize)
    if N and not room:
        raise Refusal(
            f"one layer of this volume needs {2 * elements * problem.dtype.itemsize} bytes, "
            "more than TRITON_CONV_WORKSPACE_MB allows"
        )
    return min(max(room // Z, 1), N), min(room, Z)


def chunks(problem: Problem) -> list[tuple[slice, slice]]:
    (images, layers), Z = chunk_size(problem), problem.output_shape[2]
    return [
        (slice(n, n + images), slice(z, min(z + layers, Z)))
        for n in range(0, problem.N, images)
        for z in range(0, Z, layers)
    ]


def stack(x: torch.Tensor, layers: slice, problem: Problem) -> torch.Tensor:
    """Return [N * layers, groups * L * C, H, W]: for each output layer, the L that it reads."""
    (N, channels, D, H, W), count, geometry = x.shape, layers.stop - layers.start, problem.geometry
    if problem.layout == "channels_last":
        stacked = x.new_empty((N * count, H, W, problem.L * channels)).movedim(-1, 1)
    else:
        stacked = x.new_empty((N * count, problem.L * channels, H, W))
    targets = stacked.unflatten(1, (geometry.groups, problem.L, -1)).unflatten(0, (N, count))
    source = x.transpose(1, 2).unflatten(2, (geometry.groups, -1))  # [N, D, groups, C, H, W]

    stride = geometry.stride[0]
    for tap, target in enumerate(targets.unbind(3)):
        start = layers.start * stride + tap * geometry.dilation[0] - geometry.padding.before[0]
        first = min(max(cdiv(-start, stride), 0), count)  # those before and after read padding
        end = min(max(cdiv(D - start, stride), first), count)
        target[:, :first].zero_()
        target[:, first:end].copy_(source[:, start + first * stride :: stride][:, : end - first])
        target[:, end:].zero_()
    return stacked
