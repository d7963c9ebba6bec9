"""The accuracy contract (docs/accuracy.md), as the tests and the benchmark both apply it."""

import functools
import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from triton_conv.problem import Problem

ALWAYS_ALLOWED = {"fp32": 2e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}
TIMES_SEQUENTIAL = 1.5
FEW_ELEMENTS = 64  # a slice this small can cancel to nearly nothing


@dataclass
class Reference:
    """The float64 answer to one convolution, and the judge of other answers."""

    x: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor | None
    problem: Problem

    @functools.cached_property
    def exact(self) -> torch.Tensor:
        return self._float64(self.x, self.w, self.bias)

    def error(self, y: torch.Tensor) -> float:
        """Relative L2 error of the whole output."""
        return float((y.double() - self.exact).norm() / self.exact.norm())

    def violation(self, y: torch.Tensor) -> str | None:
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
            return None  # without paying for the sequential sum
        limits = (TIMES_SEQUENTIAL * self._sequential_errors).clamp(min=allowed)
        if (errors <= limits).all():
            return None
        n, k = divmod(int((errors / limits).argmax()), self.problem.K)
        return (
            f"error {errors[n, k]:.1e} in image {n}, channel {k}; the limit is {limits[n, k]:.1e}"
        )

    def _slice_errors(self, y: torch.Tensor) -> torch.Tensor:
        """[N, K]: the relative L2 error of each image's each output channel."""
        return self._slice_norms(y.double() - self.exact) / self._scale

    def _slice_norms(self, y: torch.Tensor) -> torch.Tensor:
        return y.where(self.exact.isfinite(), 0).flatten(2).norm(dim=2)

    @functools.cached_property
    def _scale(self) -> torch.Tensor:
        size = self.exact
        if self.problem.P * self.problem.Q < FEW_ELEMENTS:
            bias = None if self.bias is None else self.bias.abs()
            size = self._float64(self.x.abs(), self.w.abs(), bias)
        return self._slice_norms(size).clamp(min=torch.finfo(torch.float64).tiny)

    @functools.cached_property
    def _sequential_errors(self) -> torch.Tensor:
        """Of an fp32 sum in (c, r, s) order. Where that overflows, it excuses nothing."""
        p = self.problem
        windows = self._padded(self.x.float()).unflatten(1, (p.groups, -1))  # [N, G, C, H, W]
        for axis in (0, 1):
            windows = windows.unfold(3 + axis, p.reach[axis], p.stride[axis])
        windows = windows[..., :: p.dilation[0], :: p.dilation[1]]  # [N, G, C, P, Q, R, S]
        inputs = windows.permute(2, 5, 6, 0, 1, 3, 4).unsqueeze(5)  # [C, R, S, N, G, 1, P, Q]
        weights = self.w.float().unflatten(0, (p.groups, -1))
        weights = weights.permute(2, 3, 4, 0, 1)[..., None, None]  # [C, R, S, G, K, 1, 1]

        y = inputs.new_zeros(p.N, p.groups, p.K // p.groups, p.P, p.Q)
        for c, r in itertools.product(range(p.C // p.groups), range(p.R)):
            for x, w in zip(inputs[c, r], weights[c, r], strict=True):
                y.addcmul_(x, w)
        y = y.flatten(1, 2) + (0 if self.bias is None else self.bias[:, None, None])
        return self._slice_errors(y).nan_to_num(nan=0, posinf=0)

    def _float64(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        p, bias = self.problem, None if bias is None else bias.double()
        x, w = self._padded(x.double()).contiguous(), w.double().contiguous()
        return F.conv2d(x, w, bias, p.stride, 0, p.dilation, p.groups)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, self.problem.pad_widths)
