"""`tc.compile` from end to end: through Inductor, and on the kernels."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import triton_conv as tc
from tests.helpers import DEVICE, run_python
from triton_conv.autotune import gpus
from triton_conv.bench.networks import UNet3d, as_if_trained
from triton_conv.core.geometry import joined
from triton_conv.pytorch.compiler import sites
from triton_conv.runtime.internals import tree_leaves
from triton_conv.tuning.models import find_convolutions

pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" and not shutil.which("g++"), reason="on a CPU, Inductor needs a C++ compiler"
)


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


class Scaled(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight * 2, self.bias)


class Block(nn.Module):
    """A residual, a slice of channels, a cat, a subclass, and steps that work in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.SiLU(True))
        self.mix = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.half_of, self.head = nn.Conv2d(8, 8, 3, 1, 1), Scaled(16, 4, 1)

    def forward(self, x):
        x = self.stem(x)
        first, second = self.mix(x).add_(x).relu_().split(8, 1)
        first = first + F.leaky_relu(self.half_of(first), 0.2)
        return F.hardswish(self.head(torch.cat([first, second], 1)))


def block(dtype=torch.float32):
    model = as_if_trained(Block().to(DEVICE), (3, 6, 7))
    return model.to(dtype), torch.randn(2, 3, 6, 7, device=DEVICE, dtype=dtype)


