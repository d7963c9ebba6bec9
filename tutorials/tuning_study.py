"""The measurements behind lesson 8 and the cost model. Needs a GPU.

python -m tutorials.tuning_study FOLDER
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import triton_conv
from triton_conv.autotune import spaces, store
from triton_conv.bench import timing
from triton_conv.bench.case import Case
from triton_conv.bench.suites import SUITES
from triton_conv.files import write_atomically
from triton_conv.problem import Problem, describe
from triton_conv.registry import AUTO, RUNGS, Rung
from triton_conv.tuning.session import Session

FILTERS = (1, 3, 5, 7, 31, 3, 9, 11, 15, 21)
CHANNELS = (3, 16, 24, 32, 48, 64, 96, 128, 160, 256, 384, 512)
LAYER = SUITES["cnn"][0]


def seeded_shapes(seed: int, count: int) -> list[Problem]:
    """Layers of 1 to 100 GFLOP, with the filters in turn. Every seventh has groups."""
    draw, problems = random.Random(seed), list[Problem]()
    while len(problems) < count:
        R, groups = FILTERS[len(problems) % len(FILTERS)], 4 if len(problems) % 7 == 6 else 1
        C, K = draw.choice(CHANNELS), draw.choice(CHANNELS[1:])
        N, size = draw.choice((1, 2, 4, 8, 16, 32)), draw.randint(max(R, 12), 200)
        stride, padding = draw.choice((1, 1, 1, 2)), draw.choice((0, R // 2, R // 2))
        if C % groups == 0:
            problem = describe(
                (N, C, size, size), (K, C // groups, R, R), stride, padding, 1, groups
            )
            if 1e9 <= problem.flops <= 1e11 and problem.least_bytes < 4e8:
                problems.append(problem)
    return problems


UNSEEN = seeded_shapes(0, 20)  # the cost model is judged on these, and never fitted to them
FIT = seeded_shapes(1, 30)
FIT += [dataclasses.replace(p, dtype=torch.float16, layout="channels_last") for p in FIT[:8]]

WARPS_AND_STAGES = dataclasses.replace(
    RUNGS["tensor_core"],
    space=dataclasses.replace(
        spaces.TENSOR_CORE,
        configs=tuple(
            spaces.tensor_core_config(128, 64, 64, warps=warps, stages=stages)
            for warps in (4, 8, 16)
            for stages in (1, 2, 3, 4, 5)
        ),
    ),
)
WAVE_CONFIG = spaces.gemm_config(64, 64, 16, warps=4, along_pixels=False)


@contextlib.contextmanager
def _empty_folder_as(*variables: str) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, dict.fromkeys(variables, folder)),
    ):
        yield


def landscapes(session: Session, problems: Sequence[Problem], rungs: Sequence[Rung]) -> bytes:
    """A table with every config's time on these problems alone."""
    assert session.gpu
    with _empty_folder_as("TRITON_CONV_CACHE"):
        for problem in problems:
            ranking = session.tune(problem, rungs)
            print(str(ranking).partition("\n")[0], flush=True)
        return store.user_table(session.gpu)[0].read_bytes()


def staircase() -> list[tuple[int, float]]:
    """Programs and milliseconds, as the batch grows by images of 33 programs."""
    steps = []
    for N in range(1, 49):
        case = Case.random(describe((N, 256, 35, 66), (64, 256, 3, 3)), "cuda")
        call = functools.partial(case.conv2d, kernel="implicit_gemm", config=WAVE_CONFIG)
        call()
        replay = timing.as_graph_replay(call)
        steps.append(
            (
                case.problem.pixels // 64,
                statistics.median(timing.time_once(replay) for _ in range(9)),
            )
        )
    return steps


def host_microseconds() -> dict[str, float]:
    """Of warm calls on a layer so small that the GPU is never the one behind."""
    case = Case.random(describe((1, 16, 8, 8), (16, 16, 3, 3), padding=1), "cuda")
    x, w = case.x, case.w
    half = [t.half().contiguous(memory_format=torch.channels_last) for t in (x, w)]
    conv2d = functools.partial(triton_conv.conv2d, padding=1)
    able = [rung.name for rung in AUTO if not rung.refusal(case.problem)]
    calls: dict[str, Callable[[], object]] = {
        "naive": functools.partial(conv2d, x, w, kernel="naive"),
        "tensor_core, fp16 channels-last": functools.partial(conv2d, *half),
        "implicit_gemm, prepared": case.prepared(kernel="implicit_gemm"),
        **{name: functools.partial(conv2d, x, w, kernel=name) for name in able},
        "torch.conv2d": functools.partial(torch.conv2d, x, w, padding=1),
    }

    def burst(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            call()
        return (time.perf_counter() - start) / 50 * 1e6

    return {name: statistics.median(burst(call) for _ in range(41)) for name, call in calls.items()}


def tuning_seconds() -> dict[str, float]:
    """Of the whole command, with nothing compiled before; then of the same command again."""
    shapes = ["x".join(map(str, shape)) for shape in (LAYER.input_shape, LAYER.weight_shape)]
    flags = ["--input", shapes[0], "--weight", shapes[1], "--padding", str(LAYER.padding[0])]
    seconds = {}
    with _empty_folder_as("TRITON_CONV_CACHE", "TRITON_CACHE_DIR"):
        for name in ("cold", "again"):
            start = time.monotonic()
            command = [sys.executable, "-m", "triton_conv", "tune", *flags]
            done = subprocess.run(command, check=True, capture_output=True, text=True)
            seconds[name] = time.monotonic() - start
            print(done.stdout.partition("\n")[0], flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the tuner and its landscapes.")
    parser.add_argument("folder", type=Path, help="where to keep the figures")
    folder = parser.parse_args().folder
    if not (torch.cuda.is_available() and folder.is_dir()):
        parser.exit(2, "this needs a GPU, and a folder that exists\n")

    with Session(torch.device("cuda"), None, force=True, progress=False).open() as session:
        for name, problems, rungs in (
            ("unseen", UNSEEN, AUTO),
            ("fit", FIT, AUTO),
            ("warps_and_stages", [LAYER], [WARPS_AND_STAGES]),
        ):
            write_atomically(folder / f"{name}.json", landscapes(session, problems, rungs))
    report: dict[str, Any] = {
        "format": "triton-conv-tuning",
        "version": 1,
        "gpu": torch.cuda.get_device_name(),
        "triton": triton.__version__,
        "cores": len(os.sched_getaffinity(0)),
        "staircase": staircase(),
        "host_us": host_microseconds(),
        "seconds": tuning_seconds(),
    }
    write_atomically(folder / "study.json", f"{json.dumps(report, indent=1)}\n".encode())


if __name__ == "__main__":
    main()
