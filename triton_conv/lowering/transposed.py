"""A transposed convolution, which is also the input's gradient (dgrad), as a forward one.

Along one axis, input i adds x[i] * w[r] to output i * stride + r * dilation - padding. So an output
depends only on the taps of one *phase*: with no dilation, those with the same r % stride. A phase
is a plain convolution of stride 1 with its taps reversed. All phases run as one convolution, which
has output channels for each of them, and stores each phase at its own positions.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Phases, Problem, cdiv, derived
from triton_conv.lowering.views import with_no_images

MOST_TOGETHER = 8  # phases, which in fp32 fill a sector


class Axis(NamedTuple):
    """One axis, in phases. Phase f has the taps f, f + phases... A short one gets a tap of zero."""

    phases: int
    taps: int  # of the forward convolution, as are the next four
    dilation: int
    before: int  # padding
    after: int
    length: int  # of the output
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
        phases=phases,
        taps=cdiv(R, phases),
        dilation=spacing,
        before=span - start,
        after=end - inputs,
        length=end - start,
        offset=start * stride - padding,
        complete=reached == outputs,
        apart=dilation,
        full=(R - 1) % phases + 1,
    )


def split_axes(problem: Problem, in_rows: bool) -> list[Axis]:
    """Split each axis. If only every second output of a row is reached, add a phase of zeros.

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
    axes: Any = Axis._make(zip(*split_axes(problem, in_rows), strict=True))  # each field, by axis
    padding, reaches_output = Padding(axes.before, axes.after), min(axes.length) >= 1
    if not reaches_output:  # any padding that fits the filter will do, since nothing is computed
        zeros = tuple(n * step for n, step in zip(axes.taps, axes.dilation, strict=True))
        padding = Padding(zeros, zeros)
    geometry = Geometry((1,) * problem.rank, padding, axes.dilation, problem.groups)
    weight_shape = math.prod(axes.phases) * problem.K, problem.C // problem.groups, *axes.taps
    plain = derived(problem, problem.input_shape, weight_shape, geometry, pass_="forward")

    filled = math.prod(axes.phases) * math.prod(axes.taps) > problem.filter_taps
    together = math.gcd(axes.phases[-1], MOST_TOGETHER) if in_rows else 1
    # Phases that are stored together share their taps, so none of them can skip a zero.
    full = axes.full if together == 1 else (*axes.full[:-1], axes.phases[-1])
    K = problem.K // problem.groups
    phases = Phases(axes.phases, problem.stride, axes.apart, axes.offset, K, together, full)
    plain = dataclasses.replace(plain, filled=filled, phases=phases)
    return plain if reaches_output else with_no_images(plain), all(axes.complete)


def without_one_phase(plain: Problem) -> tuple[Problem, tuple[slice, ...]]:
    """Drop the phases if there is only one, and return which view of the output it writes."""
    phases = plain.phases
    if not phases or math.prod(phases.counts) > 1:
        return plain, (slice(None), slice(None))
    axes = zip(phases.offsets, plain.output_shape[2:], phases.stride, strict=True)
    reached = [slice(first, first + length * step, step) for first, length, step in axes]
    return dataclasses.replace(plain, phases=None), (slice(None), slice(None), *reached)
