"""Convolution through `torch.fft` in any rank, the weight's transform included in every call.

Which length of transform is fastest depends on cuFFT and on the GPU. So each baseline offers a few
methods, the most promising first, and the runner keeps the fastest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from triton_conv.bench.case import Call, Case, Unavailable
from triton_conv.core.geometry import Sizes, joined
from triton_conv.core.problem import Problem, cdiv, next_power_of_2

Tensor = torch.Tensor
SMALLEST_BLOCK = 32
MOST_POINTS = 2.1  # a method that transforms this many times the fewest points is not worth a plan


class Method(NamedTuple):
    name: str
    points: int  # in all its transforms together
    correlate: Callable[[Tensor, Tensor], Tensor]  # at stride 1, with the dilation already in `w`


def whole_signal(case: Case) -> dict[str, Call]:
    return _calls(case, _whole_methods(case.problem))


def in_blocks(case: Case) -> dict[str, Call]:
    return _calls(case, _block_methods(case.problem))


def either(case: Case) -> dict[str, Call]:
    """Offer both kinds of method in turns, so that a search which is cut short has tried both."""
    p = case.problem
    blocks = [it for it in _block_methods(p) if it.name.startswith("blocks")]
    turns = itertools.zip_longest(blocks, _whole_methods(p))
    return _calls(case, [it for turn in turns for it in turn if it])


def _calls(case: Case, methods: Sequence[Method]) -> dict[str, Call]:
    if case.problem.pass_ != "forward":
        raise Unavailable("is not for transposed layers, or for one gradient alone")
    most = MOST_POINTS * min(it.points for it in methods)
    return {
        it.name: case.calling(functools.partial(_convolve, case.problem, it))
        for it in methods
        if it.points <= most
    }


# The lengths to try.


def fast_length(least: int, factors: Sequence[int] = (3, 5, 7), multiple: int = 2) -> int:
    """Return the first multiple of `multiple`, from `least` on, made only of 2 and `factors`."""
    odd_parts = [1]
    for factor in factors:
        powers = [factor**i for i in range(least.bit_length())]
        odd_parts = [n * power for n in odd_parts for power in powers if n * power <= least]
    return min(n * max(next_power_of_2(cdiv(least, n)), multiple) for n in odd_parts)


def _whole_methods(p: Problem) -> list[Method]:
    """List the lengths to try. A transform wraps around, so the same zeros pad both ends."""
    axes = zip(p.input_shape[2:], p.padding, p.padding_end, p.reach, strict=True)
    least = [
        max(n + max(before, 0), n + after + max(before - reach + 1, 0), reach)
        for n, before, after, reach in axes
    ]
    sizes = [
        tuple(fast_length(n, factors, multiple) for n in least)
        for factors, multiple in (((3, 5, 7), 2), ((3,), 4), ((), 2))
    ]
    return _fewest_first(
        Method(f"whole, {joined(it)}", _points(p, it, 1), functools.partial(_whole, p, it))
        for it in sizes
    )


def _block_methods(p: Problem) -> list[Method]:
    """List blocks that are powers of two, from twice the filter's size up to the padded input."""
    first = [max(next_power_of_2(2 * n - 2), SMALLEST_BLOCK) for n in p.reach]
    methods = []
    for times in (1, 2, 4):
        size = tuple(min(times * first[i], fast_length(n)) for i, n in enumerate(p.padded_size))
        count = math.prod(map(cdiv, _outputs(p, p.padded_size), _outputs(p, size)))
        name = f"{'blocks' if count > 1 else 'one block'} of {joined(size)}"
        methods.append(Method(name, _points(p, size, count), functools.partial(_blocks, p, size)))
    return _fewest_first(methods)


def _fewest_first(methods: Iterable[Method]) -> list[Method]:
    return sorted({it.name: it for it in methods}.values(), key=lambda it: it.points)


