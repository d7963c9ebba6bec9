"""`tc.compile` on a short causal layer over a channels-last signal, in inference and training."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import decomposition
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import triton_conv as tc
from tests.helpers import DEVICE
from tests.pytorch.compiler.test_backend import _afresh, close, pytestmark  # noqa: F401
from triton_conv.bench import networks
from triton_conv.runtime.plan import heard_by

C = 32


def padded(x, w, bias):
    return F.conv1d(F.pad(x, (3, 0)), w, bias, groups=x.shape[1])


def both_sides(x, w, bias):
    return F.conv1d(x, w, bias, padding=3, groups=x.shape[1])


def sliced(x, w, bias):
    return both_sides(x, w, bias)[..., : x.shape[2]]


def gated(layer):
    def block(projection, w, bias):
        x, gate = projection.chunk(2, -1)
        return layer(x.mT, w, bias).mT * F.silu(gate)

    return block


def operands(N=2, length=11, channels=C, dtype=torch.float32):
    shapes = (N, length, 2 * channels), (channels, 1, 4), (channels,)
    return [torch.randn(it, device=DEVICE, dtype=dtype).requires_grad_() for it in shapes]


def step(model, given):
    y = model(*given)
    dy = torch.linspace(-1, 1, y.numel(), device=DEVICE).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [it for it in given if it.requires_grad], dy)


def summary(plans):
    """Each call's pass, activation and padding."""
    problems = (it.problem for it in plans)
    return [(it.pass_, it.activation, it.padding + it.padding_end) for it in problems]


FUSED = [("forward", "silu", (3, 0)), ("backward", "silu", (3, 0))]
SPELLINGS = {
    "pad": lambda *it: F.silu(padded(*it)),
    "slice": lambda *it: F.silu(sliced(*it)),
    "transposed back first": lambda *it: F.silu(sliced(*it).mT).mT,
    "our own call": lambda *it: tc.conv1d(*it, padding="causal", groups=C, activation="silu"),
}


@pytest.mark.parametrize(
    ("spelling", "dtype", "tolerance"),
    [*((it, torch.float16, 2e-2) for it in SPELLINGS), ("slice", torch.float32, 1e-4)],
)
def test_each_direction_is_one_call(spelling, dtype, tolerance, plans_run, monkeypatch):
    if spelling == "slice":  # on a GPU, Inductor sums the bias's gradient in a step of its own
        monkeypatch.setattr(decomposition, "is_gpu", lambda device: True)
    given, compiled = operands(dtype=dtype), tc.compile(gated(SPELLINGS[spelling]), fullgraph=True)
    expected = step(gated(SPELLINGS["pad"]), [it.double() for it in given])
    close([it.double() for it in step(compiled, given)], expected, tolerance)
    assert summary(plans_run) == FUSED and plans_run[1].target.inputs[2] is not None
    assert {it.target.inputs[0].stride()[1:] for it in plans_run} == {(1, 2 * C)}  # in place
    channels_last = plans_run[0].target.result, plans_run[1].target.inputs[1]
    assert [it.stride(1) for it in (*channels_last, plans_run[1].target.result)] == [1, 1, 1]


@pytest.mark.parametrize("spelling", ["pad", "slice"])
@torch.no_grad()
def test_inference_is_one_launch_at_any_length(spelling, plans_run):
    compiled = tc.compile(model := gated(SPELLINGS[spelling]), dynamic=True, fullgraph=True)
    for length in (11, 2):
        close(compiled(*(given := operands(length=length))), model(*given))
    assert summary(plans_run) == FUSED[:1] * 2 and [it.launches for it in plans_run] == [1, 1]


@pytest.mark.parametrize("spelling", ["pad", "slice"])
def test_training_at_any_length(spelling, plans_run):
    compiled = tc.compile(model := gated(SPELLINGS[spelling]), dynamic=True, fullgraph=True)
    for length in (11, 6):
        close(step(compiled, given := operands(length=length)), step(model, given))
    assert summary(plans_run) == FUSED * 2


def test_a_batch_may_outgrow_the_workspace_after_silu_was_fused(monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "1")
    compiled, plans = tc.compile(gated(SPELLINGS["slice"]), dynamic=True), []
    without_launching = heard_by(lambda plan, *_: plans.append(plan))
    with torch.autograd.set_multithreading_enabled(False), without_launching:
        for N in (1500, 1700):
            step(compiled, operands(N))
    assert summary(plans) == FUSED * 2


@pytest.mark.parametrize("trains", [False, True])
def test_a_result_that_is_transposed_back_is_stored_that_way(trains, plans_run):
    model, x = networks.CausalBlock(C, gated=False).to(DEVICE), operands()[0]
    with torch.set_grad_enabled(trains):
        y, code = run_and_get_code(tc.compile(model), x)
        close(y, model(x))
    assert y.is_contiguous() and plans_run[0].target.result.stride() == y.mT.stride()
    assert "_fused_" not in code[0].replace("fused_convolution", "")  # no kernel of Inductor's


