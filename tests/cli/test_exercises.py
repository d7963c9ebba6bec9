"""Every solution passes, every starter fails, and the feedback points at the fault."""

import collections
import dataclasses
import re

import pytest
import torch
from triton.runtime import interpreter

from tests.helpers import DEVICE, ROOT, run_python
from triton_conv import cli
from triton_conv.autotune.registry import RUNGS
from triton_conv.cli.exercise import command, patterns, trial
from triton_conv.cli.exercise.catalogue import EXERCISES
from triton_conv.testing import child

interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="needs a process that interprets")
# Triton 3.9 learned to compile `0 <= h < H`, so there it is right.
KNOWS_CHAINS = hasattr(interpreter, "_InterpreterComparison")
CHAINED = "^$" if KNOWS_CHAINS else "chained comparison.*: inside = "
FEEDBACK = {
    "first_mask": "store reaches outside its tensor.*Line 20",
    "naive_padding": "q = 0, 10.*left and right edges",
    "tiled_grid": "k = 8-10.*never written.*grid rounded up",
    "im2col_tf32": "11 bits",
    "gemm_order": "filter transposed",
    "gemm_whole": "Nothing was stored",
    "gemm_autotune": "right. Now give @triton.autotune 3 configs",
    "split_products": "11 bits",
    "split_range": "fp16's range",
    "fft_flip": "filter reversed along its rows",
    "fft_overlap": "Nothing was stored",
    "repair_list": "another order",
    "repair_order": "another order",
    "depthwise_window": "k = 1-2.*of channel 0",
    "backward_shares": "of the sum",
    "tma_persistent": "The first pixels are right",
    "pointwise_halves": "11 bits",
    "pointwise_epilogue": "should be 0",
    "winograd_tiles": r"y\[0, 0, 2\] is",  # the first tile is right
    "grouped_order": "k = 32-39; p = 7-8.*never written",
    "splitk_slices": "4 times too large",
    **dict.fromkeys(["speed_spills", "speed_mma", "speed_vectors"], "^$"),  # right, but slow
    "fusion_norm": "Nothing was stored",
    "fusion_order": "outputs are negative",
}


@interpreted
@pytest.mark.quick
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_starter_does_not(name):
    exercise = EXERCISES[name]
    assert command.check(exercise, exercise.solution, "solution.py") == []
    feedback = " ".join(command.check(exercise, exercise.starter, "starter.py"))
    assert re.search(FEEDBACK.get(name, "nothing was added"), feedback, re.DOTALL)
    assert len(exercise.hint) > 20 and "Hint" not in exercise.starter


def test_each_kernel_lesson_sets_two_and_each_file_is_listed():
    continues = {"01b_debugging": "01_naive", "10_persistent": "09_tma"}  # with the same rung
    lessons = (continues.get(it.lesson, it.lesson) for it in EXERCISES.values())
    counts = collections.Counter(f"{lesson}.md" for lesson in lessons)
    assert (
        min(counts[lesson] for lesson in ("15_backward.md", *(r.lesson for r in RUNGS.values())))
        >= 2
    )
    assert {path.stem for path in ROOT.glob("tutorials/exercises/*.py")} == set(EXERCISES)
    for exercise in EXERCISES.values():
        lesson = (ROOT / f"tutorials/{exercise.lesson}.md").read_text()
        assert f"triton-conv exercise {exercise.name}" in lesson


@interpreted
@pytest.mark.parametrize(
    ("old", "new", "feedback"),
    [
        ("acc += x", "acc = x", "of the sum|No known pattern"),
        ("tl.program_id(0) * 64 +", "tl.program_id(0) * 63 + 0 *", "never written"),
        ("+ q + s,", "+ q + s + 10**6,", "load reaches outside its tensor.*Line 3"),
        ("+ r) * W +", "+ r) * Q +", r"at c \* H \* Q \+ h \* Q \+ w. A stride is wrong"),
        ("(c * H + p + r) * W", "c * H * W + (p + r) * Q", r"at c \* H \* W \+ h \* Q \+ w"),
        ("c * H +", "c * P +", r"at c \* P \* W \+ h \* W \+ w"),
        ("pixel // Q, pixel % Q", "pixel // W, pixel % W", "Only the first row is right"),
        ("range(C)", "range(D)", "NameError.*Line 2.: for c in range"),
        ("range(C):", "range(C)", "SyntaxError"),
        ("def run", "def walk", "no attribute 'run'"),
        ("tl.arange(0, 64)", "tl.arange(0, 60)", "power of 2"),
        ("pixel // Q, pixel % Q", "pixel / Q, pixel % Q", "divide with //"),
        ("@triton.jit\n", "", "needs @triton.jit"),
    ],
)
def test_a_readers_own_slips(old, new, feedback):
    exercise = EXERCISES["naive_taps"]
    found = command.check(exercise, exercise.solution.replace(old, new), "mine.py")
    assert re.search(feedback, " ".join(found)), found


