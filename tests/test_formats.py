"""Result files and tuned tables: written whole, read back whole, and refused when unknown."""

import json
import os

import pytest

from tests.helpers import ROOT
from tools.ship_configs import ship
from triton_conv.autotune import shipped
from triton_conv.bench import results
from triton_conv.bench.suites import RANKED, SUITES
from triton_conv.registry import RUNGS

VERSION_1 = ROOT / "tests/data/results_v1.json"  # never regenerate: users hold files like it


def test_version_1_results_open_whole(tmp_path):
    results.save(results.load(VERSION_1), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "windows.json"
    path.write_text(VERSION_1.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert results.load(path) == results.load(VERSION_1)


@pytest.mark.parametrize("text", ['{"format": "triton-conv-results", "version": 2}', "{", "[]"])
def test_unknown_results_are_refused_by_name(text, tmp_path):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(ValueError, match="odd.json is not a version 1"):
        results.load(tmp_path / "odd.json")


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (path := tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        results.save(results.load(VERSION_1), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_shipping_adds_winners_and_keeps_other_entries(tmp_path):
    search = results.load(VERSION_1)
    with pytest.raises(ValueError, match="no winner"):
        ship(search, tmp_path)
    search.shapes[0].row("implicit_gemm").note = "autotune"
    ship(search, tmp_path)
    search.shapes[0].problem = "another"
    winners = shipped.read_table(ship(search, tmp_path)).winners
    assert set(winners) == {("implicit_gemm", RANKED.key), ("implicit_gemm", "another")}


def test_the_h100_table_covers_the_board_with_configs_from_the_spaces():
    table = shipped.table_for("NVIDIA H100 80GB HBM3", (9, 0))
    assert {("implicit_gemm", problem.key) for problem in SUITES["board"]} <= set(table.winners)
    for (kernel, _), config in table.winners.items():
        assert config in RUNGS[kernel].space.configs


def test_a_gpu_without_a_table_borrows_only_within_its_architecture():
    assert "H100" in shipped.table_for("NVIDIA H200", (9, 0)).gpu
    assert shipped.table_for("NVIDIA L4", (8, 9)) is None
