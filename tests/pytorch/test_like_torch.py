"""A converted layer behaves as torch's does for tensor subclasses, modes and tracers."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import triton_conv as tc
from tests.helpers import DEVICE, ROOT
from triton_conv.bench import flags
from triton_conv.runtime.plan import Plan

aten = torch.ops.aten
LAYERS = {
    "1-D": lambda: nn.Conv1d(2, 3, 3, padding="same"),
    "2-D reflect": lambda: nn.Conv2d(2, 3, 2, 2, 1, padding_mode="reflect"),
    "3-D": lambda: nn.Conv3d(2, 2, 2, groups=2),
    "transposed": lambda: nn.ConvTranspose2d(2, 3, 2, 2, output_padding=1),
}
FUNCTIONS = F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d
every_layer = pytest.mark.parametrize("name", LAYERS)
close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


@pytest.fixture(autouse=True)
def _full_precision():
    torch.manual_seed(0)
    torch.compiler.reset()
    with flags.tf32_allowed(in_cudnn=False):
        yield
    assert not _get_current_dispatch_mode_stack()


def twins(name="2-D reflect", **settings):
    """A converted layer, torch's, and an input."""
    theirs = LAYERS[name]().to(DEVICE)
    x = torch.randn(2, 2, *[4] * len(theirs.kernel_size), device=DEVICE)
    return tc.convert(copy.deepcopy(theirs), **settings), theirs, x


def step(layer, x):
    y = layer(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


def passes(plans):
    return [plan.problem.pass_ for plan in plans if plan.problem.pass_ != "bias_gradient"]


def assert_each_pass_ran_here(plans):
    assert sorted(passes(plans)) == ["forward", "transposed", "weight_gradient"]


class Doubled(torch.Tensor):
    """It counts twice in a convolution."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func in FUNCTIONS:
                args = [2 * it if isinstance(it, cls) else it for it in args]
            return func(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """It has no memory, as a quantised weight has none, and lets only torch's operators through."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        like = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **like)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func.namespace == "aten"
        result = func(*tree_map_only(cls, lambda it: it.inner, args), **(kwargs or {}))
        return cls(result) if func is aten.detach.default else result


class NegatingFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func in FUNCTIONS else result


class NegatingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is aten.convolution_backward.default:
            return tree_map_only(torch.Tensor, lambda it: 3 * it, result)
        return -result if func in (aten.convolution.default, aten.conv2d.default) else result


def doubled(tensor):
    return tensor.as_subclass(Doubled)


def with_subclass(layer, name="weight", make=doubled):
    layer._parameters[name] = make(getattr(layer, name).detach()).requires_grad_()
    return layer


@pytest.mark.quick
@every_layer
@pytest.mark.parametrize("operand", ["weight", "bias"])
def test_a_subclasss_rule_for_the_function_holds(name, operand, plans_run):
    *layers, x = twins(name, kernel="tensor_core", precision="tf32")
    plain = layers[1](x)
    ours, theirs = (step(with_subclass(it, operand), x) for it in layers)
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)  # TF32
    assert not torch.allclose(ours[0], plain, atol=0.1)
    assert_each_pass_ran_here(plans_run)
    assert {(it.target.kernel, it.problem.precision) for it in plans_run[:1]} == {
        ("tensor_core", "tf32")
    }


@every_layer
def test_a_subclasss_rule_for_the_operator_holds(name, plans_run):
    *layers, x = twins(name)
    close(*(step(with_subclass(it, "weight", Wrapper), x) for it in layers))
    assert_each_pass_ran_here(plans_run)


@every_layer
@pytest.mark.parametrize("mode", [NegatingFunctions, NegatingOperators])
def test_a_modes_rule_holds(name, mode, plans_run):
    ours, theirs, x = twins(name)
    with mode():
        results = step(ours, x), step(theirs, x)
    close(*results)
    close(results[0][0], -theirs(x))
    assert_each_pass_ran_here(plans_run)  # and none of the layer that is not converted


@pytest.mark.parametrize("mode", [NegatingFunctions, NegatingOperators])
def test_a_rule_holds_in_inference_mode_with_no_batch_and_with_causal_padding(mode, plans_run):
    layer, x = tc.nn.Conv2d(2, 2, 2, padding="causal", device=DEVICE), twins()[2][0]
    expected = -F.conv2d(F.pad(x, (1, 0, 1, 0)), layer.weight, layer.bias)
    with torch.inference_mode(), mode():
        close(layer(x), expected)
    assert len(plans_run) == 1


@pytest.mark.parametrize("rule", ["subclass", "mode"])
def test_a_rule_holds_under_torch_compile(rule):
    ours, theirs, x = twins()
    if rule == "subclass":
        ours, theirs = map(with_subclass, (ours, theirs))
    with NegatingFunctions() if rule == "mode" else torch.no_grad():
        backend = "aot_eager" if rule == "mode" else "eager"  # as torch's own layer needs
        close(torch.compile(ours, fullgraph=True, backend=backend)(x), theirs(x))


