"""Opening what users stored with an earlier release. docs/formats.md lists the versions."""

import importlib
import sys
import types
from typing import Any

import torch
import triton
from torch import Tensor

from triton_conv.autotune.registry import RUNGS
from triton_conv.core.geometry import Padding
from triton_conv.core.problem import describe
from triton_conv.pytorch.call import call
from triton_conv.pytorch.operators import Layer
from triton_conv.pytorch.recipe import Recipe
from triton_conv.pytorch.request import OPTIONS_SCHEMA, ConvRequest, Ints, OperatorOptions
from triton_conv.runtime.gradients import Needed

# A version 1 pickle of `Prepared` holds its whole plan, down to the rung's functions. Pickle must
# find every such name, although only the tensors, the problem, the rung and the config are used.
VERSION_1_NAMES = {
    "plan": "Plan Settings",
    "replay": "Replays",
    "problem": "Problem",
    "geometry": "Geometry Padding",
    "costs": "direct_steps tensor_core fft fft_steps",
    "registry": "Rung _fp32_only _one_row_fits _one_tile_fits",
    "autotune.model": "tensor_core gemm_shared fft fft_shared",
    "autotune.spaces": "Space _default_tensor_core_config _tensor_core_misfit"
    " _default_fft_config _fft_misfit",
    "kernels.tensor_core.launch": "conv2d_tensor_core split_weight",
    "kernels.tensor_core.split": "Split",
    "kernels.fft.launch": "conv2d_fft transform_weight",
}


class Retired:
    """It keeps the attributes that pickle gives it, and does nothing."""

    def __new__(cls, *fields: object) -> "Retired":
        return super().__new__(cls)


def let_pickle_find_version_1() -> None:
    for suffix, names in VERSION_1_NAMES.items():
        name = f"triton_conv.{suffix}"
        if name not in sys.modules and not importlib.util.find_spec(name):
            sys.modules[name] = types.ModuleType(name)
        for attribute in names.split():
            vars(importlib.import_module(name)).setdefault(attribute, Retired)


def prepared_from_version_1(state: dict[str, Any]) -> tuple[Tensor, Tensor | None, Recipe]:
    w, plan = state["_weight"], state["_plan"]
    old, rung = plan.problem, plan.rung.name
    problem = describe(
        (old.N, old.C, old.H, old.W), w.shape,
        old.stride, Padding(old.padding, old.padding_end), old.dilation, old.groups,
        dtype=old.dtype, precision=old.precision, workspace_bytes=old.workspace_bytes,
    )  # fmt: skip
    return (
        w,
        state["_bias"],
        Recipe(problem, rung, RUNGS[rung], plan.config, state["_layout"].stride()),
    )


def fx_call(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, options: tuple[Any, ...],
    kernel: str, precision: str, config: triton.Config | None, out: Tensor | None,
    activation: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Graphs that torch.fx saved in 0.1 name this as `triton_conv.call.call`."""
    stride, padding, dilation, groups, *output_padding = options
    request = ConvRequest(
        rank, stride, padding, dilation, groups, kernel, precision, config, activation
    )
    if output_padding:
        request = request._replace(transposed=True, output_padding=output_padding[0])
    return call(request, x, w, bias, out, residual)


# Graphs of a backward pass that were saved in 0.1 hold these two operators.

_library = torch.library.Library("triton_conv", "FRAGMENT")
_library.define("bias_gradient(Tensor dy) -> Tensor")
_library.define(
    "weight_gradient(Tensor x, Tensor dy, SymInt[] weight_shape, bool channels_last, "
    f"{OPTIONS_SCHEMA.removeprefix('bool transposed, str config, ')}) -> Tensor"
)


def _weight_gradient(x: Tensor, dy: Tensor, shape: Ints, channels_last: bool, *rest: Any) -> Any:
    layer = Layer(x.shape, shape, channels_last, OperatorOptions(False, "", *rest))
    _, dw, _ = layer.gradients(dy, x, None, Needed(input=False, weight=True, bias=False))
    return dw


_library.impl("weight_gradient", _weight_gradient, "CompositeImplicitAutograd")
_library.impl("bias_gradient", lambda dy: dy.flatten(2).sum((0, 2)), "CompositeImplicitAutograd")
