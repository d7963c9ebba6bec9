"""Long filters on signals, by an FFT that stays on the chip.

With one filter for each of many channels, a Toeplitz matrix is used too few times to pay for being
written. Here a program reads its stretch of the signal, transforms it, multiplies, transforms back
and stores. Only the filter's spectrum goes through memory.

It is overlap-save. A *piece* of the filter has up to 2049 taps, so 2048 of a transform's 4096
outputs are right. A longer filter is several pieces, whose products add up before the one inverse
transform. The filter is real, so two stretches share a transform as its real and imaginary parts.

The transforms take long to compile. So no size is a constant here, and all layers share them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import Complex, TensorView, Varying, varying
from triton_conv.kernels.common.epilogue import Output, add_bias
from triton_conv.kernels.common.indexing import divide, within
from triton_conv.kernels.common.marks import Statistics, size_from
from triton_conv.kernels.common.scaling import magnitude, scales_for
from triton_conv.kernels.guard.check import check
from triton_conv.kernels.guard.floors import floor_or_inf
from triton_conv.kernels.guard.recompute import recompute
from triton_conv.kernels.polyphase.butterflies import (
    POINTS,
    THREADS,
    appended,
    entry,
    load_points,
    multiplied,
    store_points,
    transform,
    twiddle_table,
)

KEPT = tl.constexpr(POINTS.value // 2)  # outputs of one stretch
PIECE = tl.constexpr(KEPT.value + 1)  # taps
WARPS = THREADS.value // 32
FLOOR_FACTOR = 0.1  # as in guard/floors.py


@triton.jit
def largest_magnitude(z: Complex) -> tl.tensor:
    """Return it for complex values. They are scaled first, so their squares stay in range."""
    amax, squares = tl.zeros((THREADS,), tl.int32), tl.zeros((THREADS,), tl.int32)
    for i in tl.static_range(16):
        amax = tl.maximum(amax, tl.maximum(magnitude(z.re[i]), magnitude(z.im[i])))
    shrink, scale = scales_for(tl.max(amax), 2)
    for i in tl.static_range(16):
        re, im = z.re[i] * shrink, z.im[i] * shrink
        squares = tl.maximum(squares, magnitude(re * re + im * im))
    return tl.sqrt(tl.max(squares).to(tl.float32, bitcast=True)) * scale


@triton.jit(do_not_specialize=["C", "S", "pieces"])
def filter_spectrum_kernel(
    w_ptr: tl.tensor, spectrum_ptr: tl.tensor,  # [K, C, pieces, 2 * POINTS]
    twiddles_ptr: tl.tensor, gains_ptr: tl.tensor,  # [K, C, pieces]
    strides: tl.tuple, C: tl.tensor, S: tl.tensor, pieces: tl.tensor,
) -> None:  # fmt: skip
    plane, piece = divide(tl.program_id(0), pieces)
    k, c = divide(plane, C)
    w_ptr += k.to(tl.int64) * strides[0] + c.to(tl.int64) * strides[1]
    thread, re = tl.arange(0, THREADS), ()
    for i in tl.static_range(16):
        t = thread + i * THREADS
        s = piece * PIECE + t
        taps = tl.load(w_ptr + s.to(tl.int64) * strides[3], mask=(t < PIECE) & (s < S), other=0.0)
        re += (taps.to(tl.float32),)
    spectrum_ptr += tl.program_id(0).to(tl.int64) * (2 * POINTS)
    z = transform(Complex(re, (tl.zeros((THREADS,), tl.float32),) * 16), twiddles_ptr)
    store_points(spectrum_ptr, z)
    tl.store(gains_ptr + tl.program_id(0), largest_magnitude(z))


@triton.jit
def load_stretches(x_ptr: tl.tensor, stride: tl.tensor, W: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Load two stretches of 4096 samples, and their size. They overlap by half."""
    samples = ()
    total, amax = tl.zeros((THREADS,), tl.float32), tl.zeros((THREADS,), tl.float32)
    for i in tl.static_range(24):
        at = start + i * THREADS + tl.arange(0, THREADS)
        loaded = tl.load(x_ptr + at.to(tl.int64) * stride, mask=within(at, W), other=0.0)
        samples += (loaded.to(tl.float32),)
        total, amax = total + tl.abs(samples[i]), tl.maximum(amax, tl.abs(samples[i]))
    return samples, size_from(tl.sum(total) * (1 / (24 * THREADS)), tl.max(amax))


class SignalLayer(NamedTuple):
    """All of these are run-time values."""

    W: int
    Q: int
    pairs: int  # of stretches, in one signal
    pieces: int
    padding: int
    K: int
    filters: int  # of a group
    C: int  # of a group