def test_what_has_no_rule_keeps_this_packages_operator(plans_run):
    class Tagged(torch.Tensor):
        pass

    ours, theirs, x = twins("3-D")
    with torch.device(DEVICE):
        assert "TritonConv" in ours(x).grad_fn.name()
    y = torch.compile(ours, fullgraph=True, backend="eager")(x.as_subclass(Tagged))
    assert type(y) is Tagged and len(plans_run) == 2
    close(y.as_subclass(torch.Tensor), theirs(x))


def test_second_derivatives_under_a_rule_run_here(plans_run):
    def penalty(layer, x):
        y = with_subclass(layer)(x := x.clone().requires_grad_())
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        plans_run.clear()
        return torch.autograd.grad(dx.square().sum(), layer.weight)

    ours, theirs, x = twins()
    close(penalty(theirs, x), penalty(ours, x))
    assert "forward" in passes(plans_run) and "weight_gradient" in passes(plans_run)


def test_gradients_under_a_rule_run_here_on_autograds_own_thread(monkeypatch):
    """A GPU's backward pass has a thread of its own, which `plans_run` would turn off."""
    plans, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda it, *a, **k: plans.append(it) or run(it, *a, **k))
    *layers, x = twins()
    close(*(step(with_subclass(it), x) for it in layers))
    assert_each_pass_ran_here(plans)


def test_an_error_under_a_rule_leaves_no_mode_behind():
    ours, _, x = twins("3-D")
    with pytest.raises(RuntimeError, match="channels"):
        with_subclass(ours)(x[:, :1])
    y = ours(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert not _get_current_dispatch_mode_stack()


@pytest.mark.parametrize("make", [doubled, Wrapper])
def test_explain_and_warm_up_see_a_layer_under_a_rule(make, recwarn):
    ours, _, x = twins(kernel="tiled")
    assert [row.kernel for row in tc.explain(ours, x)] == ["tiled"]
    with_subclass(ours, "weight", make)
    assert [row.kernel for row in tc.explain(ours, x)] == ["tiled"]
    tc.warm_up(ours, x)
    assert not [it for it in recwarn if "convert it first" in str(it.message)]


def test_a_dtensor_that_is_sharded_by_batch(tmp_path, plans_run):
    theirs, x = nn.Conv2d(2, 3, 3, padding=1, device=DEVICE), twins()[2]
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh, results = dist.init_device_mesh(DEVICE, (1,)), []
        for layer in (tc.convert(copy.deepcopy(theirs)), theirs):
            found = step(distribute_module(layer, mesh), distribute_tensor(x, mesh, [Shard(0)]))
            results.append([it.redistribute(placements=[Replicate()]).to_local() for it in found])
            assert found[0].placements == (Shard(0),)
        close(*results)
    finally:
        dist.destroy_process_group()
    assert_each_pass_ran_here(plans_run)


@pytest.mark.parametrize("name", ["1-D", "2-D reflect", "3-D"])
def test_per_sample_gradients(name, plans_run):
    ours, theirs, x = twins(name)
    for layer in (ours, theirs):
        call_for_per_sample_grads(layer)(x).sin().sum().backward()
    close(*([it.grad_sample for it in layer.parameters()] for layer in (ours, theirs)))
    assert "forward" in passes(plans_run)


def test_torch_func(plans_run):
    def transforms(layer, x):
        def loss(parameters, x):
            return torch.func.functional_call(layer, parameters, x).sin().sum()

        for_each_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))
        return for_each_sample(dict(layer.named_parameters()), x), torch.func.jvp(layer, (x,), (x,))

    ours, theirs, x = twins()
    close(transforms(ours, x), transforms(theirs, x))
    assert "weight_gradient" in passes(plans_run)


