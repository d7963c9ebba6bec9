"""The epilogue: all that happens between the last MMA and the store.

    y = activation(norm(sum + bias) + residual)     or     activation(norm(sum + bias)) + residual

A new step goes into `Output` and `Epilogue`, and into `load_per_channel` or `apply_epilogue`. Rungs
pass those records along. Only `tma` looks inside, to fetch a residual and to give moments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_conv.core.activations import in_triton, leaky_relu
from triton_conv.core.problem import Problem
from triton_conv.kernels.common.args import aligned_view_of, strides_in, varying
from triton_conv.kernels.common.indexing import divide, offset_of, unravel, within
from triton_conv.kernels.common.workarounds import FIRST_AXIS_WINS, each_constant, fills

# Of the block that is stored. Threads are spread along it, unless the channels are adjacent.
PIXEL_AXIS = tl.constexpr(0 if FIRST_AXIS_WINS.value else 1)


class Norm(NamedTuple):
    """(z - mean) / sqrt(variance + eps) * scale + shift. Each vector is [K], or None.

    With all four, this is BatchNorm in eval mode. The kernel reads the layer's own tensors, so no
    folded copy of the weight has to be made, rounded again, or kept up to date.
    """

    mean: Any = None
    variance: Any = None
    scale: Any = None
    shift: Any = None
    eps: tl.constexpr = None  # None if there is no norm at all


class Output(NamedTuple):
    """On the host: the tensor that a launcher writes, and those that its epilogue reads."""

    y: torch.Tensor
    bias: torch.Tensor | None = None
    norm: Any = None  # a `Norm`
    residual: torch.Tensor | None = None  # of y's shape
    residual_last: bool = False
    residual_slope: float | None = None  # the residual is stored as its leaky ReLU with this slope
    moments: Any = None  # the `Moments` of y, if they are wanted. A rung need not give them
    next_norm: Any = None  # the `NormTensors` of a norm that follows the launch
    x_scales: torch.Tensor | None = None  # of an input that comes in fp8, expanded to y's shape

    @property
    def reads_more_than_bias(self) -> bool:
        return self.norm is not None or self.residual is not None

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Output":
        """Take the same view of y and of all that has its shape. It must keep every channel."""
        residual = None if self.residual is None else view(self.residual)
        x_scales = None if self.x_scales is None else view(self.x_scales)
        return self._replace(y=view(self.y), residual=residual, x_scales=x_scales)

    def part(self, index: tuple[slice, ...]) -> "Output":
        return self.viewed(lambda tensor: tensor[index])


class PhaseLayout(NamedTuple):
    """Where in y a transposed layer's phases go. `Phases` in core/problem.py has the formula."""

    offsets: tl.tuple
    size: tl.tuple  # of y
    counts: tl.tuple  # those that are stored together count as one. From here on, all is constant
    stride: tl.tuple
    dilation: tl.tuple
    K: tl.constexpr
    together: tl.constexpr
    along_channels: tl.constexpr  # for `store_block`


class Epilogue(NamedTuple):
    """The same for a kernel. Where a field is None, the compiler removes its step."""

    y: Any  # an `AlignedView`, or a `TensorView` for a kernel that stores its own way
    bias: tl.tensor
    norm: Norm  # Triton cannot compare a record with None if it holds a None
    residual: tl.tensor  # it lies in memory as y does, and shares its offsets
    marks: tl.tensor  # for the outputs that need a recomputation: see marks.py
    phases: Any  # a `PhaseLayout`, if the layer is transposed
    activation: Any  # a `triton.jit` function
    slope: tl.constexpr  # the activation's second argument
    residual_last: tl.constexpr
    residual_inverse_slope: tl.constexpr


