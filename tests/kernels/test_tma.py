"""What is particular to `tma`: boxes, the persistent grid, split-K, and folded rows."""

import pytest
import torch

import triton_conv as tc
from tests.helpers import (
    FORMATS,
    VIEWS,
    assert_right,
    auto_takes,
    check,
    check_layer,
    every_format,
    launch_directly,
    layer_case,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune import configs, gpus
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rung import gemm_config
from triton_conv.autotune.rungs.tma import tma_config
from triton_conv.core.problem import describe
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.weights import folded
from triton_conv.kernels.tensor_core.launch import chunk_size
from triton_conv.kernels.tma.tiling import choose_box
from triton_conv.lowering.forward import plain_of, plain_weight
from triton_conv.runtime.plan import sketch
from triton_conv.runtime.program import Descriptor, leaves


def launched(plan):
    return [it.kernel.__name__ for it in plan.program.launches]


LAYERS = {
    "several images a box": (((5, 16, 3, 4), (40, 16, 2, 2)), {"padding": 1}),
    "groups and dilation": (((1, 64, 7, 9), (80, 32, 2, 2)), {"groups": 2, "dilation": (2, 3)}),
    "a signal": (((2, 48, 70), (70, 48, 2)), {"padding": 2}),
    "a volume": (((1, 16, 4, 5, 3), (40, 16, 2, 1, 2)), {"padding": 1, "stride": (2, 1, 1)}),
    "transposed": (((1, 16, 4, 5), (16, 6, 3, 4)), {"stride": 2, "output_padding": 1}),
}


@pytest.mark.awkward
@every_format
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.quick] * (it == "a volume")) for it in LAYERS]
)
def test_layers(name, number_format):
    shapes, options = LAYERS[name]
    case = random_case(*shapes, bias=True, **options, **number_format)
    case.x.mul_(2 ** torch.randint_like(case.x[:, :1], 3))  # so that a wrong scale shows
    check(case, "tma", config=tma_config(64, 64, 64, warps=4, stages=3))


@pytest.mark.gpu
@pytest.mark.parametrize("config", RUNGS["tma"].space.configs, ids=configs.label)
@pytest.mark.parametrize("number_format", ["fp32", "tf32", "fp16"])
def test_every_config_on_more_tiles_than_programs(config, number_format):
    shapes = (9, 128, 61, 67), (136, 128, 3, 3)
    case = random_case(*shapes, padding=1, bias=True, **FORMATS[number_format])
    if reason := RUNGS["tma"].space.cannot_implement(config, case.problem):
        pytest.skip(reason)
    check(case, "tma", config=config)


@pytest.mark.awkward
@every_format
def test_split_k_is_right_and_repeats_its_bits(number_format, plans_run):
    case = random_case((2, 32, 4, 5), (40, 32, 3, 1), padding=1, bias=True, **number_format)
    config = tma_config(64, 64, 16, warps=4, stages=3, SHARES=3)
    assert torch.equal(check(case, "tma", config=config), check(case, "tma", config=config))
    assert "reduce_kernel" in launched(plans_run[0])


@pytest.mark.awkward
@pytest.mark.parametrize("view", ["offset", "sliced"])
def test_operands_that_the_copy_engine_cannot_read_where_they_lie(view):
    case = random_case((1, 16, 5, 6), (40, 16, 2, 2), **FORMATS["fp16"])
    x, w = (VIEWS[view](it.movedim(1, -1)).movedim(-1, 1) for it in (case.x, case.w))
    check(with_data(case, x=x, w=w), "tma")


@pytest.mark.awkward
def test_an_image_that_starts_at_an_odd_offset_in_its_batch():
    case = random_case((2, 16, 4, 4), (40, 16, 1, 1), workspace_bytes=600, **FORMATS["fp16"])
    spaced = case.x.new_empty(2, 257)[:, :256].view(2, 4, 4, 16).movedim(-1, 1).copy_(case.x)
    assert_right(run_planned(with_data(case, x=spaced), "tma"), case)


def test_split_k_stays_within_the_workspace():
    problem = describe((64, 192, 6, 6), (32, 192, 1, 1), workspace_bytes=2**21)
    plan = sketch(problem, None, "tma", tma_config(64, 64, 64, warps=4, stages=3, SHARES=3))
    assert plan.program.workspace_bytes <= problem.workspace_bytes


