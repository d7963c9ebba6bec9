"""`auto` keeps its promise for every element, whatever the data.

Each test runs on a small twin, on which `auto` is made to take the rung. With a GPU it also runs on
a layer for which `auto` takes that rung by itself.
"""

import contextlib
import dataclasses
import functools

import pytest
import torch

import triton_conv as tc
from tests import hostile
from tests.helpers import (
    DEVICE,
    assert_right,
    auto_takes,
    check_layer,
    config_with,
    run_planned,
    with_data,
)
from tools.measure import hard_data
from triton_conv.autotune.gpus import KNOWN
from triton_conv.autotune.rungs import depthwise
from triton_conv.bench.case import Case
from triton_conv.bench.data import KINDS
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import describe
from triton_conv.kernels.fft import gemm as fft_gemm
from triton_conv.runtime.plan import sketch

pytestmark = pytest.mark.usefixtures("few_fft_programs")

LAYERS = {  # the rung, the layer, its twin
    "transform": (
        "fft",
        describe((8, 32, 128, 128), (32, 32, 7, 7)),
        describe((2, 2, 20, 22), (2, 2, 7, 7)),
    ),
    "split": (
        "tensor_core",
        describe((32, 64, 56, 56), (64, 64, 3, 3)),
        describe((2, 16, 10, 10), (4, 16, 3, 3)),
    ),
    "bands": (
        "depthwise",
        describe((32, 128, 56, 56), (128, 1, 31, 31), padding=15, groups=128),
        describe((2, 2, 12, 34), (2, 1, 5, 5), padding=2, groups=2),
    ),
    "signal": (
        "tensor_core",
        describe((8, 128, 8198), (128, 128, 7)),
        describe((1, 16, 70), (4, 16, 7)),
    ),
}
OTHER_RANKS = {
    "1-D": describe((2, 2, 40), (2, 2, 9), 1, 4),
    "3-D": describe((1, 1, 3, 9, 22), (2, 1, 2, 5, 5)),
    "transposed": describe((1, 2, 9, 14), (2, 1, 7, 6), 2, output_padding=1),
    "strided groups": describe((1, 4, 21, 40), (2, 2, 4, 5), 2, 1, (1, 2), 2),
}
BANDS = config_with("depthwise", BANDED=True, BLOCK_ROWS=2)
IMAGES = "transform", "split", "bands"


def on(*names):
    sizes = [(name, 2) for name in names]
    full = [pytest.param((name, 1), marks=pytest.mark.gpu) for name in names]
    ids = [f"{name} {size}" for size in ("twin", "full") for name in names]
    return pytest.mark.parametrize("case", sizes + full, indirect=True, ids=ids)


@pytest.fixture
def case(request, monkeypatch):
    name, size = request.param
    with contextlib.ExitStack() as stack:
        if size == 2 or name == "transform":  # on the full layer, a direct sum is a close second
            stack.enter_context(auto_takes(LAYERS[name][0]))
        if size == 2:
            monkeypatch.setitem(vars(depthwise.RUNG), "space", depthwise.RUNG.space.of_one(BANDS))
        yield Case.random(LAYERS[name][size], DEVICE)


def with_gradients(case):
    return Case.random(case.problem, DEVICE, backward=True)


def of_kind(case, kind):
    KINDS[kind](case)
    return case


@pytest.mark.parametrize("name", ["split", "bands", "signal"])
def test_auto_takes_these_rungs_on_an_h100(name):
    plan = sketch(LAYERS[name][1], KNOWN["H100"])
    rung = "tensor_core" if plan.rung.name == "tma" else plan.rung.name  # they split alike
    assert rung == LAYERS[name][0] and plan.config.kwargs.get("BANDED", True)


def test_auto_takes_the_transform_on_the_leaderboards_shapes():
    assert {sketch(it, KNOWN["H100"]).rung.name for it in SUITES["board"]} == {"fft"}


@on(*IMAGES)
@pytest.mark.parametrize("kind", ["mask", "counts", "offset"])
def test_zeros_and_small_integers_are_exact(case, kind):
    assert torch.equal(of_kind(case, kind).convolve().double(), case.reference().exact)


