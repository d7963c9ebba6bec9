"""`activation=` and `residual=`: on every rung, in every rank, with gradients, under tracers."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import triton_conv as tc
from tests.helpers import DEVICE, VIEWS, auto_takes, check, random_case, with_data
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs.pointwise import pointwise_config
from triton_conv.autotune.rungs.tma import tma_config
from triton_conv.bench.case import channels_last
from triton_conv.core.activations import ACTIVATIONS, BUILT_IN
from triton_conv.core.formats import FP8
from triton_conv.core.problem import NextNorm
from triton_conv.pytorch.request import ConvRequest
from triton_conv.runtime.plan import given_config, make_plan
from triton_conv.runtime.target import target_of

IN_TORCH = {
    "relu": torch.relu,
    "leaky_relu": lambda z: torch.where(z < 0, 0.01 * z, z),
    "relu6": lambda z: z.clamp(0, 6),
    "hardswish": lambda z: z * (z + 3).clamp(0, 6) / 6,
    "mish": lambda z: z * z.exp().log1p().tanh(),
    "silu": lambda z: z * z.sigmoid(),
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def operands(grad=False):
    """x, w, bias and residual."""
    torch.manual_seed(0)
    shapes = (2, 3, 5, 6), (4, 3, 2, 2), (4,), (2, 4, 4, 5)
    return [torch.randn(shape, device=DEVICE, requires_grad=grad) for shape in shapes]


def ours(x, w, bias, residual, activation="silu", **keywords):
    return tc.conv2d(x, w, bias, activation=activation, residual=residual, **keywords)


def theirs(x, w, bias, residual, activation="silu"):
    z = torch.conv2d(x.double(), w.double(), bias.double()) + residual
    return (IN_TORCH[activation](z) if activation else z).float()


@pytest.mark.parametrize("name", [*IN_TORCH, ("leaky_relu", -0.3)], ids=str)
def test_each_activation_from_tiny_values_to_inf(name):
    z = torch.tensor([0, 1e-20, 0.3, 1, 4, 20, 100, 1e20, torch.inf, torch.nan], device=DEVICE)
    z = torch.cat([z, -z[:-2]])[None, None]
    y = tc.conv1d(z, z.new_ones(1, 1, 1), activation=name, kernel="depthwise")
    function = IN_TORCH.get(name) or (lambda z: F.leaky_relu(z, -0.3))
    expected = function(z.double()).float()
    if name != "relu6":  # torch's GELU has a NaN there
        expected = expected.where(z != torch.inf, z)
    torch.testing.assert_close(y, expected, equal_nan=True, rtol=2e-6, atol=1e-6)


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "tma", "pointwise", "depthwise"])
def test_the_epilogue_adds_no_launch(kernel, plans_run):
    groups = 16 if kernel == "depthwise" else 1
    plain = random_case((2, 16, 5, 6), (48, 16 // groups, 2, 2), groups=groups, bias=True)
    for case in (plain, plain.with_epilogue("silu", True)):
        check(case, kernel, config=RUNGS[kernel].space.default(case.problem, None))
    assert plans_run[0].launches == plans_run[1].launches


@pytest.mark.awkward
@pytest.mark.usefixtures("few_fft_programs")
@pytest.mark.parametrize("kernel", ["naive", "implicit_gemm", "fft", "guarded"])
def test_other_rungs_finish_in_a_second_pass(kernel):
    case = random_case((1, 2, 6, 7), (3, 2, 3, 2), bias=True).with_epilogue("gelu", True)
    with auto_takes("fft"):
        check(case, "auto" if kernel == "guarded" else kernel)


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "implicit_gemm"])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 3, 9), (4, 3, 2)), {}),
        (((1, 2, 3, 4, 5), (3, 2, 2, 2, 2)), {"layout": "channels_last"}),
        (((2, 3, 5), (3, 4, 3)), {"stride": 2, "output_padding": 1}),
        (((1, 3, 3, 4), (3, 2, 1, 2)), {"stride": 3, "output_padding": 0}),
        (((1, 2, 2, 3, 2), (2, 3, 2, 2, 2)), {"stride": 2, "output_padding": 0}),
    ],
    ids=["1-D", "3-D", "transposed 1-D", "outputs that no tap reaches", "transposed 3-D"],
)
def test_all_six_convolutions(shapes, options, kernel):
    case = random_case(*shapes, bias=True, **options)
    check(case.with_epilogue("leaky_relu", True), kernel)


@pytest.mark.awkward
def test_split_k_activates_the_whole_sum():
    case = random_case((1, 64, 4, 5), (9, 64, 1, 1), bias=True, dtype=torch.float16)
    config = pointwise_config(64, 64, 16, warps=4, stages=3, SHARES=4)
    check(case.with_epilogue("silu", True), "pointwise", config=config)


def test_a_sum_that_is_made_again_gets_the_epilogue_too():
    case = random_case((1, 2, 4, 4), (3, 2, 2, 2), bias=True).with_epilogue("relu", True)
    case.x[0, 1, 1, 1] = torch.inf
    assert check(case, "tensor_core").isinf().any()


@pytest.mark.awkward
@pytest.mark.parametrize("view", VIEWS)
def test_a_residual_in_any_layout(view):
    case = random_case((2, 3, 5, 6), (4, 3, 2, 2)).with_epilogue(None, True)
    check(with_data(case, residual=VIEWS[view](case.residual)), "pointwise")


def test_a_residual_broadcasts_and_the_batch_axis_may_be_left_out():
    x, w, bias, residual = operands(grad=True)
    embedding = residual[:, :, :1, :1]
    y, expected = ours(x, w, bias, embedding), theirs(x, w, bias, embedding)
    close(torch.autograd.grad(y.sum(), embedding), torch.autograd.grad(expected.sum(), embedding))
    with torch.no_grad():
        close(ours(x[0], w, bias, residual[0]), theirs(x, w, bias, residual)[0])


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_first_and_second_derivatives(activation):
    def derivatives(function):
        leaves = operands(grad=True)
        y = function(*leaves, activation)
        first = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), leaves)

    close(derivatives(ours), derivatives(theirs))


def test_a_gradient_for_the_residual_alone():
    *frozen, residual = operands()
    (found,) = torch.autograd.grad(ours(*frozen, residual.requires_grad_(), "relu").sum(), residual)
    close(found, (theirs(*frozen, residual, "relu") > 0).float())


@pytest.mark.parametrize("grad", [False, True])
def test_torch_compile_sees_one_graph(grad):
    torch.compiler.reset()
    leaves = operands(grad)
    y = torch.compile(ours, fullgraph=True, backend="aot_eager")(*leaves)
    close(y, expected := theirs(*leaves))
    if grad:
        close(torch.autograd.grad(y.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))


@pytest.mark.parametrize("grad", [False, True])
def test_a_slope_goes_through_autograd_and_tracers(grad):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for function, slope in ((ours, 0.2), (compiled, 0.2), (compiled, 0.5)):
        y = function(*operands(grad), ("leaky_relu", slope))
        close(y, F.leaky_relu(theirs(*operands(), None), slope))


def test_a_model_that_was_traced_without_gradients_still_has_them():
    class Block(torch.nn.Module):
        def forward(self, x, w, bias, residual):
            return ours(x, w, bias, residual)

    exported, leaves = torch.export.export(Block(), (*operands(),)), operands(grad=True)
    assert "fused_convolution" in str(exported.graph)
    expected = torch.autograd.grad(theirs(*leaves).sum(), leaves)
    for model in (exported.module(), torch.fx.symbolic_trace(Block())):
        close(torch.autograd.grad(model(*leaves).sum(), leaves), expected)


def test_autocast_casts_the_residual():
    with torch.autocast(DEVICE, torch.float16):
        y = ours(*operands())
    assert y.dtype == torch.float16
    close(y.float(), theirs(*operands()), rtol=1e-2, atol=1e-2)


@triton.jit
def squared_relu(z):
    return tl.where(z < 0, 0.0, z * z)


@triton.jit
def doubled(z):
    return 2 * z


def test_an_activation_of_ones_own(request):
    request.addfinalizer(lambda: ACTIVATIONS.pop("mine"))
    z = theirs(*operands(), None)
    for in_triton, in_torch in (
        (squared_relu, lambda z: z.relu() ** 2),
        (doubled, lambda z: 2 * z),
    ):
        tc.add_activation("mine", in_triton, in_torch)
        for grad in (False, True):
            close(ours(*operands(grad), "mine", kernel="pointwise"), in_torch(z), atol=1e-4)
    assert set(IN_TORCH) == BUILT_IN


def test_bad_arguments_are_named():
    x, w, bias, residual = operands()
    for error, words, call in (
        (ValueError, "activation must be None or one of relu", lambda: ours(x, w, bias, None, "x")),
        (ValueError, "activation must be", lambda: ours(x, w, bias, None, [F.relu])),
        (ValueError, "activation must be", lambda: ours(*operands(grad=True), F.relu)),
        (ValueError, "slope", lambda: ours(x, w, bias, None, ("leaky_relu", torch.nan))),
        (ValueError, "slope", lambda: ours(x, w, bias, None, ("relu", 0.1))),
        (ValueError, "does not broadcast", lambda: ours(x, w, bias, x)),
        (TypeError, "residual has dtype", lambda: ours(x, w, bias, residual.half())),
        (TypeError, "residual must be a torch.Tensor", lambda: ours(x, w, bias, 1.0)),
        (ValueError, "out overlaps residual", lambda: ours(x, w, bias, residual, out=residual)),
        (ValueError, "built-in", lambda: tc.add_activation("relu", doubled, F.relu)),
        (TypeError, "triton.jit", lambda: tc.add_activation("mine", F.relu, F.relu)),
    ):
        with pytest.raises(error, match=words):
            call()


def run_fused(x, w, y, further, kernel, config=None, bias=None, **fields):
    """Run a plan with the steps that only the compiler asks for."""
    problem = ConvRequest(x.dim() - 2, 1, 0, 1, x.shape[1] // w.shape[1]).problem(x, w.shape)
    inputs = x, w, bias, *further
    target = target_of(dataclasses.replace(problem, **fields), inputs, y, kernel)
    (plan := make_plan(target, given_config(kernel, config))).run(*inputs, out=y)
    return plan


def assert_moments(found, values):
    close(found.double(), torch.stack(torch.var_mean(values, 2, correction=0)), rtol=1e-4)


def nhwc(*shape, dtype=torch.float16):
    return channels_last(torch.randn(shape, device=DEVICE).to(dtype))


SMALL_BOXES = tma_config(64, 64, 64, warps=4, stages=3)
WHOLE_EPILOGUES = ["tensor_core", "tma", "pointwise", "depthwise", "implicit_gemm"]


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kernel", WHOLE_EPILOGUES)
def test_a_norm_and_a_residual_on_slices_of_channels(kernel, last):
    torch.manual_seed(0)
    dtype = torch.float32 if kernel == "implicit_gemm" else torch.float16
    x, whole = nhwc(2, 40, 5, 6, dtype=dtype)[:, 8:24], nhwc(2, 64, 4, 5, dtype=dtype)
    w = nhwc(48, 1 if kernel == "depthwise" else 16, 2, 2, dtype=dtype)
    residual, y, before = nhwc(2, 56, 4, 5, dtype=dtype)[:, 8:], whole[:, 8:56], whole.clone()
    bias, *norm = torch.rand(5, 48, device=DEVICE).add(0.5).to(dtype)
    steps = {"has_norm": True, "eps": 0.25, "has_residual": True, "residual_last": last}
    config = SMALL_BOXES if kernel == "tma" else None
    plan = run_fused(x, w, y, [residual, *norm], kernel, config, bias, activation="mish", **steps)

    z = F.conv2d(x.double(), w.double(), bias.double(), groups=16 // w.shape[1])
    z = F.batch_norm(z, *(it.double() for it in norm), eps=0.25)
    close(y.double(), F.mish(z) + residual if last else F.mish(z + residual), rtol=1e-3, atol=1e-4)
    assert whole[:, :8].equal(before[:, :8]) and whole[:, 56:].equal(before[:, 56:])
    assert kernel != "tma" or plan.launches == 1  # so nothing was copied


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize(("rows", "groups"), [(1, 48), (3, 48), (3, 4), (3, 1)])
@pytest.mark.parametrize("kernel", ["tma", "pointwise", "implicit_gemm"])
def test_moments_survive_an_offset(kernel, rows, groups):
    torch.manual_seed(0)
    dtype = torch.float32 if kernel == "implicit_gemm" else torch.float16
    x, w, y = (nhwc(*it, dtype=dtype) for it in ((3, 16, 8, 16), (48, 16, 2, 2), (3, 48, 7, 15)))
    y = y.contiguous() if kernel == "implicit_gemm" else y
    bias, found = (
        torch.full_like(w[:, 0, 0, 0], 8000),
        torch.empty(2, 2, rows, groups, device=DEVICE),
    )
    config = SMALL_BOXES if kernel == "tma" else None
    for moments in found:
        plan = run_fused(x, w, y, moments, kernel, config, bias, has_moments=True)
    values = (y.transpose(0, 1) if rows == 1 else y).double().reshape(rows, groups, -1)
    assert_moments(found[0], values)
    assert found[0].equal(found[1]) and (kernel != "tma" or plan.launches == 2)


LARGE_BOXES = tma_config(256, 128, 64, warps=8, stages=4)


@pytest.mark.awkward
@pytest.mark.parametrize("size", [(2, 17, 33), (1, 10, 30), (1, 2, 300), (16, 5, 5)])
def test_a_large_tile_takes_its_residual_and_gives_its_moments_in_pieces(size):
    torch.manual_seed(0)
    (N, H, W), rows = size, size[0] if size[0] < 16 else 1
    x, w = nhwc(N, 16, H, W), nhwc(136, 16, 2, 2)
    y, residual = nhwc(N, 136, H - 1, W - 1), nhwc(N, 144, H - 1, W - 1)[:, 8:]
    moments, steps = torch.empty(2, rows, 17, device=DEVICE), ("has_residual", "has_moments")
    plan = run_fused(
        x, w, y, [residual, *moments], "tma", LARGE_BOXES, **dict.fromkeys(steps, True)
    )
    close(y.double(), F.conv2d(x.double(), w.double()) + residual, rtol=1e-3, atol=1e-3)
    assert_moments(moments, (y.transpose(0, 1) if rows == 1 else y).double().reshape(rows, 17, -1))
    assert plan.launches == 2


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("config", "K", "size", "stride", "padding", "launches"),
    [
        (SMALL_BOXES, 64, (2, 7, 8), (2, 2), (1, 1), 3),
        (SMALL_BOXES, 128, (2, 7, 7), (1, 2), (0, 0), 3),
        (LARGE_BOXES, 128, (2, 8, 32), (2, 2), (1, 2), 3),
        (LARGE_BOXES, 128, (1, 1, 256), (2, 2), (1, 1), 3),
        (SMALL_BOXES, 48, (2, 7, 9), (2, 2), (1, 1), 4),  # a tile spans phases, so y is read again
    ],
)
def test_a_folded_upsampling_needs_no_marks(config, K, size, stride, padding, launches):
    torch.manual_seed(0)
    x, w, bias = nhwc(size[0], 16, *size[1:]), nhwc(16, K, 2 * stride[0], 4), nhwc(1, K, 1)[0, :, 0]
    exact = F.conv_transpose2d(x.double(), w.double(), bias.double(), stride, padding)
    y, moments = channels_last(exact.half() * torch.nan), torch.empty(2, len(x), 8, device=DEVICE)
    problem = ConvRequest(2, stride, padding, 1, 1, transposed=True).problem(x, w.shape)
    problem, inputs = dataclasses.replace(problem, upsamples=True, has_moments=True), (x, w, bias)
    target = target_of(problem, (*inputs, *moments), y, "tma")
    (plan := make_plan(target, given_config("tma", config))).run(*inputs, *moments, out=y)
    close(y.double(), exact, rtol=1e-3, atol=1e-3)
    assert_moments(moments, y.double().reshape(len(x), 8, -1))
    assert plan.launches == launches


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize("result", ["in place", torch.float16, FP8], ids=str)
@pytest.mark.parametrize(("kernel", "K", "groups"), [("tma", 96, 8), ("pointwise", 20, 5)])
def test_a_group_norm_in_one_more_pass(kernel, K, groups, result):
    torch.manual_seed(0)
    x, w, y = (nhwc(*it) for it in ((2, 16, 9, 17), (K, 16, 2, 2), (2, K, 8, 16)))
    y, (scale, shift) = y if kernel == "tma" else y.contiguous(), nhwc(2, K, 1)[..., 0]
    z = None if result == "in place" else nhwc(*y.shape).to(result)
    scales = torch.empty(2, device=DEVICE) if result == FP8 else None
    config, norm = SMALL_BOXES if kernel == "tma" else None, NextNorm(groups, 0.5, "silu")
    run_fused(x, w, y, [scale, shift, z, scales], kernel, config, next_norm=norm)

    exact = F.conv2d(x.double(), w.double())
    if z is not None:
        close(y.double(), exact, rtol=1e-3, atol=1e-3)
    exact = F.silu(F.group_norm(exact, groups, scale.double(), shift.double(), 0.5))
    if result == FP8:
        assert 8 < z.float().abs().max() <= 256
        close(z.double() * scales.view(2, 1, 1, 1), exact, rtol=0.07, atol=3e-3)
    else:
        close((y if z is None else z).double(), exact, rtol=2e-3, atol=3e-3)
