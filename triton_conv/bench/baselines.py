"""What people use today. `build` does the untimed set-up and returns the call that is timed.

It may return several calls by name instead. Then the runner tries them, and keeps the fastest.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from triton_conv.bench import cudnn_graph, inductor, torch_fft
from triton_conv.bench.case import Call, Case, Unavailable
from triton_conv.bench.flags import Flags
from triton_conv.core.accuracy import has_long_filter
from triton_conv.core.problem import Problem

CHUNK_CHANNELS = 64


@dataclass(frozen=True)
class Baseline:
    name: str
    about: str
    build: Callable[[Case], Call | dict[str, Call]]
    flags: Flags = Flags()
    one_call: bool = True
    fp32_only: bool = False
    any_layer: bool = False  # if not, it takes only plain 2-D forward passes
    by_default: bool = True

    @property
    def is_cudnn(self) -> bool:
        return self.name.startswith("cudnn")


def _plain(case: Case) -> Call:
    return case.in_torch()


def _channels_last(case: Case) -> Call:
    return case.channels_last().in_torch()  # not timed: such a model holds its tensors this way


def _compiled(case: Case) -> Call:
    torch.compiler.reset()
    return case.in_torch(functools.partial(torch.compile, dynamic=False))


def _chunked(case: Case) -> Call:
    """A narrower layer lets cuDNN use algorithms that it refuses for the whole one, such as FFT."""
    if case.problem.groups > 1:
        raise Unavailable("slices of output channels would cut through groups")
    size = min(CHUNK_CHANNELS, (case.problem.K + 1) // 2)
    convolve = case.torch_function()

    def call() -> torch.Tensor:
        slices = [convolve(case.x, w) for w in case.w.split(size)]
        return case.add_bias(torch.cat(slices, dim=1))

    return call


def _im2col(case: Case) -> Call:
    p = case.problem

    def call() -> torch.Tensor:
        symmetric = p.padding == p.padding_end
        x, padding = (case.x, p.padding) if symmetric else (F.pad(case.x, p.pad_widths), (0, 0))
        patches = F.unfold(x, (p.R, p.S), p.dilation, padding, p.stride)  # [N, C * R * S, P * Q]
        y = case.w.reshape(p.groups, -1, p.taps) @ patches.unflatten(1, (p.groups, p.taps))
        return case.add_bias(y.reshape(p.output_shape))

    return call


SEARCHING = Flags(benchmark=True)
BASELINES = {
    baseline.name: baseline
    for baseline in (
        Baseline(
            "cudnn",
            "deterministic, TF32 off: the leaderboard's reference",
            _plain,
            Flags(deterministic=True),
            any_layer=True,
        ),
        Baseline(
            "cudnn_benchmark",
            "TF32 off; cuDNN times its algorithms first",
            _plain,
            SEARCHING,
            any_layer=True,
        ),
        Baseline(
            "cudnn_channels_last",
            "the same, on tensors that are already channels-last",
            _channels_last,
            SEARCHING,
            any_layer=True,
        ),
        Baseline(
            "cudnn_chunked",
            f"the same, in two or more slices of at most {CHUNK_CHANNELS} output channels",
            _chunked,
            SEARCHING,
            one_call=False,
        ),
        Baseline(
            "cudnn_graph_api",
            "nvidia-cudnn-frontend's fastest fp32 plan, built once for the shape",
            cudnn_graph.build,
            fp32_only=True,
        ),
        Baseline(
            "cudnn_tf32",
            "benchmark mode with TF32 allowed: not fp32 accuracy",
            _plain,
            Flags(benchmark=True, tf32=True),
            fp32_only=True,
            any_layer=True,
        ),
        Baseline(
            "inductor",
            "torch.compile's Triton template under max-autotune; slow to set up, so only if named",
            inductor.build,
            Flags(own_thread=False),  # torch.compile keeps state in the thread that first used it
            any_layer=True,
            by_default=False,
        ),
        Baseline(
            "torch_compile",
            "torch.compile at its defaults: cuDNN, and one kernel for the epilogue; only if named",
            _compiled,
            Flags(benchmark=True, own_thread=False),
            any_layer=True,
            by_default=False,
        ),
        Baseline("torch_im2col", "unfold, then matmul", _im2col),
        Baseline(
            "torch_fft",
            "torch.fft on the whole signal, at the fastest of a few lengths",
            torch_fft.whole_signal,
            fp32_only=True,
            any_layer=True,
        ),
        Baseline(
            "torch_fft_block",
            "torch.fft on blocks (overlap-save), at the fastest of a few sizes",
            torch_fft.in_blocks,
            fp32_only=True,
            any_layer=True,
        ),
        Baseline(
            "torch_fft_best",
            "the faster of those two; the default for a long filter, and otherwise only if named",
            torch_fft.either,
            any_layer=True,
            by_default=False,
        ),
    )
}
LEADERBOARD_REFERENCE = BASELINES["cudnn"]
BEST_FFT = BASELINES["torch_fft_best"]


def usual_baselines(problem: Problem) -> list[Baseline]:
    """On a long filter cuDNN takes seconds or minutes, and people use an FFT."""
    if has_long_filter(problem):
        return [BEST_FFT]
    return [baseline for baseline in BASELINES.values() if baseline.by_default]
