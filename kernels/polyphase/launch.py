"""`polyphase`: a long filter on few channels is a short one on many.

The input's phases are gathered into channels, the filter is spread into Toeplitz matrices, and
another rung runs that inner problem (blocks.py). Two configs do without it and stay on the chip:
the guard's segmented kernel builds the matrices in registers, and signals.py transforms there.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
import triton

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.finish import finish, then_finish
from triton_conv.kernels.common.output import output_of
from triton_conv.kernels.gradients.shares import added_up
from triton_conv.kernels.gradients.split import bias_gradient
from triton_conv.kernels.guard.recompute import recompute
from triton_conv.kernels.guard.weight_gradient import guard_gradient
from triton_conv.kernels.polyphase.blocks import Piece, cut_blocks, output_phases, pieces
from triton_conv.kernels.polyphase.phases import by_image, empty_phases, gather_phases
from triton_conv.kernels.polyphase.signals import convolve_signals
from triton_conv.kernels.polyphase.toeplitz import sum_diagonals, toeplitz_weight

Tensor = torch.Tensor
# For an inner problem, and whether to transform it: a rung's launcher, with its config given.
InnerRung = Callable[[Problem, bool], Callable[..., None]]


def conv_polyphase(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem, config: triton.Config,
    residual: Tensor | None = None, *, inner_rung: InnerRung,
) -> None:  # fmt: skip
    """Write the convolution of images or volumes into `y`."""
    if config.kwargs["ON_CHIP"] and config.kwargs["TRANSFORM"]:
        return then_finish(convolve_signals, x, w, bias, y, problem, residual)
    launch: Callable[..., None] = convolve_on_chip
    if not config.kwargs["ON_CHIP"]:
        launch = functools.partial(by_phases, config=config, inner_rung=inner_rung)
    if problem.phases:  # a strided transposed layer, whose own phases need a second shuffle
        return then_finish(launch, x, w, bias, y, problem, residual)
    launch(x, w, bias, y, problem, residual)


def convolve_on_chip(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem,
    residual: Tensor | None = None,
) -> None:  # fmt: skip
    """With no workspace: each Toeplitz matrix is loaded straight from the filter."""
    recompute(x, w, bias, y, residual, problem, segmented=True)


def by_phases(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, problem: Problem,
    residual: Tensor | None = None, *, config: triton.Config, inner_rung: InnerRung,
) -> None:  # fmt: skip
    blocks, transform = cut_blocks(problem, config), config.kwargs["TRANSFORM"]
    phases, parts = output_phases(blocks), pieces(problem, config)
    inner_w = toeplitz_weight(w, problem, blocks, parts[0].inner)
    end = problem.D + problem.padding_end[0] if transform and problem.rank == 3 else None

    for images, outputs, origin, inner in parts:
        inner_x = gather_phases(
            x[images], inner.input_shape, inner, blocks.inputs, blocks.steps, origin, end
        )
        some_y, some_residual = y[outputs], None if residual is None else residual[outputs]
        launch = inner_rung(inner, transform)
        stored = dataclasses.replace(inner, phases=phases, activation=problem.activation)
        if problem.rank == 2 and not transform:  # a direct rung stores each phase in its place
            launch(inner_x, inner_w, bias, some_y, stored, residual=some_residual)
        else:
            sums = empty_phases(y, inner.output_shape, inner)
            launch(inner_x, inner_w, None, sums, inner)
            output = output_of(some_y, bias, some_residual, stored)
            finish(by_image(sums, len(some_y), problem.rank), 1, output)
            del sums
        del inner_x  # before the next piece asks for its own


def weight_gradient_polyphase(
    x: Tensor, dy: Tensor, dw: Tensor, problem: Problem, config: triton.Config,
    db: Tensor | None = None, *, inner_rung: InnerRung,
) -> None:  # fmt: skip
    """The inner weight's gradient, from the phases of `x` and `dy`, summed along its diagonals."""
    blocks, parts, start = cut_blocks(problem, config), pieces(problem, config), (0,) * problem.rank

    def compute(piece: Piece, inner_dw: Tensor) -> None:
        images, outputs, origin, inner = piece
        inner_x = gather_phases(
            x[images], inner.input_shape, inner, blocks.inputs, blocks.steps, origin
        )
        inner_dy = gather_phases(
            dy[outputs], inner.output_shape, inner, blocks.outputs, blocks.outputs, start
        )
        inner_rung(inner, config.kwargs["TRANSFORM"])(inner_x, inner_dy, inner_dw, inner)

    sum_diagonals(added_up(parts, compute, dw, parts[0].inner.weight_shape), dw, problem, blocks)
    # The zeros that fill the last blocks of `dy` would turn an inf in `x` into a NaN.
    guard_gradient(x, dy, dw, problem)
    bias_gradient(dy, db)
