"""The gradients, on each kernel that computes them."""

import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests.helpers import (
    DENSE,
    DEVICE,
    VIEWS,
    assert_right,
    check_layer,
    layer_case,
    need_gigabytes,
    with_data,
)
from triton_conv.bench import timing
from triton_conv.core.problem import torch_call
from triton_conv.kernels.fft import wgrad
from triton_conv.kernels.tensor_core import wgrad as tensor_core_wgrad

pytestmark = pytest.mark.usefixtures("few_fft_programs")

GENERAL = ["implicit_gemm", "tensor_core", "pointwise", "fft"]
each_method = pytest.mark.parametrize("kernel", [*GENERAL, "depthwise"])


def small(**keywords):
    """Every general rung takes it. Its 11 rows make two strips, one of them short."""
    return layer_case((2, 1, 11, 6), (2, 1, 3, 2), 1, 1, **keywords)


@pytest.mark.parametrize("kernel", [*DENSE, "depthwise"])  # the others train in their own files
def test_every_rung_trains(kernel):
    check_layer(small(), kernel)


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("kernel", GENERAL)
def test_every_option(kernel):
    check_layer(layer_case((2, 4, 12, 9), (6, 2, 3, 2), (2, 1), (1, 3), (1, 2), 2), kernel)


def test_a_large_filter_trains_through_fft(monkeypatch):
    inner, correlate = [], wgrad.correlate_tiles

    def spy(convolve, *arguments):
        correlate(lambda *a: inner.append(a[3]) or convolve(*a), *arguments)

    monkeypatch.setattr(wgrad, "correlate_tiles", spy)
    check_layer(layer_case((1, 2, 40, 30), (2, 2, 11, 9), 1, 2), "fft")
    assert inner[0].output_shape == (2, 2, 11, 9)


@pytest.mark.parametrize("kernel", ["tensor_core", "pointwise", "depthwise"])
@pytest.mark.parametrize(
    "number_format",
    [
        {"precision": "tf32"},
        {"dtype": torch.float16, "layout": "channels_last"},
        pytest.param({"dtype": torch.bfloat16}, marks=pytest.mark.gpu),
    ],
    ids=["tf32", "fp16", "bf16"],
)
def test_number_formats(kernel, number_format):
    case = small(**number_format)
    assert {result.dtype for result in check_layer(case, kernel)} == {case.x.dtype}


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core", "pointwise", "depthwise"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(kernel, view):
    case, make = layer_case((2, 2, 5, 6), (4, 1, 3, 2), (2, 1), 1, 1, 2), VIEWS[view]
    check_layer(with_data(case, x=make(case.x), w=make(case.w), dy=make(case.dy)), kernel)


@each_method
@pytest.mark.parametrize("where", ["x", "dy"])
def test_an_inf_stays_within_its_reach(kernel, where):
    case = layer_case((1, 1, 13, 40), (2, 1, 3, 3))
    getattr(case, where)[0, 0, -1, -1] = torch.inf  # one tap reaches a corner of x, and no other
    dw = check_layer(case, kernel)[2]
    assert dw.isinf().sum() == (2 if where == "x" else 9)


def test_each_channel_of_the_weights_gradient_has_its_own_range(monkeypatch):
    """With no direct sum to fall back on, which would hide a fault that ends in inf or NaN."""
    monkeypatch.setattr(tensor_core_wgrad, "guard_wgrad", lambda *_: None)
    case = layer_case((2, 8, 9, 9), (3, 8, 3, 3), bias=False)
    case.x.mul_(1e10)
    case.dy.mul_(case.dy.new_tensor([1e-25, 1, 1e20])[:, None, None])
    check_layer(case, "tensor_core")


@pytest.mark.parametrize(
    ("kernel", "method", "size"),
    [
        ("tensor_core", tensor_core_wgrad.wgrad_tensor_core, 110),
        ("tensor_core", None, 230),
        ("fft", wgrad.wgrad_fft, 40),
    ],
    ids=["images in turn", "not even one image", "fft"],
)
def test_in_chunks(kernel, method, size, monkeypatch, plans_run):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    case = layer_case((5, 2, size, size), (2, 1, 1, 1), 8, 0, 1, 2, bias=False)
    y = tc.conv2d(case.x, w := case.w.requires_grad_(), kernel=kernel, **case.options)
    (dw,) = torch.autograd.grad(y, w, case.dy)
    assert case.reference().checks["weight's gradient"].violation(dw[None]) is None
    plan = plans_run[-1]
    chunked = len(plan.program.steps) > len(plan.program.launches)  # torch adds the chunks up
    assert plan.program.workspace_bytes <= 2**20 and chunked == (method is not None)
    assert plan.rung.launch is method or not method


