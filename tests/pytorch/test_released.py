"""What programs and files made with a release rely on.

Each release wrote the files in its folder of data/. Never write them again: users hold files like
them.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.export.passes import move_to_device_pass

import triton_conv as tc
from tests.helpers import DEVICE, ROOT, run_python
from tools.docs import studies
from triton_conv import cli

DATA, LATER = (ROOT / f"tests/data/released_{commit}" for commit in ("02f714a", "984b5eb"))
INTERFACE = json.loads((DATA / "interface.json").read_text())
VALUES = {  # one config of each rung, in the order of its keys
    "naive": (128,),
    "tiled": (128, 8, 16),
    "im2col": (32, 64, 32),
    "implicit_gemm": (64, 64, 16, True),
    "tensor_core": (64, 32, 64),
    "fft": (16, 16, 16, 8, 32),
    "fft_repair": (16, 16, 16, 8, 32, 1),
    "depthwise": (8, 128, False),
}


def config_of(kernel):
    keys = INTERFACE["config keys"][kernel].split()
    return triton.Config(dict(zip(keys, VALUES[kernel], strict=True)), num_stages=2)


def operands():
    generator = torch.Generator(DEVICE).manual_seed(0)
    shapes = (2, 1, 7, 6), (3, 1, 3, 2), (3,)
    return [torch.randn(shape, generator=generator, device=DEVICE) for shape in shapes]


def assert_convolved(y, x, w, bias, *options):
    torch.testing.assert_close(y, F.conv2d(x.double(), w.double(), bias.double(), *options).float())


@pytest.mark.parametrize(("name", "signature"), INTERFACE["functions"].items())
def test_a_function_takes_the_same_arguments_and_needs_no_more(name, signature):
    then = inspect.signature(eval(f"lambda {signature}: None")).parameters
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    for position, old in enumerate(then.values()):
        assert now[old.name].kind == old.kind
        assert old.kind == old.KEYWORD_ONLY or [*now][position] == old.name
        assert old.default is ... or now[old.name].default == old.default
    added = [now[name] for name in now.keys() - then.keys()]
    assert all(it.default is not it.empty or it.kind == it.VAR_KEYWORD for it in added)


@pytest.mark.parametrize(("command", "flags"), INTERFACE["flags"].items())
def test_a_command_has_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize(("name", "schema"), INTERFACE["schemas"].items())
def test_operator_schemas(name, schema):
    assert tc.conv2d  # its first use registers the operators
    assert str(getattr(torch.ops.triton_conv, name).default._schema) == schema


def test_the_operators_called_by_hand():
    assert tc.conv2d
    (x, w, bias), ops = operands(), torch.ops.triton_conv
    shared = [2, 1], [1, 0], [1, 0], [1, 1], 1, "implicit_gemm", "fp32", True
    y = ops.convolution(x, w, bias, False, "64x64x16 along_pixels w4 s2", *shared)
    assert_convolved(y, x, w, bias, (2, 1), (1, 0))
    dx = torch.nn.grad.conv2d_input(x.shape, w.double(), y.double(), (2, 1), (1, 0))
    dw = torch.nn.grad.conv2d_weight(x.double(), w.shape, y.double(), (2, 1), (1, 0))
    torch.testing.assert_close(ops.convolution(y, w, None, True, "", *shared), dx.float())
    torch.testing.assert_close(ops.weight_gradient(x, y, w.shape, False, *shared), dw.float())
    torch.testing.assert_close(ops.bias_gradient(y), y.sum((0, 2, 3)))


@pytest.mark.parametrize("kernel", VALUES)
def test_a_config_in_a_call(kernel):
    x, w, bias = operands()
    y = tc.conv2d(x, w, bias, (2, 1), 1, kernel=kernel, config=config_of(kernel))
    assert_convolved(y, x, w, bias, (2, 1), 1)


def test_explain_and_prepare():
    x, w, bias = operands()
    told = tc.explain(x, w, kernel="tensor_core", config=config_of("tensor_core"))
    assert (told.problem, told.kernel) == ("2x1x7x6 * 3x1x3x2 fp32 nchw", "tensor_core")
    assert (told.config, told.source) == (config_of("tensor_core"), "argument") and told.reasons
    layer = tc.prepare(w, x.shape, bias, padding=1)
    assert isinstance(layer, pkgutil.resolve_name("triton_conv.api:Prepared"))
    assert_convolved(layer(x), x, w, bias, 1, 1)


def saved(name, folder=DATA):
    return torch.load(folder / name, map_location=DEVICE, weights_only=False)


def test_a_pickled_converted_model_runs_and_trains():
    model, example = saved("converted.pt"), saved("example.pt")
    assert type(model[0]) is tc.nn.Conv2d and model[0].kernel == "tensor_core"
    torch.testing.assert_close(y := model(example["x"]), example["y"].float())
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])  # no other rung's could be pickled
def test_a_pickled_prepared_layer(kernel):
    file, x = saved("prepared.pt"), operands()[0]
    assert_convolved(file["layers"][kernel](x), x, file["weight"], file["bias"], (2, 1), 1)


def test_a_pickled_fx_graph():
    x, layer = torch.randn(1, 4, 5, 5, device=DEVICE), saved("converted.pt")[2]
    assert_convolved(saved("traced.pt")(x), x, layer.weight, layer.bias, 1, 1, 1, 4)


def test_an_exported_program():
    assert tc.conv2d
    program = move_to_device_pass(torch.export.load(DATA / "exported.pt2"), DEVICE)
    example = saved("example.pt")
    torch.testing.assert_close(program.module()(example["x"][:1]), example["y"][:1].float())


@pytest.fixture
def later():
    """The operands of all the later release's files, and its prepared layers."""
    return SimpleNamespace(**saved("prepared.pt", LATER))


