"""Converted models as plain calls, beside the originals, with all of torch's flags left alone.

Needs a GPU and torchvision: python -m tools.measure.models FILE
"""

import copy
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

import triton_conv as tc
from tools.measure.host import side_by_side
from triton_conv.bench.provenance import Digests, digests_of_this_process, run_study, study_parser
from triton_conv.bench.timing import as_graph_replay

IMAGE_SIZES = (
    (333, 500), (375, 500), (427, 640), (480, 640),
    (600, 800), (640, 959), (768, 1024), (800, 1216),
)  # fmt: skip
SOUND_LENGTHS = (412, 640, 777, 1000, 1313, 1600, 1999, 2400, 2750, 3000)
SAME_RESULT = 3e-2  # torch rounds to TF32 or bf16, so this catches only what is plainly wrong


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shapes: Sequence[tuple[int, ...]]  # a run calls the model once on each
    trains: bool = False
    dtype: torch.dtype = torch.float32  # bf16 stands for autocast, on channels-last tensors
    cold: bool = True  # whether to time `warm_up`, from an empty cache
    precision: str = "fp32"


def from_torchvision(name: str, **options: float) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def mobilenet_stages() -> nn.Module:
    """Return the stem of MobileNetV2, and its stages of 16, 24 and 32 channels."""
    features: Any = from_torchvision("mobilenet_v2").features
    return features[:7]


def whisper_layers() -> nn.Module:
    """Return the two convolutions in front of Whisper-base's encoder."""
    first, second = nn.Conv1d(80, 512, 3, padding=1), nn.Conv1d(512, 512, 3, stride=2, padding=1)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU())


def four_layers() -> nn.Module:
    layers = (3, 64, 7, 2, 3), (64, 128, 3, 2, 1), (128, 256, 3, 2, 1), (256, 256, 3, 1, 1)
    return nn.Sequential(*(part for it in layers for part in (nn.Conv2d(*it), nn.ReLU())))


def images(batch: int) -> list[tuple[int, ...]]:
    return [(batch, 3, 224, 224)]


resnet18, resnet50 = (functools.partial(from_torchvision, f"resnet{n}") for n in (18, 50))
convnext = functools.partial(from_torchvision, "convnext_tiny", stochastic_depth_prob=0.0)
WORKLOADS = {
    "ResNet-18 inference, batch 1": Workload(resnet18, images(1)),
    "ResNet-18 inference, batch 32": Workload(resnet18, images(32)),
    **{
        f"ResNet-18 inference in TF32, batch {n}": Workload(
            resnet18, images(n), cold=False, precision="torch"
        )
        for n in (1, 32)
    },
    "Four layers, 8 image sizes": Workload(four_layers, [(1, 3, *it) for it in IMAGE_SIZES]),
    "Whisper's two layers, fp16, 10 lengths": Workload(
        whisper_layers, [(4, 80, length) for length in SOUND_LENGTHS], dtype=torch.float16
    ),
    "Three stages of MobileNetV2, bf16 training": Workload(
        mobilenet_stages, images(32), True, torch.bfloat16
    ),
    "ResNet-50 training": Workload(resnet50, images(64), True, cold=False),
    "ResNet-50, bf16 training": Workload(resnet50, images(64), True, torch.bfloat16, cold=False),
    "ConvNeXt-T training": Workload(convnext, images(64), True, cold=False),
}


def study(name: str) -> dict[str, float]:
    """Measure one workload. This needs a process of its own, in which nothing is compiled yet."""
    work, compiled = WORKLOADS[name], set()
    triton.knobs.compilation.listener = lambda metadata, **_: compiled.add(metadata["hash"])
    torch.manual_seed(0)
    mixed = work.dtype == torch.bfloat16
    form: Any = {"memory_format": torch.channels_last} if mixed else {"dtype": work.dtype}
    original = work.build().cuda().to(**form).train(work.trains)
    inputs = [torch.randn(shape, device="cuda").to(**form) for shape in work.shapes]
    converted = tc.convert(copy.deepcopy(original), precision=work.precision)
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16, mixed)
    torch.set_grad_enabled(work.trains)

    def runner(model: nn.Module) -> Callable[[], Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        def run() -> Tensor:
            for x in inputs:
                with autocast():
                    y = model(x)
                if work.trains:
                    optimizer.zero_grad()
                    y.square().mean().backward()
                    optimizer.step()
            return y.detach().float()

        return run

    start = time.monotonic()
    with autocast():
        tc.warm_up(converted, inputs[0])
    warming = {"warm_up_seconds": time.monotonic() - start} if work.cold else {}

    with torch.no_grad():  # with no batch statistics, which in bf16 magnify every rounding
        with autocast():
            y, expected = (model.eval()(inputs[-1]).float() for model in (converted, original))
        if not (y - expected).norm() <= SAME_RESULT * expected.norm():
            raise RuntimeError(f"{name}: the converted model computes something else")
    runs = [runner(model.train(work.trains)) for model in (converted, original)]

    found = dict(zip(("ms", "torch_ms"), in_turns(runs, 5 if work.trains else 31), strict=True))
    if not work.trains:
        replays = in_turns([*map(as_graph_replay, runs)], 31)
        found |= zip(("graph_ms", "torch_graph_ms"), replays, strict=True)
    return found | {"kernels": len(compiled)} | warming


def in_turns(runs: Sequence[Callable[[], Tensor]], turns: int) -> list[float]:
    """Return the median milliseconds of each run, including the wait for the GPU."""

    def waited_for(run: Callable[[], Tensor]) -> None:
        for _ in range(5):
            run()
        torch.cuda.synchronize()

    calls = [functools.partial(waited_for, run) for run in runs]
    side_by_side(*calls, burst=1, bursts=1)
    return [us / 5e3 for us in side_by_side(*calls, burst=1, bursts=turns)]


def in_a_process(name: str) -> tuple[dict[str, float], Digests]:
    with tempfile.TemporaryDirectory() as folder:
        if WORKLOADS[name].cold:
            os.environ["TRITON_CACHE_DIR"] = os.environ["TRITON_CONV_CACHE"] = folder
        return study(name), digests_of_this_process()


def study_all() -> dict[str, Any]:
    context, found = multiprocessing.get_context("forkserver"), {}
    digests: Digests = {}
    context.set_forkserver_preload(["torchvision"])
    for name in WORKLOADS:
        with context.Pool(1) as process:
            found[name], own = process.apply(in_a_process, (name,))
        digests |= own
        print(name, found[name], flush=True)
    return {"cores": len(os.sched_getaffinity(0)), "models": found, "plans": digests}


if __name__ == "__main__":
    run_study("models", study_all, study_parser(__doc__), packages=["torchvision"])
