"""The cost model: how long a config will take, for problems that no table knows.

A rung's time is a sum of counts, each at a price. The counts follow from the kernels. The prices
are in prices.json, which `tools/fit_model.py` fits to measured timings.
"""

import functools
import json
import math
from pathlib import Path

import triton

from triton_conv.autotune.hardware import Gpu
from triton_conv.costs import fft_product
from triton_conv.kernels.depthwise.bands import INPUTS, OUTPUTS
from triton_conv.kernels.depthwise.launch import (
    banded_bytes,
    count_banded_programs,
    count_lanes,
    strip_rows,
)
from triton_conv.kernels.fft import tiling
from triton_conv.kernels.implicit_gemm import count_programs
from triton_conv.kernels.tensor_core.launch import chunk_size, has_two_parts
from triton_conv.kernels.tensor_core.split import padded_channels
from triton_conv.problem import Problem, cdiv

Counts = dict[str, float]  # all for the busiest multiprocessor
PRICES = Path(__file__).parent / "prices.json"


@functools.cache
def prices() -> dict[str, dict[str, float]]:
    """By rung and count, in nanoseconds."""
    return json.loads(PRICES.read_bytes())["prices"]


def milliseconds(rung: str, counts: Counts) -> float:
    return sum(prices()[rung][name] * count for name, count in counts.items()) / 1e6


def _blocks(config: triton.Config) -> tuple[int, int, int]:
    return config.kwargs["BLOCK_PIXELS"], config.kwargs["BLOCK_K"], config.kwargs["BLOCK_TAPS"]


def _product_blocks(config: triton.Config) -> list[int]:
    return [config.kwargs[f"BLOCK_{axis}"] for axis in ("F", "TILES", "K", "C")]


def _schedule(
    programs: int, config: triton.Config, registers: int, shared: int, gpu: Gpu
) -> tuple[int, int]:
    """The programs that the busiest multiprocessor gets, and in how many waves it runs them."""
    registers = min(registers, config.maxnreg or 255)
    at_once = max(gpu.architecture.resident_programs(config.num_warps, registers, shared), 1)
    load = cdiv(programs, gpu.multiprocessors)
    return load, cdiv(load, at_once)


def gemm_shared(config: triton.Config, problem: Problem) -> int:
    """Bytes of shared memory: a block of each operand a stage. Before Hopper, a stage less."""
    pixels, k, taps = _blocks(config)
    element = 4 if problem.number_format == "fp32" else 2
    return config.num_stages * (pixels + k) * taps * element


