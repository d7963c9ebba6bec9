"""The `zoo` suite: layers that were not chosen with these kernels in mind.

`kb1-N` has the shapes of problem N in level 1 of KernelBench (Ouyang et al., 2025, MIT licence,
github.com/ScalingIntelligence/KernelBench), with the batch cut to about 0.6 GB. The others are
layers of well-known networks. A layer with an `output_padding`, even of 0, is transposed.

No layer has a bias. Eager torch adds one in a pass of its own, which would flatter a fused kernel.
"""

from triton_conv.core.problem import Problem, describe

ZOO = {
    "kb1-50": describe((256, 3, 224, 224), (96, 3, 11, 11), stride=4, padding=2),
    "kb1-54": describe((8, 3, 64, 64, 64), (64, 3, 3, 3, 3)),
    "kb1-55": describe((1, 64, 512, 1024), (128, 64, 3, 3)),
    "kb1-56": describe((5, 64, 512, 256), (128, 64, 5, 7)),
    "kb1-57": describe((1, 64, 1024, 1024), (64, 64, 3, 3), output_padding=0),
    "kb1-58": describe((16, 32, 16, 32, 64), (32, 16, 3, 5, 7), output_padding=0),
    "kb1-59": describe((3, 3, 256, 256, 10), (64, 3, 3, 3, 1)),
    "kb1-60": describe((8, 3, 64, 64, 64), (64, 3, 3, 5, 7)),
    "kb1-61": describe((5, 48, 64, 64, 64), (48, 48, 3, 3, 3), output_padding=0),
    "kb1-62": describe((5, 32, 512, 512), (64, 32, 5, 9)),
    "kb1-63": describe((1, 16, 1024, 1024), (128, 16, 3, 3)),
    "kb1-64": describe((8, 128, 65536), (128, 128, 3), output_padding=0),
    "kb1-65": describe((4, 64, 512, 512), (64, 64, 3, 7), output_padding=0),
    "kb1-66": describe((8, 3, 16, 128, 128), (64, 3, 3, 5, 7)),
    "kb1-67": describe((5, 64, 131072), (128, 64, 3)),
    "kb1-68": describe((5, 32, 64, 64, 64), (32, 64, 3, 5, 5), output_padding=0),
    "kb1-69": describe((23, 64, 128, 256), (64, 128, 3, 5), output_padding=0),
    "kb1-70": describe((2, 48, 96, 96, 96), (48, 24, 3, 3, 3), output_padding=0),
    "kb1-71": describe((4, 32, 512, 1024), (32, 32, 3, 3), output_padding=0),
    "kb1-72": describe(
        (8, 32, 12, 24, 48),
        (32, 8, 3, 5, 7),
        stride=2,
        padding=(1, 2, 3),
        groups=4,
        output_padding=1,
    ),
    "kb1-73": describe(
        (1, 32, 32, 64, 128), (32, 32, 3, 3, 3), stride=2, padding=1, output_padding=0
    ),
    "kb1-74": describe((11, 32, 131072), (32, 64, 5), dilation=3, output_padding=0),
    "kb1-75": describe(
        (11, 32, 128, 256),
        (32, 16, 3, 5),
        stride=(2, 3),
        padding=(1, 2),
        dilation=(2, 1),
        groups=4,
        output_padding=0,
    ),
    "kb1-76": describe((2, 64, 524280), (128, 64, 3), stride=3, dilation=4),
    "kb1-77": describe(
        (16, 32, 16, 32, 32), (32, 64, 3, 3, 3), stride=2, padding=1, dilation=2, output_padding=0
    ),
    "kb1-78": describe((4, 32, 512, 1024), (32, 32, 3, 7), padding=(1, 3), output_padding=0),
    "kb1-79": describe(
        (7, 32, 131072), (32, 64, 3), stride=2, padding=1, dilation=2, output_padding=0
    ),
    "kb1-80": describe((5, 32, 512, 512), (64, 32, 5, 9), padding=(2, 4), dilation=(2, 3)),
    "kb1-81": describe(
        (11, 32, 64, 128), (32, 64, 3, 3), stride=5, padding=1, dilation=2, output_padding=0
    ),
    "kb1-82": describe((4, 64, 512, 512), (64, 1, 3, 3), groups=64),
    "kb1-83": describe((35, 8, 512, 512), (8, 1, 3, 1), groups=8),
    "kb1-84": describe((4, 128, 256, 512), (128, 1, 3, 3), groups=128),
    "kb1-85": describe((17, 128, 128, 256), (128, 1, 3, 7), groups=128),
    "kb1-86": describe((4, 64, 512, 512), (64, 1, 3, 3), padding=1, groups=64),
    "kb1-87": describe((1, 64, 1024, 1024), (128, 64, 1, 1)),
    "resnet-1x1-in": describe((64, 256, 56, 56), (64, 256, 1, 1)),
    "resnet-1x1-out": describe((64, 256, 14, 14), (1024, 256, 1, 1)),
    "resnet-3x3-s2": describe((64, 128, 56, 56), (128, 128, 3, 3), stride=2, padding=1),
    "resnet-3x3-7": describe((64, 512, 7, 7), (512, 512, 3, 3), padding=1),
    "resnext": describe((64, 256, 28, 28), (256, 8, 3, 3), padding=1, groups=32),
    "mobilenet-dw-s2": describe((64, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96),
    "vit-patch": describe((64, 3, 224, 224), (768, 3, 16, 16), stride=16),
    "vae-512": describe((2, 512, 128, 128), (512, 512, 3, 3), padding=1),
    "vae-128": describe((2, 128, 512, 512), (128, 128, 3, 3), padding=1),
    "unet-1280": describe((2, 1280, 32, 32), (1280, 1280, 3, 3), padding=1),
    "wan-3d": describe((1, 96, 6, 240, 416), (96, 96, 3, 3, 3), padding=(0, 1, 1)),
    "nnunet-3d": describe((2, 32, 64, 128, 128), (32, 32, 3, 3, 3), padding=1),
    "mednext-dw3d": describe((2, 64, 48, 48, 48), (64, 1, 5, 5, 5), padding=2, groups=64),
    "whisper": describe((16, 768, 3000), (768, 768, 3), stride=2, padding=1),
    "mamba": describe((8, 2048, 2048), (2048, 1, 4), padding=3, groups=2048),
    "hifigan-up": describe((16, 512, 256), (512, 256, 16), stride=8, padding=4, output_padding=0),
}
NETWORKS = tuple(name for name in ZOO if not name.startswith("kb1-"))


def name_of(problem: Problem) -> str | None:
    """Return the name of the layer with these shapes and options, in any format and layout."""
    words = problem.key.split()[:-2]
    return next((name for name, it in ZOO.items() if it.key.split()[:-2] == words), None)
