"""A layer's place in the Python code that Inductor writes. A call goes straight to its plan.

    buf0_site = sites.Forward(globals(), layer="conv1", ...)
    ...
    buf0_site(x, w, None, out=buf0)

Inductor keeps that code on disk for later processes. So a site is made from plain values alone,
and its arguments are a stored format (see docs/formats.md).
"""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_conv.autotune import gpus
from triton_conv.core.formats import FP8
from triton_conv.core.geometry import Sizes
from triton_conv.core.problem import NextNorm, Problem
from triton_conv.pytorch.request import OperatorOptions
from triton_conv.runtime import tensors
from triton_conv.runtime.cache import plans, remember
from triton_conv.runtime.gradients import (
    GradientPlans,
    Needed,
    gradient_plans,
    run_gradients,
)
from triton_conv.runtime.internals import tf32_flags
from triton_conv.runtime.plan import Plan, is_heard, load_all, make_plan
from triton_conv.runtime.replay import Tensors
from triton_conv.runtime.target import PlanTarget

Example = tuple[Sizes, Sizes, torch.dtype] | None  # shape, strides and dtype


@dataclasses.dataclass(eq=False)
class Site:
    module: dict[str, Any]  # the generated code's globals, which hold its other sites too
    layer: str  # its name in the model
    options: Sequence[Any]  # the `OperatorOptions`
    device: str
    examples: Sequence[Example]  # the tensors of the call that was compiled
    is_static: bool  # whether every call is like that one

    def __post_init__(self) -> None:
        self.given = OperatorOptions(*self.options)
        self.is_loaded = gpus.INTERPRETED
        # TF32 follows torch's flag as it is in each call, just as cuDNN does in a compiled graph.
        first: Any = self.examples[0]
        self.follows_flag = first[2] == torch.float32 and self.given.precision == "torch"

    def plan(self, *metas: Any) -> Any:
        raise NotImplementedError

    def find(self, operands: Tensors) -> Any:
        """Return what `plan` makes of these tensors. A static site then needs no key but itself."""
        if not (self.is_loaded or is_heard()):
            self._load_module()
        layouts = [it if it is None else (it.shape, it.stride()) for it in operands]
        found = self._planned(layouts)
        if self.is_static and self.is_loaded and not self.follows_flag:
            remember(self, found)
        return found

    def _planned(self, layouts: Sequence[Any]) -> Any:
        key = self, *layouts, self.follows_flag and tf32_flags()
        if (found := plans.get(key)) is None:
            metas = (
                example and torch.empty_strided(*it, dtype=example[2], device="meta")
                for it, example in zip(layouts, self.examples, strict=True)
            )
            found = remember(key, self.plan(*metas))
        return found

    def _load_module(self) -> None:
        """Compile the kernels of all the graph's sites side by side."""
        sites = [it for it in self.module.values() if isinstance(it, Site)]
        found: list[Plan] = []
        for site in sites:
            # An example has only a guess for a size that depends on data. It may not be valid.
            with contextlib.suppress(ValueError):
                made = site._planned([it and it[:2] for it in site.examples])
                found += [made] if isinstance(made, Plan) else made.present
        load_all([(plan, ()) for plan in found])
        for site in sites:
            site.is_loaded = True

    def target(self, problem: Problem, inputs: Tensors, result: Tensor) -> PlanTarget:
        device, it = torch.device(self.device), self.given
        return PlanTarget(
            problem, inputs, result, device, gpus.gpu_of(device), it.kernel, it.strict
        )


@dataclasses.dataclass(eq=False)
class Forward(Site):
    """It takes a plan's inputs (see lowering/passes.py), and a result that Inductor allocated."""

    epilogue: dict[str, Any]  # fields of the `Problem`
    unfused: str  # why the next step of the model is not in the epilogue

    def __call__(self, *inputs: Tensor | None, out: Tensor) -> None:
        (plans.get(self) or self.find((*inputs, out))).run(*inputs, out=out)

    def plan(self, *metas: Any) -> Plan:
        (*inputs, y), request = metas, self.given.request()
        x, w, bias, *further = inputs
        x = x.to(w.dtype) if x.dtype == FP8 else x  # as it was before the norm's pass converted it
        problem = dataclasses.replace(request.problem(x, w.shape), **self.epilogue)
        if problem.next_norm:  # the generated code has it as a plain tuple
            problem = dataclasses.replace(problem, next_norm=NextNorm(*problem.next_norm))
        if problem.is_quantized:  # it is read where it lies, so no size needs chunks
            problem = dataclasses.replace(problem, workspace_bytes=sys.maxsize)
        residual = further[0] if problem.has_residual else None
        tensors.check_operands(meta=True, input=x, weight=w, bias=bias, residual=residual)
        tensors.check_bias(bias, problem.K)
        tensors.check_shape(y, problem.output_shape)
        if residual is not None:
            tensors.check_broadcast(residual, y.shape)
        return make_plan(self.target(problem, inputs, y), request.choice())


@dataclasses.dataclass(eq=False)
class Backward(Site):
    """It takes `dy`, `x` and `w`, of which it may not need one, and writes the needed gradients.

    The first of those is `out`. The bias is given only for going back through an activation.
    """

    needed: Sequence[bool]
    activation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.need = Needed(*self.needed)

    def __call__(
        self, dy: Tensor, x: Tensor | None, w: Tensor | None, bias: Tensor | None,
        *others: Tensor, out: Tensor,
    ) -> None:  # fmt: skip
        found = plans.get(self) or self.find((dy, x, w, bias, *others, out))
        results = self.need.spread((out, *others))
        run_gradients(found, dy, x, w, self.given.transposed, self.need.bias, bias, results)

    def plan(self, *metas: Any) -> GradientPlans:
        dy, x, w, bias, *others, first = metas
        dx, dw, _ = self.need.spread((first, *others))
        x, w = dx if x is None else x, dw if w is None else w
        dx = torch.empty_like(x) if dx is None else dx
        dw = torch.empty_like(w) if dw is None else dw
        tensors.check_operands(meta=True, gradient=dy, input=x, weight=w)
        problem = self.given.request(self.activation).problem(x, dw.shape)
        if self.activation:  # no other kernel goes back through it, however large the sizes grow
            problem = dataclasses.replace(problem, workspace_bytes=sys.maxsize)
        for tensor, shape in ((dy, problem.output_shape), (x, dx.shape), (w, dw.shape)):
            tensors.check_shape(tensor, tuple(shape), "an operand")
        layer, activated = self.target(problem, (x, w, bias), dy), bool(self.activation)
        return gradient_plans(layer, self.needed, results=(dx, dw), activated=activated)
