"""Result files and tuned tables: written whole, read back whole, and refused when unknown."""

import json
import os
import shutil

import pytest
import torch

from tests.helpers import ROOT
from tools.docs import studies
from triton_conv.autotune import configs, store
from triton_conv.autotune.registry import AUTO, RUNGS
from triton_conv.bench import results
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import describe, from_key
from triton_conv.lowering.passes import core_of

VERSION_1 = ROOT / "tests/data/results_v1.json"  # never regenerate: users hold files like it
TABLE_1, TABLE_2 = (ROOT / f"tests/data/table_v{n}.json" for n in (1, 2))  # nor these
STUDY_1 = ROOT / "tests/data/tuning_v1.json"  # nor this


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


def test_the_hopper_tables_cover_the_suites_with_configs_from_the_spaces():
    tables = store.tables_for("NVIDIA H100 80GB HBM3", (9, 0))
    assert tables[0].gpu == "NVIDIA H100 80GB HBM3"
    problems = SUITES["board"] + SUITES["cnn"]
    able = {(rung.name, p.key) for rung in AUTO for p in problems if not rung.refusal(p)}
    wanted = {it for it in able if it[0] not in ("tma", "pointwise")}
    wanted |= {("polyphase", core_of(p).key) for p in SUITES["long"]}
    assert wanted <= {key for table in tables for key in table.winners}
    for (kernel, _), config in (it for table in tables for it in table.winners.items()):
        assert config in RUNGS[kernel].space.configs


def test_a_version_1_table_opens_whole_and_survives_an_addition(tmp_path):
    old = json.loads(TABLE_1.read_text())["entries"]
    (path := tmp_path / "table.json").write_text(TABLE_1.read_text(), "utf-8-sig", newline="\r\n")
    assert len(store.read_table(path).winners) == len(old)
    store.add(path, "NVIDIA H100 80GB HBM3", (9, 0), [])
    assert json.loads(path.read_text())["entries"] == [entry | {"trials": {}} for entry in old]


def test_a_version_2_table_opens_whole_and_its_configs_are_still_taken(tmp_path):
    (path := tmp_path / "table.json").write_text(TABLE_2.read_text())
    table = store.read_table(path)
    later = {"tma", "pointwise", "polyphase", "winograd"}
    assert {kernel for kernel, _ in table.winners} == set(RUNGS) - later
    for (kernel, key), config in table.winners.items():
        assert configs.checked(config, RUNGS[kernel].space) == config
        assert not RUNGS[kernel].space.cannot_implement(config, from_key(key))
    store.add(path, table.gpu, table.capability, [])
    assert json.loads(path.read_text()) == json.loads(TABLE_2.read_text())


def test_a_key_gives_its_problem_back():
    odd = describe((2, 4, 9, 8), (6, 2, 4, 3), 1, "same", (1, 2), 2, dtype=torch.bfloat16)
    tf32 = describe((2, 4, 9, 8), (6, 4, 1, 3), (2, 1), precision="tf32", layout="channels_last")
    gradient = describe((2, 4, 9), (6, 4, 3), pass_="weight_gradient")
    for problem in (*SUITES["cnn"], *SUITES["layers"], odd, tf32, gradient):
        assert from_key(problem.key) == problem


def test_version_1_of_the_tuning_study_is_still_read(tmp_path):
    shutil.copytree(ROOT / "docs/results/tuning", tmp_path / "tuning")
    shutil.copy(STUDY_1, tmp_path / "tuning/study.json")
    kept, read = json.loads(STUDY_1.read_text()), studies.tuning(tmp_path)
    assert kept["version"] == 1 and read.cores == kept["cores"]
    assert {"cold": read.cold, "again": read.again} == kept["seconds"]
