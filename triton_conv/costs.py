"""What each algorithm needs: operations and traffic for the roofline, steps for the interpreter.

A `Cost` omits padding to block sizes: it is an implementation's waste, not the algorithm's need.
"""

import triton

from triton_conv.kernels.depthwise import bands
from triton_conv.kernels.depthwise import launch as depthwise_launch
from triton_conv.kernels.fft import tiling
from triton_conv.kernels.fft_repair.launch import count_parts, in_parts
from triton_conv.layer import Layer
from triton_conv.problem import Cost, Problem, cdiv

UNITS = {"fp32": "fp32", "tf32": "tf32", "fp16": "fp16", "bf16": "fp16"}  # by number format


def direct(problem: Problem | Layer) -> Cost:
    """The direct sum, on the unit that its number format allows."""
    return Cost(problem.flops, problem.least_bytes, UNITS[problem.number_format])


def scalar(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """The direct sum without tensor cores, even where TF32 is permitted."""
    return Cost(problem.flops, problem.least_bytes)


def im2col(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    patch_bytes = problem.pixels * problem.taps * problem.dtype.itemsize
    return Cost(problem.flops, problem.least_bytes + 2 * patch_bytes)  # written, then read


def tensor_core(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    # (products, further bytes for each operand element): the read for its peak, and its parts
    # written and read back.
    products, extra = {"fp32": (3, 4 + 4 + 4), "tf32": (1, 4 + 2 + 2)}.get(
        problem.number_format, (1, 0 if problem.layout == "channels_last" else 2 + 2)
    )
    elements = problem.N * problem.C * problem.H * problem.W
    elements += 0 if prepared else problem.K * problem.taps
    return Cost(products * problem.flops, problem.least_bytes + extra * elements, "fp16")


def fft(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """In fp16 operations. Each product is three, and those over channels are TF32 at half speed."""
    layout = tiling.cut_tiles(problem, T := config.kwargs["T"])

    def transform(rows: int, columns: int) -> int:
        return 2 * rows * T * (columns + T)

    filters = problem.K * problem.C // problem.groups
    flops = layout.total * (problem.C * transform(T, T) + problem.K * transform(*layout.kept))
    flops += 2 * 8 * layout.frequencies * layout.total * filters
    x_bytes, w_bytes, y_bytes = tiling.spectrum_bytes(problem, T)
    traffic = problem.least_bytes + 2 * (x_bytes + w_bytes + y_bytes)  # written, then read
    if prepared:
        traffic -= w_bytes + 4 * problem.K * problem.taps
    else:
        flops += filters * transform(problem.R, problem.S)
    return Cost(3 * flops, traffic, "fp16")


def fft_repair(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """The FFT in parts. The sums done again depend on the data, and are not counted."""
    parts = count_parts(problem, config.kwargs["PARTS"])
    flops, traffic, unit = fft(in_parts(problem, parts), config, False)
    outputs, weights = problem.pixels * problem.K, problem.K * problem.taps
    return Cost(flops, traffic + 4 * ((parts + 1) * outputs + 2 * weights), unit)  # add; repack


def depthwise(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """A band multiplies its zeros too: that is the algorithm, so they count."""
    if not config.kwargs["BANDED"]:
        return scalar(problem, config, prepared)
    flops = problem.flops // problem.S * bands.INPUTS.value
    traffic = problem.least_bytes + 2 * depthwise_launch.banded_bytes(problem)  # written, then read
    return Cost(flops * (3 if problem.number_format == "fp32" else 1), traffic, "fp16")


def direct_steps(problem: Problem, config: triton.Config) -> int:
    """Loop steps of all programs together. An axis with no block goes one element at a time."""
    blocks = config.kwargs
    programs = problem.N * problem.groups * cdiv(problem.P * problem.Q, blocks["BLOCK_PIXELS"])
    programs *= cdiv(problem.K // problem.groups, blocks.get("BLOCK_K", 1))
    return programs * cdiv(problem.taps, blocks.get("BLOCK_TAPS", 1))


def fft_product(problem: Problem, config: triton.Config) -> tuple[int, int]:
    """The programs of the product over channels, and the loop steps of each."""
    blocks, layout = config.kwargs, tiling.cut_tiles(problem, config.kwargs["T"])
    programs = layout.frequencies // blocks["BLOCK_F"] * cdiv(layout.total, blocks["BLOCK_TILES"])
    programs *= problem.groups * cdiv(problem.K // problem.groups, blocks["BLOCK_K"])
    return programs, cdiv(problem.C // problem.groups, blocks["BLOCK_C"])


def fft_steps(problem: Problem, config: triton.Config) -> int:
    """One step for each plane that is transformed, and the product's loop steps."""
    layout = tiling.cut_tiles(problem, config.kwargs["T"])
    planes = sum(tiling.spectrum_bytes(problem, layout.T)) // (8 * layout.frequencies)
    programs, steps = fft_product(problem, config)
    return planes + programs * steps


def fft_repair_steps(problem: Problem, config: triton.Config) -> int:
    parts = count_parts(problem, config.kwargs["PARTS"])
    return fft_steps(in_parts(problem, parts), config) + problem.taps


def depthwise_steps(problem: Problem, config: triton.Config) -> int:
    """The window's unrolled multiply-adds are far lighter than a loop step: count 16 as one."""
    rows, lanes = config.kwargs["BLOCK_ROWS"], config.kwargs["BLOCK_LANES"]
    if config.kwargs["BANDED"]:
        programs = depthwise_launch.count_banded_programs(problem, rows, lanes)
        return programs * (rows + 2 * problem.R) + problem.N * problem.C
    rows = depthwise_launch.strip_rows(problem, rows)
    programs = cdiv(depthwise_launch.count_lanes(problem, rows), lanes)
    return programs * cdiv(rows * problem.taps, 16)
