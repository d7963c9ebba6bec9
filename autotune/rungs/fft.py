"""The configs, limits and costs of `fft`, and the weight's gradient that goes with it."""

import dataclasses
import math

import triton

from triton_conv.autotune.cost_model import per_thread, schedule
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import (
    FP32_TENSORS,
    Features,
    Rung,
    Space,
    needs_tf32,
    over_workspace,
)
from triton_conv.autotune.rungs.gradients import wgrad_rung
from triton_conv.core.problem import Cost, Problem, cdiv
from triton_conv.kernels.fft import tiling
from triton_conv.kernels.fft.gemm import gemm_blocks
from triton_conv.kernels.fft.launch import conv2d_fft, transform_weight
from triton_conv.kernels.fft.wgrad import images_whose_tiles_fit, swapped, wgrad_fft
from triton_conv.kernels.guard.check import checked_shape
from triton_conv.kernels.guard.launch import conv2d_fft_guarded, wgrad_fft_guarded


def fft_config(
    T: int, f: int, tiles: int, k: int, c: int, *, warps: int, stages: int
) -> triton.Config:
    """Make a config from the tile size T, and the settings of the GEMM over channels."""
    blocks = {"BLOCK_F": f, "BLOCK_TILES": tiles, "BLOCK_K": k, "BLOCK_C": c}
    return triton.Config({**blocks, "T": T}, num_warps=warps, num_stages=stages)


CONFIGS = tuple(
    fft_config(T, f, tiles, k, c, warps=warps, stages=stages)
    for T in tiling.TILE_SIZES
    for f, tiles, k, c, warps, stages in (
        (1, 64, 128, 32, 8, 4),
        (1, 64, 64, 16, 4, 4),
        (1, 16, 64, 16, 4, 4),
        (16, 16, 16, 8, 8, 2),
        (1, 32, 64, 16, 4, 2),
        (1, 64, 32, 16, 4, 3),
        (1, 64, 16, 16, 4, 2),
    )
)


def tile_refusal(T: int, problem: Problem) -> str | None:
    if T not in tiling.TILE_SIZES:
        return f"T must be one of {tiling.TILE_SIZES}"
    if max(problem.reach) > T:
        return f"the filter spans {problem.reach[0]}x{problem.reach[1]}, more than a tile of {T}"
    if (size := tiling.least_workspace(problem, T)) > problem.workspace_bytes:
        return f"one tile of {T} needs {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return None


def cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if config.kwargs["BLOCK_F"] > config.kwargs["T"] ** 2 // 2:
        return "BLOCK_F is more than a tile's T * T / 2 frequencies"
    return tile_refusal(config.kwargs["T"], problem)


def default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Take the tile size with the smallest spectra, since time follows the memory traffic."""
    sizes = [T for T in tiling.TILE_SIZES if not tile_refusal(T, problem)]
    # The largest tile moves its words in pieces too small for full speed.
    T = min(sizes, key=lambda T: sum(tiling.spectrum_bytes(problem, T)) * (2 if T == 128 else 1))
    return config_for_tile(problem, T)


def config_for_tile(problem: Problem, T: int) -> triton.Config:
    if problem.K // problem.groups <= 16:  # a narrow GEMM: take many frequencies at once
        return fft_config(T, 16, 16, 16, 8, warps=8, stages=2)
    few = tiling.cut_tiles(problem, T).total <= 16
    return fft_config(T, 1, 16 if few else 64, 64, 16, warps=4, stages=4)


def one_tile_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    sizes = tiling.TILE_SIZES
    smallest = next((T for T in sizes if max(problem.reach) <= T), sizes[-1])
    reason = tile_refusal(smallest, problem)
    return reason and f"has no tile size to use: {reason}"


def guard_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    """Check that the guard's marks for the whole batch fit. They reuse the chunks' workspace."""
    size = 2 * math.prod(checked_shape(problem))
    return over_workspace(size, "its guard") if size > problem.workspace_bytes else None


def cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Count fp16 operations: three for each product, and six in the TF32 GEMM over channels."""
    layout = tiling.cut_tiles(problem, T := config.kwargs["T"])

    def transform(rows: int, columns: int) -> int:
        return 2 * rows * T * (columns + T)

    filters = problem.K * problem.C // problem.groups
    flops = layout.total * (problem.C * transform(T, T) + problem.K * transform(*layout.kept))
    flops += 2 * 8 * layout.frequencies * layout.total * filters
    x_bytes, w_bytes, y_bytes = tiling.spectrum_bytes(problem, T)
    traffic = problem.least_bytes + 2 * (x_bytes + w_bytes + y_bytes)  # written, then read
    if prepared:
        traffic -= w_bytes + 4 * problem.K * problem.reduction
    else:
        flops += filters * transform(problem.R, problem.S)
    return Cost(3 * flops, traffic, "fp16")


