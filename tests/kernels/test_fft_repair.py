"""What `fft_repair` adds to `fft`: what it marks, the bits that those get, and the hand-over."""

import pytest
import torch
import triton

from tests.helpers import (
    DEVICE,
    assert_right,
    check,
    config_with,
    launch_directly,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune.gpus import gpu_of
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs.fft_repair import repair_config
from triton_conv.autotune.select import config_for
from triton_conv.bench import leaderboard
from triton_conv.bench.baselines import LEADERBOARD_REFERENCE
from triton_conv.bench.case import Case
from triton_conv.core.problem import describe
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.common.weights import pack_weight
from triton_conv.kernels.fft_repair import launch, listing, resum, suspects
from triton_conv.kernels.fft_repair.weights import reorder_weight

pytestmark = pytest.mark.usefixtures("few_fft_programs")


def as_marks(chosen):
    """[parts, N, K, P, Q] of booleans -> the marks and the counts, as `add_and_mark` gives them."""
    flat = chosen.flatten(3)
    padded = torch.nn.functional.pad(flat, (0, -flat.shape[3] % 32, 0, -flat.shape[2] % 32))
    bits = padded.unflatten(3, (-1, 32)).unflatten(2, (-1, 32)).permute(0, 2, 1, 4, 5, 3).long()
    marks = sum(bit << part for part, bit in enumerate(bits))
    return marks.to(torch.uint8).contiguous(), bits.sum((4, 5)).flatten(1).contiguous()


def as_outputs(marks, shape):
    """Each output's byte of marks."""
    _, K, P, Q = shape
    return marks.permute(1, 0, 4, 2, 3).flatten(3).flatten(1, 2)[:, :K, : P * Q].reshape(shape)


@pytest.fixture
def seen(monkeypatch):
    """The marks of the last `repair`, and whether it handed over to implicit_gemm."""
    facts = {}

    def note_marks(parts, out, *rest):
        marks, counts = suspects.add_and_mark(parts, out, *rest)
        facts["marks"] = as_outputs(marks, out.y.shape)
        bits = torch.stack([facts["marks"] >> part & 1 for part in range(len(counts))])
        assert all(map(torch.equal, (marks, counts), as_marks(bits)))
        return marks, counts

    def note_flag(*arguments, dense=launch.conv2d_implicit_gemm):
        facts["handed over"] = bool(arguments[-1].flag)
        dense(*arguments)

    monkeypatch.setattr(launch, "add_and_mark", note_marks)
    monkeypatch.setattr(launch, "conv2d_implicit_gemm", note_flag)
    return facts


def repair(case, config=None):
    """On real tensors, so that `seen` has something to see."""
    y = launch_directly(case, "fft_repair", config)
    assert_right(y, case)
    return y


def narrow_config(parts):
    return repair_config(config_with("fft", BLOCK_F=16), parts)  # the quickest in the interpreter


@pytest.mark.quick
@pytest.mark.awkward
@pytest.mark.parametrize(
    ("arguments", "aligned"),
    [
        pytest.param([(2, 2, 5, 16), (35, 2, 2, 8)], True, id="aligned rows"),
        pytest.param([(1, 2, 4, 32), (3, 2, 3, 6), (1, 3), (1, 5)], True, id="aligned, padded"),
        pytest.param([(1, 1, 2, 80), (2, 1, 1, 66)], True, id="a row in two pieces"),
        pytest.param([(2, 4, 9, 7), (6, 2, 3, 2), (2, 1), (1, 3), (1, 2), 2], False, id="general"),
    ],
)
def test_the_listed_outputs_and_no_others_get_the_sequential_sum(arguments, aligned):
    case = random_case(*arguments, bias=True)
    assert resum.rows_are_aligned(case.x, case.problem) == aligned
    y, groups, count = case.poisoned_output(), case.problem.groups, case.w.shape[1]
    chosen = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.4
    # With every part listed, none of the FFT's values may be left in the result.
    parts = torch.stack([y.unflatten(1, (groups, -1))] * count, 2)
    listed = listing.list_marks(*as_marks(chosen.expand(count, *y.shape)), y.numel())
    resum.resum(case.x, pack_weight(case.w), Output(y, case.bias), parts, listed, case.problem)

    assert torch.equal(~y.isnan(), chosen)
    # The bias goes on last. In a kernel whose loop has one step, Triton starts the sum from it.
    direct = with_data(case, bias=None).convolve(kernel="implicit_gemm") + case.bias[:, None, None]
    # Only a GPU's tl.dot sums in order.
    exact = {"rtol": 0, "atol": 0} if DEVICE == "cuda" else {}
    torch.testing.assert_close(y[chosen], direct[chosen], **exact)


@pytest.mark.awkward
def test_a_part_that_is_not_listed_keeps_its_value():
    """On small integers every sum is exact. The values given for the parts are far off."""
    case = random_case((1, 4, 10, 10), (32, 4, 2, 2))
    x, w = case.x.round(), case.w.round()
    true = torch.stack([torch.conv2d(x[:, [c]].double(), w[:, [c]].double()) for c in range(4)])
    chosen = torch.rand(true.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.4
    given = 100 * torch.arange(true.numel(), device=DEVICE).view(true.shape).float()
    y, listed = given.sum(0), listing.list_marks(*as_marks(chosen), true.numel())
    resum.resum(
        x, pack_weight(w), Output(y), given[None].transpose(1, 2).clone(), listed, case.problem
    )
    assert torch.equal(y, torch.where(chosen, true.round().float(), given).sum(0))


@pytest.mark.awkward
@pytest.mark.parametrize(("groups", "parts"), [(1, 1), (3, 2), (1, 4)])
def test_both_orders_of_the_weight(groups, parts):
    w = random_case((1, 4, 9, 9), (66, 4, 7, 5)).channels_last().w
    by_part, packed = reorder_weight(w, groups, parts)
    expected = w.unflatten(1, (parts, -1)).unflatten(0, (groups, -1)).transpose(1, 2)
    assert torch.equal(by_part, expected.flatten(0, 2))
    assert torch.equal(packed, w) and packed.stride() == pack_weight(w).stride()


def test_a_list_longer_than_one_wave(monkeypatch):
    monkeypatch.setattr(resum, "count_sms", lambda device: 1)
    case = random_case((1, 1, 9, 9), (33, 1, 2, 2))
    y = case.poisoned_output()
    chosen = torch.arange(y.numel(), device=DEVICE).view(y.shape) % 3 > 0
    listed = listing.list_marks(*as_marks(chosen[None]), y.numel())
    resum.resum(case.x, pack_weight(case.w), Output(y), y[None, None].clone(), listed, case.problem)
    assert chosen.sum() > 2 * resum.RESIDENT * resum.BLOCK_OUTPUTS
    assert torch.equal(~y.isnan(), chosen)
    torch.testing.assert_close(y[chosen], case.reference().exact.float()[chosen])


def test_a_part_rounds_as_it_does_within_the_whole_sum():
    """Past 2**24, adding 0.75 changes nothing. Summed from zero, the part would add 3."""
    case = random_case((1, 2, 1, 4), (1, 2, 1, 4))
    case.x.fill_(1), case.w.fill_(0.75)
    parts = torch.tensor([2.0**24 + 2, 3], device=DEVICE).view(1, 1, 2, 1, 1, 1)
    chosen = torch.tensor([False, True], device=DEVICE).view(2, 1, 1, 1, 1)
    y, listed = case.poisoned_output(), listing.list_marks(*as_marks(chosen), 2)
    resum.resum(case.x, pack_weight(case.w), Output(y), parts, listed, case.problem)
    assert y.item() == 2**24 + 2


@pytest.mark.parametrize(("count", "written"), [(0, 0), (5, 5), (6, 0)])
def test_an_empty_a_full_and_an_overfull_list(count, written):
    case = random_case((1, 1, 4, 4), (32, 1, 2, 2))
    y = case.poisoned_output()
    chosen = torch.arange(y.numel(), device=DEVICE).view(1, *y.shape) < count
    listed = listing.list_marks(*as_marks(chosen), 5)
    resum.resum(case.x, pack_weight(case.w), Output(y), y[None, None].clone(), listed, case.problem)
    assert y.isfinite().sum() == written and bool(listed.overfull) == (count > 5)


@pytest.mark.parametrize("parts", [1, 4])
def test_the_threshold_follows_the_scale_of_each_image_and_channel(parts, seen):
    case = random_case((2, 4, 30, 30), (4, 4, 3, 3))
    case.x[0] *= 1e4
    case.w[0] *= 1e-4
    y = repair(case, narrow_config(parts))
    marked = seen["marks"] != 0
    assert not seen["handed over"] and not marked[1].any() and not marked[0, 0].any()
    assert 0 < marked[0, 1:].float().mean() < 0.03
    assert y[marked].abs().max() < 0.02 * y[0, 1:].std()


def test_near_zero_is_judged_after_the_bias(seen):
    case = random_case((1, 2, 30, 30), (2, 2, 3, 3), bias=True)
    case.x.mul_(1e4), case.bias.fill_(3e4)
    y = repair(case)
    marked = seen["marks"] != 0
    assert marked.any() and y[marked].abs().max() < 1e3


def test_the_parts_where_the_running_sum_is_largest_are_marked():
    problem = describe((1, 128, 39, 39), (128, 128, 32, 32))  # the ranked shape's sums
    parts = torch.randn(1, 1, 4, 128, 8, 8, generator=torch.Generator().manual_seed(0)) * 181
    parts[0, 0, :, 0, 0, 0] = torch.tensor([12.0, 0, 0, 0])
    parts[0, 0, :, 0, 0, 1] = torch.tensor([500.0, 0, 0, -488])
    parts[0, 0, :, 0, 0, 2] = torch.tensor([0.0, 0, 900, -888])
    parts[0, 0, :, 0, 0, 3] = 0
    y = torch.empty(1, 128, 8, 8, device=DEVICE)
    marks, _ = suspects.add_and_mark(parts.to(DEVICE), Output(y), problem)
    assert y[0, 0, 0, :4].tolist() == [12, 12, 12, 0]
    assert as_outputs(marks, y.shape)[0, 0, 0, :4].tolist() == [0, 0b1110, 0b1100, 0b1111]


@pytest.mark.awkward
def test_many_outputs_near_zero_are_all_handed_to_implicit_gemm(seen, monkeypatch):
    case = random_case((1, 2, 20, 20), (3, 2, 3, 3))
    case.x.mul_(1e4)[:, :, 10:] = 0  # the FFT leaves its rounding where the answer is exactly zero
    y = repair(case)
    assert seen["handed over"] and torch.equal(y, case.convolve(kernel="implicit_gemm"))
    monkeypatch.undo()
    assert torch.equal(check(case, "fft_repair"), y)


@pytest.mark.awkward
def test_a_batch_is_done_in_chunks_and_too_large_an_image_is_refused():
    case = random_case((3, 2, 60, 60), (3, 2, 3, 3), bias=True, workspace_bytes=750_000)
    assert launch.images_per_chunk(case.problem, 1) == 2
    case = with_data(case, x=case.x * 1e4)
    assert_right(run_planned(case, "fft_repair"), case)
    large = random_case((1, 2, 100, 100), (3, 2, 3, 3), workspace_bytes=750_000).problem
    assert "bytes for one image" in RUNGS["fft_repair"].refusal(large)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("problem", leaderboard.TESTS + leaderboard.BENCHMARKS, ids=lambda p: p.key)
def test_passes_the_leaderboards_check(problem, scale, seen, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuDNN's order of summation is known only on Hopper")
    case = Case.random(problem, "cuda")
    case.x.mul_(scale), case.w.mul_(scale)
    config = config_for(RUNGS["fft_repair"], problem, gpu_of(case.x.device)).config
    direct = launch_directly(case, "fft_repair", config)
    assert not seen["handed over"]
    monkeypatch.undo()
    y = case.convolve(kernel="fft_repair", out=case.poisoned_output())
    assert torch.equal(y, direct)
    assert not leaderboard.rejected(y, LEADERBOARD_REFERENCE.flags.run(case.in_torch())).any()


@pytest.mark.gpu
def test_new_data_neither_waits_for_the_gpu_nor_recompiles(monkeypatch):
    case = random_case((1, 8, 64, 64), (32, 8, 8, 8))
    case.convolve(kernel="fft_repair")
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **_: pytest.fail("compiled"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for scale in (1, 100, 1e4):
            case.x.normal_(0, scale)
            case.convolve(kernel="fft_repair")
    finally:
        torch.cuda.set_sync_debug_mode("default")
