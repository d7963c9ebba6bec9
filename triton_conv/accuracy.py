"""The accuracy contract (docs/accuracy.md), as the tests and the benchmark both apply it."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from triton_conv.kernels.common.activations import activated
from triton_conv.problem import Problem, torch_call

Tensor = torch.Tensor
Change = Callable[[Tensor], Tensor]
ALWAYS_ALLOWED = {"fp32": 2e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}
TIMES_SEQUENTIAL = 1.5
OF_UNCANCELLED = 5e-7  # of sqrt(conv(x**2, w**2)): the size that terms of random signs would sum to
FEW_ELEMENTS = 64  # a slice this small can cancel to nearly nothing


class Judge(abc.ABC):
    """Holds a float64 answer, [N, K, ...], and judges other answers by it."""

    problem: Problem

    @functools.cached_property
    def exact(self) -> Tensor:
        return self._float64(torch.positive)

    @abc.abstractmethod
    def _float64(self, change: Change) -> Tensor:
        """The sums, over operands to which `change` has been applied."""

    def sequential(self) -> Tensor:
        """A plain fp32 sum, whose error excuses as much. By default nothing is excused."""
        return self.exact

    def error(self, y: Tensor) -> float:
        """Relative L2 error of the whole output."""
        return float((y.double() - self.exact).norm() / self.exact.norm())

    def violation(self, y: Tensor) -> str | None:
        """How `y` breaks the contract, or None if it keeps it."""
        if y.shape != self.exact.shape:
            return f"shape {list(y.shape)} in place of {list(self.exact.shape)}"
        finite = self.exact.isfinite() & y.isfinite()
        misplaced = ~(finite | (y == self.exact) | (y.isnan() & self.exact.isnan()))
        if misplaced.any():
            where = misplaced.nonzero()
            return f"inf or NaN differs at {len(where)} elements, the first at {where[0].tolist()}"

        errors, allowed = self._slice_errors(y), ALWAYS_ALLOWED[self.problem.number_format]
        if (errors <= allowed).all():
            return None  # without paying for the other two limits
        limits = (OF_UNCANCELLED * self._uncancelled).clamp(min=allowed)
        if (errors > limits).any():
            limits = limits.maximum(TIMES_SEQUENTIAL * self._sequential_errors)
        if (errors <= limits).all():
            return None
        n, k = divmod(int((errors / limits).argmax()), errors.shape[1])
        return (
            f"error {errors[n, k]:.1e} in image {n}, channel {k}; the limit is {limits[n, k]:.1e}"
        )

    def spoiled(self, y: Tensor, share: float) -> Tensor:
        """The elements whose error is over this share of their own terms. A zero allows none."""
        own = self._float64(torch.square).sqrt() + self.exact.abs()
        return ~((y.double() - self.exact).abs() <= share * own) & own.isfinite()

    def _slice_errors(self, y: Tensor) -> Tensor:
        """[N, K]: the relative L2 error of each image's each output channel."""
        return self._slice_norms(y.double() - self.exact) / self._scale

    def _slice_norms(self, y: Tensor) -> Tensor:
        return y.where(self.exact.isfinite(), 0).flatten(2).norm(dim=2)

    @functools.cached_property
    def _scale(self) -> Tensor:
        size = self.exact
        if math.prod(size.shape[2:]) < FEW_ELEMENTS:
            size = self._float64(torch.abs)
        return self._slice_norms(size).clamp(min=torch.finfo(torch.float64).tiny)

    @functools.cached_property
    def _uncancelled(self) -> Tensor:
        """[N, K], as a multiple of each slice's own size."""
        return self._slice_norms(self._float64(torch.square).sqrt()) / self._scale

    @functools.cached_property
    def _sequential_errors(self) -> Tensor:
        """Where the sequential sum overflows, it excuses nothing."""
        return self._slice_errors(self.sequential()).nan_to_num(nan=0, posinf=0)


