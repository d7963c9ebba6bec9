"""Finishing a tile of sums and storing it, for every rung that ends with [pixels, channels].

    y = activation(sums + bias + residual)

The channels of a transposed layer are also its phases (lowering/transposed.py), and each goes
straight to its place in y.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.activations import in_triton
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.epilogue import add_and_activate, add_bias
from triton_conv.kernels.common.indices import divide, offset_of, times, unravel, within
from triton_conv.kernels.common.launching import constants, in_units, varying
from triton_conv.kernels.common.layout import FIRST_AXIS_WINS

Tensor = torch.Tensor
# Of the block that is stored. Threads are spread along it, unless the channels are adjacent.
PIXEL_AXIS = tl.constexpr(0 if FIRST_AXIS_WINS.value else 1)


class Store(NamedTuple):
    """What is known of the output at compile time."""

    multiples: tuple[int, ...]  # of its strides
    phases: tuple[int, ...] = ()  # as in `Phases`, less those that go together; so are the rest
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    K: int = 0
    together: int = 1


def output_of(
    y: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    problem: Problem | None = None, run: int = 1,
) -> dict[str, Any]:  # fmt: skip
    """Three arguments of a kernel. With no `problem`, y receives the sums as they are.

    `run` pixels at a time are known to be adjacent and aligned.
    """
    phases, activation = (problem.phases, problem.activation) if problem else (None, None)
    strides, multiples = in_units(y, run)
    store, bounds = Store(constants(multiples)), None
    if phases:
        apart = constants((*phases.counts[:-1], phases.counts[-1] // phases.together))
        store = Store(
            store.multiples, apart, phases.stride, phases.dilation, phases.K, phases.together
        )
        bounds = varying(*phases.offsets), varying(*y.shape[2:])
    # Inside a loop, Triton 3.6 loses the constants of nested tuples unless a constant follows them.
    output = y, bias, residual, strides, bounds, None
    return {"output": output, "STORE": store, "ACTIVATION": in_triton(activation)}


@triton.jit
def repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return values[:, None].broadcast_to(values.numel, TIMES).reshape(values.numel * TIMES)


@triton.jit
def store_at(
    acc: tl.tensor, of_pixel: tl.tensor, of_channel: tl.tensor, mask: tl.tensor,
    k: tl.tensor, k_exists: tl.tensor, output: tl.tuple, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """`acc` and `mask` are [PIXELS, K]. An element's offset is its pixel's plus its channel's."""
    y_ptr, bias_ptr, residual_ptr = output[0], output[1], output[2]
    acc = add_bias(acc, bias_ptr, k[None, :], k_exists[None, :])
    if PIXEL_AXIS == 0:
        offsets = of_pixel[:, None] + of_channel[None, :]
    else:
        acc, mask, offsets = acc.T, mask.T, of_pixel[None, :] + of_channel[:, None]
    acc = add_and_activate(acc, residual_ptr, offsets, mask, ACTIVATION)
    tl.store(y_ptr + offsets, acc.to(y_ptr.dtype.element_ty), mask=mask)


@triton.jit
def store_phases(
    acc: tl.tensor, pixels: tl.tuple, first_k: tl.tensor, existing: tl.tensor,
    output: tl.tuple, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Phases that go together become further pixels, so that the store is coalesced."""
    F: tl.constexpr = STORE.together
    PIXELS: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1] // F
    acc = acc.reshape(PIXELS, COLUMNS, F).permute(0, 2, 1).reshape(PIXELS * F, COLUMNS)
    n, places, exists = pixels
    offsets, size = output[4]

    columns = tl.arange(0, COLUMNS)
    rest, k = divide(columns + first_k // F, STORE.K)
    group, phases = unravel(rest, STORE.phases)
    k, k_exists = group * STORE.K + k, columns * F < existing
    mask, coarse, fine = repeated(exists, F)[:, None] & k_exists[None, :], (), ()
    for axis in tl.static_range(len(places)):
        start = repeated(places[axis], F) * STORE.stride[axis] + offsets[axis]  # [PIXELS * F]
        shift = phases[axis] * STORE.dilation[axis]  # [COLUMNS]
        if axis == len(places) - 1:
            start, shift = start + tl.arange(0, PIXELS * F) % F * STORE.dilation[axis], shift * F
        mask &= within(start[:, None] + shift[None, :], size[axis])
        coarse, fine = coarse + (start,), fine + (shift,)

    strides = times(output[3], STORE.multiples)
    of_pixel = repeated(n, F).to(tl.int64) * strides[0] + offset_of(coarse, strides)
    of_channel = k.to(tl.int64) * strides[1] + offset_of(fine, strides)
    store_at(acc, of_pixel, of_channel, mask, k, k_exists, output, ACTIVATION)


@triton.jit
def store_tile(
    acc: tl.tensor, pixels: tl.tuple, first_k: tl.tensor, existing: tl.tensor,
    output: tl.tuple, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """`acc` is [PIXELS, K], and so many of its columns exist.

    `pixels` are their images, their places, and whether they exist.
    """
    if STORE.K > 0:
        store_phases(acc, pixels, first_k, existing, output, STORE, ACTIVATION)
    else:
        n, places, exists = pixels
        strides, columns = times(output[3], STORE.multiples), tl.arange(0, acc.shape[1])
        # With the first channel in the pixel's offset, the columns are constants and cost little.
        of_pixel = n.to(tl.int64) * strides[0] + offset_of(places, strides)
        of_pixel += tl.cast(first_k, tl.int64) * strides[1]
        of_channel, k_exists = columns.to(tl.int64) * strides[1], columns < existing
        mask = exists[:, None] & k_exists[None, :]
        store_at(acc, of_pixel, of_channel, mask, columns + first_k, k_exists, output, ACTIVATION)


@triton.jit
def finish_tile(
    acc: tl.tensor, pixels: tl.tuple, group: tl.tensor, first_k: tl.tensor,
    K: tl.constexpr, BLOCK_K: tl.constexpr,
    output: tl.tuple, STORE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Store the channels from `first_k` on of a group that has K."""
    existing = BLOCK_K if K % BLOCK_K == 0 else K - first_k
    store_tile(acc, pixels, group * K + first_k, existing, output, STORE, ACTIVATION)
