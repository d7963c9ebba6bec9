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
from triton_conv import leaderboard
from triton_conv.autotune.choice import config_for
from triton_conv.autotune.hardware import gpu_of
from triton_conv.autotune.rungs.fft_repair import repair_config
from triton_conv.bench.baselines import LEADERBOARD_REFERENCE
from triton_conv.bench.case import Case
from triton_conv.kernels.common.packing import pack_weight
from triton_conv.kernels.fft_repair import launch, resum, suspects
from triton_conv.registry import RUNGS

pytestmark = pytest.mark.usefixtures("few_fft_programs")


def in_list_order(tensor):
    """[N, K, P, Q] -> [lines, N, P, Q, 32], as the marks are stored."""
    padded = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % 32))
    return padded.unflatten(1, (-1, 32)).permute(1, 0, 3, 4, 2)


@pytest.fixture
def seen(monkeypatch):
    """The marks of the last `repair`, and whether it handed over to implicit_gemm."""
    facts = {}

    def note_marks(*arguments):
        facts["marks"], count = suspects.add_and_mark(*arguments)
        assert count == facts["marks"].sum()
        return facts["marks"], count

    def note_flag(*arguments, flag, dense=launch.conv2d_implicit_gemm):
        facts["handed over"] = bool(flag)
        dense(*arguments, flag=flag)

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
    y = case.poisoned_output()
    chosen = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.4
    marks = in_list_order(chosen).flatten()
    places = torch.nonzero_static(marks, size=y.numel())
    resum.resum(case.x, pack_weight(case.w), case.bias, y, case.problem, places, marks.sum())

    assert torch.equal(~y.isnan(), chosen)
    # The bias goes on last. In a kernel whose loop has one step, Triton starts the sum from it.
    direct = with_data(case, bias=None).convolve(kernel="implicit_gemm") + case.bias[:, None, None]
    # Only a GPU's tl.dot sums in order.
    exact = {"rtol": 0, "atol": 0} if DEVICE == "cuda" else {}
    torch.testing.assert_close(y[chosen], direct[chosen], **exact)


@pytest.mark.parametrize(("count", "written"), [(0, 0), (5, 5), (6, 0)])
def test_an_empty_a_full_and_an_overfull_list(count, written):
    case = random_case((1, 1, 4, 4), (32, 1, 2, 2))
    y, places = case.poisoned_output(), torch.arange(5, device=DEVICE)
    resum.resum(
        case.x, pack_weight(case.w), None, y, case.problem, places, places.new_tensor(count)
    )
    assert y.isfinite().sum() == written


@pytest.mark.parametrize("parts", [1, 4])
def test_the_threshold_follows_the_scale_of_each_image_and_channel(parts, seen):
    case = random_case((2, 4, 30, 30), (4, 4, 3, 3))
    case.x[0] *= 1e4
    case.w[0] *= 1e-4
    y = repair(case, narrow_config(parts))
    marked = seen["marks"][0, ..., :4].permute(0, 3, 1, 2)
    assert not seen["handed over"] and not marked[1].any() and not marked[0, 0].any()
    assert 0 < marked[0, 1:].float().mean() < 0.03
    assert y[marked].abs().max() < 0.02 * y[0, 1:].std()


def test_near_zero_is_judged_after_the_bias(seen):
    case = random_case((1, 2, 30, 30), (2, 2, 3, 3), bias=True)
    case.x.mul_(1e4), case.bias.fill_(3e4)
    y = repair(case)
    marked = seen["marks"][0, ..., :2].permute(0, 3, 1, 2)
    assert marked.any() and y[marked].abs().max() < 1e3


def test_an_output_whose_running_sum_strays_gets_a_wider_margin():
    problem = leaderboard.RANKED
    parts = torch.randn(1, 1, 4, 128, 8, 8, generator=torch.Generator().manual_seed(0)) * 181
    parts[0, 0, :, 0, 0, 0] = torch.tensor([12.0, 0, 0, 0])
    parts[0, 0, :, 0, 0, 1] = torch.tensor([500.0, 0, 0, -488])
    y = torch.empty(1, 128, 8, 8, device=DEVICE)
    marks, _ = suspects.add_and_mark(parts.to(DEVICE), None, y, problem)
    assert y[0, 0, 0, :2].tolist() == [12, 12]
    assert marks[0, 0, 0, :2, 0].tolist() == [False, True]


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
