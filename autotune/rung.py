"""What is known of a rung apart from its kernel. Each file in rungs/ fills this in for one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from triton_conv.autotune.gpus import INTERPRETED, Gpu
from triton_conv.core.problem import Cost, Problem, cdiv

Features = dict[str, float]  # for the cost model: what a config does on the busiest SM
Limit = Callable[[Problem, Gpu | None], str | None]  # gives a reason to refuse a problem, or None
FP32_TENSORS = "fp32", "tf32"
NO_BF16 = "needs a GPU for dtype torch.bfloat16, which Triton's interpreter gets wrong"


@dataclass(frozen=True)
class Space:
    """A rung's `triton.Config`s. A GPU of None stands for the interpreter."""

    configs: tuple[triton.Config, ...]
    default: Callable[[Problem, Gpu | None], triton.Config]  # a rule that is safe on any GPU
    # Why a config cannot run a problem, or None. Most can run any.
    cannot_implement: Callable[[triton.Config, Problem], str | None] = lambda config, problem: None
    # For the cost model, if the rung has one: what a config does, and its bytes of shared memory.
    features: Callable[[triton.Config, Problem, Gpu], Features] | None = None
    shared: Callable[[triton.Config, Problem], int] = lambda config, problem: 0
    # Whether a GPU has room for a config in every other way.
    suits: Callable[[triton.Config, Gpu], bool] = lambda config, gpu: True
    # The configs that are worth trying in each number format, if not all are.
    by_format: Mapping[str, Sequence[triton.Config]] | None = None
    largest_side: int = 128  # past this, the shape of an image no longer matters, only its pixels

    @classmethod
    def of_one(cls, config: triton.Config) -> "Space":
        return cls((config,), lambda problem, gpu: config)

    @classmethod
    def of_formats(cls, by_format: Mapping[str, Sequence[triton.Config]], **fields: Any) -> "Space":
        """Make a space from the configs of each number format. The default is the first config."""
        configs = tuple(dict.fromkeys(it for suited in by_format.values() for it in suited))
        fields.setdefault("default", lambda problem, gpu: configs[0])
        return cls(configs, by_format=by_format, **fields)

    def fitting(self, problem: Problem) -> list[triton.Config]:
        suited = self.by_format[problem.number_format] if self.by_format else self.configs
        return [config for config in suited if not self.cannot_implement(config, problem)]


def scalar_cost(problem: Problem, config: triton.Config, prepared: bool) -> Cost:
    """Count the direct sum without tensor cores, even where TF32 is permitted."""
    return Cost(problem.flops, problem.least_bytes)


