"""The two configs of `tiled`. A narrow layer takes the first, for its extra programs."""

import triton

from triton_conv.autotune.rung import FP32_TENSORS, Rung, Space, no_groups
from triton_conv.kernels.tiled import conv2d_tiled

# Told how many registers it may take, the assembler spends them on starting loads early.
CONFIGS = (
    triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 8, "UNROLL": 16}, num_warps=1, maxnreg=128),
    triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 16, "UNROLL": 16}, num_warps=1, maxnreg=168),
)

RUNG = Rung(
    "tiled",
    "use each loaded pixel for several output channels",
    "02_tiled.md",
    conv2d_tiled,
    Space(CONFIGS, lambda problem, gpu: CONFIGS[problem.K > 64]),
    (no_groups,),
    formats=FP32_TENSORS,
    takes_strides=False,
    packs_weight=True,
)