def _points(p: Problem, size: Sizes, blocks: int) -> int:
    return math.prod(size) * (blocks * p.N * (p.C + p.K) + p.K * p.C // p.groups)


def _outputs(p: Problem, size: Sizes) -> list[int]:
    """Return how many windows fit along each axis, at stride 1."""
    return [n - reach + 1 for n, reach in zip(size, p.reach, strict=True)]


# What is timed.


def _convolve(
    p: Problem, method: Method, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor:
    if max(p.dilation) > 1:
        taps, w = w, w.new_zeros(*w.shape[:2], *p.reach)
        w[:, :, *(slice(None, None, step) for step in p.dilation)] = taps
    y = method.correlate(x.float(), w.float())  # cuFFT has no bf16, and fp16 would overflow
    y = y[:, :, *(slice(None, None, step) for step in p.stride)]
    y = y if bias is None else y + bias.reshape(-1, *[1] * p.rank)
    return y.to(x.dtype).contiguous()


def _whole(p: Problem, size: Sizes, x: Tensor, w: Tensor) -> Tensor:
    # Only the padding beyond the filter's reach has to come before the input.
    before = [max(n - reach + 1, 0) for n, reach in zip(p.padding, p.reach, strict=True)]
    y = _circular(_padded_to(x, before, size), w, p.groups)
    first = [p.reach[i] - 1 - p.padding[i] + before[i] for i in range(p.rank)]
    outputs = _outputs(p, p.padded_size)
    return y[:, :, *(slice(i, i + n) for i, n in zip(first, outputs, strict=True))]


def _blocks(p: Problem, size: Sizes, x: Tensor, w: Tensor) -> Tensor:
    """Overlap-save: convolve each block circularly, and keep the outputs that did not wrap."""
    axes, outputs, kept = range(p.rank), _outputs(p, p.padded_size), _outputs(p, size)
    covered = [cdiv(outputs[i], kept[i]) * kept[i] + p.reach[i] - 1 for i in axes]
    x = _padded_to(x, p.padding, covered)
    for i in axes:
        x = x.unfold(2 + i, size[i], kept[i])  # at last [N, C, *blocks, *size]
    blocks = _circular(x, w, p.groups)
    for i in axes:
        blocks = blocks.narrow(i - p.rank, p.reach[i] - 1, kept[i])
    blocks = blocks.permute(0, 1, *(2 + i + half for i in axes for half in (0, p.rank)))

    # Each output is copied once: along each axis the full blocks, then the start of the last one.
    y = x.new_empty(p.N, p.K, *outputs)
    runs = [[(0, n // k, k), (n // k, 1, n % k)] for n, k in zip(outputs, kept, strict=True)]
    for corner in itertools.product(*runs):
        source, target = blocks, y  # the source is [N, K, blocks, kept, blocks, kept, ...]
        if all(count and length for _, count, length in corner):
            for i, (first, count, length) in enumerate(corner):
                source = source.narrow(2 + 2 * i, first, count).narrow(3 + 2 * i, 0, length)
                target = target.narrow(2 + i, first * kept[i], count * length)
            target.view(source.shape).copy_(source)
    return y


def _circular(x: Tensor, w: Tensor, groups: int) -> Tensor:
    """Convolve [N, C, *blocks, *size] circularly. Each output lands where its window ends."""
    rank = w.dim() - 2
    size = x.shape[-rank:]
    # Flipping and scaling the small weight saves a pass over its spectrum and one over the result.
    w = w.flip(*range(-rank, 0)) / math.prod(size)
    x_spectrum = torch.fft.rfftn(x, size).unflatten(1, (groups, -1))  # [N, G, C, *blocks, ...]
    w_spectrum = torch.fft.rfftn(w, size).unflatten(0, (groups, -1))  # [G, K, C, ...]
    w_spectrum = w_spectrum[:, :, :, *[None] * (x.dim() - w.dim())]
    if w.shape[1] == 1:  # no sum over channels
        y_spectrum = x_spectrum * w_spectrum[:, :, 0]
    else:
        y_spectrum = torch.einsum("ngc...,gkc...->ngk...", x_spectrum, w_spectrum)
    return torch.fft.irfftn(y_spectrum.flatten(1, 2), size, norm="forward")  # which does not scale


def _padded_to(x: Tensor, before: Sequence[int], size: Sequence[int]) -> Tensor:
    ends = [(before[i], n - before[i] - x.shape[2 + i]) for i, n in enumerate(size)]
    widths = [zeros for axis in reversed(ends) for zeros in axis]
    return F.pad(x, widths) if any(widths) else x
