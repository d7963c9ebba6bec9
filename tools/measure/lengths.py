"""What HiFi-GAN's first call at a new length costs, under `enabled` and in plain torch.

Needs a GPU and transformers: python -m tools.measure.lengths FILE
"""

import contextlib
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import triton_conv as tc
from triton_conv.bench import networks
from triton_conv.bench.provenance import run_study, study_parser
from triton_conv.runtime.cache import plans

FRAMES = range(300, 700)
WARMED, TIMED = 48, 31  # how many of those lengths. No length is in both
CONTENDERS: dict[str, Callable[[], Any]] = {
    "torch": contextlib.nullcontext,
    "triton_conv": tc.enabled,
}


def spectrogram(frames: int) -> torch.Tensor:
    return torch.randn(1, frames, 80, device="cuda", dtype=torch.bfloat16)


def milliseconds(model: torch.nn.Module, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(x)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


@torch.no_grad()
def study() -> dict[str, Any]:
    model = networks.vocoder().to("cuda", torch.bfloat16).eval()
    inputs = [*map(spectrogram, random.Random(0).sample(FRAMES, WARMED + TIMED))]
    with tc.enabled():
        tc.warm_up(model, *map(tc.Example, inputs[:WARMED]))

    calls: dict[str, list[tuple[float, float]]] = {name: [] for name in CONTENDERS}
    for x in inputs:
        for name, context in CONTENDERS.items():  # in turns, because a host's speed drifts
            with context():
                calls[name].append((milliseconds(model, x), milliseconds(model, x)))
    plans.clear()  # the figures are the host's, which no digest of a kernel covers

    found = {}
    for name, own in calls.items():
        first, second = zip(*own[WARMED:], strict=True)
        found[name] = {
            "new_ms": statistics.median(first),
            "mean_new_ms": statistics.mean(first),
            "known_ms": statistics.median(second),
        }
        print(name, found[name], flush=True)
    return {"contenders": found}


if __name__ == "__main__":
    run_study("lengths", study, study_parser(__doc__), packages=["transformers"])