def direct_steps(problem: Problem, config: triton.Config) -> int:
    """Count the iterations of all programs. An axis with no block goes one element at a time."""
    blocks, pixels = config.kwargs, math.prod(problem.output_shape[2:])
    programs = problem.N * problem.groups * cdiv(pixels, blocks["BLOCK_PIXELS"])
    programs *= cdiv(problem.K // problem.groups, blocks.get("BLOCK_K", 1))
    return programs * cdiv(problem.reduction, blocks.get("BLOCK_TAPS", 1))


@dataclass(frozen=True, eq=False)
class Rung:
    """One way to compute one pass of a problem."""

    name: str
    idea: str
    lesson: str  # a file in tutorials/
    # fprop takes (x, w, out, problem, config), wgrad (x, dy, dw, problem, config), and the bias's
    # gradient (dy, db).
    launch: Callable[..., None]
    space: Space
    limits: tuple[Limit, ...] = ()
    # For the roofline. Padding to block sizes is left out: it is waste, not the algorithm's need.
    cost: Callable[[Problem, triton.Config, bool], Cost] = scalar_cost
    steps: Callable[[Problem, triton.Config], int] = direct_steps  # the interpreter's effort
    formats: tuple[str, ...] = (*FP32_TENSORS, "fp16", "bf16")  # the number formats that it takes
    takes_strides: bool = True  # if not, it is handed a contiguous input and output
    # Whether it takes volumes, a transposed layer's phases, and the whole epilogue. If not, the
    # lowering makes images of a volume, and runs the epilogue as a second pass. A wgrad rung with
    # this flag takes volumes, and also writes the bias's gradient into `db=`.
    takes_any_layer: bool = False
    reads_channels_last: bool = False  # it copies a 16-bit operand that is not NHWC
    reads_flipped: bool = False  # it takes `Problem.flipped`, which saves rearranging a weight
    packs_weight: bool = False  # it starts with `pack_weight`
    keeps_tables: bool = False  # its launcher makes constant tensors, such as a DFT matrix
    # Its own work on the weight, whose result the launcher takes as `prepared=`.
    prepare: Callable[[torch.Tensor, Problem, triton.Config], Sequence] | None = None
    autotuned: Callable[..., triton.Config] | None = None  # a search by `triton.autotune`
    wgrad: "Rung | None" = None  # the rung that suits the layers which this one suits
    accuracy: str = "a direct sum, whose errors are relative to each output's own terms"
    # The launcher that `auto` runs in its place, if `launch` alone cannot keep the promise of
    # docs/accuracy.md. It takes the same arguments.
    guarded: Callable[..., None] | None = None
    # Where `auto` does not take it, because its reduction is too long to keep that promise.
    auto_limits: tuple[Limit, ...] = ()
    # How much faster than the others it must be for `auto` to take it. Where its error check
    # fails, a transform's time is wasted, and a direct sum follows it.
    least_gain: float = 1.0
    # It makes `launch` for a GPU, if that depends on its shared memory or on other rungs' configs.
    launcher_for: Callable[[Gpu | None], Callable[..., None]] | None = None
    passes_leaderboard: bool = True  # the leaderboard demands that sums round in (c, r, s) order

    def on(self, gpu: Gpu | None) -> "Rung":
        """Return this rung with the launcher that it uses on that GPU."""
        return replace(self, launch=self.launcher_for(gpu)) if self.launcher_for else self

    def refusal(self, problem: Problem, gpu: Gpu | None = None) -> str | None:
        """Return why this rung cannot do the problem on that GPU, or None if it can."""
        if problem.number_format not in self.formats:
            is_fp8 = problem.precision == "fp8"
            return "has no fp8 kernel" if is_fp8 else f"does not take dtype {problem.dtype}"
        reason = next((reason for limit in self.limits if (reason := limit(problem, gpu))), None)
        if not (reason or gpu) and INTERPRETED and problem.dtype == torch.bfloat16:
            return NO_BF16
        return reason

    def suits_auto(self, problem: Problem, gpu: Gpu | None) -> bool:
        return not any(limit(problem, gpu) for limit in self.auto_limits)


def sums_at_most(longest: Callable[[Problem], int]) -> Limit:
    """Make an entry of `auto_limits` from the longest reduction that keeps the promise."""

    def limit(problem: Problem, gpu: Gpu | None) -> str | None:
        if problem.reduction > (most := longest(problem)):
            return f"keeps its rounding small only up to {most} terms"
        return None

    return limit


def needs_tf32(problem: Problem, gpu: Gpu | None) -> str | None:
    if gpu and not gpu.has_tf32:  # without them, its MMAs would take many minutes to compile
        return f"needs the tensor cores of NVIDIA's Ampere or later, which the {gpu.name} lacks"
    return None


def no_split_on_amd(problem: Problem, gpu: Gpu | None) -> str | None:
    if gpu and gpu.amd and problem.number_format == "fp32":
        return "takes fp32 only on NVIDIA's GPUs, since its main loop has an instruction in PTX"
    return None


def stride_divides_row(problem: Problem, gpu: Gpu | None) -> str | None:
    if problem.W % problem.stride[-1]:
        return f"takes a stride along a row only if it divides the row's {problem.W} pixels"
    return None


def no_groups(problem: Problem, gpu: Gpu | None) -> str | None:
    return f"does not take groups={problem.groups}" if problem.groups > 1 else None


def over_workspace(size: int, what: str) -> str:
    return f"needs {size} bytes for {what}, more than TRITON_CONV_WORKSPACE_MB allows"


def gemm_config(
    pixels: int, k: int, taps: int, *, warps: int, stages: int = 3, registers: int | None = None,
    **options: int,
) -> triton.Config:  # fmt: skip
    """Return a config of an implicit GEMM. `options` are its further keys, such as SHARES."""
    blocks = {"BLOCK_PIXELS": pixels, "BLOCK_K": k, "BLOCK_TAPS": taps}
    return triton.Config(blocks | options, num_warps=warps, num_stages=stages, maxnreg=registers)
