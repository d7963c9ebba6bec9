"""What is particular to `polyphase`: blocks, the two kernels on the chip, the guard and limits."""

import dataclasses
import itertools
import warnings

import pytest
import torch

import triton_conv as tc
from tests.helpers import (
    DEVICE,
    FORMATS,
    VIEWS,
    assert_right,
    check,
    forbid_recomputation,
    layer_case,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune import gpus
from triton_conv.autotune.rungs.polyphase import GEMM_ON_CHIP, TRANSFORM_ON_CHIP, polyphase_config
from triton_conv.bench.data import KINDS
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import describe, in_pass
from triton_conv.kernels.guard import recompute
from triton_conv.kernels.polyphase import blocks
from triton_conv.lowering.passes import core_of
from triton_conv.runtime import dispatch
from triton_conv.runtime.plan import given_config, heard_by, make_plan, sketch
from triton_conv.runtime.target import target_of

pytestmark = pytest.mark.usefixtures("few_fft_programs")

H100 = gpus.KNOWN["H100"]
ROW, SQUARE, CUBE = (polyphase_config(*it) for it in ((1, 1, 16), (1, 4, 4), (2, 2, 4)))
SQUARE_FFT, CUBE_FFT = (polyphase_config(*it, transform=True) for it in ((1, 2, 2), (2, 1, 1)))
# One plain layer for each way of working: its config, its shapes and its options.
WAYS = {
    "product on the chip": (GEMM_ON_CHIP, (1, 2, 600), (2, 1, 70), {"groups": 2}),
    "transform on the chip": (TRANSFORM_ON_CHIP, (1, 1, 1200), (1, 1, 70), {"padding": 35}),
    "direct": (SQUARE, (1, 1, 21, 38), (1, 1, 8, 9), {"padding": 3}),
    "transform": (SQUARE_FFT, (1, 1, 21, 38), (1, 1, 8, 9), {"padding": 3}),
}
LAYERS = {
    "a strided signal": (ROW, (2, 2, 301), (3, 2, 67), {"stride": 3, "padding": 40}),
    "a dilated image": (SQUARE, (1, 2, 19, 23), (4, 1, 8, 8), {"dilation": (1, 2), "groups": 2}),
    "a volume": (CUBE, (2, 1, 8, 7, 13), (1, 1, 4, 4, 5), {"padding": 1, "stride": (2, 1, 1)}),
    "a strided transform": (SQUARE_FFT, (1, 1, 20, 27), (2, 1, 8, 8), {"stride": (1, 2)}),
    "a transformed volume": (CUBE_FFT, (2, 1, 6, 7, 9), (1, 1, 4, 4, 4), {"padding": (0, 1, 2)}),
}
ON_CHIP_LAYERS = {
    "an image on the chip": (
        GEMM_ON_CHIP, (2, 2, 9, 90), (1, 2, 3, 22),
        {"stride": 2, "dilation": (1, 2), "padding": 2},
    ),
    "a volume on the chip": (GEMM_ON_CHIP, (1, 1, 4, 5, 20), (2, 1, 2, 2, 16), {"padding": 1}),
    "a causal signal": (GEMM_ON_CHIP, (1, 1, 520), (1, 1, 700), {"padding": "causal"}),
    "filters in pieces": (TRANSFORM_ON_CHIP, (1, 2, 6300), (1, 2, 2100), {}),
    "a filter for each channel": (TRANSFORM_ON_CHIP, (2, 2, 90), (2, 1, 80), {"groups": 2}),
}  # fmt: skip
TRANSPOSED = {
    f"transposed, {name}": (config, (1, 1, 40), (1, 2, 131), {"stride": 2, "output_padding": 1})
    for name, config in (("direct", ROW), ("product", GEMM_ON_CHIP), ("fft", TRANSFORM_ON_CHIP))
}
EVERY_LAYER = LAYERS | ON_CHIP_LAYERS | TRANSPOSED
every_way = pytest.mark.parametrize("way", WAYS)


def case_of(layer, **keywords):
    config, x, w, options = layer
    return random_case(x, w, **{"bias": True} | options | keywords), config


def run(case, config):
    return check(case, "polyphase", config=config)


def gradient(case, config):
    results = case.convolve("polyphase", config=config, out=case.poisoned_output())
    assert_right(results, case)
    return results


@pytest.mark.awkward
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.quick] * ("volume" in it)) for it in EVERY_LAYER]
)
def test_layers(name):
    run(*case_of(EVERY_LAYER[name]))


