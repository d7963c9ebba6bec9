"""Which rung runs a problem's core: the one that was named, or the one that `auto` stands for."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

from triton_conv.autotune import registry
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.rungs import gradients, polyphase
from triton_conv.autotune.select import times_for
from triton_conv.core.problem import Problem, Refusal
from triton_conv.lowering.passes import as_run_by

HOST_MS_PER_LAUNCH = 0.006
COPIED_BYTES_PER_MS = 1.5e9

Launches = Callable[[Rung], int]  # how many the whole call makes on a rung


def refusal(rung: Rung, core: Problem, gpu: Gpu | None) -> str | None:
    try:
        return rung.refusal(as_run_by(rung, core), gpu)
    except Refusal as error:  # of the lowering
        return f"cannot run this: {error}"


def gpu_times(problem: Problem, gpu: Gpu | None) -> tuple[str, dict[str, float]]:
    """The milliseconds of each rung of `auto` that takes the problem, and first their source."""
    if not (gpu and gpu.has_tf32):
        return "", {}
    rungs = registry.auto_for(problem)
    own = {it: as_run_by(it, problem) for it in rungs if not refusal(it, problem, gpu)}
    own = {rung: it for rung, it in own.items() if rung.suits_auto(it, gpu)}
    source, times = times_for(own, gpu)
    for rung, images in own.items():
        if images.rank < problem.rank and images.N:  # each chunk of images is copied out first
            copies = images.least_bytes * 2 / COPIED_BYTES_PER_MS
            times[rung.name] = (times[rung.name] + copies) * problem.pixels / images.pixels
        if not rung.takes_any_layer and (problem.phases or problem.activation):  # one more pass
            output_bytes = problem.pixels * problem.K * problem.dtype.itemsize
            times[rung.name] += 2 * output_bytes / COPIED_BYTES_PER_MS
    return source, times


def fastest(problem: Problem, gpu: Gpu | None, launches: Launches) -> Rung:
    """What `auto` stands for. If no rung takes the problem, this one refuses it too."""
    best, best_pace = None, float("inf")
    for name, ms in sorted(gpu_times(problem, gpu)[1].items(), key=lambda item: item[1]):
        if ms >= best_pace:
            break
        # Launching overlaps the GPU's work, so a run of calls goes at the pace of the slower.
        rung = registry.EVERY_RUNG[name]
        pace = max(ms * rung.least_gain, launches(rung) * HOST_MS_PER_LAUNCH)
        if pace < best_pace:
            best, best_pace = name, pace
    if best:
        return registry.EVERY_RUNG[best]
    depthwise = registry.rung_for_pass("depthwise", problem)
    if (
        problem.groups > 1
        and not refusal(depthwise, problem, gpu)
        and depthwise.suits_auto(problem, gpu)
    ):
        return depthwise
    halves = problem.pass_ == "forward" and not problem.number_format.endswith("32")
    return registry.rung_for_pass("tensor_core" if halves else "implicit_gemm", problem)


def reserves(problem: Problem, gpu: Gpu | None) -> list[Rung]:
    """What `auto` may try if a kernel cannot load: the fastest first, and the plainest last."""
    if problem.pass_ == "bias_gradient":
        return []
    times, plain = gpu_times(problem, gpu)[1], registry.rung_for_pass("implicit_gemm", problem)
    rungs = [registry.EVERY_RUNG[name] for name in sorted(times, key=times.__getitem__)]
    return rungs if refusal(plain, problem, gpu) else [*rungs, plain]


def forward_rung(
    problem: Problem, gpu: Gpu | None, kernel: str, insist: bool, launches: Launches
) -> Rung:
    """Unless told to `insist`, `auto` takes over a problem that the named rung refuses."""
    registry.check_name(kernel)
    rung = fastest(problem, gpu, launches) if kernel == "auto" else registry.RUNGS[kernel]
    if reason := refusal(rung, problem, gpu):
        other = fastest(problem, gpu, launches)
        if not (insist or refusal(other, problem, gpu)):
            return other
        advice = "" if refusal(other, problem, gpu) else f"; kernel={other.name!r} can run this"
        raise Refusal(f"kernel={rung.name!r} {reason}{advice}", reason)
    return rung


def warn_if_far_slower(problem: Problem, rung: Rung, gpu: Gpu | None) -> None:
    """For a call that `auto` is about to run on this rung."""
    if rung.least_gain == 1 and polyphase.is_just_too_long(problem, gpu):
        _warn_once(
            f"polyphase {polyphase.within_limit(problem, gpu)}. So this filter is summed directly, "
            "which may be hundreds of times slower. Cut it into pieces, and add up their results"
        )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # the user's frame lies at no fixed depth


def weight_gradient_rung(
    problem: Problem, gpu: Gpu | None, kernel: str, insist: bool, launches: Launches
) -> Rung:
    """The one that goes with the named rung, if both take the layer. Otherwise `auto`'s."""
    if kernel != "auto":
        registry.check_name(kernel)
        rung = registry.rung_for_pass(kernel, problem)
        forward = dataclasses.replace(problem, pass_="forward")
        if not refusal(rung, problem, gpu):
            if insist or not refusal(registry.RUNGS[kernel], forward, gpu):
                return rung
        elif insist:
            forward_rung(forward, gpu, kernel, insist, lambda rung: 0)  # raises if it refuses too
    return fastest(problem, gpu, launches)


def bias_gradient_rung(problem: Problem, gpu: Gpu | None) -> Rung:
    if reason := gradients.BIAS.refusal(problem, gpu):
        raise Refusal(f"bias_gradient {reason}", reason)
    return gradients.BIAS
