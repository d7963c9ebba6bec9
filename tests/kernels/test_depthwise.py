"""The `depthwise` rung: the window and the bands."""

import pytest
import torch

from tests.helpers import (
    DEVICE,
    VIEWS,
    assert_right,
    check,
    check_layer,
    config_with,
    launch_directly,
    layer_case,
    random_case,
    with_data,
)
from triton_conv.autotune import configs
from triton_conv.autotune.rungs.depthwise import CONFIGS, depthwise_config
from triton_conv.kernels.depthwise import bands
from triton_conv.runtime.plan import sketch

WINDOW, BANDS = depthwise_config(8, 128), depthwise_config(2, 64, banded=True)
both_ways = pytest.mark.parametrize("config", [WINDOW, BANDS], ids=["window", "bands"])


def small(**keywords):
    return random_case((2, 2, 7, 9), (4, 1, 3, 2), 1, 1, 1, 2, bias=True, **keywords)


@pytest.mark.awkward
@pytest.mark.parametrize("config", CONFIGS, ids=configs.label)
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_every_config(config, layout):
    C = 36 if DEVICE == "cuda" else 2
    case = random_case((2, C, 13, 37), (C, 1, 3, 4), 1, (2, 1), 1, C, bias=True, layout=layout)
    check(case, "depthwise", config=config)


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(1, 1, 1, 1), (1, 1, 1, 1)], id="one element"),
        pytest.param([(2, 3, 9, 7), (6, 1, 3, 2), (2, 3), (1, 3), (2, 1), 3], id="every option"),
        pytest.param([(1, 2, 2, 2), (2, 1, 2, 1), 1, 4, 1, 2], id="windows wholly in the padding"),
        pytest.param([(1, 2, 6, 5), (2, 1, 4, 2), 1, "same", 1, 2], id="more padding at the end"),
        pytest.param([(1, 1, 5, 6), (2, 1, 1, 3), (10**9, 1), 0, (10**9, 1)], id="huge steps"),
    ],
)
def test_shapes_that_fit_no_tile(arguments):
    check(random_case(*arguments, bias=True), "depthwise")


@pytest.mark.quick
@both_ways
@pytest.mark.parametrize(
    "number_format",
    [
        {"precision": "tf32"},
        {"dtype": torch.float16},
        pytest.param({"dtype": torch.bfloat16}, marks=pytest.mark.gpu),
    ],
    ids=["tf32", "fp16", "bf16"],
)
def test_number_formats(config, number_format):
    check(small(**number_format), "depthwise", config=config)


@pytest.mark.awkward
@both_ways
@pytest.mark.parametrize("view", VIEWS)
def test_views_in_every_argument(config, view):
    case, make = small(), VIEWS[view]
    case = with_data(case, x=make(case.x), w=make(case.w), bias=make(case.bias))
    out = None if view in ("expanded", "negated") else make(case.poisoned_output())
    assert_right(case.convolve(kernel="depthwise", config=config, out=out), case)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_inf_and_nan_stay_within_their_reach(config, dtype, value):
    case = small(dtype=dtype)
    case.x[1, 1, 3, 4] = value
    assert check(case, "depthwise", config=config).isfinite().logical_not().sum() == 2 * 3 * 2


def test_each_plane_has_its_own_range_and_needs_no_second_try(monkeypatch):
    marks = []
    monkeypatch.setattr(bands, "recompute", lambda *arguments: marks.append(arguments[-1].marks))
    case = with_data(small(), bias=None)
    case.x.mul_(case.x.new_tensor([[1e-20, 1e20], [1e30, 0]])[:, :, None, None])
    case.w[::2] *= 1e-10
    assert_right(launch_directly(case, "depthwise", BANDS), case)
    assert not marks[0].any()


@pytest.mark.awkward
def test_the_widest_band_and_a_plane_of_several_blocks():
    case = random_case((1, 1, 66, 40), (1, 1, 2, 33), 1, (0, 16))
    case.x[0, 0, -1, -1] = 1e6  # in the last block; beside the first block's peak it overflows fp16
    check(case, "depthwise", config=BANDS)


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([(1, 4, 5, 5), (4, 2, 3, 3), 1, 0, 1, 2], None, "one input channel a group, not 2"),
        ([(1, 1, 200, 1), (1, 1, 129, 1)], None, "up to 128 rows"),
        ([(1, 1, 5, 5), (1, 1, 3, 3), 2], BANDS, "no stride"),
        ([(1, 1, 1, 40), (1, 1, 1, 34)], BANDS, "at most 33 columns"),
    ],
)
def test_refusals(arguments, config, message):
    with pytest.raises(ValueError, match=message):
        random_case(*arguments).convolve(kernel="depthwise", config=config)


def test_auto_takes_it_without_a_cost_model_and_prepare_keeps_the_bits():
    case = random_case((2, 64, 4, 4), (64, 1, 3, 3), 1, 1, 1, 64)
    assert sketch(case.problem, None).rung.name == "depthwise"
    assert torch.equal(case.prepared(kernel="depthwise")(), check(case, "depthwise"))
    assert torch.equal(case.prepared()(), check(case, "auto"))


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 3, 11, 6), (6, 1, 3, 2), 1, 1, 1, 3], id="a short last strip"),
        pytest.param([(2, 2, 9, 9), (2, 1, 3, 3), 2, 1, (1, 2), 2], id="stride and dilation"),
        pytest.param([(1, 1, 10, 9), (1, 1, 9, 8), 1, 1], id="the filter's columns in turn"),
        pytest.param([(1, 1, 27, 3), (1, 1, 25, 2), 1, 1], id="its rows in two pieces"),
        pytest.param([(1, 1, 30, 3), (1, 1, 3, 2), 1, 2, (13, 1)], id="dilated pieces"),
    ],
)
def test_gradients(arguments, layout):
    check_layer(layer_case(*arguments, layout=layout), "depthwise")


def test_a_short_last_piece_of_the_filter_does_not_spread_an_inf():
    case = random_case((1, 1, 28, 2), (1, 1, 25, 1))
    case.x[0, 0, 25, 0] = torch.inf  # just below the first output's window
    assert check(case, "depthwise", config=WINDOW).isinf().sum() == 3


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_very_large_filter(config, dtype):
    case = layer_case((3, 5, 56, 70), (5, 1, 31, 31), 1, 15, 1, 5, dtype=dtype)
    check_layer(case, "depthwise", config=config)


@pytest.mark.awkward
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 5, 4), (3, 2, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((1, 2, 7), (2, 1, 5), {"stride": 3, "dilation": 2, "output_padding": 0}),
        ((1, 2, 2, 3, 3), (2, 1, 3, 2, 3), {"stride": (2, 3, 2), "output_padding": 0}),
    ],
    ids=["image", "dilated signal", "volume"],
)
def test_a_transposed_layer_stores_its_phases_in_place(x, w, options, layout, plans_run):
    case = random_case(x, w, groups=x[1], bias=True, layout=layout, **options)
    case.x[0, 0, 1], case.w[1, 0, 0] = torch.inf, torch.inf  # a zero times either would show
    check(case, "depthwise", config=config_with("depthwise", BANDED=False))
    assert plans_run[0].program.launches[-1].kernel.__name__ == "transposed_window_kernel"
