"""The user's table: whatever happens to a writer or to the file, no finished work is lost."""

import dataclasses
import json
import re
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python
from triton_conv import cli
from triton_conv.autotune import configs, store
from triton_conv.autotune.gpus import KNOWN
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs.implicit_gemm import gather_config
from triton_conv.autotune.select import config_for
from triton_conv.bench.leaderboard import RANKED

GPU = KNOWN["L4"]
WRITER = """
import os, signal, sys
from triton_conv.autotune import gpus, store
def save(name):
    store.save(gpus.KNOWN["L4"], [store.Entry("fft", name, {"kwargs": {}}, 1.0, "3.6.0")])
"""


def entry(problem="a", ms=1.0, config=None, **fields):
    made = store.Entry("fft", problem, {"kwargs": config or {}}, ms, "3.6.0")
    return dataclasses.replace(made, **fields)


def problems():
    return {problem for _, problem in store.user_table(GPU).table.entries}


def test_two_writers_at_once_lose_nothing():
    script = WRITER + "print(flush=True); input()\nfor i in range(40): save(f'{sys.argv[1]}{i}')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()  # both are ready before either starts
    for writer in writers:
        writer.stdin.write(b"\n"), writer.stdin.flush()
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0]
    assert problems() == {f"{name}{i}" for name in "ab" for i in range(40)}


def test_a_kill_in_mid_write_leaves_the_table_whole_and_unlocked():
    path = store.save(GPU, [entry("before")])
    content = path.read_bytes()
    # A limit on file size stops the write half-way, with a signal that nothing catches.
    script = WRITER + (
        "import resource\n"
        "signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(content) // 2},) * 2)\n"
        "save('killed')"
    )
    assert run_python("-c", script).returncode == -signal.SIGKILL
    assert [len(draft.read_bytes()) for draft in path.parent.glob("*.tmp")] == [len(content) // 2]
    assert path.read_bytes() == content
    store.save(GPU, [entry("after")])
    assert problems() == {"before", "after"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: text.replace('"ms": 1.0', '"ms": "fast"'), "is damaged.*on old: its ms"),
        (lambda text: text.replace('"ms": 1.0', '"ms": true'), "is damaged.*on old: its ms"),
        (lambda text: text.replace('"ms"', '"time"'), "is damaged.*entry 1, for fft on old.*time"),
        (lambda text: text.replace('"trials": {}', '"trials": {"a": null}'), "is damaged.*'a'"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "is version 3"),
    ],
    ids=["cut short", "empty", "wrong type", "true", "other field", "trial", "newer"],
)
def test_an_unreadable_file_is_named_and_never_overwritten(change, message):
    path = store.save(GPU, [entry("old")])
    path.write_text(text := change(path.read_text()))
    with pytest.warns(UserWarning, match=f"{path.name} {message}"):
        assert store.user_table(GPU).table is None
    assert store.save(GPU, [entry("new")]) != path
    assert path.read_text() == text and problems() == {"new"}


def test_two_partial_searches_of_one_problem_are_merged():
    store.save(GPU, [entry(ms=1.0, config={"T": 32}, trials={"a": 1.0, "b": 3.0})])
    store.save(GPU, [entry(ms=2.0, config={"T": 64}, trials={"c": 2.0, "d": "spills"})])
    (merged,) = store.user_table(GPU).table.entries.values()
    assert (merged.config["kwargs"], len(merged.trials)) == ({"T": 32}, 4)

    store.save(GPU, [entry(ms=2.0, config={"T": 64}, trials={"a": 2.5, "c": 2.0})])  # a, again
    assert store.user_table(GPU).table.winners["fft", "a"].kwargs == {"T": 64}


def test_a_config_that_cannot_be_read_is_skipped_but_kept():
    odd = dataclasses.replace(entry("odd"), config={"kwargs": {}, "num_clusters": 2})
    store.save(GPU, [odd])
    with pytest.warns(UserWarning, match="the entry for fft on odd is skipped.*num_clusters"):
        path = store.save(GPU, [entry("plain")])
        assert list(store.read_table(path).winners) == [("fft", "plain")]
    assert json.loads(path.read_text())["entries"][0]["config"] == odd.config


def edited(**changes):
    """Saves a sound entry with these changes to its config. Gives the sound config."""
    config = gather_config(16, 64, 16, warps=2)
    fields = configs.to_json(config) | {"kwargs": dict(config.kwargs)}
    for name, value in changes.items():
        (fields["kwargs"] if name.isupper() else fields)[name] = value
    store.save(GPU, [store.Entry("implicit_gemm", RANKED.key, fields, 1.0, "3.6.0")])
    return config


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_warps", 1048576),
        ("num_warps", True),
        ("num_warps", "4"),
        ("num_stages", None),
        ("num_stages", 10**6),
        ("maxnreg", 10**6),
        ("BLOCK_K", True),
        ("BLOCK_K", 64.5),
        ("BLOCK_K", float("inf")),
        ("BLOCK_K", 2**40),
        ("BLOCK_Q", 64),
        ("kwargs", None),
    ],
)
def test_an_edited_config_that_cannot_run_is_named_and_skipped(name, value):
    edited(**{name: value})
    named = f"l4.json: the entry for implicit_gemm on {re.escape(RANKED.key)} is skipped.*{name}"
    with pytest.warns(UserWarning, match=named):
        assert config_for(RUNGS["implicit_gemm"], RANKED, GPU).source == "cost model"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_whole_number_may_be_written_as_a_float():
    sound = edited(BLOCK_K=64.0, num_warps=2.0)
    config, source = config_for(RUNGS["implicit_gemm"], RANKED, GPU)
    assert (configs.label(config), source) == (configs.label(sound), "user's table")


@pytest.mark.parametrize("label", ["64x64x16 w1048576", "64x64x16 s999", "65536x65536x16"])
def test_an_absurd_config_on_the_command_line(label, capsys):
    assert cli.main(["inspect", "--config", label]) == 2
    assert "--config: config's" in capsys.readouterr().err


def test_where_it_lives(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_CONV_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.save(GPU, []) == tmp_path / "triton-conv/nvidia_l4.json"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.user_folder() == tmp_path / ".cache/triton-conv"
