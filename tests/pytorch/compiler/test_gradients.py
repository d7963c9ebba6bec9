"""Where a compiled backward pass writes its gradients."""

import pytest
import torch
import torch.nn.functional as F

import triton_conv as tc
from tests.helpers import DEVICE
from tests.pytorch.compiler.test_backend import _afresh, close, pytestmark  # noqa: F401


def step(function, given):
    y = function(*given)
    return y, *torch.autograd.grad(y, [it for it in given if it.requires_grad], y.detach().cos())


def operands(needed, dtype=torch.float32):
    tensors = (torch.randn(it, dtype=dtype) for it in ((2, 8, 5, 4), (4, 4, 3, 3), (4,)))
    return [it.to(DEVICE).requires_grad_(own) for it, own in zip(tensors, needed, strict=True)]


def on_half(x, w, bias, conv2d=F.conv2d):
    """Autograd joins the gradients of the two halves with a `cat`."""
    first, second = x.chunk(2, 1)
    return conv2d(second, w, bias, padding=1) * first.sin()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["ours", "left to torch"])
def test_an_inputs_gradient_goes_into_its_cat(dtype, plans_run):
    given = operands((True, True, True), dtype)
    close(step(tc.compile(on_half), given), step(on_half, given))
    dgrads = [it.target.result for it in plans_run if it.problem.transposed]
    assert [it.stride(0) for it in dgrads] == [given[0].stride(0)] * (dtype == torch.float32)


@pytest.mark.parametrize("needed", [(False, False, True), (True, False, True)])
def test_only_some_gradients_of_our_own_operator(needed):
    given, compiled = operands(needed), torch.compile(lambda *it: on_half(*it, tc.conv2d))
    close(step(compiled, given), step(on_half, given))
