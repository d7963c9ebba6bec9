"""What programs and files made with the release at commit 02f714a rely on.

That release wrote the files in data/released/. Never write them again: users hold files like them.
"""

import inspect
import json
import pkgutil

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.export.passes import move_to_device_pass

import triton_conv as tc
from tests.helpers import DEVICE, ROOT
from triton_conv import cli

DATA = ROOT / "tests/data/released"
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


def saved(name):
    return torch.load(DATA / name, map_location=DEVICE, weights_only=False)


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
