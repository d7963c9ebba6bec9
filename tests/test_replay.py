"""A call that is one launch skips its launcher from the second time on, and no other call does."""

import dataclasses

import pytest
import torch

import triton_conv as tc
from tests.helpers import assert_right, random_case, with_data
from triton_conv import registry
from triton_conv.kernels import relaunch
from triton_conv.replay import Replays


class Kernel:
    """Stands for a kernel and for its compiled form, and notes the addresses of each launch."""

    def __init__(self):
        self.launches, self.launcher_runs = [], 0

    def __getitem__(self, grid):
        def run(*arguments):
            self.launches.append([a.data_ptr() if torch.is_tensor(a) else a for a in arguments])
            return self

        return run

    def launch(self, *tensors, times=1):
        self.launcher_runs += 1
        for _ in range(times):
            relaunch.launch(self, 3, tensors, 7)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(relaunch, "_compiled", {})
    return Kernel()


def test_a_replay_gets_the_new_addresses_in_the_kernels_order(kernel):
    replays, pairs = Replays(), [(torch.ones(4), torch.ones(4)) for _ in range(3)]
    for a, b in pairs:
        replays.run((a, None, b), lambda a=a, b=b: kernel.launch(b, None, a))
    assert kernel.launcher_runs == 1
    assert kernel.launches == [[b.data_ptr(), None, a.data_ptr(), 7] for a, b in pairs]


def test_other_strides_or_alignment_run_the_launcher(kernel):
    replays, whole = Replays(), torch.ones(16)
    for a in (whole[:4], whole[1:5], whole[:8:2], whole[4:8]):
        replays.run((a,), lambda a=a: kernel.launch(a, None))
    assert kernel.launcher_runs == 3


@pytest.mark.parametrize("kind", ["temporary", "two launches", "shared address"])
def test_what_cannot_be_replayed(kernel, kind):
    replays, a = Replays(), torch.ones(4)
    b = a if kind == "shared address" else torch.ones(4)
    for _ in range(3):
        used = b.clone() if kind == "temporary" else b
        replays.run((a, b), lambda b=used: kernel.launch(a, b, times=1 + (kind == "two launches")))
    assert kernel.launcher_runs == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["implicit_gemm", "tensor_core"])
def test_replayed_calls_are_right(name, monkeypatch):
    dtype = torch.float32 if name == "implicit_gemm" else torch.float16
    case = random_case((2, 16, 9, 9), (16, 16, 3, 3), 1, 1, bias=True, dtype=dtype).channels_last()
    rung, runs = registry.RUNGS[name], []

    def counted(*arguments, **held):
        runs.append(rung.launch(*arguments, **held))

    monkeypatch.setitem(registry.RUNGS, name, dataclasses.replace(rung, launch=counted))
    layer = tc.prepare(case.w, case.x.shape, case.bias, *case.options, kernel=name)
    for x in [torch.randn_like(case.x) for _ in range(3)]:
        assert_right(layer(x), with_data(case, x=x))
    assert len(runs) == 1
