import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from triton_conv.autotune.gpus import INTERPRETED
from triton_conv.autotune.registry import RUNGS, rung_for_pass
from triton_conv.bench.case import Case, channels_last
from triton_conv.bench.flags import Flags
from triton_conv.core.problem import describe
from triton_conv.kernels.common.epilogue import Output
from triton_conv.kernels.fft import inverse as fft_inverse
from triton_conv.kernels.guard import recompute
from triton_conv.runtime import dispatch
from triton_conv.runtime.cache import plans
from triton_conv.runtime.plan import given_config, make_plan
from triton_conv.runtime.target import target_of

ROOT = Path(__file__).parent.parent
DEVICE = "cpu" if INTERPRETED else "cuda"
SLACK = 4096  # bytes beyond a workspace limit: a small weight's copy, and alignment

SPECIAL = "depthwise", "tma", "polyphase", "winograd"  # those have their own files
DENSE = [name for name in RUNGS if name not in SPECIAL]
every_rung = pytest.mark.parametrize("kernel", DENSE)
every_general_rung = pytest.mark.parametrize(
    "kernel", ["implicit_gemm", "tensor_core", "fft", "fft_repair"]
)
FORMATS = {
    "fp32": {},
    "tf32": {"precision": "tf32"},
    "fp16": {"dtype": torch.float16, "layout": "channels_last"},
    "bf16": {"dtype": torch.bfloat16},
}
every_format = pytest.mark.parametrize(
    "number_format",
    [pytest.param(it, id=n, marks=[pytest.mark.gpu] * (n == "bf16")) for n, it in FORMATS.items()],
)


def _sliced(tensor):
    wide = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def _offset(tensor):
    return tensor.new_full([tensor.numel() + 1], torch.nan)[1:].view(tensor.shape).copy_(tensor)


def _channels_last(tensor):
    return channels_last(tensor) if tensor.dim() > 2 else tensor


VIEWS = {
    "channels_last": _channels_last,
    "sliced": _sliced,
    "offset": _offset,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated": lambda t: t._neg_view(),
}


def random_case(input_shape, weight_shape, *options, bias=False, seed=0, **keywords):
    return Case.random(
        describe(input_shape, weight_shape, *options, **keywords), DEVICE, bias, seed
    )


def layer_case(input_shape, weight_shape, *options, bias=True, backward=True, **keywords):
    problem = describe(input_shape, weight_shape, *options, **keywords)
    return Case.random(problem, DEVICE, bias, backward=backward)


def check_layer(case, kernel="auto", **keywords):
    """The output and the gradients. In deterministic mode torch poisons new tensors with NaN."""
    results = Flags(deterministic=True).run(case.on_triton(kernel, **keywords))
    assert_right(results, case)
    return results


def with_data(case, **tensors):
    return dataclasses.replace(case, **tensors)


def assert_right(y, case):
    assert case.reference().violation(y) is None


def check(case, kernel, **keywords):
    """Run on a poisoned output and hold the result to the accuracy contract."""
    out = case.poisoned_output()
    assert case.convolve(kernel=kernel, out=out, **keywords) is out
    assert_right(out, case)
    return out


def launch_directly(case, kernel, config=None):
    """The launcher on real tensors: past the recording, and the API's limit in whole megabytes."""
    y, rung = case.poisoned_output(), RUNGS[kernel]
    config = config or rung.space.default(case.problem, None)
    rung.launch(case.x, case.w, Output(y, case.bias), case.problem, config)
    return y


def run_planned(case, kernel, config=None):
    """Recorded and replayed, with the case's own workspace limit, which may be any size."""
    inputs, y = (case.x, case.w, case.bias), case.poisoned_output()
    target = target_of(case.problem, inputs, y, kernel)._replace(gpu=None)
    plan = make_plan(target, given_config(kernel, config))
    assert plan.program.workspace_bytes <= case.problem.workspace_bytes + SLACK
    return plan.run(*inputs, out=y)


def config_with(kernel, **values):
    """The rung's first config that has these values."""
    configs = RUNGS[kernel].space.configs
    return next(config for config in configs if values.items() <= config.all_kwargs().items())


@contextlib.contextmanager
def auto_takes(kernel):
    """Wherever that rung can run, as `auto` does on a large layer."""
    fastest = dispatch.fastest

    def choose(problem, gpu, launches):
        rung = rung_for_pass(kernel, problem)
        can_run = not dispatch.refusal(rung, problem, gpu) and rung.suits_auto(problem, gpu)
        return rung if can_run else fastest(problem, gpu, launches)

    plans.clear()
    try:
        with mock.patch.object(dispatch, "fastest", choose):
            yield
    finally:
        plans.clear()


def forbid_recomputation(monkeypatch):
    """Give the fallbacks NaN to read, so that a result which is right did not come from them."""
    for module, name in ((recompute, "operands_of"), (fft_inverse, "direct_sum_of")):
        real = getattr(module, name)

        def poisoned(x, *rest, real=real):
            torch.full(x.shape, torch.nan, out=(poison := x.new_empty(x.shape)))
            return real(poison, *rest)

        monkeypatch.setattr(module, name, poisoned)
    plans.clear()


def need_gigabytes(amount):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < amount * 1e9:
        pytest.skip(f"needs {amount} GB of free GPU memory")


def run_python(*arguments, cwd=ROOT, **variables):
    """A fresh process, as a user would start it: the interpreter is not already on."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
