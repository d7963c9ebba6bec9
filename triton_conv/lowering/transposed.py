"""A transposed convolution, which is also the input's gradient (dgrad), as a forward one.

Along one axis, input i adds x[i] * w[r] to output i * stride + r * dilation - padding. So an output
depends only on the taps of one *phase*: with no dilation, those with the same r % stride. A phase
is a plain convolution of stride 1 with its taps reversed. All phases run as one convolution, which
has output channels for each of them, and stores each phase at its own positions.
"""

import dataclasses
import math
from typing import NamedTuple

from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Phases, Problem, cdiv, derived
from triton_conv.lowering.views import with_no_images

MOST_TOGETHER = 8  # phases, which in fp32 fill a sector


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
    apart: int  # from one phase's output to the next one's
    full: int  # phases that need no zero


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
        start * stride - padding, reached == outputs, dilation, (R - 1) % phases + 1,
    )  # fmt: skip


def split_axes(problem: Problem, in_rows: bool) -> list[Axis]:
    """If only every second output of a row is reached, the others get a phase of zeros.

    Filling the output first and then writing half of each sector would triple the traffic.
    """
    shapes = problem.input_shape, problem.output_shape, problem.weight_shape
    options = problem.stride, problem.padding, problem.dilation
    given = [*zip(*(shape[2:] for shape in shapes), *options, strict=True)]
    *outer, last = (split_axis(*it) for it in given)
    inputs, outputs, R, stride, padding, dilation = given[-1]
    if in_rows and (last.phases, stride) == (1, 2) and dilation <= 2:
        undilated = split_axis(inputs, outputs, max((R - 1) * dilation + 1, 2), stride, padding, 1)
        last = undilated if all(it.complete for it in (*outer, undilated)) else last
    return [*outer, last]


def as_forward(problem: Problem) -> tuple[Problem, bool]:
    """Return the forward convolution, and whether its phases reach every output."""
    in_rows = problem.rank == 1 or problem.layout != "channels_last"  # as the output lies in memory
    fields = zip(*split_axes(problem, in_rows), strict=True)
    counts, taps, spacing, before, after, lengths, offsets, complete, apart, full = fields
    if min(lengths) < 1:  # the padding cuts off all that the input reaches
        before = after = tuple(n * step for n, step in zip(taps, spacing, strict=True))
    geometry = Geometry((1,) * problem.rank, Padding(before, after), spacing, problem.groups)
    weight_shape = math.prod(counts) * problem.K, problem.C // problem.groups, *taps
    plain = derived(problem, problem.input_shape, weight_shape, geometry, pass_="forward")
    filled = math.prod(counts) * math.prod(taps) > problem.filter_taps
    together = math.gcd(counts[-1], MOST_TOGETHER) if in_rows else 1
    full = full if together == 1 else (*full[:-1], counts[-1])  # neighbours share their taps
    K = problem.K // problem.groups
    phases = Phases(counts, problem.stride, apart, offsets, K, together, full)
    plain = dataclasses.replace(plain, filled=filled, phases=phases)
    return plain if min(lengths) >= 1 else with_no_images(plain), all(complete)


def without_one_phase(plain: Problem) -> tuple[Problem, tuple[slice, ...]]:
    """A single phase needs no help from the kernel: its outputs are this part of the output."""
    phases, index = plain.phases, [slice(None)] * 2
    if not phases or math.prod(phases.counts) > 1:
        return plain, tuple(index)
    for first, length, step in zip(
        phases.offsets, plain.output_shape[2:], phases.stride, strict=True
    ):
        index.append(slice(first, first + length * step, step))
    return dataclasses.replace(plain, phases=None), tuple(index)
