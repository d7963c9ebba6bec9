"""A seeded sample of layers like those of public networks, to fit the cost model and to test it.

A kernel is compiled for a layer's channels and filter, and not for its batch or its image size.
So each layer comes at several sizes, which cost little more to measure than one.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from triton_conv.autotune import fp8
from triton_conv.autotune.gpus import KNOWN
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import PASSES, Problem, describe, in_pass

NARROW = 16, 24, 32, 40, 48, 64, 72, 80, 96, 112, 128, 144, 160, 192
WIDE = 128, 192, 224, 256, 320, 384, 448, 512, 640, 672, 768, 960, 1024, 1152, 1280, 1536, 2048
ANY = *NARROW, *WIDE
UP_TO_512, UP_TO_1024 = (tuple(it for it in ANY if it <= most) for most in (512, 1024))
BATCHES = 1, 1, 2, 4, 8, 16, 32, 64, 128
SIDES = {1: (100, 200_000), 2: (7, 1024), 3: (6, 160)}  # the least and the most, in each rank
# Below this a call is all launch, and above it the float64 reference takes too long.
FEWEST_BYTES, MOST_BYTES, MOST_FLOPS = 2e6, 3e8, 1.5e11
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
TF32, FP32, FP8 = {"precision": "tf32"}, {"precision": "fp32"}, BF16 | {"precision": "fp8"}
FORMATS = BF16, BF16, BF16, FP16, TF32, FP32, FP16, TF32, FP32  # as often as each is to be drawn


class Family(NamedTuple):
    """One kind of layer. Each of its tuples holds the values to draw from."""

    rank: int
    filters: tuple[int, ...]
    inputs: tuple[int, ...] = ANY
    outputs: tuple[int, ...] = ()  # if empty, they are the inputs times one of `growth`
    growth: tuple[float, ...] = (1,)
    strides: tuple[int, ...] = (1,)
    dilations: tuple[int, ...] = (1,)
    group_widths: tuple[int, ...] = (0,)  # input channels of a group; 0 stands for all
    transposed: bool = False
    formats: tuple[dict[str, Any], ...] = FORMATS
    is_last: bool = False  # always channels-last


FAMILIES = {
    "3x3 of a ResNet or a U-Net": Family(2, (3,), growth=(0.5, 1, 1, 2), strides=(1, 1, 1, 2)),
    "expansion or projection": Family(2, (1,), growth=(1 / 6, 0.25, 0.5, 2, 4, 6)),
    "MobileNet, ConvNeXt": Family(2, (3, 3, 5, 7, 9, 13, 27), strides=(1, 1, 2), group_widths=(1,)),
    "vocoder": Family(1, (3, 5, 7, 11), UP_TO_1024, dilations=(1, 1, 3, 5, 9)),
    "3-D U-Net, video decoder": Family(3, (1, 3, 3, 3), UP_TO_512, (), (0.5, 1, 2), (1, 1, 2)),
    "Conformer, Mamba": Family(1, (3, 4, 7, 9, 15, 17, 31, 33), WIDE, group_widths=(1,)),
    "DenseNet, ESRGAN, a head": Family(2, (1, 3, 3), outputs=(3, 4, 16, 32, 48, 85)),
    "stem, patches": Family(
        2, (3, 4, 7, 8, 14), (1, 3, 3, 4, 12), UP_TO_1024, strides=(1, 2, 2, 4)
    ),
    "upsampling": Family(2, (2, 3, 4), UP_TO_1024, (), (0.5, 1), (2,), transposed=True),
    "ResNeXt, RegNet": Family(2, (3,), strides=(1, 1, 2), group_widths=(4, 8, 16, 24, 32, 64)),
    "speech encoder": Family(1, (1, 2, 3, 5), (80, *WIDE), growth=(1, 2), strides=(1, 2)),
    "atrous, Inception": Family(2, (3, 5, 7), UP_TO_1024, growth=(0.5, 1), dilations=(1, 1, 2, 6)),
    "MedNeXt, X3D": Family(3, (3, 5, 7), NARROW, strides=(1, 1, 2), group_widths=(1,)),
    "vocoder's upsampling": Family(1, (4, 8, 16), WIDE, (), (0.5,), (2, 4, 8), transposed=True),
    "3-D upsampling": Family(3, (2, 4), UP_TO_512, (), (0.5,), (2,), transposed=True),
    "image decoder": Family(2, (3,), WIDE[:-2], growth=(0.5, 1, 2), formats=(FP8,)),
    "3-D stem": Family(3, (3, 5, 7), (1, 2, 3, 4), NARROW, strides=(1, 2)),
    "audio filter": Family(1, (101, 251, 513, 1023, 2049), (1, 2, 4), group_widths=(0, 1)),
    "blur, FSRCNN": Family(2, (9, 11, 15, 25, 41), (1, 3, 8, 16, 32), group_widths=(0, 1)),
}

# Compiled models spend most of their time in such layers, so the fit gets more of them.
ROUND = 32, 64, 64, 96, 128, 128, 192, 256, 256, 320, 384, 512, 640, 768, 1024
COMPILED = [
    Family(2, (3,), ROUND, (), (0.5, 1, 1, 2), (1, 1, 1, 2), formats=(BF16,), is_last=True),
    Family(2, (1,), ROUND, (), (0.25, 0.5, 1, 2, 4), formats=(BF16,), is_last=True),
    Family(2, (3, 5), ROUND[:7], ROUND[:7], formats=(BF16,), is_last=True),
]


def layer_of(problem: Problem) -> tuple[int, ...]:
    """Return what all sizes, passes and formats of a layer have in common."""
    channels = sorted((problem.C, problem.K))  # the input's gradient exchanges them
    return *channels, problem.groups, problem.L, problem.R, problem.S, max(problem.stride)


def sample(
    seed: int, sizes: int = 1, avoid: Iterable[Problem] = (),
    families: Iterable[Family] = FAMILIES.values(),
) -> Iterator[list[Problem]]:  # fmt: skip
    """Yield without end one pass of a new layer, in one format and at so many sizes.

    None is a layer of a benchmark suite, or of `avoid`. The families take turns, so that the first
    few layers are a wide sample too.
    """
    draw = random.Random(seed)
    taken = {layer_of(it) for it in itertools.chain(avoid, *SUITES.values())}
    for family in itertools.cycle(families):
        for _ in range(20):  # a small family runs out of new layers
            problems = _draw_layer(draw, family, sizes)
            if problems and layer_of(problems[0]) not in taken:
                taken.add(layer_of(problems[0]))
                yield problems
                break


def _draw_layer(draw: random.Random, family: Family, sizes: int) -> list[Problem]:
    """Draw a layer at so many sizes. The list is empty if the values do not go together."""
    C, R, stride = map(draw.choice, (family.inputs, family.filters, family.strides))
    K = draw.choice(family.outputs or [math.ceil(C * it) for it in family.growth])
    dilation, width = draw.choice(family.dilations), draw.choice(family.group_widths) or C
    is_patches = family.rank == 2 and R % 2 == 0 and not family.transposed
    stride = R if is_patches else stride
    if C % width or stride > max(R, 2) or (K % 8 and K > 16 and not family.outputs):
        return []
    weight_shape = *((C, K) if family.transposed else (K, width)), *[R] * family.rank
    options: dict[str, Any] = draw.choice(family.formats) | {"groups": C // width}
    options["padding"] = (dilation * (R - 1) + 2 - stride) // 2 if stride < R else 0
    options["output_padding"] = 0 if family.transposed else None
    # 16-bit models are mostly channels-last, and fp32 ones mostly not.
    is_last = draw.random() < (0.75 if "dtype" in options else 0.25) or family.is_last
    options["layout"] = "channels_last" if is_last and C > 1 else "nchw"
    pass_ = draw.choice(("forward", *PASSES))

    problems = []
    for _ in range(30 * sizes):
        shape = draw.choice(BATCHES), C, *_draw_size(draw, family.rank, dilation * R)
        layer = describe(shape, weight_shape, stride, dilation=dilation, **options)
        if _is_worth_timing(layer):
            problems.append(in_pass(layer, pass_))
        if len(problems := [*dict.fromkeys(problems)]) == sizes:
            return problems
    return []


def _is_worth_timing(layer: Problem) -> bool:
    if layer.precision == "fp8" and fp8.why_not(layer, layer, KNOWN["H100"], "auto"):
        return False
    return FEWEST_BYTES <= layer.least_bytes <= MOST_BYTES and layer.flops <= MOST_FLOPS


def _draw_size(draw: random.Random, rank: int, least: int) -> list[int]:
    """Draw a size on a logarithmic scale. Most networks keep a large one to a multiple of 8."""
    side = round(math.exp(draw.uniform(*map(math.log, SIDES[rank]))))
    side = max(side - side % 8 if side > 32 and draw.random() < 0.75 else side, least)
    return [max(side // draw.choice((1, 2, 4)), least), side, side] if rank == 3 else [side] * rank
