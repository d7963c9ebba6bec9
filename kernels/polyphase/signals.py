"""Long filters on signals, by an FFT that stays on the chip.

With one filter for each of many channels, a Toeplitz matrix is used too few times to pay for being
written. Here a program reads its stretch of the signal, transforms it, multiplies, transforms back
and stores. Only the filter's spectrum goes through memory.

It is overlap-save. A *piece* of the filter has up to 2049 taps, so 2048 of a transform's 4096
outputs are right. A longer filter is several pieces, whose products add up before the one inverse
transform. The filter is real, so two stretches share a transform as its real and imaginary parts.

The transforms take long to compile. So no size is a constant here, and all layers share them.
"""

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.epilogue import add_bias
from triton_conv.kernels.common.fallback import originals_of
from triton_conv.kernels.common.floats import INFINITY, magnitude
from triton_conv.kernels.common.indices import divide, within
from triton_conv.kernels.common.launching import Varying, varying
from triton_conv.kernels.guard.verdict import judge_plane
from triton_conv.kernels.polyphase.butterflies import (
    POINTS,
    THREADS,
    load_points,
    multiplied,
    store_points,
    transform,
    twiddle_table,
)
from triton_conv.kernels.polyphase.on_chip import RUN, convolve_on_chip, count_runs, locate_run
from triton_conv.problem import Problem, cdiv

