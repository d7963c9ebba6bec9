"""The error check of all other tests must reject what the contract forbids."""

import pytest
import torch

from tests.helpers import layer_case, random_case, with_data
from triton_conv.bench.data import KINDS
from triton_conv.core import accuracy


@pytest.mark.parametrize("size", [4, 14], ids=["few elements", "many"])
def test_tf32_operands_are_rejected(size):
    case = random_case((1, 4, size, size), (3, 4, 3, 3))
    truncated = (case.x.view(torch.int32) & ~0x1FFF).view(torch.float32)
    reference = case.reference()
    assert reference.violation(reference.exact.float()) is None
    assert "error" in reference.violation(with_data(case, x=truncated).reference().exact.float())


def test_a_large_image_does_not_hide_a_small_one():
    case = random_case((2, 2, 12, 12), (3, 2, 3, 3))
    case.x[0] *= 1e20
    reference = case.reference()
    y = reference.exact.float()
    y[1, 2] = 0
    assert reference.error(y) < 1e-7
    assert "image 1, channel 2" in reference.violation(y)


def test_an_unwritten_element_is_located():
    reference = random_case((1, 2, 6, 6), (3, 2, 3, 3)).reference()
    y = reference.exact.float()
    y[0, 1, 3, 2] = torch.nan
    assert "[0, 1, 3, 2]" in reference.violation(y)


def test_where_terms_cancel_a_fraction_of_their_own_size_is_allowed_and_no_more():
    case = random_case((1, 1, 12, 12), (1, 1, 1, 2))
    case.x.add_(30_000), case.w.copy_(case.w.new_tensor([1, -1]))
    reference, size = case.reference(), 30_000 * 2**0.5
    assert reference.violation(reference.exact + 4e-7 * size) is None
    assert reference.violation(reference.exact + 6e-7 * size) is not None


def test_an_output_is_inaccurate_beside_its_own_terms_and_a_zero_by_any_error():
    case = random_case((1, 1, 1, 3), (1, 1, 1, 1))
    case.x.copy_(case.x.new_tensor([1e6, 1, 0])), case.w.fill_(1)
    reference = case.reference()
    inaccurate = reference.inaccurate(reference.exact + 0.01, 1e-4)
    assert inaccurate.flatten().tolist() == [False, True, True]
    assert not reference.inaccurate(reference.exact, 0).any()


def test_a_long_sum_may_err_as_much_as_a_sequential_one_and_no_more():
    case = random_case((1, 8, 32, 32), (2, 4, 32, 32), groups=2)
    case.x.fill_(0.1), case.w.fill_(1)
    sequential = float(case.x.cpu().numpy().ravel()[:4096].cumsum()[-1])  # numpy adds in order
    reference = case.reference()
    drift = sequential - reference.exact
    assert (drift / reference.exact).abs().min() > 2e-6
    assert reference.violation((reference.exact + 1.4 * drift).float()) is None
    assert reference.violation((reference.exact + 1.6 * drift).float()) is not None


def by_direct_sums(monkeypatch, compute):
    with monkeypatch.context() as patch:
        patch.setattr(accuracy, "has_long_filter", lambda problem: False)
        return compute()


@pytest.mark.parametrize(
    ("arguments", "output_padding"),
    [
        pytest.param([(2, 1, 900), (1, 1, 2049), 1, 1024], None, id="1-D"),
        pytest.param([(2, 4, 30, 25), (6, 2, 5, 4), (2, 3), (1, 6), (3, 1), 2], None, id="2-D"),
        pytest.param([(1, 2, 6, 7, 8), (2, 1, 3, 4, 2), 1, "causal", 1, 2], None, id="3-D"),
        pytest.param([(2, 4, 9, 8), (4, 3, 3, 4), 2, (5, 1), (3, 1), 2], (2, 1), id="transposed"),
    ],
)
def test_the_fft_reference_agrees_with_direct_sums(arguments, output_padding, monkeypatch):
    case = layer_case(*arguments, output_padding=output_padding)
    direct = by_direct_sums(monkeypatch, lambda: case.reference().exact)
    monkeypatch.setattr(accuracy, "LONG_FILTER", 0)
    monkeypatch.setattr(accuracy, "FFT_STEPS", 0)
    monkeypatch.delattr(accuracy, "_in_torch")
    for found, expected in zip(case.reference().exact, direct, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)
        assert torch.equal(found == 0, expected == 0)


@pytest.mark.parametrize("kind", [*(it for it in KINDS if it != "photo"), "inf"])
def test_a_long_filter_is_checked_as_by_direct_sums(kind, monkeypatch):
    case = random_case((1, 1, 5000), (1, 1, 2049))
    if kind == "inf":
        case.x[..., 9] = torch.inf
    else:
        KINDS[kind](case)
    exact = by_direct_sums(monkeypatch, lambda: case.reference().exact)
    y = exact + 1e-3 * torch.randn_like(exact)
    inaccurate = by_direct_sums(monkeypatch, lambda: case.reference().inaccurate(y, 1e-5))
    if kind not in ("hot", "inf", "sparse"):  # those have outputs below an FFT's error floor
        monkeypatch.delattr(accuracy, "_in_torch")

    reference, integers = case.reference(), kind in ("mask", "counts", "offset")
    torch.testing.assert_close(reference.exact, exact, rtol=0 if integers else 1e-9, atol=0)
    assert torch.equal(reference.inaccurate(y, 1e-5), inaccurate)
    assert reference.violation(exact.float()) is None
    assert reference.violation(exact * 1.01) is not None
