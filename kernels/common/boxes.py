"""Cutting a batch into *boxes* of pixels: a few images by a few rows by a few columns."""

import functools
import itertools
import math
from collections.abc import Sequence

from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import Problem, cdiv, next_power_of_2

LARGE_LAYER = 2**18  # output pixels


def count_boxes(problem: Problem, box: Sequence[int]) -> list[int]:
    return [*map(cdiv, (problem.N, *problem.output_shape[2:]), box)]


@functools.lru_cache(4096)
def best_box(size: Sizes, stride: Sizes, pixels: int, layout: str) -> tuple[int, ...]:
    """Return the box of so many pixels that hangs least over an output of this (N, *size).

    Its sides are powers of two. Each box is a kernel to compile, so one that comes later in the
    order below must save 8% to be taken. In a large layer 1% will do, since TMA fills what hangs
    over more slowly than it loads. An output that is stored row by row wants at least 8 pixels of a
    row, which fill a 32-byte sector. A box is flat along an outer axis that has a stride.
    """
    narrowest = 1 if layout == "channels_last" else min(next_power_of_2(size[-1]), 8)
    widths = [it for it in (32, 16, 8, 64, 128, 256, 4, 2, 1) if narrowest <= it <= pixels]
    sides = ([2**i for i in range(8, -1, -1)] if step == 1 else [1] for step in stride[-2::-1])
    boxes = [
        (pixels // math.prod(rest), *reversed(rest))
        for rest in itertools.product(widths, *sides)
        if math.prod(rest) <= pixels
    ]
    counts = [math.prod(map(cdiv, size, box)) for box in boxes]
    most = min(counts) * (1.01 if math.prod(size) >= LARGE_LAYER else 1.08)
    return next(box for box, count in zip(boxes, counts, strict=True) if count <= most)


def cut_box(box: Sizes, pieces: int) -> tuple[Sizes, list[Sizes]]:
    """Cut a box into smaller ones, between its pixels. Return their size, and their corners."""
    piece = []
    for side in box:
        piece.append(max(side // pieces, 1))
        pieces = max(pieces // side, 1)
    corners = itertools.product(
        *(range(0, side, step) for side, step in zip(box, piece, strict=True))
    )
    return tuple(piece), [*corners]
