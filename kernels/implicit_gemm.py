"""Rung 4: im2col's matrix product, with the patches gathered inside it and never written.

    y[pixel, k] = sum over taps of patches[pixel, tap] * packed[tap, k]

Each output is one chain of fp32 multiply-adds in (c, r, s) order, whatever the config. Takes
groups, and tensors with any strides. The only extra memory is one repacked copy of the weight.
"""

import functools
import operator
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.kernels.layout import gather, scatter
from triton_conv.kernels.packing import pack_weight
from triton_conv.kernels.relaunch import launch, options_of
from triton_conv.problem import Problem, cdiv

Strides = tuple[int, ...]
BLOCK_SIZES = operator.itemgetter("BLOCK_PIXELS", "BLOCK_K", "BLOCK_TAPS")
REDO_BLOCKS = (128, 32, 16, False)  # one config for all problems, since it seldom runs


@triton.jit
def implicit_gemm_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flag_ptr: tl.tensor,
    W_STRIDES: tl.constexpr,  # from tap to tap, and from one output channel to the next
    x_strides: tl.tuple, y_strides: tl.tuple, sizes: tl.tuple,
    GROUPS: tl.constexpr,
    K: tl.constexpr, C: tl.constexpr, R: tl.constexpr, S: tl.constexpr,  # K and C of one group
    STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr,
    INDEX: tl.constexpr,  # tl.int32, or tl.int64 when an offset may pass 2**31
    BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TAPS: tl.constexpr,
    ALONG_PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    if flag_ptr is not None and tl.load(flag_ptr) == 0:  # only later rungs pass a flag
        return
    PIXELS, H, W, P, Q = sizes
    TAPS: tl.constexpr = C * R * S

    # Programs that run side by side share their pixels, so that the input stays in cache.
    program = tl.program_id(0).to(INDEX)
    k_blocks = tl.cdiv(K, BLOCK_K)
    k = program % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)  # [K]
    group = program // k_blocks % GROUPS
    pixel = program // k_blocks // GROUPS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)  # [PIXELS]

    # An input address is a part that depends on the pixel plus a part that depends on the tap.
    # Here is the first. Pixels past the end repeat the last one, so the loop need not mask them.
    clamped = tl.minimum(pixel, PIXELS - 1)
    n, p, q = clamped // Q // P, clamped // Q % P, clamped % Q
    top, left = p * STRIDE[0] - PADDING[0], q * STRIDE[1] - PADDING[1]
    windows = x_ptr + (
        n * x_strides[0] + group * C * x_strides[1] + top * x_strides[2] + left * x_strides[3]
    )  # [PIXELS] pointers

    step = tl.arange(0, BLOCK_TAPS).to(INDEX)
    channel = group * K + k
    w_ptrs = w_ptr + step[:, None] * W_STRIDES[0] + channel[None, :] * W_STRIDES[1]  # [TAPS, K]

    acc = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for first in range(0, TAPS, BLOCK_TAPS):
        tap = first + step  # [TAPS]
        c, down, right = tap // (R * S), tap // S % R * DILATION[0], tap % S * DILATION[1]
        offsets = c * x_strides[1] + down * x_strides[2] + right * x_strides[3]
        # Along a filter row the taps are adjacent in memory. Hide that, so that the layout is ours
        # to choose. "Runs of one element" is a hint that cannot be false.
        offsets = tl.max_contiguous(offsets, 1)

        # Conditions that are known at compile time remove their masks altogether.
        tap_exists = (tap < TAPS) | (TAPS % BLOCK_TAPS == 0)
        k_exists = (k < K) | (K % BLOCK_K == 0)
        h, w = top[:, None] + down[None, :], left[:, None] + right[None, :]  # [PIXELS, TAPS]
        inside = ((h >= 0) & (h < H) & (w >= 0) & (w < W)) | (not PADDED)

        patches = gather(windows, offsets, inside & tap_exists[None, :], ALONG_PIXELS)
        weights = tl.load(w_ptrs, mask=tap_exists[:, None] & k_exists[None, :], other=0.0)
        acc = tl.dot(patches, weights, acc, input_precision="ieee")  # the default is TF32
        w_ptrs += BLOCK_TAPS * W_STRIDES[0]

    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, mask=k < K)[None, :]
    y_pixels = y_ptr + (n * y_strides[0] + p * y_strides[2] + q * y_strides[3])  # [PIXELS]
    scatter(y_pixels, channel * y_strides[1], acc, (pixel < PIXELS)[:, None] & (k < K)[None, :])


def index_type(x_strides: Strides, y_strides: Strides, problem: Problem) -> tl.dtype:
    """32-bit indices take fewer registers and divide faster; use them when every offset fits."""
    padded_shape = (problem.N, problem.C, *problem.padded_size)
    largest = max(
        sum(size * max(step, 1) for size, step in zip(padded_shape, x_strides, strict=True)),
        sum(size * step for size, step in zip(problem.output_shape, y_strides, strict=True)),
        problem.K * problem.taps,
    )
    return tl.int32 if largest < 2**30 else tl.int64  # half the range: blocks overhang the end


@functools.lru_cache(1024)
def shape_arguments(x_strides: Strides, y_strides: Strides, problem: Problem) -> tuple[Any, ...]:
    """The kernel's arguments from `x_strides` to `INDEX`."""
    groups = problem.groups
    return (
        x_strides, y_strides, (problem.pixels, problem.H, problem.W, problem.P, problem.Q),
        groups, problem.K // groups, problem.C // groups, problem.R, problem.S,
        problem.stride, problem.padding, problem.dilation, problem.padded,
        index_type(x_strides, y_strides, problem),
    )  # fmt: skip


def count_programs(problem: Problem, block_pixels: int, block_k: int) -> int:
    k_blocks = problem.groups * cdiv(problem.K // problem.groups, block_k)
    return cdiv(problem.pixels, block_pixels) * k_blocks


def conv2d_implicit_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config | None,
    kernel: triton.KernelInterface = implicit_gemm_kernel,
    flag: torch.Tensor | None = None,
) -> None:
    """Write the convolution into `y`, unless there is a `flag` on the GPU and it is zero.

    An autotuned `kernel` brings its own config.
    """
    tensors = x, pack_weight(w), bias, y, flag
    values = (problem.K, 1), *shape_arguments(x.stride(), y.stride(), problem)

    def grid(meta: dict[str, int]) -> tuple[int]:  # a function: the autotuner picks the blocks
        return (count_programs(problem, meta["BLOCK_PIXELS"], meta["BLOCK_K"]),)

    if config is None:
        kernel[grid](*tensors, *values)
    else:  # the same, with less work on the host
        (programs,) = grid(config.kwargs)
        values += (*BLOCK_SIZES(config.kwargs), config.kwargs["ALONG_PIXELS"])
        launch(kernel, programs, tensors, *values, **options_of(config))


def redo_if_flagged(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    flag: torch.Tensor,
) -> None:
    """Overwrite `y` with the direct sum if flag[0] is not zero. The GPU decides; nothing waits.

    Later rungs end with this, for inputs that hold inf or NaN. It nearly always returns at once,
    so it reads the weight as it lies and does not pay for a repack.
    """
    launch(
        implicit_gemm_kernel, count_programs(problem, *REDO_BLOCKS[:2]),
        (x, w.contiguous(), bias, y, flag),
        (1, problem.taps), *shape_arguments(x.stride(), y.stride(), problem), *REDO_BLOCKS,
    )  # fmt: skip
