"""Where the interpreter and a GPU would disagree about a file, `check` sides with the GPU."""

import math
import re
from pathlib import Path

import pytest
import torch

from tests.helpers import DEVICE, ROOT, run_python
from tests.tutorials.test_snippets import actions, apply
from triton_conv import cli
from triton_conv.bench import leaderboard
from triton_conv.bench.case import Case
from triton_conv.cli.submit import sweep
from triton_conv.cli.submit.diagnose import diagnose
from triton_conv.testing import child, compiling, interpreter, source
from triton_conv.testing.launches import NO_PIN, pinned

interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="needs a process that interprets")
FILE = """\
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as nvidia
from triton.language.extra.libdevice import fma

@triton.jit
def copy(source, target, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    eye = (tl.arange(0, 16)[:, None] == tl.arange(0, 16)).to(tl.float32)
    a = tl.load(source + i, mask=i < n, other=0.0)
    b = a
    tl.store(target + i, b + 0, mask=i < n)

def custom_kernel(data):
    x, w, y = data
    answer = torch.conv2d(x.double(), w.double()).float().contiguous()
    copy[(triton.cdiv(y.numel(), 256),)](answer, y, y.numel())
    return y
"""
TINY = leaderboard.task(6, 4, 2, 1)
ASSEMBLY = 'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [a], tl.float32, True, 1)'
DESCRIPTOR = "tl.make_tensor_descriptor(source, [16, 16], [16, 1], [16, 16]).load([0, 0])"
BF16_PARTS = (
    "tl.dot(a.to(tl.bfloat16), eye.to(tl.bfloat16)) "
    "+ tl.dot((a - a.to(tl.bfloat16)).to(tl.bfloat16), eye.to(tl.bfloat16))"
)


def changed(*changes):
    text = FILE
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the file, changed by pairs of old and new text, in this process's interpreter."""
    monkeypatch.chdir(tmp_path)

    def run(*changes):
        Path(source.FILE).write_text(changed(*changes))
        return sweep.Interpreted(seed=0)

    return run


@interpreted
@pytest.mark.quick
@pytest.mark.parametrize(
    "call",
    [
        "libdevice.fma(a, 1.0, 0.0)",
        "nvidia.fma(a, 1.0, 0.0)",
        "fma(a, 1.0, 0.0)",
        "tl.extra.libdevice.fma(a, 1.0, 0.0)",
        "tl.extra.cuda.libdevice.fma(a, 1.0, 0.0)",
        "a + 0 * tl.extra.cuda.smid()",
        ASSEMBLY,
    ],
)
def test_what_the_interpreter_lacks_is_placed_and_is_no_fault(call, load):
    outcome = load("b = a", f"b = {call}").try_config(NO_PIN, TINY, math.inf)
    assert outcome.level == "unchecked", outcome
    assert outcome.lines[0].endswith(f"Line 13: b = {call}")
    assert "triton.jit" not in outcome.lines[0]


@interpreted
@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "level", "message"),
    [
        (("b = a", f"b = {BF16_PARTS}"), "ok", "^$"),
        (("b = a", 'b = tl.dot(a, eye, input_precision="bf16x6")'), "ok", "^$"),
        (("b = a", "b = a + (eye.to(tl.bfloat16) * eye.to(tl.bfloat16) - eye)"), "ok", "^$"),
        (("b = a", "e = eye.to(tl.bfloat16); b = a + (tl.fma(e, e, e) - 2 * eye)"), "ok", "^$"),
        (("(triton.cdiv(y.numel(), 256),)", "[1]"), "ok", "^$"),
        (("b = a", "b = a.to(tl.bfloat16).to(tl.float32)"), "wrong", "bf16 operands"),
        (("b = a", "b = c"), "wrong", "NameError.*Line 13"),
        (("b = a", 'b = a * float("nan")'), "wrong", "NaN was stored"),
        (("b = a", "b = a + tl.load(target + i, i < n, 0.0)"), "wrong", "has not zeroed"),
        (("b + 0, mask=i < n", "b, mask=i < 0"), "wrong", "nothing was written"),
    ],
    ids=[
        "bf16 parts",
        "bf16x6",
        "bf16 sum",
        "fma",
        "list",
        "bf16",
        "typo",
        "NaN",
        "adds",
        "no store",
    ],
)
def test_outcomes_in_the_interpreter(change, level, message, load):
    outcome = load(*change).try_config(NO_PIN, TINY, math.inf)
    assert outcome.level == level and re.search(message, " ".join(outcome.lines)), outcome


@interpreted
@pytest.mark.quick
@pytest.mark.parametrize(
    ("value", "level", "warns"),
    [
        ("a", "ok", False),
        ('tl.dot(eye, a, input_precision="ieee")', "ok", True),
        ('-tl.dot(eye, a, input_precision="ieee")', "wrong", False),
    ],
    ids=["unused", "counts on 0", "wrong anyway"],
)
def test_a_masked_load_with_no_other_goes_by_a_gpus_zeros(value, level, warns, load):
    file = load(", other=0.0", "", "b = a", f"b = {value}")
    outcome = file.try_config(NO_PIN, TINY, math.inf)
    assert outcome.level == level and "NaN" not in " ".join(outcome.lines)
    assert ("Line 12: a = " in " ".join(file.reliance)) == warns