@on(*IMAGES)
def test_a_blur_of_sparse_values_keeps_its_zeros_and_has_a_square_root(case):
    y = of_kind(case, "sparse").convolve()
    assert torch.equal(y > 0, case.reference().exact > 0) and not y.sqrt().isnan().any()


@on("transform")
def test_a_single_zero_among_ordinary_values(case):
    case.x.abs_(), case.w.abs_()
    case.x[1, :, 3:10, 5:12] = 0
    assert (case.convolve() == 0).nonzero()[:, 2:].unique(dim=0).tolist() == [[3, 5]]


@on("transform")
def test_a_zero_that_only_one_channels_filter_sees(case):
    case.w[0, 1:] = 0
    case.x[0, 0, :7, :7] = 0
    assert case.convolve()[0, 0, 0, 0] == 0


@on(*IMAGES)
@pytest.mark.awkward
@pytest.mark.parametrize("value", [1e6, pytest.param(1e12, marks=pytest.mark.quick), 3e38])
def test_a_hot_pixel_spoils_nothing_out_of_its_reach(case, value):
    case.w.clamp_(-1, 1)
    case.x[1, 0, 2, 3] = value
    assert not case.reference().inaccurate(case.convolve(), 1e-4).any()


@on("transform")
@pytest.mark.parametrize(("scale", "fill"), [(1, -9999), (1, 1e6), (0, 1)])
@pytest.mark.parametrize("filters", ["zero mean", "edge"])
def test_a_flat_region_that_cancels_does_not_hide_the_rest(case, scale, fill, filters):
    case.x.mul_(scale)[..., 12:] = fill
    case.w.sub_(case.w.mean((1, 2, 3), keepdim=True))
    if filters == "edge":  # a Gaussian's derivative along the region's border
        place = torch.arange(-3.0, 4, device=DEVICE)
        case.w.copy_(place[:, None] * torch.exp(-(place[:, None] ** 2 + place**2) / 3))
    assert not case.reference().inaccurate(case.convolve(), 1e-4).any()


@on("transform")
def test_a_hot_pixel_that_reaches_no_output(case):
    case.w[:, :, 0, 0] = 0
    case.x[0, 0, 0, 0] = 1e9
    assert_right(case.convolve(), case)


@pytest.mark.awkward
@pytest.mark.parametrize("name", OTHER_RANKS)
@pytest.mark.parametrize("kind", ["mask", "hot"])
def test_the_guard_in_every_rank(name, kind):
    case = of_kind(Case.random(OTHER_RANKS[name], DEVICE), kind)
    with auto_takes("fft"):
        y = case.convolve()
    assert not case.reference().inaccurate(y, 0 if kind == "mask" else 1e-4).any()


@on("transform")
@pytest.mark.awkward
def test_gradients_of_a_mask_are_exact(case):
    case = of_kind(with_gradients(case), "mask")
    case.dy.gt_(1)[..., 3:] = 0
    for result, exact in zip(case.convolve(), case.reference().exact, strict=True):
        assert torch.equal(result.double(), exact.view_as(result))


@on("transform")
@pytest.mark.parametrize("value", [-9999, -99])
def test_columns_with_no_data_that_the_loss_ignores(case, value):
    case = with_gradients(case)
    case.x[..., -3:], case.dy[..., -3:] = value, 0
    dw, judge = case.convolve()[2], case.reference().checks["weight's gradient"]
    assert judge.violation(dw[None]) is None


@on("split")
@pytest.mark.awkward
@pytest.mark.parametrize("huge", ["x", "dy"])
@pytest.mark.parametrize("value", [1e10, 1e20])
def test_a_huge_image_that_adds_nothing_to_the_weights_gradient(case, huge, value):
    case = with_gradients(case)
    case.x[0], case.dy[0] = (value, 0) if huge == "x" else (0, value)
    check_layer(case)


@on("split")
def test_errors_of_one_sign_add_up_in_the_weights_gradient(case):
    case = with_gradients(case)
    case.x.fill_(0.37)[0], case.dy.fill_(1)[0] = 3e9, 0
    check_layer(case)


