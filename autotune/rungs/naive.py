"""`naive` has one config: there is nothing in it to tune."""

import triton

from triton_conv.autotune.rung import FP32_TENSORS, Rung, Space, no_groups
from triton_conv.kernels.naive import conv2d_naive

RUNG = Rung(
    "naive",
    "the definition, a block of pixels at a time",
    "01_naive.md",
    conv2d_naive,
    Space.of_one(triton.Config({"BLOCK_PIXELS": 128}, num_warps=4)),
    (no_groups,),
    formats=FP32_TENSORS,
    takes_strides=False,
)