@interpreted
@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "old", "new", "feedback"),
    [
        ("gemm_gather", "mask=inside, other=0.0", "mask=inside", "no `other`.*Line 3.: patches = "),
        ("gemm_gather", "(h >= 0) & (h < H)", "(0 <= h < H)", CHAINED),
        ("gemm_gather", "(h >= 0) & (h < H)", "((h >= 0) and (h < H))", "^$"),
        ("gemm_gather", ', input_precision="ieee"', "", "compiles to TF32.*: acc = tl.dot"),
        (
            "gemm_whole",
            "k * C * R * S + crs[:, None]",
            "crs[:, None] * K + k",
            r"read as \[C \* R \* S, K",
        ),
        ("gemm_autotune", 'config["BLOCK_K"]', "64", '"BLOCK_K": 32}.*k = 96-130'),
        ("gemm_gather", "\n\n@triton.jit", "\n\f\n@triton.jit", "^$"),
        ("gemm_gather", "C: tl.constexpr", "C: tl.tensor", "^$"),  # a loop to a run-time bound
    ],
    ids=[
        "other",
        "chained",
        "and",
        "tf32",
        "weight layout",
        "fixed grid",
        "form feed",
        "loop bound",
    ],
)
def test_slips_that_need_the_checked_interpreter(name, old, new, feedback):
    exercise = EXERCISES[name]
    assert old in exercise.solution
    found = command.check(exercise, exercise.solution.replace(old, new), "mine.py")
    assert re.search(feedback, " ".join(found)), found


def edited(name, *changes, version="solution"):
    """Return an exercise's file, changed by pairs of old and new text."""
    text = getattr(EXERCISES[name], version)
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


@interpreted
@pytest.mark.quick
def test_a_files_own_tensors_never_hold_an_earlier_runs_answer():
    allocation = "phases = x.new_empty(16, blocks)"
    text = edited("polyphase_phases", allocation, f"{allocation}; assert phases.isnan().all()")
    assert command.check(EXERCISES["polyphase_phases"], text, "mine.py") == []


@interpreted
def test_the_map_shows_which_outputs_are_wrong():
    found = command.check(
        EXERCISES["naive_padding"], edited("naive_padding", version="starter"), "a"
    )
    assert found[0] == "With C=2, H=9, W=11, K=3, R=3, S=3, P=9, Q=11, stride 1, padding 1:"
    assert found[3].split("\n") == ["k = any", *["x.........x"] * 9]
    assert found[4] == "p runs down and q across: . is right, x is wrong, ? was never written."


@pytest.mark.parametrize("name", ["naive_taps", "backward_shares"])
def test_the_map_of_a_large_result_is_small_and_keeps_a_single_fault(name):
    large = trial.Trial.of(EXERCISES[name], EXERCISES[name].layers[-1], "cpu")
    result = large.error_check.exact[0].to(torch.float32, copy=True)
    result.view(-1)[-1] = trial.UNWRITTEN
    _, _, picture, legend, _ = patterns.diagnosis(large, result)
    rows = picture.split("\n")[1:]
    assert len(rows) <= patterns.MAP_ROWS and max(map(len, rows)) <= patterns.MAP_COLUMNS
    assert picture.count("?") == 1 and "?" in rows[-1] and "A mark is the worst of" in legend


def with_a_helper(body):
    """Return a solution whose kernel calls a function with this body."""
    helper = f"@triton.jit\ndef helper(x):\n    return {body}\n\n\n@triton.jit"
    return edited("naive_taps", "@triton.jit", helper, "    p, q,", "    helper(x_ptr)\n    p, q,")


