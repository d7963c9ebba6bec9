"""A transposed convolution, which is also the input's gradient, as a forward convolution.

Along one axis, input i adds x[i] * w[r] to output i * stride + r * dilation - padding. So an output
hears only from the taps of one *phase*: with no dilation, those with the same r % stride. A phase
is a plain convolution of stride 1 with its taps reversed. All phases run as one, with that many
times the output channels, and are then interleaved.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from triton_conv.geometry import Geometry, Padding, Sizes
from triton_conv.kernels.gradients.interleave import Phases, interleave_phases
from triton_conv.lowering.forward import convolve, fill_with_bias
from triton_conv.plan import Settings
from triton_conv.problem import cdiv

Tensor = torch.Tensor


class Axis(NamedTuple):
    """Phase f has the taps f, f + phases, f + 2 * phases... A short one is filled with a zero."""

    phases: int
    taps: int
    dilation: int  # of the forward convolution, as are the next three
    before: int
    after: int
    length: int
    offset: int  # where in the output the first phase's first element lands
    complete: bool  # whether the phases reach every output


def split_axis(inputs: int, outputs: int, R: int, stride: int, padding: int, dilation: int) -> Axis:
    common = math.gcd(stride, dilation)
    phases, spacing = min(stride // common, R), dilation // common
    span = (cdiv(R, phases) - 1) * spacing
    # Element j of phase f lands at j * stride + shifts[f]. Keep the j that land inside the output.
    shifts = [f * dilation - padding for f in range(phases)]
    starts = [max(cdiv(-shift, stride), 0) for shift in shifts]
    ends = [min(cdiv(outputs - shift, stride), inputs + span) for shift in shifts]
    reached = sum(max(end - start, 0) for start, end in zip(starts, ends, strict=True))
    start, end = min(starts), max(ends)
    return Axis(
        phases, cdiv(R, phases), spacing, span - start, end - inputs, end - start,
        start * stride - padding, reached == outputs,
    )  # fmt: skip


@functools.lru_cache(1024)
def as_forward(
    input_size: Sizes, output_size: Sizes, filter_size: Sizes, geometry: Geometry
) -> tuple[Geometry, Phases, Sizes, bool]:
    """The forward convolution, its phases, the taps of one, and whether they reach every output."""
    stride, padding, dilation, groups = geometry
    axes = map(split_axis, input_size, output_size, filter_size, stride, padding.before, dilation)
    counts, taps, spacing, before, after, lengths, offsets, complete = zip(*axes, strict=True)
    plain = Geometry((1,) * len(stride), Padding(before, after), spacing, groups)
    return plain, Phases(counts, lengths, offsets), taps, all(complete)


def phase_weight(w: Tensor, groups: int, counts: Sizes, taps: Sizes) -> Tensor:
    """[groups * C, K, *filter] -> [groups * phases * K, C, *taps], with the taps reversed."""
    rank, cut = len(taps), [size for axis in zip(taps, counts, strict=True) for size in axis]
    missing = [taps[i] * counts[i] - w.shape[2 + i] for i in reversed(range(rank))]
    if any(missing):
        w = F.pad(w, [size for zeros in missing for size in (0, zeros)])
    w = w.view(groups, -1, w.shape[1], *cut)  # [groups, C, K, taps, phases, taps, phases...]
    tap_axes, phase_axes = range(3, w.dim(), 2), range(4, w.dim(), 2)
    if max(taps) > 1:
        w = w.flip(*tap_axes)
    return w.permute(0, *phase_axes, 2, 1, *tap_axes).flatten(0, rank + 1)


def convolve_transposed(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, geometry: Geometry, settings: Settings
) -> None:
    """Write the transposed convolution into `y`. The shapes have been checked."""
    plain, phases, taps, complete = as_forward(x.shape[2:], y.shape[2:], w.shape[2:], geometry)
    if min(phases.lengths) < 1 or not len(x):
        return fill_with_bias(y, bias)
    weight, count = phase_weight(w, geometry.groups, phases.counts, taps), math.prod(phases.counts)
    if count == 1 and complete:  # no stride
        return convolve(x, weight, bias, y, plain, settings)

    N, channels = len(y), count * y.shape[1]
    if y.stride(1) == 1:
        result = y.new_empty((N, *phases.lengths, channels)).movedim(-1, 1)
    else:
        result = y.new_empty((N, channels, *phases.lengths))
    biases = None
    if bias is not None:
        bias = bias.resolve_neg().contiguous()
        biases = bias.view(geometry.groups, 1, -1).expand(-1, count, -1).flatten()
    convolve(x, weight, biases, result, plain, settings)  # first, since it may refuse

    if not complete:
        fill_with_bias(y, bias)
    if count == 1:  # its places are a view
        places = zip(phases.offsets, phases.lengths, geometry.stride, strict=True)
        y[:, :, *(slice(first, first + n * step, step) for first, n, step in places)] = result
        return
    with torch.cuda.device(y.get_device()):
        interleave_phases(result, x.resolve_neg(), w.resolve_neg(), bias, y, geometry, phases)
