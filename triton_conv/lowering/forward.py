"""A convolution of any rank as 2-D ones: a signal is an image of one row; for volumes see depth."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch

from triton_conv.geometry import Geometry, Padding
from triton_conv.lowering import depth
from triton_conv.plan import Plan, Settings, make_plan
from triton_conv.tensors import layout_of

Tensor = torch.Tensor
Observer = Callable[[Plan, Tensor, Tensor | None, str], None]  # input, bias, kernel
_observer = contextvars.ContextVar[tuple[Observer, bool] | None]("observer", default=None)


@contextlib.contextmanager
def observed_by(observer: Observer, launch: bool = True) -> Iterator[None]:
    """Tell `observer` of every 2-D problem that this thread comes to in the block."""
    token = _observer.set((observer, launch))
    try:
        yield
    finally:
        _observer.reset(token)


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, geometry: Geometry, settings: Settings
) -> None:
    """Write the convolution into `y`. The shapes have been checked."""
    if min(geometry.padding.before + geometry.padding.after) < 0:
        x, geometry = cropped(x, geometry)
        if 0 in x.shape[2:]:
            return fill_with_bias(y, bias)

    if x.dim() == 3:
        x, w, y, geometry = x.unsqueeze(2), w.unsqueeze(2), y.unsqueeze(2), as_row(geometry)
    elif x.dim() == 5:
        return _convolve_volumes(x, w, bias, y, geometry, settings)

    plan = make_plan(x.shape, layout_of(x), w, geometry, settings)
    observer, launch = _observer.get() or (None, True)
    if observer:
        observer(plan, x, bias, settings.kernel)
    if launch:
        plan.launch(x, w, bias, y)


def _convolve_volumes(
    x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, geometry: Geometry, settings: Settings
) -> None:
    flat_w, (flat_geometry, flat_settings) = depth.fold(w), depth.flattened(geometry, settings)
    for images, layers in depth.chunks(x, w, y, settings.workspace_bytes):
        stacked = depth.stack(x[images], w.shape[2], layers, geometry)
        target = y[images, :, layers].transpose(1, 2)  # [N, Z, K, P, Q]
        in_place = len(target) == 1 or target.stride(0) == target.shape[1] * target.stride(1)
        result = target if in_place else target.new_empty(target.shape)
        convolve(stacked, flat_w, bias, result.flatten(0, 1), flat_geometry, flat_settings)
        if not in_place:
            target.copy_(result)
        del stacked, result  # before the next chunk asks for its own


def as_row(geometry: Geometry) -> Geometry:
    stride, (before, after), dilation, groups = geometry
    return Geometry((1, *stride), Padding((0, *before), (0, *after)), (1, *dilation), groups)


def cropped(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """Cut off what a negative padding stands for. Nothing may be left."""
    before, after = geometry.padding
    kept = [
        slice(max(-start, 0), max(size + min(end, 0), 0))
        for start, size, end in zip(before, x.shape[2:], after, strict=True)
    ]
    padding = Padding(tuple(max(n, 0) for n in before), tuple(max(n, 0) for n in after))
    return x[:, :, *kept], geometry._replace(padding=padding)


def fill_with_bias(y: Tensor, bias: Tensor | None) -> None:
    """What an output holds where no tap meets the input."""
    if bias is None:
        y.zero_()
    else:
        y.movedim(1, -1).copy_(bias)
