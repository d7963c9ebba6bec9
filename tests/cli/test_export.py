"""An exported file is the package's own source, keeps the rules, and runs on its own."""

import dataclasses
import inspect
import subprocess
import sys

import pytest
import torch

from tests.helpers import DENSE, DEVICE, ROOT
from triton_conv import cli
from triton_conv.autotune import registry
from triton_conv.autotune.select import config_for
from triton_conv.bench import leaderboard, results
from triton_conv.cli.submit import join, plain, rules
from triton_conv.kernels import implicit_gemm
from triton_conv.kernels.common.indexing import index_type
from triton_conv.kernels.fft_repair import launch as repair
from triton_conv.testing.launches import as_code

USE = """
import sys
sys.modules["triton_conv"] = None  # so that importing it fails, even where it is installed
import torch, submission
x, w = torch.randn(2, {C}, 9, 9, device="{device}"), torch.randn(2, {C}, 4, 4, device="{device}")
out = x.new_full((2, 2, 6, 6), torch.nan)
assert submission.custom_kernel((x, w, out)) is out
torch.testing.assert_close(out.double(), torch.conv2d(x.double(), w.double()), rtol=0, atol=2e-5)
"""


def run_export(tmp_path, *flags):
    return cli.main(["export", "-o", str(tmp_path / "submission.py"), *flags])


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(k, marks=[pytest.mark.quick] * (k == "fft_repair")) for k in (*DENSE, "tma")],
)
def test_runs_in_an_empty_folder_and_keeps_the_rules(kernel, tmp_path):
    assert run_export(tmp_path, "--kernel", kernel) == 0
    source = (tmp_path / "submission.py").read_text()
    assert source.startswith("#!POPCORN leaderboard conv2d_v2\n#!POPCORN gpu H100\n")
    assert [finding.level for finding in rules.review(source)] == ["ok", "ok"]

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    python("-c", USE.format(device=DEVICE, C=16 if kernel == "tma" else 2))
    # No name in it is undefined, unused or doubled.
    python("-m", "ruff", "check", "--isolated", "--select", "F", "submission.py")


@pytest.mark.parametrize("real", leaderboard.TESTS + leaderboard.BENCHMARKS, ids=lambda it: it.key)
def test_an_exports_problem_agrees_with_the_librarys(real):
    ours = plain.Problem(real.N, real.C, real.H, real.W, real.K, real.R, real.S)
    members = [name for name in dir(ours) if not name.startswith("_")]
    assert [getattr(ours, name) for name in members] == [getattr(real, name) for name in members]
    x, y = (torch.empty(it, device="meta") for it in (real.input_shape, real.output_shape))
    assert plain.index_type(x, y, ours) == index_type(x, y, real)
    assert plain.images_per_chunk(ours, 8) <= repair.images_per_chunk(real, 8)
    in_parts = plain.in_parts(ours, 8), repair.in_parts(real, 8)
    assert len({(it.input_shape, it.weight_shape, it.output_shape) for it in in_parts}) == 1


def test_a_rung_that_cannot_do_the_task_is_refused(tmp_path, capsys):
    assert run_export(tmp_path, "--kernel", "depthwise") == 2
    assert "one input channel a group" in capsys.readouterr().err


def test_the_default_is_implicit_gemm_with_its_comments_and_tuned_configs(tmp_path, capsys):
    assert run_export(tmp_path) == 0 and capsys.readouterr().err == ""
    source = (tmp_path / "submission.py").read_text()
    kernel = inspect.getsource(implicit_gemm.implicit_gemm_kernel.fn)
    assert kernel.replace("  # fmt: skip", "") in source
    for unreachable in ("sum_directly", "OnlyIf", "Geometry", "raise ", "workspace"):
        assert unreachable not in source
    assert len(source.splitlines()) <= 220
    parts = "\nCONFIGS = ", "def implicit_gemm_kernel", "def conv2d_", "def custom_kernel"
    assert sorted(parts, key=source.index) == [*parts]

    rung = registry.RUNGS["implicit_gemm"]
    tuned = config_for(rung, leaderboard.RANKED, leaderboard.GPUS["H100"])
    assert tuned.source == "table"
    assert f"(256, 32, 128, 1): {as_code(tuned.config)}" in source


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--kernel", "fft"], "on the H100, fft is known to fail"),
        (["--gpu", "a100"], "not been measured on the A100"),
        (["--kernel", "fft", "--gpu", "B200"], "whether it passes there is not known"),
    ],
)
def test_warnings(flags, warning, tmp_path, capsys):
    assert run_export(tmp_path, *flags) == 0
    said = capsys.readouterr().err
    assert warning in said and said.count("warning") == 1


def test_a_rung_that_was_never_measured_is_not_said_to_be_known_to_fail(tmp_path, capsys):
    assert cli.main(["new", str(tmp_path / "mine.py"), "--kernel", "winograd"]) == 0
    said = capsys.readouterr().err
    assert "has not been measured" in said and "known" not in said


def test_overwrites_only_when_forced(tmp_path, capsys):
    (path := tmp_path / "submission.py").write_text("mine")
    assert run_export(tmp_path) == 2 and "--force" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert run_export(tmp_path, "--force") == 0 and "custom_kernel" in path.read_text()


@pytest.mark.parametrize("flags", [["--kernel", "x"], ["--gpu", "T4"], ["-o", "no/folder/s.py"]])
def test_wrong_calls(flags, tmp_path, capsys):
    assert run_export(tmp_path, *flags) == 2
    assert flags[0] in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_file_that_would_break_a_rule_is_refused_by_line(tmp_path, monkeypatch, capsys):
    rung = dataclasses.replace(registry.RUNGS["naive"], idea="Streaming loads")
    monkeypatch.setitem(registry.RUNGS, "naive", rung)
    assert run_export(tmp_path, "--kernel", "naive") == 1
    assert "line 3 has the word" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_two_definitions_of_one_name_are_not_joined():
    with pytest.raises(join.Unjoinable, match="both define RUNG"):
        join.join([(f"triton_conv.autotune.rungs.{name}", "RUNG") for name in ("naive", "tiled")])


def test_a_comprehensions_variables_are_not_definitions():
    defined = [d.names for d in join.read_module("triton_conv.autotune.registry").definitions]
    assert ["RUNGS"] in defined


def test_rungs_are_said_to_pass_as_the_benchmark_found():
    board = results.load(ROOT / "docs/results/board.json")
    assert board.environment["gpu"] == leaderboard.GPUS[leaderboard.MEASURED_ON].name
    for rung in registry.RUNGS.values():
        found = [row for shape in board.shapes for row in shape.rows if row.name == rung.name]
        assert found or rung.refusal(leaderboard.RANKED), f"{rung.name} has not been measured"
        passed = bool(found) and all(row.rejected == 0 for row in found)
        assert rung.passes_leaderboard == passed, rung.name
