"""The bounds check that guards every interpreted test must itself be able to fail."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers import DEVICE

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, `make sanitize` checks bounds"),
]


@triton.jit
def copy_four(source, target):
    offsets = tl.arange(0, 4)
    tl.store(target + offsets, tl.load(source + offsets))


@pytest.mark.parametrize(
    ("source", "target", "access"),
    [
        (slice(0, 3), slice(0, 4), "load"),
        (slice(0, 8, 2), slice(0, 4), "load"),
        (slice(0, 4), slice(0, 3), "store"),
    ],
)
def test_a_stray_access_is_caught(source, target, access):
    with pytest.raises(Exception, match=f"{access} is out of bounds"):
        copy_four[(1,)](torch.ones(8)[source], torch.ones(8)[target])