def test_an_empty_batch_has_zero_gradients():
    case = layer_case((0, 3, 8, 8), (4, 3, 3, 3), 2)
    y, dx, dw, db = case.on_triton()()
    assert (y.shape, dx.shape) == ((0, 4, 3, 3), (0, 3, 8, 8))
    assert dw.shape == case.w.shape and not dw.any() and not db.any()


@pytest.mark.quick
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_to_the_third_order(transposed):
    extra = {"output_padding": 0} if transposed else {}
    case = layer_case((2, 2, 6, 5), (2, 2, 3, 2), (2, 1), 1, **extra)

    def derivatives(module, dtype):
        leaves = [t.to(dtype).requires_grad_() for t in (case.x.clone(), case.w / 4, case.bias / 4)]
        results = [getattr(module, torch_call(case.problem)[0])(*leaves, **case.options)]
        found = []
        for _ in range(3):
            loss = sum(result.square().mean() for result in results)
            found += (results := torch.autograd.grad(loss, leaves, create_graph=True))
        return found

    for ours, exact in zip(
        derivatives(tc, torch.float32), derivatives(F, torch.float64), strict=True
    ):
        assert (ours - exact).norm() < 2e-6 * exact.norm()


def test_only_what_is_asked_for_is_computed_or_kept(plans_run):
    case, kept = small(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = tc.conv2d(case.x.requires_grad_(), case.w, padding=1)
    y.relu_().sum().backward()
    assert [t.shape for t in kept] == [case.w.shape] and case.x.grad.any()
    assert [plan.problem.pass_ for plan in plans_run] == ["forward", "transposed"]


def test_saved_tensors_may_come_back_in_another_layout():
    case = layer_case((2, 3, 6, 5), (4, 3, 3, 2), 2, 1)
    with torch.autograd.graph.saved_tensors_hooks(VIEWS["transposed"], lambda tensor: tensor):
        assert_right(case.convolve(), case)


def test_the_weights_gradient_has_the_weights_layout():
    case = layer_case((2, 3, 6, 6), (4, 3, 3, 3), layout="channels_last")
    _, dx, dw, _ = check_layer(case)
    assert (dx.stride(), dw.stride()) == (case.x.stride(), case.w.stride())


def test_a_prepared_layer_passes_the_inputs_gradient():
    case = layer_case((2, 2, 8, 6), (3, 2, 3, 2), 2, 1)
    layer = tc.prepare(case.w, case.x.shape, case.bias, 2, 1)
    (dx,) = torch.autograd.grad(layer(x := case.x.clone().requires_grad_()), x, case.dy)
    assert case.reference().checks["input's gradient"].violation(dx) is None


def test_forward_mode_is_refused_and_not_dropped():
    case, forward_ad = small(), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        tc.conv2d(forward_ad.make_dual(case.x, case.x), case.w)


@pytest.mark.parametrize("index", range(4), ids=["y", "dx", "dw", "db"])
def test_the_judges_notice_a_small_fault(index):
    case = layer_case((2, 8, 9, 9), (3, 8, 3, 3), 2, 1)
    results = [*case.in_torch()()] if DEVICE == "cpu" else [*check_layer(case)]
    results[index] = results[index] * 1.001
    assert case.reference().violation(results)


@pytest.mark.gpu
@each_method
def test_long_sums_give_the_same_bits_every_time(kernel):
    groups = 24 if kernel == "depthwise" else 1
    case = layer_case((16, 24, 90, 90), (24, 24 // groups, 5, 5), 1, 2, 1, groups)
    case = with_data(case, x=case.x.abs(), dy=case.dy.abs())
    first = check_layer(case, kernel)
    for _ in range(3):
        assert all(map(torch.equal, case.on_triton(kernel)(), first))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core", "pointwise", "depthwise"])
def test_offsets_past_two_to_the_31(kernel):
    need_gigabytes(16)
    x = torch.empty(3, 1, 32768, 32768, device="cuda").normal_()
    w = x.new_ones(1, 1, 1, 1, requires_grad=True)
    y = tc.conv2d(x, w, stride=4096, kernel=kernel)
    torch.testing.assert_close(torch.autograd.grad(y, w, y)[0].sum(), y.square().sum())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_stays_within_the_workspace(kernel, monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "16")
    case = layer_case((40, 32, 64, 64), (48, 32, 5, 5))  # the input alone is 20 MB
    check_layer(case, kernel)
    assert timing.extra_bytes(case.on_triton(kernel)) <= 16 * 2**20 + 4 * case.w.nbytes
