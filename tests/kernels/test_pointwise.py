"""What is particular to `pointwise`: one pass in any layout, and TF32 halves made in registers."""

import pytest
import torch

from tests.helpers import check, random_case
from triton_conv.autotune import configs
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs.pointwise import pointwise_config
from triton_conv.core.problem import cdiv

FORMATS = [
    pytest.param({}, id="fp32"),
    pytest.param({"precision": "tf32"}, id="tf32"),
    pytest.param({"dtype": torch.float16}, id="fp16"),
    pytest.param({"dtype": torch.bfloat16}, id="bf16", marks=pytest.mark.gpu),
]
PACKED, RAW = (pointwise_config(64, 64, 32, warps=4, stages=3, packed=it) for it in (True, False))


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize(
    ("size", "layout"),
    [((4, 6), "nchw"), ((5, 7), "nchw"), ((5, 7), "channels_last"), ((2, 3, 4), "nchw")],
    ids=["runs of pixels", "an odd size", "channels-last", "a volume"],
)
def test_a_1x1_layer_needs_no_workspace_but_its_marks(size, layout, number_format, plans_run):
    shapes = (3, 40, *size), (70, 40, *[1] * len(size))
    check(random_case(*shapes, bias=True, layout=layout, **number_format), "pointwise", config=RAW)
    plan = plans_run[0]
    marks = 2 * plan.problem.pixels  # for two blocks of channels, which only fp32 tensors need
    expected = (2, cdiv(marks, 8) * 8) if plan.problem.dtype == torch.float32 else (1, 0)
    assert (plan.launches, plan.program.workspace_bytes) == expected


@pytest.mark.awkward
@pytest.mark.parametrize("number_format", FORMATS[:3])
@pytest.mark.parametrize("config", [PACKED, RAW], ids=["packed", "raw"])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((1, 3, 5, 6, 4), (9, 3, 3, 2, 3)), {"padding": 1, "stride": (1, 2, 1)}),
        (((2, 64, 13), (10, 32, 2)), {"groups": 2, "dilation": 3}),
    ],
    ids=["few channels", "groups"],
)
def test_other_filters(shapes, options, config, number_format):
    check(random_case(*shapes, bias=True, **options, **number_format), "pointwise", config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", RUNGS["pointwise"].space.configs, ids=configs.label)
@pytest.mark.parametrize("number_format", FORMATS[1:3])
def test_every_config_in_one_part(config, number_format):
    case = random_case((3, 576, 10, 14), (136, 576, 1, 1), bias=True, **number_format)
    check(case, "pointwise", config=config)


@pytest.mark.awkward
def test_split_k_is_right_and_repeats_its_bits(plans_run):
    case = random_case((2, 16, 4, 5), (9, 16, 3, 3), padding=1, bias=True)
    config = pointwise_config(64, 64, 16, warps=4, stages=3, packed=False, SHARES=4)
    first, second = (check(case, "pointwise", config=config) for _ in range(2))
    assert torch.equal(first, second) and plans_run[0].program.launches[0].grid[1] == 3


def test_channels_of_any_magnitude_need_no_scale():
    case = random_case((1, 32, 6, 6), (8, 32, 1, 1))
    sizes = torch.logspace(-25, 25, 32, device=case.x.device)[:, None, None]
    case.x.mul_(sizes), case.w.div_(sizes)
    assert case.reference().error(check(case, "pointwise")) < 5e-7


def test_tf32_operands_are_rounded_and_not_cut():
    case = random_case((1, 64, 8, 8), (8, 64, 1, 1), precision="tf32")
    case.x.abs_(), case.w.abs_()
    shrinkage = 1 - (check(case, "pointwise") / case.reference().exact).mean()
    assert abs(shrinkage) < 1e-4  # cutting both operands would give 7e-4
