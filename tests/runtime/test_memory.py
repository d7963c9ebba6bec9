"""A call whose workspace does not fit the free memory takes smaller chunks, or another rung."""

import pytest
import torch

from tests.helpers import DEVICE, assert_right, auto_takes
from tests.kernels.test_data import LAYERS
from triton_conv.bench.case import Case
from triton_conv.core.problem import describe
from triton_conv.runtime import internals

pytestmark = pytest.mark.usefixtures("few_fft_programs")


def limit_memory(monkeypatch, most):
    """Returns the sizes of the workspaces that are asked for."""
    asked, allocator = [], internals.allocator

    def limited(device):
        def allocate(shape, strides, dtype):
            if dtype == torch.uint8:
                asked.append(shape[0])
                if shape[0] > most:
                    raise torch.OutOfMemoryError(f"{shape[0]} bytes")
            return allocator(device)(shape, strides, dtype)

        return allocate

    monkeypatch.setattr(internals, "allocator", limited)
    return asked


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("most", [400_000, 1000], ids=["smaller chunks", "another rung"])
def test_with_little_free_memory(most, prepared, monkeypatch):
    asked = limit_memory(monkeypatch, most)
    case = Case.random(describe((80, 1, 4, 4), (1, 1, 3, 3)), DEVICE, bias=True)
    with auto_takes("fft"):
        call = case.prepared() if prepared else case.on_triton()
        assert_right(call(), case)
        # Another rung may ask for no workspace at all.
        assert asked[0] > most and (100_000 < asked[-1] <= most) == (most > 100_000)
        asked.clear()
        case.x.neg_()
        assert_right(call(), case)
    assert max(asked, default=0) <= most  # the plan that fitted is kept


def test_a_named_rung_that_cannot_fit_raises_torchs_error(monkeypatch):
    limit_memory(monkeypatch, 1000)
    with pytest.raises(torch.OutOfMemoryError):
        Case.random(LAYERS["transform"][2], DEVICE).convolve("fft")


@pytest.mark.gpu
def test_with_64_mib_free_beyond_the_output():
    case = Case.random(LAYERS["transform"][1], DEVICE)
    out = case.poisoned_output()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 64 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        case.convolve(out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_right(out, case)
