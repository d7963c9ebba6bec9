"""The benchmark command: what it prints, what it saves and how it exits."""

import dataclasses
import json
import sys

import pytest
import torch

from tests.helpers import DEVICE, ROOT, random_case, run_python
from tools.docs.suites import long_table
from triton_conv.autotune import registry
from triton_conv.bench import plot, results, table, timing, zoo
from triton_conv.bench.baselines import BASELINES, BEST_FFT, usual_baselines
from triton_conv.bench.case import Unavailable
from triton_conv.bench.runner import Runner, add_speedups, count_rejected
from triton_conv.bench.suites import LONG, RANKED
from triton_conv.cli import arguments, main, make_parser
from triton_conv.core.problem import Cost
from triton_conv.kernels.common.epilogue import Output

SMALL = ["--input", "1x2x6x6", "--weight", "2x2x3x3"]
OTHER_SHAPES = "depthwise", "polyphase", "winograd"  # they take no dense 4x4 filter
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="describes a machine with no GPU")


def test_with_no_gpu_every_rung_is_checked_and_nothing_is_timed(tmp_path):
    path = tmp_path / "run.json"
    done = run_python("run_bench.py", "--suite", "board", "--json", path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert "nothing was timed" in done.stdout and "running smoke instead" in done.stderr
    for shape in results.load(path).shapes:
        assert [row.name for row in shape.rows if row.kind == "rung"] == [*registry.RUNGS]
        assert {"tensor_core_prepared", "fft_prepared"} <= {row.name for row in shape.rows}
        rows = [row for row in shape.rows if row.name not in ("tma", *OTHER_SHAPES)]
        assert all(row.status == "ok" and row.error < 2e-6 and row.ms is None for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kernel", "strassen"], "--kernel has no 'strassen'; choose from naive"),
        (["--baseline", "mkl"], "--baseline has no 'mkl'"),
        (["--data", "zeros"], "--data has no 'zeros'; choose from gaussian"),
        (
            ["--input", "1000x100x1000x1000", "--weight", "100x100x3x3", "--kernel", "depthwise"],
            "GB",
        ),
        ([*SMALL, "--stride", "100000", "--transposed"], "is too large"),
        ([*SMALL, "--stride", "100000", "--padding", "100000"], "is too large"),
        (["--suite", "huge"], "--suite has no 'huge'"),
        (["--input", "1x2x6x6"], "needs both --input and --weight"),
        (["--input", "big"], "expected integers joined by x"),
        (["--input", "0x2x6x6", "--weight", "2x2x3x3"], "empty batch"),
        (["--input", "1x2x6x6", "--weight", "2x3x3x3"], "expects 3 input channels"),
        ([*SMALL, "--suite", "cnn"], "--suite does not go with"),
        ([*SMALL, "--stride", "0"], "stride must be at least 1"),
        ([*SMALL, "--json", "missing/run.json"], "missing is not a folder"),
        ([*SMALL, "--json", "."], "is a folder"),
        ([*SMALL, "--resume"], "--resume needs --json"),
        ([*SMALL, "--plot", "roofline.txt"], "must end in .png"),
        ([*SMALL, "--dtype", "fp16", "--precision", "tf32"], "tf32 needs --dtype fp32"),
        ([*SMALL, "--output-padding", "1"], "needs --transposed"),
        ([*SMALL, "--backward", "--autotune"], "for plain 2-D forward passes"),
        (["--input", "1x2x6", "--weight", "2x2x3x3"], "weight must be [K, C, S]"),
        (["--fast"], "unrecognized arguments: --fast"),
        pytest.param(
            ["--input", "1x128x256x256", "--weight", "128x128x32x32"],
            "too large without a GPU",
            marks=without_gpu,
        ),
        pytest.param(
            ["--input", "2x64x64x64x64", "--weight", "64x64x3x3x3", "--kernel", "auto"],
            "too large without a GPU",
            marks=without_gpu,
        ),
    ],
)
def test_a_wrong_call_exits_2_with_one_line(flags, message, capsys):
    assert main(["bench", *flags]) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--input 2x2x9 --weight 2x1x3 --groups 2", "2x2x9 * 2x1x3 groups=2 fp32 nchw"),
        (
            "--input 1x2x3x4x5 --weight 3x2x2x2x2 --backward --bias --channels-last",
            "1x2x3x4x5 * 3x2x2x2x2 backward fp32 channels_last",
        ),
        (
            "--input 1x2x4x4 --weight 2x3x3x3 --transposed --stride 2 --output-padding 1",
            "1x2x4x4 * 2x3x3x3 stride=2x2 padding_end=-1x-1 transposed fp32 nchw",
        ),
    ],
    ids=["1-D", "3-D backward", "transposed"],
)
def test_other_ranks_and_passes(flags, key, tmp_path):
    contenders = ["--kernel", "auto", "--baseline", "cudnn_benchmark,torch_fft", "--cuda-graph"]
    assert main(["bench", *flags.split(), *contenders, f"--json={tmp_path}/run.json"]) == 0
    shape = results.load(tmp_path / "run.json").shape(key)
    assert shape.row("auto").error < 2e-6
    assert shape.row("auto").note.partition(",")[0] in registry.EVERY_RUNG
    assert shape.row("torch_fft").status == ("skipped" if "transposed" in key else "ok")
    assert bool(shape.row("auto").speedups) == (DEVICE == "cuda")


