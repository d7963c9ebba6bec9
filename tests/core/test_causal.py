"""`padding="causal"`: all of the filter's reach before each axis, and nothing after it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests.helpers import DEVICE, assert_right, layer_case
from triton_conv.bench import results
from triton_conv.cli import main
from triton_conv.core.problem import describe, from_key

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"  # on a CPU the first needs a C++ compiler
LAYERS = {  # input, weight, stride, dilation, groups; then the zeros, as F.pad takes them
    "1-D": ((2, 2, 9), (3, 2, 4), 1, 2, 1, (6, 0)),
    "filter longer than the signal": ((1, 3, 4), (3, 1, 7), 1, 1, 3, (6, 0)),
    "2-D strided": ((1, 4, 6, 7), (2, 2, 2, 3), (1, 2), (3, 1), 2, (2, 0, 3, 0)),
    "3-D": ((1, 2, 3, 4, 3), (2, 2, 3, 1, 2), 1, 1, 1, (1, 0, 0, 0, 2, 0)),
}


def with_gradients(function, case):
    leaves = [it.clone().requires_grad_() for it in (case.x, case.w, case.bias)]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, case.dy)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_output_and_gradients_are_those_of_a_padded_copy(name, compiled):
    x_shape, w_shape, stride, dilation, groups, zeros = LAYERS[name]
    case = layer_case(x_shape, w_shape, stride, "causal", dilation, groups)
    function = f"conv{case.problem.rank}d"
    convolve = getattr(tc, function)

    def ours(x, w, bias):
        return convolve(x, w, bias, stride, "causal", dilation, groups)

    def theirs(*operands):
        x, w, bias = (it.double() for it in operands)
        return getattr(F, function)(F.pad(x, zeros), w, bias, stride, 0, dilation, groups).float()

    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, dynamic=True, backend=BACKEND)
    found = with_gradients(ours, case)
    torch.testing.assert_close(found, with_gradients(theirs, case))
    assert_right(found, case)


def test_a_later_sample_changes_no_earlier_output():
    x, w = torch.randn(1, 2, 12, device=DEVICE), torch.randn(3, 2, 5, device=DEVICE)
    layer = tc.prepare(w, x.shape, padding="causal", kernel="implicit_gemm")
    before = layer(x)
    x[..., 7] += 1
    changed = (layer(x) != before).any(1)[0]
    assert changed.tolist() == [False] * 7 + [True] * 5


def test_the_key_spells_both_ends():
    problem = describe((1, 1, 9), (1, 1, 4), padding="causal")
    assert "padding=3 padding_end=0" in problem.key and from_key(problem.key) == problem


def test_a_transposed_convolution_refuses_it():
    x = torch.ones(1, 1, 3, device=DEVICE)
    with pytest.raises(TypeError, match="padding takes integers, got 'causal'"):
        tc.conv_transpose1d(x, x, padding="causal")
    with pytest.raises((TypeError, ValueError)):
        tc.nn.ConvTranspose1d(1, 1, 3, padding="causal", device=DEVICE)(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["ours", "handed to torch"])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_a_module(mode, dtype):
    where = {"device": DEVICE, "dtype": dtype}
    layer = tc.nn.Conv2d(2, 3, (2, 3), 1, "causal", (2, 1), padding_mode=mode, **where)
    x = torch.randn(1, 2, 5, 6, **where)
    padded = F.pad(x.double(), (2, 0, 2, 0), mode.replace("zeros", "constant"))
    expected = F.conv2d(padded, layer.weight.double(), layer.bias.double(), dilation=(2, 1))
    torch.testing.assert_close(copy.deepcopy(layer)(x), expected.to(dtype))
    assert "padding=causal" in repr(layer)


def test_revert_leaves_a_causal_layer_alone():
    model = torch.nn.Sequential(tc.nn.Conv1d(1, 1, 3, padding="causal"), tc.nn.Conv1d(1, 1, 3))
    with pytest.warns(UserWarning, match="has causal padding"):
        tc.revert(model)
    assert [type(layer) for layer in model] == [tc.nn.Conv1d, torch.nn.Conv1d]


def test_the_benchmark_takes_it(tmp_path):
    flags = "--input 1x2x6x7 --weight 2x2x2x3 --padding causal --kernel auto"
    baselines = "--baseline=cudnn_benchmark,cudnn_chunked,torch_im2col,torch_fft_best"
    assert main(["bench", *flags.split(), baselines, f"--json={tmp_path}/run.json"]) == 0
    (shape,) = results.load(tmp_path / "run.json").shapes
    rows = [row for row in shape.rows if row.note != "needs a GPU"]
    assert len(rows) >= 3 and all(row.error < 2e-6 for row in rows)


@pytest.mark.parametrize("how", ["call", "prepare", "compile"])
def test_padding_for_each_axis(how):
    torch.manual_seed(0)
    torch.compiler.reset()
    x, w = torch.randn(1, 2, 4, 3, 5, device=DEVICE), torch.randn(3, 2, 2, 3, 2, device=DEVICE)
    options = {"padding": ("causal", 1, (0, 2)), "dilation": (2, 1, 1)}
    layer = functools.partial(tc.conv3d, weight=w, **options)
    layer = tc.prepare(w, x.shape, **options) if how == "prepare" else layer
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if how == "compile" else layer
    padded = F.pad(x.requires_grad_().double(), (0, 2, 1, 1, 2, 0))
    y, expected = layer(x), F.conv3d(padded, w.double(), dilation=(2, 1, 1)).float()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in (y, expected)))


@pytest.mark.parametrize("padding", [(1, (1, 2, 3)), ("same", 1), (1, (0, -1)), ((0, 1.5), 1)])
def test_a_wrong_entry_of_the_padding_is_named(padding):
    x = torch.ones(1, 1, 3, 3, device=DEVICE)
    with pytest.raises((TypeError, ValueError), match="padding"):
        tc.conv2d(x, x, padding=padding)
