"""`conv2d` reads its arguments as torch does, and refuses bad ones before any launch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton

import triton_conv as tc
from tests.helpers import DEVICE, assert_right, every_rung, random_case, run_python, with_data
from triton_conv.autotune.rungs.implicit_gemm import gather_config

# The rung that an error recommends for a tiny layer, in fp32 and in fp16.
ADVICE = ("'pointwise'",) * 2 if DEVICE == "cuda" else ("'implicit_gemm'", "'tensor_core'")


def ones(*shape, **keywords):
    return torch.ones(shape, **{"device": DEVICE} | keywords)


def assert_as_torch(x, w, *args, **keywords):
    y = tc.conv2d(x, w, *args, **keywords)
    expected = F.conv2d(x.double(), w.double(), *args, **keywords)
    torch.testing.assert_close(y, expected.float())
    return y, expected


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "keywords",
    [
        {"dilation": (1,)},
        {"stride": [2, 1], "padding": [1]},
        {"stride": np.int64(2), "padding": (np.int32(1), np.int64(0)), "groups": np.int64(1)},
        {"padding": "valid"},
        {"padding": "same"},
        {"padding": "same", "dilation": (2, 3)},
    ],
    ids=str,
)
def test_argument_spellings(keywords):
    case = random_case((1, 2, 7, 8), (3, 2, 3, 2))
    assert_as_torch(case.x, case.w, **keywords)


def test_positional_order():
    case = random_case((1, 3, 32, 128), (64, 3, 1, 1))
    y, _ = assert_as_torch(case.x, case.w, None, (2, 1), 1)
    assert y.shape == (1, 64, 17, 130)


def test_a_remembered_call_does_not_excuse_a_wrong_one():
    tc.conv2d(ones(1, 1, 2, 2), ones(1, 1, 1, 1), stride=(1, 1))
    with pytest.raises(TypeError, match="stride takes integers"):
        tc.conv2d(ones(1, 1, 2, 2), ones(1, 1, 1, 1), stride=(1.0, 1))


def test_no_batch_axis():
    case = random_case((1, 2, 7, 8), (3, 2, 3, 2))
    y, _ = assert_as_torch(case.x[0], case.w)
    out = case.poisoned_output()[0]
    assert tc.conv2d(case.x[0], case.w, out=out) is out
    assert torch.equal(out, y)


@every_rung
def test_empty_batch(kernel):
    assert tc.conv2d(ones(0, 3, 8, 8), ones(4, 3, 3, 3), kernel=kernel).shape == (0, 4, 6, 6)


@pytest.mark.parametrize("which", ["x", "w"])
def test_channels_last_in_gives_channels_last_out(which):
    case = random_case((2, 2, 5, 6), (3, 2, 2, 2))
    case = with_data(case, **{which: getattr(case.channels_last(), which)})
    y = case.convolve()
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_right(y, case)


def test_out_may_be_other_channels_of_the_input_buffer():
    case = random_case((2, 2, 4, 4), (3, 2, 3, 3), 1, 1)
    buffer = torch.cat([case.x, case.poisoned_output()], dim=1)
    tc.conv2d(buffer[:, :2], case.w, padding=1, out=buffer[:, 2:])
    assert_right(buffer[:, 2:], case)


def test_autograd_learns_that_out_was_overwritten():
    out = ones(1, 3, 2, 2)
    loss = (ones(1, requires_grad=True) * out).sum()
    tc.conv2d(ones(1, 2, 4, 4), ones(3, 2, 3, 3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


X = ones(1, 4, 6, 6)
WRONG_CALLS = [
    ({"weight": ones(2, 3, 3, 3)}, "weight 2x3x3x3 .* expects 3 input channels.* has 4"),
    ({"weight": ones(2, 4, 3)}, r"weight must be \[K, C, R, S\]"),
    ({"weight": ones(0, 4, 3, 3)}, "weight must be"),
    ({"weight": ones(2, 4, 3, 3).double()}, "weight has dtype torch.float64"),
    ({"weight": ones(2, 4, 3, 3, device="meta")}, "weight is on device meta"),
    ({"weight": [[1.0]]}, "weight must be a torch.Tensor"),
    ({"input": ones(6, 6)}, r"input must be \[N, C, H, W\]"),
    ({"input": ones(1, 4, 0, 6)}, "input must be"),
    ({"input": X.to_sparse()}, "input must be a dense tensor"),
    ({"input": X.double(), "weight": X.double(), "out": None}, "input has dtype torch.float64"),
    ({"input": ones(1, 4, 4, 4), "dilation": 2, "stride": 2}, "spans 5x5 .* only 4x4"),
    ({"bias": ones(3)}, r"bias must have shape \[2\]"),
    ({"stride": 0}, "stride must be at least 1"),
    ({"stride": 1.0}, "stride takes integers"),
    ({"dilation": torch.tensor(1.5)}, "dilation takes integers"),
    ({"stride": True}, "stride takes integers"),
    ({"stride": (1, 1, 1)}, "stride must be one or two integers"),
    ({"dilation": (1, 0)}, "dilation must be at least 1"),
    ({"padding": -1}, "padding must be at least 0"),
    ({"padding": 2**30}, r"with padding .* below 2\*\*30"),
    ({"padding": "full"}, "padding must be 'same', 'valid'"),
    ({"padding": "same", "stride": 2}, "padding='same' needs stride 1"),
    ({"groups": 3}, "groups=3 must divide"),
    ({"groups": 0}, "groups must be at least 1"),
    ({"groups": 2, "weight": ones(2, 2, 3, 3), "kernel": "tiled"}, f"groups=2.*{ADVICE[0]}"),
    ({"out": ones(1, 2, 4, 5)}, r"out has shape \[1, 2, 4, 5\].* \[1, 2, 4, 4\]"),
    ({"out": ones(1, 2, 4, 4).half()}, "out has dtype"),
    ({"out": X[:, :2, :4, :4]}, "out overlaps input"),
    ({"out": ones(1, 1, 4, 4).expand(1, 2, 4, 4)}, "out overlaps itself"),
    ({"bias": ones(2, requires_grad=True)}, "out cannot be used while a tensor requires grad"),
    (
        {"input": X.half(), "weight": X.half(), "out": None, "kernel": "fft"},
        f"float16.*{ADVICE[1]}",
    ),
    ({"kernel": "strassen"}, "kernel must be one of auto, naive"),
    ({"precision": "fp4"}, "precision must be"),
    ({"config": gather_config(32, 32, 16, warps=4)}, "config belongs to one rung"),
    ({"kernel": "naive", "config": {"BLOCK_PIXELS": 64}}, "config must be a triton.Config"),
    ({"kernel": "naive", "config": triton.Config({"BLOCK": 64})}, "config must set BLOCK_PIXELS"),
    ({"kernel": "naive", "config": triton.Config({"BLOCK_PIXELS": 48})}, "power of two"),
    ({"kernel": "implicit_gemm", "config": gather_config(32, 32, 8, warps=4)}, "BLOCK_TAPS .* 16"),
]


@pytest.mark.parametrize(("change", "message"), WRONG_CALLS, ids=[m for _, m in WRONG_CALLS])
def test_wrong_calls_launch_nothing(change, message, plans_run):
    good = {"input": X, "weight": ones(2, 4, 3, 3), "out": ones(1, 2, 4, 4)}
    with pytest.raises((ValueError, TypeError), match=message):
        tc.conv2d(**good | change)
    assert not plans_run
    assert good["out"].eq(1).all() and X.eq(1).all()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("1", "needs 1440000 bytes .*; kernel='implicit_gemm' can run this"),
        ("lots", "TRITON_CONV_WORKSPACE_MB must be"),
    ],
)
def test_workspace_limit(limit, message, monkeypatch):
    monkeypatch.setenv("TRITON_CONV_WORKSPACE_MB", limit)
    with pytest.raises(ValueError, match=message):
        tc.conv2d(ones(1, 1, 600, 600), ones(1, 1, 600, 600), kernel="im2col")


def test_import_changes_nothing_and_cpu_tensors_need_the_interpreter():
    script = """
import os, torch, triton
def state():
    cudnn = torch.backends.cudnn
    return dict(os.environ), cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic
before = state()
from triton_conv import conv2d
assert state() == before and not torch.cuda.is_initialized()
conv2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1))
"""
    last_line = run_python("-c", script).stderr.splitlines()[-1]
    assert last_line.startswith("ValueError") and "TRITON_INTERPRET=1" in last_line