def implicit_gemm(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    pixels, k, taps = _blocks(config)
    sums = pixels * k // (32 * config.num_warps)  # of one thread
    programs, shared = count_programs(problem, pixels, k), gemm_shared(config, problem)
    load, waves = _schedule(programs, config, 64 + 2 * sums, shared, gpu)
    steps = cdiv(problem.taps, taps)
    gathered = load * steps * pixels * taps
    # A warp's loads follow a row of outputs or a filter row, and pay for each break in that run.
    along_pixels = config.kwargs["ALONG_PIXELS"] != (problem.layout == "channels_last")
    return {
        "call": 1,
        # A wide stride leaves most of the input unread.
        "byte": min(
            problem.least_bytes / gpu.multiprocessors, 32 * gathered + 4 * load * pixels * k
        ),
        "multiply-add": gathered * k,
        "shared word": gathered * k / math.sqrt(sums),  # a thread's tile reuses what it reads
        "gathered word": gathered,
        "masked word": gathered * problem.padded,
        "decoded tap": load * steps * taps * config.num_warps * along_pixels,
        "broken run": gathered * (min(problem.stride[1], 8) - 1 if along_pixels else 1 / problem.S),
        "output": load * pixels * k,
        "step of a wave": waves * steps * taps * sums,  # what a lone program cannot overlap
    }


def tensor_core(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    pixels, k, taps = _blocks(config)
    parts = 2 if has_two_parts(problem) else 1
    sums = (2 * parts - 1) * pixels * k // (32 * config.num_warps)
    programs, shared = count_programs(problem, pixels, k), gemm_shared(config, problem)
    load, waves = _schedule(programs, config, 64 + sums, shared, gpu)
    channels = padded_channels(problem.C // problem.groups)
    steps = cdiv(channels * problem.R * problem.S, taps)
    depth = load * steps * taps
    split = problem.N * problem.H * problem.W * problem.groups * channels / gpu.multiprocessors
    images, rows = chunk_size(problem)
    return {
        "call": parts * cdiv(problem.N, max(images, 1)) * cdiv(problem.P, rows),
        "byte": problem.least_bytes / gpu.multiprocessors,
        "split word": split * parts,
        "scaled word": split * parts * (problem.dtype.itemsize == 4),  # read twice, for the peak
        "multiply-add": depth * pixels * k * (2 * parts - 1),
        "input word": depth * pixels * parts,
        "masked word": depth * pixels * problem.padded,
        "broken run": depth * pixels * parts / math.gcd(channels, taps),
        "weight word": depth * k * parts,
        "output": load * pixels * k,
        "wave": waves,
        "step of a wave": waves * steps,
    }


def fft_shared(config: triton.Config, problem: Problem) -> int:
    """Bytes of shared memory for the product: its stages, and the operands' halves."""
    f, tiles, k, c = _product_blocks(config)
    halves = 4 * tiles if f == 1 else 2 * (tiles + k)
    return 8 * f * c * ((config.num_stages - 1) * (tiles + k) + halves)


def fft(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    f, tiles, k, c = _product_blocks(config)
    layout = tiling.cut_tiles(problem, T := config.kwargs["T"])
    programs, steps = fft_product(problem, config)
    registers = 64 + 4 * f * tiles * k // (32 * config.num_warps)
    load, waves = _schedule(programs, config, registers, fft_shared(config, problem), gpu)
    x, w, y = (size / gpu.multiprocessors for size in tiling.spectrum_bytes(problem, T))
    chunk = tiling.choose_chunk(problem, T)
    passes = cdiv(problem.K // problem.groups, chunk.K)  # each transforms the input again
    return {
        "call": passes * cdiv(problem.groups, chunk.groups) * cdiv(layout.total, chunk.tiles),
        f"input byte, T={T}": x * passes,
        f"weight byte, T={T}": w,
        f"output byte, T={T}": y,
        "multiply-add" if f == 1 else "narrow multiply-add": load * steps * f * tiles * k * c,
        "tile word": load * steps * f * tiles * c,
        "wave": waves,
        "step of a wave": waves * steps,
    }


def depthwise_shared(config: triton.Config, problem: Problem) -> int:
    block = config.kwargs["BLOCK_LANES"] + config.kwargs["BLOCK_ROWS"] * OUTPUTS.value
    element = 4 if has_two_parts(problem) else 2
    return config.kwargs["BANDED"] * config.num_stages * block * INPUTS.value * element


def depthwise(config: triton.Config, problem: Problem, gpu: Gpu) -> Counts:
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    last = problem.layout == "channels_last"
    if config.kwargs["BANDED"]:
        load = cdiv(count_banded_programs(problem, rows, lanes), gpu.multiprocessors)
        stage = depthwise_shared(config, problem) // config.num_stages
        return {
            "banded call": 1,
            "band byte": banded_bytes(problem) / gpu.multiprocessors,
            "staged byte": load * (rows + problem.R - 1) * stage,
            "scattered output": load * lanes * rows * OUTPUTS.value * last,
        }
    rows = strip_rows(problem, rows)
    columns = cdiv(cdiv(count_lanes(problem, rows), lanes), gpu.multiprocessors) * lanes
    each = max(lanes // (32 * config.num_warps), 1)  # lanes of a thread
    together = math.gcd(each, problem.K) if last and problem.C == problem.K else 1  # in one load
    column = min(problem.reach[0] + (rows - 1) * problem.stride[0], rows * problem.R)
    return {
        "call": 1,
        "byte": problem.least_bytes / gpu.multiprocessors,
        "multiply-add": columns * rows * problem.taps,
        "load": columns * ((column + problem.R) * problem.S + rows) / together,
        # The more registers a thread holds, the fewer warps there are to hide its waiting.
        "crowded multiply-add": columns * rows * problem.taps * each * (column + rows) / 256,
        "step of a thread": each * rows * problem.taps,  # what a lone program cannot overlap
    }
