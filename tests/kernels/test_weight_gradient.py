"""The rungs of the weight's gradient, each on its own, with the bias's gradient beside it."""

import pytest
import torch

import triton_conv as tc
from tests.helpers import FORMATS, assert_right, check_layer, every_format, layer_case, random_case
from triton_conv.autotune import configs, gpus
from triton_conv.autotune.registry import AUTO_GRADIENTS, RUNGS
from triton_conv.core.problem import describe
from triton_conv.kernels.common import wgrad as common_wgrad
from triton_conv.kernels.common.wgrad import slice_bytes
from triton_conv.kernels.depthwise import wgrad as depthwise_wgrad
from triton_conv.kernels.pointwise import wgrad as pointwise_wgrad
from triton_conv.kernels.tensor_core import wgrad as tensor_core_wgrad
from triton_conv.lowering.passes import core_of
from triton_conv.runtime.plan import sketch

ANY = "implicit_gemm", "tensor_core", "pointwise"
LAYERS = {
    "ragged tiles": (ANY, (3, 9, 15, 14), (35, 9, 3, 2), {"padding": 1}),
    "1x1": (("pointwise", "tma"), (3, 64, 16, 12), (64, 64, 1, 1), {}),
    "strides": (("tma",), (2, 64, 5, 14), (64, 64, 2, 3), {"stride": 2, "padding": 1}),
    "lines through the batch": (("tma",), (9, 64, 3, 2), (64, 64, 2, 2), {}),
    "lines down a column": (("tma",), (2, 64, 9, 4), (64, 64, 2, 2), {"dilation": (1, 2)}),
    "a strided 1x1": (("tensor_core",), (2, 5, 7, 8), (3, 5, 1, 1), {"stride": (2, 3)}),
    "a volume in narrow groups": ((*ANY, "tma"), (2, 64, 3, 4, 5), (64, 8, 2, 1, 2), {"groups": 8}),
    "a depthwise volume": (
        ("depthwise", "tensor_core"), (2, 3, 4, 5, 6), (6, 1, 2, 2, 3), {"padding": 1, "groups": 3},
    ),
    "a depthwise signal": (("depthwise",), (2, 4, 300), (4, 1, 4), {"padding": 3, "groups": 4}),
}  # fmt: skip


def gradient_case(x, w, **options):
    return random_case(x, w, bias=True, pass_="weight_gradient", **options)


def check(case, kernel, config=None):
    results = case.convolve(kernel, config=config, out=case.poisoned_output())
    assert_right(results, case)
    return results


@pytest.fixture(autouse=True)
def _several_slices(monkeypatch):
    monkeypatch.setattr(common_wgrad, "SHORTEST_SLICE", 32)
    for module in (depthwise_wgrad, pointwise_wgrad, tensor_core_wgrad):
        monkeypatch.setattr(module, "count_sms", lambda device: 6)


@pytest.mark.awkward
@every_format
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        pytest.param(name, kernel, marks=[pytest.mark.quick] * ("narrow" in name))
        for name, (kernels, *_) in LAYERS.items()
        for kernel in kernels
    ],
)
def test_layers(name, kernel, number_format, plans_run):
    _, x, w, options = LAYERS[name]
    check(gradient_case(x, w, **options, **number_format), kernel)
    assert plans_run[0].named and plans_run[0].core.rank == max(len(x) - 2, 2)


