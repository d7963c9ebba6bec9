"""The `torch.library` operators, and the parts of torch that must be able to see through a call."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import triton_conv as tc
from tests.helpers import DEVICE, assert_right, check_layer, layer_case, run_python
from triton_conv.autotune.rungs.implicit_gemm import gather_config
from triton_conv.bench import timing
from triton_conv.core.problem import torch_call
from triton_conv.pytorch import operators
from triton_conv.pytorch.request import operator_options

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"  # on a CPU the first needs a C++ compiler
LAYERS = {
    "1-D": lambda: layer_case((2, 2, 7), (3, 2, 2), 1, "same"),
    "2-D channels-last": lambda: layer_case((2, 2, 6, 5), (3, 2, 3, 2), 2, layout="channels_last"),
    "3-D transposed": lambda: layer_case((2, 2, 2, 3, 2), (2, 3, 2, 1, 2), 2, output_padding=1),
}


def leaves(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("name", LAYERS)
def test_opcheck(name):
    case = LAYERS[name]()
    layer, (x, w, bias, dy) = case.problem, leaves(case.x, case.w, case.bias, case.dy)
    options = operator_options(layer.geometry, layer.transposed, "auto", "fp32")
    shapes = x.shape, w.shape, layer.layout == "channels_last"
    for operator, arguments in (
        (operators.convolution, (x, w, bias, *options)),
        (operators.convolution_backward, (dy, x, w, [True] * 3, *shapes, *options)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", LAYERS)
def test_compiles_whole(name):
    torch.compiler.reset()
    case = LAYERS[name]()
    function, options = getattr(tc, torch_call(case.problem)[0]), case.options
    compiled = torch.compile(lambda *a: function(*a, **options), fullgraph=True, backend=BACKEND)
    y = compiled(*(operands := leaves(case.x, case.w, case.bias)))
    results = y, *torch.autograd.grad(y, operands, case.dy)
    assert all(map(torch.equal, results, check_layer(case)))


def test_a_converted_model_compiles_once_for_any_size():
    torch.compiler.reset()
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3, 2, 1), torch.nn.ReLU(), torch.nn.ConvTranspose2d(3, 2, 2, 2)
    )
    tc.convert(model.to(DEVICE))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)
    for turn, shape in enumerate([(4, 2, 7, 8), (5, 2, 10, 9)]):
        (x,) = leaves(torch.randn(shape, device=DEVICE))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            ours, eager = (
                torch.autograd.grad(f(x).sum(), [x, model[0].weight]) for f in (compiled, model)
            )
        torch.testing.assert_close(ours, eager)


def test_keywords_autocast_and_out_survive_compilation():
    torch.compiler.reset()
    case, config = LAYERS["2-D channels-last"](), gather_config(16, 16, 16, warps=1)

    def run(x, w, out):
        tc.conv2d(x, w, stride=2, kernel="implicit_gemm", config=config, out=out)
        with torch.autocast(DEVICE, torch.float16):
            return tc.cudnn_convolution(x, w, [0, 0], [2, 2], [1, 1], 1, False, True, False)

    outs = [torch.full_like(case.dy, torch.nan) for _ in range(2)]
    y = torch.compile(run, fullgraph=True, backend=BACKEND)(case.x, case.w, outs[0])
    assert y.dtype == torch.float16
    assert torch.equal(y, run(case.x, case.w, outs[1])) and torch.equal(*outs)


def test_the_first_use_may_be_inside_torch_compile():
    script = f"""
import torch, triton_conv as tc
x = torch.ones(1, 1, 3, device={DEVICE!r})
print(torch.compile(lambda x: tc.conv1d(x, x), fullgraph=True, backend="eager")(x).item())
"""
    done = run_python("-c", script, **({"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {}))
    assert done.stdout == "3.0\n", done.stderr


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_tracers_meta_tensors_and_vmap_see_the_operator():
    case, model = LAYERS["1-D"](), tc.nn.Conv1d(2, 3, 2, device=DEVICE).requires_grad_(False)
    other, expected = -case.x, model(-case.x)
    assert torch.equal(make_fx(model)(case.x)(other), expected)
    assert torch.equal(torch.fx.symbolic_trace(model)(other), expected)
    assert torch.equal(torch.export.export(model, (case.x,)).module()(other), expected)
    torch.testing.assert_close(torch.vmap(model)(other), expected)
    assert model.to("meta")(other.to("meta")).shape == expected.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": [0]}, "stride must be at least 1"),
        ({"before": [0, 0]}, "must all have"),
        ({"after": [5]}, "shape"),
    ],
)
def test_an_operator_checks_its_own_arguments(change, message):
    case = LAYERS["1-D"]()
    options = operator_options(case.problem.geometry, False, "auto", "fp32")._replace(**change)
    shapes = case.x.shape, case.w.shape, False
    with pytest.raises(ValueError, match=message):
        operators.convolution_backward(case.dy, case.x, case.w, [True] * 3, *shapes, *options)


@pytest.mark.filterwarnings("error:Grad strides do not match")
def test_distributed_data_parallel(tmp_path):
    model = tc.nn.Conv2d(2, 3, 3, device=DEVICE).to(memory_format=torch.channels_last)
    alone, x = copy.deepcopy(model), torch.randn(2, 2, 5, 5, device=DEVICE)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        shared = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # the second step fails if a gradient went missing in the first
            shared(x).square().sum().backward()
            alone(x).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert torch.equal(model.weight.grad, alone.weight.grad)
    assert torch.equal(model.bias.grad, alone.bias.grad)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_captured_training_step_sees_new_data(name):
    case = LAYERS[name]()
    check_layer(case, "tensor_core")
    replay = timing.as_graph_replay(case.on_triton("tensor_core"))
    case.x.normal_(), case.w.normal_(), case.dy.normal_()
    assert_right(replay(), case)


@pytest.mark.gpu
def test_launches_on_the_current_stream():
    case, side = LAYERS["3-D transposed"](), torch.cuda.Stream()
    check_layer(case)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # a launch on any other stream would overtake the new data
        case.x.normal_(), case.dy.normal_()
        results = case.on_triton()()
    side.synchronize()
    assert_right(results, case)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("name", LAYERS)
def test_launches_on_the_tensors_own_device(name):
    case = LAYERS[name]()
    check_layer(type(case).random(case.problem, "cuda:1", bias=True, backward=True))
    assert torch.cuda.current_device() == 0
