"""Baselines compute the same convolution, each under its own flags."""

import os

import pytest
import torch

from tests.helpers import DEVICE, layer_case, random_case
from triton_conv.bench import torch_fft
from triton_conv.bench.baselines import BASELINES
from triton_conv.bench.case import Unavailable
from triton_conv.bench.flags import Flags
from triton_conv.core.geometry import Padding


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name for name in BASELINES if BASELINES[name].by_default])
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 3, 70, 131), (5, 3, 4, 7), (2, 3), (1, 2), (2, 1)], id="several blocks"),
        pytest.param([(1, 2, 9, 8), (3, 2, 4, 2), 1, "same"], id="more padding at the end"),
        pytest.param([(2, 4, 50, 45), (6, 2, 40, 3), 1, 0, 1, 2], id="groups, tall filter"),
        pytest.param([(1, 2, 9, 8), (3, 2, 4, 2), 1, "causal"], id="causal"),
    ],
)
def test_matches_float64(name, arguments):
    if name == "cudnn_graph_api" and DEVICE == "cpu":
        pytest.skip("needs a CUDA GPU")
    case, baseline = random_case(*arguments, bias=True), BASELINES[name]

    def run_each_method():
        built = baseline.build(case)
        return [call() for call in (built.values() if isinstance(built, dict) else [built])]

    try:
        outputs = baseline.flags.run(run_each_method)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert {y.shape for y in outputs} == {case.problem.output_shape}
    assert max(map(case.reference().error, outputs)) < (1e-3 if baseline.flags.tf32 else 2e-6)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 1, 500), (1, 1, 33), 1, 16], id="1-D"),
        pytest.param([(2, 1, 96), (1, 1, 33)], id="blocks that end with the signal"),
        pytest.param([(2, 3, 20), (6, 1, 45), 1, "causal", 1, 3], id="longer than the signal"),
        pytest.param([(1, 2, 40), (2, 2, 3), 3, 9, 2], id="padding beyond the reach"),
        pytest.param([(1, 1, 40, 9), (2, 1, 3, 2), 1, Padding((-2, 3), (4, -1))], id="cut short"),
        pytest.param([(1, 4, 35, 6, 70), (2, 2, 3, 2, 4), (1, 2, 1), 1, 1, 2], id="3-D"),
    ],
)
def test_every_fft_method_in_any_rank(arguments, backward, monkeypatch):
    monkeypatch.setattr(torch_fft, "MOST_POINTS", 1e9)
    case = layer_case(*arguments, backward=backward)
    methods = torch_fft.whole_signal(case) | torch_fft.in_blocks(case)
    errors = {name: case.reference().error(call()) for name, call in methods.items()}
    assert len(errors) > 1 and all(error < 2e-6 for error in errors.values()), errors


def test_fft_lengths_are_the_shortest_that_do_not_wrap():
    lengths = [torch_fft.fast_length(n) for n in (1, 11, 2079, 2148, 8191)]
    assert lengths == [2, 12, 2100, 2160, 8192]
    case = random_case((1, 1, 90), (1, 1, 21), 1, 10)  # padded, it has 110 samples
    assert list(torch_fft.whole_signal(case)) == ["whole, 100", "whole, 108", "whole, 128"]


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
