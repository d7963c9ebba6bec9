"""Every rung against float64."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.helpers import (
    DENSE,
    DEVICE,
    VIEWS,
    assert_right,
    check,
    config_with,
    every_general_rung,
    every_rung,
    forbid_recomputation,
    launch_directly,
    random_case,
    run_planned,
    with_data,
)
from triton_conv.autotune import configs
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs import implicit_gemm as gemm_rung
from triton_conv.autotune.rungs.implicit_gemm import gather_config
from triton_conv.bench.suites import RANKED
from triton_conv.kernels import im2col, implicit_gemm
from triton_conv.kernels.common.epilogue import Output

pytestmark = pytest.mark.usefixtures("few_fft_programs")

ON_GPU = DEVICE == "cuda"
# The interpreter is slow for each loop step, and the GPU for each new shape. See also sweep.py.
STEP_BY_TAP, FFTS = ("naive", "tiled"), ("fft", "fft_repair")
EXAMPLES = 6


@st.composite
def cases(draw, most_channels, most_groups=1):
    def pair(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    (R, S), stride, padding, dilation = pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 3)
    H, W = (
        max((size - 1) * step + 1 - 2 * pad, 1) + draw(st.integers(0, 14))
        for size, step, pad in zip((R, S), dilation, padding, strict=True)
    )
    N, groups = draw(st.integers(1, 2)), draw(st.integers(1, most_groups))
    C, K = pair(1, most_channels)
    return random_case(
        (N, groups * C, H, W), (groups * K, C, R, S), stride, padding, dilation, groups,
        bias=draw(st.booleans()), seed=draw(st.integers(0, 2**31)),
    )  # fmt: skip


def check_drawn(case, kernel):
    if kernel in FFTS:  # where all windows miss the image, a tile's rounding stands in for zero
        assume(with_data(case, bias=None).reference().exact.any())
    check(case, kernel)


@every_rung
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_random_shapes(kernel, data):
    check_drawn(
        data.draw(cases(3 if kernel in (*STEP_BY_TAP, *FFTS) and not ON_GPU else 40)), kernel
    )


@every_general_rung
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_random_groups(kernel, data):
    check_drawn(data.draw(cases(2 if kernel in FFTS and not ON_GPU else 20, most_groups=3)), kernel)


@pytest.mark.quick
@pytest.mark.awkward
@every_rung
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(1, 1, 1, 1), (1, 1, 1, 1)], id="one element"),
        pytest.param([(1, 3, 5, 7), (2, 3, 5, 7)], id="one pixel"),
        pytest.param([(2, 2, 9, 7), (3, 2, 3, 2), (2, 1), (1, 3), (1, 2)], id="every option"),
        pytest.param([(1, 1, 2, 2), (2, 1, 2, 1), 1, 4], id="windows wholly in the padding"),
        pytest.param([(1, 1, 6, 5), (2, 1, 4, 2), 1, "same"], id="more padding at the end"),
        pytest.param([(2, 1, 23, 26), (35, 1, 1, 2)], id="ragged last block of each axis"),
    ],
)
def test_shapes_that_fit_no_tile(kernel, arguments):
    check(random_case(*arguments, bias=True), kernel)


@pytest.mark.quick
@pytest.mark.awkward
@every_general_rung
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(2, 6, 7, 9), (9, 2, 3, 3), 2, 1, 1, 3], id="groups"),
        pytest.param([(1, 5, 6, 6), (10, 1, 3, 3), 1, 1, 1, 5], id="depthwise"),
        pytest.param([(1, 2, 9, 20), (16, 2, 2, 16)], id="no mask in the loop"),
    ],
)
def test_groups_and_whole_blocks(kernel, arguments):
    check(random_case(*arguments, bias=True), kernel)


@pytest.mark.parametrize(
    ("kernel", "config"),
    [
        pytest.param(name, config, id=f"{name} {configs.label(config)}")
        for name in DENSE
        for config in RUNGS[name].space.fitting(RANKED)
    ],
)
def test_every_config(kernel, config):
    if ON_GPU:
        shapes = (2, 33, 34, 41), (34, 33, 3, 3)
    elif kernel in FFTS:
        one_by_one = config.kwargs["BLOCK_F"] == 1  # a program a frequency: try one such config
        if config.kwargs["T"] > 32 or (one_by_one and config != config_with("fft", BLOCK_TILES=16)):
            pytest.skip("too many frequencies for the interpreter; test_fft.py has each tile size")
        shapes = (2, 3, 10, 11), (5, 3, 3, 3)
    elif kernel in STEP_BY_TAP:
        shapes = (2, 2, 34, 41), (3, 2, 3, 3)
    else:
        shapes = (2, 5, 10, 11), (34, 5, 3, 3)
    if kernel == "fft_repair":  # channels that can be cut into parts
        shapes = [(a, c + -c % 4, *rest) for a, c, *rest in shapes]
    check(random_case(*shapes, (2, 3), (4, 5), bias=True), kernel, config=config)


@pytest.mark.awkward
@every_rung
@pytest.mark.parametrize("view", VIEWS)
def test_views_in_every_argument(kernel, view):
    case = random_case((2, 2, 5, 6), (3, 2, 2, 2), 1, 1, bias=True)
    make = VIEWS[view]
    case = with_data(case, x=make(case.x), w=make(case.w), bias=make(case.bias))
    out = None if view in ("expanded", "negated") else make(case.poisoned_output())
    assert_right(case.convolve(kernel=kernel, out=out), case)


@every_rung
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_inf_and_nan_stay_within_their_reach(kernel, value):
    channels = 2 if kernel in (*STEP_BY_TAP, *FFTS) and not ON_GPU else 16
    case = random_case((1, channels, 8, 8), (channels, channels, 3, 3))
    case.w.fill_(1)
    case.x.fill_(1)[0, 1, 4, 3] = value
    expected = torch.full_like(case.poisoned_output(), 9.0 * channels)
    expected[:, :, 2:5, 1:4] = value
    torch.testing.assert_close(case.convolve(kernel=kernel), expected, equal_nan=True)


@every_rung
@pytest.mark.parametrize(
    ("scales", "w_scale"),
    [
        ([1e36], 1),
        ([1e-20, 1, 1e20], 1),
        ([1e37], 1e-35),
        ([1e-35], 1e37),
        ([1e-16], 1e-14),
        ([0, 1], 1),
    ],
    ids=["huge", "mixed", "huge times tiny", "tiny times huge", "tiny times tiny", "zero"],
)
def test_range(kernel, scales, w_scale):
    C, K = (1, 2) if kernel in STEP_BY_TAP and not ON_GPU else (6, 16)
    if kernel in FFTS and not ON_GPU:  # after an overflow they sum tap by tap, for each filter
        K = 2
    case = random_case((len(scales), C, 14, 14), (K, C, 5, 5))
    x = (1 + case.x / 10) * case.x.new_tensor(scales)[:, None, None, None]
    check(with_data(case, x=x, w=(0.05 + case.w / 200) * w_scale), kernel)


@every_general_rung
def test_each_group_and_each_output_channel_has_its_own_range(kernel):
    case = random_case((1, 4, 12, 12), (4, 2, 3, 3), groups=2)
    case.x[:, :2] *= 1e18
    case.w[::2] *= 1e-18
    check(case, kernel)


@every_rung
def test_inf_in_the_weight_or_out_of_reach(kernel):
    case = random_case((2, 2, 5, 5), (3, 2, 1, 1), 2, bias=True)
    case.x[0, 1, 1, 1] = torch.inf  # the stride steps over it
    assert check(case, kernel).isfinite().all()
    case.x[0, 1, 1, 1], case.w[1, 0] = 0, -torch.inf
    assert check(case, kernel)[:, 1].isinf().all()


@every_rung
@pytest.mark.parametrize("uniform", [False, True], ids=["normal", "uniform"])
def test_long_sums(kernel, uniform):
    if ON_GPU:
        case = random_case((1, 128, 35, 35), (16, 128, 32, 32))
    else:
        case = random_case((1, 2, 15, 15), (1, 2, 12, 12))
    if uniform:
        case = with_data(case, x=torch.special.ndtr(case.x), w=torch.special.ndtr(case.w))
    check(case, kernel)


@every_rung
def test_weight_changed_in_place(kernel):
    case = random_case((1, 2, 5, 5), (2, 2, 2, 2))
    before = check(case, kernel)
    assert torch.equal(check(case, kernel), before)
    case.w.data[1, 0, 1, 0] += 1  # .data leaves even the version counter alone
    assert not torch.equal(check(case, kernel), before)


@pytest.mark.awkward
@pytest.mark.parametrize("patches_that_fit", [1, 5, 37])
def test_im2col_in_chunks(patches_that_fit):
    limit = patches_that_fit * 12 * 4
    case = random_case((2, 2, 7, 6), (3, 2, 3, 2), bias=True, workspace_bytes=limit)
    assert im2col.pixels_per_chunk(case.problem) <= patches_that_fit < case.problem.pixels
    assert_right(run_planned(case, "im2col"), case)


@pytest.mark.parametrize(
    ("kernel", "C"),
    [("tensor_core", 3), ("tensor_core", 20), ("tma", 20), ("pointwise", 3), ("fft", 3)],
    ids=["narrow", "wide", "tma", "pointwise", "fft"],
)
def test_finite_data_is_not_recomputed(kernel, C, monkeypatch):
    """Or the fallback would hide any fault that ends in NaN from all the tests above."""
    forbid_recomputation(monkeypatch)
    K = 40 if kernel == "tma" else 5  # it would fold rows, and some of those have no terms
    case = random_case((3, C, 9, 40), (K, C, 3, 3), 1, 1)
    case.x.mul_(case.x.new_tensor([1e-20, 0, 1e20])[:, None, None, None])
    assert_right(launch_directly(case, kernel), case)


@pytest.mark.awkward
@pytest.mark.parametrize("kernel", ["tensor_core", "fft"])
def test_the_direct_sum_takes_every_option_and_only_the_spoiled_image(kernel):
    case = random_case((3, 4, 33, 16), (8, 2, 3, 2), (2, 1), (1, 3), (1, 2), 2, bias=True)
    case = with_data(case, x=VIEWS["sliced"](case.x), w=VIEWS["transposed"](case.w))
    before = check(case, kernel)
    case.x[2, 3, 4, 5] = torch.inf
    after = check(case, kernel)
    assert after[2, 4:].isinf().any() and torch.equal(after[0], before[0])


def test_wide_indices_are_chosen_for_far_offsets_and_work(monkeypatch):
    case = random_case((2, 3, 6, 5), (4, 3, 2, 2), 1, 1)
    y = case.poisoned_output()
    far = torch.empty_strided(case.x.shape, (2**31, 30, 5, 1), device="meta")
    assert implicit_gemm.index_type(case.x, y, case.problem) == tl.int32
    assert implicit_gemm.index_type(far, y, case.problem) == tl.int64
    monkeypatch.setattr(implicit_gemm, "index_type", lambda *_: tl.int64)
    check(case, "implicit_gemm")


@pytest.mark.quick
def test_triton_autotune_searches_the_space_and_returns_its_fastest(monkeypatch):
    space = [gather_config(it, 16, 16, warps=4) for it in (32, 64, 128)]
    times = iter([3.0, 1.0, 2.0])

    def scripted_clock(call, quantiles):
        call()
        return [next(times)] * len(quantiles)

    kernel = implicit_gemm.implicit_gemm_kernel
    monkeypatch.setattr(
        triton, "autotune", functools.partial(triton.autotune, do_bench=scripted_clock)
    )
    case = random_case((1, 2, 6, 6), (3, 2, 3, 3))
    y = case.poisoned_output()
    assert gemm_rung.search(case.x, case.w, Output(y), case.problem, space) == space[1]
    assert_right(y, case)
    assert set(gemm_rung.KEY) <= set(kernel.arg_names)  # Triton ignores a misspelt key


@every_rung
def test_a_stride_or_dilation_far_beyond_the_image(kernel):
    check(random_case((1, 2, 5, 6), (2, 2, 1, 3), (1, 10**9 + 7), 0, (10**9 + 7, 1)), kernel)