@triton.jit
def signal_kernel(
    x: TensorView, spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y: TensorView,
    gains_ptr: tl.tensor, floors_ptr: tl.tensor,  # [K, C, pieces], [N, pairs, K]
    twiddles_ptr: tl.tensor, layer: SignalLayer,
) -> None:  # fmt: skip
    K, C, pairs, pieces = layer.K, layer.C, layer.pairs, layer.pieces
    plane, pair = divide(tl.program_id(0), pairs)
    n, k = divide(plane, K)
    thread, first = tl.arange(0, THREADS), pair * POINTS
    first_c = (k // layer.filters * C).to(tl.int64)
    x_ptr = x.ptr + (n.to(tl.int64) * x.strides[0] + first_c * x.strides[1])
    spectrum_ptr += k.to(tl.int64) * C * pieces * (2 * POINTS)

    # The accumulators have their real and imaginary parts exchanged. Doing that before and after a
    # forward transform makes it the inverse one.
    nothing = (tl.zeros((THREADS,), tl.float32),) * 16
    acc = Complex(nothing, nothing)
    turn, floor = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    while turn < C * pieces:  # a `for` loop would load the twiddles ahead, into 60 more registers
        c, piece = divide(turn, pieces)
        start = first - layer.padding + piece * PIECE
        samples, size = load_stretches(
            x_ptr + c.to(tl.int64) * x.strides[1], x.strides[3], layer.W, start
        )
        floor += floor_or_inf(size, tl.load(gains_ptr + k.to(tl.int64) * C * pieces + turn))
        z = transform(Complex(samples[:16], samples[8:]), twiddles_ptr)  # one stretch in each part
        added = Complex((), ())
        spectrum = load_points(spectrum_ptr + turn * (2 * POINTS))
        for i in tl.static_range(16):
            # The complex conjugate, because a layer slides its filter along without reversing it.
            product = multiplied(entry(z, i), spectrum.re[i], -spectrum.im[i])
            added = appended(added, Complex(acc.re[i] + product.im, acc.im[i] + product.re))
        acc, turn = added, turn + 1
    tl.store(floors_ptr + (n.to(tl.int64) * pairs + pair) * K + k, floor)
    z = transform(acc, twiddles_ptr)

    y_ptr = y.ptr + (n.to(tl.int64) * y.strides[0] + k.to(tl.int64) * y.strides[1])
    bias = add_bias(tl.zeros((), tl.float32), bias_ptr, k, None)
    for i in tl.static_range(8):  # the windows of the others wrap around
        for stretch in tl.static_range(2):
            outputs = (z.re[i] if stretch else z.im[i]) * (1 / POINTS) + bias
            q = first + stretch * KEPT + i * THREADS + thread
            tl.store(y_ptr + q.to(tl.int64) * y.strides[3], outputs, mask=q < layer.Q)


def count_pieces(problem: Problem) -> int:
    return cdiv(problem.S, PIECE.value)


def count_pairs(problem: Problem) -> int:
    """Return the programs of `signal_kernel`."""
    return problem.N * problem.K * cdiv(problem.Q, POINTS.value)


def spectrum_shape(problem: Problem) -> tuple[int, ...]:
    return *problem.weight_shape[:2], count_pieces(problem), 2 * POINTS.value


def convolve_signals(x: Tensor, w: Tensor, out: Output, problem: Problem) -> None:
    """Convolve images of one row, with no stride or dilation."""
    (K, C, pieces, *_), twiddles = spectrum_shape(problem), twiddle_table(x.device)
    spectrum = x.new_empty(spectrum_shape(problem), dtype=torch.float32)
    gains = spectrum.new_empty((K, C, pieces))
    filter_spectrum_kernel[(K * C * pieces,)](
        w, spectrum, twiddles, gains, sample_strides(w), C, problem.S, pieces, num_warps=WARPS
    )
    floors = spectrum.new_empty(count_pairs(problem))
    lengths = problem.W, problem.Q, cdiv(problem.Q, POINTS.value), pieces, problem.padding[1]
    x_view, y_view = (TensorView(it, sample_strides(it)) for it in (x, out.y))
    signal_kernel[(len(floors),)](
        x_view, spectrum, out.bias, y_view,
        gains, floors, twiddles, SignalLayer(*varying(*lengths, K, K // problem.groups, C)),
        num_warps=WARPS, maxnreg=128,  # so that two programs share an SM
    )  # fmt: skip
    suspects = check(x, w, problem, (1, POINTS.value), FLOOR_FACTOR, Statistics(None, None, floors))
    recompute(x, w, out, problem, suspects)


def sample_strides(signals: torch.Tensor) -> tuple[int, ...]:
    """Return strides from which the compiler learns only whether the samples are adjacent."""
    *outer, last = signals.stride()
    return *varying(*outer), 1 if last == 1 else Varying(last)
