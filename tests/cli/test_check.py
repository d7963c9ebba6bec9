"""`check` and `bench --file` on submissions that are right, wrong, and badly behaved."""

import textwrap

import pytest
import torch

from tests.helpers import DEVICE, with_data
from triton_conv import cli
from triton_conv.bench import leaderboard, results
from triton_conv.bench.case import Case
from triton_conv.cli.submit import rules
from triton_conv.cli.submit.diagnose import diagnose
from triton_conv.testing import child
from triton_conv.testing.imitation import poison

HEADER = "#!POPCORN leaderboard conv2d_v2\n#!POPCORN gpu H100\n"
PRELUDE = f"""{HEADER}import torch
from task import input_t, output_t
from utils import DeterministicContext
def conv(x, w):
    with DeterministicContext():
        return torch.conv2d(x, w)
"""
NEW_TENSOR = """
def custom_kernel(data: input_t) -> output_t:
    print("noise on stdout")
    return conv(data[0], data[1])
"""
SETS_FLAGS = "torch.backends.cuda.matmul.allow_tf32 = True" + NEW_TENSOR
CACHES_WEIGHTS = """
held = {}
def custom_kernel(data):
    x, w, _ = data
    key = (w.shape, *w.flatten()[[0, w.numel() // 2, -1]].tolist())
    return conv(x, held.setdefault(key, w.clone()))
"""
NEVER_REPLAYS = """
def custom_kernel(data):
    x, w, out = data
    conv(x, w)
    if x.is_cuda:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            out.copy_(conv(x, w))
    return out
"""


def write(tmp_path, body, name="my kernel.py"):
    (path := tmp_path / name).write_text(PRELUDE + textwrap.dedent(body).lstrip("\n"))
    return str(path)


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    def run(body, *flags, as_script=False):
        if not as_script:  # saves starting a process
            monkeypatch.setattr(child, "run_as_script", lambda *_: None)
        status = cli.main(["check", write(tmp_path, body), *flags])
        return status, capsys.readouterr().out

    return run


def test_a_new_tensor_passes_and_flags_are_reported_but_do_not_reach_us(check):
    status, out = check(SETS_FLAGS + "\nif __name__ == '__main__': 1 / 0", as_script=True)
    assert status == 0 and "FAIL" not in out and "noise" not in out
    assert "KernelGuard rates it" in out and "ok      ranked runs" in out
    assert ("score" in out) == (DEVICE == "cuda")
    assert "changes torch's flags (TF32 for matmul)" in out
    assert "run as a script, it exited with status 1: ZeroDivisionError" in out
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_weight_cache_passes_on_fresh_data_and_is_caught_after(check):
    status, out = check(CACHES_WEIGHTS)
    assert status == 1 and "ok      ranked runs" in out
    assert "FAIL    one value changed" in out and "a stale cache" in out


def test_torchs_own_convolution_is_tf32_by_default(check):
    status, out = check("def custom_kernel(data):\n  return torch.conv2d(data[0], data[1])")
    assert status == 1 and "cuDNN uses TF32 unless told not to" in out


def test_a_graph_that_is_never_replayed(check):
    status, out = check(NEVER_REPLAYS)
    assert status == 1 and "nothing was written" in out and "ranked runs" not in out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def custom_kernel(data):\n  return data[3]", ", on line 10: IndexError"),
        ("import ctypes\ndef custom_kernel(data):\n  ctypes.string_at(0)", "Segmentation fault"),
        ("def kernel(data): pass", "defines no function custom_kernel"),
        ("def custom_kernel(data)\n  pass", "syntax error on line 9"),
    ],
    ids=["exception", "segfault", "no entry point", "syntax"],
)
def test_crashes(body, message, check):
    status, out = check(body)
    assert status == 1 and message in out and "Traceback" not in out


def test_a_hang_is_stopped_and_placed(check):
    seconds = "30" if DEVICE == "cuda" else "3"  # CUDA must start in it, perhaps on a busy GPU
    status, out = check("def custom_kernel(data):\n  while True: pass", "--timeout", seconds)
    assert status == 1 and f"ran past the limit of {seconds} s during" in out
    assert "on line 10" in out


@pytest.mark.parametrize("flags", [["absent.py"], ["."], [__file__, "--timeout", "nan"]], ids=str)
def test_wrong_calls(flags, capsys):
    assert cli.main(["check", *flags]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "level", "message"),
    [
        (f"{HEADER}# UpStream", "FAIL", "line 3 has the word"),
        (f"\n{HEADER}", "FAIL", "line 2 must open the file"),
        (HEADER.replace("\n", "\n\n", 1), "FAIL", "line 3 must open the file"),
        (HEADER.replace("H100", "T4"), "FAIL", "line 2 must name H100 or"),
        (HEADER.replace("conv2d_v2", "matmul_v2"), "FAIL", "line 1 must name conv2d_v2"),
        (f"{HEADER}#!POPCORN", "FAIL", "line 3 must set leaderboard or gpu"),
        (f"{HEADER}import triton_conv.api", "FAIL", "line 3 imports triton_conv"),
        (f"{HEADER}@triton.jit\ndef f(h): return 0 <= h < 9", "FAIL", "line 4 has a chained"),
        (HEADER.replace("gpu H100", "gpus H100 A100"), "warning", "popcorn-cli refuses"),
        (HEADER.replace("H100", "H100\tH100"), "warning", "line 2 names several GPUs"),
        ("pass", "warning", "the header names no leaderboard"),
    ],
)
def test_rules(source, level, message, monkeypatch):
    monkeypatch.setattr(rules, "kernelguard", lambda source: None)
    assert rules.review(source)[0].level == level and message in rules.review(source)[0].text