def test_each_pass_gets_a_table_of_its_own(tmp_path):
    flags = "--input 1x2x6x7 --weight 3x2x2x2 --padding same --bias --pass all --baseline none"
    assert main(["bench", *flags.split(), "--kernel=tensor_core", f"--json={tmp_path}/a"]) == 0
    shapes = results.load(tmp_path / "a").shapes
    assert [it.problem.split()[-3] for it in shapes[1:]] == ["transposed", "weight_gradient"]
    assert [it.bias for it in shapes] == [True, False, True]
    row = shapes[2].row("tensor_core")
    assert row.note.startswith("tensor_core_weight_gradient") and row.config and row.error < 2e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pass backward", "choose from forward, input_gradient"),
        ("--pass all --backward", "does not go with --pass"),
        ("--pass weight_gradient --residual", "do not go with"),
    ],
)
def test_wrong_passes(flags, message, capsys):
    assert main(["bench", *SMALL, *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_wrong_gradient_exits_1(monkeypatch, capsys):
    monkeypatch.setattr("triton_conv.kernels.pointwise.wgrad.add_slices", lambda *_: None)
    # In fp32, the guard would find the NaN and compute the gradient again.
    flags = "--backward --dtype fp16 --kernel pointwise --baseline none"
    assert main(["bench", *SMALL, *flags.split()]) == 1
    assert "WRONG: weight's gradient: inf or NaN" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["photo", "counts"])
def test_a_kind_of_data_reaches_the_kernels_and_the_file(kind, tmp_path):
    flags = ["--kernel", "auto", "--baseline", "none", "--json", str(tmp_path / "run.json")]
    assert main(["bench", *SMALL, "--data", kind, "--precision", "torch", *flags]) == 0
    report = results.load(str(tmp_path / "run.json"))
    assert report.environment["data"] == kind and "tf32" in report.shapes[0].problem
    assert (report.shapes[0].rows[0].error == 0) == (kind == "counts")


def test_list_names_everything(capsys):
    assert main(["bench", "--list"]) == 0
    assert {*registry.RUNGS, *BASELINES, "board", "cnn"} <= set(capsys.readouterr().out.split())


def test_a_kernel_that_skips_an_element_is_not_timed_and_exits_1(monkeypatch, tmp_path, capsys):
    def skips_the_last_element(x, w, out, problem, config, naive=registry.RUNGS["naive"]):
        naive.launch(x, w, Output(right := out.y.new_empty(out.y.shape)), problem, config)
        out.y.view(-1)[:-1].copy_(right.view(-1)[:-1])

    broken = dataclasses.replace(registry.RUNGS["naive"], launch=skips_the_last_element)
    monkeypatch.setitem(registry.RUNGS, "naive", broken)
    path = tmp_path / "run.json"
    assert (
        main(["bench", *SMALL, "--kernel", "naive,tiled", "--baseline", "none", f"--json={path}"])
        == 1
    )
    assert "WRONG: inf or NaN differs at 1 elements" in capsys.readouterr().out
    wrong, right = results.load(path).shapes[0].rows
    assert (wrong.status, wrong.ms, right.status) == ("wrong", None, "ok")


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (torch.OutOfMemoryError("tried to allocate"), "out of memory"),
        (RuntimeError("CUFFT_INVALID_SIZE\nat line 1"), "failed: CUFFT_INVALID_SIZE"),
    ],
)
def test_a_baseline_that_cannot_run_is_a_row(error, shown):
    def build(case):
        raise error

    good = BASELINES["torch_fft"]
    runner = Runner(random_case((1, 2, 6, 6), (2, 2, 3, 3)), ceilings=None)
    shape = runner.run([], [dataclasses.replace(good, name="greedy", build=build), good])
    assert table.format_shape(shape).splitlines()[-2].endswith(shown)
    assert shape.rows[1].status == "ok"