KEPT = tl.constexpr(POINTS.value // 2)  # outputs of one stretch
PIECE = tl.constexpr(KEPT.value + 1)  # taps
WARPS = THREADS.value // 32


@triton.jit(do_not_specialize=["C", "S", "pieces"])
def filter_spectrum_kernel(
    w_ptr: tl.tensor, spectrum_ptr: tl.tensor,  # [K, C, pieces, 2 * POINTS]
    twiddles_ptr: tl.tensor, flag_ptr: tl.tensor,
    strides: tl.tuple, C: tl.tensor, S: tl.tensor, pieces: tl.tensor,
) -> None:  # fmt: skip
    """The first program also lowers the guard's flag."""
    tl.store(flag_ptr, 0, mask=tl.program_id(0) == 0)
    k, c, piece = locate_run(tl.program_id(0), pieces, C)
    w_ptr += k.to(tl.int64) * strides[0] + c.to(tl.int64) * strides[1]
    thread, z = tl.arange(0, THREADS), ()
    for i in tl.static_range(16):
        t = thread + i * THREADS
        s = piece * PIECE + t
        taps = tl.load(w_ptr + s.to(tl.int64) * strides[3], mask=(t < PIECE) & (s < S), other=0.0)
        z += ((taps.to(tl.float32), tl.zeros((THREADS,), tl.float32)),)
    spectrum_ptr += tl.program_id(0).to(tl.int64) * (2 * POINTS)
    store_points(spectrum_ptr, transform(z, twiddles_ptr))


@triton.jit
def load_stretches(x_ptr: tl.tensor, stride: tl.tensor, W: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Two stretches of 4096 samples. The second starts halfway through the first."""
    samples, z = (), ()
    for i in tl.static_range(24):
        at = start + i * THREADS + tl.arange(0, THREADS)
        loaded = tl.load(x_ptr + at.to(tl.int64) * stride, mask=within(at, W), other=0.0)
        samples += (loaded.to(tl.float32),)
    for i in tl.static_range(16):
        z += ((samples[i], samples[i + 8]),)
    return z


@triton.jit(do_not_specialize=["W", "Q", "pairs", "K", "filters", "C", "pieces", "padding"])
def signal_kernel(
    x_ptr: tl.tensor, spectrum_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    peaks_ptr: tl.tensor,  # for each program, the `magnitude` of its largest output
    twiddles_ptr: tl.tensor, x_strides: tl.tuple, y_strides: tl.tuple,
    W: tl.tensor, Q: tl.tensor, pairs: tl.tensor, pieces: tl.tensor, padding: tl.tensor,
    K: tl.tensor, filters: tl.tensor, C: tl.tensor,  # the last two of a group
) -> None:  # fmt: skip
    n, k, pair = locate_run(tl.program_id(0), pairs, K)
    thread, first = tl.arange(0, THREADS), pair * POINTS
    x_ptr += n.to(tl.int64) * x_strides[0] + (k // filters * C).to(tl.int64) * x_strides[1]
    spectrum_ptr += k.to(tl.int64) * C * pieces * (2 * POINTS)

    # The sums keep their imaginary part first. Exchanging the parts before and after a forward
    # transform makes it the inverse one.
    sums = ()
    for _ in tl.static_range(16):
        sums += ((tl.zeros((THREADS,), tl.float32), tl.zeros((THREADS,), tl.float32)),)
    step = tl.zeros((), tl.int32)
    while step < C * pieces:  # a `for` loop would load the twiddles ahead, into 60 more registers
        c, piece = divide(step, pieces)
        start = first - padding + piece * PIECE
        z = load_stretches(x_ptr + c.to(tl.int64) * x_strides[1], x_strides[3], W, start)
        z, added = transform(z, twiddles_ptr), ()
        spectrum = load_points(spectrum_ptr + step * (2 * POINTS))
        for i in tl.static_range(16):
            # The complex conjugate, because a layer slides its filter along without reversing it.
            re, im = multiplied(z[i], spectrum[i][0], -spectrum[i][1])
            added += ((sums[i][0] + im, sums[i][1] + re),)
        sums, step = added, step + 1
    y = transform(sums, twiddles_ptr)

    y_ptr += n.to(tl.int64) * y_strides[0] + k.to(tl.int64) * y_strides[1]
    bias = add_bias(tl.zeros((), tl.float32), bias_ptr, k, None)
    peak = tl.zeros((THREADS,), tl.int32)
    for i in tl.static_range(16):
        for stretch in tl.static_range(2):
            outputs = y[i][1 - stretch] * (1 / POINTS)
            peak = tl.maximum(peak, magnitude(outputs))
            if i < 8:  # the windows of the others wrap around
                q = first + stretch * KEPT + i * THREADS + thread
                tl.store(y_ptr + q.to(tl.int64) * y_strides[3], outputs + bias, mask=q < Q)
    tl.store(peaks_ptr + tl.program_id(0), tl.max(peak))


@triton.jit(do_not_specialize=["Q", "runs", "taps"])
def signal_verdict_kernel(
    peaks_ptr: tl.tensor, y_ptr: tl.tensor, bias_ptr: tl.tensor,
    flag_ptr: tl.tensor, unsafe_ptr: tl.tensor,  # for the whole call, and for each run
    originals: tl.tuple, strides: tl.tuple, Q: tl.tensor, runs: tl.tensor, taps: tl.tensor,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """A program judges one run of outputs, which is what `on_chip_kernel` can make again."""
    n, k, run = locate_run(tl.program_id(0), runs, K)
    peak = tl.load(peaks_ptr + (n * K + k) * tl.cdiv(Q, POINTS) + run * RUN // POINTS)
    level = peak.to(tl.float32, bitcast=True) / 4  # the largest of 8192 is about 4 typical ones
    corner = n, k, tl.zeros_like(run), run * RUN
    unsafe = (peak >= INFINITY) | judge_plane(
        y_ptr, bias_ptr, None, originals, strides, corner, 1, Q, taps, level, 1, RUN, 1, RUN
    )
    tl.store(unsafe_ptr + tl.program_id(0), unsafe.to(tl.int32))
    tl.store(flag_ptr, 1, mask=unsafe)


def count_pieces(problem: Problem) -> int:
    return cdiv(problem.S, PIECE.value)


def count_pairs(problem: Problem) -> int:
    """The programs of `signal_kernel`."""
    return problem.N * problem.K * cdiv(problem.Q, POINTS.value)


def spectrum_shape(problem: Problem) -> tuple[int, ...]:
    return *problem.weight_shape[:2], count_pieces(problem), 2 * POINTS.value


def convolve_signals(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor, problem: Problem
) -> None:
    """For images of one row, with no stride or dilation."""
    (K, C, pieces, *_), twiddles = spectrum_shape(problem), twiddle_table(x.device)
    spectrum = x.new_empty(spectrum_shape(problem), dtype=torch.float32)
    flag = x.new_empty(1, dtype=torch.int32)
    filter_spectrum_kernel[(K * C * pieces,)](
        w, spectrum, twiddles, flag, sample_strides(w), C, problem.S, pieces, num_warps=WARPS
    )
    peaks = x.new_empty(count_pairs(problem), dtype=torch.int32)
    signal_kernel[(len(peaks),)](
        x, spectrum, bias, y, peaks, twiddles, sample_strides(x), sample_strides(y),
        problem.W, problem.Q, cdiv(problem.Q, POINTS.value), pieces, problem.padding[1],
        K, K // problem.groups, C,
        num_warps=WARPS, maxnreg=128,  # so that two programs share a multiprocessor
    )  # fmt: skip

    unsafe = x.new_empty(problem.N * K * count_runs(problem), dtype=torch.int32)
    signal_verdict_kernel[(len(unsafe),)](
        peaks, y, bias, flag, unsafe, originals_of(x, w, problem), sample_strides(y),
        problem.Q, count_runs(problem), problem.taps, K=K, num_warps=1, maxnreg=80,
    )  # fmt: skip
    convolve_on_chip(x, w, bias, y, problem, flag=flag, wanted=unsafe)


def sample_strides(signals: torch.Tensor) -> tuple[int, ...]:
    """The compiler learns only whether the samples are adjacent."""
    *outer, last = signals.stride()
    return *varying(*outer), 1 if last == 1 else Varying(last)
