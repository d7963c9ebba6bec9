"""The host's time for one warm call, beside torch's for the same call at its default flags.

Needs a GPU: python -m tools.measure.host FILE
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import triton_conv as tc
from triton_conv.bench.case import Case
from triton_conv.bench.provenance import run_study, study_parser
from triton_conv.core.problem import describe
from triton_conv.runtime.plan import Plan, heard_by

Call = Callable[[], object]
BURST, BURSTS = 30, 41
LAYERS = {  # cuDNN has least to do on the first, so that is the hardest to match
    "a tiny layer": ((1, 16, 8, 8), (16, 16, 3, 3)),
    "a layer of ResNet-18": ((1, 64, 56, 56), (64, 64, 3, 3)),
}


def side_by_side(*calls: Call, burst: int = BURST, bursts: int = BURSTS) -> list[float]:
    """Return each call's median microseconds on the host, without waiting for the GPU.

    The calls take turns, because a host's speed drifts.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(bursts):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            own.append((time.perf_counter() - start) / burst * 1e6)
    return [statistics.median(own) for own in times]


def count_launches(call: Call) -> int:
    counts = []

    def note(plan: Plan, *_: Any) -> bool:
        counts.append(plan.launches)
        return True

    with heard_by(note), torch.autograd.set_multithreading_enabled(False):
        call()
    return sum(counts)


def forward(case: Case, kernel: str) -> tuple[Call, Call]:
    x, w = case.x, case.w
    return lambda: tc.conv2d(x, w, padding=1, kernel=kernel), lambda: F.conv2d(x, w, padding=1)


def both_passes(case: Case, kernel: str) -> tuple[Call, Call]:
    leaves = case.x.requires_grad_(), case.w.requires_grad_()
    ours, theirs = forward(case, kernel)
    grad: Any = torch.autograd.grad
    return lambda: grad(ours(), leaves, case.dy), lambda: grad(theirs(), leaves, case.dy)


def study(input_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> dict[str, Any]:
    def case(**number_format: Any) -> Case:
        problem = describe(input_shape, weight_shape, padding=1, **number_format)
        return Case.random(problem, "cuda", backward=True)

    rows, half = {}, case(dtype=torch.float16, layout="channels_last")
    for name, (ours, theirs) in {
        "tensor_core, fp16 channels-last": forward(half, "tensor_core"),
        "naive": forward(case(), "naive"),
        "implicit_gemm": forward(case(), "implicit_gemm"),
        "tensor_core": forward(case(), "tensor_core"),
        "fft": forward(case(), "fft"),
        "auto, forward and backward": both_passes(case(), "auto"),
        "tensor_core, forward and backward": both_passes(case(), "tensor_core"),
    }.items():
        launches = count_launches(ours)
        us, torch_us = side_by_side(ours, theirs)
        rows[name] = {"launches": launches, "us": us, "torch_us": torch_us}
        print(f"{name}: {us:.1f} us, {us / torch_us:.2f} of torch's", flush=True)
    return {"problem": case().problem.key, "calls": rows}


def study_all() -> dict[str, Any]:
    return {"layers": {name: study(*shapes) for name, shapes in LAYERS.items()}}


if __name__ == "__main__":
    run_study("host", study_all, study_parser(__doc__))
