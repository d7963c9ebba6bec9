"""`fft` as `auto` runs it: transform, judge each tile, and sum directly what was found unsafe."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.fallback import OnlyIf
from triton_conv.kernels.common.launching import Varying
from triton_conv.kernels.fft.inverse import write_output
from triton_conv.kernels.fft.launch import conv2d_fft
from triton_conv.kernels.fft.product import multiply, product_kernel
from triton_conv.kernels.gradients.launch_one_pass import DIRECT, weight_gradient_direct
from triton_conv.kernels.gradients.spectral import weight_gradient_fft
from triton_conv.kernels.guard.verdict import QUIET, judge_tiles
from triton_conv.problem import Problem

# A weight's gradient keeps few outputs of its one tile, and a huge value may reach none of them.
# No larger outputs then hide their error, so the limit is the accuracy contract's: 4 * 5e-7.
QUIET_GRADIENT = 1 / 4


@triton.jit
def lower_flags(flags_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """As a test for `OnlyIf` that always holds: the first program does this before its own work."""
    first = 0
    while (tl.program_id(0) == 0) & (first < count):
        index = first + tl.arange(0, 256)
        tl.store(flags_ptr + index, 0, mask=index < count)
        first += 256
    return True


def watched_fft(flags: torch.Tensor, quiet_plane: float) -> Callable[..., None]:
    """`conv2d_fft`, with a verdict after each inverse transform.

    Its first product also lowers the flags: a launch for that alone would cost a small layer 3%.
    """
    first = iter([OnlyIf((flags, Varying(len(flags))), product_kernel, lower_flags)])

    def multiply_after_lowering(*arguments: Any) -> torch.Tensor:
        return multiply(*arguments, kernel=next(first, product_kernel))  # type: ignore[misc]

    def write_and_judge(*arguments: Any) -> None:
        write_output(*arguments)
        judge_tiles(*arguments, flags=flags, quiet_plane=quiet_plane)  # type: ignore[misc]

    return functools.partial(conv2d_fft, multiply=multiply_after_lowering, write=write_and_judge)


def conv2d_fft_guarded(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, config: triton.Config, prepared: Sequence[torch.Tensor] | None = None,
    *, redo: Callable[..., None],  # from redo.py, with its config given
) -> None:  # fmt: skip
    flags = x.new_empty(1 + problem.N, dtype=torch.int32)
    watched_fft(flags, QUIET.value)(x, w, bias, y, problem, config, prepared)
    redo(x, w, bias, y, flags, problem)


def weight_gradient_fft_guarded(
    x: torch.Tensor, dy: torch.Tensor, dw: torch.Tensor, problem: Problem, config: triton.Config
) -> None:
    """The input's channels are this convolution's images. If one is unsafe, all are redone."""
    flags = x.new_empty(1 + problem.C, dtype=torch.int32)
    weight_gradient_fft(x, dy, dw, problem, config, watched_fft(flags, QUIET_GRADIENT))
    weight_gradient_direct(x, dy, dw, problem, DIRECT, flag=flags)
