"""Calls that other convolution libraries have got wrong: odd tensors, tracers and torch's tools."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import nn
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

import triton_conv as tc
from tests.helpers import DEVICE, ROOT, assert_right, layer_case, random_case, run_python
from tests.pytorch.test_operators import BACKEND, LAYERS
from triton_conv.autotune import configs, store
from triton_conv.tuning import models

INTERPRET = {"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {}


def lazy_zeros(like):
    return torch._efficientzerotensor(like.shape, device=like.device)


def sign_loss(convolve, x, w):
    return torch.autograd.grad(convolve(x, w).sgn().sum(), (x, w))


def sign_loss_of_a_slice(convolve, x, w):
    y = convolve(x, w)
    return torch.autograd.grad(torch.cat([torch.ones_like(y), y]).sgn().sum(), (x, w))


def gradient_penalty(convolve, x, w):
    y = convolve(x, w)
    (dx,) = torch.autograd.grad(F.l1_loss(y, torch.ones_like(y)), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), (x, w), materialize_grads=True)


def batched_gradients(convolve, x, w):
    y = convolve(x, w)
    return torch.autograd.grad(y, (x, w), torch.stack([y, y.cos()]), is_grads_batched=True)


def zeros_as_operands(convolve, x, w):
    y = convolve(lazy_zeros(x).to(x.dtype), w) + convolve(x, lazy_zeros(w).to(w.dtype))
    return y, *torch.autograd.grad(y.cos().sum() + y.sum(), (x, w))


def escaped_from_a_transform(convolve, x, w):
    escaped = []
    torch.func.grad(lambda x: escaped.append(2 * x) or x.sum())(x.detach())
    return convolve(escaped[0], w.detach())


@pytest.mark.awkward
@pytest.mark.parametrize(
    "use",
    [
        sign_loss,
        sign_loss_of_a_slice,
        gradient_penalty,
        batched_gradients,
        zeros_as_operands,
        escaped_from_a_transform,
    ],
)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose1d", "enabled"])
def test_tensors_with_no_memory_of_their_own(use, name):
    torch.manual_seed(0)
    shapes = ((2, 2, 4), (2, 3, 2)) if name.endswith("1d") else ((2, 2, 4, 3), (3, 2, 2, 2))
    x, w = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes)
    torchs = getattr(F, name, F.conv2d)
    if name == "enabled":
        ours = tc.enabled(precision="fp32")(use)(torchs, x, w)
    else:
        ours = use(getattr(tc, name), x, w)
    exact = use(torchs, x.double(), w.double())
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_a_tensor_whose_memory_was_freed_is_refused():
    case = random_case((1, 2, 4, 4), (2, 2, 2, 2))
    with pytest.raises(ValueError, match="out has no memory"):
        case.convolve(out=lazy_zeros(case.poisoned_output()))
    views = case.w[:1], case.w[1:]
    case.w.untyped_storage().resize_(0)  # as sharded training does between uses
    for view in views:
        with pytest.raises(ValueError, match="has no memory"):
            tc.conv2d(case.x, view)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


FREE = {0: Dim("n"), 2: Dim("h", min=4), 3: Dim("w", min=4)}
SYMBOLIC = {  # the function of a library, and the free axes of the input and the weight
    "image": (lambda it, x, w: it.conv2d(x, w, None, 1, 1), FREE, {}),
    "stride": (lambda it, x, w: it.conv2d(x, w, None, 2, 2), FREE, {}),
    "transposed": (lambda it, x, w: it.conv_transpose2d(x, w, None, 2, 1, 1), FREE, {}),
    "groups": (
        lambda it, x, w: it.conv2d(x, w[:, :1], groups=x.shape[1]),
        {1: (channels := Dim("c", min=2))},
        {0: channels},
    ),
    "padding": (lambda it, x, w: it.conv2d(x, w, None, 1, (x.shape[2], 1)), FREE, {}),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", SYMBOLIC)
def test_export_with_sizes_that_have_no_maximum(name, strict):
    function, *free = SYMBOLIC[name]
    x, w = torch.randn(2, 3, 6, 5, device=DEVICE), torch.randn(3, 3, 3, 3, device=DEVICE)
    module = Calls(lambda x, w: function(tc, x, w))
    program = torch.export.export(module, (x, w), dynamic_shapes=free, strict=strict)
    x, w = (
        torch.randn([n + (axis in axes) for axis, n in enumerate(it.shape)], device=DEVICE)
        for it, axes in zip((x, w), free, strict=True)
    )
    torch.testing.assert_close(program.module()(x, w), function(F, x.double(), w.double()).float())


def test_a_config_is_the_same_in_any_key_order(plans_run, some_gpu):
    blocks = {"BLOCK_TAPS": 16, "BLOCK_PIXELS": 64, "BLOCK_K": 8, "ALONG_PIXELS": False}
    case, config = layer_case((1, 2, 5, 5), (3, 2, 2, 2)), triton.Config(blocks)
    case.convolve("implicit_gemm", config=config)
    with FlopCounterMode(display=False):  # which sends the call through the operator
        case.convolve("implicit_gemm", config=config)
    fields = json.loads(json.dumps(configs.to_json(config), sort_keys=True))
    store.save(some_gpu, [store.Entry("implicit_gemm", case.problem.key, fields, 1.0, "3.6.0")])
    case.convolve("implicit_gemm")
    found = [plan.config for plan in plans_run if plan.problem == case.problem]
    assert [(it.kwargs, configs.label(it)) for it in found] == [(blocks, "64x8x16 w4 s3")] * 3


def test_a_saved_export_loads_after_the_import_that_the_docs_give(tmp_path):
    line = "import triton_conv.api"
    assert f"`{line}`" in (ROOT / "docs/pytorch.md").read_text()
    case = random_case((1, 1, 3, 3), (1, 1, 3, 3))
    layer = tc.prepare(case.w.fill_(1), case.x.shape, kernel="tensor_core")
    module = Calls(lambda x, w: tc.conv2d(x, w) + layer(x))
    for strict in (True, False):
        program = torch.export.export(module, (case.x, case.w), strict=strict)
        assert len(program.constants) == 1  # the weight, and nothing that the rung made of it
    torch.export.save(program, tmp_path / "model.pt2")
    script = f"""import sys, torch\n{line}
