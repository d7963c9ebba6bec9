"""The run of every config in the checked interpreter, on kernels of several styles."""

import re

import pytest

from tests.helpers import DEVICE
from triton_conv.autotune import registry
from triton_conv.cli.submit import export, shapes, sweep
from triton_conv.cli.submit.rules import Finding
from triton_conv.testing import interpreter

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="needs a process that interprets")

# One program for each row of each image. It relies on the channels being a multiple of 16.
ROWS = """\
import torch
import triton
import triton.language as tl

@triton.jit
def rows(x, w, y, C, H, W, R, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    P, Q, n, p = H - R + 1, W - R + 1, tl.program_id(0), tl.program_id(1)
    q, k = tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_K)[None, :]
    acc = tl.zeros((BLOCK_Q, BLOCK_K), tl.float32)
    for first in range(0, C * R * R, 256):
        t = first + tl.arange(0, 256)
        offsets = ((n * C + t // (R * R)) * H + p + t // R % R) * W + t % R
        a = tl.load(x + q + offsets[None, :], mask=q < Q, other=0.0)
        b = tl.load(w + k * C * R * R + t[:, None])
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(y + ((n * C + k) * P + p) * Q + q, acc, mask=q < Q)

def custom_kernel(data):
    x, w, y = data
    (N, C, H, W), R = x.shape, w.shape[2]
    rows[N, H - R + 1](x, w, y, C, H, W, R, BLOCK_Q=triton.next_power_of_2(W), BLOCK_K=C)
    return y
"""
BLOCK_POINTER = (
    "tl.load(w + k * C * R * R + t[:, None])",
    "tl.load(tl.make_block_ptr(w, (C * R * R, C), (1, C * R * R), (first, 0), (256, BLOCK_K), (0, 1)))",  # noqa: E501
)
CUDA_IDIOMS = (
    "    return y",
    """\
    assert x.is_cuda and w.is_cuda
    assert torch.cuda.get_device_properties(x.device).multi_processor_count > 1
    if x.is_cuda:
        raise RuntimeError("this would need a real GPU")
    with torch.cuda.device(x.device):
        torch.cuda.synchronize()
    return y.cuda()""",
)
HELPER = """\
@triton.autotune([triton.Config({"B": 2}), triton.Config({"B": 1})], key=[])
@triton.jit
def helper(B: tl.constexpr):
    tl.static_assert(B == 1)

@triton.autotune([triton.Config({}, num_warps=1), triton.Config({}, num_warps=2)], key=[])
@triton.jit"""


@pytest.fixture
def swept(tmp_path, monkeypatch):
    def run(text, *changes):
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "submission.py").write_text(text)
        found = [it for it in sweep.in_the_interpreter(0, None) if isinstance(it, Finding)]
        return "\n".join(f"{level} {text}" for level, text in found)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ((), r"\Aok its kernels.*\(4 shapes\)\Z"),
        (CUDA_IDIOMS, r"\Aok [^\n]*\Z"),
        (("triton.next_power_of_2(W)", "64"), "FAIL .*size 4x256.*only columns 64 to 252"),
        (("range(0, C * R * R,", "range(0, C * R * min(R, 16),"), "FAIL .*filter 32"),
        (("tl.store(y +", "tl.atomic_add(y + 1 +"), "store reaches outside.*Line 16"),
    ],
    ids=["right", "CUDA's idioms", "a fixed width", "a fixed filter", "a stray atomic"],
)
def test_styles_and_slips(changes, expected, swept):
    assert re.search(expected, out := swept(ROWS, *changes), re.DOTALL), out


def test_a_block_pointer(swept):
    assert re.fullmatch(r"ok .*", swept(ROWS, *BLOCK_POINTER))


def test_a_file_that_relies_on_16_channels_never_gets_fewer(swept, monkeypatch):
    monkeypatch.setattr(interpreter, "MOST_ACCESSES", 20)
    out = swept(ROWS)
    assert "FAIL" not in out and "(size 6, filter 4, channels 16, batch 2) for (size 8," in out


def test_a_file_that_takes_few_channels_keeps_its_pixels():
    smaller = [*shapes.shrinking(shapes.SMALLEST, lambda: True)]
    assert [(it.H, it.C) for it in smaller] == [(8, 16), (8, 8), (8, 4), (8, 2), (6, 2)]


def test_another_kernels_unusable_config_hides_nothing(swept):
    launch = "    return y", "    helper[(1,)]()\n    return -y"
    out = swept(ROWS, "@triton.jit", HELPER, *launch)
    assert len(re.findall("^FAIL rows with", out, re.MULTILINE)) == 2, out
    assert re.search(r'warning helper with .*"B": 2.* was not run', out)


def test_an_exports_ranked_config_is_run(swept):
    text = export.submission(registry.RUNGS["implicit_gemm"], "H100")
    only_ranked = (
        "    P, Q = sizes.output\n",
        "    P, Q = sizes.output\n    x_ptr += BLOCK_K // 128\n",
    )
    assert re.search(
        r'^FAIL CONFIGS with .*"BLOCK_K": 128', swept(text, *only_ranked), re.MULTILINE
    )