def gemm_work(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """Return the programs of the GEMM over channels, and the iterations of each."""
    blocks, layout = config.kwargs, tiling.cut_tiles(problem, config.kwargs["T"])
    programs = layout.frequencies // blocks["BLOCK_F"] * cdiv(layout.total, blocks["BLOCK_TILES"])
    programs *= problem.groups * cdiv(problem.K // problem.groups, blocks["BLOCK_K"])
    return programs, cdiv(problem.C // problem.groups, blocks["BLOCK_C"])


def steps(problem: Problem, config: triton.Config) -> int:
    """Count a step for each plane that is transformed, and one for each iteration of the GEMM."""
    layout = tiling.cut_tiles(problem, config.kwargs["T"])
    planes = sum(tiling.spectrum_bytes(problem, layout.T)) // (8 * layout.frequencies)
    programs, depth = gemm_work(problem, config)
    return planes + programs * depth


def shared(config: triton.Config, problem: Problem) -> int:
    """Count the GEMM's stages, and the high and low parts of a wide MMA's second operand."""
    f, tiles, k, c = gemm_blocks(config)
    parts = 2 * (k if k < 64 <= tiles else tiles) if f == 1 else 0
    return 8 * f * c * ((config.num_stages - 1) * (tiles + k) + parts)


def suits(config: triton.Config, gpu: Gpu) -> bool:
    """Refuse a large BLOCK_C on Blackwell, where the operands would overflow tensor memory."""
    return gpu.capability[0] != 10 or config.kwargs["BLOCK_C"] <= 16


def features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    f, tiles, k, c = gemm_blocks(config)
    layout = tiling.cut_tiles(problem, T := config.kwargs["T"])
    programs, depth = gemm_work(problem, config)
    registers = 64 + per_thread(4 * f * tiles * k, config)
    load, waves = schedule(programs, config, registers, shared(config, problem), gpu)
    x, w, y = (size / gpu.sms for size in tiling.spectrum_bytes(problem, T))
    chunk = tiling.choose_chunk(problem, T)
    passes = cdiv(problem.K // problem.groups, chunk.K)  # each transforms the input again
    return {
        "call": passes * cdiv(problem.groups, chunk.groups) * cdiv(layout.total, chunk.tiles),
        f"input byte, T={T}": x * passes,
        f"weight byte, T={T}": w,
        f"output byte, T={T}": y,
        "multiply-add" if f == 1 else "narrow multiply-add": load * depth * f * tiles * k * c,
        "tile word": load * depth * f * tiles * c,
        # A program of one frequency and one group finds only its own channels side by side.
        "uncoalesced word": (x / problem.C + y / problem.K) * problem.groups * (f == 1),
        "wave": waves,
        "iteration of a wave": waves * depth,
    }


def swapped_problem(problem: Problem, T: int) -> Problem:
    """Return the wgrad of one chunk of images, as a forward problem."""
    chunk = dataclasses.replace(problem, N=images_whose_tiles_fit(problem, T))
    return swapped(chunk, T)


def wgrad_cannot_implement(config: triton.Config, problem: Problem) -> str | None:
    if reason := cannot_implement(config, problem):
        return reason
    inner = swapped_problem(problem, config.kwargs["T"])
    return cannot_implement(config, inner) if inner.C else "has no room for one image's tiles"


def wgrad_default(problem: Problem, gpu: Gpu | None) -> triton.Config:
    """Take the smallest tile that keeps half of its pixels, or else the largest that fits."""
    sizes = [it.kwargs["T"] for it in CONFIGS if not wgrad_cannot_implement(it, problem)]
    T = next((T for T in sizes if 2 * max(problem.reach) <= T), sizes[-1])
    return config_for_tile(swapped_problem(problem, T), T)


def wgrad_fits(problem: Problem, gpu: Gpu | None) -> str | None:
    fits = any(not wgrad_cannot_implement(it, problem) for it in CONFIGS)
    return None if fits else "has no room for one image's tiles"


def wgrad_cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Add to fprop's cost that each operand is written and read twice, to cut it into tiles."""
    inner = swapped(problem, config.kwargs["T"])
    fprop = cost(inner, config, prepared=False)
    return fprop._replace(bytes=fprop.bytes + 4 * inner.least_bytes)


def wgrad_features(config: triton.Config, problem: Problem, gpu: Gpu) -> Features:
    T, images = config.kwargs["T"], images_whose_tiles_fit(problem, config.kwargs["T"])
    inner, chunks = swapped_problem(problem, T), cdiv(problem.N, images)
    each = {name: it for name, it in features(config, inner, gpu).items() if "byte" not in name}
    each[f"spectrum byte, T={T}"] = sum(tiling.spectrum_bytes(inner, T)) / gpu.sms
    return {name: chunks * count for name, count in each.items()}


WGRAD = wgrad_rung(
    "fft",
    "a convolution with the output's gradient as its filter",
    wgrad_fft,
    Space(CONFIGS, wgrad_default, wgrad_cannot_implement, wgrad_features, shared, suits),
    one_tile_fits,
    wgrad_fits,
    cost=wgrad_cost,
    formats=FP32_TENSORS,
    takes_any_layer=False,
    accuracy="not guarded. Errors are relative to a whole tile",
    keeps_tables=True,
    guarded=wgrad_fft_guarded,
    least_gain=1.5,
)

RUNG = Rung(
    "fft",
    "do less arithmetic: overlap-save FFT, transforms as `tl.dot`",
    "07_fft.md",
    conv2d_fft,
    Space(CONFIGS, default, cannot_implement, features, shared, suits),
    (needs_tf32, one_tile_fits),
    cost,
    steps,
    formats=FP32_TENSORS,
    prepare=transform_weight,
    wgrad=WGRAD,
    accuracy="not guarded. Errors are relative to a whole tile, so zeros and integers are inexact",
    guarded=conv2d_fft_guarded,
    auto_limits=(guard_fits,),
    least_gain=1.5,
    passes_leaderboard=False,
    keeps_tables=True,
)
