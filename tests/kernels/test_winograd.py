"""What is particular to `winograd`: its transforms, its tiles and chunks, and its guard."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import triton_conv as tc
from tests.helpers import (
    DEVICE,
    VIEWS,
    assert_right,
    auto_takes,
    check,
    forbid_recomputation,
    layer_case,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune import configs
from triton_conv.autotune.gpus import KNOWN
from triton_conv.autotune.rungs import winograd
from triton_conv.bench.case import Case
from triton_conv.bench.data import KINDS
from triton_conv.core.geometry import Padding
from triton_conv.core.problem import describe
from triton_conv.kernels.winograd import tiling, transforms
from triton_conv.runtime.plan import sketch

VAE = describe((2, 512, 128, 128), (512, 512, 3, 3), padding=1)
UNET = describe((2, 1280, 32, 32), (1280, 1280, 3, 3), padding=1)
# The small layer's second plane of outputs is two columns wide.
TWIN = describe((2, 48, 6, 34), (1, 48, 3, 3), padding=1)
FULL = describe((4, 192, 70, 66), (160, 192, 3, 3), padding=1)


@triton.jit
def matrix_kernel(matrix_ptr, TRANSFORM: tl.constexpr, LENGTH: tl.constexpr):
    """A transform's matrix is what it makes of the identity."""
    column, identity = tl.arange(0, 8), ()
    for i in tl.static_range(LENGTH):
        identity += ((column == i).to(tl.float32),)
    rows = TRANSFORM(identity)
    for i in tl.static_range(len(rows)):
        tl.store(matrix_ptr + i * LENGTH + column, rows[i], mask=column < LENGTH)


def matrix_of(transform, rows, columns):
    matrix = torch.empty(rows, columns, device=DEVICE)
    matrix_kernel[(1,)](matrix, transform, columns)
    return matrix.cpu().double()


@pytest.mark.quick
def test_the_transforms_are_those_of_the_points():
    points = torch.tensor([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2], dtype=torch.float64)
    BT = matrix_of(transforms.input_transform, 6, 6)
    G = matrix_of(transforms.weight_transform, 6, 3)
    AT = matrix_of(transforms.output_transform, 4, 6)
    assert torch.equal(AT[:, :5], points ** torch.arange(4)[:, None])
    assert AT[:, 5].tolist() == [0, 0, 0, 1]
    # Row j of B^T is the polynomial whose roots are all the other points.
    values = BT @ points ** torch.arange(6)[:, None]
    assert torch.equal(values != 0, torch.eye(6, 5, dtype=torch.bool))

    # Output i takes tap r times input i + r, and nothing else. Only G is rounded.
    definition = torch.eye(6, dtype=torch.float64).unfold(0, 3, 1).transpose(1, 2)
    terms = torch.einsum("ij,jr,jd->ird", AT, G, BT)
    torch.testing.assert_close(terms, definition, rtol=0, atol=2e-7)
    # The weight's scale is found before its transform, which must not take it past fp16's limit.
    assert G.abs().sum(1).max() ** 2 * 2**15 < torch.finfo(torch.float16).max


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["gaussian", "relu"])
def test_the_error_is_half_of_the_contracts(kind, monkeypatch):
    forbid_recomputation(monkeypatch)
    case = random_case((1, 192, 16, 16), (4, 192, 3, 3), padding=1)
    KINDS[kind](case)
    assert case.reference().error(check(case, "winograd")) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [VAE, UNET], ids=["vae-512", "unet-1280"])
def test_large_layers_have_room_to_spare_and_auto_keeps_their_result(problem):
    case = Case.random(problem, DEVICE, bias=True)
    y = check(case, "winograd")
    assert case.reference().error(y) < 1.2e-6
    with auto_takes("winograd"):
        assert torch.equal(case.convolve(), y)


