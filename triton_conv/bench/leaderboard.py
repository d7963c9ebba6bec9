"""What GPU MODE's conv2d_v2 leaderboard asks for (see docs/submissions.md)."""

import contextlib
from collections.abc import Iterator

import torch

from triton_conv.autotune.gpus import KNOWN
from triton_conv.core.problem import Problem, describe

NAME = "conv2d_v2"
TOLERANCE = 1e-3  # both absolute and relative
MOST_BYTES = 1_000_000
SCRIPT_SECONDS, TEST_SECONDS, BENCHMARK_SECONDS, RANKED_SECONDS = 120, 180, 180, 420
GPUS = {name: KNOWN[name] for name in ("H100", "A100", "B200", "L4")}
MEASURED_ON = "H100"  # the only one on which we know which rungs pass


def task(size: int, filter_size: int, channels: int, batch: int) -> Problem:
    return describe((batch, channels, size, size), (channels, channels, filter_size, filter_size))


TESTS = (
    task(32, 4, 16, 1),
    task(32, 4, 16, 2),
    task(64, 4, 32, 1),
    task(64, 8, 32, 2),
    task(128, 8, 64, 1),
)
RANKED = task(256, 32, 128, 1)  # the score is the mean time on this shape
BENCHMARKS = (task(128, 8, 64, 4), task(128, 16, 64, 4), task(256, 16, 128, 2), RANKED)


def as_tuple(problem: Problem) -> tuple[int, int, int, int]:
    """Return the arguments for which `task` gives this problem."""
    return problem.H, problem.R, problem.C, problem.N


def in_words(problem: Problem) -> str:
    size = problem.H if problem.H == problem.W else f"{problem.H}x{problem.W}"
    return f"size {size}, filter {problem.R}, channels {problem.C}, batch {problem.N}"


def is_task(problem: Problem) -> bool:
    """Return whether a submission can be given this: square, fp32, NCHW and with no options."""
    return problem.R <= problem.H and (
        problem.key == task(problem.H, problem.R, problem.C, problem.N).key
    )


@contextlib.contextmanager
def reference_flags() -> Iterator[None]:
    """Set only the flags that the leaderboard sets. Any other stays as a submission left it.

    Like the leaderboard, this uses torch's older flag for TF32, so it meets the same errors.
    """
    cudnn = torch.backends.cudnn
    try:
        before = cudnn.allow_tf32, cudnn.deterministic
    except RuntimeError:
        raise RuntimeError(
            "the leaderboard's reference reads cudnn.allow_tf32, which torch refuses because the "
            "file has set an fp32_precision flag. Set torch.backends.cudnn.allow_tf32 in its place"
        ) from None
    cudnn.allow_tf32, cudnn.deterministic = False, True
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic = before
        torch.use_deterministic_algorithms(False)


def rejected(y: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements that the leaderboard's check rejects."""
    return ~torch.isclose(y, reference, TOLERANCE, TOLERANCE, equal_nan=True)
