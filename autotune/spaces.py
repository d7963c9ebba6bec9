"""Each rung's `triton.Config`s, and the one to run when no tuned table knows the problem."""

from collections.abc import Callable
from dataclasses import dataclass

import triton

from triton_conv.problem import Problem


@dataclass(frozen=True)
class Space:
    configs: tuple[triton.Config, ...]
    default: Callable[[Problem], triton.Config]

    @classmethod
    def of_one(cls, config: triton.Config) -> "Space":
        return cls((config,), lambda problem: config)


NAIVE = Space.of_one(triton.Config({"BLOCK_PIXELS": 128}, num_warps=4))
TILED = Space.of_one(triton.Config({"BLOCK_PIXELS": 128, "BLOCK_K": 16, "UNROLL": 8}, num_warps=1))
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
    along_pixels = problem.S % 8 == 0 and not any(problem.padding_end)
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
)
