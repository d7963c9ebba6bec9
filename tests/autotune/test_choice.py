"""Where a rung and a config come from, and what `explain` and `inspect` say of them."""

import dataclasses
import re

import pytest
import torch

import triton_conv as tc
from tests.helpers import FORMATS, check, config_with, random_case
from triton_conv import cli
from triton_conv.autotune import configs, registry, store
from triton_conv.autotune.gpus import ARCHITECTURES, KNOWN, Gpu
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs.fft import fft_config
from triton_conv.autotune.rungs.implicit_gemm import gather_config
from triton_conv.autotune.select import config_for
from triton_conv.bench import leaderboard
from triton_conv.bench.suites import RANKED, SUITES
from triton_conv.cli.submit import export
from triton_conv.core.problem import PASSES, describe, in_pass
from triton_conv.pytorch.explain import explain_plan
from triton_conv.runtime.dispatch import gpu_times
from triton_conv.runtime.plan import sketch
from triton_conv.testing.launches import as_code

H100, GEMM = KNOWN["H100"], RUNGS["implicit_gemm"]
# Those that take any small 3x3 layer.
AUTO = [rung for rung in registry.AUTO if rung.name not in ("depthwise", "tma", "polyphase")]
MINE = gather_config(16, 32, 16, warps=1)


def save(gpu, kernel, problem, config, ms=1.0):
    store.save(gpu, [store.Entry(kernel, problem.key, configs.to_json(config), ms, "3.6.0")])


@pytest.mark.parametrize(
    ("gpu", "problem", "source"),
    [
        ("H100", RANKED, "table"),
        ("H200", RANKED, "NVIDIA H100 80GB HBM3 table"),
        ("H100", SUITES["batch"][1], "cost model"),
        ("L4", RANKED, "cost model"),
    ],
)
def test_without_a_users_table(gpu, problem, source):
    assert config_for(GEMM, problem, KNOWN[gpu]).source == source


def test_the_users_table_comes_first_for_its_gpu_and_problem_alone_and_is_exported():
    save(H100, "implicit_gemm", RANKED, MINE)
    assert config_for(GEMM, RANKED, H100) == (MINE, "user's table")
    assert config_for(GEMM, RANKED, KNOWN["H200"]).config != MINE
    for change in ({"layout": "channels_last"}, {"precision": "tf32"}, {"N": 2}):
        assert config_for(GEMM, dataclasses.replace(RANKED, **change), H100).config != MINE
    assert f"(256, 32, 128, 1): {as_code(MINE)}" in export.submission(GEMM, "H100")


@pytest.mark.parametrize(
    "config",
    [
        MINE,
        fft_config(16, 1, 16, 16, 8, warps=4, stages=2),
        fft_config(64, 1, 24, 16, 8, warps=4, stages=2),
    ],
    ids=["other constants", "tile too small", "no power of two"],
)
def test_an_entry_that_no_longer_fits_is_skipped(config):
    save(H100, "fft", RANKED, config)
    assert config_for(RUNGS["fft"], RANKED, H100).source == "table"


def test_the_cost_model_fills_in_for_the_rungs_that_a_table_lacks(some_gpu):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    for rung, ms in zip(AUTO, (3.0, 2.0, 1.0, 4.0, 5.0), strict=True):
        assert "cost model" in tc.explain(case.x, case.w).reasons[0]
        save(some_gpu, rung.name, case.problem, rung.space.default(case.problem, None), ms)
    save(some_gpu, "fft_repair", case.problem, config_with("fft_repair", T=32), 0.1)
    assert sketch(case.problem, some_gpu).rung.name == "fft"
    assert gpu_times(case.problem, some_gpu)[0] == "user's table"


@pytest.mark.parametrize("winner", AUTO, ids=lambda rung: rung.name)
def test_whatever_auto_picks_keeps_inf_in_its_place(winner, some_gpu):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    for rung in AUTO:
        save(
            some_gpu,
            rung.name,
            case.problem,
            rung.space.default(case.problem, None),
            2 - (rung is winner),
        )
    explanation = tc.explain(case.x, case.w)
    assert (explanation.kernel, explanation.source) == (winner.name, "user's table")
    assert "2.000 ms" in str(explanation) and "test_gpu.json" in str(explanation)
    case.x[0, 0, 0, 0] = torch.inf
    assert check(case, "auto").isinf().sum() == 3


