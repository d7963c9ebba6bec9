"""How a layer is cut into blocks, and the short layer on many channels that they form.

Along one axis, cut the output into blocks of B. The position within a block is its *phase*, and
each phase becomes a channel. With a stride of 1, output phase i of block m is

    y[m * B + i] = sum over r and j of  w[r * B + j - i] * x[(m + r) * B + j - padding]

That is a convolution over the blocks, with input channels j and about 1 / B as many taps r. We call
it the *inner* problem. A volume's blocks of layers overlap, so that each needs only one tap along
the depth. They are then the inner problem's images, and that problem is always 2-D.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch
import triton

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Phases, Problem, cdiv, describe

AXES = "BLOCK_LAYERS", "BLOCK_ROWS", "BLOCK_COLUMNS"
MOST_PIECE_BYTES = 2**31  # so that a piece's pixels can be counted in 32 bits
MOST_TOGETHER = 8  # phases of a row that one store takes: in fp32 they fill a sector


class PhaseBlocks(NamedTuple):
    """Each field has an entry for each axis of an image."""

    outputs: Sizes  # phases of a block of the output
    inputs: Sizes  # phases of a block of the input
    steps: Sizes  # from one block of the input to the next
    taps: Sizes  # of the inner filter


class Piece(NamedTuple):
    """As much of the work as fits the workspace."""

    images: slice
    outputs: tuple[slice, ...]
    origin: Sizes  # where in the input its first window starts
    inner: Problem


def cut_blocks(problem: Problem, config: triton.Config) -> PhaseBlocks:
    axes = []
    for axis, name in enumerate(AXES[-problem.rank :]):
        B, stride = config.kwargs[name], problem.stride[axis]
        span = (B - 1) * stride + problem.reach[axis]  # the inputs under one block of outputs
        inputs = span if name == "BLOCK_LAYERS" else B * stride
        axes.append((B, inputs, B * stride, cdiv(span, inputs)))
    return PhaseBlocks(*zip(*axes, strict=True))


def count_blocks(size: Sizes, blocks: PhaseBlocks) -> Sizes:
    """Return the input's blocks along each axis, for an output of this size."""
    outputs = map(cdiv, size, blocks.outputs)
    return tuple(count + taps - 1 for count, taps in zip(outputs, blocks.taps, strict=True))


def inner_problem(problem: Problem, config: triton.Config, piece: Sizes) -> Problem:
    """Return it for a piece (N, *size) of the output. `fft` takes only fp32, and reads rows."""
    blocks, transform = cut_blocks(problem, config), config.kwargs["TRANSFORM"]
    *layers, H, W = count_blocks(piece[1:], blocks)
    C, K = problem.C * math.prod(blocks.inputs), problem.K * math.prod(blocks.outputs)
    inner = describe(
        (piece[0] * math.prod(layers), C, H, W), (K, C // problem.groups, *blocks.taps[-2:]),
        groups=problem.groups, dtype=torch.float32 if transform else problem.dtype,
        precision=problem.precision, layout="nchw" if transform else "channels_last",
        workspace_bytes=problem.workspace_bytes // 2, pass_=problem.pass_,
    )  # fmt: skip
    return dataclasses.replace(inner, filled=problem.pass_ == "forward")


def output_phases(blocks: PhaseBlocks) -> Phases:
    """Say where the inner problem's channels go in the output, as for a transposed layer."""
    rank, together = len(blocks.outputs), min(blocks.outputs[-1], MOST_TOGETHER)
    return Phases(blocks.outputs, blocks.outputs, (1,) * rank, (0,) * rank, 1, together)


def shuffled_bytes(inner: Problem) -> int:
    return (math.prod(inner.input_shape) + math.prod(inner.output_shape)) * inner.dtype.itemsize


def piece_size(problem: Problem, config: triton.Config) -> Sizes | None:
    """Return the (N, *size) of output whose phases fit a quarter of the workspace, or None.

    The inner weight gets another quarter, and the inner rung gets half.
    """
    block = 1, *cut_blocks(problem, config).outputs
    counts = [*map(cdiv, (max(problem.N, 1), *problem.output_shape[2:]), block)]
    room = min(problem.workspace_bytes // 4, MOST_PIECE_BYTES)
    while True:
        piece = tuple(map(int.__mul__, counts, block))
        if shuffled_bytes(inner_problem(problem, config, piece)) <= room:
            return piece
        if max(counts) == 1:
            return None
        axis = 0 if counts[0] > 1 else counts.index(max(counts))  # images have no overlap to repeat
        counts[axis] = cdiv(counts[axis], 2)


def pieces(problem: Problem, config: triton.Config) -> list[Piece]:
    size, whole = piece_size(problem, config), (problem.N, *problem.output_shape[2:])
    assert size
    found = []
    for corner in itertools.product(*map(range, itertools.repeat(0), whole, size)):
        own = tuple(min(n, end - at) for at, n, end in zip(corner, size, whole, strict=True))
        images, *spans = (slice(at, at + n) for at, n in zip(corner, own, strict=True))
        starts = zip(corner[1:], problem.stride, problem.padding, strict=True)
        origin = tuple(at * stride - padding for at, stride, padding in starts)
        outputs = images, slice(None), *spans
        found.append(Piece(images, outputs, origin, inner_problem(problem, config, own)))
    return found
