"""The search, on a scripted clock; and what it leaves behind for `conv2d`."""

import dataclasses
import math
import time
from types import SimpleNamespace

import pytest
import torch

import triton_conv as tc
from tests.helpers import DEVICE, layer_case, random_case, run_python
from triton_conv import cli
from triton_conv.autotune import configs, gpus, registry, store, tuner
from triton_conv.autotune.rungs.implicit_gemm import gather_config
from triton_conv.bench.workbench import Workbench, fastest_config
from triton_conv.core.problem import describe
from triton_conv.kernels.implicit_gemm import conv2d_implicit_gemm
from triton_conv.runtime.machine_code import Resources
from triton_conv.tuning import models, session
from triton_conv.tuning.workers import Pruner, Workers

A, B, C = (gather_config(pixels, 16, 16, warps=4) for pixels in (32, 64, 128))
SHAPE = ["--input", "1x2x6x6", "--weight", "3x2x3x3"]
TUNE = ["tune", "--kernel", "implicit_gemm", *SHAPE]


@pytest.fixture
def clock(some_gpu, monkeypatch):
    """implicit_gemm has the configs A, B and C, which take what `clock.ms` says."""
    clock = SimpleNamespace(ms={A: lambda: 3.0, B: lambda: 2.0, C: lambda: 1.0}, timed=[])

    def timer(self, kernel, config):
        clock.timed.append(config)
        return clock.ms[config]

    rung = registry.RUNGS["implicit_gemm"]
    space = dataclasses.replace(rung.space, configs=(A, B, C), default=lambda *_: A, features=None)
    monkeypatch.setitem(registry.RUNGS, rung.name, dataclasses.replace(rung, space=space))
    monkeypatch.setattr(Workbench, "timer", timer)
    monkeypatch.setattr(session, "Pruner", lambda *_: None)
    return clock


def chosen():
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    explanation = tc.explain(case.x, case.w, kernel="implicit_gemm")
    return explanation.config, explanation.source


def test_the_winner_is_kept_used_at_once_and_not_searched_for_again(clock, capsys, tmp_path):
    assert chosen() == (A, "default")
    assert cli.main([*TUNE, "--plot", str(tmp_path / "landscape.svg")]) == 0
    out, err = capsys.readouterr()
    assert out.index("128x16x16") < out.index("64x16x16") < out.index("32x16x16")
    assert "[3/3]" in err and "64x16x16" in (tmp_path / "landscape.svg").read_text()
    assert chosen() == (C, "user's table")

    clock.timed.clear()
    assert cli.main(TUNE) == 0 and clock.timed == []
    assert "0 of 3 configs tried now" in capsys.readouterr().out
    clock.ms[C] = lambda: 9.0
    assert cli.main([*TUNE, "--force"]) == 0 and chosen() == (B, "user's table")


@pytest.fixture(params=["skips the last row", "is slightly off"])
def wrong_c(request, clock, monkeypatch):
    def launch(x, w, out, problem, config):
        row = out.y[:, :, -1]
        before = row.new_empty(row.shape).copy_(row)  # right, unless the output was poisoned again
        conv2d_implicit_gemm(x, w, out, problem, config)
        if config == C and request.param == "skips the last row":
            row.copy_(before)
        elif config == C:
            torch.mul(row, 1.001, out=row)

    rung = dataclasses.replace(registry.RUNGS["implicit_gemm"], launch=launch)
    monkeypatch.setitem(registry.RUNGS, rung.name, rung)
    return rung


def test_autotune_times_only_the_configs_that_are_right(wrong_c, capsys):
    offered, case = [], random_case((1, 2, 6, 6), (3, 2, 3, 3))
    rung = dataclasses.replace(wrong_c, autotuned=lambda *a: offered.extend(a[-1]) or B)
    assert fastest_config(rung, case) == B and set(offered) == {A, B}
    assert "128x16x16 along_pixels w4 s3 is dropped: WRONG" in capsys.readouterr().err
    only_c = dataclasses.replace(rung, space=rung.space.of_one(C))
    assert fastest_config(only_c, case) is None


def test_a_planted_wrong_config_is_rejected_though_it_is_fastest(wrong_c, clock, capsys):
    assert cli.main(TUNE) == 1
    assert "WRONG" in capsys.readouterr().out and C not in clock.timed
    assert chosen() == (B, "user's table")


