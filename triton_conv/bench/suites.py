"""The named sets of shapes."""

from typing import Any

import torch

from triton_conv.bench import leaderboard
from triton_conv.bench.zoo import NETWORKS, ZOO
from triton_conv.core.problem import Problem, describe

RANKED = leaderboard.RANKED

LONG = {
    "fir-4097": describe((4, 1, 2**20), (1, 1, 4097), padding=2048),  # an audio filter
    "psf-63": describe((1, 1, 2048, 2048), (1, 1, 63, 63), padding=31),  # point spread functions
    "psf-201": describe((1, 1, 2048, 2048), (1, 1, 201, 201), padding=100),
    "hyena": describe((4, 256, 8191), (256, 1, 4096), groups=256),  # a long-convolution model's
    "psf-3d": describe((1, 1, 96, 192, 192), (1, 1, 21, 21, 21), padding=10),
    "fir-4097-x10": describe((4, 1, 10 * 2**20), (1, 1, 4097), padding=2048),
}

SUITES: dict[str, tuple[Problem, ...]] = {
    "smoke": (
        describe((1, 4, 12, 12), (4, 4, 4, 4)),
        describe((2, 3, 17, 14), (5, 3, 3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
    ),
    "board": leaderboard.BENCHMARKS,
    "ranked": (RANKED,),
    "batch": (RANKED, leaderboard.task(256, 32, 128, 10)),
    "cnn": (
        describe((32, 64, 56, 56), (64, 64, 3, 3), padding=1),
        describe((32, 256, 14, 14), (256, 256, 3, 3), padding=1),
        describe((32, 256, 56, 56), (64, 256, 1, 1)),
        describe((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        describe((2, 320, 64, 64), (320, 320, 3, 3), padding=1),
        describe((32, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
        describe((32, 128, 56, 56), (128, 1, 31, 31), padding=15, groups=128),
    ),
    "depthwise": (
        describe((32, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96),
        describe((32, 384, 14, 14), (384, 1, 7, 7), padding=3, groups=384),
        *(
            describe((32, 128, 56, 56), (128, 1, R, R), padding=R // 2, groups=128)
            for R in (3, 7, 13, 21, 31)
        ),
    ),
    "map": tuple(
        describe((4, C, 96, 96), (C, C, R, R), padding=R // 2)
        for R in (1, 3, 5, 9, 17)
        for C in (4, 16, 64, 256)
    ),
    "layers": (
        describe((16, 128, 8192), (128, 128, 7), padding=9, dilation=3),  # a vocoder's
        describe((2, 64, 48, 48, 48), (64, 64, 3, 3, 3), padding=1),  # a 3-D U-Net's
        describe((64, 256, 16, 16), (256, 128, 4, 4), 2, 1, output_padding=0),  # a GAN's
    ),
    "zoo": tuple(ZOO.values()),
    "networks": tuple(ZOO[name] for name in NETWORKS),
    "vae": (ZOO["vae-512"], ZOO["vae-128"]),
    "winograd": (
        ZOO["vae-512"],
        ZOO["unet-1280"],
        describe((2, 256, 256, 256), (256, 256, 3, 3), padding=1),
        ZOO["vae-128"],
    ),
    "long": tuple(LONG.values()),
}


# The number formats in which layers are published, as changes to a problem.
FORMATS_OF_LAYERS: tuple[dict[str, Any], ...] = (
    {},
    {"precision": "tf32"},
    {"dtype": torch.bfloat16, "layout": "channels_last"},
)
