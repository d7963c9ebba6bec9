"""The commands among the rest of a system: signals, pipes, file modes and torch's global flags."""

import os
import signal
import stat
import subprocess
import sys
import time

import pytest
import torch

from tests.bench.test_bench import SMALL
from tests.cli.test_check import NEW_TENSOR, write
from tests.helpers import ROOT, run_python
from triton_conv import cli

BENCH = ["bench", *SMALL, "--kernel", "naive", "--baseline", "none"]
COMMAND = [sys.executable, "-m", "triton_conv"]


def test_sigterm_in_the_first_stage_of_check_leaves_no_child_and_no_folder(tmp_path):
    note = tmp_path / "child"
    hang = f"""import os, time
with open({str(note)!r} + ".part", "w") as file:
    print(os.getpid(), os.getcwd(), file=file)
os.rename(file.name, {str(note)!r})
time.sleep(100)"""
    path = write(tmp_path, hang + NEW_TENSOR)
    with subprocess.Popen([*COMMAND, "check", path], cwd=ROOT) as process:
        while process.poll() is None and not note.exists():
            time.sleep(0.1)
        process.terminate()
    child, folder = note.read_text().strip().split(" ", 1)
    assert process.returncode == 128 + signal.SIGTERM and not os.path.exists(folder)
    with pytest.raises(ProcessLookupError):
        os.kill(int(child), 0)


def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, *BENCH, "--json", tmp_path / "run.json"]
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 128 + signal.SIGPIPE and "Error" not in errors


@pytest.mark.parametrize(("mode", "status"), [(0o600, 0), (0o444, 2)], ids=["private", "read-only"])
def test_a_result_file_keeps_its_mode(mode, status, tmp_path, capsys):
    (path := tmp_path / "run.json").write_text("old")
    path.chmod(mode)
    assert cli.main([*BENCH, "--json", str(path)]) == status
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert (
        (path.read_text() == "old") == ("is read-only" in capsys.readouterr().err) == bool(status)
    )


@pytest.mark.parametrize(
    "flag",
    ["cudnn.conv.fp32_precision = 'ieee'", "fp32_precision = 'tf32'", "cudnn.allow_tf32 = False"],
)
def test_the_benchmark_runs_after_torchs_newer_flags_and_puts_them_back(flag):
    script = f"""import torch
from triton_conv import cli
torch.backends.{flag}
def flags():
    b = torch.backends
    return [it.fp32_precision == "tf32" for it in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)]
before = flags()
assert cli.main({[*BENCH[:-1], "torch_im2col"]}) == 0 and flags() == before"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_check_fails_a_file_whose_flags_make_the_leaderboards_reference_raise(tmp_path, capsys):
    body = """
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    def custom_kernel(data):
        return torch.conv2d(data[0], data[1])
    """
    assert cli.main(["check", write(tmp_path, body)]) == 1
    findings = capsys.readouterr().out
    assert "reference reads cudnn.allow_tf32" in findings and "need a GPU" not in findings


@pytest.mark.parametrize("command", ["explain", "inspect", "tune", "bench"])
@pytest.mark.parametrize(
    "shape",
    [
        "--input 99999999999x3x99999999x8 --weight 4x3x3x3",
        f"--input {10**400}x3x8x8 --weight 4x3x3x3",
        "--input 1x3x8x8 --weight 4x3x3x3 --padding 500000000",
        "--input 1x3x8x8x8 --weight 4x3x3x3x3 --padding 400000000 --stride 400000000",
        "--input 1x3x8x8 --weight 3x3x3x3 --stride 100000000 --transposed",
        "--input 1x3x8x8 --weight 99999999999x3x3x3 --pass weight_gradient",
    ],
    ids=["input", "past floats", "output", "padding", "transposed", "weight"],
)
def test_a_shape_that_no_gpu_holds_is_refused_in_one_line(command, shape, capsys):
    assert cli.main([command, *shape.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "too large for any GPU" in line


def test_absurdly_many_channels_are_refused_before_they_are_planned(capsys):
    assert cli.main(["explain", "--input", "1x3x8x8", "--weight", "100000000x3x3x3"]) == 2
    assert "100,000,000 channels" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may have the room")
def test_tune_refuses_huge_tensors_that_take_few_steps(capsys):
    shape = "--input 1x3x8x8 --weight 3x3x3x3 --stride 30000 --transposed"
    assert cli.main(["tune", *shape.split()]) == 2
    assert "too large without a GPU" in capsys.readouterr().err