def test_a_lucky_first_time_does_not_win(clock):
    times = iter([1.9] * tuner.FIRST_RUNS)
    clock.ms[C] = lambda: next(times, 2.1)
    assert cli.main(TUNE) == 0 and chosen()[0] == B
    assert clock.timed == [A, B, C, C, B]  # A is too far behind for the final


def test_an_interrupt_keeps_what_finished_and_the_next_run_goes_on(clock):
    def interrupt():
        raise KeyboardInterrupt

    clock.ms[C] = interrupt
    assert cli.main(TUNE) == 130 and chosen() == (B, "user's table")
    clock.ms[C], clock.timed = (lambda: 1.0), []
    assert cli.main(TUNE) == 0 and chosen()[0] == C and set(clock.timed) == {C}


def test_the_budget_ends_the_search(clock, monkeypatch, capsys):
    def take_an_hour(now=time.monotonic):
        monkeypatch.setattr(time, "monotonic", lambda: now() + 3600)
        return 2.0

    clock.ms[B] = take_an_hour
    assert cli.main([*TUNE, "--budget", "600"]) == 0
    assert clock.timed == [A, B] and "1 configs to go" in capsys.readouterr().out
    assert chosen()[0] == B


def test_a_table_that_cannot_be_written_is_refused_before_the_work(clock, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_CONV_CACHE", f"{__file__}/tables")
    assert cli.main(TUNE) == 2 and clock.timed == []
    assert "cannot write" in capsys.readouterr().err


def test_pruning_by_what_the_compiler_reports():
    problem = describe((1, 64, 32, 32), (64, 64, 3, 3))
    spills = gather_config(64, 64, 16, warps=2, registers=40)
    expected = {
        A: None,
        gather_config(32, 16, 64, warps=4, stages=12): "KiB of shared memory, of 99",
        spills: "spills",
        gather_config(24, 16, 16, warps=4): "does not compile: ValueError: arange's range",
    }
    trials = [tuner.Trial(registry.RUNGS["implicit_gemm"], problem, c) for c in expected]
    with Workers(89, most=2) as workers:
        pruner = Pruner(workers, gpus.ARCHITECTURES[8, 9])
        pruner.start(trials, math.inf)
        for trial, reason in zip(trials, expected.values(), strict=True):
            objection = pruner.objection(trial, math.inf)
            assert reason in objection if reason else objection is None
        trials[2].is_default = True  # it would run anyway, so it may spill
        assert pruner.objection(trials[2], math.inf) is None


@pytest.mark.parametrize(("kernel", "dropped"), [("tma_kernel", True), ("recompute_kernel", False)])
def test_spills_count_only_in_a_kernel_that_usually_has_work(kernel, dropped):
    def done(result):
        return SimpleNamespace(result=lambda *_: result, exception=lambda *_: None)

    spilling = Resources(kernel, warps=4, registers=255, spilled=600, shared=0, tensor_memory=0)
    workers = SimpleNamespace(list_kernels=lambda _: done(["a"]), compile=lambda *_: done(spilling))
    trial = tuner.Trial(registry.RUNGS["tma"], describe((1, 64, 32, 32), (64, 64, 3, 3)), A)
    pruner = Pruner(workers, gpus.ARCHITECTURES[9, 0])
    pruner.start([trial], math.inf)
    assert bool(pruner.objection(trial, math.inf)) == dropped


def test_a_models_convolutions_are_found_and_the_model_is_left_as_it_was():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Conv2d(2, 4, 3, stride=2, padding=1)
            self.same = torch.nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False)
            self.norm, self.drop = torch.nn.BatchNorm2d(4), torch.nn.Dropout()

        def forward(self, x):
            x = self.same(self.same(self.drop(self.norm(self.first(x)))))
            return tc.conv2d(x, self.same.weight, groups=2, kernel="implicit_gemm")

    net, x = Net().to(DEVICE), torch.randn(2, 2, 8, 8, device=DEVICE)
    state, generator = {k: v.clone() for k, v in net.state_dict().items()}, torch.get_rng_state()
    found = models.find_convolutions(net, x)
    narrow = ["implicit_gemm", "tensor_core", "fft", "pointwise"]
    assert {problem.key: list(rungs) for (problem, _), (_, rungs) in found.items()} == {
        "2x2x8x8 * 4x2x3x3 stride=2x2 padding=1x1 fp32 nchw": narrow,
        "2x4x4x4 * 4x2x3x3 padding=1x1 groups=2 fp32 nchw": narrow,
        "2x4x4x4 * 4x2x3x3 groups=2 fp32 nchw": ["implicit_gemm"],
    }
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator) and net.training


