"""Who runs a model's convolutions: `explain` says, and `revert` gives them back to torch."""

import io

import pytest
import torch
from torch import nn

import triton_conv as tc
from tests.helpers import DEVICE
from tests.pytorch.test_enabled import network


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_explain_lists_every_convolution_and_who_runs_it(mode):
    model, x = network()
    with pytest.warns(UserWarning, match="left 1 of 2"):
        tc.convert(model, kernel="tensor_core")
    state = torch.get_rng_state()
    with mode():
        rows = tc.explain(model, input=x)
    assert [(row.layer, row.kernel) for row in rows] == [
        ("0", "tensor_core"), ("2", "torch"), ("3", "torch"),
    ]  # fmt: skip
    assert "use triton_conv.enabled()" in rows[1].reason and "1 of 3 convolutions" in str(rows)
    assert torch.equal(state, torch.get_rng_state())

    with mode(), tc.enabled():
        assert "3 of 3 convolutions" in str(tc.explain(torch.compile(model, backend="eager"), x))
        reasons = {row.reason for row in tc.explain(model.double(), x.double())}
    assert reasons == {"the kernels do not take torch.float64"}
    with pytest.raises(ValueError, match="not on meta"):
        tc.explain(model.to("meta", torch.float32), x.to("meta"))
    assert str(tc.explain(torch.sin, x)).startswith("0 of 0")


def test_explain_has_the_gradients_too():
    model, x = network()
    with tc.enabled(kernel="tensor_core"):
        rows = tc.explain(model, x.detach()).gradients
        with torch.no_grad():
            assert not tc.explain(model, x).gradients
    assert [row.layer for row in rows] == ["0", "2", "2", "3", "3"]
    assert [row.kernel for row in rows[1:3]] == ["tensor_core", "tensor_core_weight_gradient"]
    found = tc.explain(x, model[0].weight, kernel="pointwise", pass_="weight_gradient")
    assert found.kernel == "pointwise_weight_gradient"
    with pytest.raises(ValueError, match="pass must be one of"):
        tc.explain(x, model[0].weight, pass_="backward")


def test_a_reverted_model_needs_nothing_of_this_package():
    model, x = network()
    model = model[:2].append(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 1, 1).to(DEVICE)))
    expected, text, attributes = model(x), repr(model), set(vars(model[0]))
    assert tc.revert(tc.convert(model, kernel="tiled")) is model
    assert repr(model) == text and set(vars(model[0])) == attributes
    assert torch.equal(model(x), expected)
    assert "triton_conv" not in str(torch.export.export(model, (x,)).graph)
    torch.save(model[:2], file := io.BytesIO())
    assert b"triton_conv" not in file.getvalue()
