"""Doing again, on a direct rung, the images whose flags are raised.

The launches are made on every call, since the host cannot see the flags. Their programs read the
flags first, and on most data they all end there.
"""

import torch
import triton

from triton_conv.kernels.common.fallback import OnlyIf, only_flagged_images
from triton_conv.kernels.common.folding import fold_rows
from triton_conv.kernels.common.spreading import spread_kernel
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm
from triton_conv.kernels.tensor_core.launch import blocks_for, pieces, split_and_multiply
from triton_conv.kernels.tensor_core.product import tensor_core_kernel
from triton_conv.kernels.tensor_core.split import split_kernel
from triton_conv.problem import Problem, cdiv


def redo_on_tensor_core(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    flags: torch.Tensor, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    """flags[0] is raised if any image's is. Then the whole batch is split, which costs little."""
    w, problem = fold_rows(w, problem, config, OnlyIf(flags, spread_kernel))
    block_pixels, block_k, _ = blocks_for(problem, config)
    programs_a_block = problem.groups * cdiv(problem.K // problem.groups, block_k)
    splitter = OnlyIf(flags, split_kernel)
    for inputs, outputs, piece in pieces(problem, config):
        product = only_flagged_images(
            flags[1:][inputs[0]], tensor_core_kernel,
            piece.P * piece.Q, block_pixels, programs_a_block,
        )  # fmt: skip
        split_and_multiply(
            x[inputs], w, bias, y[outputs], None, piece, config, None, splitter, product
        )


def redo_on_implicit_gemm(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    flags: torch.Tensor, problem: Problem, config: triton.Config,
) -> None:  # fmt: skip
    """The whole batch, for rows so long that `tensor_core` has no room to split one."""
    conv2d_implicit_gemm(x, w, bias, y, problem, config, flag=flags)
