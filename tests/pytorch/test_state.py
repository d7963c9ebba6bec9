"""After `warm_up` or `explain`, a model with state behaves as its untouched twin does."""

import collections
import dataclasses
import functools
import queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn.modules.lazy import LazyModuleMixin

import triton_conv as tc
from tests.helpers import DEVICE
from triton_conv.pytorch import state
from triton_conv.pytorch.warm_up import find_plans

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")
LARGE = state.LARGE_BYTES // 4 + 1  # elements


@dataclasses.dataclass(slots=True)
class Cache:
    total: torch.Tensor
    steps: int = 0


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.frames, self.window = None, {"past": []}, collections.deque(maxlen=2)
        self.cache, self.peak = Cache(torch.zeros((), device=DEVICE)), np.zeros(1)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        earlier = [*self.frames["past"], *self.window, 0 if self.last is None else self.last]
        self.last = x
        self.frames["past"].append(x)
        self.window.append(x)
        self.cache.total += x.sum()
        self.cache.steps += 1
        self.peak += x.max().item()
        noise = torch.rand((), generator=self.generator).item()
        return sum(earlier) + self.cache.total / self.cache.steps + self.peak[0] + noise


class MadeInTheCall(nn.Module):
    def forward(self, x):
        if not hasattr(self, "first"):
            self.first = x.detach()
        if not hasattr(self, "mean"):
            self.register_buffer("mean", x.detach().mean())
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(x.detach().std())
        return (self.first - self.mean) * self.gain


class ActNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.shift, self.scale, self.floor = (nn.Parameter(torch.zeros(size)) for _ in range(3))
        self.is_set = False

    def forward(self, x):
        if not self.is_set:
            self.shift.data[:1].sub_(x.detach().mean())
            self.scale.data = self.scale.data + x.detach().std()
            torch.add(self.floor.data, x.detach().min(), out=self.floor.data)
            self.is_set = True
        return (x + self.shift[0]) * self.scale[0] + self.floor[0]


class LazyActNorm(LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.shift.materialize(())
        self.shift.data.copy_(x.detach().mean())

    def forward(self, x):
        return x - self.shift


LAYERS = {
    "streaming": Streaming,
    "made in the call": MadeInTheCall,
    "ActNorm": lambda: ActNorm(1),
    "large parameters": lambda: ActNorm(LARGE),
    "lazy, from data": LazyActNorm,
    "scripted": lambda: torch.jit.script(nn.BatchNorm1d(2)),
    "observer": PerChannelMinMaxObserver,
}
WAYS = {
    "warm_up": tc.warm_up,
    "examples": lambda model, x: tc.warm_up(model, tc.Example(x), tc.Example(x)),
    "explain": tc.explain,
    "a function": lambda model, x: tc.warm_up(lambda: model.forward(x)),
    "a wrapped method": lambda model, x: tc.warm_up(torch.no_grad()(model.forward), x),
    "a partial": lambda model, x: tc.warm_up(functools.partial(model.forward, x)),
}


@pytest.fixture(autouse=True, params=["copied", "watched"])
def weights(request, monkeypatch):
    if request.param == "watched":  # as those of a large model are
        monkeypatch.setattr(state, "MOST_COPIED_BYTES", -1)


def network(layer):
    torch.manual_seed(0)
    return nn.Sequential(tc.nn.Conv1d(2, 2, 1), layer()).to(DEVICE)


def signal():
    return torch.randn(1, 2, 5, device=DEVICE)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_model_goes_on_as_if_nothing_had_run(layer, way):
    model, twin = network(layer), network(layer)
    for x in (signal(), signal()):  # before its first call, and in the middle of a stream
        way(model, x)
        assert torch.equal(model(x), twin(x))
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_arguments_are_put_back_even_if_the_model_raises():
    def step(x, frames, *, cache):
        frames[0] = tc.conv1d(x, weight)
        cache.total += frames[0].sum()
        raise KeyError

    weight = signal().requires_grad_()
    frames, cache = [None], Cache(torch.zeros((), device=DEVICE))
    with pytest.raises(KeyError):
        tc.warm_up(step, signal(), frames, cache=cache)
    assert frames == [None] and cache.total == 0 and not cache.total.requires_grad


def test_gradients_are_put_back():
    model = network(lambda: ActNorm(LARGE))
    model[1].scale.grad = torch.ones_like(model[1].scale)
    tc.warm_up(lambda: model(signal()).sum().backward())
    assert model[0].weight.grad is None and (model[1].scale.grad == 1).all()


def test_it_finds_the_kernels_of_a_real_step(plans_run):
    def launched(plans):
        return sorted(repr(launch) for plan in plans for launch in plan.program.launches)

    model, x = network(lambda: tc.nn.ConvTranspose1d(2, 2, 2, 2)), signal()
    found = [plan for plan, _ in find_plans(model, (x,), {})]
    model(x).sum().backward()
    assert len(found) == len(plans_run) and launched(found) == launched(plans_run)


@pytest.mark.parametrize("weights", ["watched"], indirect=True)
def test_a_large_weight_that_is_only_read_is_not_copied():
    model = network(lambda: nn.Linear(5, LARGE, bias=False))
    model.append(nn.Linear(LARGE, 1, device=DEVICE))
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        tc.warm_up(model, signal())
    copied = [it.input_shapes[0] for it in profile.events() if it.name == "aten::clone"]
    assert [2, 2, 1] in copied and [LARGE, 5] not in copied and [1, LARGE] not in copied


def test_unusual_state_is_no_obstacle_and_a_queue_is_not_state():
    model = network(nn.Identity)
    with torch.inference_mode():
        model.made_for_inference = torch.zeros(2)
    model.odd = [model, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
    model.expanded, model.requests = torch.zeros(1).expand(3), queue.Queue()

    def step():
        model(signal())
        model.expanded[0] = model.made_for_inference[0] = 1
        model.requests.put("from another thread")

    with torch.inference_mode():
        tc.warm_up(step)
    assert not (model.expanded.any() or model.made_for_inference.any())
    assert model.requests.qsize() == 1


def test_a_compiled_model_is_put_back_and_not_compiled_again():
    graphs = []
    model, twin = network(MadeInTheCall), network(MadeInTheCall)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert find_plans(compiled, (x := signal(),), {})
    count = len(graphs)
    assert torch.equal(compiled(x), twin(x)) and len(graphs) == count > 0
