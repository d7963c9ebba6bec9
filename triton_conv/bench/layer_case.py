"""A layer with its data: any rank, transposed or not, with or without the gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import triton_conv
from triton_conv.accuracy import BiasGradient, Judge, Reference, WeightGradient
from triton_conv.bench.case import Call
from triton_conv.layer import Layer

Tensor = torch.Tensor


def channels_last(tensor: Tensor) -> Tensor:
    """In any rank."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclasses.dataclass(frozen=True)
class LayerCase:
    x: Tensor
    w: Tensor
    bias: Tensor | None
    dy: Tensor
    problem: Layer

    @classmethod
    def random(cls, layer: Layer, device: str, bias: bool = False, seed: int = 0) -> "LayerCase":
        generator = torch.Generator(device).manual_seed(seed)
        shapes = layer.input_shape, layer.weight_shape, layer.output_shape[1:2], layer.output_shape
        x, w, b, dy = (
            torch.randn(shape, generator=generator, device=device, dtype=layer.dtype)
            for shape in shapes
        )
        case = cls(x, w, b if bias else None, dy, layer)
        return case.channels_last() if layer.layout == "channels_last" else case

    def channels_last(self) -> "LayerCase":
        x, w, dy = map(channels_last, (self.x, self.w, self.dy))
        return dataclasses.replace(self, x=x, w=w, dy=dy)

    def in_torch(self, wrap: Callable[[Any], Any] = lambda function: function) -> Call:
        function, options = getattr(F, self.problem.function), self.problem.options
        return self._call(wrap(lambda *operands: function(*operands, **options)))

    def on_triton(self, kernel: str = "auto", **keywords: Any) -> Call:
        keywords |= self.problem.options | {"kernel": kernel, "precision": self.problem.precision}
        return self._call(
            functools.partial(getattr(triton_conv, self.problem.function), **keywords)
        )

    def _call(self, function: Callable[..., Tensor]) -> Call:
        """It returns the output, and then the gradients if the layer asks for them."""
        operands = [tensor for tensor in (self.x, self.w, self.bias) if tensor is not None]

        def forward_and_backward() -> tuple[Tensor, ...]:
            leaves = [tensor.detach().requires_grad_() for tensor in operands]
            # On this thread, whose cuDNN plans no other contender has chosen: see `Flags.run`.
            with torch.autograd.set_multithreading_enabled(False):
                y = function(*leaves)
                return y.detach(), *torch.autograd.grad(y, leaves, self.dy)

        return forward_and_backward if self.problem.backward else lambda: (function(*operands),)

    def reference(self) -> "Judges":
        layer = self.problem
        judges: dict[str, Judge] = {"output": Reference(self.x, self.w, self.bias, layer)}
        if layer.backward:
            judges["input's gradient"] = Reference(self.dy, self.w, None, layer.adjoint)
            judges["weight's gradient"] = WeightGradient(self.x, self.dy, layer)
        if layer.backward and self.bias is not None:
            judges["bias's gradient"] = BiasGradient(self.dy, layer)
        return Judges(judges)


@dataclasses.dataclass
class Judges:
    """Judges all the results of a call as one."""

    judges: dict[str, Judge]

    @property
    def exact(self) -> list[Tensor]:
        return [judge.exact for judge in self.judges.values()]

    def error(self, results: Sequence[Tensor]) -> float:
        errors = [judge.error(y) for _, judge, y in self._paired(results)]
        return float(torch.tensor(errors).max())  # which keeps a NaN

    def violation(self, results: Sequence[Tensor]) -> str | None:
        faults = ((name, judge.violation(y)) for name, judge, y in self._paired(results))
        return next((f"{name}: {fault}" for name, fault in faults if fault), None)

    def _paired(self, results: Sequence[Tensor]) -> Iterator[tuple[str, Judge, Tensor]]:
        for (name, judge), y in zip(self.judges.items(), results, strict=True):
            y = y[:, None] if isinstance(judge, BiasGradient) else y
            yield name, judge, y if isinstance(judge, Reference) else y[None]