@pytest.mark.gpu
@pytest.mark.parametrize("config", winograd.CONFIGS, ids=configs.label)
def test_every_config(config):
    case = random_case((3, 300, 27, 30), (136, 300, 3, 3), padding=1, bias=True)
    check(case, "winograd", config=config)


@pytest.mark.awkward
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 5, 11, 13), (3, 5, 3, 3)], id="ragged tiles", marks=pytest.mark.quick),
        pytest.param([(1, 70, 5, 6), (2, 70, 3, 3), 1, 1], id="a ragged run"),
        pytest.param([(1, 17, 4, 4), (33, 17, 3, 3), 1, 1], id="two blocks of filters"),
        pytest.param([(3, 2, 18, 21), (1, 2, 3, 3), 1, 1], id="two blocks of tiles"),
        pytest.param([(2, 5, 3, 3), (3, 5, 3, 3)], id="one output"),
        pytest.param([(2, 5, 1, 1), (3, 5, 3, 3), 1, 1], id="one input"),
        pytest.param([(1, 5, 6, 7), (3, 5, 3, 3), 1, (7, 2)], id="tiles in the padding"),
        pytest.param([(1, 5, 6, 7), (3, 5, 3, 3), 1, Padding((2, 0), (0, 1))], id="uneven padding"),
        pytest.param([(1, 3, 3, 6, 7), (2, 3, 2, 3, 3)], id="a volume"),
    ],
)
def test_shapes(arguments, monkeypatch):
    forbid_recomputation(monkeypatch)
    check(random_case(*arguments, bias=True), "winograd")


def small_case(**keywords):
    return random_case((2, 5, 11, 13), (3, 5, 3, 3), bias=True, **keywords)


@pytest.mark.awkward
@pytest.mark.parametrize("view", ["channels_last", "sliced", "transposed"])
def test_any_strides(view):
    case, strided = small_case(), VIEWS[view]
    y = strided(case.poisoned_output())
    with_data(case, x=strided(case.x), w=strided(case.w)).convolve("winograd", out=y)
    assert torch.equal(y, check(case, "winograd"))


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["winograd", "auto"])
def test_in_chunks(kernel, plans_run):
    case, config = small_case(), winograd.SMALL
    limit = tiling.lasting_bytes(case.problem, config) + 7 * tiling.tile_bytes(case.problem, config)
    small = dataclasses.replace(case.problem, workspace_bytes=limit)
    assert tiling.tile_chunks(small, config) == [range(6), range(6, 12), range(12, 18)]
    with auto_takes("winograd"):
        y = run_planned(with_data(case, problem=small), kernel)
    assert plans_run[0].rung is winograd.RUNG
    assert_right(y, case)
    if DEVICE == "cuda":  # the interpreter's products round differently in each row of a block
        assert torch.equal(y, check(case, "winograd", config=config))


def test_a_residual_and_an_activation():
    case = small_case()
    residual = torch.randn(case.problem.output_shape, device=DEVICE)
    y = case.convolve("winograd", residual=residual, activation="relu")
    torch.testing.assert_close(y, (check(case, "winograd") + residual).relu())


def test_a_prepared_layer_does_not_transform_its_weight_again(plans_run):
    case = small_case()
    layer = tc.prepare(case.w, (1, 5, 40, 40), case.bias, kernel="winograd")
    assert torch.equal(layer(case.x), check(case, "winograd"))
    assert [plan.launches for plan in plans_run] == [4, 5]


@pytest.mark.awkward
def test_it_serves_the_inputs_gradient(plans_run):
    case = layer_case((2, 5, 9, 10), (3, 5, 3, 3), 1, (1, 0))
    assert_right(case.convolve("winograd"), case)
    assert [plan.rung.name for plan in plans_run[:2]] == ["winograd"] * 2
    assert plans_run[2].rung is winograd.RUNG.wgrad


