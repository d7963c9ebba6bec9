"""`conv2d`: check everything, choose a rung and a config, launch."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import triton

from triton_conv import registry, tensors
from triton_conv.autotune import configs
from triton_conv.problem import DEFAULT_WORKSPACE_BYTES, Problem, describe


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kernel: str = "auto",
    precision: str = "fp32",
    config: triton.Config | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d` on Triton kernels, forward only.

    `kernel` names a rung, and `config` is a `triton.Config` for it. `precision="tf32"` permits
    TF32 products; it does not demand them. `out` receives the result, and is returned.
    Bad arguments raise TypeError or ValueError before anything is written.
    """
    rung = registry.find(kernel)
    if precision not in ("fp32", "tf32"):
        raise ValueError(f"precision must be 'fp32' or 'tf32', got {precision!r}")
    if config is not None:
        if kernel == "auto":
            raise ValueError("config belongs to one rung: name it with kernel=")
        configs.check(config, rung.space)

    read = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    operands = read | ({} if out is None else {"out": out})
    tensors.check_operands(operands)
    batched = input.dim() != 3
    x = input if batched else input.unsqueeze(0)
    problem = describe(
        x.shape, weight.shape, stride, padding, dilation, groups,
        dtype=x.dtype, layout=tensors.layout_of(x), workspace_bytes=workspace_limit(),
    )  # fmt: skip
    if bias is not None and bias.shape != (problem.K,):
        raise ValueError(f"bias must have shape [{problem.K}], got {list(bias.shape)}")
    if reason := rung.refusal(problem):
        raise ValueError(f"kernel={kernel!r} {reason}; kernel={registry.AUTO.name!r} can run this")
    if config is None:
        config = rung.choose(problem, x.device).config

    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in operands.values())
    if out is not None:
        if tracked:
            raise ValueError("out cannot be used while a tensor requires grad; use torch.no_grad()")
        tensors.check_out(out, problem.output_shape[0 if batched else 1 :], read)
        _launch(rung, x, weight, bias, out if batched else out.unsqueeze(0), problem, config)
        torch.autograd.graph.increment_version(out)
        return out

    def compute() -> torch.Tensor:
        y = _empty_output(problem, weight)
        _launch(rung, x, weight, bias, y, problem, config)
        return y

    y = _ForwardOnly.apply(compute, *read.values()) if tracked else compute()
    return y if batched else y[0]


def workspace_limit() -> int:
    """In bytes, from TRITON_CONV_WORKSPACE_MB."""
    text = os.environ.get("TRITON_CONV_WORKSPACE_MB", "").strip()
    if not text:
        return DEFAULT_WORKSPACE_BYTES
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"TRITON_CONV_WORKSPACE_MB must be a whole number above 0, got {text!r}")
    return int(text) * 2**20


def _empty_output(problem: Problem, weight: torch.Tensor) -> torch.Tensor:
    """As in torch, the output is channels-last if the input or the weight is."""
    channels_last = "channels_last" in (problem.layout, tensors.layout_of(weight))
    return torch.empty(
        problem.output_shape,
        dtype=problem.dtype,
        device=weight.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )


def _launch(
    rung: registry.Rung,
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: triton.Config,
) -> None:
    if problem.N == 0:
        return
    # Kernels read raw memory, which for a lazily negated view holds the opposite sign.
    x, w = x.resolve_neg(), w.resolve_neg()
    bias = None if bias is None else bias.resolve_neg().contiguous()
    with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 is a no-op
        if rung.takes_strides:
            rung.launch(x, w, bias, y, problem, config)
            return
        dense = y if y.is_contiguous() else y.new_empty(y.shape)
        rung.launch(x.contiguous(), w.contiguous(), bias, dense, problem, config)
        if dense is not y:
            y.copy_(dense)


class _ForwardOnly(torch.autograd.Function):
    """Makes `backward` fail aloud, where a plain result would silently cut the graph."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise NotImplementedError("triton_conv.conv2d computes no gradients")
