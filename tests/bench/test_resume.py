"""A result names its plans, and an interrupted measurement goes on where it stopped."""

import functools
import json
import shutil
import sys

import pytest
import torch

from tests.helpers import ROOT, check, random_case, run_python
from triton_conv.autotune import gpus
from triton_conv.bench import provenance, results
from triton_conv.bench.runner import Runner
from triton_conv.cli import main

BENCH = ["bench", "--suite=smoke", "--kernel=implicit_gemm", "--baseline=none", "--resume"]


@pytest.fixture
def measured(monkeypatch):
    """The problems that the benchmark measures. Ctrl-C comes at the second."""
    problems, run = [], Runner.run

    def interrupted_once(self, *arguments):
        problems.append(self.case.problem.key)
        if len(problems) == 2:
            raise KeyboardInterrupt
        return run(self, *arguments)

    monkeypatch.setattr(Runner, "run", interrupted_once)
    return problems


@pytest.fixture
def half_done(tmp_path, measured):
    assert main([*BENCH, f"--json={tmp_path}/run.json"]) == 130
    return tmp_path / "run.json"


def test_a_resumed_run_measures_only_what_is_missing(half_done, measured, capsys):
    (first,) = results.load(half_done).shapes
    for _ in range(2):  # the second time nothing is left
        assert main([*BENCH, f"--json={half_done}"]) == 0
        assert measured == [first.problem, measured[1], measured[1]]
        done, printed = results.load(half_done), capsys.readouterr().out
        assert done.shapes[0] == first and [it.problem for it in done.shapes] == measured[:2]
        assert first.problem in printed and len(done.environment["plans"]) == 2


def test_figures_of_another_plan_are_measured_again(half_done, measured, monkeypatch, capsys):
    monkeypatch.setattr(provenance, "digest_of_plan", lambda *_: "edited")
    assert main([*BENCH, f"--json={half_done}"]) == 0
    assert measured[2:] == measured[:2] and "starts afresh" in capsys.readouterr().err
    assert set(results.load(half_done).environment["plans"].values()) == {"edited"}


@pytest.mark.parametrize(
    ("flags", "old", "new", "message"),
    [
        (["--kernel=naive"], "", "", "`kernel` flag was implicit_gemm, and is now naive"),
        (["--bias"], "", "", "`bias` flag was None, and is now True"),
        ([], '"triton": "', '"triton": "0.', "its triton was 0."),
        ([], "triton-conv-results", "notes", "is not a version 1 triton-conv-results file"),
    ],
)
def test_another_run_is_refused_and_its_file_kept(half_done, capsys, flags, old, new, message):
    half_done.write_text(before := half_done.read_text().replace(old, new))
    assert main([*BENCH, *flags, f"--json={half_done}"]) == 2
    assert message in capsys.readouterr().err and half_done.read_text() == before


def test_a_result_survives_a_rename_but_not_a_change_of_its_kernel(tmp_path):
    shutil.copytree(ROOT / "triton_conv", tmp_path / "triton_conv")
    kernel, result = tmp_path / "triton_conv/kernels/naive.py", tmp_path / "result.json"
    names = [f"1x2x5x5 * 3x2x2x2 fp32 nchw; {it}; ; ; " for it in ("naive", "tiled")]
    measure = (
        "import json, triton; from triton_conv.autotune.gpus import KNOWN; "
        "from tools.measure.outdated import digests_now; gpu = KNOWN['H100']; "
        f"plans = digests_now(gpu, {names}); "
        "print(json.dumps(dict(gpu=gpu.name, triton=triton.__version__, plans=plans)))"
    )
    run = functools.partial(run_python, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}")
    result.write_text(run("-c", measure).stdout)
    outdated = functools.partial(run, "-m", "tools.measure.outdated", result)

    kernel.write_text("# A comment.\n" + kernel.read_text().replace("acc", "total"))
    assert outdated().returncode == 0
    kernel.write_text(kernel.read_text().replace("tl.fma(x,", "tl.fma(-x,"))
    done = outdated()
    assert done.returncode == 1 and "naive" in done.stdout and "tiled" not in done.stdout


def test_a_finished_study_is_kept_until_a_plan_changes(tmp_path, monkeypatch, capsys):
    file, runs = tmp_path / "study.json", []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one")
    monkeypatch.setattr(gpus, "gpu_of", lambda device: None)
    monkeypatch.setattr(sys, "argv", ["study", "--resume", str(file)])

    def measure():
        runs.append(check(random_case((1, 2, 5, 5), (3, 2, 2, 2)), "tiled"))
        return {"run": len(runs)}

    def study():
        provenance.run_study("host", measure, provenance.study_parser("A study."))

    study()
    with pytest.raises(SystemExit, match="0"):
        study()
    monkeypatch.setattr(provenance, "digest_of_plan", lambda *_: "edited")
    study()
    assert json.loads(file.read_text())["run"] == 2

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
    with pytest.raises(SystemExit, match="2"):
        study()
    assert "its gpu was one, and is now another" in capsys.readouterr().err