@interpreted
@pytest.mark.parametrize("body", ["tl.load(x - 1)", "tl.arange(0, 3)"])
def test_a_fault_in_a_called_function_starts_at_the_kernels_line(body):
    *_, fault = command.check(EXERCISES["naive_taps"], with_a_helper(body), "mine.py")
    assert re.search(r"\. Line \d+: helper\(x_ptr\)\n  which calls line \d+: return .*$", fault)


BY_TORCH = "y.copy_(torch.conv2d(x.double(), w.double()))\n    "
ALL_IN_SLICE_0 = "length = tl.cdiv(C * R * S, SLICES)", "length = C * R * S"
WHOLE_BLOCKS = "tl.cdiv(C * R * S, SLICES)", "tl.cdiv(C * R * S, 16 * SLICES) * 16"
WHOLE_GROUPS = "triton.cdiv(pixels, 16) *", "triton.cdiv(pixels, 64) * 4 *"
NO_DOT = "tl.dot(a, b, acc)", "acc + tl.sum(a.to(tl.float32)[:, :, None] * b[None, :, :], 1)"
NO_SPLIT = "tl.dot(x_high, w_high)", 'tl.dot(x, w, input_precision="ieee")'
HINTED = "x_offsets[None", "tl.max_contiguous(tl.multiple_of(x_offsets, 8), 8)[None"


@interpreted
@pytest.mark.parametrize(
    ("name", "version", "changes", "feedback"),
    [
        ("grouped_order", "starter", ("programs = ", f"{BY_TORCH}programs = "), "no kernel runs"),
        ("grouped_order", "starter", ("GROUP=4", "GROUP=1"), "Keep `GROUP=4`"),
        ("grouped_order", "starter", WHOLE_GROUPS, "^$"),
        ("splitk_slices", "solution", ALL_IN_SLICE_0, "still loops over all"),
        ("splitk_slices", "solution", WHOLE_BLOCKS, "^$"),
        ("speed_mma", "solution", NO_DOT, "tl.dot must compute every product"),
        ("speed_vectors", "starter", HINTED, r"hint is false.*Line \d+: patches = "),
        ("speed_vectors", "solution", HINTED, "^$"),
        ("split_products", "starter", NO_SPLIT, r"must be fp16. Line \d+: acc = tl.dot"),
        ("split_products", "solution", (" / 2048", ""), "scaled down again"),
    ],
)
def test_shortcuts_fail_and_other_solutions_pass(name, version, changes, feedback):
    found = command.check(EXERCISES[name], edited(name, *changes, version=version), "mine.py")
    assert re.search(feedback, " ".join(found)), found


