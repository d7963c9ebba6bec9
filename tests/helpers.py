import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from triton_conv.bench.case import Case
from triton_conv.problem import describe
from triton_conv.registry import INTERPRETED, RUNGS

ROOT = Path(__file__).parent.parent
DEVICE = "cpu" if INTERPRETED else "cuda"

every_rung = pytest.mark.parametrize("kernel", RUNGS)
every_general_rung = pytest.mark.parametrize(
    "kernel", ["implicit_gemm", "tensor_core", "fft", "fft_repair"]
)


def random_case(input_shape, weight_shape, *options, bias=False, seed=0, **keywords):
    return Case.random(
        describe(input_shape, weight_shape, *options, **keywords), DEVICE, bias, seed
    )


def with_data(case, **tensors):
    return dataclasses.replace(case, **tensors)


def assert_right(y, case):
    assert case.reference().violation(y) is None


def check(case, kernel, **keywords):
    """Run on a poisoned output and hold the result to the accuracy contract."""
    out = case.poisoned_output()
    assert case.conv2d(kernel=kernel, out=out, **keywords) is out
    assert_right(out, case)
    return out


def launch_directly(case, kernel):
    """Past the API, whose workspace limit comes in whole megabytes."""
    y, rung = case.poisoned_output(), RUNGS[kernel]
    rung.launch(case.x, case.w, case.bias, y, case.problem, rung.space.default(case.problem))
    return y


def run_python(*arguments, cwd=ROOT, **variables):
    """A fresh process, as a user would start it: the interpreter is not already on."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
