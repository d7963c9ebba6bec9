"""3-D as 2-D: each layer of the output is an image, and the filter's L layers become channels.

The input is [N, C, D, H, W], the weight [K, C, L, R, S], the output [N, K, Z, P, Q]. It is im2col
along the depth alone: the input is copied L times, in chunks that take half the workspace.
"""

import torch

from triton_conv.geometry import Geometry, Padding
from triton_conv.plan import Settings
from triton_conv.problem import cdiv


def flattened(geometry: Geometry, settings: Settings) -> tuple[Geometry, Settings]:
    stride, (before, after), dilation, groups = geometry
    flat = Geometry(stride[1:], Padding(before[1:], after[1:]), dilation[1:], groups)
    return flat, settings._replace(workspace_bytes=settings.workspace_bytes // 2)


def fold(w: torch.Tensor) -> torch.Tensor:
    """[K, C, L, R, S] -> [K, L * C, R, S]."""
    return w.transpose(1, 2).flatten(1, 2)


def chunks(
    x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, workspace_bytes: int
) -> list[tuple[slice, slice]]:
    """Images and layers of the output: whole images if one fits, else layers of one."""
    (N, C, _, H, W), (_, K, Z, P, Q) = x.shape, y.shape
    layer_bytes = (w.shape[2] * C * H * W + K * P * Q) * x.element_size()
    room = workspace_bytes // 2 // layer_bytes
    if N and not room:
        raise ValueError(
            f"one layer of this volume needs {2 * layer_bytes} bytes, "
            "more than TRITON_CONV_WORKSPACE_MB allows"
        )
    images, layers = max(room // Z, 1), max(min(room, Z), 1)
    return [
        (slice(n, n + images), slice(z, min(z + layers, Z)))
        for n in range(0, N, images)
        for z in range(0, Z, layers)
    ]


def stack(x: torch.Tensor, L: int, layers: slice, geometry: Geometry) -> torch.Tensor:
    """[N * layers, groups * L * C, H, W]: under each layer of the output, the L that it reads."""
    (N, channels, D, H, W), count = x.shape, layers.stop - layers.start
    layout = torch.channels_last if x.stride(1) == 1 < channels else torch.contiguous_format
    shape = N * count, L * channels, H, W
    stacked = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    targets = stacked.unflatten(1, (geometry.groups, L, -1)).unflatten(0, (N, count))
    source = x.transpose(1, 2).unflatten(2, (geometry.groups, -1))  # [N, D, groups, C, H, W]

    stride = geometry.stride[0]
    for tap, target in enumerate(targets.unbind(3)):
        start = layers.start * stride + tap * geometry.dilation[0] - geometry.padding.before[0]
        first = min(max(cdiv(-start, stride), 0), count)  # those before and after read padding
        end = min(max(cdiv(D - start, stride), first), count)
        target[:, :first].zero_()
        target[:, first:end].copy_(source[:, start + first * stride :: stride][:, : end - first])
        target[:, end:].zero_()
    return stacked
