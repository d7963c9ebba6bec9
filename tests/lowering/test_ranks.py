"""1-D, 3-D and transposed convolutions, and `cudnn_convolution`."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests import sweep
from tests.helpers import DEVICE, assert_right, check, check_layer, forbid_recomputation, layer_case
from triton_conv.autotune.rungs.tma import tma_config
from triton_conv.bench.case import channels_last
from triton_conv.lowering import depth
from triton_conv.lowering.passes import core_of
from triton_conv.tuning import models
from triton_conv.tuning.models import find_convolutions

FUNCTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def operands(name, N=2, **keywords):
    rank = int(name[-2])
    shapes = (N, 4, *(5, 4, 6)[:rank]), (4, 2, *(2, 3, 2)[:rank]), (4,)
    generator = torch.Generator(DEVICE).manual_seed(0)
    return [torch.randn(s, generator=generator, device=DEVICE, **keywords) for s in shapes]


def assert_as_torch(name, x, w, bias, *args, **keywords):
    y = getattr(tc, name)(x, w, bias, *args, **keywords)
    expected = getattr(F, name)(x.double(), w.double(), bias.double(), *args, **keywords)
    torch.testing.assert_close(y, expected.float())
    return y


@pytest.mark.quick
@every_function
def test_positional_order(name):
    options = (3, 1, 2, 2, [1]) if "transpose" in name else (np.int64(3), (1,), 2, 2)
    assert_as_torch(name, *operands(name), *options)


@every_function
def test_no_batch_axis_an_empty_batch_and_out(name):
    x, w, bias = operands(name)
    y = assert_as_torch(name, x[0], w, bias, stride=2, groups=2)
    assert_as_torch(name, x[:0], w, bias, stride=2, groups=2)
    out = torch.full_like(y, torch.nan)
    assert getattr(tc, name)(x[0], w, bias, stride=2, groups=2, out=out) is out
    assert torch.equal(out, y)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", ["conv1d", "conv3d"])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_by_name(name, padding):
    assert_as_torch(name, *operands(name), padding=padding, groups=2)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "1d" not in name])
@pytest.mark.parametrize("which", ["x", "w", "a slice of x"])
def test_channels_last_in_gives_channels_last_out(name, which):
    x, w, bias = operands(name)
    x, w = (x, channels_last(w)) if which == "w" else (channels_last(x), w)
    y = assert_as_torch(name, x[..., 1:] if "slice" in which else x, w, bias, 2, groups=2)
    assert y.movedim(1, -1).is_contiguous()


@every_function
def test_autocast(name):
    x, w, bias = operands(name)
    with torch.autocast(DEVICE, torch.float16):
        y = getattr(tc, name)(x, w.requires_grad_(), bias, groups=2)
        assert getattr(tc, name)(x, w, groups=2, kernel="implicit_gemm").dtype == torch.float32
    assert torch.equal(y, getattr(tc, name)(x.half(), w.half(), bias.half(), groups=2))
    assert torch.autograd.grad(y.sum(), w)[0].dtype == torch.float32


@every_function
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_other_dtypes_are_refused(name, dtype):
    with pytest.raises(TypeError, match=f"input has dtype {dtype}; supported"):
        getattr(tc, name)(*operands(name, dtype=dtype), groups=2)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("conv1d", {"stride": (1, 1)}, "stride must be one integer"),
        ("conv3d", {"padding": (1, 1)}, "padding must be one or three integers"),
        ("conv3d", {"dilation": 3}, "spans 4x7x4 .* only 5x4x6"),
        ("conv_transpose2d", {"output_padding": 1}, "output_padding .* below the stride"),
        ("conv_transpose2d", {"padding": "same"}, "padding takes integers"),
        ("conv_transpose1d", {"padding": 3}, "leaves nothing of an output of 6"),
        ("conv_transpose1d", {"groups": 1}, r"bias must have shape \[2\]"),
        ("conv_transpose1d", {"groups": 3}, "groups=3 must divide"),
    ],
)
def test_wrong_calls(name, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(tc, name)(*operands(name), **{"groups": 2} | keywords)


def test_a_refusal_writes_nothing():
    x, w, bias = operands("conv_transpose1d")
    out = x.new_ones(2, 4, 14)
    with pytest.raises(ValueError, match="does not take groups=2"):
        tc.conv_transpose1d(x, w, bias, 3, groups=2, kernel="tiled", out=out)
    assert out.eq(1).all()


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("size", "R", "stride", "padding", "dilation", "extra"),
    [
        pytest.param(5, 4, 2, 1, 1, 0, id="even phases"),
        pytest.param(5, 3, 2, 1, 1, 1, id="a short phase"),
        pytest.param(5, 2, 4, 0, 1, 3, id="outputs that no tap reaches"),
        pytest.param(5, 3, 4, 1, 6, 5, id="stride and dilation share a factor"),
        pytest.param(9, 2, 1, 3, 1, 0, id="padding beyond the filter"),
        pytest.param(1, 2, 1, 4, 5, 4, id="padding beyond the input"),
        pytest.param(1, 1, 4, 1, 1, 3, id="padding that leaves only the bias"),
    ],
)
def test_phases(size, R, stride, padding, dilation, extra):
    options = stride, padding, dilation, 2
    check_layer(layer_case((2, 4, size), (4, 3, R), *options, output_padding=extra))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_short_phase_does_not_spread_an_inf(dtype):
    case = layer_case(
        (1, 4, 4, 3), (4, 2, 3, 2), 2, 0, 1, 2, output_padding=0, backward=False, dtype=dtype
    )
    case.x[0, 3, 1, 1] = torch.inf
    assert check_layer(case).isinf().sum() == 2 * 3 * 2


def test_an_inf_weight_does_not_meet_the_padding_that_phases_add():
    case = layer_case(
        (1, 2, 3), (2, 2, 4), 2, output_padding=0, backward=False, dtype=torch.float16
    )
    case.w[0, 0, 0] = torch.inf
    assert not check(case, "auto").isnan().any()


@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core"])
def test_finite_phases_are_not_summed_again(kernel, monkeypatch):
    """Or the direct sum would hide a fault that leaves NaN in them."""
    forbid_recomputation(monkeypatch)
    case = layer_case((2, 2, 4, 3), (2, 3, 3, 2), 2, 1, output_padding=1, backward=False)
    check_layer(case, kernel)


@pytest.mark.awkward
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize(("D", "chunks"), [(3, 2), (12, 6)], ids=["images", "layers"])
def test_a_volume_in_chunks(layout, D, chunks, monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    case = layer_case((3, 2, D, 64, 64), (2, 2, 3, 1, 1), (2, 16, 16), (1, 0, 0), layout=layout)
    assert len(depth.chunks(dataclasses.replace(case.problem, workspace_bytes=2**20))) == chunks
    check_layer(case, "implicit_gemm")


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "tma", "pointwise", "depthwise"])
def test_a_volume_is_read_where_it_lies(kernel, plans_run):
    groups, half = 16 if kernel == "depthwise" else 1, {"dtype": torch.float16, "backward": False}
    shapes = (1, 16, 4, 3, 5), (48, 16 // groups, 3, 1, 2)
    case = layer_case(*shapes, 1, (1, 0, 0), 1, groups, layout="channels_last", **half)
    # On a GPU, `tma` would choose split-K for so small a layer, and that takes workspace too.
    check(case, kernel, config=tma_config(64, 64, 64, warps=4) if kernel == "tma" else None)
    assert plans_run[0].program.workspace_bytes <= case.w.nbytes + 256


@pytest.mark.awkward
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_a_strided_transposed_layer_writes_its_output_in_place(layout, plans_run):
    shapes = (2, 3, 9, 10), (3, 5, 4, 8)
    case = layer_case(*shapes, (2, 4), 1, output_padding=0, layout=layout, backward=False)
    check(case, "pointwise")
    assert plans_run[0].program.workspace_bytes <= 3 * case.w.nbytes + 1024


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "implicit_gemm"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "together"), [(3, 2, 2, 2), (7, 6, 5, 2), (16, 8, 1, 8)]
)
def test_phases_that_are_stored_together(taps, stride, dilation, together, kernel):
    options = {"output_padding": 0, "backward": False}
    case = layer_case((2, 4, 6), (4, 3, taps), stride, 1, dilation, 2, **options)
    check(case, kernel)
    assert core_of(case.problem).phases.together == together
    case.x[1, 0, 2] = torch.inf
    assert check(case, kernel).isinf().any()


@pytest.mark.awkward
def test_narrow_groups_are_merged_and_keep_an_inf_to_themselves(plans_run):
    case = layer_case((1, 16, 4, 3), (8, 4, 2, 1), groups=4, dtype=torch.float16, backward=False)
    check(case, "auto")
    case.x[0, 5, 1, 1] = torch.inf
    assert check_layer(case).isinf().sum() == 2 * 2 and plans_run[0].core.groups == 1


def test_a_layer_too_large_for_the_workspace_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    with pytest.raises(ValueError, match="one layer of this volume needs 2560000 bytes"):
        layer_case((1, 1, 1, 400, 400), (1, 1, 1, 1, 1)).on_triton("implicit_gemm")()


@pytest.mark.parametrize("layer", range(16))
def test_random_problems(layer):
    assert sweep.fault(layer * sweep.SEEDS_A_LAYER) is None


@pytest.mark.parametrize("name", FUNCTIONS[:3])
def test_cudnn_convolution_takes_the_padding_first(name):
    x, w, _ = operands(name)
    padding, stride, dilation = ([n] * (x.dim() - 2) for n in (1, 2, 1))
    y = tc.cudnn_convolution(x, w, padding, stride, dilation, 2, False, True, False)
    assert torch.equal(y, getattr(tc, name)(x, w, None, stride, padding, dilation, 2))


@pytest.mark.parametrize(("allow_tf32", "number_format"), [(False, "fp32"), (True, "tf32")])
def test_cudnn_convolution_tunes_once_at_its_precision(allow_tf32, number_format, monkeypatch):
    tuned = []
    monkeypatch.setattr(models, "_tuned", set())
    monkeypatch.setattr(
        models, "tune", lambda run, *a, **_: tuned.extend(find_convolutions(run, *a))
    )
    x, w, _ = operands("conv1d")
    for benchmark, times in ((False, 0), (True, 1), (True, 1)):
        tc.cudnn_convolution(x, w, [0], [1], [1], 2, benchmark, False, allow_tf32)
        assert [problem.number_format for problem, _ in tuned] == [number_format] * times


@pytest.mark.gpu
def test_cudnn_convolution_keeps_its_winners():
    case = layer_case((2, 4, 8, 8), (4, 4, 3, 3), bias=False, backward=False, dtype=torch.float16)
    y = tc.cudnn_convolution(case.x, case.w, [0, 0], [1, 1], [1, 1], 1, True, True, False)
    assert_right(y, case)
    assert tc.explain(case.x, case.w).source == "user's table"


@every_function
def test_tune_finds_the_same_problems_in_torchs_function_and_in_ours(name):
    x, w, bias = operands(name)
    ours, theirs = (
        find_convolutions(functools.partial(getattr(module, name), groups=2), x, w, bias, 2)
        for module in (tc, F)
    )
    # A volume is also tuned as images, for the rungs that take only those.
    assert len(ours) == (2 if x.dim() == 5 else 1) and ours == theirs
