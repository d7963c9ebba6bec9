"""Each rung's `triton.Config`s, and the one to run when no tuned table knows the problem."""

from collections.abc import Callable
from dataclasses import dataclass

import triton

from triton_conv.autotune import model
from triton_conv.autotune.hardware import Gpu
from triton_conv.kernels.depthwise import launch as depthwise
from triton_conv.kernels.fft import tiling
from triton_conv.kernels.fft_repair import launch as repair
from triton_conv.problem import Problem


@dataclass(frozen=True)
class Space:
    configs: tuple[triton.Config, ...]
    default: Callable[[Problem], triton.Config]  # a rule of thumb that is safe on any GPU
    # Why a config cannot run a problem, or None. Most can run any.
    misfit: Callable[[triton.Config, Problem], str | None] = lambda config, problem: None
    # For the cost model, if the rung has one: what a config does, and its bytes of shared memory.
    counts: Callable[[triton.Config, Problem, Gpu], model.Counts] | None = None
    shared: Callable[[triton.Config, Problem], int] = lambda config, problem: 0

    @classmethod
    def of_one(cls, config: triton.Config) -> "Space":
        return cls((config,), lambda problem: config)

    def fitting(self, problem: Problem) -> list[triton.Config]:
        return [config for config in self.configs if not self.misfit(config, problem)]


NAIVE = Space.of_one(triton.Config({"BLOCK_PIXELS": 128}, num_warps=4))

# Told how many registers it may take, the assembler spends them on starting loads early.
TILED: Space = Space(
    (
        triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 8, "UNROLL": 16}, num_warps=1, maxnreg=128),
        triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 16, "UNROLL": 16}, num_warps=1, maxnreg=168),
    ),
    lambda problem: TILED.configs[problem.K > 64],  # a narrow layer needs the extra programs
)

IM2COL = Space.of_one(
    triton.Config({"BLOCK_PIXELS": 32, "BLOCK_K": 64, "BLOCK_TAPS": 32}, num_warps=2)
)


def gemm_config(
    pixels: int,
    k: int,
    taps: int,
    *,
    warps: int,
    stages: int = 3,
    registers: int | None = None,
    along_pixels: bool = True,
) -> triton.Config:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return triton.Config(
        {**blocks, "ALONG_PIXELS": along_pixels},
        num_warps=warps,
        num_stages=stages,
        maxnreg=registers,
    )


def _default_gemm_config(problem: Problem) -> triton.Config:
    """A tile no wider than the layer. Small filters and padding make the gather the costly part."""
    k = problem.K // problem.groups
    along_pixels = problem.S % 8 == 0 and not problem.padded
    if k > 64:
        return gemm_config(32, 128, 16, warps=4, along_pixels=along_pixels)
    if k > 16:
        return gemm_config(64, 64, 16, warps=4, along_pixels=along_pixels)
    return gemm_config(128, 16, 16, warps=4, along_pixels=along_pixels)


IMPLICIT_GEMM = Space(
    tuple(
        gemm_config(pixels, k, taps, warps=warps, stages=stages, registers=cap, along_pixels=along)
        for along in (True, False)
        for pixels, k, taps, warps, stages, cap in (
            # 64 sums a thread: the fewest shared-memory reads for each multiply-add. A cap of
            # 168 registers lets 12 warps share a multiprocessor, where 8 fit without it.
            (32, 128, 16, 2, 3, None),
            (32, 128, 16, 2, 3, 168),
            (64, 128, 16, 4, 3, 168),
            (32, 64, 16, 1, 3, 168),
            (64, 64, 16, 2, 3, 168),
            # 32 sums a thread or fewer: more programs, for problems that would not fill the GPU.
            (32, 128, 16, 4, 3, None),
            (32, 128, 32, 4, 2, None),
            (64, 64, 16, 4, 3, None),
            (32, 64, 16, 2, 3, None),
            (128, 16, 16, 4, 3, None),
        )
    ),
    _default_gemm_config,
    counts=model.implicit_gemm,
    shared=model.gemm_shared,
)


def tensor_core_config(pixels: int, k: int, taps: int, *, warps: int, stages: int) -> triton.Config:
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return triton.Config(blocks, num_warps=warps, num_stages=stages)


def _default_tensor_core_config(problem: Problem) -> triton.Config:
    """Small enough for the 99 KiB of shared memory that every supported GPU has."""
    k = problem.K // problem.groups
    if k <= 32:
        return tensor_core_config(128, 16 if k <= 16 else 32, 32, warps=4, stages=3)
    if k > 64 and problem.number_format != "fp32":
        return tensor_core_config(128, 128, 64, warps=4, stages=3)
    return tensor_core_config(64, 64, 64, warps=4, stages=3)


def _tensor_core_misfit(config: triton.Config, problem: Problem) -> str | None:
    sums = config.kwargs["BLOCK_PIXELS"] * config.kwargs["BLOCK_K"] // (32 * config.num_warps)
    if problem.number_format == "fp32" and sums > 64:
        return f"fp32 keeps three sets of sums, and 3 x {sums} do not fit a thread's registers"
    return None


TENSOR_CORE = Space(
    (
        tensor_core_config(128, 128, 64, warps=8, stages=3),
        tensor_core_config(128, 64, 64, warps=8, stages=4),
        tensor_core_config(64, 128, 64, warps=4, stages=2),
        tensor_core_config(64, 64, 64, warps=4, stages=3),
        tensor_core_config(128, 64, 32, warps=4, stages=3),
        tensor_core_config(64, 32, 64, warps=4, stages=4),
        tensor_core_config(128, 32, 32, warps=4, stages=3),
        tensor_core_config(128, 16, 32, warps=4, stages=3),
        # For operands in one part.
        tensor_core_config(128, 64, 64, warps=4, stages=3),
        tensor_core_config(128, 128, 64, warps=4, stages=3),
        tensor_core_config(128, 128, 64, warps=4, stages=5),
        tensor_core_config(256, 128, 64, warps=8, stages=4),
    ),
    _default_tensor_core_config,
    _tensor_core_misfit,
    counts=model.tensor_core,
    shared=model.gemm_shared,
)


