"""Baselines compute the same convolution, each under its own flags."""

import os

import pytest
import torch

from tests.helpers import DEVICE, random_case
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.case import Unavailable
from triton_conv.bench.flags import Flags


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name for name in BASELINES if BASELINES[name].by_default])
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 3, 70, 131), (5, 3, 4, 7), (2, 3), (1, 2), (2, 1)], id="several blocks"),
        pytest.param([(1, 2, 9, 8), (3, 2, 4, 2), 1, "same"], id="more padding at the end"),
        pytest.param([(2, 4, 50, 45), (6, 2, 40, 3), 1, 0, 1, 2], id="groups, tall filter"),
    ],
)
def test_matches_float64(name, arguments):
    if name == "cudnn_graph_api" and DEVICE == "cpu":
        pytest.skip("needs a CUDA GPU")
    case, baseline = random_case(*arguments, bias=True), BASELINES[name]
    try:
        y = baseline.flags.run(lambda: baseline.build(case)())
    except Unavailable as reason:
        pytest.skip(str(reason))
    error = case.reference().error(y)
    assert y.shape == case.problem.output_shape
    assert error < (1e-3 if baseline.flags.tf32 else 2e-6)


def torch_flags():
    cudnn = torch.backends.cudnn
    return (
        (cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.allow_tf32,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


def test_flags_apply_and_are_restored_even_after_an_error(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = torch_flags()
    assert Flags(deterministic=True).run(torch_flags) == (
        (False, True, False),
        True,
        False,
        ":4096:8",
    )
    assert Flags(benchmark=True, tf32=True).run(torch_flags) == (
        (True, False, True),
        False,
        True,
        None,
    )
    with pytest.raises(ZeroDivisionError):
        Flags(benchmark=True, deterministic=True).run(lambda: 1 / 0)
    assert torch_flags() == before


@pytest.mark.gpu
def test_a_heuristic_plan_does_not_serve_benchmark_mode():
    case = random_case((2, 16, 30, 30), (16, 16, 5, 5))

    def launches_of_two_calls():
        counts = []
        for _ in range(2):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                case.in_torch()()
                torch.cuda.synchronize()
            counts.append(sum(event.device_type.name == "CUDA" for event in trace.events()))
        return counts

    Flags().run(case.in_torch())
    searching, cached = Flags(benchmark=True).run(launches_of_two_calls)
    assert searching > cached > 0


@pytest.mark.gpu
def test_inductor_runs_a_triton_template_at_fp32_accuracy():
    case, baseline = random_case((2, 16, 16, 16), (16, 16, 3, 3)), BASELINES["inductor"]
    call = baseline.flags.run(lambda: baseline.build(case))
    with torch.profiler.profile(acc_events=True) as profile:
        y = baseline.flags.run(call)
    assert case.reference().error(y) < 2e-6
    assert any(event.name.startswith("triton_tem") for event in profile.events())
