"""What a named `fft` falls back on where a tile is not finite: a plain sum, in the same launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import ConvShape, TensorView, Varying, shape_of, varying
from triton_conv.kernels.common.indexing import offset_of, unravel, window_starts, within
from triton_conv.kernels.fft.spectrum import offset_2d


class DirectSum(NamedTuple):
    """The operands as the rung got them."""

    x: TensorView
    w: TensorView
    input_size: tl.tuple
    C: tl.tensor  # of one group. Unlike SHAPE.C, it may change with no new kernel
    end: None = None  # as in `ConvSizes`


def direct_sum_of(x: Tensor, w: Tensor, problem: Problem) -> tuple[DirectSum, ConvShape]:
    """Return the direct sum's arguments. `x` and `w` may be a part of the problem's channels."""
    x_view, w_view = (TensorView(it, varying(*it.stride())) for it in (x, w))
    operands = DirectSum(x_view, w_view, varying(*x.shape[2:]), Varying(w.shape[1]))
    return operands, shape_of(problem, 1)._replace(K=len(w) * w.shape[1] // x.shape[1])


@triton.jit
def sum_directly(
    operands: DirectSum, n: tl.tensor, k: tl.tensor, coords: tl.tuple, mask: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return y[n, k, *coords] where `mask` holds, one term at a time. The arguments broadcast.

    The channel k must exist. Keep the block small, or the fast path loses registers to it.
    """
    x, w = operands.x, operands.w
    starts, acc, crs = window_starts(coords, SHAPE), tl.zeros(mask.shape, tl.float32), 0
    while crs < operands.C * SHAPE.taps:
        c, tap = unravel(tl.cast(crs, tl.int32), SHAPE.filter)
        inputs, inside = (), mask
        for axis in tl.static_range(len(coords)):
            inputs += (starts[axis] + tap[axis] * SHAPE.dilation[axis],)
            inside = inside & within(inputs[axis], operands.input_size[axis])
        in_w = offset_2d(k, w.strides[0], c, w.strides[1]) + offset_of(tap, w.strides)
        in_x = offset_2d(n, x.strides[0], k // SHAPE.K * operands.C + c, x.strides[1])
        value = tl.load(x.ptr + in_x + offset_of(inputs, x.strides), mask=inside, other=0.0)
        acc, crs = acc + value * tl.load(w.ptr + in_w), crs + 1
    return acc
