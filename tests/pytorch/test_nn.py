"""`triton_conv.nn` and `convert`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import triton_conv as tc
from tests.helpers import DEVICE


def assert_same_layer(name, *arguments, call=(), **keywords):
    torch.manual_seed(0)
    theirs = getattr(nn, name)(*arguments, **keywords, device=DEVICE)
    ours = getattr(tc.nn, name)(*arguments, **keywords, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 2, *[4] * int(name[-2]), device=DEVICE)
    y = ours(x, *call)
    torch.testing.assert_close(y, theirs.double()(x.double(), *call).float())
    return y


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "Conv3d"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_loads_torchs_state_and_pads_as_it_does(name, mode):
    assert_same_layer(name, 2, 3, 2, 2, 1, padding_mode=mode)


def test_same_padding_of_an_even_filter_in_another_mode():
    assert_same_layer("Conv2d", 2, 4, (2, 3), padding="same", padding_mode="reflect", groups=2)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_takes_an_output_size(rank):
    y = assert_same_layer(f"ConvTranspose{rank}d", 2, 1, 3, 2, 1, call=[[8] * rank])
    assert y.shape[2:] == (8,) * rank


class Standardised(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


@pytest.mark.quick
def test_convert_changes_the_classes_and_nothing_else():
    shared, calls = nn.Conv1d(2, 2, 3, padding=1), []
    normed = parametrizations.weight_norm(nn.ConvTranspose1d(2, 2, 2, 2))
    model = nn.Sequential(shared, nn.Sequential(shared, normed), Standardised(2, 2, 2)).to(DEVICE)
    before, parameters = copy.deepcopy(model).double(), [*model.parameters()]
    shared.register_forward_hook(lambda *_: calls.append(1))

    with pytest.warns(UserWarning, match=r"1 of 3 .* Standardised \(such as 2\)") as heard:
        assert tc.convert(model) is model
    assert len(heard) == 1
    assert type(shared) is tc.nn.Conv1d and isinstance(normed, tc.nn.ConvTranspose1d)
    assert type(model[2]) is Standardised and not isinstance(before[1][1], tc.nn.ConvTranspose1d)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(1, 2, 5, device=DEVICE)
    y, expected = model[:2](x), before[:2](x.double())
    torch.testing.assert_close(y, expected.float())
    assert len(calls) == 2
    y.sum().backward(), expected.sum().backward()
    for ours, theirs in zip(model[:2].parameters(), before[:2].parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float())
    assert type(parametrize.remove_parametrizations(normed, "weight")) is tc.nn.ConvTranspose1d


def test_convert_takes_a_lone_layer_and_new_settings_and_survives_pickling():
    layer = tc.convert(tc.convert(nn.Conv2d(2, 2, 1)), kernel="fft", precision="tf32")
    assert "kernel='fft', precision='tf32'" in repr(pickle.loads(pickle.dumps(layer)))


def test_convert_and_revert_say_what_they_leave():
    with pytest.warns(UserWarning, match="LazyConv2d .* has not run.*enabled"):
        tc.convert(nn.LazyConv2d(2, 1))
    with pytest.warns(UserWarning, match="found no convolution layer"):
        tc.convert(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="revert left .* Mine"):
        tc.revert(type("Mine", (tc.nn.Conv2d,), {})(1, 1, 1))


def test_skip_init():
    assert torch.nn.utils.skip_init(tc.nn.Conv2d, 2, 3, 1, device=DEVICE).weight.shape[0] == 3


def test_wrong_calls_change_nothing():
    layer = nn.Conv2d(2, 2, 1)
    with pytest.raises(ValueError, match="kernel must be one of"):
        tc.convert(layer, kernel="fast")
    with pytest.raises(TypeError, match="model must be a torch.nn.Module"):
        tc.convert([layer])
    with pytest.raises(ValueError, match="precision must be"):
        tc.nn.Conv2d(2, 2, 1, precision="fp8")
    assert type(layer) is nn.Conv2d
