"""What is particular to `fft`: tiles, large filters and chunks."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_right, auto_takes, check, config_with, random_case, run_planned
from triton_conv.autotune.rungs.fft import fft_config
from triton_conv.autotune.select import Choice
from triton_conv.core.problem import describe
from triton_conv.kernels.fft import forward, launch, tiling
from triton_conv.runtime import plan


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("arguments", "T"),
    [
        pytest.param([(2, 1, 41, 70), (2, 1, 7, 12), 1, (3, 2)], 32, id="ragged tiles"),
        pytest.param([(1, 1, 75, 40), (2, 1, 3, 4), (4, 3), 2, (5, 2)], 32, id="stride, dilation"),
        pytest.param([(1, 2, 33, 34), (1, 2, 32, 32)], 32, id="one output a tile"),
        pytest.param([(1, 2, 70, 66), (3, 2, 32, 17)], 64, id="33 rows kept"),
        pytest.param([(1, 1, 131, 70), (2, 1, 64, 64)], 128, id="64x64 filter"),
        pytest.param(
            [(1, 1, 70, 130), (1, 1, 1, 100)], 128, id="1x100 filter", marks=pytest.mark.gpu
        ),
    ],
)
def test_tiles(arguments, T):
    config = fft_config(T, 16, 16, 16, 8, warps=8, stages=2)
    check(random_case(*arguments, bias=True), "fft", config=config)


@pytest.mark.quick
def test_the_spectrum_is_a_half_bin_shifted_fourier_transform():
    case, T = random_case((1, 1, 5, 7), (1, 1, 5, 7)), 32
    spectrum = forward.weight_spectrum(case.w, case.problem, T)[:, 0].contiguous()
    plus, minus = torch.view_as_complex(spectrum).cpu().view(2, T // 2, T // 2)  # each [v, u]

    doubled = torch.fft.fft2(case.w[0, 0].cpu().double(), s=(2 * T, 2 * T)).conj()
    odd = doubled[1:T:2, 1::2].T.to(torch.complex64)  # its odd bins are the half bins of T
    torch.testing.assert_close(plus, odd[: T // 2])
    torch.testing.assert_close(minus, odd.flip(0)[: T // 2])


def test_channels_of_very_different_scales_share_a_sum():
    case = random_case((1, 2, 14, 14), (2, 2, 5, 5))
    case.x[:, 0] *= 1e15
    case.w[:, 0] *= 1e-15
    check(case, "fft")


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("planes", "chunk"),
    [(5, (1, 1, 1)), (12, (1, 2, 2)), (36, (2, 3, 2))],
    ids=["least", "part of a group", "several groups"],
)
def test_in_chunks(planes, chunk):
    limit = planes * 4 * 32 * 32 + tiling.overhead_bytes(32)
    shapes = (1, 6 if chunk[0] > 1 else 2, 8, 70), (9 if chunk[0] > 1 else 3, 2, 3, 3)
    case = random_case(*shapes, groups=shapes[0][1] // 2, bias=True, workspace_bytes=limit)
    assert tiling.choose_chunk(case.problem, 32) == chunk
    assert_right(run_planned(case, "fft"), case)


@given(
    sizes=st.tuples(*[st.integers(1, 300)] * 4),
    T=st.sampled_from(tiling.TILE_SIZES),
    spare=st.integers(0, 2**31),
)
def test_chunks_fit_the_workspace_and_cover_each_channel_once(sizes, T, spare):
    N, groups, C, K = sizes
    arguments = (N, groups * C, 90, 90), (groups * K, C, 9, 9), 1, 0, 1, groups
    limit = tiling.least_workspace(describe(*arguments), T) + spare
    problem = describe(*arguments, workspace_bytes=limit)
    chunk = tiling.choose_chunk(problem, T)

    planes = [chunk.groups * n for n in (chunk.K * C, chunk.tiles * C, chunk.tiles * chunk.K)]
    assert chunk.tiles >= 1 and sum(map(tiling.padded_planes, planes)) * 4 * T * T <= limit
    ends = [0]
    for count, inputs, outputs in launch.channel_slices(problem, chunk):
        assert outputs.start == ends[-1] and inputs.start == outputs.start // K * C
        assert inputs.stop == inputs.start + count * C == ((outputs.stop - 1) // K + 1) * C
        ends.append(outputs.stop)
    assert ends[-1] == problem.K


@pytest.mark.parametrize(
    ("size", "config", "message"),
    [
        (129, None, "spans 129x1, more than a tile of 128; kernel='.*' can run this"),
        (40, fft_config(32, 1, 16, 16, 8, warps=4, stages=2), "more than a tile of 32"),
        (3, fft_config(32, 1024, 16, 16, 8, warps=4, stages=2), "BLOCK_F is more than"),
        (3, fft_config(256, 1, 16, 16, 8, warps=4, stages=2), "T must be one of"),
    ],
)
def test_a_filter_must_fit_the_tile(size, config, message):
    with pytest.raises(ValueError, match=message):
        random_case((1, 1, 130, 2), (1, 1, size, 1)).convolve(kernel="fft", config=config)


def test_a_call_is_four_launches_and_shares_one_dft_matrix(plans_run):
    for size in (6, 9):
        check(random_case((1, 2, size, size), (3, 2, 3, 3)), "fft")
    first, second = (plan.program for plan in plans_run)
    assert len(first.steps) == 4 and len(first.constants) == 1
    assert first.constants[0] is second.constants[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("T", "R", "S"),
    [it for it in itertools.product((64, 128), *[(3, 20, 50, 120)] * 2) if max(it) == it[0]],
)
def test_every_block_that_a_filter_is_read_in(T, R, S):
    """Each is a kernel of its own, and the assembler has got some of them wrong."""
    case = random_case((1, 3, 130, 130), (3, 3, R, S))
    choice = Choice(config_with("fft", T=T), "cost model")
    with auto_takes("fft"), mock.patch.object(plan, "config_for", return_value=choice):
        assert_right(case.convolve("fft"), case)
        assert_right(case.convolve("auto"), case)