@pytest.mark.parametrize("number_format", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("kernel", ["tensor_core", "pointwise", "tma"])
def test_an_inf_beside_the_last_box_stays_within_its_reach(kernel, number_format):
    case = gradient_case((1, 64, 3, 7), (64, 64, 2, 2), **FORMATS[number_format])
    case.x[0, 5, -1, -1] = torch.inf  # one tap reaches a corner
    assert (~check(case, kernel)[0].isfinite()).sum() == 64


@pytest.mark.parametrize("kernel", ["tensor_core", "tma"])
def test_only_the_tiles_of_an_unsafe_channel_are_summed_again(kernel):
    case = gradient_case((1, 64, 4, 4), (128, 64, 1, 1), precision="tf32")
    before = check(case, kernel)[0]
    case.dy[0, 3, 0, 0] = torch.inf
    after = check(case, kernel)[0]
    assert torch.equal(before[64:], after[64:]) and not torch.equal(before[4:64], after[4:64])


def test_an_inf_does_not_hide_the_bits_that_another_tile_lost():
    case = gradient_case((1, 64, 6, 6), (128, 64, 1, 1), precision="tf32")
    case.x[0, 3, 0, 0], case.dy[0, :, 0, 0], case.dy[0, 5, 2, 2] = 1e13, 0, torch.inf
    check(case, "tensor_core")


@pytest.mark.parametrize("kernel", ["tensor_core", "depthwise"])
@pytest.mark.parametrize("megabytes", [2, 30, 40])
def test_a_large_weights_slices_stay_within_the_workspace(kernel, megabytes):
    groups, limit = 512 if kernel == "depthwise" else 1, megabytes * 2**20
    problem = describe(
        (256, 512, 7, 7), (512, 512 // groups, 3, 3), 1, 1, 1, groups,
        workspace_bytes=limit, pass_="weight_gradient",
    )  # fmt: skip
    plan = sketch(problem, gpus.KNOWN["H100"], kernel, bias=True, strict=False)
    assert plan.program.workspace_bytes <= max(limit, slice_bytes(problem) + 4 * 512)


def test_a_single_slice_is_stored_straight_into_a_channels_last_gradient(plans_run):
    case = random_case((1, 64, 4, 4), (64, 64, 2, 2), pass_="weight_gradient", **FORMATS["fp16"])
    check(case, "tma")
    assert plans_run[0].launches == 1


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("transposed", [{}, {"output_padding": 0}], ids=["plain", "transposed"])
def test_both_gradients_share_one_channels_last_copy_of_dy(transposed, bias, plans_run):
    case = layer_case((2, 8, 5, 6), (8, 8, 2, 2), dtype=torch.float16, bias=bias, **transposed)
    results = case.convolve("tensor_core")
    assert_right(results, case)
    assert results[1].is_contiguous()
    copy, of_input, of_weight = plans_run[1:]
    assert copy.target.result.stride(1) == of_input.target.inputs[0].stride(1) == 1
    assert of_weight.target.inputs[0 if transposed else 1].stride(1) == 1


def test_the_biass_gradient_alone():
    case = layer_case((2, 3, 5, 6), (4, 3, 2, 2))
    y = tc.conv2d(case.x, case.w, bias := case.bias.clone().requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(y, bias, case.dy)[0], check_layer(case)[3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rung", "number_format", "config"),
    [
        pytest.param(it.name, name, config, id=f"{it.name} {name} {configs.label(config)}")
        for it in AUTO_GRADIENTS
        for name in ("fp32", "tf32", "fp16")
        for config in (it.space.by_format[name] if it.space.by_format else it.space.configs)
        if it is not RUNGS["fft"].wgrad
    ],
)
def test_every_config(rung, number_format, config):
    groups = 256 if rung.startswith("depthwise") else 1
    options = FORMATS[number_format] | {"padding": 1, "groups": groups}
    shapes = (5, 256, 29, 31), (256, 256 // groups, 3, 3)
    if rung.startswith("polyphase"):  # it takes only a long filter on few channels
        shapes = (2, 2, 90, 170), (2, 2, 35, 67)
        if config.kwargs["BLOCK_LAYERS"] > 1:
            shapes = (1, 1, 40, 30, 33), (2, 1, 19, 5, 4)
    case = gradient_case(*shapes, **options)
    space = next(it.space for it in AUTO_GRADIENTS if it.name == rung)
    if reason := space.cannot_implement(config, core_of(case.problem)):
        pytest.skip(reason)
    first = check(case, rung, config)
    assert all(map(torch.equal, first, case.convolve(rung, config=config)))
