"""Whole networks, converted: their error against float64, and the time of a training step.

Needs a GPU and torchvision: python -m tools.measure.training_step FILE
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

import triton_conv
from triton_conv.bench import timing
from triton_conv.bench.flags import Flags
from triton_conv.bench.provenance import run_study, study_parser

BATCH = 64
NETWORKS: dict[str, dict[str, float]] = {
    "resnet50": {},
    # Untrained, its blocks are scaled by 1e-6 and dropped at random, which would hide their errors.
    "convnext_tiny": {"layer_scale": 1.0, "stochastic_depth_prob": 0.0},
}
MODES = ("fp32", "tf32", "bf16 channels-last")


def build(name: str, device: str) -> tuple[Module, Tensor, Tensor]:
    """Return a network with random weights, and a batch of random images and labels."""
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, **NETWORKS[name]).to(device)
    images = torch.randn(BATCH, 3, 224, 224, device=device)
    return model, images, torch.randint(1000, (BATCH,), device=device)


def logits_and_gradients(model: Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    logits = model(images)
    gradients = torch.autograd.grad(F.cross_entropy(logits, labels), [*model.parameters()])
    return {"logits": logits.detach(), "gradients": torch.cat([g.flatten() for g in gradients])}


def errors(model: Module, images: Tensor, labels: Tensor) -> dict[str, dict[str, float]]:
    """Return the relative L2 errors, against the same network in float64."""
    exact = logits_and_gradients(copy.deepcopy(model).double(), images.double(), labels)
    found = {}
    for name, contender in (("cudnn", model), ("ours", triton_conv.convert(copy.deepcopy(model)))):
        work = functools.partial(logits_and_gradients, contender, images, labels)
        results = Flags(benchmark=True).run(work)
        found[name] = {k: float((results[k] - v).norm() / v.norm()) for k, v in exact.items()}
    return found


def training_step(
    model: Module, images: Tensor, labels: Tensor, mode: str, who: str
) -> Callable[[], Tensor]:
    """Return one step of SGD on a copy of the model, which is converted if `who` is "ours"."""
    model, half = copy.deepcopy(model), mode.startswith("bf16")
    if who == "ours":
        triton_conv.convert(model, precision="tf32" if mode == "tf32" else "fp32")
    if half:
        images = images.contiguous(memory_format=torch.channels_last)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, half, cache_enabled=False):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def milliseconds(step: Callable[[], Tensor]) -> dict[str, float]:
    """Time the step eagerly and as a CUDA graph, and measure its peak of memory."""
    for _ in range(3):  # until cuDNN's search is over, which takes all the memory that it can get
        step()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated()
    eager, replay = timing.measure(step).ms, timing.as_graph_replay(step)
    if not replay().isfinite():
        raise RuntimeError("the loss is not finite, so the step is not worth timing")
    return {"eager": eager, "graph": timing.measure(replay).ms, "peak_bytes": peak}


def study(name: str) -> dict[str, Any]:
    network, times = build(name, "cuda"), dict[str, dict[str, dict[str, float]]]()
    print(name, found := errors(*network), flush=True)
    for mode in MODES:
        for who in ("cudnn", "ours"):
            work = functools.partial(milliseconds, training_step(*network, mode, who))
            times.setdefault(mode, {})[who] = Flags(benchmark=True, tf32=mode == "tf32").run(work)
            print(name, mode, who, times[mode][who], flush=True)
            torch.cuda.empty_cache()
    return {"errors": found, "ms": times}


def study_all() -> dict[str, Any]:
    return {"batch": BATCH, "networks": {name: study(name) for name in NETWORKS}}


if __name__ == "__main__":
    run_study("networks", study_all, study_parser(__doc__), packages=["torchvision"])