@interpreted
def test_the_file_that_the_course_submits_does_not_count_on_those_zeros(tmp_path):
    """`check` would only warn of that, and the test of the lesson goes by its exit status."""
    assert cli.main(["new", str(path := tmp_path / "submission.py")]) == 0
    for kind, text in actions(ROOT / "tutorials/04b_your_own_kernel.md", False):
        if kind == "diff":
            apply(text, path)
    case = Case.random(leaderboard.task(6, 3, 3, 1), "cpu")
    with interpreter.checked(str(path)), pinned(NO_PIN):
        y = source.load(name=str(path)).custom_kernel((case.x, case.w, case.poisoned_output()))
    assert diagnose(y, case.reference().exact.float(), case, []) is None


@interpreted
def test_a_file_that_calls_libdevice_compiles_and_says_what_is_unknown(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(child, "run_as_script", lambda *_: None)  # saves starting a process
    (path := tmp_path / "mine.py").write_text(changed("b = a", "b = fma(a, 1.0, 0.0)"))
    assert cli.main(["check", str(path)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"warning the results and bounds .*\n.*libdevice.*Line 13", out), out
    assert "ok      compiled for the H100" in out and "ranked runs" not in out
    assert "results could not be checked" in out.splitlines()[-1]

    shape = "--input", "1x2x6x6", "--weight", "2x2x4x4"
    assert cli.main(["bench", "--kernel", "none", "--file", str(path), *shape]) == 0
    assert "The interpreter cannot run it" in capsys.readouterr().out


ALLOCATES = "    copy[", "    triton.set_allocator(lambda *_: x.new_empty(999))\n    copy["
ASKS_FOR_A_DEVICE = 'torch.empty(y.shape, device="cuda" if torch.cuda.is_available() else "cpu")'
LAUNCHES = [  # the GPU, the changes, and the fault. An allocator stays set, so it comes last
    ("H100", ("b = a", f"b = {DESCRIPTOR}"), "cannot start.*triton.set_allocator"),
    ("A100", ("b = a", f"b = {DESCRIPTOR}"), None),  # with no TMA, it compiles to plain loads
    ("H100", ("(answer, y,", "(answer, torch.empty(y.shape),"), "cannot start.*is on the CPU"),
    ("H100", ("(answer, y,", f"(answer, {ASKS_FOR_A_DEVICE},"), None),
    ("H100", ("y.numel())", "y.numel(), num_warps=64)"), "cannot start.*64 warps"),
    ("H100", ("b = a", "b = libdevice.fma(a)"), "does not compile.*Line 13"),
    ("H100", ("b = a", f"b = {DESCRIPTOR}", *ALLOCATES), None),
]


def compile_each():
    for gpu, changes, _ in LAUNCHES:
        Path(source.FILE).write_text(changed(*changes))
        *_, (kernel,) = compiling.compile_file([TINY], leaderboard.GPUS[gpu])
        yield kernel


@pytest.mark.quick
def test_launches_that_only_a_gpu_would_refuse():
    with child.scratch_folder("") as folder:
        for kernel, (*_, fault) in zip(child.run(folder, compile_each), LAUNCHES, strict=True):
            assert bool(kernel.fault) == bool(fault), kernel
            assert not fault or re.search(fault, f"{kernel.failure}: {kernel.fault}"), kernel


def test_each_spelling_of_torchs_flags_meets_the_reference_as_on_the_leaderboard():
    script = """import os, sys, torch
from triton_conv.bench.leaderboard import reference_flags
backends = torch.backends
cudnn = backends.cudnn
torch.use_deterministic_algorithms(False)  # its imports are slow, so do them once
for statement in sys.argv[1:]:
    if os.fork():  # not every flag can be put back
        os.wait()
        continue
    exec(statement)
    try:
        with reference_flags():
            print("TF32" if cudnn.conv.fp32_precision == "tf32" else "fp32", flush=True)
    except RuntimeError:
        print("raises", flush=True)
    os._exit(0)"""
    fates = {
        "cudnn.conv.fp32_precision = 'ieee'": "raises",
        "cudnn.rnn.fp32_precision = 'ieee'": "raises",
        "cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = 'ieee'": "raises",
        "backends.fp32_precision = 'tf32'": "TF32",
        "cudnn.conv.fp32_precision = 'tf32'": "fp32",
        "cudnn.allow_tf32 = False": "fp32",
        "backends.cuda.matmul.fp32_precision = 'tf32'": "fp32",
        "torch.set_float32_matmul_precision('high')": "fp32",
    }
    done = run_python("-c", script, *fates)
    assert done.stdout.split() == [*fates.values()], done.stderr


def test_a_reference_that_ran_in_tf32_is_named():
    case = Case.random(leaderboard.task(8, 4, 16, 1), "cpu")
    reference = torch.conv2d(case.x.half().float(), case.w.half().float())
    assert "the reference ran in TF32" in diagnose(case.in_torch()(), reference, case, [])