def test_in_fp16_only_those_that_take_it_run(tmp_path):
    flags = [
        "--dtype",
        "fp16",
        "--baseline",
        "torch_fft,torch_im2col",
        f"--json={tmp_path}/run.json",
    ]
    assert main(["bench", *SMALL, *flags]) == 0
    ran = {
        row.name for row in results.load(tmp_path / "run.json").shapes[0].rows if row.status == "ok"
    }
    halves = {name + end for name in ("tensor_core", "pointwise") for end in ("", "_prepared")}
    assert ran == {*halves, "torch_im2col"}


def test_an_epilogue_is_checked_and_named(tmp_path, capsys):
    flags = "--activation=silu", "--residual", "--kernel=pointwise", f"--json={tmp_path}/run.json"
    assert main(["bench", *SMALL, "--baseline=none", *flags]) == 0
    (shape,) = results.load(tmp_path / "run.json").shapes
    assert "residual silu fp32" in shape.problem and shape.rows[0].error < 2e-6
    for wrong in (["--activation=swish"], ["--residual", "--backward"]):
        assert main(["bench", *SMALL, *wrong]) == 2 and "--activation" in capsys.readouterr().err


def test_the_zoo_has_a_bias_only_if_asked_and_a_suite_ends_with_its_mean():
    assert len(set(zoo.ZOO.values())) == 51
    for flags in ([], ["--bias"]):
        workloads = arguments.workloads(make_parser().parse_args(["bench", "--suite=zoo", *flags]))
        assert {it.bias for it in workloads} == {bool(flags)}
    shapes = [
        results.ShapeResult(
            "", False, 1, [results.Row("auto", "rung", None, speedups={"best": it})]
        )
        for it in (0.5, 8)
    ]
    assert "geometric mean 2.00x, worst 0.50x, 1 under 1x" in table.format_summary(shapes)


def test_the_graph_api_is_skipped_with_a_reason_when_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(Unavailable, match="nvidia-cudnn-frontend"):
        BASELINES["cudnn_graph_api"].build(random_case((1, 2, 6, 6), (2, 2, 3, 3)))


def test_speedups_count_only_fp32_cudnn():
    times = {"mine": 2, "cudnn": 16, "cudnn_benchmark": 8, "cudnn_chunked": 4, "cudnn_tf32": 1}
    times |= {"torch_fft": 1, "cudnn_graph_api": None}
    rows = [results.Row(name, "baseline", Cost(1, 1), ms=ms) for name, ms in times.items()]
    shape = results.ShapeResult("any", False, 1, rows)
    add_speedups(shape)
    assert shape.row("mine").speedups == {"best": 2, "one_call": 4, "reference": 8}
    assert shape.rivals["best"] == "cudnn_chunked"


def test_a_long_filter_meets_only_torch_fft_by_default():
    assert all(usual_baselines(problem) == [BEST_FFT] for problem in LONG.values())
    assert BASELINES["cudnn"] in usual_baselines(RANKED) and BEST_FFT not in usual_baselines(RANKED)


def test_the_fastest_method_is_kept_and_named(monkeypatch):
    def refused():
        raise RuntimeError("CUFFT_INVALID_SIZE")

    case = random_case((1, 1, 9), (1, 1, 3))
    slow, fast = (lambda: case.reference().exact.float() for _ in range(2))
    methods = {"slow": slow, "fast": fast, "refused": refused}
    monkeypatch.setattr(timing, "time_once", {slow: 3.0, fast: 2.0}.__getitem__)
    monkeypatch.setattr(timing, "extra_bytes", lambda call: 0)
    runner = Runner(case, results.Peaks(1e9, {"fp32": 1e9}))
    (row,) = runner.run([], [dataclasses.replace(BEST_FFT, build=lambda case: methods)]).rows
    assert (row.ms, row.note) == (2, "fast (fastest of 2, 1 more not timed)")
    with pytest.raises(RuntimeError, match="CUFFT"):
        timing.try_briefly({"refused": refused}, cuda_graph=False)

    monkeypatch.setattr(timing, "SEARCH_SECONDS", -1)
    assert list(timing.try_briefly(dict.fromkeys("abcde", slow), cuda_graph=False)) == [*"abc"]


