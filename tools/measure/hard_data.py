"""What `auto` costs on data that its fast kernels cannot take, beside torch. Needs a GPU.

python -m tools.measure.hard_data [--resume] FILE.json
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from triton_conv.autotune.gpus import gpu_of
from triton_conv.bench import timing
from triton_conv.bench.case import Case
from triton_conv.bench.flags import Flags
from triton_conv.bench.provenance import run_study, study_parser
from triton_conv.core.problem import Problem, describe
from triton_conv.runtime.plan import sketch

Tensor = torch.Tensor


def gaussian_blur(w: Tensor, sigma: float) -> None:
    offset = torch.arange(w.shape[-1], device=w.device) - w.shape[-1] // 2
    bell = torch.exp(-(offset[:, None] ** 2 + offset**2).double() / (2 * sigma**2))
    w.copy_(bell / bell.sum())


def filter_tails(case: Case) -> None:
    """Put a few ones under a blur whose corners are 1e-25 of its centre."""
    case.x.zero_()[..., 3::200, 5::200] = 1
    gaussian_blur(case.w, case.problem.S / 15.5)


def hole(case: Case) -> None:
    """Make a mask with a hole nearly as wide as the blur, as for filling a gap."""
    side = case.problem.S - 1
    case.x.fill_(1)[..., 2 : 2 + side, 2 : 2 + side] = 0
    gaussian_blur(case.w, case.problem.S / 20.7)


def units(case: Case) -> None:
    """Scale the channels from 1e5 down to 1e-9, and the weights by the inverse."""
    unit = torch.logspace(5, -9, case.problem.C, device=case.x.device)[:, None, None]
    case.x.mul_(unit), case.w.div_(unit)


def copied_channel(case: Case) -> None:
    """Put a pressure in pascals beside a mixing ratio, which the first filter copies."""
    case.x[:, 0], case.x[:, 1] = 101325, 1.234e-9
    case.w.abs_()[0] = 0  # if the pressure's terms cancelled, TF32 would miss its contract
    case.w[0, 1, 1, 1] = 1


def loud_tone(case: Case) -> None:
    """Make bursts of a tone over quiet noise, and a low-pass filter that removes the tone."""
    time, taps = torch.arange(case.problem.W, device=case.x.device).double(), case.problem.S
    bursts = torch.sin(time * math.tau / (8 * taps)).clamp(min=0) ** 4
    case.x.mul_(1e-5).add_(bursts * torch.sin(0.31 * math.tau * time))
    window = torch.kaiser_window(taps, False, 12.0, device=case.x.device)
    case.w.copy_(window * 0.1 * torch.sinc(0.1 * (time[:taps] - taps // 2)))


def quiet_gaps(case: Case) -> None:
    time = torch.arange(case.problem.W, device=case.x.device)
    case.x.mul_(torch.where(time % 1999 < case.problem.S + 3, 3e-4, 1))


def land(case: Case) -> None:
    """Fill a third of each image with NaN, as land is marked in a map of the ocean."""
    case.x[..., : case.problem.W // 3] = torch.nan


def one_nan(case: Case) -> None:
    case.x[0, 0, case.problem.H // 2, case.problem.W // 2] = torch.nan


def small_sums(case: Case) -> None:
    """Zero the first channel of the one image whose output gradient is not tiny."""
    assert case.dy is not None
    case.x.fill_(1)[0, 0] = 0
    case.dy.fill_(1.234e-16)[0] = 1


def dead_channels(case: Case) -> None:
    case.x[:, 0] = 0
    case.x[:, 1] *= 1e-12


def ignored_value(case: Case) -> None:
    case.x[0, 0, case.problem.H // 2, case.problem.W // 2] = 1e20
    case.w[:, 0] = 0


def subnormal(case: Case) -> None:
    case.x.mul_(1e-40), case.w.mul_(1e10)


def later_nan(case: Case) -> None:
    case.x[..., case.problem.W // 2 + 7 :] = torch.nan


class Kind(NamedTuple):
    change: Callable[[Case], None]
    layer: Problem


BLUR = describe((1, 3, 1024, 1024), (3, 1, 31, 31), padding=15, groups=3)
FIELDS = describe((8, 16, 256, 256), (16, 16, 5, 5))
SIGNALS = describe((8, 1, 262144), (1, 1, 255))
NARROW = describe((32, 64, 56, 56), (64, 64, 3, 3))
WIDE = describe((8, 32, 128, 128), (32, 32, 7, 7))
of_weight = functools.partial(describe, pass_="weight_gradient")
KINDS = {
    "a filter's tails": Kind(filter_tails, BLUR),
    "a blurred hole": Kind(hole, BLUR),
    "channels in different units": Kind(units, FIELDS),
    "a tiny channel, in TF32": Kind(
        copied_channel, dataclasses.replace(FIELDS, R=3, S=3, precision="tf32")
    ),
    "a loud tone that the filter removes": Kind(loud_tone, SIGNALS),
    "quiet gaps": Kind(quiet_gaps, SIGNALS),
    "small sums": Kind(small_sums, of_weight((32, 64, 56, 56), (64, 64, 3, 3), padding=1)),
    "regions of NaN": Kind(land, FIELDS),
    "one NaN, 3x3": Kind(one_nan, NARROW),
    "one NaN, 7x7": Kind(one_nan, WIDE),
    "dead and tiny channels": Kind(dead_channels, of_weight((8, 16, 256, 256), (16, 16, 11, 11))),
    "one huge value, ignored": Kind(ignored_value, NARROW),
    "subnormal inputs": Kind(subnormal, WIDE),
    "NaN in later samples": Kind(later_nan, describe((8, 128, 8198), (128, 128, 7))),
}


def worst_error(case: Case, result: Any) -> float:
    """Return the largest error of an element, as a fraction of its terms' summed magnitudes."""
    reference = case.reference()
    if case.problem.pass_ == "weight_gradient":
        reference, result = reference.checks["weight's gradient"], result[0][None]
    return float(reference.element_errors(result).max())


def time_and_error(case: Case, call: Callable[[], Any]) -> tuple[float, float]:
    error = worst_error(case, call())
    return timing.measure(timing.as_graph_replay(call)).ms, error


def measure(kind: Kind) -> dict[str, Any]:
    case = Case.random(kind.layer, "cuda")
    ordinary_ms, _ = time_and_error(case, case.on_triton())
    kind.change(case)
    ms, error = time_and_error(case, case.on_triton())
    flags = Flags(benchmark=True, tf32=kind.layer.precision == "tf32")
    torch_ms, torch_error = flags.run(lambda: time_and_error(case, case.in_torch()))
    return {
        "problem": kind.layer.key, "rung": sketch(kind.layer, gpu_of(case.x.device)).rung.name,
        "ordinary_ms": ordinary_ms, "ms": ms, "torch_ms": torch_ms,
        "error": error, "torch_error": torch_error,
    }  # fmt: skip


def study_all() -> dict[str, Any]:
    kinds = {}
    for name, kind in KINDS.items():
        kinds[name] = measure(kind)
        print(name, kinds[name], flush=True)
    return {"kinds": kinds}


if __name__ == "__main__":
    run_study("hard-data", study_all, study_parser(__doc__))