@on("signal")
@pytest.mark.parametrize("factor", [1e3, 1e13])
def test_later_samples_do_not_change_earlier_outputs(case, factor):
    before, half = case.convolve(), case.x.shape[2] // 2
    case.x[..., half:] *= factor
    assert torch.equal(case.convolve()[..., : half - 6], before[..., : half - 6])


@on(*IMAGES)
@pytest.mark.parametrize("value", [torch.nan, 1e20])
def test_only_the_image_that_needs_it_is_summed_again(case, value):
    """The direct sum rounds differently, so the others' bits show who computed them."""
    case = Case.random(dataclasses.replace(case.problem, N=max(case.problem.N, 6)), DEVICE)
    before = case.convolve()
    case.x[0, 0, 0, 0] = value
    y = case.convolve()
    assert_right(y, case)
    # One tile is summed again, and it may span images: a box of `tma` has a corner of many.
    changed = (y[4:] != before[4:]).any(1)
    assert changed.sum() <= (512 if changed.numel() > 50_000 else 0)


@on("transform")
@pytest.mark.parametrize("kind", ["gaussian", "relu", "photo"])
def test_ordinary_data_keeps_the_transforms_result(case, kind):
    """With no padding, a corner of the input's gradient would have too few terms for its floor.

    The data is drawn on the CPU, to be the same everywhere.
    """
    N, C, *size = case.problem.input_shape
    problem = describe((N, max(C, 6), *size), (max(C, 6), max(C, 6), 7, 7), padding=3)
    case = of_kind(Case.random(problem, "cpu", bias=True, backward=True), kind)
    case = Case(
        *(it.to(DEVICE) for it in (case.x, case.w, case.bias)), case.problem, case.dy.to(DEVICE)
    )
    guarded, named = case.convolve(), case.convolve("fft")
    assert all(map(torch.equal, guarded, named))


@pytest.mark.gpu
@pytest.mark.parametrize("problem", SUITES["board"], ids=lambda it: it.key)
@pytest.mark.parametrize("kind", ["gaussian", "relu", "photo"])
def test_so_it_does_on_the_leaderboards_shapes(problem, kind):
    case = of_kind(Case.random(problem, DEVICE), kind)
    assert torch.equal(case.convolve(), case.convolve("fft"))


@on("split", "bands")
def test_a_faint_value_alone_does_not_call_for_the_direct_sum(case):
    case = with_gradients(case)
    case.x[0, 0, 0, 0] = case.dy[0, 0, 0, 0] = 0
    y, _, dw = case.convolve()
    case.x[0, 0, 0, 0] = case.dy[0, 0, 0, 0] = 1e-30
    again, _, dw_again = case.convolve()
    assert torch.equal(y, again) and torch.equal(dw, dw_again)


@on("transform")
def test_a_named_fft_is_not_guarded_and_explain_says_which_is(case):
    exact = of_kind(case, "counts").reference().exact
    assert not torch.equal(case.convolve("fft").double(), exact)
    assert "data: not guarded" in str(tc.explain(case.x, case.w, kernel="fft"))
    assert "data: guarded" in str(tc.explain(case.x, case.w))


@on("transform")
def test_a_prepared_layer_is_guarded_too(case):
    layer = of_kind(case, "counts").prepared()
    assert layer.func._recipe.rung.name == "fft"
    assert torch.equal(layer().double(), case.reference().exact)


@pytest.mark.awkward
@pytest.mark.parametrize("rung", ["fft", "winograd", "tensor_core", "pointwise"])
def test_the_guard_in_chunks(rung):
    """Where not even its marks fit, `pointwise` leaves all of its work to the recomputation."""
    room = {"fft": 215_000, "winograd": 16_000, "tensor_core": 1500, "pointwise": 0}[rung]
    case = Case.random(describe((3, 1, 16, 18), (1, 1, 3, 3), workspace_bytes=room), DEVICE)
    case.x[2].round_(), case.w.round_()
    case.x[1, 0, 9, 9] = torch.inf
    with auto_takes(rung):
        y = run_planned(case, "auto")
    assert case.reference().breach(y) is None
    assert torch.equal(y[2].double(), case.reference().exact[2])