@dataclass
class Reference(Judge):
    """Of one convolution."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    problem: Problem
    residual: Tensor | None = None

    @functools.cached_property
    def exact(self) -> Tensor:
        return activated(self._float64(torch.positive), self.problem.activation)

    def _float64(self, change: Change) -> Tensor:
        x, w = _widened(self.x, change), _widened(self.w, change)
        y = _in_torch(x, w, self.problem)
        y = y if self.residual is None else y + _widened(self.residual, change)
        return y if self.bias is None else _plus_bias(y, _widened(self.bias, change))

    def sequential(self) -> Tensor:
        """In (c, r, s) order."""
        problem, x, w = self.problem, self.x.float(), self.w.float()
        (stride, (before, after), dilation, groups), rank = problem.geometry, problem.rank
        reach = problem.geometry.reach(w.shape[2:])
        w = w.unflatten(0, (groups, -1))
        if problem.transposed:  # the plain convolution of an input spaced out with zeros
            spaced = x.new_zeros(*x.shape[:2], *problem.geometry.covered(x.shape[2:], [1] * rank))
            spaced[:, :, *(slice(None, None, step) for step in stride)] = x
            before, after = (
                tuple(n - 1 - p[i] for i, n in enumerate(reach)) for p in (before, after)
            )
            x, w, stride = spaced, w.transpose(1, 2).flip(*range(-rank, 0)), (1,) * rank

        windows = _padded(x, before, after).unflatten(1, (groups, 1, -1))  # [N, G, 1, C, ...]
        for axis in range(rank):
            windows = windows.unfold(4 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
        y = x.new_zeros(problem.output_shape).unflatten(1, (groups, -1))  # [N, G, K, ...]
        for c, *tap in itertools.product(*map(range, w.shape[2:])):
            y.addcmul_(windows[:, :, :, c, ..., *tap], w[:, :, c, *tap, *[None] * rank])
        y = y.flatten(1, 2) if self.bias is None else _plus_bias(y.flatten(1, 2), self.bias)
        return activated(y if self.residual is None else y + self.residual, problem.activation)


@dataclass
class WeightGradient(Judge):
    """It takes `dw[None]`: the slices are the weight's first axis."""

    x: Tensor
    dy: Tensor
    problem: Problem

    def _float64(self, change: Change) -> Tensor:
        x, dy = _widened(self.x, change), _widened(self.dy, change)
        w = x.new_zeros(self.problem.weight_shape, requires_grad=True)
        with torch.enable_grad():
            return torch.autograd.grad(_in_torch(x, w, self.problem), w, dy)[0][None]


@dataclass
class BiasGradient(Judge):
    """It takes `db[None, :, None]`."""

    dy: Tensor
    problem: Problem

    def _float64(self, change: Change) -> Tensor:
        return _widened(self.dy, change).flatten(2).sum((0, 2))[None, :, None]


def _widened(tensor: Tensor, change: Change) -> Tensor:
    return change(tensor.detach().double().contiguous())


def _plus_bias(y: Tensor, bias: Tensor) -> Tensor:
    return y + bias.reshape(-1, *[1] * (y.dim() - 2))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Pad first and cut second: torch cannot cut off more than there was."""
    widths = [n for ends in zip(before[::-1], after[::-1], strict=True) for n in ends]
    x = F.pad(x, [max(n, 0) for n in widths])
    return F.pad(x, [min(n, 0) for n in widths]) if min(widths) < 0 else x


def _in_torch(x: Tensor, w: Tensor, problem: Problem) -> Tensor:
    stride, (before, after), dilation, groups = problem.geometry
    convolve = functools.partial(
        getattr(F, torch_call(problem)[0]),
        weight=w,
        stride=stride,
        dilation=dilation,
        groups=groups,
    )
    if problem.transposed:
        return _padded(convolve(x), [-n for n in before], [-n for n in after])
    return convolve(_padded(x, before, after))