def test_an_explicit_config_comes_before_any_table(some_gpu):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    save(some_gpu, "implicit_gemm", case.problem, config_with("implicit_gemm", BLOCK_K=128))
    explanation = tc.explain(case.x, case.w, kernel="implicit_gemm", config=MINE)
    assert (explanation.config, explanation.source) == (MINE, "argument")


@pytest.mark.parametrize("gpu", KNOWN.values(), ids=KNOWN)
def test_the_cost_model_picks_the_obvious_rung(gpu):
    for problem, expected in (
        (leaderboard.task(200, 31, 96, 3), "fft"),
        (describe((64, 192, 40, 40), (512, 192, 3, 3), 2), "tensor_core"),
        (describe((1, 64, 8, 8), (32, 64, 1, 1)), "pointwise"),
        (describe((48, 192, 60, 60), (48, 192, 1, 1)), "pointwise"),
        (describe((8, 200, 30, 30), (200, 1, 5, 5), groups=200), "depthwise"),
        (describe((1, 3, 8, 8), (4, 3, 3, 3), dtype=torch.bfloat16), "pointwise"),
        (describe((3, 1, 32768, 32768), (1, 1, 1, 1), 4096), "implicit_gemm"),
    ):
        assert sketch(problem, gpu).rung.name == expected, problem.key
    patches = describe((64, 768, 14, 14), (768, 3, 16, 16), 16, output_padding=0, **FORMATS["fp16"])
    assert sketch(patches, gpu).rung.name == ("tma" if gpu.capability >= (9, 0) else "pointwise")
    assert sketch(describe((0, 3, 8, 8), (4, 3, 3, 3)), gpu).launches == 0


@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize("taps", [1, 3])
def test_every_pass_of_an_empty_batch_is_planned(number_format, taps):
    """A detector's heads get one whenever an image has no boxes."""
    layer = describe((0, 256, 14, 14), (64, 256, taps, taps), **FORMATS[number_format])
    assert [sketch(in_pass(layer, name), H100).launches for name in PASSES] == [0, 0, 1]


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ((0.3, 0.07, 0.04), "fft"),
        ((0.3, 0.07, 0.05), "tensor_core"),  # a transform must win by half as much again
        ((0.3, 0.04, 0.06), "tensor_core"),
        ((0.3, 0.015, 0.002), "tensor_core"),  # the FFT's launches take the host longer
        ((0.005, 0.006, 0.002), GEMM.name),
    ],
)
def test_the_hosts_time_is_a_minimum_and_the_gpus_breaks_a_tie(times, winner):
    layer = describe((8, 8, 128, 128), (128, 8, 7, 7))  # its sum is short enough for each rung
    for rung, ms in zip([*AUTO, RUNGS["tma"]], (*times, 9, 9, 9), strict=True):
        save(H100, rung.name, layer, rung.space.default(layer, None), ms)
    assert sketch(layer, H100).rung.name == winner


def test_an_older_gpu_keeps_to_plain_fp32():
    assert sketch(RANKED, Gpu("Tesla T4", (7, 5), 40)).rung is GEMM


def test_every_label_gives_its_config_back():
    for rung in RUNGS.values():
        for config in rung.space.configs:
            assert configs.from_label(configs.label(config), rung.space) == config


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "programs"),
    [(2, 168, 20480, 6), (4, 32, 0, 16), (1, 16, 0, 32), (4, 64, 76800, 3), (32, 72, 0, 0)],
    ids=["registers", "warps", "programs", "shared memory", "too large"],
)
def test_occupancy_and_its_limiter(warps, registers, shared, programs):
    assert ARCHITECTURES[9, 0].resident_programs(warps, registers, shared) == programs


