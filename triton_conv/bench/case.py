"""A problem with its data, as rungs and baselines receive it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import triton_conv
from triton_conv.accuracy import Reference
from triton_conv.geometry import read_geometry
from triton_conv.problem import Pair, Problem

Call = Callable[[], Any]  # one whole convolution, ready to be timed; gives a tensor or several


class Unavailable(Exception):
    """A contender cannot run here, or not on this problem. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class Case:
    x: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor | None
    problem: Problem

    @classmethod
    def random(cls, problem: Problem, device: str, bias: bool = False, seed: int = 0) -> "Case":
        """N(0, 1) values, as on the leaderboard. Zeros would run faster than real data does."""
        generator = torch.Generator(device).manual_seed(seed)
        x, w, b = (
            torch.randn(shape, generator=generator, device=device, dtype=problem.dtype)
            for shape in (problem.input_shape, problem.weight_shape, (problem.K,))
        )
        case = cls(x, w, b if bias else None, problem)
        return case.channels_last() if problem.layout == "channels_last" else case

    def channels_last(self) -> "Case":
        x, w = (t.contiguous(memory_format=torch.channels_last) for t in (self.x, self.w))
        return dataclasses.replace(self, x=x, w=w)

    @property
    def options(self) -> tuple[Pair, Any, Pair, int]:
        """Stride, padding, dilation and groups, as `conv2d` takes them."""
        p = self.problem
        padding: Any = p.padding
        if p.padding != p.padding_end:  # only a lowered problem pads in a way that torch cannot
            same = read_geometry((p.R, p.S), 1, "same", p.dilation, p.groups)
            padding = "same" if same == p.geometry else p.geometry.padding
        return p.stride, padding, p.dilation, p.groups

    def reference(self) -> Reference:
        """The judge of results, for the data as it is now."""
        return Reference(self.x, self.w, self.bias, self.problem)

    def torch_conv2d(self) -> torch.Tensor:
        return self.in_torch()()

    def in_torch(self, wrap: Callable[[Any], Any] = lambda function: function) -> Call:
        """torch's own call; `wrap` may compile its function."""
        options, function = self.options, F.conv2d
        return functools.partial(
            wrap(lambda x, w, bias: function(x, w, bias, *options)), self.x, self.w, self.bias
        )

    def conv2d(self, **keywords: Any) -> torch.Tensor:
        return triton_conv.conv2d(
            self.x, self.w, self.bias, *self.options, precision=self.problem.precision, **keywords
        )

    def prepared(self, **keywords: Any) -> Callable[..., torch.Tensor]:
        """The same call as `conv2d`, with the work on the weight done now."""
        layer = triton_conv.prepare(
            self.w,
            self.x.shape,
            self.bias,
            *self.options,
            precision=self.problem.precision,
            **keywords,
        )
        return functools.partial(layer, self.x)

    def poisoned_output(self) -> torch.Tensor:
        """All NaN, so that an element which a kernel skips cannot pass for a result."""
        channels_last = self.problem.layout == "channels_last"
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return self.x.new_full(self.problem.output_shape, torch.nan).to(memory_format=layout)

    def add_bias(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.bias is None else y.add_(self.bias[:, None, None])