def test_a_16_bit_channels_last_layer_is_one_launch_that_follows_its_tensors(plans_run):
    shapes = (1, 16, 5, 6), (40, 16, 2, 2)
    cases = [random_case(*shapes, seed=seed, **FORMATS["fp16"]) for seed in range(2)]
    for case in cases * 2:  # the second call at an address takes the descriptors that were kept
        check(case, "tma")
    assert {plan.launches for plan in plans_run} == {1}


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("K", [40, 12], ids=["plain", "folded"])
def test_a_huge_value_and_a_pixel_of_zeros_spoil_nothing(K, precision):
    case = random_case((1, 16, 8, 8), (K, 16, 2, 2), precision=precision)
    case.x[0, 1, 5, 5], case.x[0, :, 1, 2] = 1e20, 0
    assert not case.reference().inaccurate(check(case, "tma", config=WIDE["tma"]), 1e-2).any()


@pytest.mark.awkward
@pytest.mark.parametrize("number_format", ["fp32", "fp16"])
def test_a_transposed_layer_skips_the_zeros_of_its_short_phases(number_format):
    """Here they are ones, so a result that is right did not multiply by them."""
    case = random_case(
        (1, 16, 3, 4), (16, 64, 3, 5), (2, 3), 1, output_padding=0,
        **FORMATS[number_format] | {"layout": "channels_last"},
    )  # fmt: skip
    plain, _ = plain_of(case.problem)
    w = plain_weight(case.w, case.problem)
    assert (w == 0).sum() == 16 * 64 * (4 * 6 - 3 * 5)
    y, config = case.poisoned_output(), tma_config(64, 64, 64, warps=4, stages=3)
    RUNGS["tma"].launch(case.x, w.masked_fill(w == 0, 1), Output(y), plain, config)
    assert_right(y, case)


@pytest.mark.awkward
@pytest.mark.parametrize("size", [(2, 3), (1, 1)], ids=["2x3", "1x1"])
def test_a_transposed_layers_weight_is_read_where_it_lies_and_tma_stores_the_tiles(size, plans_run):
    options = {"dilation": (2, 1), "output_padding": 0, "bias": True}
    check(random_case((3, 32, 5, 6), (32, 128, *size), **options, **FORMATS["fp16"]), "tma")
    (launch,) = plans_run[0].program.launches
    assert len([*leaves(launch.args, Descriptor)]) == 3


@pytest.mark.awkward
def test_an_output_that_the_copy_engine_cannot_write_where_it_lies():
    case = random_case((1, 16, 5, 5), (64, 16, 2, 2), **FORMATS["fp16"])
    for _ in range(2):
        out = VIEWS["offset"](case.poisoned_output().movedim(1, -1)).movedim(-1, 1)
        assert_right(case.convolve("tma", out=out), case)


def test_a_prepared_layer_with_a_stride_takes_any_width():
    even, odd = (random_case((1, 16, 4, W), (8, 16, 2, 2), 2, **FORMATS["fp16"]) for W in (6, 7))
    with auto_takes("tma"):
        layer = tc.prepare(odd.w, even.x.shape, stride=2)
    assert_right(layer(odd.x), odd)


@pytest.mark.awkward
def test_a_stride_along_the_row():
    options = {"stride": 3, "padding": 2, "groups": 2}
    check(random_case((2, 32, 5, 12), (24, 16, 2, 4), **options, **FORMATS["fp16"]), "tma")


@pytest.mark.awkward
@every_format
@pytest.mark.parametrize(("height", "skips_rows"), [(48, True), (47, False)])
def test_a_stride_down_an_image(height, skips_rows, number_format):
    shapes, options = ((1, 16, height, 4), (40, 16, 3, 1)), {"stride": (3, 1), "padding": (2, 0)}
    case = random_case(*shapes, dilation=2, **options, **number_format)
    check(case, "tma", config=WIDE["tma"])
    assert (choose_box(case.problem, WIDE["tma"])[1] > 1) == skips_rows


def test_gradients():
    check_layer(layer_case((1, 16, 5, 4), (16, 16, 1, 2), padding=1), "tma")


@pytest.mark.parametrize(
    ("problem", "gpu", "reason"),
    [
        (describe((1, 16, 9, 9), (8, 16, 3, 3), 2), "H100", "only if it divides the row"),
        (describe((1, 16, 8, 8), (8, 16, 3, 3), 2), "H100", "only on 16-bit channels-last"),
        (describe((1, 3, 9, 9), (8, 3, 3, 3)), "H100", "more than 8 input channels"),
        (describe((1, 24, 9, 9), (8, 24, 3, 3), dtype=torch.float16), "H100", "multiples of 16"),
        (describe((1, 16, 9, 9), (8, 16, 3, 3)), "A100", "Hopper or later"),
    ],
)
def test_refusals_name_the_cause_and_auto_takes_another_rung(problem, gpu, reason):
    with pytest.raises(ValueError, match=reason):
        sketch(problem, gpus.KNOWN[gpu], "tma")
    assert sketch(problem, gpus.KNOWN[gpu]).rung.name != "tma"


