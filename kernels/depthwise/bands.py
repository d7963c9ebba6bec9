"""The filter as a banded matrix, so that tensor cores can apply it.

Along one row, 32 outputs read at most 64 inputs, and filter row r makes them by a GEMM:

    y[p, q] += sum over w of x[p + r, w] * band[r, w, q],    band[r, w, q] = filter[r, w - q]

The band is zero where w - q is no tap. Input row i serves output row i - r through each band r, so
the bands of several output rows stand side by side, and one GEMM serves them all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv, next_power_of_2
from triton_conv.kernels.common.args import ConvSizes, TensorView, shape_of, sizes_of, view_of
from triton_conv.kernels.common.epilogue import Output, add_bias
from triton_conv.kernels.common.indexing import divide, ravel
from triton_conv.kernels.common.launching import options_of
from triton_conv.kernels.common.marks import Suspects, empty_marks, marks_of
from triton_conv.kernels.common.mma import (
    accumulate,
    final_sum,
    load_parts,
    mma_of_split,
    new_accumulator,
)
from triton_conv.kernels.common.scaling import (
    amin_keys,
    floor_of_a_term,
    magnitude,
    root_of_scale,
    scaled_down,
    store_parts,
    underflows,
)
from triton_conv.kernels.guard.recompute import recompute

OUTPUTS, INPUTS = tl.constexpr(32), tl.constexpr(64)  # of a band


TALL_PLANE = 512
ROWS_OF_A_WARP = 16  # that it copies at a time
WIDEST_BAND = INPUTS.value - OUTPUTS.value + 1


class Copy(NamedTuple):
    """An operand as the banded GEMM reads it: in fp16 parts with a scale, if it is fp32."""

    ptr: tl.tensor
    low_offset: tl.tensor  # None for one part
    amax: tl.tensor  # of each filter or plane, and negative if its amin underflows. Or None


@triton.jit
def bands_kernel(
    w_ptr: tl.tensor, bands: Copy,
    R: tl.constexpr, S: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Write [parts, K, R, OUTPUTS, INPUTS]."""
    k, r = tl.program_id(0) // R, tl.program_id(0) % R
    q, w = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, INPUTS)[None, :]
    band = tl.load(w_ptr + (k * R + r) * S + w - q, mask=(w >= q) & (w - q < S), other=0.0)
    if bands.amax is not None:
        tap = tl.arange(0, BLOCK_TAPS)
        taps = tl.load(w_ptr + k * R * S + tap, mask=tap < R * S, other=0.0)
        amax = tl.max(magnitude(taps))
        tl.store(bands.amax + k, tl.where(underflows(tl.min(amin_keys(taps)), amax), -amax, amax))
        band = scaled_down(band, amax)
    target = bands.ptr + (tl.program_id(0) * OUTPUTS + q) * INPUTS + w
    store_parts(target, bands.low_offset, band, None)


