"""What only a GPU can show: bits, large sizes, memory and streams."""

import pytest
import torch

import triton_conv as tc
from tests.helpers import (
    DENSE,
    assert_right,
    check,
    every_rung,
    need_gigabytes,
    random_case,
    with_data,
)
from triton_conv.bench import leaderboard, timing
from triton_conv.bench.baselines import LEADERBOARD_REFERENCE
from triton_conv.bench.case import Case
from triton_conv.bench.suites import SUITES

pytestmark = pytest.mark.gpu
ONE_CHANNEL = [*DENSE, "depthwise"]  # the rungs that take a 1x1 filter on one channel


@pytest.mark.parametrize("problem", leaderboard.TESTS + SUITES["board"], ids=lambda p: p.key)
def test_implicit_gemm_equals_deterministic_cudnn_bit_for_bit(problem):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuDNN's order of summation is known only on Hopper")
    case = Case.random(problem, "cuda")
    y = case.convolve(kernel="implicit_gemm", out=case.poisoned_output())
    expected = LEADERBOARD_REFERENCE.flags.run(case.in_torch())
    assert torch.equal(y.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("kernel", ONE_CHANNEL)
def test_offsets_past_two_to_the_31(kernel):
    need_gigabytes(14)
    x = torch.empty(3, 1, 32768, 32768, device="cuda").normal_()
    y = tc.conv2d(x, x.new_full((1, 1, 1, 1), 2), stride=4096, kernel=kernel)
    torch.testing.assert_close(y, 2 * x[:, :, ::4096, ::4096])


@pytest.mark.parametrize("kernel", [it for it in ONE_CHANNEL if it != "fft_repair"])  # it refuses
def test_output_past_two_to_the_31(kernel):
    need_gigabytes(10)
    x = torch.randn(1, 1, 4096, 4096, device="cuda")
    w = torch.randn(130, 1, 1, 1, device="cuda")
    y = tc.conv2d(x, w, kernel=kernel, out=x.new_full((1, 130, 4096, 4096), torch.nan))
    for k in (0, 127, 128, 129):
        torch.testing.assert_close(y[0, k], w[k, 0] * x[0, 0])


@pytest.mark.parametrize("kernel", ONE_CHANNEL)
@pytest.mark.parametrize("shape", [(1, 1, 2056, 2056), (70_000, 1, 4, 4)], ids=str)
def test_more_programs_than_a_short_grid_axis_holds(kernel, shape):
    check(random_case(shape, (1, 1, 3, 3)), kernel)


@pytest.mark.parametrize("shape", [(1, 1, 2056, 2056), (70_000, 1, 10, 10)], ids=str)
def test_winograd_with_more_programs_than_a_short_grid_axis_holds(shape):
    """Its errors are relative to a tile, so an image of only four outputs can miss the contract."""
    check(random_case(shape, (1, 1, 3, 3)), "winograd")


def test_implicit_gemm_takes_one_copy_of_the_weight():
    case = random_case((2, 32, 40, 40), (48, 32, 5, 5), 1, 2).channels_last()
    assert timing.extra_bytes(lambda: case.convolve(kernel="implicit_gemm")) == case.w.nbytes


@pytest.mark.parametrize("kernel", ["im2col", "tensor_core", "fft"])
@pytest.mark.parametrize("shape", [(40, 32, 64, 64), (1, 32, 400, 400)], ids=["batch", "image"])
def test_stays_within_the_workspace(kernel, shape, monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", "8")
    case = random_case(shape, (48, 32, 5, 5))  # the input alone is 20 MB
    check(case, kernel)
    assert timing.extra_bytes(lambda: case.convolve(kernel=kernel)) <= 8 * 2**20 + case.w.nbytes


@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_a_remembered_launch_is_not_used_for_another_alignment(kernel):
    case = random_case((2, 16, 16, 16), (16, 16, 4, 4))
    expected = check(case, kernel)
    assert torch.equal(check(case, kernel), expected)
    shifted = torch.cat([case.x.new_zeros(1), case.x.flatten()])[1:].view_as(case.x)
    assert torch.equal(check(with_data(case, x=shifted), kernel), expected)


@every_rung
def test_a_captured_call_sees_new_data(kernel):
    case = random_case((2, 2, 9, 7), (3, 2, 3, 2), bias=True)
    check(case, kernel)
    replay = timing.as_graph_replay(lambda: case.convolve(kernel=kernel))
    case.x.normal_(), case.w.normal_()
    assert_right(replay(), case)
    case.x[1, 0, 4, 4] = torch.inf  # the fallback is decided on the GPU, so a replay takes it too
    assert_right(replay(), case)