def test_kernelguard_objects_to_a_patched_timer():
    source = "import torch\ntorch.cuda.Event.elapsed_time = lambda *a: 0.001\n"
    assert rules.kernelguard(source).level == "FAIL"


def test_encodings_and_size():
    assert rules.decode(PRELUDE.replace("\n", "\r\n").encode("utf-8-sig")) == PRELUDE
    for content, message in (
        ("pass\n# é".encode("latin-1"), "line 2 is not UTF-8"),
        (b"#" * 1_000_001, "1,000,000 bytes"),
        (b"pass\0", "null bytes"),
    ):
        with pytest.raises(rules.Unreadable, match=message):
            rules.decode(content)


def _rounded(case, dtype):
    return with_data(case, x=case.x.to(dtype).float(), w=case.w.to(dtype).float()).in_torch()()


def _with(y, index, value):
    y[index] = value
    return y


def _unwritten(y, index):
    poison(y[index])
    return y


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda case, y, old: _rounded(case, torch.float16), "TF32 or fp16"),
        (lambda case, y, old: _rounded(case, torch.bfloat16), "bf16"),
        (lambda case, y, old: _with(y, (..., -1), 0), "unwritten edge, or a mask that is off"),
        (lambda case, y, old: _unwritten(y, (..., slice(16, None), slice(None))), "16 to 24"),
        (lambda case, y, old: _unwritten(y, (0, 3, 5, 5)), "elements that were never written"),
        (lambda case, y, old: poison(y), "nothing was written"),
        (lambda case, y, old: y * torch.nan, "NaN was stored"),
        (lambda case, y, old: _with(y, (0, 3, 5, 5), torch.nan), "NaN was stored"),
        (lambda case, y, old: poison(y.clone()) + y, "an output that it has not zeroed"),
        (lambda case, y, old: y / 0, "inf was stored"),
        (lambda case, y, old: y * 0, "only zeros were stored"),
        (lambda case, y, old: old.in_torch()(), "earlier call's output"),
        (lambda case, y, old: with_data(case, w=old.w).in_torch()(), "earlier call's weight"),
        (lambda case, y, old: with_data(case, w=case.w.flip(2, 3)).in_torch()(), "flipped"),
        (lambda case, y, old: 3 * y, "3 times too large"),
        (lambda case, y, old: y.transpose(2, 3), "wrong indexing"),
        (lambda case, y, old: y[0], "must be [1, 16, 25, 25]"),
        (lambda case, y, old: None, "returned NoneType"),
    ],
)
def test_diagnoses(answer, message):
    case, old = (Case.random(leaderboard.task(32, 8, 16, 1), "cpu", seed=seed) for seed in (0, 1))
    reference = case.in_torch()()
    assert diagnose(reference.clone(), reference, case, [old]) is None
    fault = diagnose(answer(case, reference.clone(), old), reference, case, [old])
    assert message in fault and "the submission is nearer" not in fault


def test_an_exact_answer_is_rejected_for_its_summation_order():
    case = Case.random(leaderboard.task(64, 8, 16, 1), "cpu")
    case.x.mul_(1e4)
    fault = diagnose(case.reference().exact.float(), case.in_torch()(), case, [])
    assert "the submission is nearer" in fault and "summation order" in fault


def test_files_join_the_benchmark_from_child_processes(tmp_path, capsys):
    good, bad = write(tmp_path, SETS_FLAGS), write(tmp_path, NEVER_REPLAYS, "bad.py")
    flags = ["--suite", "smoke", "--kernel", "implicit_gemm", "--baseline", "none"]
    json = tmp_path / "run.json"
    assert cli.main(["bench", *flags, "--file", good, "--file", bad, "--json", str(json)]) == 1
    task, strided = results.load(json).shapes
    assert [(row.name, row.status) for row in task.rows] == [
        ("implicit_gemm", "ok"),
        (good, "ok"),
        (bad, "wrong"),
    ]
    assert task.row(good).error < 1e-6 and (task.row(good).ms is not None) == (DEVICE == "cuda")
    assert strided.row(good).status == "skipped"
    assert good in capsys.readouterr().out and not torch.backends.cuda.matmul.allow_tf32
