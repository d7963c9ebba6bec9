"""All of a prepared layer but its tensors, and the operator that tracers see in its place."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import custom_op
from torch.utils import flop_counter

from triton_conv.autotune import configs
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.select import Choice
from triton_conv.core.geometry import check_ranks, result_shape
from triton_conv.core.problem import Problem, derived, from_key
from triton_conv.lowering.passes import as_run_by, core_of, core_weight
from triton_conv.pytorch import operators
from triton_conv.pytorch.operators import Layer
from triton_conv.pytorch.request import operator_options
from triton_conv.runtime import tensors
from triton_conv.runtime.cache import key_of, plans, remember
from triton_conv.runtime.gradients import Needed
from triton_conv.runtime.internals import OutOfResources
from triton_conv.runtime.plan import Plan, make_plan
from triton_conv.runtime.recorder import record
from triton_conv.runtime.target import target_of

VERSION = 3
Held = Sequence[Tensor | None]  # what `Rung.prepare` made of the weight


@dataclasses.dataclass(frozen=True)
class Recipe:
    problem: Problem  # that it was prepared for
    kernel: str  # as it was asked for: the rung's name, or "auto"
    rung: Rung
    config: triton.Config
    strides: tuple[int, ...]  # of the caller's weight, whose layout has a say in the result's

    @functools.cached_property
    def text(self) -> str:
        """Return the recipe as pickles and exported programs store it. See docs/formats.md."""
        return json.dumps({
            "version": VERSION, "problem": self.problem.key,
            "workspace_bytes": self.problem.workspace_bytes, "kernel": self.kernel,
            "rung": self.rung.name, "config": configs.to_json(self.config), "strides": self.strides,
        })  # fmt: skip

    @classmethod
    def read(cls, text: str) -> "Recipe":
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError(f"this layer is of version {fields['version']}; upgrade triton_conv")
        problem, rung = from_key(fields["problem"]), RUNGS[fields["rung"]]
        problem = dataclasses.replace(problem, workspace_bytes=fields["workspace_bytes"])
        config = configs.checked(configs.from_json(fields["config"]), rung.space)
        return cls(problem, fields["kernel"], rung, config, tuple(fields["strides"]))

    def transform(self, w: Tensor) -> Held:
        if not self.rung.prepare:
            return ()
        core = as_run_by(self.rung, core_of(self.problem))
        try:
            return self.rung.prepare(core_weight(w, self.problem, self.rung), core, self.config)
        except OutOfResources:  # with nothing held, a call meets the same kernel, and falls back
            return ()

    def result_format(self, x: Tensor) -> torch.memory_format:
        like = torch.empty_strided(self.problem.weight_shape, self.strides, device="meta")
        return tensors.result_format(x, like)

    def plan(
        self, x: Tensor, w: Tensor, bias: Tensor | None, held: Held, out: Tensor | None
    ) -> Plan:
        """Plan a call. The rung and the config stay at any size, since what is held is theirs."""
        first = self.problem
        tensors.check_operands(input=x, weight=w, bias=bias, out=out)
        check_ranks(x.shape, w.shape, first.rank)
        tensors.check_shape(w, first.weight_shape, "weight")
        tensors.check_bias(bias, first.K)
        problem = derived(
            first, x.shape, w.shape, first.geometry, dtype=x.dtype, layout=tensors.layout_of(x)
        )
        shape, layout = problem.output_shape, self.result_format(x)
        if out is None:
            out = torch.empty(shape, dtype=x.dtype, device="meta", memory_format=layout)
        tensors.check_shape(out, shape)
        target = target_of(problem, (x, w, bias, *held), out, self.kernel)
        return make_plan(target, Choice(self.config, "prepare"), self.rung)

    def check_held(self, w: Tensor, held: Held) -> None:
        """Check what is held: anyone may call an operator, and the kernels trust their input."""
        made: list[Any] = []
        record(lambda w: made.extend(self.transform(w)), [tensors.meta_like(w)], w.device)
        if _kinds(made) != _kinds(held):
            raise ValueError(f"held is not what {self.rung.name} makes of this weight")


def _kinds(held: Held) -> list[Any]:
    return [it if it is None else (it.shape, it.stride(), it.dtype, it.device) for it in held]


@custom_op("triton_conv::prepared", mutates_args=())
def prepared(
    x: Tensor, w: Tensor, bias: Tensor | None, held: Sequence[Tensor | None], recipe: str
) -> Tensor:
    """Run a prepared layer. With nothing `held`, it transforms the weight in the call."""
    x, w, bias = map(tensors.resolved, (x, w, bias))
    if (plan := plans.get(key := key_of(x, w, bias, None, (recipe, *_kinds(held))))) is None:
        read = Recipe.read(recipe)
        if held:
            read.check_held(w, held)
        plan = remember(key, read.plan(x, w, bias, held, None))
    return plan.run(x, w, bias, *held)


@prepared.register_fake
def _empty_result(x: Tensor, w: Tensor, bias: Any, held: Held, recipe: str) -> Tensor:
    read = Recipe.read(recipe)
    shape = result_shape(x.shape, w.shape, read.problem.geometry, False)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=read.result_format(x))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, held, text = inputs
    recipe = Recipe.read(text)
    options = operator_options(
        recipe.problem.geometry, False, recipe.kernel, recipe.problem.precision
    )
    # torch takes a list as one argument with no gradient, unless it holds tensors alone.
    ctx.for_held = None if any(it is None for it in held) else [None] * len(held)
    ctx.layer = Layer.of(x, w, options)
    ctx.save_for_backward(w)


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (w,) = ctx.saved_tensors
    dx, _, _ = ctx.layer.gradients(dy, None, w, Needed(input=True, weight=False, bias=False))
    return dx, None, None, ctx.for_held, None


def _flops(x: Any, w: Any, *_: Any, out_shape: Any) -> int:
    return flop_counter.conv_flop_count(x, w, out_shape)


prepared.register_autograd(_backward, setup_context=_save)
operators.count_flops_as("prepared", _flops)
