"""Lowerings that move no data: a signal is an image of one row, and negative padding is a crop."""

import dataclasses
import functools
from typing import Any

import torch

from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Problem, derived


def as_image(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


@functools.lru_cache(1)  # a plan asks twice: to choose its rung, and to launch it
def viewed(problem: Problem) -> Problem:
    """Return the problem for tensors that went through `crop` and `as_image`."""
    problem = cropped(problem)
    if problem.rank > 1:
        return problem
    stride, (before, after), dilation, groups = problem.geometry
    row = Geometry((1, *stride), Padding((0, *before), (0, *after)), (1, *dilation), groups)
    x, w = ((*shape[:2], 1, shape[2]) for shape in (problem.input_shape, problem.weight_shape))
    if phases := problem.phases:
        of_one_row = {"counts": 1, "stride": 1, "dilation": 1, "offsets": 0, "full": 1}
        fields: Any = {name: (it, *getattr(phases, name)) for name, it in of_one_row.items()}
        phases = phases._replace(**fields)
    image = derived(problem, x, w, row)
    return dataclasses.replace(image, phases=phases) if phases else image


def _kept(problem: Problem) -> list[slice]:
    ends = zip(problem.padding, problem.input_shape[2:], problem.padding_end, strict=True)
    return [slice(max(-start, 0), max(size + min(end, 0), 0)) for start, size, end in ends]


def crop(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    return x[:, :, *_kept(problem)]


def cropped(problem: Problem) -> Problem:
    """Return the problem for the result of `crop`. If nothing is left, it has no images."""
    if min(problem.padding + problem.padding_end) >= 0:
        return problem
    size = [kept.stop - kept.start for kept in _kept(problem)]
    if min(size) < 1:
        return with_no_images(problem)
    padding = Padding(*(tuple(max(n, 0) for n in end) for end in problem.geometry.padding))
    geometry, shape = problem.geometry._replace(padding=padding), (problem.N, problem.C, *size)
    return derived(problem, shape, problem.weight_shape, geometry, layout="strided")


def with_no_images(problem: Problem) -> Problem:
    """Return the layer with nothing to compute, for a call in which no tap meets the input."""
    zeros = (0,) * problem.rank
    geometry = problem.geometry._replace(padding=Padding(zeros, zeros))
    return derived(problem, (0, problem.C, *problem.reach), problem.weight_shape, geometry)
