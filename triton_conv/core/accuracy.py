"""The accuracy contract (docs/accuracy.md), as the tests and the benchmark both apply it."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from triton_conv.core.activations import activated
from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Problem, next_power_of_2, torch_call

Tensor = torch.Tensor
Change = Callable[[Tensor], Tensor]
TIMES_SEQUENTIAL = 1.5
OF_UNCANCELLED = 5e-7  # of sqrt(conv(x**2, w**2)): the size that terms of random signs would sum to
FEW_ELEMENTS = 64  # a slice this small can cancel to nearly nothing
LONG_FILTER = 2048  # taps; with more, torch's direct sums take seconds or minutes
# A float64 FFT errs by less than this fraction of |x| * |w|, the L2 norms of the whole operands.
# Its answer stands if that is negligible beside the terms of every single output.
FFT_ROUNDING, NEGLIGIBLE = 2**-50, 1e-9
FFT_STEPS = 64  # a point of a transform costs about as much as this many terms of a direct sum


def has_long_filter(problem: Problem) -> bool:
    return problem.filter_taps > LONG_FILTER


class ErrorCheck(abc.ABC):
    """A float64 answer, [N, K, ...], against which other answers are checked."""

    problem: Problem

    @functools.cached_property
    def exact(self) -> Tensor:
        return self._float64(torch.positive)

    @abc.abstractmethod
    def _float64(self, change: Change) -> Tensor:
        """Compute the pass in float64, on operands to which `change` has been applied."""

    def sequential(self) -> Tensor:
        """Return a plain fp32 sum, whose error excuses as much. By default nothing is excused."""
        return self.exact

    def error(self, y: Tensor) -> float:
        """Return the relative L2 error of the whole output."""
        return float((y.double() - self.exact).norm() / self.exact.norm())

    def violation(self, y: Tensor) -> str | None:
        """Say how `y` breaks the contract, or return None."""
        if y.shape != self.exact.shape:
            return f"shape {list(y.shape)} in place of {list(self.exact.shape)}"
        if fault := self._misplaced(y):
            return fault

        errors, allowed = self._slice_errors(y), self.problem.format.allowed_error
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

    def breach(self, y: Tensor) -> str | None:
        """Say how `y` breaks the promise that `auto` makes of every element, or return None."""
        errors, promised = self.element_errors(y), self.problem.format.promised_error
        if (fault := self._misplaced(y)) or not (errors > promised).any():
            return fault
        where = [int(it) for it in torch.unravel_index(errors.argmax(), errors.shape)]
        count = int((errors > promised).sum())
        return f"{count} elements are off, by up to {errors.max():.1e} of their terms at {where}"

    def element_errors(self, y: Tensor) -> Tensor:
        """Return each element's error, as a fraction of the sum of its terms' magnitudes.

        A sum of zeros allows no error. Otherwise, nothing is promised where the allowed error is no
        normal number of the result's type.
        """
        terms, error = self._float64(torch.abs), (y.double() - self.exact).abs()
        allowed = terms * self.problem.format.promised_error
        counts = (terms == 0) | (allowed >= torch.finfo(y.dtype).tiny)
        return (error / terms).where(counts & (error > 0) & terms.isfinite(), 0)

    def inaccurate(self, y: Tensor, fraction: float) -> Tensor:
        """Return the elements whose error is over this fraction of the 2-norm of their terms."""
        own = self._float64(torch.square).sqrt() + self.exact.abs()
        return ~((y.double() - self.exact).abs() <= fraction * own) & own.isfinite()

    def _misplaced(self, y: Tensor) -> str | None:
        finite = self.exact.isfinite() & y.isfinite()
        where = (~(finite | (y == self.exact) | (y.isnan() & self.exact.isnan()))).nonzero()
        if len(where):
            return f"inf or NaN differs at {len(where)} elements, the first at {where[0].tolist()}"
        return None

    def _slice_errors(self, y: Tensor) -> Tensor:
        """Return [N, K]: the relative L2 error of each slice, which is one channel of one image."""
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
        """[N, K]: the size that terms of random signs would sum to, over the slice's own size."""
        return self._slice_norms(self._float64(torch.square).sqrt()) / self._scale

    @functools.cached_property
    def _sequential_errors(self) -> Tensor:
        """[N, K]: the errors of the sequential sum. Where it overflows, it excuses nothing."""
        return self._slice_errors(self.sequential()).nan_to_num(nan=0, posinf=0)