def gradients(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).square().mean(), [x, *model.parameters()])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@torch.no_grad()
def test_a_model_is_fused_and_channels_last_inside(dtype, tolerance, plans_run):
    model, x = block(dtype)
    y = (compiled := tc.compile(model, fullgraph=True))(x)
    close(y, expected := model(x), tolerance)
    assert y.stride() == expected.stride()
    assert [it.problem.layout for it in plans_run] == ["nchw", *["channels_last"] * 3]
    x_slice, y_slice = plans_run[2].target.inputs[0], plans_run[2].target.result
    assert x_slice.shape[1] == 8 and x_slice.stride(3) == y_slice.stride(3) == 16
    assert [(row.layer, row.fused) for row in tc.explain(compiled, x)] == [
        ("stem.0", "bias, norm, silu"), ("mix.0", "norm, residual, relu"),
        ("half_of", "bias, leaky_relu:0.2, residual"), ("head", "bias, hardswish"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_nothing_goes_stale(mode):
    (model, x), (other, _) = block(), block()
    compiled = tc.compile(model, mode=mode)
    for change in (
        *[lambda: None] * 3,  # the third call replays a CUDA graph
        lambda: model.stem[0].weight.mul_(0.5),
        lambda: model.mix[1].running_var.data.add_(1),
        lambda: tc.explain(compiled, x)[3],
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(model.half_of, "weight", nn.Parameter(-model.half_of.weight)),
    ):
        change()
        close(compiled(x), model(x))


@pytest.mark.parametrize("rank", [1, 2, 3])
@torch.no_grad()
def test_any_rank_and_size_compiles_once(rank, plans_run):
    down, up = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    model = nn.Sequential(
        down(2, 8, 2, 2), nn.GELU(), up(8, 4, 2, 2), nn.GroupNorm(2, 4), down(4, 3, 1)
    )
    compiled = tc.compile(model.to(DEVICE), dynamic=True)
    for turn, (N, *size) in enumerate([(3, 4, 6, 10), (5, 7, 5, 4)]):
        x = torch.randn(N, 2, *size[:rank], device=DEVICE)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            close(y := compiled(x), model(x))
        assert y.is_contiguous()
    assert [it.problem.layout for it in plans_run] == ["nchw", *["channels_last"] * 2] * 2


@torch.no_grad()
def test_a_residual_that_is_made_to_the_layers_size():
    def pyramid(x, w):
        y = F.conv1d(x, w, stride=2)
        return (y + F.interpolate(x[:, :, :3], y.shape[2])).relu()

    compiled, w = tc.compile(pyramid, dynamic=True), torch.randn(4, 4, 3, device=DEVICE)
    for x in (torch.randn(2, 4, length, device=DEVICE) for length in (15, 22)):
        close(compiled(x, w), pyramid(x, w))
    assert tc.explain(compiled, x, w)[0].fused == "residual, relu"


@pytest.mark.parametrize("how", ["compile", "convert"])
@pytest.mark.filterwarnings("ignore:convert left")
def test_training_has_one_backward_call_for_each_layer(how, plans_run):
    model, x = block()
    ours = copy.deepcopy(model.train())
    compiled = tc.compile(ours) if how == "compile" else torch.compile(tc.convert(ours))
    with torch.autograd.set_multithreading_enabled(False):
        found, (_, backward) = run_and_get_code(gradients, compiled, x)
    close(found, gradients(model, x))
    assert how == "convert" or all(it.is_contiguous() for it in found[1:])  # as the parameters are
    close(ours.state_dict(), model.state_dict())  # the running statistics
    assert backward.count("sites.Backward(") == (4 if how == "compile" else 3)
    assert "= torch.ops.triton_conv" not in backward
    assert plans_run[1].problem.layout == "channels_last"
    assert plans_run[1].problem.has_moments == (how == "compile")


@pytest.mark.parametrize("axes", [(0,), (0, 2, 3)], ids=["batch", "all"])
def test_training_on_sizes_that_change(axes):
    model, _ = block()
    compiled = tc.compile(model)
    for turn, size in enumerate([(2, 3, 6, 7), (4, 3, 5, 9)]):
        x = torch.randn(
            [size[i] if i in axes else (2, 3, 6, 7)[i] for i in range(4)], device=DEVICE
        )
        torch._dynamo.mark_dynamic(x.requires_grad_(), [*axes])
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = torch.autograd.grad(compiled(x).square().mean(), [x, *model.parameters()])
        close(found, gradients(model, x))


@pytest.mark.parametrize(
    ("factors", "mode", "filter_size", "widths"),
    [
        ((3,), "nearest", (4,), (2, 0)),
        ((2, 2), "nearest-exact", (3, 3), (1, 1, 1, 1)),
        ((1, 2, 4), "nearest", (3, 2, 1), (0, 0, 0, 1, 2, 0)),
    ],
)
@torch.no_grad()
def test_upsampling_and_padding_are_folded_at_any_size(factors, mode, filter_size, widths):
    layer = getattr(nn, f"Conv{len(factors)}d")(3, 4, filter_size).to(DEVICE)

    def model(x):
        return F.silu(layer(F.pad(F.interpolate(x, scale_factor=factors, mode=mode), widths)))

    compiled = tc.compile(model)
    for size in ((5, 6, 7), (7, 4, 5)):  # the second compiles again, for any size
        x = torch.randn(2, 3, *size[: len(factors)], device=DEVICE)
        x[0, 1].view(-1)[2] = torch.nan
        layer.weight.neg_()
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
    (row,) = tc.explain(compiled, x)
    assert row.problem.startswith(joined(x.shape)) and "transposed" in row.problem


AWKWARD = {
    "a pool's indices": lambda y, w: F.adaptive_max_pool3d(y, 2),
    "as_strided of a view": lambda y, w: (y[0].as_strided((2, 5), (7, 1)).sin(), F.conv3d(y, w)),
    "views as outputs": lambda y, w: y.chunk(2, 1),
    "statistics alone": lambda y, w: (
        torch.var_mean(y.detach(), (0, 2, 3, 4), correction=0)[0] * w.sum()
    ),
    "a branch": lambda y, w: torch.cond(
        y.sum() > 0, F.conv3d, lambda y, w: -F.conv3d(y, w), (y, w)
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_counts_on_torchs_strides_gets_them(name):
    def model(x, w):
        return tree_leaves(AWKWARD[name](F.conv3d(x, w), w))

    x, w = (torch.randn(it, device=DEVICE) for it in ((2, 4, 4, 4, 5), (4, 4, 2, 2, 2)))
    w.requires_grad_(name != "a branch")
    results = [function(x, w) for function in (tc.compile(model), model)]
    for outputs in results * w.requires_grad:
        outputs += torch.autograd.grad(sum(it.square().mean() for it in outputs), w)
    close(*results, 1e-3)
    assert [it.stride() for it in results[0]] == [it.stride() for it in results[1]]


@torch.no_grad()
def test_tune_finds_the_problems_that_a_compiled_model_runs():
    model, x = block()
    compiled = tc.compile(model, fullgraph=True)
    tuned = {problem.key for problem, _ in find_convolutions(compiled, x)}
    assert tuned == {row.problem for row in tc.explain(compiled, x)}


def test_a_unet_trains_under_autocast(plans_run):
    model, x = UNet3d(2, (8, 16)).to(DEVICE), torch.randn(2, 2, 4, 4, 6, device=DEVICE)
    exact = torch.cat([it.flatten() for it in gradients(model, x)])
    with torch.autocast(DEVICE, torch.float16):
        y = tc.compile(model)(x.requires_grad_())
    found = torch.autograd.grad(1000 * y.float().square().mean(), [x, *model.parameters()])
    assert (torch.cat([it.flatten() for it in found]) / 1000 - exact).norm() < 0.02 * exact.norm()
    assert {it.problem.dtype for it in plans_run} == {torch.float16}


@torch.no_grad()
def test_graph_breaks_and_what_stays_with_torch():
    def model(x, w):
        y = F.conv1d(x, w).relu()
        torch._dynamo.graph_break()
        return F.conv1d(y.double(), w.double()), tc.conv1d(y, w, residual=w[:1, :, :1]).tanh()

    x, w = torch.randn(2, 3, 9, device=DEVICE), torch.randn(3, 3, 2, device=DEVICE)
    close((compiled := tc.compile(model))(x, w), model(x, w))
    rows = sorted(tc.explain(compiled, x, w), key=lambda row: row.fused)
    assert [row.fused for row in rows] == ["", "relu", "residual"]
    assert "float64" in rows[0].reason and rows[2].unfused.startswith("tanh, since")


@torch.no_grad()
def test_tf32_follows_torchs_flag_in_each_call(plans_run):
    x = torch.ones(2, 2, 2, device=DEVICE)
    for precision in ("torch", "fp32"):
        compiled = tc.compile(lambda x: F.conv1d(x, x), precision=precision)
        for allowed in (False, True):
            torch.backends.cudnn.allow_tf32 = allowed
            compiled(x)
    assert [it.problem.precision for it in plans_run] == ["fp32", "tf32", "fp32", "fp32"]


@torch.no_grad()
def test_other_models_and_the_users_own_pass_are_untouched(plans_run):
    before, seen, x = config.get_config_copy(), [], torch.ones(2, 2, 2, device=DEVICE)
    tc.compile(lambda x: F.conv1d(x, x), options={"post_grad_custom_pre_pass": seen.append})(x)
    torch.compile(lambda x: F.conv1d(x, x))(x)
    assert len(plans_run) == len(seen) == 1 and config.get_config_copy() == before


SECOND_PROCESS = f"""
import os, torch
os.environ["TRITON_INTERPRET"] = "{int(DEVICE == "cpu")}"
from torch._dynamo.utils import counters
torch.backends.cudnn.allow_tf32 = False
model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.ReLU()).to("{DEVICE}")
x = torch.randn(1, 2, 9, device="{DEVICE}")
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="triton_conv")(x), model(x))
from triton_conv.runtime.cache import plans
print(counters["inductor"]["fxgraph_cache_hit"], bool(plans))
"""


def test_the_entry_point_and_inductors_cache(tmp_path):
    if "triton_conv" not in torch.compiler.list_backends():
        pytest.skip("the entry point needs the package to be installed")
    cache = str(tmp_path)
    outputs = [run_python("-c", SECOND_PROCESS, TORCHINDUCTOR_CACHE_DIR=cache) for _ in range(2)]
    assert [it.stdout.split() for it in outputs] == [["0", "True"], ["1", "True"]], outputs


def test_bad_arguments_are_named():
    x = torch.ones(2, 2, 2, device=DEVICE)
    for words, options in (
        ("precision", {"precision": "fp64"}),
        ("takes no backend", {"backend": "inductor"}),
        ("turn cpp_wrapper off", {"options": {"cpp_wrapper": True}}),
        ("mode=quick", {"mode": "quick"}),
    ):
        with pytest.raises(Exception, match=words):
            tc.compile(torch.sin, **options)(x)
    with pytest.raises(RuntimeError, match="bias"):
        tc.compile(lambda x: F.conv1d(x, x, x[0, 0, :1].repeat(3)))(x)


@pytest.fixture
def loads(monkeypatch):
    """The plans that sites ask to compile together, as they do on a GPU."""
    batches = []
    monkeypatch.setattr(sites, "gpus", SimpleNamespace(INTERPRETED=False, gpu_of=gpus.gpu_of))
    monkeypatch.setattr(sites, "load_all", lambda plans: batches.append([it for it, _ in plans]))
    with config.patch(force_disable_caches=True):  # so that the sites are made anew
        yield batches


@torch.no_grad()
def test_a_graphs_kernels_compile_side_by_side(loads):
    model, x = block()
    compiled = tc.compile(model)
    tc.explain(compiled, x)
    assert loads == []
    close([compiled(x), compiled(x)], [model(x)] * 2)
    assert [len(it) for it in loads] == [4]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_that_depends_on_data(loads):
    def model(x, w):
        return F.conv1d(F.conv1d(x[x[:, 0, 0] > 0], w).relu(), w).square().sum()

    compiled, w = tc.compile(model, fullgraph=True), torch.randn(3, 3, 2, device=DEVICE)
    for x in torch.randn(2, 9, 3, 7, device=DEVICE):
        close(*(torch.autograd.grad(it(x, w.requires_grad_()), w) for it in (compiled, model)))
    assert len(loads) == 2


@pytest.mark.gpu
def test_training_in_cuda_graphs():
    model, x = block()
    compiled = tc.compile(model.train(), mode="reduce-overhead")
    counters.clear()
    for _ in range(4):
        close(gradients(compiled, x.normal_()), gradients(model, x))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@torch.no_grad()
@config.patch(freezing=True)
def test_freezing_folds_the_norm_into_the_weight():
    (model, x), (other, _) = block(), block()
    for it in (model, other):  # the second must not get the first one's weights from a cache
        torch.compiler.reset()
        close((compiled := tc.compile(it))(x), it(x))
    assert tc.explain(compiled, x)[0].fused == "bias, silu"