@pytest.mark.parametrize("name", ["2-D reflect", "transposed"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", [[aten.convolution.default], []], ids=["saved", "recomputed"])
def test_selective_checkpointing(name, compiled, saved, plans_run):
    ours, theirs, x = twins(name)
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    def run(x):
        return checkpoint(lambda x: ours(x).sin(), x, use_reentrant=False, context_fn=contexts)

    y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(x)
    found = torch.autograd.grad(y.sum(), ours.weight)
    close(found, torch.autograd.grad(theirs(x).sin().sum(), theirs.weight))
    assert len(passes(plans_run)) == (2 if saved else 3)


@pytest.mark.parametrize("namespace", ["aten", "triton_conv"])
def test_a_policy_may_name_either_operator_for_a_function(namespace, plans_run):
    convolve, x = tc.conv2d, twins()[2]
    saved = [getattr(torch.ops, namespace).convolution.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    w = x.clone().requires_grad_()
    y = checkpoint(lambda w: convolve(x, w).sin(), w, use_reentrant=False, context_fn=contexts)
    y.sum().backward()
    assert passes(plans_run) == ["forward", "weight_gradient"]


def test_a_checkpoint_may_recompute_outside_the_mode():
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    ours, theirs, x = twins()
    with Watching():
        y = checkpoint(ours, x, use_reentrant=False)
    close(torch.autograd.grad(y.sin().sum(), ours.weight), step(theirs, x)[2:3])
    loss = checkpoint(ours, x, use_reentrant=False).sin().sum()
    with FlopCounterMode(display=False):  # and here it recomputes inside one
        loss.backward()
    close(ours.weight.grad, step(theirs, x)[2])


class AfterLinear(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4, device=DEVICE), function

    def forward(self, x):
        return self.function(self.linear(x))


@pytest.mark.parametrize("how", ["layer", "transposed", "fp32 rung", "epilogue", "prepared"])
def test_a_saved_graph_runs_under_autocast(how):
    layer, _, x = twins("transposed" if how == "transposed" else "2-D reflect")
    w = layer.weight.detach()
    function = {
        "fp32 rung": lambda: tc.convert(layer, kernel="naive"),
        "epilogue": lambda: lambda x: tc.conv2d(x, w, activation="relu"),
        "prepared": lambda: tc.prepare(w, x.shape),
    }.get(how, lambda: layer)()
    with torch.no_grad():
        saved = torch.export.export(model := AfterLinear(function), (x,)).module()
        with torch.autocast(DEVICE, torch.float16):
            torch.testing.assert_close(saved(x), model(x), atol=0, rtol=0)


def test_autocast_casts_no_gradient_and_no_call_with_out(plans_run):
    ours, _, x = twins("3-D")
    y = torch.export.export(ours, (x,)).module()(x.requires_grad_())
    into = torch.compile(lambda x, out: tc.conv3d(x, x, out=out), fullgraph=True, backend="eager")
    with torch.autocast(DEVICE, torch.float16):
        y.sum().backward()
        into(x.detach(), x.new_empty(2, 2, 1, 1, 1))
    assert {plan.problem.number_format for plan in plans_run} == {"fp32"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@every_layer
def test_jit_trace(name, plans_run):
    ours, theirs, x = twins(name)
    traced = torch.jit.trace(ours, x, check_trace=False)
    plans_run.clear()
    close(traced(-x), theirs(-x))
    assert len(plans_run) == 1


def nodes(model):
    return [(node.op, node.target) for node in torch.fx.symbolic_trace(model).graph.nodes]


@every_layer
def test_fx_keeps_a_layer_as_one_node(name, plans_run):
    ours, theirs, x = twins(name)
    for layer in (ours, pickle.loads(pickle.dumps(ours)), tc.nn.Conv1d(1, 1, 1)):
        assert nodes(nn.Sequential(layer, nn.ReLU())) == nodes(nn.Sequential(theirs, nn.ReLU()))
    close(torch.fx.symbolic_trace(nn.Sequential(ours))(x), theirs(x))
    assert len(plans_run) == 1


def test_fx_on_a_released_pickle_and_on_a_users_subclass():
    model = torch.load(ROOT / "tests/data/released_02f714a/converted.pt", "cpu", weights_only=False)
    assert nodes(model)[1] == ("call_module", "0")
    mine = type("Mine", (tc.nn.Conv2d,), {})(1, 1, 1)
    assert "call_module" not in dict(nodes(nn.Sequential(mine)))


@pytest.mark.parametrize("how", ["layer", "function"])
def test_fx_where_the_input_is_a_buffer(how):
    class OnBuffer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, _, image = twins("3-D")
            self.register_buffer("image", image)

        def forward(self, x):
            if how == "layer":
                return x + self.layer(self.image)
            return x + tc.conv3d(self.image, self.layer.weight, groups=2)

    model = OnBuffer()
    close(torch.fx.symbolic_trace(model)(1.0), model(1.0))


class Selecting(nn.Module):
    def __init__(self, layer, axis):
        super().__init__()
        self.layer, self.axis = layer, axis

    def forward(self, x, mask):
        return self.layer(x.index_select(self.axis, mask.nonzero()[:, 0]))


@pytest.mark.parametrize("how", ["export", "strict export", "compile"])
@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (lambda: nn.Conv1d(2, 3, 3, padding=2), 2),
        (lambda: nn.Conv1d(2, 3, 3, padding=1), 2),
        (lambda: nn.Conv2d(2, 3, 3, 2, 1), 3),
        (lambda: nn.Conv2d(2, 3, 3), 0),
        (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1), 2),
    ],
)
def test_a_size_that_depends_on_data(make, axis, how, plans_run):
    theirs = Selecting(make().to(DEVICE), axis)
    ours = tc.convert(copy.deepcopy(theirs))
    x = torch.randn(5, 2, *[5] * len(theirs.layer.kernel_size), device=DEVICE)
    masks = torch.arange(5, device=DEVICE) < 4, torch.arange(5, device=DEVICE) > 2
    if how == "compile":
        traced = torch.compile(ours, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(ours, (x, masks[0]), strict=how != "export").module()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for mask in masks:
            close(traced(x, mask), theirs(x, mask))
    assert len(plans_run) == 2
