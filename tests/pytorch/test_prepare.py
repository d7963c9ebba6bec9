"""`prepare` holds a weight, and is the only thing that does."""

import gc
import pickle
import weakref

import pytest
import torch

import triton_conv as tc
from tests.helpers import assert_right, every_general_rung, every_rung, random_case
from triton_conv.runtime.cache import workspace_limit

pytestmark = pytest.mark.usefixtures("few_fft_programs")


@pytest.mark.quick
@every_rung
def test_same_bits_as_a_plain_call_and_blind_to_later_changes(kernel):
    case = random_case((2, 2, 9, 7), (3, 2, 3, 2), (2, 1), (1, 3), (1, 2), bias=True)
    expected, layer = case.convolve(kernel=kernel), case.prepared(kernel=kernel)
    case.w.zero_(), case.bias.zero_()
    assert torch.equal(layer(), expected)
    assert torch.equal(layer(out=case.poisoned_output()), expected)


@pytest.mark.parametrize("kernel", ["implicit_gemm", "tensor_core", "fft"])
def test_a_pickled_layer_gives_the_same_bits(kernel):
    case = random_case((2, 2, 9, 7), (3, 2, 3, 2), (2, 1), (1, 3), (1, 2), bias=True)
    layer = case.prepared(kernel=kernel).func
    assert torch.equal(pickle.loads(pickle.dumps(layer))(case.x), layer(case.x))


def test_a_loaded_layer_may_make_its_first_call_in_inference_mode():
    case = random_case((1, 2, 5, 5), (3, 2, 2, 2))
    layer = pickle.loads(pickle.dumps(case.prepared(kernel="implicit_gemm").func))
    with torch.inference_mode():
        layer(case.x)
    x = case.x.requires_grad_()
    ours, plain = (
        torch.autograd.grad(y.square().sum(), x, create_graph=True)
        for y in (layer(x), case.convolve())
    )
    torch.testing.assert_close(ours, plain)


def test_it_runs_inside_a_compiled_function():
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    layer = case.prepared(kernel="tensor_core").func
    compiled = torch.compile(lambda x: -layer(-x), backend="aot_eager")
    for _ in range(2):
        case.x.normal_()
        assert_right(compiled(case.x), case)


@every_general_rung
def test_serves_other_batch_and_image_sizes(kernel):
    case = random_case((2, 4, 9, 40), (6, 2, 3, 2), 1, 1, 1, 2)
    layer = tc.prepare(case.w, (0, 4, 8, 8), **case.options, kernel=kernel)
    assert_right(layer(case.x), case)
    assert layer(case.x[0]).shape == case.problem.output_shape[1:]


@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_the_weight_is_transformed_once(kernel):
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    layer = tc.prepare(case.w, case.x.shape, kernel=kernel)
    layer._weight.fill_(torch.nan)  # only the fallback for inf and NaN may read it
    assert_right(layer(case.x), case)


def test_two_layers_of_one_shape_keep_their_own_weights_and_can_be_freed():
    cases = [random_case((1, 2, 6, 6), (3, 2, 3, 3), seed=seed) for seed in (0, 1)]
    layers = [tc.prepare(case.w, case.x.shape, kernel="tensor_core") for case in cases]
    assert_right(layers[0](cases[0].x), cases[0])
    assert_right(layers[1](cases[1].x), cases[1])
    held = weakref.ref(layers.pop(0)._held[0])
    gc.collect()
    assert held() is None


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
        workspace_limit()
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
