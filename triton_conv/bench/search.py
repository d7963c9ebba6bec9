"""`--autotune`: check each config of a rung, then time those that are right."""

import sys

import torch
import triton

from triton_conv.autotune import configs
from triton_conv.autotune.rung import Rung
from triton_conv.bench import timing
from triton_conv.bench.case import Call, Case
from triton_conv.core.accuracy import Judge


class NoneRight(Exception):
    """No config of the rung gave the right result."""


def fastest_config(rung: Rung, case: Case, judge: Judge) -> triton.Config:
    y, right = case.poisoned_output(), []
    for config in rung.space.fitting(case.problem):
        try:
            case.convolve(kernel=rung.name, config=config, out=y.fill_(torch.nan))
        except triton.OutOfResources:
            continue
        if fault := judge.violation(y):
            print(
                f"{rung.name} {configs.label(config)} is dropped: WRONG: {fault}", file=sys.stderr
            )
        else:
            right.append(config)
    if not right:
        raise NoneRight("no config gives the right result")
    if rung.autotuned:
        return rung.autotuned(case.x, case.w, case.bias, y, case.problem, right)
    # A config changes several launches, which `triton.autotune` cannot see: time the whole call.
    return min(right, key=lambda config: milliseconds(case.on_triton(rung.name, config=config)))


def milliseconds(call: Call) -> float:
    """Of a CUDA graph's replay, or the host's time would hide the differences."""
    call()
    replay = timing.as_graph_replay(call)
    return triton.testing.do_bench(replay, warmup=5, rep=30, return_mode="median")