BY_ROWS = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, w, y, C, H, W, R, S, P, Q):
    k, p, q = tl.program_id(2), tl.program_id(1), tl.program_id(0) * 32 + tl.arange(0, 32)
    acc = tl.zeros((32,), tl.float32)
    for t in range(C * R * S):
        window = x + (t // (R * S) * H + p + t // S % R) * W + t % S
        acc += tl.load(window + q, q < Q, 0.0) * tl.load(w + k * C * R * S + t)
    tl.store(y + (k * P + p) * Q + q, acc, q < Q)

def run(x, w, y, stride, padding):
    K, P, Q = y.shape
    kernel[triton.cdiv(Q, 32), P, K](x, w, y, *x.shape, *w.shape[2:], P, Q)
"""


@interpreted
def test_a_kernel_of_the_readers_own_meets_a_row_of_many_tiles():
    whole = EXERCISES["gemm_whole"]
    few_channels = dataclasses.replace(whole, layers=tuple(it for it in whole.layers if it.K < 99))
    assert command.check(few_channels, BY_ROWS, "mine.py") == []
    found = command.check(few_channels, BY_ROWS.replace("(0) * 32", "(0)"), "mine.py")
    assert "never written" in " ".join(found)


@interpreted
def test_a_launch_with_no_grid(monkeypatch):
    monkeypatch.delattr(interpreter.interpreter_builder, "grid_idx", raising=False)  # as at first
    text = BY_ROWS.replace("[triton.cdiv(Q, 32), P, K]", "")
    assert "kernel[grid]" in command.check(EXERCISES["gemm_whole"], text, "mine.py")[-1]


def grade(files):
    for name, text in files:
        yield from command.compile_and_grade(EXERCISES[name], text)


def test_the_compiler_passes_every_solution_and_fails_what_is_slow_or_broken():
    """One child compiles them all, because starting it takes longer than most of them."""
    solutions = [(name, it.solution) for name, it in EXERCISES.items()]
    solutions += [("speed_spills", edited("speed_spills", "num_warps=8", "num_warps=4"))]
    faulty = {
        r"[1-9]\d* spilled bytes": ("speed_spills", EXERCISES["speed_spills"].starter),
        " 0 tensor-core instructions": ("speed_mma", EXERCISES["speed_mma"].starter),
        "loads of 2 bytes": ("speed_vectors", EXERCISES["speed_vectors"].starter),
        "Keep at least 8192": ("speed_spills", edited("speed_spills", "128", "16")),
        "get fp32 operands": (
            "speed_mma",
            edited("speed_mma", "ieee", "tf32x3", version="starter"),
        ),
        r"must sum at least \d+ terms.*: acc = tl.dot": (
            "gemm_gather",
            edited("gemm_gather", "16", "4"),
        ),
        r"Line \d+: helper.*\n  which calls line \d+: return": (
            "naive_taps",
            with_a_helper("x * x"),
        ),
    }
    with child.scratch_folder("") as folder:
        verdicts = [*child.run(folder, grade, [*solutions, *faulty.values()])]
    assert [it for it in verdicts[: len(solutions)] if not it.passed] == []
    for feedback, verdict in zip(faulty, verdicts[len(solutions) :], strict=True):
        assert not verdict.passed and re.search(feedback, " ".join(verdict.lines)), verdict


def test_from_starter_to_solution(tmp_path):
    def exercise(*flags):
        arguments = "-m", "triton_conv", "exercise", "tiled_grid", *flags
        return run_python(*arguments, cwd=tmp_path, PYTHONPATH=str(ROOT))

    path = tmp_path / "tiled_grid.py"
    assert exercise().returncode == 0 and "K // 8" in path.read_text()
    assert exercise().returncode == 1
    mended = path.read_text().replace("K // 8", "(K + 7) // 8")
    path.write_bytes(saved := mended.replace("\n", "\r\n").encode("utf-8-sig"))
    done = exercise()
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("yours takes" if DEVICE == "cuda" else "nothing was timed") in done.stdout
    assert path.read_bytes() == saved


@interpreted
@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 0, "depthwise_band"),
        (["fft_flip", "--hint"], 0, "reverses the filter"),
        (["fft_flip", "--solution"], 0, "tap = S - 1 - i\n"),
        (["fft"], 2, "there is no exercise 'fft'"),
        (["fft_flip", "."], 2, "cannot use ."),
        (["fft_flip", "missing/mine.py"], 2, "not a folder"),
    ],
)
def test_the_command(arguments, status, text, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["exercise", *arguments]) == status
    assert text in "".join(capsys.readouterr()) and not [*tmp_path.iterdir()]


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_is_right_on_the_gpu(name):
    (verdict,) = trial.time_both(EXERCISES[name], EXERCISES[name].solution)
    assert verdict.passed and "yours takes" in verdict.lines[0], verdict


@interpreted
@pytest.mark.parametrize(
    ("name", "old", "new", "feedback"),
    [
        ("splitk_slices", "tl.cdiv(C * R * S, SLICES)", "C * R * S // SLICES", "lacks its last 3"),
        ("tma_corner", " - PADDING", "", "moved by the padding"),
        ("gemm_whole", "k * P * Q + pixel", "pixel * K + k", "stored with the first axis last"),
        ("splitk_slices", "tl.minimum((slice_ + 1) * length, stop)", "slice_ * length + length",
         r"^(?!.*stride is wrong).*reaches outside"),
    ],
)  # fmt: skip
def test_the_guess_fits_the_slip(name, old, new, feedback):
    exercise = EXERCISES[name]
    assert old in exercise.solution
    found = command.check(exercise, exercise.solution.replace(old, new), "mine.py")
    assert re.search(feedback, " ".join(found), re.DOTALL), found
