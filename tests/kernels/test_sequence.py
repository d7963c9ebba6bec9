"""Channels-last signals, and the kernels of `depthwise` for a short filter over one."""

import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests.helpers import (
    DEVICE,
    VIEWS,
    assert_right,
    auto_takes,
    check,
    layer_case,
    random_case,
    with_data,
)
from triton_conv.kernels.depthwise.sequence_backward import SLICE_POSITIONS

BOTH = ["sequence_kernel", "sequence_backward_kernel", "add_kernel"]


def launched(plans):
    return [it.kernel.__name__ for plan in plans for it in plan.program.launches]


def signal(N, C, length, dtype=torch.float32):
    """A transposed slice of a projection, with NaN all round it."""
    projection = torch.full((N, length + 2, 2 * C), torch.nan, device=DEVICE, dtype=dtype)
    return projection[:, 1:-1, :C].normal_().mT


def operands(N=2, C=32, length=10, S=4, dtype=torch.float32):
    torch.manual_seed(0)
    w, bias = (torch.randn(it, device=DEVICE, dtype=dtype) for it in ((C, 1, S), (C,)))
    return [it.requires_grad_() for it in (signal(N, C, length, dtype), w, bias)]


def ours(x, w, bias, activation="silu"):
    return tc.conv1d(x, w, bias, padding="causal", groups=len(w), activation=activation)


def torchs(x, w, bias):
    return F.silu(F.conv1d(F.pad(x, (w.shape[2] - 1, 0)), w, bias, groups=len(w)))


def step(layer, given, dy):
    y = layer(*given)
    return y, *torch.autograd.grad(y, given, dy)


