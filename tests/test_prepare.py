"""`prepare` holds a weight, and is the only thing that does."""

import dataclasses

import pytest
import torch

import triton_conv as tc
from tests.helpers import assert_right, every_general_rung, every_rung, random_case
from triton_conv import plan, registry

pytestmark = pytest.mark.usefixtures("few_fft_programs")


@pytest.mark.quick
@every_rung
def test_same_bits_as_a_plain_call_and_blind_to_later_changes(kernel):
    case = random_case((2, 2, 9, 7), (3, 2, 3, 2), (2, 1), (1, 3), (1, 2), bias=True)
    expected, layer = case.conv2d(kernel=kernel), case.prepared(kernel=kernel)
    case.w.zero_(), case.bias.zero_()
    assert torch.equal(layer(), expected)
    assert torch.equal(layer(out=case.poisoned_output()), expected)


@every_general_rung
def test_serves_other_batch_and_image_sizes(kernel):
    case = random_case((2, 4, 9, 40), (6, 2, 3, 2), 1, 1, 1, 2)
    layer = tc.prepare(case.w, (0, 4, 8, 8), None, *case.options, kernel=kernel)
    assert_right(layer(case.x), case)
    assert layer(case.x[0]).shape == case.problem.output_shape[1:]


@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_the_weight_is_transformed_once(kernel, monkeypatch):
    rung, held = registry.RUNGS[kernel], []
    spy = dataclasses.replace(rung, launch=lambda *_, prepared: held.append(prepared))
    monkeypatch.setitem(registry.RUNGS, kernel, spy)
    layer = random_case((1, 2, 6, 6), (3, 2, 3, 3)).prepared(kernel=kernel)
    layer(), layer()
    assert held[0] is held[1] is not None


@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_an_inf_in_a_held_weight_is_remembered(kernel):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    case.w[1, 0, 2, 2] = torch.inf
    assert_right(case.prepared(kernel=kernel)(), case)


def test_a_later_change_of_the_workspace_limit_does_not_reach_it(monkeypatch):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    layer = case.prepared(kernel="fft")
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "none")
    with pytest.raises(ValueError):
        plan.workspace_limit()
    assert_right(layer(), case)


def test_wrong_calls():
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    with pytest.raises(TypeError, match="input_shape must be a sequence of integers"):
        tc.prepare(case.w, case.x)
    with pytest.raises(ValueError, match="expects 2 input channels"):
        tc.prepare(case.w, [1, 5, 6, 6])
    layer = tc.prepare(case.w, [1, 2, 6, 6])
    with pytest.raises(ValueError, match="expects 2 input channels"):
        layer(case.x[:, :1])
    with pytest.raises(TypeError, match="dtype"):
        layer(case.x.half())
