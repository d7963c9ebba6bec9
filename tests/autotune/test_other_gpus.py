"""GPUs other than the H100: their limits, their plans, and whether the compiled kernels fit."""

import dataclasses
import json
import math
import re
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.fit import ARCHS, FORMATS, plans_of
from tests.helpers import run_python
from triton_conv import cli
from triton_conv.autotune import gpus, select
from triton_conv.autotune.registry import RUNGS
from triton_conv.autotune.rungs import tensor_core
from triton_conv.bench.suites import LONG, RANKED
from triton_conv.bench.zoo import ZOO
from triton_conv.cli.arguments import one_gpu
from triton_conv.kernels.tma.tiling import stage_bytes
from triton_conv.runtime.plan import sketch


def reported_by(monkeypatch, capability, shared_kib, warps):
    found = SimpleNamespace(
        name="Some GPU", major=capability[0], minor=capability[1], multi_processor_count=20,
        shared_memory_per_block_optin=shared_kib * 1024, max_threads_per_multi_processor=32 * warps,
    )  # fmt: skip
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        patch.setattr(gpus, "INTERPRETED", False)
        return gpus.gpu_of(torch.device("cuda"))


@pytest.mark.parametrize(
    ("capability", "shared_kib", "warps", "tensor_memory"),
    [((8, 7), 163, 48, 0), ((11, 0), 227, 48, 512), ((12, 1), 99, 48, 0), ((9, 0), 200, 64, 0)],
)
def test_the_limits_are_the_devices_own(capability, shared_kib, warps, tensor_memory, monkeypatch):
    found = reported_by(monkeypatch, capability, shared_kib, warps).architecture
    assert (found.shared_kib, found.warps) == (shared_kib, warps)
    assert found.tensor_memory == tensor_memory


@pytest.mark.gpu
def test_the_table_agrees_with_this_gpu():
    gpu = gpus.gpu_of(torch.device("cuda"))
    if not gpu.has_tf32 or gpu.capability not in gpus.ARCHITECTURES:
        pytest.skip("this GPU has no entry to compare")
    assert gpu.reported == gpus.ARCHITECTURES[gpu.capability]


@pytest.mark.parametrize("arch", ARCHS)
def test_auto_plans_every_pass_of_the_zoo(arch):
    gpu = one_gpu(arch)
    layers = [(layer, it) for layer in ZOO.values() for it in FORMATS]
    for layer, number_format in layers + [(it, "fp32") for it in (RANKED, LONG["psf-63"])]:
        plans = plans_of(layer, gpu, number_format)
        least = 2 if plans[-1].problem.pass_ == "backward" else 3  # that one gives every gradient
        assert len(plans) >= least and all(it.launches and it.program for it in plans), layer.key
        for it in plans:
            assert it.rung.space.shared(it.config, it.core) <= gpu.architecture.shared_bytes


@pytest.mark.parametrize(("arch", "suits"), [("sm86", True), ("sm90", False), ("sm100", False)])
def test_short_wgrad_iterations_are_only_for_mma_sync(arch, suits):
    for config in tensor_core.SHORT_ITERATIONS:
        assert tensor_core.WGRAD.space.suits(config, one_gpu(arch)) == suits


def test_a_rung_with_no_config_that_fits_is_passed_over(monkeypatch):
    gpu, layer = reported_by(monkeypatch, (12, 0), 47, 48), ZOO["vae-128"]
    assert select.predict(RUNGS["tma"], layer, gpu).ms == math.inf
    plan = sketch(layer, gpu)
    assert plan.rung.space.shared(plan.config, plan.core) <= 47 * 1024


@pytest.mark.parametrize("number_format", FORMATS)
def test_tma_keeps_as_many_stages_as_the_gpu_has_room_for(number_format):
    layer = dataclasses.replace(ZOO["vae-128"], **FORMATS[number_format])
    for config in RUNGS["tma"].space.fitting(layer):
        on_h100, on_sm120 = (
            launch.options["num_stages"]
            for arch in ("sm90", "sm120")
            for launch in sketch(layer, one_gpu(arch), "tma", config).program.launches
            if launch.kernel.__name__ in ("tma_kernel", "persistent_kernel")
        )
        assert 1 <= on_sm120 <= on_h100 and on_sm120 * stage_bytes(layer, config) < 99 * 1024


def fit(*flags):
    done = run_python("-m", "tests.fit", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_fp32_on_tensor_core_does_not_spill_on_sm86():
    gpu, layer = one_gpu("sm86"), "kb1-55"
    rungs = [it.rung.name for it in plans_of(ZOO[layer], gpu, "fp32")]
    assert rungs[:3] == ["tensor_core", "tensor_core", "tensor_core_weight_gradient"]
    assert " 0 bytes of spills" in fit("--arch", "sm86", "--format", "fp32", "--only", layer)


@pytest.mark.parametrize(("arch", "more"), [("sm103", "fft.py"), ("sm120", "vae-128")])
def test_the_largest_tiles_fit_blackwell(arch, more):
    """One has tensor memory to run out of, and the other only 99 KiB of shared memory."""
    fit("--arch", arch, "--format", "fp32", "--only", "tensor_core.py", "tma.py", more)


@pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="Triton 3.6 does not compile such a kernel"
)
def test_inspect_reports_a_kernel_that_overflows_tensor_memory(capsys):
    shape = "--input=2x64x32x32", "--weight=512x64x1x1", "--dtype=fp16", "--channels-last"
    config = "--kernel=tensor_core", "--config=256x512x16 w8 s1"
    assert cli.main(["inspect", "--arch=sm103", *shape, *config]) == 0
    out = capsys.readouterr().out
    assert "DOES NOT FIT" in out and re.search(r"tensor memory, columns.* 1024", out)
    assert "tensor_core needs 1024 columns of tensor memory, of 512" in out


@pytest.mark.quick
def test_scalar_kernels_keep_their_fmas_if_triton_fuses_nothing():
    done = run_python("-c", "from tests import aot; aot.without_fusion()")
    assert done.returncode == 0, done.stderr
    kernels = [*map(json.loads, done.stdout.splitlines())]
    assert len(kernels) == 5
    assert [it for it in kernels if it["FMUL"] or it["FADD"] or not it["FFMA"]] == []
