"""What the host decides for `tma`: the tiles, the main loop, and the budget of shared memory.

`room` is always the most bytes of shared memory that one program may take.
"""

import dataclasses
import functools
import math
import sys
from typing import Any

import torch
import triton

from triton_conv.core.problem import Problem, cdiv
from triton_conv.kernels.common.args import Blocks, blocks_of
from triton_conv.kernels.common.boxes import best_box, count_boxes
from triton_conv.kernels.common.launching import compiles_for_hopper
from triton_conv.kernels.common.marks import needs_marks
from triton_conv.kernels.common.split_k import count_slices
from triton_conv.kernels.common.workarounds import constants
from triton_conv.kernels.tensor_core.launch import row_bytes
from triton_conv.kernels.tensor_core.split import scale_block_size, stored_channels
from triton_conv.kernels.tma.fprop import ZeroTaps
from triton_conv.kernels.tma.quantize import fp8_channels

SM_REGISTERS = 64 * 1024
STORE_BYTES = 16 * 1024  # of shared memory, through which a tile is rearranged for its store
LARGEST_PIECE = 32 * 1024  # bytes of a tile that TMA stores at once
MARKS_BYTES = 2 * 1024  # of shared memory, through which the warps agree on a pixel's mark
MOST_STAGES, WIDEST_BOX = 8, 256


def tma_channels(problem: Problem, config: triton.Config) -> int:
    """Return a group's channels as the main loop reads them, perhaps padded with zeros."""
    return fp8_channels(problem) if problem.precision == "fp8" else stored_channels(problem, config)


def tma_blocks(problem: Problem, config: triton.Config) -> Blocks:
    """Return the blocks.

    An iteration's channels divide the layer's, as overhanging is far slower.
    """
    channels, wanted = tma_channels(problem, config), blocks_of(config)
    dividing = min(channels & -channels, wanted.terms)  # the largest power of two that does
    return wanted._replace(terms=scale_block_size(problem, config) or dividing)


def choose_box(problem: Problem, config: triton.Config) -> tuple[int, ...]:
    size, stride = (problem.N, *problem.output_shape[2:]), problem.stride
    if problem.rank == 2 and problem.H % stride[0] == 0:  # `with_row_stride` can skip rows
        stride = 1, stride[1]
    return best_box(size, stride, config.kwargs["BLOCK_PIXELS"], problem.layout)


