"""The configs, limits and costs of `fft_repair`: those of `fft`, on the problem in parts."""

import triton

from triton_conv.autotune.configs import variants
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import FP32_TENSORS, Rung, Space, needs_tf32, over_workspace
from triton_conv.autotune.rungs import fft
from triton_conv.core.problem import Cost, Problem
from triton_conv.kernels.fft_repair import launch as repair


def repair_config(of_fft: triton.Config, parts: int) -> triton.Config:
    """Add PARTS to a config. More parts cost more inverse transforms, and leave less to redo."""
    return variants(of_fft, "PARTS", parts)[0]


FFT_CONFIGS = [config for config in fft.CONFIGS if config.kwargs["T"] < 128]
CONFIGS = tuple(repair_config(config, parts) for config in FFT_CONFIGS for parts in (1, 2, 4, 8))


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    parts = repair.count_parts(problem, config.kwargs["PARTS"])
    if not repair.images_per_chunk(problem, parts):
        size = 2 * repair.image_bytes(problem, parts)
        return f"one image needs {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return fft.cannot_implement(config, repair.in_parts(problem, parts))


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Cut only a long reduction into parts, since the longer it is, the more outputs are redone."""
    parts = repair.count_parts(problem, 8 if problem.reduction > 2**15 else 1)
    if not repair.images_per_chunk(problem, parts):
        parts = 1
    return repair_config(fft.default(repair.in_parts(problem, parts), gpu), parts)


def one_image_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    if repair.images_per_chunk(problem, 1):
        return fft.one_tile_fits(repair.in_parts(problem, 1), gpu)
    if repair.marks_per_image(problem) > repair.MOST_MARKS:
        return f"takes images of at most 2**30 outputs, not {repair.marks_per_image(problem)}"
    return over_workspace(2 * repair.image_bytes(problem, 1), "one image")


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Count the FFT in parts. The recomputed outputs depend on the data, and are left out."""
    parts = repair.count_parts(problem, config.kwargs["PARTS"])
    of_fft = fft.cost(repair.in_parts(problem, parts), config, prepared=False)
    outputs, weights = problem.pixels * problem.K, problem.K * problem.reduction
    copies = 3 if parts > 1 else 2  # the weight is read once, and written in each new order
    return of_fft._replace(bytes=of_fft.bytes + 4 * ((parts + 1) * outputs + copies * weights))


def steps(problem: Problem, config: triton.Config) -> int:
    parts = repair.count_parts(problem, config.kwargs["PARTS"])
    return fft.steps(repair.in_parts(problem, parts), config) + problem.reduction


RUNG = Rung(
    "fft_repair",
    "`fft`, then the outputs near zero summed again in cuDNN's order",
    "08_leaderboard.md",
    repair.conv2d_fft_repair,
    Space(CONFIGS, default, cannot_implement, suits=fft.suits),
    (needs_tf32, one_image_fits),
    cost,
    steps,
    formats=FP32_TENSORS,
    accuracy=fft.RUNG.accuracy,
    wgrad=fft.WGRAD,
    keeps_tables=True,
)
