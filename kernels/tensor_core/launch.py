"""Rung 5: tensor-core speed at fp32 accuracy, from operands split once into fp16 parts.

The same kernel serves fp16, bf16 and `precision="tf32"`, with one part in place of two.

One scale covers an image's group of channels, and one covers an output channel's weights. Values
down to 2**-27 of their peak keep full precision; smaller ones lose it bit by bit.
"""

import functools

import torch
import triton

from triton_conv.kernels.implicit_gemm import BLOCK_SIZES, redo_if_flagged
from triton_conv.kernels.relaunch import launch, options_of
from triton_conv.kernels.tensor_core.product import tensor_core_kernel
from triton_conv.kernels.tensor_core.split import Split, padded_channels, split
from triton_conv.problem import Problem, cdiv

LONGEST_SUM_INSIDE = 2**16  # taps: up to here the tensor core's drift is small beside 11 bits
MOST_PIXELS = 2**30  # of one launch, which counts them in 32 bits


def has_two_parts(problem: Problem) -> bool:
    """TF32 needs only the high part: fp16 has its 11 significant bits, at twice its speed."""
    return problem.number_format == "fp32"


def row_bytes(problem: Problem) -> int:
    """Workspace for one row of one image."""
    channels = problem.groups * padded_channels(problem.C // problem.groups)
    return problem.W * channels * (4 if has_two_parts(problem) else 2)


@functools.lru_cache
def chunk_size(problem: Problem) -> tuple[int, int]:
    """How many whole images fit the workspace; if none does, how many output rows of one."""
    peak_bytes = 4 * (1 + 2 * problem.N * problem.groups)
    room = max(problem.workspace_bytes - peak_bytes, 0) // row_bytes(problem)  # in input rows
    room = min(room, MOST_PIXELS // problem.W)
    images = min(room // problem.H, MOST_PIXELS // (problem.P * problem.Q))
    if images:
        return images, problem.P
    rows = problem.P if room >= problem.H else (room - problem.reach[0]) // problem.stride[0] + 1
    return 0, min(rows, MOST_PIXELS // problem.Q)


def split_weight(w: torch.Tensor, problem: Problem, config: triton.Config) -> Split:
    return split(w, 1, has_two_parts(problem))


def conv2d_tensor_core(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config,
    prepared: Split | None = None,
) -> None:
    """Write the convolution into `y`. `prepared` is the result of `split_weight`."""
    groups, K, two_parts = problem.groups, problem.K // problem.groups, has_two_parts(problem)
    blocks = BLOCK_SIZES(config.kwargs)
    w_split = prepared or split_weight(w, problem, config)
    flag = peaks = None
    if problem.dtype == torch.float32:  # one launch clears the flag and the peaks behind it
        flag = x.new_zeros(1 + problem.N * groups, dtype=torch.int32)
        peaks = flag[1:]

    def run(x: torch.Tensor, y: torch.Tensor, peaks: torch.Tensor | None, top_padding: int) -> None:
        (N, _, H, W), (_, _, P, Q) = x.shape, y.shape
        launch(
            tensor_core_kernel, cdiv(N * P * Q, blocks[0]) * groups * cdiv(K, blocks[1]),
            (*split(x, groups, two_parts, peaks), *w_split, bias, y, flag),
            y.stride(), (N, H, W, P, Q), top_padding,
            groups, K, padded_channels(problem.C // groups), problem.R, problem.S,
            problem.stride, problem.padding[1], problem.dilation, problem.padded,
            two_parts, two_parts or problem.taps > LONGEST_SUM_INSIDE,
            *blocks, **options_of(config),
        )  # fmt: skip

    images, rows = chunk_size(problem)
    if images >= problem.N:
        run(x, y, peaks, problem.padding[0])
    else:
        images = max(images, 1)
        for n in range(0, problem.N, images):
            for p in range(0, problem.P, rows):
                # The input rows under this band; at least one, even if it lies in the padding.
                top = p * problem.stride[0] - problem.padding[0]
                end = top + (rows - 1) * problem.stride[0] + problem.reach[0]
                start = min(max(top, 0), problem.H - 1)
                band = x[n : n + images, :, start : max(end, start + 1)]
                run(band, y[n : n + images, :, p : p + rows], None, start - top)

    if flag is not None:
        redo_if_flagged(x, w, bias, y, problem, flag)