def test_tuning_a_function(clock):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    (ranking,) = tc.tune(lambda x: tc.conv2d(x, case.w, kernel="implicit_gemm"), case.x)
    assert [trial.ms for trial in ranking.trials] == [1, 2, 3] and chosen()[0] == C
    with pytest.warns(UserWarning, match="no convolution"):
        assert tc.tune(torch.relu, case.x) == []
    with pytest.raises(ValueError, match="budget"):
        tc.tune(torch.relu, case.x, budget=0)


def test_a_tuned_transposed_volume_finds_its_winner(some_gpu, monkeypatch):
    monkeypatch.setattr(Workbench, "timer", lambda self, kernel, config: lambda: config.num_stages)
    case = random_case((1, 2, 2, 2, 3), (2, 2, 2, 1, 2), 2, output_padding=0)
    (ranking,) = tc.tune(case.on_triton("pointwise"), progress=False)
    found = tc.explain(case.x, case.w, stride=2, output_padding=0, kernel="pointwise")
    assert ranking.problem == case.problem and found.problem == case.key
    assert (found.source, found.config) == ("user's table", ranking.trials[0].config)


def test_the_command_takes_other_ranks_and_transposes(capsys):
    shape = "--input", "1x2x9", "--weight", "2x2x3", "--stride", "2", "--transposed"
    assert cli.main(["tune", "--kernel", "pointwise", *shape]) == 0
    assert "1x2x9 * 2x2x3 stride=2 transposed" in capsys.readouterr().out


def test_a_models_backward_pass_is_found_only_if_asked_for():
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Conv2d(3, 4, 2)).to(DEVICE)
    x = torch.randn(1, 2, 5, 5, device=DEVICE)
    assert len(models.find_convolutions(net, x)) == 2
    found = models.find_convolutions(net, x, backward=True)
    passes = [problem.pass_ for problem, _ in found]  # the first layer's input needs no gradient
    assert passes == ["forward", "weight_gradient", "forward", "transposed", "weight_gradient"]
    assert "pointwise_weight_gradient" in [*found.values()][1][1]


def test_a_tuned_weights_gradient_is_used_in_training(some_gpu, monkeypatch, plans_run):
    def timer(self, kernel, config):
        return lambda: 1.0 if config == winner else 2.0

    winner = registry.RUNGS["depthwise"].wgrad.space.configs[3]
    monkeypatch.setattr(Workbench, "timer", timer)
    flags = "--input 1x2x4x4 --weight 2x1x2x2 --groups 2 --kernel depthwise --pass weight_gradient"
    assert cli.main(["tune", *flags.split()]) == 0
    layer_case((1, 2, 4, 4), (2, 1, 2, 2), groups=2).convolve("depthwise")
    assert (plans_run[-1].config, plans_run[-1].source) == (winner, "user's table")


def test_a_plain_call_never_searches(some_gpu, cache, monkeypatch):
    monkeypatch.setattr(tuner, "search", None)
    monkeypatch.setattr(session, "Session", None)
    random_case((1, 2, 6, 6), (3, 2, 3, 3)).convolve()
    assert list(cache.iterdir()) == []


def test_the_command_as_a_user_runs_it(cache):
    done = run_python("-m", "triton_conv", "tune", "--kernel", "tensor_core", *SHAPE)
    assert done.returncode == 0, done.stderr
    if DEVICE == "cpu":
        assert "nothing was timed or kept" in done.stdout and list(cache.iterdir()) == []
        return
    (entry,) = store.user_table(gpus.gpu_of(torch.device("cuda"))).table.entries.values()
    assert entry.ms == entry.trials[configs.label(configs.from_json(entry.config))]
    again = run_python("-m", "triton_conv", "tune", "--kernel", "tensor_core", *SHAPE)
    assert ": 0 of" in again.stdout and again.stderr == ""
