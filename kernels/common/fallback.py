"""What `fft` and `fft_repair` fall back on. Only the GPU sees the data, so the host never waits.

Either a program calls `sum_directly` for its own outputs, or `OnlyIf` makes a launch depend on a
flag. The other rungs mark their suspects, and guard/recompute.py replaces those.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.indices import offset_of, unravel, within
from triton_conv.kernels.common.launching import IN_INTERPRETER, Varying, packed, varying


def originals_of(x: torch.Tensor, w: torch.Tensor, problem: Problem) -> tuple[Any, ...]:
    """The operands as the rung got them, in the one argument that `sum_directly` needs."""
    layer = problem.weight_shape[2:], problem.stride, problem.padding, problem.dilation
    places, filters = math.prod(layer[0]), len(w) * w.shape[1] // x.shape[1]
    axes = (tuple(map(tl.constexpr, values)) for values in layer)
    sizes = varying(*x.stride()), varying(*w.stride()), varying(*x.shape[2:]), Varying(w.shape[1])
    return x, w, *sizes, *axes, tl.constexpr(places), tl.constexpr(filters)


@triton.jit
def load_terms(
    originals: tl.tuple, n: tl.tensor, k: tl.tensor, places: tl.tuple, tap: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Products of y[n, k, *places]. The arguments broadcast. Past the last tap are zeros."""
    x_ptr, w_ptr, x_strides, w_strides, size, C = originals[:6]
    filter_size, stride, padding, dilation, _, filters = originals[6:]
    if IN_INTERPRETER:  # that of Triton 3.9 cannot use a comparison of two scalars in a mask
        tap += tl.zeros((1,), tl.int32)
    c, indices = unravel(tap, filter_size)
    inputs, inside = (), mask & (c < C)
    for axis in tl.static_range(len(places)):
        inputs += (places[axis] * stride[axis] - padding[axis] + indices[axis] * dilation[axis],)
        inside = inside & within(inputs[axis], size[axis])
    w_ptr += k.to(tl.int64) * w_strides[0] + c.to(tl.int64) * w_strides[1]
    w = tl.load(w_ptr + offset_of(indices, w_strides), mask=c < C, other=0.0).to(tl.float32)
    x_ptr += n.to(tl.int64) * x_strides[0] + (k // filters * C + c).to(tl.int64) * x_strides[1]
    x = tl.load(x_ptr + offset_of(inputs, x_strides), mask=inside, other=0.0).to(tl.float32)
    return x * w


@triton.jit
def sum_directly(
    originals: tl.tuple, n: tl.tensor, k: tl.tensor, places: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """y[n, k, *places] where `mask` holds, one tap at a time. The output channel k must exist.

    Keep the block small, or its registers are taken from the fast path too.
    """
    acc, tap = tl.zeros(mask.shape, tl.float32), 0
    while tap < originals[5] * originals[10]:
        acc += load_terms(originals, n, k, places, tl.cast(tap, tl.int32), mask)
        tap += 1
    return acc


@triton.jit
def only_if_kernel(flag_ptr: tl.tensor, KERNEL: tl.constexpr, arguments: tl.tuple) -> None:
    if tl.load(flag_ptr) != 0:
        if IN_INTERPRETER:  # there a constant in a tuple keeps its wrapper, and acts as no int does
            KERNEL(*[it.value if isinstance(it, tl.constexpr) else it for it in arguments])
        else:
            KERNEL(*arguments)


class OnlyIf:
    """`OnlyIf(flag, kernel)[grid](...)` is `kernel[grid](...)`, unless flag[0] is zero by then."""

    def __init__(self, flag: torch.Tensor, kernel: triton.JITFunction) -> None:
        self.flag, self.kernel = flag, kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        parameters = inspect.signature(self.kernel.fn).parameters

        def launch(*positional: Any, **keywords: Any) -> None:
            given = dict(zip(parameters, positional, strict=False)) | keywords
            programs = grid(given) if callable(grid) else grid
            arguments = packed(self.kernel, **{name: given.pop(name) for name in parameters})
            only_if_kernel[programs](self.flag, self.kernel, arguments, **given)

        return launch