def lies_like(tensor: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the tensor with y's shape and strides. It is copied only if it must be."""
    strides = zip(y.shape, tensor.stride(), y.stride(), strict=False)
    if tensor.shape == y.shape and all(size == 1 or own == other for size, own, other in strides):
        return tensor
    return y.new_empty_strided(y.shape, y.stride()).copy_(tensor)


def epilogue_of(
    out: Output, problem: Problem | None = None, marks: torch.Tensor | None = None, vector: int = 1
) -> Epilogue:
    """Return the kernel's record of `out`.

    With no `problem`, there are no phases and no activation. `vector` is `aligned_view_of`'s.
    """
    layout, (activation, slope) = None, in_triton(problem.activation if problem else None)
    if problem and (phases := problem.phases):
        counts = *phases.counts[:-1], phases.counts[-1] // phases.together
        layout = PhaseLayout(
            varying(*phases.offsets), varying(*out.y.shape[2:]),
            each_constant(counts), each_constant(phases.stride), each_constant(phases.dilation),
            tl.constexpr(phases.K), tl.constexpr(phases.together),
            along_channels=tl.constexpr(out.y.stride(1) == 1 and phases.K % 2 == 1),
        )  # fmt: skip
    residual = None if out.residual is None else lies_like(out.residual, out.y)
    inverse_slope = tl.constexpr(1 / out.residual_slope) if out.residual_slope else None
    return Epilogue(
        aligned_view_of(out.y, vector), out.bias, out.norm or Norm(), residual, marks, layout,
        activation, slope, tl.constexpr(out.residual_last), inverse_slope,
    )  # fmt: skip


class Pixels(NamedTuple):
    """The rows of a tile. Each block is [PIXELS]."""

    n: tl.tensor
    coords: tl.tuple
    exists: tl.tensor  # false where the tile hangs over the output's end


@triton.jit
def add_bias(acc: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add the bias, if there is one. `channel` broadcasts against `acc`."""
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + channel, mask=mask)
    return acc


class PerChannel(NamedTuple):
    """The bias and the norm as one multiply-add."""

    factor: tl.tensor
    offset: tl.tensor


@triton.jit
def load_per_channel(epilogue: Epilogue, channel: tl.tensor, mask: tl.tensor) -> PerChannel:
    """Load what `apply_epilogue` needs of these output channels. That serves all their pixels."""
    factor, offset = tl.full(channel.shape, 1, tl.float32), tl.zeros(channel.shape, tl.float32)
    if epilogue.bias is not None:
        offset = tl.load(epilogue.bias + channel, mask).to(tl.float32)
    if epilogue.norm.eps is not None:
        if epilogue.norm.mean is not None:
            offset -= tl.load(epilogue.norm.mean + channel, mask)
        if epilogue.norm.variance is not None:
            variance = tl.load(epilogue.norm.variance + channel, mask).to(tl.float32)
            factor = tl.rsqrt(variance + epilogue.norm.eps)
        if epilogue.norm.scale is not None:
            factor *= tl.load(epilogue.norm.scale + channel, mask)
        offset *= factor
        if epilogue.norm.shift is not None:
            offset += tl.load(epilogue.norm.shift + channel, mask)
    return PerChannel(factor, offset)


@triton.jit
def activate(z: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if SLOPE is not None:
        z = ACTIVATION(z, SLOPE)
    elif ACTIVATION is not None:
        z = ACTIVATION(z)
    return z


@triton.jit
def apply_epilogue(
    acc: tl.tensor, epilogue: Epilogue, per_channel: PerChannel, residual: tl.tensor
) -> tl.tensor:
    """Return the outputs in y's dtype. `residual` is a block like `acc`, or None."""
    if epilogue.norm.eps is not None:
        acc = acc * per_channel.factor + per_channel.offset
    elif epilogue.bias is not None:
        acc += per_channel.offset
    if epilogue.residual_inverse_slope is not None:  # the inverse of a leaky ReLU is another one
        residual = leaky_relu(residual.to(tl.float32), epilogue.residual_inverse_slope)
    if residual is not None and not epilogue.residual_last:
        acc += residual
    acc = activate(acc, epilogue.activation, epilogue.slope)
    if residual is not None and epilogue.residual_last:
        acc += residual
    return acc.to(epilogue.y.ptr.dtype.element_ty)


@triton.jit
def store_outputs(
    acc: tl.tensor, epilogue: Epilogue, per_channel: PerChannel, offsets: tl.tensor, mask: tl.tensor
) -> None:
    """Apply the epilogue to the sums that belong at these offsets in y, and store them."""
    residual = None
    if epilogue.residual is not None:
        residual = tl.load(epilogue.residual + offsets, mask=mask, other=0.0)
    tl.store(epilogue.y.ptr + offsets, apply_epilogue(acc, epilogue, per_channel, residual), mask)


@triton.jit
def store_block(
    acc: tl.tensor, epilogue: Epilogue, channel: tl.tensor, channel_exists: tl.tensor,
    pixel_offsets: tl.tensor, channel_offsets: tl.tensor, mask: tl.tensor,
    ALONG_CHANNELS: tl.constexpr = False,
) -> None:  # fmt: skip
    """Apply the epilogue to a block, and store it.

    `acc` and `mask` are [PIXELS, K]. An element's offset is its pixel's plus its channel's.
    ALONG_CHANNELS is for columns that are adjacent in memory, though Triton cannot prove it, as
    with the phases of an RGB image. Adjacent threads then take adjacent columns.
    """
    if (PIXEL_AXIS == 0) != ALONG_CHANNELS:
        channel, channel_exists = channel[None, :], channel_exists[None, :]
        offsets = pixel_offsets[:, None] + channel_offsets[None, :]
    else:
        channel, channel_exists = channel[:, None], channel_exists[:, None]
        acc, mask, offsets = acc.T, mask.T, pixel_offsets[None, :] + channel_offsets[:, None]
    per_channel = load_per_channel(epilogue, channel, channel_exists)
    store_outputs(acc, epilogue, per_channel, offsets, mask)


@triton.jit
def repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return values[:, None].broadcast_to(values.numel, TIMES).reshape(values.numel * TIMES)


@triton.jit
def store_phases(
    acc: tl.tensor, epilogue: Epilogue, layout: PhaseLayout, pixels: Pixels,
    first: tl.tensor, existing: tl.tensor,
) -> None:  # fmt: skip
    """Store a tile of a transposed layer, whose columns are phases as well as channels.

    F phases that are neighbours in y become further rows, so that the store is coalesced.
    """
    F: tl.constexpr = layout.together
    PIXELS: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1] // F
    acc = acc.reshape(PIXELS, COLUMNS, F).permute(0, 2, 1).reshape(PIXELS * F, COLUMNS)

    columns = tl.arange(0, COLUMNS)
    rest, k = divide(columns + first // F, layout.K)
    group, phase = unravel(rest, layout.counts)
    k, k_exists = group * layout.K + k, columns * F < existing
    mask, starts, shifts = repeated(pixels.exists, F)[:, None] & k_exists[None, :], (), ()
    for axis in tl.static_range(len(phase)):
        start = repeated(pixels.coords[axis], F) * layout.stride[axis] + layout.offsets[axis]
        shift = phase[axis] * layout.dilation[axis]  # [COLUMNS], and `start` is [PIXELS * F]
        if axis == len(phase) - 1:
            start, shift = start + tl.arange(0, PIXELS * F) % F * layout.dilation[axis], shift * F
        mask &= within(start[:, None] + shift[None, :], layout.size[axis])
        starts, shifts = starts + (start,), shifts + (shift,)

    strides = strides_in(epilogue.y)
    pixel_offsets = repeated(pixels.n, F).to(tl.int64) * strides[0] + offset_of(starts, strides)
    channel_offsets = k.to(tl.int64) * strides[1] + offset_of(shifts, strides)
    store_block(
        acc, epilogue, k, k_exists, pixel_offsets, channel_offsets, mask, layout.along_channels
    )


@triton.jit
def run_epilogue(
    acc: tl.tensor, epilogue: Epilogue, pixels: Pixels, group: tl.tensor, first_k: tl.tensor,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """Finish and store a [PIXELS, K] tile: the channels from `first_k` on, of a group of K."""
    BLOCK_K: tl.constexpr = acc.shape[1]
    first, existing = group * K + first_k, BLOCK_K if fills(BLOCK_K, K) else K - first_k
    if epilogue.phases is not None:
        store_phases(acc, epilogue, epilogue.phases, pixels, first, existing)
    else:
        strides, columns = strides_in(epilogue.y), tl.arange(0, BLOCK_K)
        # With the first channel in the pixel's offset, the columns are constants and cost little.
        pixel_offsets = pixels.n.to(tl.int64) * strides[0] + offset_of(pixels.coords, strides)
        pixel_offsets += tl.cast(first, tl.int64) * strides[1]
        channel_offsets, k_exists = columns.to(tl.int64) * strides[1], columns < existing
        mask = pixels.exists[:, None] & k_exists[None, :]
        store_block(acc, epilogue, columns + first, k_exists, pixel_offsets, channel_offsets, mask)