@dataclass
class Reference(ErrorCheck):
    """The error check of a forward or a transposed convolution, with its epilogue."""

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
        y = _by_fft(*_as_plain(x, w, self.problem)) if has_long_filter(self.problem) else None
        y = _in_torch(x, w, self.problem) if y is None else y
        y = y if self.residual is None else y + _widened(self.residual, change)
        return y if self.bias is None else _plus_bias(y, _widened(self.bias, change))

    def sequential(self) -> Tensor:
        """Sum in (c, r, s) order."""
        problem, rank = self.problem, self.problem.rank
        x, w, geometry = _as_plain(self.x.float(), self.w.float(), problem)
        (stride, (before, after), dilation, groups), reach = geometry, problem.reach
        w = w.unflatten(0, (groups, -1))
        windows = _padded(x, before, after).unflatten(1, (groups, 1, -1))  # [N, G, 1, C, ...]
        for axis in range(rank):
            windows = windows.unfold(4 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
        y = x.new_zeros(problem.output_shape).unflatten(1, (groups, -1))  # [N, G, K, ...]
        for c, *tap in itertools.product(*map(range, w.shape[2:])):
            y.addcmul_(windows[:, :, :, c, ..., *tap], w[:, :, c, *tap, *[None] * rank])
        y = y.flatten(1, 2) if self.bias is None else _plus_bias(y.flatten(1, 2), self.bias)
        return activated(y if self.residual is None else y + self.residual, problem.activation)


@dataclass
class WeightGradient(ErrorCheck):
    """The error check of wgrad. It takes `dw[None]`, so a slice is one row of the weight."""

    x: Tensor
    dy: Tensor
    problem: Problem

    def _float64(self, change: Change) -> Tensor:
        x, dy = _widened(self.x, change), _widened(self.dy, change)
        if has_long_filter(self.problem) and (dw := self._by_fft(x, dy)) is not None:
            return dw[None]
        w = x.new_zeros(self.problem.weight_shape, requires_grad=True)
        with torch.enable_grad():
            return torch.autograd.grad(_in_torch(x, w, self.problem), w, dy)[0][None]

    def _by_fft(self, x: Tensor, dy: Tensor) -> Tensor | None:
        """Compute it as a convolution with `dy` for a filter, whose channels are the images."""
        stride, padding, dilation, groups = self.problem.geometry
        x, dy = (dy, x) if self.problem.transposed else (x, dy)
        x = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)  # [C / G, G * N, ...]
        dw = _by_fft(x, dy.transpose(0, 1), Geometry(dilation, padding, stride, groups))
        taps = map(slice, self.problem.weight_shape[2:])  # a stride may leave some input over
        return None if dw is None else dw.transpose(0, 1)[:, :, *taps]


@dataclass
class BiasGradient(ErrorCheck):
    """The error check of the bias's gradient. It takes `db[None, :, None]`."""

    dy: Tensor
    problem: Problem

    def _float64(self, change: Change) -> Tensor:
        return _widened(self.dy, change).flatten(2).sum((0, 2))[None, :, None]


def _widened(tensor: Tensor, change: Change) -> Tensor:
    return change(tensor.detach().double().contiguous())


def _plus_bias(y: Tensor, bias: Tensor) -> Tensor:
    return y + bias.reshape(-1, *[1] * (y.dim() - 2))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Pad, and then cut where the padding is negative. torch cannot cut more than there was."""
    widths = [n for ends in zip(before[::-1], after[::-1], strict=True) for n in ends]
    x = F.pad(x, [max(n, 0) for n in widths])
    return F.pad(x, [min(n, 0) for n in widths]) if min(widths) < 0 else x


def _spaced(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Put `step - 1` zeros between neighbours."""
    size = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], steps, strict=True)]
    spaced = x.new_zeros(*x.shape[:2], *size)
    spaced[:, :, *(slice(None, None, step) for step in steps)] = x
    return spaced


def _as_plain(x: Tensor, w: Tensor, problem: Problem) -> tuple[Tensor, Tensor, Geometry]:
    """Rewrite a transposed convolution as the plain one of an input spaced out with zeros."""
    if not problem.transposed:
        return x, w, problem.geometry
    (stride, padding, dilation, groups), rank = problem.geometry, problem.rank
    ends = (tuple(n - 1 - end[i] for i, n in enumerate(problem.reach)) for end in padding)
    w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(*range(-rank, 0))
    return _spaced(x, stride), w, Geometry((1,) * rank, Padding(*ends), dilation, groups)


def _by_fft(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor | None:
    """Return a plain float64 convolution, or None if a direct sum would be better or quicker.

    A transform spreads its rounding over all outputs, and a reference must not. So integers and
    zeros are made exact, and data with an inf, a NaN or a huge range is left to the direct sum.
    """
    stride, padding, dilation, groups = geometry
    taps, x, w = math.prod(w.shape[2:]), _padded(x, *padding), _spaced(w, dilation)
    axes, size = range(-len(stride), 0), [next_power_of_2(n) for n in x.shape[2:]]
    kept = [slice(0, x.shape[i] - w.shape[i] + 1, stride[i]) for i in axes]
    terms = taps * math.prod(len(range(0, it.stop, it.step)) for it in kept)
    if terms < FFT_STEPS * math.prod(size) or not (x.numel() and w.numel()):
        return None
    x, w = x.unflatten(1, (groups, 1, -1)), w.unflatten(0, (groups, -1))  # [N, G, 1, C], [G, K, C]
    noise = FFT_ROUNDING * (x.flatten(4).norm(dim=4) * w.flatten(3).norm(dim=3)).sum(3)
    if not noise.isfinite().all():
        return None
    noise = noise.reshape(len(x), -1, *[1] * len(size))  # [N, K, 1, ...]

    def correlated(change: Change) -> Tensor:
        """Take one input channel of each group at a time, so that the spectra stay small."""
        spectrum = sum(
            torch.fft.rfftn(change(a), size) * torch.fft.rfftn(change(b), size).conj()
            for a, b in zip(x.unbind(3), w.unbind(2), strict=True)
        )
        return torch.fft.irfftn(spectrum, size).flatten(1, 2)[:, :, *kept].contiguous()

    if noise.max() < 0.25 and all(torch.equal(it, it.round()) for it in (x, w)):
        return correlated(torch.positive).round()
    blank = correlated(lambda it: (it != 0).double()) < 0.5  # a count of the terms that are not 0
    if not (blank | (noise <= NEGLIGIBLE * correlated(torch.abs))).all():
        return None
    return correlated(torch.positive).masked_fill(blank, 0)


def _in_torch(x: Tensor, w: Tensor, problem: Problem) -> Tensor:
    stride, (before, after), dilation, groups = problem.geometry
    name, _ = torch_call(problem)
    convolve = functools.partial(getattr(F, name), stride=stride, dilation=dilation, groups=groups)
    if problem.transposed:
        return _padded(convolve(x, w), [-n for n in before], [-n for n in after])
    return convolve(_padded(x, before, after), w)