@triton.jit(do_not_specialize=["H", "W", "tiles"])
def planes_kernel(
    x: TensorView, planes: Copy, H: tl.tensor, W: tl.tensor, tiles: tl.tensor,
    C: tl.constexpr, LEFT_PADDING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write [parts, N, C, H, WIDTH], padded left and right so that every band's inputs align."""
    plane, WIDTH = tl.program_id(0).to(tl.int64), (tiles - 1) * OUTPUTS + INPUTS
    x_ptr = x.ptr + (plane // C * x.strides[0] + plane % C * x.strides[1])
    planes_ptr = planes.ptr + plane * H * WIDTH
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, OUTPUTS)[None, :]

    largest = tl.zeros((ROWS, OUTPUTS), tl.int32)
    least = amin_keys(largest)
    for WRITING in tl.static_range(1 if planes.amax is None else 0, 2):  # first find the amax
        i, across, amax = 0, WIDTH // OUTPUTS, tl.max(largest)
        while i < tl.cdiv(H, ROWS) * across:
            h, padded_w = i // across * ROWS + row, i % across * OUTPUTS + column
            w = padded_w - LEFT_PADDING
            inside = (h < H) & (w >= 0) & (w < W)
            block = tl.load(x_ptr + h * x.strides[2] + w * x.strides[3], mask=inside, other=0.0)
            if not WRITING:
                largest = tl.maximum(largest, magnitude(block))
                least = tl.minimum(least, amin_keys(block))
            else:
                if planes.amax is not None:
                    block = scaled_down(block, amax)
                store_parts(planes_ptr + h * WIDTH + padded_w, planes.low_offset, block, h < H)
            i += 1
    if planes.amax is not None:
        tl.store(planes.amax + plane, tl.where(underflows(tl.min(least), amax), -amax, amax))


@triton.jit(do_not_specialize=["tiles"])
def banded_kernel(
    planes: Copy, bands: Copy, sizes: ConvSizes, tiles: tl.tensor,  # bands across an output row
    y: TensorView, bias_ptr: tl.tensor, marks_ptr: tl.tensor,  # the marks are [K, N, P, tiles]
    SHAPE: tl.constexpr, MMA: tl.constexpr, ROWS: tl.constexpr, BLOCK_LANES: tl.constexpr,
) -> None:  # fmt: skip
    R: tl.constexpr = SHAPE.filter[0]
    N, H = sizes.N, sizes.input[0]
    P, Q = sizes.output
    strips, WIDTH = tl.cdiv(P, ROWS), (tiles - 1) * OUTPUTS + INPUTS

    # A lane is a patch of ROWS x OUTPUTS outputs. A program's lanes share a channel, and its bands.
    blocks = tl.cdiv(N * strips * tiles, BLOCK_LANES)
    k = tl.program_id(0) // blocks
    lane = tl.program_id(0) % blocks * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None]
    strip, tile = divide(lane, tiles)
    n, strip = divide(strip, strips)
    p, left = strip * ROWS, tile * OUTPUTS
    plane, top = n.to(tl.int64) * SHAPE.groups + k // SHAPE.K, p - SHAPE.padding[0]  # [LANES, 1]
    output = tl.arange(0, ROWS * OUTPUTS)[None, :]
    down, right = output // OUTPUTS, output % OUTPUTS  # [1, ROWS * OUTPUTS] within a patch

    w = tl.arange(0, INPUTS)
    x_ptrs = planes.ptr + (plane * H + top) * WIDTH + left + w[None, :]  # [LANES, INPUTS]
    band_ptrs = bands.ptr + ((k * R - down) * OUTPUTS + right) * INPUTS + w[:, None]
    acc = new_accumulator(BLOCK_LANES, ROWS * OUTPUTS, MMA)
    for i in range(ROWS + R - 1):  # the input rows under a patch
        x_mask, band_mask = (n < N) & (top + i >= 0) & (top + i < H), (i >= down) & (i - down < R)
        inputs = load_parts(x_ptrs, planes.low_offset, 0, x_mask, MMA.parts)
        band = load_parts(band_ptrs, bands.low_offset, 0, band_mask, MMA.parts)
        acc = accumulate(acc, inputs, band, MMA)
        x_ptrs += WIDTH
        band_ptrs += OUTPUTS * INPUTS

    # A band's zeros turn an inf into NaN in outputs that it cannot reach, and a huge value takes
    # bits from its whole plane. Each row of a patch gets a mark.
    total, missed = final_sum(acc, MMA), None
    exists = (n < N) & (p < P - down) & (left < Q - right)
    if planes.amax is not None:
        x_amax, w_amax = tl.load(planes.amax + plane, n < N, 0), tl.load(bands.amax + k + 0 * n)
        FLOOR: tl.constexpr = SHAPE.taps * floor_of_a_term(MMA.parts)
        underflowed = ((x_amax < 0) | (w_amax < 0)) & (x_amax != 0) & (w_amax != 0)
        kept = tl.where(exists, tl.abs(total), float("inf")).reshape(BLOCK_LANES, ROWS, OUTPUTS)
        root = root_of_scale(tl.abs(x_amax)) * root_of_scale(tl.abs(w_amax))
        missed = tl.where(underflowed & (tl.min(kept, 2) < FLOOR), root * FLOOR * root, 0.0)
        total = total * root * root
    row = p + tl.arange(0, ROWS)[None, :]
    marks_ptr += ravel(k.to(tl.int64) * N + n, (row, tile), (P, tiles))
    marks = marks_of(total.reshape(BLOCK_LANES, ROWS, OUTPUTS), missed)
    tl.store(marks_ptr, marks, mask=(n < N) & (row < P))

    patches = n * y.strides[0] + k * y.strides[1] + p * y.strides[2] + left * y.strides[3]
    y_ptrs = y.ptr + (patches + (down * y.strides[2] + right * y.strides[3]))
    tl.store(y_ptrs, add_bias(total, bias_ptr, k, None).to(y.ptr.dtype.element_ty), mask=exists)