def test_the_guard_stays_within_the_workspace():
    plan = sketch(describe((800, 32, 128, 128), (32, 32, 7, 7)), KNOWN["H100"])
    assert plan.rung.name == "fft" and plan.guarded
    assert plan.program.workspace_bytes <= 2048 * 2**20


# Each kind of `tools.measure.hard_data`, on a small twin of its layer: the rung, and the twin.
of_weight = functools.partial(describe, pass_="weight_gradient")
BLUR = describe((1, 1, 40, 70), (1, 1, 31, 31), padding=15)
FIELDS, SIGNAL = describe((1, 16, 9, 12), (4, 16, 3, 3)), describe((1, 1, 4300), (1, 1, 255))
SMALL = describe((1, 2, 20, 22), (2, 2, 7, 7))
TWINS = {
    "a filter's tails": ("depthwise", BLUR),
    "a blurred hole": ("depthwise", BLUR),
    "channels in different units": ("tensor_core", FIELDS),
    "a tiny channel, in TF32": ("tensor_core", dataclasses.replace(FIELDS, precision="tf32")),
    "a loud tone that the filter removes": ("polyphase", SIGNAL),
    "quiet gaps": ("polyphase", SIGNAL),
    "small sums": ("tensor_core", of_weight((2, 16, 4, 4), (16, 16, 3, 3), padding=1)),
    "regions of NaN": ("fft", SMALL),
    "one NaN, 3x3": ("tensor_core", FIELDS),
    "one NaN, 7x7": ("fft", SMALL),
    "dead and tiny channels": ("fft", of_weight((1, 3, 20, 22), (2, 3, 7, 7))),
    "one huge value, ignored": ("tensor_core", FIELDS),
    "subnormal inputs": ("fft", SMALL),
    "NaN in later samples": ("tma", describe((1, 16, 150), (16, 16, 7))),
}


@pytest.fixture
def hard_case(request, monkeypatch):
    """Makes `auto` take the twin's rung. On the full layer it chooses for itself."""
    name, is_twin = request.param
    with auto_takes(TWINS[name][0]) if is_twin else contextlib.nullcontext():
        if is_twin:
            monkeypatch.setitem(vars(depthwise.RUNG), "space", depthwise.RUNG.space.of_one(BANDS))
        layer = TWINS[name][1] if is_twin else hard_data.KINDS[name].layer
        yield Case.random(layer, DEVICE), hard_data.KINDS[name].change


