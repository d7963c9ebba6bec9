"""A result names its source, and an interrupted measurement goes on where it stopped."""

import json
import shutil
import sys

import pytest
import torch

from tests.helpers import ROOT
from tools.measure import outdated, repair_risk, report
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
        assert first.problem in printed and f"source {provenance.source_digest()}" in printed


def test_figures_of_another_source_are_measured_again(half_done, measured, monkeypatch, capsys):
    monkeypatch.setattr(provenance, "source_digest", lambda: "edited")
    assert main([*BENCH, f"--json={half_done}"]) == 0
    assert measured[2:] == measured[:2] and "starts afresh" in capsys.readouterr().err
    assert results.load(half_done).environment["source"] == "edited"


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


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    copy = shutil.copytree(ROOT / "triton_conv", tmp_path / "copy")
    kernel = copy / "kernels/naive.py"
    kernel.write_bytes(kernel.read_bytes().replace(b"\n", b"\r\n"))
    digests = [provenance.source_digest(copy)]
    assert digests == [provenance.source_digest()]
    for path in (kernel, copy / "autotune/prices.json"):
        path.write_text(path.read_text() + "\n")
        digests.append(provenance.source_digest(copy))
    assert len(set(digests)) == 3


@pytest.fixture
def study(tmp_path, monkeypatch):
    """The file of a study that is run with --resume on a GPU called "one"."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one")
    monkeypatch.setattr(sys, "argv", ["study", "--resume", str(tmp_path / "study.json")])
    return tmp_path / "study.json"


def test_a_finished_study_is_kept_until_the_source_changes(study, monkeypatch, capsys):
    report.save(report.destination("A study."), "host", 1, {"layers": {}})
    with pytest.raises(SystemExit, match="0"):
        report.destination("A study.")
    assert outdated.outdated(study.parent) == {}

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
    with pytest.raises(SystemExit, match="2"):
        report.destination("A study.")
    assert "its gpu was one, and is now another" in capsys.readouterr().err

    study.write_text(study.read_text().replace(report.SOURCE, "earlier"))
    assert report.destination("A study.") == study
    assert outdated.outdated(study.parent) == {study: "earlier"}


def test_the_study_of_fft_repair_goes_on_with_the_next_scale(study, monkeypatch):
    done = {"ms": {"mean": 9.0}, "scales": {"1": {"draws": 1000}, "0.01": {"draws": 5}}}
    report.save(study, "repair", 1, done)
    monkeypatch.setattr(repair_risk.Case, "random", lambda *_: None)
    monkeypatch.setattr(
        repair_risk, "many_draws", lambda _, seeds: {"ms": None, "first": seeds.start}
    )
    repair_risk.main()
    found = json.loads(study.read_text())
    assert found["scales"] == {
        "1": {"draws": 1000},
        "0.01": {"first": 1001},
        "100": {"first": 2001},
    }
    assert found["ms"] == done["ms"]