def close_to_float64(result, expected):
    torch.testing.assert_close(result, expected.float(), rtol=0, atol=5e-5)


def test_prepared_layers_of_version_3(later):
    expected = F.conv2d(later.x.double(), later.weight.double(), later.bias.double(), 1, 1)
    assert len(later.layers) == 7
    for layer in later.layers.values():
        close_to_float64(layer(later.x), expected)


def test_an_export_with_the_prepared_and_the_fused_operator(later):
    program = move_to_device_pass(torch.export.load(LATER / "exported.pt2"), DEVICE)
    layer = later.weight.double(), later.bias.double(), 1, 1
    expected = F.silu(F.conv2d(F.conv2d(later.x.double(), *layer), *layer) + later.residual)
    close_to_float64(program.module()(later.x, later.residual), expected)


def test_an_fx_graph_with_an_epilogue_and_a_transposed_layer(later):
    w = later.weight.double()
    hidden = F.relu(F.conv2d(later.x.double(), w, None, 1, 1) + later.residual)
    result = saved("traced.pt", LATER)(later.x, later.residual)
    close_to_float64(result, F.conv_transpose2d(hidden, w, None, 2, 1, 1))


def test_a_graph_of_a_backward_pass(later):
    given, dy = (later.x, later.weight, later.bias), later.residual
    exact = [it.double().requires_grad_() for it in given]
    expected = torch.autograd.grad(F.conv2d(*exact, 1, 1), exact, dy.double())
    for result, wanted in zip(saved("backward.pt", LATER)(*given, dy), expected, strict=True):
        close_to_float64(result, wanted)


@pytest.mark.parametrize(
    "path", [DATA / "prepared.pt", LATER / "traced.pt"], ids=["layer", "graph"]
)
def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package(path):
    done = run_python("-c", f"import torch; torch.load({str(path)!r}, 'cpu', weights_only=False)")
    assert done.returncode == 0, done.stderr


def test_a_tuning_study_of_version_2(tmp_path):
    shutil.copytree(ROOT / "docs/results/tuning", tmp_path / "tuning")
    path = shutil.copy(LATER / "tuning_study.json", tmp_path / "tuning/study.json")
    kept, read = json.loads(Path(path).read_text()), studies.tuning(tmp_path)
    assert kept["version"] == 2 and read.cores == kept["cores"]
    assert {"cold": read.cold, "again": read.again} == kept["seconds"]
