"""`enabled` runs torch's own convolutions on these kernels."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_conv as tc
from tests.helpers import DEVICE, assert_right, layer_case
from tests.pytorch.test_operators import BACKEND, LAYERS
from triton_conv.bench import flags
from triton_conv.pytorch import enabled
from triton_conv.pytorch.warm_up import find_plans
from triton_conv.runtime import dispatch, internals
from triton_conv.tuning.models import find_convolutions


@pytest.fixture(autouse=True)
def _full_precision():
    with flags.tf32_allowed(in_cudnn=False):
        yield
    assert not enabled._stack


def passes(plans):
    return sorted(plan.problem.pass_ for plan in plans)


def dispatch_tables():
    names = internals.ATEN_FORWARD, internals.ATEN_BACKWARD
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]


class Standardised(nn.Conv2d):
    """As in BiT and NFNet, which `convert` cannot reach."""

    def forward(self, x):
        weight = (self.weight - self.weight.mean((1, 2, 3), keepdim=True)) / self.weight.std()
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


class Causal(nn.Module):
    """The convolution of a Mamba block: depthwise, on a transposed view, cut to length."""

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, 1, 4))

    def forward(self, x):
        x = x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2)
        return F.conv1d(x, self.weight, padding=3, groups=x.shape[1])[..., : x.shape[2]]


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.Tanh(), Standardised(3, 4, 2, 2), Causal(4)
    return nn.Sequential(*layers).to(DEVICE), torch.randn(2, 2, 8, 7, device=DEVICE)


def step(model, x):
    y = model(x := x.clone().requires_grad_())
    weights = torch.linspace(-1, 1, y.numel(), device=y.device, dtype=y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], weights)


def assert_same_step(ours, model, x, limit=1e-5):
    for found, exact in zip(ours, step(copy.deepcopy(model).double(), x.double()), strict=True):
        assert (found - exact).norm() <= limit * exact.norm()


@pytest.mark.quick
@pytest.mark.parametrize("name", LAYERS)
def test_every_rank_and_pass_runs_here_with_torchs_layout(name, plans_run):
    case = LAYERS[name]()
    with tc.enabled():
        results = case.in_torch()()
    assert_right(results, case)
    expected = ["bias_gradient"] * case.problem.transposed  # else it comes with the weight's
    assert passes(plans_run) == (
        expected := [*expected, "forward", "transposed", "weight_gradient"]
    )
    assert [it.stride() for it in results] == [it.stride() for it in case.in_torch()()]
    assert len(plans_run) == len(expected)


def test_a_model_that_convert_cannot_reach(plans_run):
    model, x = network()
    with tc.enabled():
        assert_same_step(step(model, x), model, x)
    assert passes(plans_run).count("forward") == passes(plans_run).count("weight_gradient") == 3


def test_torch_func_and_second_derivatives(plans_run):
    case = layer_case((2, 2, 5, 4), (3, 2, 2, 2), 1, 1)

    def transforms(x, w):
        def loss(x, w):
            return F.conv2d(x, w, padding=1).sin().sum()

        return (
            torch.func.grad(loss, (0, 1))(x, w),
            torch.func.vmap(torch.func.grad(loss, 1), (0, None))(x, w),  # for each sample
            torch.func.vmap(F.conv2d, (None, 0))(x, torch.stack([w, -2 * w])),
            torch.func.jvp(F.conv2d, (x, w), (x.cos(), w.cos())),
            torch.func.jvp(lambda w: torch.func.grad(loss, 1)(x, w), (w,), (w.cos(),)),
        )

    with tc.enabled():
        ours = transforms(case.x, case.w)
    assert len(plans_run) > 12
    exact = transforms(case.x.double(), case.w.double())
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["compile", "jit.trace", "inference_mode", "autocast"])
def test_other_ways_to_run_a_model(how, plans_run):
    model, x = network()
    expected = model(x)
    run = {
        "compile": lambda: torch.compile(model, fullgraph=True, backend=BACKEND),
        "jit.trace": lambda: torch.jit.trace(model, x),
        "inference_mode": lambda: torch.inference_mode()(model),
        "autocast": lambda: torch.autocast(DEVICE, torch.float16)(model),
    }[how]()
    with tc.enabled():
        y = run(x)
    formats = [plan.problem.number_format for plan in plans_run]
    assert formats == ["fp16" if how == "autocast" else "fp32"] * 3
    limit = 2e-2 if how == "autocast" else 1e-5
    torch.testing.assert_close(y.float(), expected, atol=limit, rtol=limit)


def test_a_compiled_function_that_falls_back_to_eager(plans_run):
    torch.compiler.reset()

    def loop(x, w):
        for _ in range(2):
            x = F.conv2d(x, w)
            torch._dynamo.graph_break()
        return x

    x, w = torch.ones(1, 1, 3, 3, device=DEVICE), torch.ones(1, 1, 2, 2, device=DEVICE)
    with tc.enabled():
        assert torch.compile(loop, backend="eager")(x, w).item() == 16
    assert len(plans_run) == 2


def test_a_gradient_with_no_room_in_the_workspace_goes_to_torch(plans_run, monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    monkeypatch.setattr(
        dispatch, "gpu_times", lambda *_: ("", {})
    )  # `pointwise` would need no room
    case = layer_case((1, 1, 3, 50, 50), (20, 1, 3, 1, 1), bias=False)
    with tc.enabled():
        assert case.reference().error(case.in_torch()()) < 1e-5
        tc.warm_up(F.conv3d, case.x.requires_grad_(), case.w.requires_grad_())
    assert passes(plans_run) == ["forward"]


@pytest.mark.parametrize("how", ["enabled", "convert"])
@pytest.mark.parametrize("pass_", ["forward", "weight_gradient"])
@pytest.mark.parametrize("error", [ValueError, TypeError])
def test_a_fault_in_planning_is_raised_and_not_left_to_torch(how, pass_, error, monkeypatch):
    def fastest(problem, *rest, real=dispatch.fastest):
        if problem.pass_ == pass_:
            raise error("min() arg is an empty sequence")
        return real(problem, *rest)

    monkeypatch.setattr(dispatch, "fastest", fastest)
    model, x = network()
    layer = tc.convert(model[0]) if how == "convert" else model[0]
    for run in (step, tc.explain, tc.warm_up):
        with pytest.raises(error, match="empty sequence"):
            (run if how == "convert" else tc.enabled()(run))(layer, x)


def test_a_fault_in_compiling_a_gradient_is_raised_too(monkeypatch):
    def compile_all(*_):
        raise ValueError("a fault")

    monkeypatch.setattr("triton_conv.runtime.gradients.INTERPRETED", False)
    monkeypatch.setattr("triton_conv.runtime.plan.compile_all", compile_all)
    with tc.enabled(), pytest.raises(ValueError, match="a fault"):
        step(*network())


def test_a_refused_forward_pass_goes_to_torch_and_explain_says_why(plans_run, monkeypatch):
    monkeypatch.setattr(dispatch, "refusal", lambda *_: "has no room")
    model, x = network()
    with tc.enabled():
        assert_same_step(step(model, x), model, x)
        assert all("has no room" in row.reason for row in tc.explain(model, x))
    assert not plans_run


def layouts_case(function, x_shape, w_shape, last):
    """`last` names the tensors that are channels-last."""

    def make(name, shape):
        if name not in last:
            return torch.randn(shape, device=DEVICE)
        return torch.randn(shape[0], *shape[2:], shape[1], device=DEVICE).movedim(-1, 1)

    x, w = make("x", x_shape).requires_grad_(), make("w", w_shape).requires_grad_()
    dy = make("y", function(x, w).shape)
    return lambda function=function: torch.autograd.grad(function(x, w), (x, w), dy)


def strides_that_matter(tensors):
    return [
        [n for n, size in zip(it.stride(), it.shape, strict=True) if size > 1] for it in tensors
    ]


ONE_CHANNEL = F.conv_transpose2d, (2, 1, 4, 3), (1, 2, 3, 4), "w"


def test_gradients_take_cudnns_layout_but_a_compiled_graph_gets_the_predicted_one(monkeypatch):
    monkeypatch.setattr(internals, "would_use_cudnn", lambda *_: True, raising=False)
    monkeypatch.setattr(internals, "torch_takes_channels_last", lambda *_: True)
    torch.compiler.reset()
    run = layouts_case(*ONE_CHANNEL)
    compiled = torch.compile(lambda x, w: F.conv_transpose2d(x, w), backend="aot_eager")
    with tc.enabled():
        eager, in_graph = run(), run(compiled)
    assert (eager[1].stride(), in_graph[1].stride()) == ((24, 12, 4, 1), (24, 1, 8, 2))
    torch.testing.assert_close((eager, in_graph), (run(), run()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "transposed", "C", "K", "size"),
    [
        *[(rank, True, 1, 2, 4) for rank in (1, 2, 3)],
        (2, True, 2, 1, 4),
        (2, True, 3, 2, 1),
        (2, False, 2, 1, 4),
        (2, False, 3, 2, 2),
    ],
)
def test_gradients_have_torchs_strides(rank, transposed, C, K, size):
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    w_shape = *((C, K) if transposed else (K, C)), *[2] * rank
    for last in ("x", "w", "y", "xwy"):
        run = layouts_case(function, (2, C, *[size] * rank), w_shape, last)
        ours, theirs = tc.enabled(kernel="naive")(run)(), run()
        assert strides_that_matter(ours) == strides_that_matter(theirs), last
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_inductor_accepts_the_gradients_of_one_input_channel():
    torch.compiler.reset()
    run = layouts_case(*ONE_CHANNEL)
    with tc.enabled():
        ours = run(torch.compile(lambda x, w: F.conv_transpose2d(x, w), fullgraph=True))
    torch.testing.assert_close(ours, run(), atol=1e-4, rtol=1e-4)


def test_precision_torch_is_fp32_where_torch_does_not_use_cudnn(plans_run, monkeypatch):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    x = torch.ones(1, 2, 3, 3, device=DEVICE)
    tc.conv2d(x, x.transpose(0, 1), groups=2, precision="torch")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    tc.conv2d(x, x, precision="torch")
    assert [plan.problem.precision for plan in plans_run] == ["fp32"] * 2


def test_blocks_nest_and_leave_torch_as_it_was(plans_run):
    case, before = layer_case((1, 2, 5, 5), (2, 2, 2, 2), backward=False), dispatch_tables()
    run = case.in_torch()
    with tc.enabled(kernel="tiled"):
        with pytest.raises(KeyError), tc.enabled(kernel="naive", precision="tf32"):
            run()
            raise KeyError
        run()
        tc.enable(kernel="im2col")
        run()
        tc.disable()
        tc.enabled(kernel="depthwise")(run)()  # which refuses this layer
        assert dispatch_tables() != before
    tc.disable()
    run()
    assert [plan.target.kernel for plan in plans_run] == ["naive", "tiled", "im2col", "depthwise"]
    assert [plan.problem.precision for plan in plans_run] == ["tf32", "fp32", "fp32", "fp32"]
    assert plans_run[-1].rung.name != "depthwise" and dispatch_tables() == before


def test_blocks_of_two_threads_may_end_in_any_order():
    first, second = tc.enabled(kernel="naive"), tc.enabled(kernel="tiled")
    first.__enter__()
    (thread := threading.Thread(target=second.__enter__)).start(), thread.join()
    first.__exit__(None, None, None)
    assert [row.kernel for row in tc.explain(network()[0][0], network()[1])] == ["tiled"]
    second.__exit__(None, None, None)


@pytest.mark.parametrize("how", ["enabled", "function", "layer", "prepared", "compiled"])
def test_precision_torch_follows_the_flag(how, plans_run):
    x, w = torch.ones(1, 2, 3, 3, device=DEVICE), torch.ones(2, 2, 2, 2, device=DEVICE)
    run = {
        "enabled": tc.enabled()(lambda: F.conv2d(x, w)),
        "function": lambda: tc.conv2d(x, w, precision="torch"),
        "layer": lambda: tc.nn.Conv2d(2, 2, 2, precision="torch", device=DEVICE)(x),
        "prepared": lambda: tc.prepare(w, x.shape, precision="torch")(x),
        "compiled": torch.compile(
            lambda: tc.conv2d(x, w, precision="torch"), fullgraph=True, backend="aot_eager"
        ),
    }[how]
    for setting in ("tf32", "ieee"):
        torch.backends.cudnn.conv.fp32_precision = setting
        run()
    assert [plan.problem.precision for plan in plans_run] == ["tf32", "fp32"]


@pytest.mark.parametrize("how", ["enabled", "convert"])
@pytest.mark.parametrize("kind", [torch.float64, torch.complex128, "cpu"], ids=str)
def test_what_the_kernels_cannot_run_goes_to_torch(how, kind, plans_run, monkeypatch):
    monkeypatch.setattr("triton_conv.runtime.tensors.INTERPRETED", kind != "cpu")
    place = {"device": "cpu"} if kind == "cpu" else {"device": DEVICE, "dtype": kind}
    model = nn.Sequential(nn.Conv2d(2, 2, 2, **place), nn.ConvTranspose2d(2, 1, 2, 2, **place))
    expected = step(model, x := torch.randn(1, 2, 4, 4, **place))
    ours = tc.enabled()(step)(model, x) if how == "enabled" else step(tc.convert(model), x)
    torch.testing.assert_close(ours, expected)
    assert not plans_run


def test_wrong_calls_get_torchs_errors_and_wrong_settings_ours(monkeypatch):
    x = torch.ones(1, 2, 3, 3, device=DEVICE)
    with tc.enabled():
        with pytest.raises(RuntimeError, match="to have 1 channels"):
            F.conv2d(x, x[:, :1])
        with pytest.raises(RuntimeError, match="[Ii]nput type|expected scalar type"):
            F.conv2d(x, x.half())
        monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "lots")
        with pytest.raises(ValueError, match="TRITON_CONV_WORKSPACE_MB"):
            F.conv2d(x, x)
    with pytest.raises(ValueError, match="kernel must be one of"):
        tc.enable(kernel="fast")


def test_warm_up_finds_the_plans_that_a_step_runs(plans_run):
    model, x = network()
    with tc.enabled():
        found = find_plans(model, (x.requires_grad_(),), {})
        step(model, x)

    def layouts(plans):
        return {(plan.problem.key, plan.target.result.stride()) for plan in plans}

    assert layouts(plan for plan, _ in found) == layouts(plans_run)


def test_tune_finds_each_problem_once_at_the_precision_that_will_run():
    with tc.enabled(precision="tf32"):
        found = find_convolutions(*network())
    assert [problem.precision for problem, _ in found] == ["tf32"] * 3


def _timm(name):
    model = pytest.importorskip("timm").create_model(name, num_classes=10).eval()
    for parameter in model.parameters():  # both start some branches with a gain of zero
        parameter.data.add_(0.1 * (not parameter.any()))
    return model, torch.randn(2, 3, 64, 64)


def _mamba(name):
    mamba = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    config = mamba.MambaConfig(hidden_size=64, num_hidden_layers=1)
    return mamba.MambaModel(config).layers[0], torch.randn(2, 40, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "name"), [(_timm, "resnetv2_50x1_bit"), (_timm, "nfnet_l0"), (_mamba, "mamba")]
)
def test_public_models(build, name, plans_run):
    """Through fifty layers fp32 itself drifts, so torch's own error sets the limit."""
    torch.manual_seed(0)
    model, x = (it.to(DEVICE) for it in build(name))
    with tc.enabled():
        tc.warm_up(model, x.requires_grad_())
        rows, ours = tc.explain(model, x), step(model, x)
    assert rows and "torch" not in {row.kernel for row in rows}
    assert sum(it in ("weight_gradient", "backward") for it in passes(plans_run)) == len(rows)
    exact = step(copy.deepcopy(model).double(), x.double())

    def error(results):
        return torch.cat([(a - b).flatten() for a, b in zip(results, exact, strict=True)]).norm()

    size = torch.cat([it.flatten() for it in exact]).norm()
    assert error(ours) <= max(4 * error(step(model, x)), 1e-5 * size)
