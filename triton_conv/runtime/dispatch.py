"""Which rung runs a problem's core: the one that was named, or the one that `auto` stands for."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import torch

from triton_conv.autotune import registry
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.registry import EVERY_RUNG, RUNGS, rung_for_pass
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.rungs import polyphase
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
    """Return the source of the times, and those of each rung of `auto` that takes the problem."""
    if not (gpu and gpu.has_tf32) or problem.pass_ == "bias_gradient":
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
    """Return what `auto` stands for. If no rung takes the problem, this one refuses it too."""
    best, best_pace = None, float("inf")
    for rung, ms in by_speed(problem, gpu).items():
        if ms >= best_pace:
            break
        # Launching overlaps the GPU's work, so a run of calls goes at the pace of the slower.
        pace = max(ms * rung.least_gain, launches(rung) * HOST_MS_PER_LAUNCH)
        if pace < best_pace:
            best, best_pace = rung, pace
    if best:
        return best
    # With no times to compare, as in the interpreter, it follows a rule.
    depthwise = rung_for_pass("depthwise", problem)
    is_depthwise = problem.groups > 1 and not refusal(depthwise, problem, gpu)
    if is_depthwise and depthwise.suits_auto(problem, gpu):
        return depthwise
    is_16_bit = problem.pass_ == "forward" and problem.dtype != torch.float32
    return rung_for_pass("tensor_core" if is_16_bit else "implicit_gemm", problem)


def by_speed(problem: Problem, gpu: Gpu | None) -> dict[Rung, float]:
    _, times = gpu_times(problem, gpu)
    return {EVERY_RUNG[name]: times[name] for name in sorted(times, key=times.__getitem__)}


def reserves(problem: Problem, gpu: Gpu | None) -> list[Rung]:
    """Return what `auto` may try if a kernel cannot load: the fastest first, the plainest last."""
    plain = rung_for_pass("implicit_gemm", problem)
    return [*by_speed(problem, gpu), *([] if refusal(plain, problem, gpu) else [plain])]


def choose_rung(
    problem: Problem, gpu: Gpu | None, kernel: str, strict: bool, launches: Launches
) -> Rung:
    """Return the rung for any pass. Unless `strict`, `auto` takes what the named rung refuses."""
    registry.check_name(kernel)
    rung = fastest(problem, gpu, launches) if kernel == "auto" else rung_for_pass(kernel, problem)
    reason = refusal(rung, problem, gpu)
    if problem.pass_ == "weight_gradient" and kernel != "auto" and not (strict or reason):
        # A layer that `auto` runs in place of the named rung gets auto's wgrad too.
        reason = refusal(RUNGS[kernel], dataclasses.replace(problem, pass_="forward"), gpu)
    if not reason:
        return rung
    other = fastest(problem, gpu, launches)
    if refusal(other, problem, gpu):
        raise Refusal(f"kernel={rung.name!r} {reason}", reason)
    if strict:
        raise Refusal(f"kernel={rung.name!r} {reason}; kernel={other.name!r} can run this", reason)
    return other


def warn_if_far_slower(problem: Problem, rung: Rung, gpu: Gpu | None) -> None:
    if rung.least_gain == 1 and polyphase.is_just_too_long(problem, gpu):
        _warn_once(
            f"polyphase {polyphase.within_limit(problem, gpu)}. So this filter is summed directly, "
            "which may be hundreds of times slower. Cut it into pieces, and add up their results"
        )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # the user's frame lies at no fixed depth