@pytest.mark.parametrize(("x", "w"), [(1e-30, 1e30), (1e25, 1e-25), (1e-15, 1e-15)])
def test_each_image_and_each_filter_has_its_own_scale(x, w, monkeypatch):
    forbid_recomputation(monkeypatch)
    case = small_case()
    case.x[0] *= x
    case.w[0] *= w
    check(with_data(case, bias=None), "winograd")


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("operand", "value"), [("x", torch.inf), ("x", torch.nan), ("x", 3e38), ("w", -torch.inf)]
)
def test_inf_and_nan_stay_where_a_direct_sum_puts_them(operand, value):
    case = random_case((2, 2, 6, 9), (2, 2, 3, 3), padding=1, bias=True)
    case.w.clamp_(-1, 1)
    getattr(case, operand)[1, 1, 2, 2] = value
    check(case, "winograd")


@pytest.mark.parametrize(
    ("weight", "options", "reason"),
    [
        ((4, 4, 3, 2), {}, "only 3x3 filters, not 3x2"),
        ((4, 4, 3, 3), {"stride": (1, 2)}, "stride=1x2"),
        ((4, 4, 3, 3), {"dilation": 2}, "dilation=2x2"),
        ((64, 32, 3, 3), {"groups": 2}, "groups=2"),
        ((4, 4, 3, 3), {"dtype": torch.float16}, "dtype"),
        ((4, 4, 3, 3), {"workspace_bytes": 10_000}, "TRITON_CONV_WORKSPACE_MB"),
    ],
)
def test_refusals(weight, options, reason):
    problem = describe((1, weight[1] * options.get("groups", 1), 9, 9), weight, **options)
    with pytest.raises(ValueError, match=reason):
        sketch(problem, KNOWN["H100"], "winograd")


def test_auto_takes_it_only_for_many_channels():
    narrow = describe((32, 64, 56, 56), (64, 64, 3, 3), padding=1)
    taken = [sketch(it, KNOWN["H100"]).rung is winograd.RUNG for it in (VAE, UNET, narrow)]
    assert taken == [True, True, False]


@pytest.fixture(params=[TWIN, pytest.param(FULL, marks=pytest.mark.gpu)], ids=["twin", "full"])
def guarded(request):
    with auto_takes("winograd"):
        yield Case.random(request.param, DEVICE)


@pytest.mark.parametrize("kind", ["mask", "counts", "offset"])
def test_under_auto_zeros_and_small_integers_are_exact(guarded, kind):
    KINDS[kind](guarded)
    assert torch.equal(guarded.convolve().double(), guarded.reference().exact)


def test_under_auto_one_window_of_zeros_gives_zero_and_the_rest_keeps_its_bits(guarded):
    guarded.x[0, :, 2:5, 31:34] = 0
    y, named = guarded.convolve(), guarded.convolve("winograd")
    assert not y[0, :, 3, 32].any() and named[0, :, 3, 32].any()
    assert torch.equal(y[-1, :, -1], named[-1, :, -1])


@pytest.mark.awkward
@pytest.mark.parametrize("value", [300, 1e4, pytest.param(1e12, marks=pytest.mark.quick)])
def test_under_auto_a_hot_pixel_spoils_nothing_out_of_its_reach(guarded, value):
    guarded.x[1, 0, 2, 1] = value
    assert not guarded.reference().inaccurate(guarded.convolve(), 1e-4).any()


def test_under_auto_a_nan_does_not_hide_the_zeros_of_its_plane():
    case = random_case((1, 1, 24, 32), (1, 1, 3, 3), padding=1)
    case.x[0, 0, 0, 0], case.x[0, 0, 20:23, 5:8] = torch.nan, 0
    with auto_takes("winograd"):
        y = case.convolve()
    assert_right(y, case)
    assert y[0, 0, 21, 6] == 0


@pytest.mark.awkward
@pytest.mark.parametrize("kind", ["relu", "photo"])
def test_under_auto_ordinary_data_keeps_the_transforms_result(guarded, kind):
    KINDS[kind](guarded)
    assert torch.equal(guarded.convolve(), guarded.convolve("winograd"))