def test_a_box_takes_several_small_images_and_wastes_nothing():
    problem = describe((256, 64, 7, 7), (64, 64, 3, 3), padding=1, layout="channels_last")
    assert choose_box(problem, tma_config(256, 64, 64, warps=4)) == (256, 1, 1)


FOLDED = {
    "an image": (((2, 16, 9, 5), (12, 16, 3, 2)), {"padding": 1}),
    "a volume in groups": (((1, 64, 5, 2, 3), (40, 32, 2, 1, 1)), {"groups": 2}),
    "transposed": (((1, 16, 2, 4, 3), (16, 20, 1, 2, 1)), {"output_padding": 0}),
}
WIDE = {
    "tma": tma_config(64, 64, 32, warps=4, stages=3),
    "tensor_core": gemm_config(64, 64, 32, warps=4, stages=3),
}


@pytest.mark.awkward
@pytest.mark.parametrize("number_format", ["fp32", "fp16"])
@pytest.mark.parametrize("kernel", WIDE)
@pytest.mark.parametrize("name", FOLDED)
def test_a_narrow_layer_fills_a_wide_tile_with_more_rows(name, kernel, number_format, plans_run):
    shapes, options = FOLDED[name]
    case = random_case(*shapes, bias=True, **options, **FORMATS[number_format])
    check(case, kernel, config=WIDE[kernel])
    core = plans_run[0].core
    assert folded(core, WIDE[kernel]).K >= 3 * core.K


@pytest.mark.awkward
def test_a_weight_that_could_be_read_flipped_is_folded_too(plans_run):
    case = random_case((1, 16, 4, 3), (16, 64, 3, 2), output_padding=0, **FORMATS["fp16"])
    check(case, "tma", config=tma_config(64, 128, 32, warps=4, stages=3))
    assert launched(plans_run[0]) == ["spread_kernel", "persistent_kernel", "recompute_kernel"]


DEEP, LARGE = tma_config(64, 64, 64, warps=4, stages=6), tma_config(256, 128, 64, warps=8, stages=4)
TRANSPOSED = {"output_padding": 0}
WITH_MARKS = {
    "two folded rows": ((2, 32, 18, 17), (64, 32, 3, 2), {"padding": 1}, LARGE),
    "four folded rows": ((2, 16, 9, 5), (16, 16, 2, 2), {}, DEEP),
    "a cropped input": ((1, 16, 20, 4), (16, 32, 3, 1), {"padding": (3, 0), **TRANSPOSED}, DEEP),
    "all phases in a tile": ((2, 16, 4, 5), (16, 8, 2, 2), {"stride": 2, **TRANSPOSED}, DEEP),
    "tiles across phases": ((1, 16, 4, 5), (16, 96, 3, 2), {"stride": (3, 2), **TRANSPOSED}, DEEP),
    "merged groups": ((1, 32, 5, 6), (128, 4, 2, 2), {"groups": 8}, DEEP),
}


@pytest.mark.awkward
@pytest.mark.parametrize("name", WITH_MARKS)
def test_the_persistent_kernel_makes_marks_where_tma_stores_the_tiles(name, plans_run):
    *shapes, options, config = WITH_MARKS[name]
    case = random_case(*shapes, bias=True, **options, **FORMATS["fp16"]).with_epilogue("relu", True)
    before = check(case, "tma", config=config)
    assert launched(plans_run[0])[-2:] == ["persistent_kernel", "recompute_kernel"]

    case.x[-1, 1, 3, 2] = torch.inf
    after = check(case, "tma", config=config)
    assert after.isinf().any() and after[:-1].equal(before[:-1])


@pytest.mark.awkward
def test_folded_rows_in_bands():
    case = random_case((1, 16, 23, 6), (16, 16, 2, 1), padding=(2, 0), workspace_bytes=4000)
    assert chunk_size(folded(case.problem, WIDE["tma"]), WIDE["tma"]) == (0, 2)
    assert_right(launch_directly(case, "tma", WIDE["tma"]), case)


@pytest.mark.parametrize("number_format", ["fp32", "fp16"])
def test_an_inf_under_a_folded_rows_zeros_stays_in_its_windows(number_format):
    case = random_case((1, 16, 5, 3), (1, 16, 2, 1), padding=(1, 0), **FORMATS[number_format])
    case.x[0, 1, 2, 1] = torch.inf
    assert check(case, "tma", config=WIDE["tma"]).isinf().sum() == 2