def test_speedups_over_torch_fft_reach_the_table_the_summary_and_the_docs(tmp_path):
    report = results.Results({}, False, None, [])
    for name, ms in (("fir-4097", 0.5), ("psf-63", 8)):
        auto = results.Row("auto", "rung", Cost(1, 1), note="fft, default", error=3e-7, ms=1)
        note = "whole, 64 (fastest of 3)"
        rival = results.Row(BEST_FFT.name, "baseline", Cost(1, 1), note=note, ms=ms)
        report.shapes.append(results.ShapeResult(LONG[name].key, False, 1, [auto, rival]))
        add_speedups(report.shapes[-1])
    results.save(report, tmp_path / "long.json")
    report = results.load(tmp_path / "long.json")
    assert "vs torch.fft" in table.format_shape(report.shapes[0])
    assert "vs torch.fft on 2 shapes: geometric mean 2.00x" in table.format_summary(report.shapes)
    cells = [cell.strip() for cell in long_table(report).splitlines()[-1].split("|")]
    assert cells[1] == "`psf-63`"
    assert cells[3:9] == ["whole, 64", "8.000", "`fft`", "1.000", "8.00x", "3.0e-07"]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--cuda-graph"]], ids=["calls", "replays"])
def test_on_a_gpu_a_long_filter_is_timed_beside_torch_fft(flags, tmp_path):
    shape = "--input 1x1x256x256 --weight 1x1x47x47 --padding 23 --kernel auto"
    assert main(["bench", *shape.split(), *flags, f"--json={tmp_path}/run.json"]) == 0
    auto, rival = results.load(tmp_path / "run.json").shapes[0].rows
    assert auto.speedups == {"torch_fft": rival.ms / auto.ms} and auto.rejected is None
    assert "fastest of" in rival.note


def test_rejected_elements_are_counted_as_on_the_leaderboard():
    reference = torch.tensor([0, 0, 100, 100, 1.0])
    assert count_rejected(torch.tensor([9e-4, 11e-4, 100.1, 100.11, torch.nan]), reference) == 3


def test_the_roofline_chart_has_a_point_for_each_timed_row():
    board = results.load(ROOT / "docs/results/board.json")
    series = {line.get_label(): line for line in plot.roofline(board).axes[0].lines}
    assert len(series["fft"].get_xdata()) == len(board.shapes)


def test_the_roofline_is_the_slower_limit():
    ceilings = results.Peaks(bytes_per_second=1e3, flops_per_second={"fp32": 1e6})
    assert ceilings.speed_of_light_ms(Cost(flops=5000, bytes=2)) == pytest.approx(5)
    assert ceilings.speed_of_light_ms(Cost(flops=5000, bytes=7)) == pytest.approx(7)


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["--cuda-graph", "--autotune", "--channels-last"])
def test_on_a_gpu_every_column_is_filled(flag, tmp_path):
    path, chart = tmp_path / "run.json", tmp_path / "roofline.png"
    shape = ["--input", "2x16x32x32", "--weight", "16x16x4x4", "--bias"]
    shape += ["--kernel", "implicit_gemm,tensor_core" if flag == "--autotune" else "all"]
    assert main(["bench", *shape, flag, f"--json={path}", f"--plot={chart}"]) == 0
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert json.loads(path.read_text())["environment"]["gpu"] == torch.cuda.get_device_name()
    (result,) = results.load(path).shapes
    for row in result.rows:
        if "nvidia-cudnn-frontend" not in row.note and row.name not in OTHER_SHAPES:
            assert row.status == "ok", row
            assert None not in (row.ms, row.spread, row.extra_bytes, row.rejected, row.error)
            assert row.speedups.keys() == {"best", "one_call", "reference"}
    assert (result.row("implicit_gemm").note == "autotune") == (flag == "--autotune")


@pytest.mark.parametrize(
    ("first", "expected"),
    [([100] * 5, 100), ([120, 110, 105, 100, 100], 130)],
    ids=["steady", "not"],
)
def test_an_unsteady_series_is_replaced_by_a_second_even_if_that_is_slower(
    first, expected, monkeypatch
):
    times = iter([100, *first, *[130] * 5])
    monkeypatch.setattr(timing, "time_once", lambda call: next(times))
    assert timing.measure(print).ms == expected
