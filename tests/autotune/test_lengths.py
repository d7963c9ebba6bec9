"""How the lengths of a signal share the choice that was made for a typical one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.autotune.test_choice import GEMM, H100, MINE, save
from triton_conv.autotune import registry, select
from triton_conv.core.problem import describe
from triton_conv.lowering.passes import core_of
from triton_conv.pytorch.explain import explain_plan
from triton_conv.runtime import cache
from triton_conv.runtime.plan import sketch
from triton_conv.tuning import session


def signal(length, taps=7, stride=1, **options):
    return describe((1, 64, length), (64, 64, taps), stride, **options)


def save_winner(length, config):
    """Make a table in which `implicit_gemm` wins with this config."""
    for rung in registry.AUTO:
        own, ms = (config, 0.01) if rung is GEMM else (rung.space.configs[0], 100)
        save(H100, rung.name, core_of(signal(length)), own, ms)


@given(st.integers(16, 10**6), st.integers(1, 16), st.integers(1, 7))
def test_a_typical_length_is_near_keeps_the_remainders_and_stands_for_itself(length, taps, stride):
    typical = select.typical_signal(signal(length, taps, stride))
    assert 0.5 < typical.W / length < 2 and select.typical_signal(typical) is typical
    assert (typical.W % 8, typical.W % stride) == (length % 8, length % stride)


def test_nearby_lengths_share_one_choice_however_many_pass_through_the_cache(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 2)
    followed = set()
    for length in (3000, 4400, 5600):
        plan = cache.remember(length, sketch(signal(length), H100))
        followed.add(typical := plan.follows)
        assert (plan.problem.W, plan.rung, plan.config) == (length, typical.rung, typical.config)
    assert len(followed) == 1 and "choice for 1x64x4096" in str(explain_plan(plan))
    assert not sketch(signal(3000, taps=1000), H100).follows
    assert not sketch(signal(3000), H100, "tma").follows


def test_a_tuned_length_keeps_its_own_choice_and_a_typical_one_lends_it():
    save_winner(4096, MINE)
    save_winner(3000, GEMM.space.configs[0])
    assert sketch(signal(3000), H100).config == GEMM.space.configs[0]
    assert (follower := sketch(signal(3008), H100)).config == MINE
    assert "when that length was tuned" in str(explain_plan(follower))


@pytest.mark.parametrize("length", [1_530_920, 2_900_000])
def test_near_the_workspaces_cap_a_length_gets_its_own_choice(length):
    plan = sketch(describe((1, 256, length), (256, 256, 7)), H100)
    assert not plan.follows and (plan.rung.name == "pointwise") == (length > 2**21)


def test_the_typical_plans_key_compares_without_python_code():
    """Or another thread could change the cache in the middle of a lookup."""
    assert sketch(signal(3000), H100).follows
    assert [*map(type, cache.plans)] == [str]


def test_the_tuner_starts_from_the_choice_that_a_length_follows(monkeypatch):
    save_winner(4096, MINE)
    monkeypatch.setattr(session.gpus, "gpu_of", lambda device: H100)
    tuning = session.Session(torch.device("cpu"), budget=None, force=True, progress=False)
    first, *_ = tuning._trials(GEMM, signal(3000), bias=False)
    assert first.is_default and first.config == MINE
