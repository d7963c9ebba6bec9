"""The weight's gradient for any rank: which kernel takes it, and in what chunks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import triton

from triton_conv import registry
from triton_conv.autotune import gradients
from triton_conv.autotune.hardware import Gpu, gpu_of
from triton_conv.geometry import Geometry
from triton_conv.kernels.gradients import product, spectral, window
from triton_conv.lowering import depth
from triton_conv.lowering.forward import as_row, cropped
from triton_conv.plan import Settings, make_plan
from triton_conv.problem import Problem, cdiv
from triton_conv.tensors import layout_of

Tensor = torch.Tensor
Chunk = TypeVar("Chunk")


class Method(NamedTuple):
    launch: Callable[[Tensor, Tensor, Tensor, Problem, triton.Config], None]  # x, dy, dw
    config: triton.Config
    images: int  # at a time


@functools.lru_cache(1024)
def choose(problem: Problem, rung: str, named: bool, gpu: Gpu | None) -> Method:
    """Follow the rung of the forward pass, as far as the workspace allows."""
    grouped = not named and problem.groups > 1
    if rung == "depthwise" or (grouped and not registry.RUNGS["depthwise"].refusal(problem)):
        config = gradients.depthwise(problem, gpu)
        return Method(window.weight_gradient_depthwise, config, problem.N)
    if rung.startswith("fft") and (method := _by_fft(problem, gpu)):
        return method
    worth_splitting = not named and gpu and gpu.has_tf32 and problem.flops > gradients.LEAST_FLOPS
    if rung == "tensor_core" or worth_splitting:
        config = gradients.tensor_core(problem, gpu)
        room = problem.workspace_bytes - product.shares_bytes(problem, config)
        if (images := room // product.split_bytes(problem)) > 0:
            return Method(product.weight_gradient_tensor_core, config, images)
    return Method(product.weight_gradient_direct, product.DIRECT, problem.N)


def _by_fft(problem: Problem, gpu: Gpu | None) -> Method | None:
    fft = registry.RUNGS["fft"]
    if fft.refusal(problem):
        return None
    config = fft.choose_for(problem, gpu).config
    T = config.kwargs["T"]
    images = min(problem.workspace_bytes // 2 // spectral.tile_bytes(problem, T), problem.N)
    if not images:
        return None
    inner = spectral.swapped(dataclasses.replace(problem, N=images), T)
    if fft.space.misfit(config, inner):
        return None
    return Method(spectral.weight_gradient_fft, gradients.fft(inner, T, gpu), images)


def weight_gradient(
    x: Tensor, dy: Tensor, dw: Tensor, geometry: Geometry, settings: Settings
) -> None:
    """Write into `dw` the gradient of the convolution that takes `x` to the shape of `dy`."""
    if min(geometry.padding.before + geometry.padding.after) < 0:
        x, geometry = cropped(x, geometry)
    if x.numel() == 0:
        dw.zero_()
    elif x.dim() == 3:
        _of_images(x.unsqueeze(2), dy.unsqueeze(2), dw.unsqueeze(2), as_row(geometry), settings)
    elif x.dim() == 4:
        _of_images(x, dy, dw, geometry, settings)
    else:
        _of_volumes(x, dy, dw, geometry, settings)


def _of_images(x: Tensor, dy: Tensor, dw: Tensor, geometry: Geometry, settings: Settings) -> None:
    like_weight = dw if dw.dtype == x.dtype else x.new_empty(()).expand(dw.shape)
    plan = make_plan(x.shape, layout_of(x), like_weight, geometry, settings)
    method = choose(
        plan.problem, plan.rung.name, plan.rung.name == settings.kernel, gpu_of(x.device)
    )
    if method.images >= len(x):
        return method.launch(x, dy, dw, plan.problem, method.config)

    def compute(first: int, part: Tensor) -> None:
        some_x, some_dy = x[first : first + images], dy[first : first + images]
        problem = dataclasses.replace(plan.problem, N=len(some_x))
        method.launch(some_x, some_dy, part, problem, method.config)

    images = cdiv(len(x), cdiv(len(x), method.images))  # chunks of equal size
    dw.copy_(_added_up(range(0, len(x), images), compute, dw))


def _of_volumes(x: Tensor, dy: Tensor, dw: Tensor, geometry: Geometry, settings: Settings) -> None:
    def compute(chunk: tuple[slice, slice], part: Tensor) -> None:
        images, layers = chunk
        stacked = depth.stack(x[images], dw.shape[2], layers, geometry)
        flat_dy = dy[images, :, layers].transpose(1, 2).flatten(0, 1)
        _of_images(stacked, flat_dy, part, *depth.flattened(geometry, settings))

    total = _added_up(depth.chunks(x, dw, dy, settings.workspace_bytes), compute, depth.fold(dw))
    dw.transpose(1, 2).copy_(total.unflatten(1, (dw.shape[2], -1)))


def _added_up(
    chunks: Sequence[Chunk], compute: Callable[[Chunk, Tensor], None], like: Tensor
) -> Tensor:
    """In fp32, whatever the dtype, so that the result is rounded once."""
    compute(chunks[0], total := like.new_empty(like.shape, dtype=torch.float32))
    for chunk in chunks[1:]:
        compute(chunk, part := torch.empty_like(total))
        total += part
    return total