def padded_width(problem: Problem) -> int:
    return (cdiv(problem.Q, OUTPUTS.value) - 1) * OUTPUTS.value + INPUTS.value


def plane_warps(problem: Problem) -> int:
    """A plane has one program, however large it is."""
    return 4 if problem.H < TALL_PLANE else 32


def banded_bytes(problem: Problem) -> int:
    """Return the workspace for the planes, the bands, their amax, and the marks."""
    values = problem.N * problem.C * problem.H * padded_width(problem)
    values += problem.K * problem.R * OUTPUTS.value * INPUTS.value
    scales = problem.N * problem.C + problem.K
    marks = problem.K * problem.N * problem.P * cdiv(problem.Q, OUTPUTS.value)
    return values * problem.format.operand_bytes + 4 * scales + marks


def count_banded_programs(problem: Problem, rows: int, lanes: int) -> int:
    patches = problem.N * cdiv(problem.P, rows) * cdiv(problem.Q, OUTPUTS.value)
    return problem.K * cdiv(patches, lanes)


def multiply_bands(
    x: Tensor, w: Tensor, out: Output, problem: Problem, config: triton.Config
) -> None:
    (N, C, H, W), (K, _, R, S), number_format = x.shape, w.shape, problem.format
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]

    def empty_copy(scales: int, *shape: int) -> Copy:
        dtype = torch.float16 if number_format.scaled else x.dtype
        parts = x.new_empty((number_format.parts, scales, *shape), dtype=dtype)
        amax = x.new_empty(scales, dtype=torch.int32) if number_format.scaled else None
        return Copy(parts, parts.stride(0) if len(parts) == 2 else None, amax)

    bands = empty_copy(K, R, OUTPUTS.value, INPUTS.value)
    planes, tiles = empty_copy(N * C, H, padded_width(problem)), cdiv(problem.Q, OUTPUTS.value)
    marks = empty_marks(x, (K, 1, N * problem.P * tiles))

    bands_kernel[(K * R,)](w.contiguous(), bands, R=R, S=S, BLOCK_TAPS=next_power_of_2(R * S))
    warps = plane_warps(problem)
    planes_kernel[(N * C,)](
        view_of(x), planes, H, W, tiles,
        C=C, LEFT_PADDING=problem.padding[1], ROWS=ROWS_OF_A_WARP * warps, num_warps=warps,
    )  # fmt: skip
    banded_kernel[(count_banded_programs(problem, rows, lanes),)](
        planes, bands, sizes_of(problem), tiles, view_of(out.y), out.bias, marks,
        SHAPE=shape_of(problem), MMA=mma_of_split(problem),
        ROWS=rows, BLOCK_LANES=lanes, **options_of(config),
    )  # fmt: skip
    remedy = "check" if number_format.scaled else "plain"
    recompute(x, w, out, problem, Suspects(marks, 1, remedy, segmented=True))
