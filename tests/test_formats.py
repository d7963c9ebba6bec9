"""Result files and tuned tables: written whole, read back whole, and refused when unknown."""

import json
import os
from types import SimpleNamespace

import pytest
import torch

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
    for kernel in ("implicit_gemm", "tensor_core", "fft"):
        assert {(kernel, problem.key) for problem in SUITES["board"]} <= set(table.winners)
    for (kernel, _), config in table.winners.items():
        assert config in RUNGS[kernel].space.configs


@pytest.mark.parametrize(
    ("gpu", "capability", "problem", "source", "block_k"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), RANKED, "table", 128),
        ("NVIDIA H200", (9, 0), RANKED, "NVIDIA H100 80GB HBM3 table", 128),
        ("NVIDIA H200", (9, 0), SUITES["batch"][1], "default", 128),
        ("NVIDIA L4", (8, 9), RANKED, "default", 64),
    ],
)
def test_where_a_config_comes_from(gpu, capability, problem, source, block_k, monkeypatch):
    properties = SimpleNamespace(name=gpu, major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    choice = RUNGS["tensor_core"].choose(problem, torch.device("cuda"))
    assert (choice.source, choice.config.kwargs["BLOCK_K"]) == (source, block_k)