def test_a_frozen_layer_under_a_checkpoint(plans_run):
    def model(*given):
        return checkpoint(gated(SPELLINGS["slice"]), *given, use_reentrant=False)

    x, w, bias = operands()
    close(step(tc.compile(model), given := [x, w.detach(), bias.detach()]), step(model, given))
    assert summary(plans_run)[-1] == FUSED[1]


def twice(x, w, bias):
    return F.silu(z := sliced(x, w, bias)) + z


def two_biases(x, w, bias):
    return F.silu(sliced(x, w, bias)) * F.silu(sliced(x, w, 2 * bias))


@pytest.mark.parametrize(
    ("layer", "backward"),
    [
        (lambda *it: F.gelu(sliced(*it)), [(None, (3, 0))]),
        (twice, [(None, (3, 0))]),
        (two_biases, [("silu", (3, 0))] * 2),
        (lambda *it: F.silu(both_sides(*it)[..., 3:]), [(None, (3, 3))]),
        (lambda *it: F.silu(both_sides(*it))[..., :-3], [("silu", (3, 3))]),
        (lambda x, *it: F.silu(padded(F.pad(x, (1, 0), value=2.0), *it))[..., 1:], []),
    ],
    ids=["gelu", "z is read twice", "two layers", "another slice", "slice last", "a pad of twos"],
)
def test_near_misses_keep_their_meaning(layer, backward, plans_run):
    close(step(tc.compile(gated(layer)), given := operands()), step(gated(layer), given))
    assert [it[1:] for it in summary(plans_run) if it[0] == "backward"] == backward


def test_an_input_that_is_overwritten_is_not_read_again():
    def model(state, w, bias):
        y = F.silu(padded(state.mT, w, bias))
        state.mul_(2)
        return y

    x, w, bias = operands()
    state = x.detach()[..., :C]
    close(step(tc.compile(model), [state.clone(), w, bias]), step(model, [state.clone(), w, bias]))


def test_an_input_with_a_gradient_may_be_overwritten_too():
    def model(h, w, bias):
        return h.add_(F.silu(padded(h.mT, w, bias)).mT)

    def on_a_copy(block):
        return lambda x, *rest: block(x[..., :C].clone(), *rest)

    given = operands()
    close(step(on_a_copy(tc.compile(model)), given), step(on_a_copy(model), given))


def test_the_caller_may_overwrite_a_result_that_the_layer_padded():
    def model(x, w, bias):
        h = x @ x.new_ones(2 * C, C) / C
        return F.silu(padded(h.mT, w, bias)).mT, h

    def with_residual(block):
        return lambda *given: torch.Tensor.add_(*reversed(block(*given)))

    given = operands()
    close(step(with_residual(tc.compile(model)), given), step(with_residual(model), given))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("half", [0, 1])
def test_the_inputs_gradient_is_written_into_the_projections(half, dynamic, plans_run):
    def block(projection, w, bias):
        halves = projection.chunk(2, -1)
        return SPELLINGS["slice"](halves[half].mT, w, bias).mT * F.silu(halves[1 - half])

    given = operands()
    close(step(tc.compile(block, dynamic=dynamic), given), step(block, given))
    assert plans_run[1].target.result.stride() == (11 * 2 * C, 1, 2 * C)


def test_autograd_notices_an_input_that_the_caller_overwrites():
    x, w, bias = operands()
    compiled = tc.compile(lambda x, *rest: SPELLINGS["pad"](x.chunk(2, -1)[0].mT, *rest))
    y = compiled(x := x.detach(), w, bias)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_operator_of_the_joint_graph_is_what_it_stands_for():
    projection, w, bias = operands()
    given = projection[..., :C].mT.detach().requires_grad_(), w, bias
    y = SPELLINGS["pad"](*given)
    options = False, "", [1], [3], [0], [1], C, "auto", "fp32", False
    with torch.no_grad():
        backward = torch.ops.triton_conv.fused_convolution_backward
        found = backward(y, *given, [True] * 3, "silu", *options)
    close(found, torch.autograd.grad(y, given, y))


@pytest.mark.gpu
@pytest.mark.parametrize("spelling", ["pad", "slice"])
def test_mambas_layer_at_full_size(spelling, plans_run):
    given, model = operands(8, 2048, 4096, torch.bfloat16), gated(SPELLINGS[spelling])
    results = step(compiled := tc.compile(model, fullgraph=True), given)
    assert summary(plans_run) == FUSED
    assert all(map(torch.equal, results, step(compiled, given)))
    for found, exact in zip(results, step(model, [it.float() for it in given]), strict=True):
        assert (found - exact).norm() < 8e-3 * exact.norm()