x = torch.ones(1, 1, 3, 3, device={DEVICE!r})
print(torch.export.load(sys.argv[1]).module()(x, 2 * x).item())"""
    done = run_python("-c", script, tmp_path / "model.pt2", **INTERPRET)
    assert done.stdout == "27.0\n", done.stderr


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", [*LAYERS, "groups"])
def test_the_flop_counter_gives_torchs_count(name):
    case = LAYERS.get(name, lambda: layer_case((1, 4, 5, 5), (6, 2, 2, 2), groups=2))()
    assert flops(case.on_triton()) == flops(tc.enabled()(case.in_torch())) > 0
    if name != "1-D":  # for padding="same", torch counts a gradient for the padded input
        assert flops(case.on_triton()) == flops(case.in_torch())


def test_the_first_use_may_be_inside_the_flop_counter():
    script = f"""import torch, triton_conv as tc
from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(1, 1, 3, device={DEVICE!r})
with FlopCounterMode(display=False) as counter:
    tc.conv1d(x, x)
print(counter.get_total_flops())"""
    done = run_python("-c", script, **INTERPRET)
    assert done.stdout == "6\n", done.stderr


def test_the_profiler_shows_each_pass_by_its_rung():
    case = layer_case((1, 2, 5, 5), (3, 2, 2, 2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case.convolve("tensor_core")
    rungs = "tensor_core", "tensor_core_weight_gradient"
    expected = {"TritonConv", "TritonConvBackward", *(f"triton_conv::{it}" for it in rungs)}
    assert expected <= {event.name for event in profile.events()}


def test_convert_keeps_a_layers_own_settings_unless_told_otherwise():
    model = nn.Sequential(tc.nn.Conv2d(1, 1, 1, kernel="fft", precision="tf32"), nn.Conv2d(1, 1, 1))

    def settings(**told):
        return [(layer.kernel, layer.precision) for layer in tc.convert(model, **told)]

    assert settings() == [("fft", "tf32"), ("auto", "fp32")]
    assert settings(precision="torch") == [("fft", "torch"), ("auto", "torch")]
    assert settings(kernel="auto") == [("auto", "torch")] * 2


@pytest.mark.parametrize("own", [3, None, nn.Parameter(torch.ones(2))], ids=type)
def test_convert_keeps_an_attribute_that_means_something_else(own, plans_run):
    layer = nn.Conv2d(1, 1, 1, device=DEVICE)
    layer.kernel = own
    pickle.loads(pickle.dumps(tc.convert(tc.convert(layer), kernel="tiled")))(layer.weight)
    assert layer.kernel is own and plans_run[0].rung.name == "tiled"
    assert tc.revert(layer).kernel is own and not hasattr(layer, "precision")


@pytest.mark.parametrize("kernel", ["implicit_gemm", "naive"])
def test_autocast_casts_up_for_a_rung_that_takes_only_fp32(kernel):
    layer = tc.nn.Conv2d(2, 2, 2, kernel=kernel, device=DEVICE)
    x = torch.randn(1, 2, 3, 3, device=DEVICE, dtype=torch.float16, requires_grad=True)
    with torch.autocast(DEVICE, torch.float16):
        y, held = layer(x), tc.prepare(layer.weight, x.shape, layer.bias, kernel=kernel)(x)
    assert torch.equal(y, layer(x.float())) and torch.equal(y, held)
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float16


def test_tune_takes_lazy_layers_and_keyword_inputs(monkeypatch):
    monkeypatch.setattr(models.Session, "tune", lambda self, problem, *_: problem.key)
    model = nn.Sequential(nn.LazyConv2d(3, 2), nn.LazyBatchNorm2d()).to(DEVICE)
    tuned = tc.tune(model, input=torch.randn(2, 2, 4, 4, device=DEVICE), progress=False)
    assert [key.rsplit(maxsplit=2)[0] for key in tuned] == ["2x2x4x4 * 3x2x2x2"]
    assert model[1].num_batches_tracked == 0


PREPARED = {
    "1-D": ((2, 2, 9), (3, 2, 3), 2, 1),
    "2-D": ((2, 2, 5, 4), (3, 2, 3, 2), 1, "same"),
    "3-D": ((1, 4, 3, 4, 4), (2, 2, 2, 3, 2), 1, 1, 1, 2),
}


@pytest.mark.usefixtures("few_fft_programs")
@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core", "fft"])
@pytest.mark.parametrize("name", PREPARED)
def test_prepare_in_every_rank_holds_all_the_weights_work(name, kernel, plans_run):
    case = random_case(*PREPARED[name], bias=True)
    layer = pickle.loads(pickle.dumps(case.prepared(kernel=kernel).func))
    assert_right(layer(case.x), case)
    assert torch.equal(layer(case.x[0]), case.convolve(kernel)[0])
    copies = (
        launch.args[0]
        for launch in plans_run[0].program.launches
        if launch.kernel.__name__ == "copy_kernel"
    )
    assert not any(source and source.ptr and source.ptr.buffer == 1 for source in copies)


@pytest.mark.parametrize("name", PREPARED)
@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core"])
def test_a_prepared_layer_compiles_whole(name, kernel, plans_run):
    torch.compiler.reset()
    case = random_case(*PREPARED[name], bias=True)
    layer, x = case.prepared(kernel=kernel).func, case.x.requires_grad_()
    results = []
    for it in (layer, copy.deepcopy(layer)):  # a copy has not transformed its weight yet
        y = torch.compile(lambda x, it=it: -it(x), fullgraph=True, backend=BACKEND)(x)
        results += [(y, *torch.autograd.grad(y.square().sum(), x))]
    assert len(plans_run[0].target.inputs) == 3 + 2 * (kernel == "tensor_core")
    expected = -layer(x)
    torch.testing.assert_close(
        results, [(expected, *torch.autograd.grad(expected.square().sum(), x))] * 2
    )


def test_the_prepared_operator_checks_what_it_is_handed():
    case = random_case((1, 2, 4, 4), (3, 2, 2, 2))
    layer = case.prepared(kernel="tensor_core").func
    held, operator = [it[:1] for it in layer.transform()], torch.ops.triton_conv.prepared
    assert flops(lambda: layer(case.x)) == case.problem.flops
    with pytest.raises(ValueError, match="held is not what tensor_core makes"):
        operator(case.x, case.w, None, held, layer._text)
    with pytest.raises(ValueError, match="version 4"):
        operator(case.x, case.w, None, [], layer._text.replace('"version": 3', '"version": 4'))