@pytest.mark.quick
def test_inspect(capsys):
    config = "32x64x16 along_pixels w2 s3 r96"
    assert cli.main(["inspect", "--arch", "sm_80", "--config", config]) == 0
    head, table, _ = capsys.readouterr().out.split("\n\n")
    facts = dict(re.split(r"  +", line)[::2] for line in table.splitlines()[2:])  # past `copy`
    assert config in head and "sm80" in head
    assert int(facts["registers a thread"]) <= 96 and facts["- tensor core"] == "0"
    assert facts["- fp32 multiply-add"] == str(32 * 64 * 16 // 64)  # one iteration of one thread
    assert facts["programs"] == str(2 * 1583)


@pytest.mark.parametrize(
    "flags",
    [["--arch", "sm70"], ["--kernel", "x"], ["--config", "64x64"], ["--config", "64x64x24 w4"]],
    ids=" ".join,
)
def test_wrong_calls_of_inspect(flags, capsys):
    assert cli.main(["inspect", *flags]) == 2 and flags[0] in capsys.readouterr().err


def test_the_explain_command_answers_for_the_gpu_that_is_named(capsys):
    assert cli.main(["explain", "--arch", "h100"]) == 0
    gpu, choice, *reasons = capsys.readouterr().out.splitlines()
    assert H100.name in gpu and choice.startswith(f"{RANKED.key}: fft ")
    assert "tuned for the shipped table" in reasons[-1]

    shape = ["--input", "8x200x30x30", "--weight", "200x1x5x5", "--groups", "200"]
    assert cli.main(["explain", "--arch", "sm80", *shape]) == 0
    gpu, choice, *reasons = capsys.readouterr().out.splitlines()
    assert "A100" in gpu and ": depthwise " in choice and "cost model" in reasons[-1]


def test_explain_and_inspect_take_a_transposed_volume(capsys):
    shape = "--input", "2x64x9x9x9", "--weight", "64x32x4x4x4", "--stride", "2", "--transposed"
    assert cli.main(["explain", "--arch", "h100", *shape]) == 0
    assert re.search(r"stride=2x2x2 transposed(.|\n)*tma: [\d.]+ ms", capsys.readouterr().out)
    assert cli.main(["inspect", "--kernel", "tma", *shape]) == 0
    assert re.search(r"spread +split +tma", capsys.readouterr().out)


def test_explain_and_inspect_take_each_pass(capsys):
    flags = ["--input=8x64x28x28", "--weight=64x64x3x3", "--stride=2", "--dtype=fp16"]
    assert cli.main(["explain", *flags, "--pass=input_gradient"]) == 0
    assert (
        "8x64x13x13 * 64x64x3x3 stride=2x2 padding_end=-1x-1 transposed" in capsys.readouterr().out
    )
    assert cli.main(["explain", *flags, "--pass=weight_gradient"]) == 0
    assert re.search(r"tma_weight_gradient: [\d.]+ ms", capsys.readouterr().out)
    assert cli.main(["inspect", *flags, "--pass=weight_gradient", "--kernel=tma"]) == 0
    assert re.search(r"parts +tma_wgrad +add", capsys.readouterr().out)
    assert cli.main(["explain", *flags, "--pass=all"]) == 2


def test_the_explain_command_defaults_to_this_machines_gpu(some_gpu, capsys):
    assert cli.main(["explain", "--kernel", "tiled"]) == 0
    assert capsys.readouterr().out.startswith(f"On the {some_gpu.name}:\n{RANKED.key}: tiled ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sm70"], "--arch has no"),
        (["--kernel", "x"], "--kernel must be"),
        (["--kernel", "fft", "--dtype", "fp16"], "float16"),
        (["--input", "1x2x3x3"], "both --input and --weight"),
    ],
)
def test_wrong_calls_of_the_explain_command(flags, message, capsys):
    assert cli.main(["explain", *flags]) == 2 and message in capsys.readouterr().err


def test_explain_has_a_reason_for_a_rung_that_can_run_but_was_not_compared():
    reasons = explain_plan(sketch(RANKED, H100)).reasons
    assert "  tma can run this, but does not suit it" in reasons
