"""Shapes that are small enough for the interpreter, yet reach a second block on every axis.

Many indexing faults show only in the second block. A file's block sizes can be named anything, so
we watch its grids in dry runs: a grid doubles when an axis outgrows its first block.

A submission may rely on the leaderboard's shapes being square, with 16 channels or more. So it gets
another kind of shape only after it has been right on a tiny one of that kind, a *probe*.
"""

from collections.abc import Callable, Iterator, Sequence

from triton_conv.bench.leaderboard import RANKED, task
from triton_conv.core.problem import Problem, describe

SMALLEST = task(8, 4, 16, 2)  # the filter and the channels of the leaderboard's first tests
SIZES = (*range(8, 42, 2), 68, 132)  # the last two have just over 64 and 128 outputs in a row
CHANNELS = (32, 64, 128, 256)


def _like(problem: Problem, H: int, W: int, filter_size: int, channels: int) -> Problem:
    return describe((problem.N, channels, H, W), (channels, channels, filter_size, filter_size))


FEW_CHANNELS_PROBE = task(6, 4, 2, 1)
OBLONG_PROBE = describe((1, 16, 4, 6), SMALLEST.weight_shape)
LONG_ROWS = describe((1, 16, 4, RANKED.W), SMALLEST.weight_shape)  # no grid shows a fixed width


def second_blocks(grids_of: Callable[[Problem], Sequence[int]]) -> list[Problem]:
    """Return one shape for the pixels and the batch, one for the channels, one for the filter.

    `grids_of` gives the number of programs of each launch.
    """

    def doubles(smaller: Problem, larger: Problem) -> bool:
        try:
            pairs = zip(grids_of(smaller), grids_of(larger), strict=False)
        except Exception:  # a real run will report what the file refuses
            return False
        return any(after >= 2 * before for before, after in pairs)

    # The last doubling, because a tile of rows and columns has one for each of the two.
    sizes = [it for it in SIZES if doubles(task(it - 2, 4, 16, 2), task(it, 4, 16, 2))]
    # The first doubling, because from then on every step is one. No grid shows a loop's blocks.
    channels = [it for it in CHANNELS if doubles(task(6, 4, it // 2, 1), task(6, 4, it, 1))]
    return [
        task(max([SMALLEST.H, *sizes]), 4, 16, 2),
        task(6, 4, max([RANKED.C, *channels[:1]]), 1),
        task(RANKED.R + 2, RANKED.R, 16, 1),
    ]


def shrinking(problem: Problem, takes_few_channels: Callable[[], bool]) -> Iterator[Problem]:
    """Yield the problem and ever smaller ones: fewer channels, then filter taps, then pixels."""
    H, W, R, C = problem.H, problem.W, problem.R, problem.C
    yield problem
    while C > SMALLEST.C or (C > FEW_CHANNELS_PROBE.C and takes_few_channels()):
        C //= 2
        yield _like(problem, H, W, R, C)
    while R > SMALLEST.R:
        H, W, R = H - R // 2, W - R // 2, R // 2
        yield _like(problem, H, W, R, C)
    while W > R + 2:
        H, W = (min(it, R + max((it - R) // 4 * 2, 2)) for it in (H, W))
        yield _like(problem, H, W, R, C)