def exact_step(given, dy):
    return step(torchs, [it.double() for it in given], dy.double())


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize(
    ("shape", "S", "padding", "dtype"),
    [
        ((2, 36, 9), 4, "causal", torch.float32),
        ((1, 33, SLICE_POSITIONS.value + 1), 4, 3, torch.float32),
        ((2, 72, 16), 3, 1, torch.float16),
        ((1, 32, 6), 2, 0, torch.float32),
        ((2, 32, 3), 1, 5, torch.float32),
        pytest.param((3, 1000, 777), 4, "causal", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=["causal", "two slices", "whole vectors", "no padding", "mostly padding", "large"],
)
def test_every_pass_reads_a_slice_where_it_lies(shape, S, padding, dtype, plans_run):
    C = shape[1]
    case = layer_case(shape, (C, 1, S), 1, padding, 1, C, dtype=dtype, layout="channels_last")
    case = with_data(case, x=signal(*shape, dtype))
    assert_right(case.on_triton("depthwise")(), case)
    assert launched(plans_run) == BOTH


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("shape", "S", "dtype"),
    [
        ((2, 36, 12), 9, torch.float32),
        pytest.param((3, 520, 777), 31, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param((2, 64, 100), 64, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_a_conformers_longer_filter_takes_the_same_tiles(shape, S, dtype, plans_run):
    C = shape[1]
    case = layer_case(shape, (C, 1, S), 1, S // 2, 1, C, dtype=dtype, layout="channels_last")
    case = with_data(case, x=signal(*shape, dtype))
    assert_right(case.on_triton("depthwise")(), case)
    assert launched(plans_run[:1]) == ["sequence_kernel"]


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "tma"])
@pytest.mark.parametrize(("S", "stride", "first"), [(3, 2, 64), (1, 1, 0), (3, 1, 3)])
def test_a_dense_layers_wgrad_reads_a_slice_of_channels(kernel, S, stride, first, plans_run):
    like = {"dtype": torch.float16, "layout": "channels_last"}
    case = layer_case((2, 64, 10), (64, 64, S), stride, S // 2, bias=False, **like)
    projection = case.x.new_full((2, 10, 136), torch.nan)
    x = projection[..., first : first + 64].mT.copy_(case.x)
    case = with_data(case, x=x, dy=VIEWS["channels_last"](case.dy))
    assert_right(case.on_triton(kernel)(), case)
    assert launched(plans_run[-1:])[0] == f"{kernel}_wgrad_kernel"


@pytest.mark.awkward
@pytest.mark.parametrize("view", ["channels_last", "sliced", "offset"])
def test_views_in_the_other_arguments(view):
    case = random_case((2, 40, 9), (40, 1, 3), 1, 1, 1, 40, bias=True, layout="channels_last")
    case = with_data(case, w=VIEWS[view](case.w), bias=VIEWS[view](case.bias))
    out, residual = VIEWS[view](case.poisoned_output()), signal(2, 40, 9)
    case.convolve(kernel="depthwise", out=out, residual=residual)
    torch.testing.assert_close(out, check(case, "depthwise") + residual)


@pytest.mark.awkward
@pytest.mark.parametrize("layout", ["as the output", "channels-last"])
def test_the_backward_pass_goes_through_silu_and_saves_only_the_operands(layout, plans_run):
    given, dy = operands(), torch.randn(2, 10, 32, device=DEVICE).mT
    dy = dy if layout == "channels-last" else dy.contiguous()
    with auto_takes("depthwise"):
        results = step(ours, given, dy)
    torch.testing.assert_close(results, [it.float() for it in exact_step(given, dy)])
    assert launched(plans_run) == BOTH and plans_run[1].target.inputs[1].stride() == dy.stride()
    assert results[0].is_contiguous() and results[1].is_contiguous()
    y = ours(*given)  # torch 2.11 frees the saved tensors with it
    assert [it.data_ptr() for it in y.grad_fn.saved_tensors] == [it.data_ptr() for it in given]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_inf_and_nan_stay_within_their_reach(value, activation):
    given, dy = operands(), torch.randn(2, 32, 10, device=DEVICE)
    with torch.no_grad():
        given[0][0, 1, -1] = given[0][1, 2, 0] = dy[0, 3, -1] = value
    found = step(lambda *it: ours(*it, activation), given, dy)

    def direct_sum(x, w, bias):
        z = (F.pad(x, (3, 0)).unfold(2, 4, 1) * w).sum(3) + bias[:, None]
        return F.silu(z) if activation else z

    torch.testing.assert_close(found, step(direct_sum, given, dy), equal_nan=True)
    assert found[2][1, 0].isfinite().tolist() == [not activation] * 3 + [False]


def test_a_second_derivative():
    def penalty(layer, given):
        (dx,) = torch.autograd.grad(layer(*given).sum(), given[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), given)

    given = operands(1, length=5)
    exact = [it.float() for it in penalty(torchs, [it.double() for it in given])]
    torch.testing.assert_close(penalty(ours, given), exact, rtol=1e-4, atol=1e-4)


def test_a_hook_may_give_back_the_saved_input_in_another_layout():
    given, dy = operands(1, length=5), torch.randn(1, 32, 5, device=DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda it: it):
        results = step(ours, given, dy)
    torch.testing.assert_close(results, [it.float() for it in exact_step(given, dy)])


def test_partial_sums_that_do_not_fit_the_workspace_mean_separate_gradients(monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    for N, kernel in ((2, "depthwise_backward"), (2000, "depthwise_weight_gradient")):
        x, w, _ = operands(N)
        assert tc.explain(x, w, groups=32, pass_="weight_gradient").kernel == kernel


@pytest.mark.gpu
def test_mambas_layer_at_full_size(plans_run):
    given = operands(8, 4096, 2048, dtype=torch.bfloat16)
    dy = torch.randn(8, 2048, 4096, device=DEVICE, dtype=torch.bfloat16).mT
    results = step(ours, given, dy)
    assert launched(plans_run) == BOTH
    assert all(map(torch.equal, results, step(ours, given, dy)))
    for found, exact in zip(results, exact_step(given, dy), strict=True):
        assert (found - exact).norm() < 8e-3 * exact.norm()