def on_hard(*names):
    twins = [pytest.param((name, True), id=f"{name} twin") for name in names]
    full = [pytest.param((name, False), id=f"{name} full", marks=pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize("hard_case", twins + full, indirect=True)


@pytest.mark.awkward
@on_hard(*hard_data.KINDS)
def test_hard_data_keeps_the_promise_and_the_contract(hard_case):
    case, change = hard_case
    change(case)
    assert case.reference().breach(check_layer(case)) is None


@on_hard("a blurred hole")
def test_a_blur_that_is_divided_by_its_mask_fills_the_gap(hard_case):
    case, change = hard_case
    change(case)
    filled = with_data(case, x=20.3 * case.x).convolve() / case.convolve()
    assert (filled - 20.3).abs().max() < 20.3 * 6e-5


@on_hard("a tiny channel, in TF32")
def test_under_enabled_a_tiny_channel_is_copied(hard_case, plans_run):
    case, change = hard_case
    change(case)
    with tc.enabled(precision="tf32"):
        y = torch.nn.functional.conv2d(case.x, case.w)
    assert plans_run and (y[:, 0] / 1.234e-9 - 1).abs().max() < 1e-3


@on_hard("NaN in later samples")
def test_a_later_nan_changes_no_bit_of_earlier_outputs(hard_case):
    case, change = hard_case
    before = case.convolve()
    change(case)
    after = case.convolve()
    earlier = case.reference().exact.isfinite()
    assert earlier.any() and not earlier.all() and torch.equal(after[earlier], before[earlier])


@pytest.mark.parametrize("rung", ["implicit_gemm", "tensor_core", "tma", "pointwise", "depthwise"])
@pytest.mark.parametrize("pass_", ["forward", "weight_gradient"])
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_roundings_of_one_sign_do_not_add_up(rung, pass_, precision):
    """One large term, then many that are each just under half of the sum's last bit."""
    C, terms = 1 if rung == "depthwise" else 16, 2**19 if DEVICE == "cuda" else 2**14
    if (rung, pass_, DEVICE) == ("depthwise", "forward", "cpu"):  # it takes one term a step
        terms = 2**11
    length = terms // C if pass_ == "forward" else terms
    taps = length if pass_ == "forward" else 1
    layer = describe((1, C, length), (1, C, taps), precision=precision, pass_=pass_)
    case = Case.random(layer, DEVICE)
    # An accumulator that takes 16 terms at a time loses them just the same if they are smaller.
    for tiny in (0.99 * 2.0**-24, 0.99 * 2.0**-28)[: 2 if DEVICE == "cuda" else 1]:
        case.x.fill_(tiny)[..., 0, 0] = 1
        (case.w if pass_ == "forward" else case.dy).fill_(1)
        with auto_takes(rung):
            assert case.reference().breach(case.convolve()) is None


@pytest.mark.parametrize("seed", hostile.QUICK_SEEDS)
def test_hostile_data(seed):
    assert hostile.fault(seed) is None


@pytest.mark.parametrize("size", [(70,), (65, 2), (66, 65)], ids=str)
def test_the_weights_gradient_of_a_filter_that_is_several_tiles(size):
    layer = of_weight((1, 2, *(it + 6 for it in size)), (1, 2, *size))
    case = Case.random(layer, DEVICE)
    case.x[0, 0] *= 1e-3
    case.x[0, 1].view(-1)[0] = 1e6
    with auto_takes("fft"):
        assert case.reference().breach(case.convolve()) is None


def test_the_largest_number_as_a_mask_under_a_tiny_weight():
    case = Case.random(describe((1, 256, 1, 4), (16, 256, 1, 1)), DEVICE)
    case.x.zero_()[0, 130], case.w[:, 130] = torch.finfo().max, 1e-12
    with auto_takes("tensor_core"):
        assert case.reference().breach(case.convolve()) is None


def test_a_later_nan_changes_no_bit_where_integers_cancel():
    case = Case.random(describe((1, 32, 20), (2, 32, 9)), DEVICE)
    case.x.fill_(1000)
    case.w[:, 1::2], case.w[:, :2, 0] = -(1 + 1e-7) * case.w[:, ::2], 1e-12
    with auto_takes("tensor_core"):
        before = case.convolve()
        case.x[..., -1] = torch.nan
        assert torch.equal(case.convolve()[..., :-1], before[..., :-1])


def test_a_window_of_zeros_where_the_floor_underflows():
    case = Case.random(describe((1, 1, 6, 6), (4, 1, 3, 3), precision="tf32"), DEVICE)
    case.x.mul_(3e-23)[..., :3] = 0
    case.w.normal_(std=3e-23)
    with auto_takes("winograd"):
        assert not case.convolve()[..., 0].any()


def test_a_transforms_long_sum_over_channels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(fft_gemm, "MOST_PLAIN_ITERATIONS", 1)
    C = 2**16 if DEVICE == "cuda" else 40
    case = Case.random(describe((1, C, 8, 8), (1, C, 5, 5)), DEVICE)
    case.x.fill_(0.37), case.w.fill_(0.1)
    with auto_takes("fft"):
        assert case.reference().breach(case.convolve()) is None


@pytest.mark.parametrize(
    ("rung", "layer"),
    [
        ("tma", describe((1, 9, 19, 19), (64, 9, 19, 19))),  # its channels are padded
        ("tma", describe((16, 33, 8192), (64, 33, 169))),
        ("winograd", describe((1, 8192, 32, 32), (64, 8192, 3, 3))),
        ("depthwise", of_weight((64, 1, 512, 512), (1, 1, 3, 3), workspace_bytes=100)),
    ],
    ids=lambda it: getattr(it, "key", it),
)
def test_auto_keeps_sums_that_are_too_long_from_a_rung(rung, layer):
    named = sketch(layer, KNOWN["H100"], rung).rung
    assert named.name.startswith(rung) and not named.suits_auto(layer, KNOWN["H100"])
