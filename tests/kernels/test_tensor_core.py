"""What is particular to `tensor_core`: number formats, scales and chunks."""

import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_right,
    check,
    config_with,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune import configs
from triton_conv.autotune.registry import RUNGS
from triton_conv.kernels.tensor_core import launch

FORMATS = [
    pytest.param({"precision": "tf32"}, id="tf32"),
    pytest.param({"dtype": torch.float16}, id="fp16"),
    pytest.param({"dtype": torch.bfloat16}, id="bf16", marks=pytest.mark.gpu),
]
narrow_and_wide = pytest.mark.parametrize("C", [2, 20], ids=["narrow", "wide"])


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize(
    ("channels", "layout"),
    [(6, "nchw"), (16, "channels_last")],
    ids=["repacked", "read where it lies"],
)
def test_one_part_formats(number_format, channels, layout):
    shapes = (2, channels, 15, 14), (70, channels // 2, 3, 2)
    case = random_case(*shapes, (1, 2), 1, (2, 1), 2, bias=True, layout=layout, **number_format)
    check(case, "tensor_core")


@pytest.mark.gpu
@pytest.mark.parametrize("config", RUNGS["tensor_core"].space.configs, ids=configs.label)
@pytest.mark.parametrize("number_format", FORMATS[:2])
def test_every_config_in_one_part(config, number_format):
    shapes = (2, 33, 34, 41), (34, 33, 3, 3)
    case = random_case(*shapes, (2, 3), (4, 5), bias=True, **number_format)
    check(case, "tensor_core", config=config)


def test_only_tf32_gets_tf32_error():
    errors = []
    for precision in ("fp32", "tf32"):
        case = random_case((1, 8, 12, 12), (4, 8, 3, 3), precision=precision)
        errors.append(case.reference().error(check(case, "tensor_core")))
    assert errors[0] < 3e-7 and 1e-4 < errors[1] < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize("channels", [64, 1024], ids=["summed inside", "summed outside"])
def test_long_one_part_sums_do_not_drift(number_format, channels):
    case = random_case((1, channels, 39, 39), (16, channels, 32, 32), **number_format)
    check(with_data(case, x=case.x.abs() / 8, w=case.w.abs() / 8), "tensor_core")


def test_auto_takes_fp16():
    check(random_case((1, 2, 6, 6), (3, 2, 3, 3), dtype=torch.float16), "auto")


@pytest.mark.skipif(DEVICE == "cuda", reason="describes the interpreter")
def test_bf16_is_refused_in_the_interpreter():
    with pytest.raises(ValueError, match="needs a GPU for dtype torch.bfloat16"):
        random_case((1, 2, 6, 6), (3, 2, 3, 3), dtype=torch.bfloat16).convolve()


@pytest.mark.awkward
def test_a_filter_too_large_for_one_block_finds_its_peak_across_blocks():
    case = random_case((1, 70, 9, 9), (2, 70, 9, 8))
    case.w[1, -1, -1, -1] = (
        1e6  # in the last block; beside the first block's peak it overflows fp16
    )
    check(case, "tensor_core")


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("C", [8, 9, 33], ids=["narrow", "one short run", "a second run"])
def test_runs_of_channels(C, precision):
    shapes = (2, 2 * C, 7, 6), (6, C, 3, 2)
    case = random_case(*shapes, (1, 2), 1, (2, 1), 2, bias=True, precision=precision)
    case.x.mul_(10 ** (3 * torch.randn_like(case.x[:, :1])))  # so that a wrong scale shows
    check(case, "tensor_core")


@narrow_and_wide
@pytest.mark.parametrize("value", [1e12, 3e38])
def test_a_huge_value_spoils_no_output_that_it_does_not_reach(C, value):
    case = random_case((1, C, 12, 12), (4, C, 3, 3))
    case.w.mul_(0.1)
    case.x[0, 1, 5, 5] = value
    y, exact = check(case, "tensor_core"), case.reference().exact.clone()
    y[:, :, 3:6, 3:6] = exact[:, :, 3:6, 3:6] = 0
    assert (y - exact).norm() < 2e-6 * exact.norm()


@narrow_and_wide
def test_values_far_below_the_peak_keep_their_precision(C):
    case = random_case((1, C, 12, 12), (1, C, 3, 3))
    case.x[:, 0] *= 2.0**-24
    case.w[:, 1:] = 0  # so that the result comes from the small channel alone
    check(case, "tensor_core")


@pytest.mark.parametrize(("dtype", "launches"), [(torch.float32, 3), (torch.float16, 1)], ids=str)
def test_launches_of_a_call(dtype, launches, plans_run):
    case = random_case(
        (2, 16, 5, 5), (16, 16, 3, 3), bias=True, dtype=dtype, layout="channels_last"
    )
    check(case, "tensor_core")
    assert [plan.launches for plan in plans_run] == [launches]


@pytest.mark.awkward
def test_bands_of_a_wide_layer_and_an_inf_in_one():
    case = random_case((2, 9, 11, 6), (3, 9, 3, 2), (2, 1), 2, bias=True, workspace_bytes=2500)
    case.x[1, 2, 7, 3] = torch.inf
    assert launch.chunk_size(case.problem, config_with("tensor_core", BLOCK_K=16)) == (0, 2)
    assert_right(run_planned(case, "tensor_core"), case)


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("rows_that_fit", "padding", "chunk"),
    [(23, 1, (2, 5)), (7, 1, (0, 2)), (5, 7, (0, 1))],
    ids=["two images", "bands", "bands that lie in the padding"],
)
def test_in_chunks(rows_that_fit, padding, chunk):
    limit = rows_that_fit * 6 * 4 * 4 + 50
    shapes = (3, 2, 11, 6), (3, 2, 3, 2)
    case = random_case(*shapes, (2, 1), padding, (2, 1), bias=True, workspace_bytes=limit)
    assert launch.chunk_size(case.problem, config_with("tensor_core", BLOCK_K=16)) == chunk
    assert_right(run_planned(case, "tensor_core"), case)


@pytest.mark.gpu
def test_fp16_offsets_past_two_to_the_31():
    x = torch.empty(3, 1, 32768, 32768, device="cuda", dtype=torch.float16).normal_()
    case = with_data(random_case((1, 1, 1, 1), (1, 1, 1, 1), 4096, dtype=x.dtype), x=x)
    assert torch.equal(case.convolve(), case.w * x[:, :, ::4096, ::4096])