@pytest.mark.quick
@every_way
@pytest.mark.parametrize(
    "number_format",
    [pytest.param(it, id=n, marks=[pytest.mark.gpu] * (n == "bf16")) for n, it in FORMATS.items()],
)
def test_every_format_with_an_epilogue(way, number_format):
    case, config = case_of(WAYS[way], **number_format)
    run(case.with_epilogue("relu", True), config)


@pytest.mark.parametrize("name", ["a strided signal", "a strided transform", "filters in pieces"])
def test_ordinary_data_keeps_the_fast_result(name, monkeypatch):
    forbid_recomputation(monkeypatch)
    run(*case_of(EVERY_LAYER[name]))


@pytest.mark.awkward
@every_way
def test_views(way):
    case, config = case_of(WAYS[way])
    case = with_data(case, x=VIEWS["sliced"](case.x), w=VIEWS["sliced"](case.w))
    out = VIEWS["sliced"](case.poisoned_output())
    assert_right(case.convolve("polyphase", config=config, out=out), case)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["mask", "counts", "offset"])
def test_zeros_and_small_integers_are_exact(way, kind):
    case, config = case_of(WAYS[way], bias=False)
    KINDS[kind](case)
    assert torch.equal(run(case, config).double(), case.reference().exact)


@pytest.mark.awkward
@every_way
@pytest.mark.parametrize(
    "value",  # the interpreter takes long over the direct sum that each of the last three needs
    [1e12, torch.nan, *(pytest.param(it, marks=pytest.mark.gpu) for it in (3e38, torch.inf))],
)
def test_a_value_spoils_nothing_out_of_its_reach(way, value):
    case, config = case_of(WAYS[way], bias=False)
    case.w.clamp_(-1, 1)
    before = run(case, config)
    case.x[(0, 0, *(size // 2 for size in case.x.shape[2:]))] = value
    after = run(case, config)
    unreached = case.reference().exact.abs() < 1e4
    assert unreached.any() and not unreached.all()
    assert (after - before)[unreached].abs().max() < 1e-3 * before.std()


@every_way
def test_an_infinite_weight(way):
    case, config = case_of(WAYS[way])
    case.w.view(-1)[3] = torch.inf
    assert not run(case, config)[0, 0].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mask", "counts", "offset", "hot"])
@pytest.mark.parametrize(
    ("x", "w"), [((2, 1, 2**16), (1, 1, 4097)), ((1, 1, 400, 400), (1, 1, 63, 63))]
)
def test_the_guard_on_full_filters(x, w, kind):
    case = random_case(x, w, padding="same")
    KINDS[kind](case)
    config = TRANSFORM_ON_CHIP if len(x) == 3 else polyphase_config(1, 8, 8, transform=True)
    assert not case.reference().inaccurate(run(case, config), 1e-4 if kind == "hot" else 0).any()


@pytest.mark.awkward
@pytest.mark.parametrize("pass_", ["forward", "weight_gradient"])
def test_pieces_stay_within_the_workspace(pass_):
    options = {"padding": 30, "workspace_bytes": 62_000, "pass_": pass_, "bias": True}
    case = random_case((2, 1, 2500), (1, 1, 64), **options)
    assert len(blocks.pieces(core_of(case.problem), ROW)) > 2
    if pass_ == "forward":
        return assert_right(run_planned(case, "polyphase", ROW), case)
    db, dw = torch.empty_like(case.bias), case.poisoned_output()
    target = target_of(case.problem, inputs := (case.x, case.dy, db), dw, "polyphase")
    plan = make_plan(target._replace(gpu=None), given_config("polyphase", ROW))
    assert plan.named and plan.program.workspace_bytes <= 62_000
    assert_right((plan.run(*inputs, out=dw), db), case)


@pytest.mark.awkward
@pytest.mark.parametrize("name", LAYERS)
def test_the_weights_gradient(name):
    gradient(*case_of(LAYERS[name], pass_="weight_gradient"))


@pytest.mark.parametrize("way", ["direct", "transform"])
def test_the_weights_gradient_in_16_bits_and_with_an_inf(way):
    gradient(*case_of(WAYS[way], pass_="weight_gradient", dtype=torch.float16))
    case, config = case_of(WAYS[way], pass_="weight_gradient", padding=0)
    case.x[0, 0, -1, -1] = torch.inf  # one tap reaches a corner
    assert (~gradient(case, config)[0].isfinite()).sum() == 1


def test_a_layer_that_was_prepared_for_one_row_takes_several():
    case = random_case((1, 1, 3, 200), (1, 1, 1, 70))
    layer = tc.prepare(case.w, (1, 1, 1, 200), kernel="polyphase", config=TRANSFORM_ON_CHIP)
    assert_right(layer(case.x, out=case.poisoned_output()), case)


def test_the_recomputation_takes_more_tiles_than_it_has_programs(monkeypatch):
    monkeypatch.setattr(recompute, "count_sms", lambda device: 1)
    monkeypatch.setattr(recompute, "MARKS_AT_ONCE", 128)
    case = random_case((2, 8, 1200), (8, 1, 70), padding=35, groups=8)
    KINDS["counts"](case)
    case.x[:, 1:7].normal_()  # so that a program also passes over tiles with no mark
    y, exact = run(case, TRANSFORM_ON_CHIP).double(), case.reference().exact
    assert torch.equal(y[:, ::7], exact[:, ::7])


def test_the_guard_trusts_a_volume_that_ends_within_a_block(monkeypatch):
    """There, nearly all of an inner output's terms are zeros."""
    forbid_recomputation(monkeypatch)
    case = random_case((1, 1, 4, 12, 12), (1, 1, 11, 11, 11), padding=5)
    run(case, polyphase_config(16, 1, 1, transform=True))


def test_both_gradients_of_a_causal_layer(plans_run):
    case = layer_case((2, 2, 150), (2, 1, 70), 1, "causal", 1, 2)
    assert_right(case.convolve("polyphase"), case)
    names = [plan.rung.name for plan in plans_run]
    assert names == ["polyphase", "polyphase", "polyphase_weight_gradient"]


@pytest.mark.parametrize(
    ("x", "w", "reason"),
    [
        ((1, 17, 200), (1, 17, 64), "at most 16 input and output channels"),
        ((1, 1, 20, 20), (1, 1, 7, 7), "64 taps or more"),
        ((1, 1, 70_000), (1, 1, 2**16 + 1), "span up to 65,536 taps, 512x512 or 32x32x32"),
        ((1, 1, 600, 600), (1, 1, 513, 512), "not 513x512"),
        ((1, 1, 40, 40, 40), (1, 1, 33, 32, 32), "not 33x32x32"),
    ],
)
def test_refusals_name_their_cause(x, w, reason):
    with pytest.raises(ValueError, match=reason):
        sketch(describe(x, w), H100, "polyphase")


@pytest.mark.parametrize("size", [(2**16,), (512, 512), (32, 32, 32)])
@pytest.mark.parametrize("pass_", ["forward", "input_gradient", "weight_gradient"])
def test_auto_takes_it_up_to_its_limit(size, pass_):
    layer = describe((1, 1, *(4 * it for it in size)), (1, 1, *size), padding="same")
    plan = sketch(in_pass(layer, pass_), H100)
    assert plan.rung.name.startswith("polyphase") and plan.config != GEMM_ON_CHIP


def test_past_the_limit_auto_says_so_once():
    dispatch._warn_once.cache_clear()
    w = torch.ones(1, 1, 2**16 + 1, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught, heard_by(lambda *_: False):
        warnings.simplefilter("always")
        for length in (2**16 + 1, 70_000, 80_000):  # the first has one output, and loses nothing
            tc.conv1d(torch.ones(1, 1, length, device=DEVICE), w)
            assert len(caught) == (length >= 70_000)
    assert "65,536 taps" in str(caught[0].message) and "summed directly" in str(caught[0].message)


@pytest.mark.parametrize("problem", SUITES["long"], ids=lambda it: it.key)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_takes_it_on_the_long_suite(problem, dtype):
    assert sketch(dataclasses.replace(problem, dtype=dtype), H100).rung.name == "polyphase"


@pytest.mark.parametrize(
    ("x", "sizes"),
    [
        ((4, 1, 2**20), (31, 63, 64, 65, 128, 129, 256, 512, 1024, 2049, 2050, 4097)),
        ((1, 1, 2048, 2048), (7, 8, 9, 15, 21, 31, 33, 45, 63, 65, 91, 127, 129, 181, 201)),
    ],
)
def test_the_predicted_time_has_no_cliff_as_the_filter_grows(x, sizes):
    """No step costs over half as much again as the direct sum's work grows by."""
    rank = len(x) - 2
    problems = (core_of(describe(x, (1, 1, *[size] * rank), padding="same")) for size in sizes)
    times = [min(dispatch.gpu_times(it, H100)[1].values()) for it in problems]
    for (small, before), (large, after) in itertools.pairwise(zip(sizes, times, strict=True)):
        assert after / before < 1.5 * (large / small) ** rank, (small, large)
