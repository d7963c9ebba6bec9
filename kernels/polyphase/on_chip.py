"""The same product with no workspace: the Toeplitz matrices are built on the chip.

One warp makes SEGMENTS blocks of a row, each of B outputs. At each step it loads B inputs for each
of them, and a B x B matrix straight from the filter. That costs more loads than a stored matrix
does. But no value shares a scale or a transform with another, so it is right for any data, and the
faster ways fall back on it.
"""

import math

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.fallback import OnlyIf, originals_of
from triton_conv.kernels.common.floats import tf32_halves
from triton_conv.kernels.common.indices import divide, offset_of, unravel, within
from triton_conv.kernels.common.launching import constants, varying
from triton_conv.kernels.common.output import finish_tile, output_of, repeated
from triton_conv.problem import Problem, cdiv

B, SEGMENTS = tl.constexpr(32), tl.constexpr(16)
RUN = tl.constexpr(B.value * SEGMENTS.value)  # outputs that a warp makes at once
REDO_PROGRAMS = 1024  # few enough to start together, since they usually have nothing to do


@triton.jit
def locate_run(index: tl.tensor, runs: tl.tensor, K: tl.tensor) -> tl.tuple:
    """A run's image and channel, and which of that channel's runs it is."""
    plane, run = divide(index, runs)
    n, k = divide(plane, K)
    return n, k, run


@triton.jit
def load_weights(
    originals: tl.tuple, k: tl.tensor, c: tl.tensor, tap: tl.tuple, distance: tl.tensor
) -> tl.tensor:
    """From the row of w[k, c] that `tap` names: the weights this far into a window, or zeros."""
    w_ptr, strides, filter_size, dilation = originals[1], originals[3], originals[6], originals[9]
    LAST: tl.constexpr = len(tap) - 1
    column = distance // dilation[LAST]
    real = (distance % dilation[LAST] == 0) & within(column, filter_size[LAST])
    w_ptr += k.to(tl.int64) * strides[0] + c.to(tl.int64) * strides[1]
    return tl.load(w_ptr + offset_of(tap[:LAST] + (column,), strides), mask=real, other=0.0)


@triton.jit
def add_product(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    """The sum is kept outside the tensor cores, whose rounding drifts over a long filter."""
    if x.dtype == tl.float32:
        x_high, x_low = tf32_halves(x)
        w_high, w_low = tf32_halves(w)
        product = tl.dot(x_high, w_high, tl.dot(x_high, w_low, tl.dot(x_low, w_high)))
    else:
        product = tl.dot(x, w)
    return tl.fma(product, 1.0, acc)


@triton.jit
def sum_run(
    originals: tl.tuple, n: tl.tensor, k: tl.tensor, run: tl.tensor, segments: tl.tuple,
    Q: tl.tensor, C: tl.constexpr, STEPS: tl.constexpr,
    WALK: tl.constexpr,  # the filter's size, with its last axis counted in steps of B inputs
) -> tuple[tl.tensor, tl.tuple]:  # fmt: skip
    """The sums as [RUN, 1], and their pixels."""
    x_ptr, x_strides, size = originals[0], originals[2], originals[4]
    stride, padding, dilation, _, filters = originals[7:12]
    LAST: tl.constexpr = len(segments) - 1
    beyond, segment = unravel(run * SEGMENTS + tl.arange(0, SEGMENTS), segments)  # [SEGMENTS]
    first_q, phase = segment[LAST] * B, tl.arange(0, B)
    x_ptr += n.to(tl.int64) * x_strides[0] + (k // filters * C).to(tl.int64) * x_strides[1]

    acc = tl.zeros((SEGMENTS, B), tl.float32)
    for step in range(STEPS):
        c, tap = unravel(tl.cast(step, tl.int32), WALK)
        inputs, inside = (), (beyond == 0)[:, None]
        for axis in tl.static_range(LAST):
            at = segment[axis][:, None] * stride[axis] - padding[axis] + tap[axis] * dilation[axis]
            inputs, inside = inputs + (at,), inside & within(at, size[axis])

        j = tap[LAST] * B + phase  # inputs, counted from the start of a segment's first window
        inputs += (first_q[:, None] * stride[LAST] - padding[LAST] + j[None, :],)
        inside = inside & within(inputs[LAST], size[LAST])
        if tl.max(inside.to(tl.int32)) != 0:
            x_offsets = c.to(tl.int64) * x_strides[1] + offset_of(inputs, x_strides)
            x = tl.load(x_ptr + x_offsets, mask=inside, other=0.0)  # [SEGMENTS, j]
            distance = j[:, None] - phase[None, :] * stride[LAST]  # [j, i]
            acc = add_product(acc, x, load_weights(originals, k, c, tap, distance))
        else:  # only padding, as at the start of a causal layer. Zero times inf is still NaN
            acc += tl.sum(load_weights(originals, k, c, tap, j).to(tl.float32) * 0.0)

    places = ()
    for axis in tl.static_range(LAST):
        places += (repeated(segment[axis], B),)
    q = repeated(first_q, B) + tl.arange(0, RUN) % B
    pixels = n + tl.zeros_like(q), places + (q,), repeated(beyond == 0, B) & (q < Q)
    return acc.reshape(RUN, 1), pixels


@triton.jit
def on_chip_kernel(
    originals: tl.tuple, wanted_ptr: tl.tensor,  # a flag for each run, or None for all of them
    segments: tl.tuple, runs: tl.tensor, all_runs: tl.tensor, Q: tl.tensor, output: tl.tuple,
    STORE: tl.constexpr, ACTIVATION: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    WALK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    while index < all_runs:
        if True if wanted_ptr is None else tl.load(wanted_ptr + index) != 0:
            n, k, run = locate_run(index, runs, K)
            acc, pixels = sum_run(originals, n, k, run, segments, Q, C, STEPS, WALK)
            finish_tile(acc, pixels, k, 0, 1, 1, output, STORE, ACTIVATION)
        index += tl.num_programs(0)


def segments_of(problem: Problem) -> tuple[int, ...]:
    return *problem.output_shape[2:-1], cdiv(problem.Q, B.value)


def count_runs(problem: Problem) -> int:
    """Of one channel of one image."""
    return cdiv(math.prod(segments_of(problem)), SEGMENTS.value)


def walk_of(problem: Problem) -> tuple[int, ...]:
    span = (B.value - 1) * problem.stride[-1] + problem.reach[-1]
    return *problem.weight_shape[2:-1], cdiv(span, B.value)


def convolve_on_chip(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor,
    problem: Problem, residual: torch.Tensor | None = None,
    flag: torch.Tensor | None = None, wanted: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """With a flag, it runs only if that is raised. `wanted` then narrows it down to some runs."""
    originals, runs, walk = originals_of(x, w, problem), count_runs(problem), walk_of(problem)
    all_runs = problem.N * problem.K * runs
    launch = on_chip_kernel[(all_runs,)]
    if flag is not None:
        launch = OnlyIf(flag, on_chip_kernel)[(min(all_runs, REDO_PROGRAMS),)]
    launch(
        originals, wanted, varying(*segments_of(problem)), *varying(runs, all_runs, problem.Q),
        **output_of(y, bias, residual, problem, originals), K=problem.K, C=w.shape[1],
        WALK=constants(walk), STEPS=w.shape[1] * math.prod(walk), num_warps=1, num_stages=1,
    )  # fmt: skip
