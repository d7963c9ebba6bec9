"""3-D as 2-D: each layer of the output is an image, and the filter's L layers become channels.

The input is [N, C, D, H, W], the weight [K, C, L, R, S], the output [N, K, Z, P, Q]. It is im2col
along the depth alone: the input is copied L times, in chunks that take half the workspace.
"""

from collections.abc import Callable

from torch import Tensor

from triton_conv.core.geometry import Geometry, Padding
from triton_conv.core.problem import Problem, Refusal, cdiv, derived
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.wgrad import added_up

Launch = Callable[..., None]  # a rung's launcher, with its config already given


def flattened(problem: Problem, images: int) -> Problem:
    """Return the 2-D problem of a chunk that holds this many layers of output."""
    stride, (before, after), dilation, groups = problem.geometry
    return derived(
        problem,
        (images, problem.L * problem.C, problem.H, problem.W),
        (problem.K, problem.L * problem.C // groups, problem.R, problem.S),
        Geometry(stride[1:], Padding(before[1:], after[1:]), dilation[1:], groups),
        layout="channels_last" if problem.layout == "channels_last" else "nchw",
        workspace_bytes=problem.workspace_bytes // 2,
    )


def fold(w: Tensor) -> Tensor:
    """Turn a weight [K, C, L, R, S] into [K, L * C, R, S]."""
    return w.transpose(1, 2).flatten(1, 2)


def chunk_size(problem: Problem) -> tuple[int, int]:
    """Return a chunk's images and layers of output: whole images if one fits, or else layers."""
    N, K, Z, P, Q = problem.output_shape
    elements = problem.L * problem.C * problem.H * problem.W + K * P * Q
    room = problem.workspace_bytes // 2 // (elements * problem.dtype.itemsize)
    if N and not room:
        raise Refusal(
            f"one layer of this volume needs {2 * elements * problem.dtype.itemsize} bytes, "
            "more than TRITON_CONV_WORKSPACE_MB allows"
        )
    return min(max(room // Z, 1), N), min(room, Z)


def chunks(problem: Problem) -> list[tuple[slice, slice]]:
    (images, layers), Z = chunk_size(problem), problem.output_shape[2]
    return [
        (slice(n, n + images), slice(z, min(z + layers, Z)))
        for n in range(0, problem.N, images)
        for z in range(0, Z, layers)
    ]


def stack(x: Tensor, layers: slice, problem: Problem) -> Tensor:
    """Return [N * layers, groups * L * C, H, W]: for each output layer, the L that it reads."""
    (N, channels, D, H, W), count, geometry = x.shape, layers.stop - layers.start, problem.geometry
    if problem.layout == "channels_last":
        stacked = x.new_empty((N * count, H, W, problem.L * channels)).movedim(-1, 1)
    else:
        stacked = x.new_empty((N * count, problem.L * channels, H, W))
    targets = stacked.unflatten(1, (geometry.groups, problem.L, -1)).unflatten(0, (N, count))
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


def fprop(launch: Launch, x: Tensor, w: Tensor, out: Output, problem: Problem) -> None:
    """Run a volume's fprop on a rung that takes only images."""
    flat_w = fold(w)
    for images, layers in chunks(problem):
        stacked = stack(x[images], layers, problem)
        target = out.y[images, :, layers].transpose(1, 2)  # [N, Z, K, P, Q]
        in_place = len(target) == 1 or target.stride(0) == target.shape[1] * target.stride(1)
        result = target if in_place else target.new_empty(target.shape)
        flat_out = out._replace(y=result.flatten(0, 1))
        launch(stacked, flat_w, flat_out, flattened(problem, len(stacked)))
        if not in_place:
            target.copy_(result)
        del stacked, result, flat_out  # before the next chunk asks for its own


def wgrad(launch: Launch, x: Tensor, dy: Tensor, dw: Tensor, problem: Problem) -> None:
    """Run a volume's wgrad on a rung that takes only images."""

    def compute(chunk: tuple[slice, slice], part: Tensor) -> None:
        images, layers = chunk
        stacked = stack(x[images], layers, problem)
        flat_dy = dy[images, :, layers].transpose(1, 2).flatten(0, 1)
        launch(stacked, flat_dy, part, flattened(problem, len(stacked)))

    total = added_up(chunks(problem), compute, fold(dw))
    dw.transpose(1, 2).copy_(total.unflatten(1, (problem.L, -1)))