def fft_config(
    T: int, f: int, tiles: int, k: int, c: int, *, warps: int, stages: int
) -> triton.Config:
    """The tile size, and the blocks, warps and stages of the product over channels."""
    blocks = {"BLOCK_F": f, "BLOCK_TILES": tiles, "BLOCK_K": k, "BLOCK_C": c}
    return triton.Config({**blocks, "T": T}, num_warps=warps, num_stages=stages)


def fft_tile_misfit(T: int, problem: Problem) -> str | None:
    if T not in tiling.TILE_SIZES:
        return f"T must be one of {tiling.TILE_SIZES}"
    if max(problem.reach) > T:
        return f"the filter spans {problem.reach[0]}x{problem.reach[1]}, more than a tile of {T}"
    if (size := tiling.least_workspace(problem, T)) > problem.workspace_bytes:
        return f"one tile of {T} needs {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return None


def _fft_misfit(config: triton.Config, problem: Problem) -> str | None:
    if config.kwargs["BLOCK_F"] > config.kwargs["T"] ** 2 // 2:
        return "BLOCK_F is more than a tile's T * T / 2 frequencies"
    return fft_tile_misfit(config.kwargs["T"], problem)


def _default_fft_config(problem: Problem) -> triton.Config:
    """Time follows the traffic, so take the tile size with the smallest spectra."""
    sizes = [T for T in tiling.TILE_SIZES if not fft_tile_misfit(T, problem)]
    # The largest tile moves its words in pieces too small for full speed.
    T = min(sizes, key=lambda T: sum(tiling.spectrum_bytes(problem, T)) * (2 if T == 128 else 1))
    return fft_config_for_tile(problem, T)


def fft_config_for_tile(problem: Problem, T: int) -> triton.Config:
    if problem.K // problem.groups <= 16:  # a narrow product: take many frequencies at once
        return fft_config(T, 16, 16, 16, 8, warps=8, stages=2)
    few = tiling.cut_tiles(problem, T).total <= 16
    return fft_config(T, 1, 16 if few else 64, 64, 16, warps=4, stages=4)


FFT = Space(
    tuple(
        fft_config(T, f, tiles, k, c, warps=warps, stages=stages)
        for T in tiling.TILE_SIZES
        for f, tiles, k, c, warps, stages in (
            (1, 64, 128, 32, 8, 4),
            (1, 64, 64, 16, 4, 4),
            (1, 16, 64, 16, 4, 4),
            (16, 16, 16, 8, 8, 2),
            (1, 32, 64, 16, 4, 2),
        )
    ),
    _default_fft_config,
    _fft_misfit,
    counts=model.fft,
    shared=model.fft_shared,
)


def repair_config(fft: triton.Config, parts: int) -> triton.Config:
    """More parts cost more inverse transforms, and leave fewer outputs to sum again."""
    kwargs = {**fft.kwargs, "PARTS": parts}
    return triton.Config(kwargs, num_warps=fft.num_warps, num_stages=fft.num_stages)


def repair_misfit(config: triton.Config, problem: Problem) -> str | None:
    parts = repair.count_parts(problem, config.kwargs["PARTS"])
    if not repair.images_per_chunk(problem, parts):
        size = 2 * repair.image_bytes(problem, parts)
        return f"one image needs {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return _fft_misfit(config, repair.in_parts(problem, parts))


def _default_repair_config(problem: Problem) -> triton.Config:
    """The share of outputs to sum again grows with the taps; only a long sum repays checkpoints."""
    parts = repair.count_parts(problem, 4 if problem.taps > 2**15 else 1)
    if not repair.images_per_chunk(problem, parts):
        parts = 1
    return repair_config(_default_fft_config(repair.in_parts(problem, parts)), parts)


FFT_REPAIR = Space(
    tuple(
        repair_config(config, parts)
        for config in FFT.configs
        if config.kwargs["T"] < 128
        for parts in (1, 2, 4)
    ),
    _default_repair_config,
    repair_misfit,
)


def depthwise_config(
    rows: int, lanes: int, *, banded: bool = False, warps: int = 4
) -> triton.Config:
    kwargs = {"BLOCK_ROWS": rows, "BLOCK_LANES": lanes, "BANDED": banded}
    return triton.Config(kwargs, num_warps=warps, num_stages=3 if banded else 1)


def _depthwise_misfit(config: triton.Config, problem: Problem) -> str | None:
    if not config.kwargs["BANDED"]:
        return None
    if max(problem.stride + problem.dilation) > 1 or problem.S > depthwise.WIDEST_BAND:
        return f"bands take no stride or dilation, and at most {depthwise.WIDEST_BAND} columns"
    if (size := depthwise.banded_bytes(problem)) > problem.workspace_bytes:
        return f"bands need {size} bytes, more than TRITON_CONV_WORKSPACE_MB allows"
    return None


DEPTHWISE = Space(
    (
        # One lane a thread; then several, which channels-last tensors load at once.
        depthwise_config(8, 128),
        depthwise_config(32, 128),
        depthwise_config(16, 256),
        depthwise_config(8, 512),
        depthwise_config(4, 128, banded=True, warps=8),
        depthwise_config(2, 64, banded=True),
    ),
    lambda problem: depthwise_config(16, 256),
    _depthwise_misfit,
    counts=model.depthwise,
    shared=model.depthwise_shared,
)