def count_box_tiles(problem: Problem, config: triton.Config) -> int:
    k_blocks = problem.groups * cdiv(problem.K // problem.groups, config.kwargs["BLOCK_K"])
    return math.prod(count_boxes(problem, choose_box(problem, config))) * k_blocks


def overhangs(problem: Problem, config: triton.Config) -> bool:
    """Return whether a tile's channels can reach into the next group."""
    return problem.groups > 1 and problem.K // problem.groups % config.kwargs["BLOCK_K"] > 0


def count_iterations(problem: Problem, config: triton.Config) -> int:
    return tma_channels(problem, config) // tma_blocks(problem, config).terms * problem.filter_taps


def count_runs(problem: Problem, config: triton.Config) -> int:
    """Return the equal runs into which the persistent kernel cuts a long sum of fp8 products."""
    if problem.precision != "fp8":
        return 1
    iterations = count_iterations(problem, config)
    most = problem.format.longest_mma_sum // tma_blocks(problem, config).terms
    return iterations // max(it for it in range(1, most + 1) if iterations % it == 0)


def tma_slices(problem: Problem, config: triton.Config) -> int:
    """Split-K's partial sums get the workspace that the split input leaves."""
    if problem.precision == "fp8":
        return 1
    taken = problem.N * problem.input_shape[2] * row_bytes(problem, config)
    return count_slices(count_iterations(problem, config), problem, config, taken)


def zero_taps(problem: Problem, config: triton.Config) -> ZeroTaps | None:
    """Return the taps of zeros that the loop skips, if each tile lies within one phase."""
    phases = problem.phases
    if not phases or phases.full in ((), phases.counts) or tma_slices(problem, config) > 1:
        return None
    channels = phases.K * phases.together
    counts = constants((*phases.counts[:-1], phases.counts[-1] // phases.together))
    return None if channels % config.kwargs["BLOCK_K"] else ZeroTaps(channels, counts, phases.full)


def may_store_boxes(problem: Problem, config: triton.Config) -> bool:
    """Return whether TMA can store the tiles, if the output is NHWC and shared memory has room."""
    if problem.format.scaled or tma_slices(problem, config) > 1 or overhangs(problem, config):
        return False
    return not problem.phases or (
        has_whole_phases(problem, config) and not zero_taps(problem, config)
    )


def has_whole_phases(problem: Problem, config: triton.Config) -> bool:
    """Return whether each tile of a layer with phases is one box of `descriptor_of_phases`."""
    phases, block_k = problem.phases, config.kwargs["BLOCK_K"]
    assert phases
    is_dense = phases.stride == phases.counts and max(phases.dilation) == 1
    if not (is_dense and problem.rank == 2 and problem.groups == phases.together == 1):
        return False
    if any(phases.offsets):  # each phase then moves its boxes, and marks could not follow it
        starts = zip(phases.counts, phases.offsets, strict=True)
        is_near = all(-count < offset <= 0 for count, offset in starts)
        return is_near and phases.K % block_k == 0 and not needs_marks(problem)
    run = phases.counts[1] * phases.K  # of columns that are adjacent in the output
    return run % block_k == 0 or (run % 16 == 0 and block_k % run == 0)


def in_whole_phases(problem: Problem, config: triton.Config) -> Problem:
    """Let each phase start its boxes where it has outputs, if it can.

    A phase whose first output lies before the edge makes the forward problem one pixel longer.
    """
    if not (problem.phases and may_store_boxes(problem, config)):
        return problem
    ends = zip(problem.padding_end, problem.phases.offsets, strict=True)
    return dataclasses.replace(problem, padding_end=tuple(end - (it < 0) for end, it in ends))


def is_persistent(problem: Problem, config: triton.Config, stores_boxes: bool) -> bool:
    """Return whether `persistent_kernel` takes this layer.

    Its pipeline holds on to its shared memory between tiles. That leaves too little for both
    making marks and rearranging a tile, so a layer with marks needs TMA to store its tiles.
    """
    return stores_boxes or (not needs_marks(problem) and tma_slices(problem, config) == 1)


# The budget of shared memory.


@functools.cache
def shared_memory_of(device: torch.device) -> int:
    """Return a device's `room`. The interpreter has no limit."""
    if device.type != "cuda":
        return sys.maxsize
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def stage_bytes(problem: Problem, config: triton.Config) -> int:
    blocks = tma_blocks(problem, config)
    return (blocks.pixels + blocks.k) * blocks.terms * problem.format.operand_bytes


def count_stages(problem: Problem, config: triton.Config, room: int) -> int:
    """Return the depth of the pipeline: the config's, as far as there is room.

    An iteration of few channels ends sooner than the next box arrives, so more must be on the way.
    """
    narrower = config.kwargs["BLOCK_TAPS"] // tma_blocks(problem, config).terms
    wanted = min(config.num_stages * narrower, max(config.num_stages, MOST_STAGES))
    return min(wanted, max((room - STORE_BYTES) // stage_bytes(problem, config), 1))


def pipeline_bytes(problem: Problem, config: triton.Config, room: int) -> int:
    return count_stages(problem, config, room) * stage_bytes(problem, config)


def programs_at_once(problem: Problem, config: triton.Config, room: int) -> int:
    """Estimate how many fit an SM. A thread takes about 96 registers beside its accumulators."""
    blocks = blocks_of(config)
    registers = blocks.pixels * blocks.k * problem.format.parts + 96 * 32 * config.num_warps
    shared = pipeline_bytes(problem, config, room) + STORE_BYTES
    return max(min(room // shared, SM_REGISTERS // registers), 1)


def count_pieces(problem: Problem, config: triton.Config) -> int:
    """Return the pieces in which TMA stores a tile, since a large one would crowd out a stage.

    Only Hopper has the tile in registers, where cutting it costs nothing.
    """
    blocks = blocks_of(config)
    is_small = blocks.pixels * blocks.k * problem.dtype.itemsize <= LARGEST_PIECE
    if is_small or not compiles_for_hopper():
        return 1
    return 4 if problem.has_residual else 2


def stages_beside_a_tile(problem: Problem, config: triton.Config, room: int) -> int:
    """Return the stages with which TMA can store an NHWC output, or 0 if it cannot.

    A piece of the tile needs shared memory beside them, and so does all of the residual. That
    is worth a quarter of the stages if the epilogue is much of the work. Otherwise it is not.
    """
    if not may_store_boxes(problem, config):
        return 0
    blocks, stages = blocks_of(config), count_stages(problem, config, room)
    own = (room - 1024) // programs_at_once(problem, config, room)  # less the barriers' bytes
    tile = blocks.pixels * blocks.k * problem.dtype.itemsize
    left = own - tile // count_pieces(problem, config) - tile * problem.has_residual
    left -= MARKS_BYTES * needs_marks(problem)
    fitting = min(left // stage_bytes(problem, config), stages)
    has_more_steps = any((problem.has_residual, problem.has_moments, problem.next_norm))
    is_much = has_more_steps or count_iterations(problem, config) <= stages
    return fitting if fitting >= stages - is_much * (stages // 4) else 0
