"""The direct sum that fast kernels fall back on, for data that they would get wrong.

Only the GPU sees the data, so it decides, and the host never waits. Either a program calls
`sum_directly` for its own outputs, or a launch is made to depend on flags by `OnlyIf`.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from triton_conv.kernels.common.floats import MINUS_ZERO
from triton_conv.kernels.common.indices import offset_of, unravel, within
from triton_conv.kernels.common.launching import IN_INTERPRETER, Varying, packed, varying
from triton_conv.problem import Problem


@triton.jit
def is_spoiled(acc: tl.tensor, AXIS: tl.constexpr = None) -> tl.tensor:
    """Whether a block of sums holds inf or NaN. Those give NaN when multiplied by zero.

    Testing the bits would be simpler, but is miscompiled for a sum that comes straight from tl.dot:
    the machine code tests the zeros that the sum started from.
    """
    return tl.sum(acc * 0.0, AXIS) != 0


def originals_of(x: torch.Tensor, w: torch.Tensor, problem: Problem) -> tuple[Any, ...]:
    """The operands as the rung got them, in the one argument that `sum_directly` needs."""
    layer = problem.weight_shape[2:], problem.stride, problem.padding, problem.dilation
    places, filters = math.prod(layer[0]), len(w) * w.shape[1] // x.shape[1]
    transposed = (
        problem.phases is not None and max(problem.stride) == 1
    )  # folded rows have a stride
    facts = places, filters, int(problem.filled), int(transposed)
    axes = (tuple(map(tl.constexpr, values)) for values in layer)
    sizes = varying(*x.stride()), varying(*w.stride()), varying(*x.shape[2:]), Varying(w.shape[1])
    return x, w, *sizes, *axes, *map(tl.constexpr, facts)


@triton.jit
def load_terms(
    originals: tl.tuple, n: tl.tensor, k: tl.tensor, places: tl.tuple, tap: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Products of y[n, k, *places]. The arguments broadcast. Past the last tap are zeros."""
    x_ptr, w_ptr, x_strides, w_strides, size, C = originals[:6]
    filter_size, stride, padding, dilation, _, filters, filled, transposed = originals[6:]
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
    # Terms that the real layer does not have: see spreading.py. A transposed one has no padding.
    x = tl.where((w.to(tl.int32, bitcast=True) == MINUS_ZERO) & (filled != 0), 0.0, x)
    return x * tl.where(~inside & (transposed != 0), 0.0, w)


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
def is_raised(flag_ptr: tl.tensor) -> tl.tensor:
    return tl.load(flag_ptr) != 0


@triton.jit
def only_if_kernel(
    flag: tl.tuple, TEST: tl.constexpr, KERNEL: tl.constexpr, arguments: tl.tuple
) -> None:
    if IN_INTERPRETER:  # there a constant in a tuple keeps its wrapper, and acts as no int does
        if TEST(*[it.value if isinstance(it, tl.constexpr) else it for it in flag]):
            KERNEL(*[it.value if isinstance(it, tl.constexpr) else it for it in arguments])
    elif TEST(*flag):
        KERNEL(*arguments)


class OnlyIf:
    """`OnlyIf(flag, kernel)[grid](...)` is `kernel[grid](...)`, unless flag[0] is zero by then.

    With another `test`, `flag` is a tuple of its arguments, and each program runs if it holds.
    """

    def __init__(
        self, flag: Any, kernel: triton.JITFunction, test: triton.JITFunction = is_raised
    ) -> None:
        self.flag, self.kernel, self.test = (flag,) if test is is_raised else flag, kernel, test

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        parameters = inspect.signature(self.kernel.fn).parameters

        def launch(*positional: Any, **keywords: Any) -> None:
            given = dict(zip(parameters, positional, strict=False)) | keywords
            programs = grid(given) if callable(grid) else grid
            arguments = packed(self.kernel, **{name: given.pop(name) for name in parameters})
            only_if_kernel[programs](self.flag, self.test, self.kernel, arguments, **given)

        return launch


@triton.jit
def meets_a_flagged_image(
    flags_ptr: tl.tensor, N: tl.tensor, image_size: tl.tensor,
    BLOCK: tl.constexpr, PROGRAMS_A_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    n = (tl.program_id(0) // PROGRAMS_A_BLOCK * BLOCK + tl.arange(0, BLOCK)) // image_size
    return tl.max(tl.load(flags_ptr + n, mask=n < N, other=0)) != 0


def only_flagged_images(
    flags: torch.Tensor, kernel: triton.JITFunction,
    image_size: int, block: int, programs_a_block: int = 1,
) -> OnlyIf:  # fmt: skip
    """With a flag for each image. The kernel counts its work through the batch, in blocks."""
    sizes = varying(len(flags), image_size)
    flag = packed(meets_a_flagged_image, flags, *sizes, block, programs_a_block)
    return OnlyIf(flag, kernel, meets_a_flagged_image)


def may_spoil(problem: Problem) -> bool:
    """An inf cannot be split, and a zero that a lowering added turns it into a NaN."""
    return problem.dtype == torch.float32 or problem.filled or problem.phases is not None
