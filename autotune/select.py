"""Which config to run: the user's table, else the shipped one, else the cost model or a rule."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import triton

from triton_conv.autotune import configs, cost_model, store
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.rung import Rung
from triton_conv.core.problem import Problem

NEAR_TIE = 1.03  # well within the cost model's own error
VECTOR = 8  # the 16-bit values of one wide load
SHORT_SIGNAL = 8  # times the filter's reach. Below that, the signal's two ends count too much
NO_CAP = 2**62  # bytes of workspace, for a problem that stands for others
REMEMBERED_CLASSES = 8192  # each layer has one for each rung and each doubling of its size


class Choice(NamedTuple):
    config: triton.Config
    source: str  # where it came from, for people to read


class Prediction(NamedTuple):
    ms: float
    config: triton.Config


class SizeClass(NamedTuple):
    """All sizes of a layer whose outputs round to the same powers of 2."""

    layer: Problem  # its image is left out
    output: tuple[int, ...]  # those powers

    def sample(self, factor: float) -> Problem:
        """Return the layer with each side of its output about `factor` times the class's.

        A long side is a multiple of 8, as it is in most networks.
        """
        layer, size = self.layer, []
        for axis, length in enumerate(self.output):
            step = 8 if length >= 64 else 1
            outputs = round(factor * length / step) * step
            padded = (outputs - 1) * layer.stride[axis] + layer.reach[axis]
            size.append(max(padded - layer.padding[axis] - layer.padding_end[axis], 1))
        axes: dict[str, Any] = dict(zip("DHW"[-layer.rank :], size, strict=True))
        return dataclasses.replace(layer, **axes)


def config_for(rung: Rung, problem: Problem, gpu: Gpu | None) -> Choice:
    """Choose a rung's config for a problem. The GPU need not be present."""
    if gpu:
        for source, table in _tables(gpu):
            if config := _winner(table, rung, problem, gpu):
                return Choice(config, source)
        if rung.space.features and gpu.has_tf32:  # the cost model knows no older GPU
            return Choice(predict(rung, problem, gpu).config, "cost model")
    return Choice(rung.space.default(problem, gpu), "default")


def times_for(problems: Mapping[Rung, Problem], gpu: Gpu) -> tuple[str, dict[str, float]]:
    """Return where the times come from, and each rung's milliseconds on the GPU.

    A table may know only some of the rungs. The model then gives the others' times, scaled by how
    far off it is for those that are known.
    """
    source, known = "", dict[Rung, float]()
    for name, table in _tables(gpu):  # take the first of those that know the most rungs
        tuned = [rung for rung, problem in problems.items() if _winner(table, rung, problem, gpu)]
        if len(tuned) > len(known):
            source, known = name, {it: table.entries[it.name, problems[it].key].ms for it in tuned}
    if len(known) == len(problems):
        return source, {rung.name: ms for rung, ms in known.items()}
    guess = {rung: predict(rung, problem, gpu).ms for rung, problem in problems.items()}
    ratios = [ms / guess[rung] for rung, ms in known.items() if guess[rung] < math.inf]
    scale = statistics.geometric_mean(ratios or [1])
    times = {rung.name: known.get(rung, ms * scale) for rung, ms in guess.items()}
    return f"{source} and the cost model" if known else "cost model", times


def predict(
    rung: Rung, problem: Problem, gpu: Gpu, among: Sequence[triton.Config] = ()
) -> Prediction:
    """Find the cost model's best config for the problem's size class, and time it on the problem.

    Each config is a kernel to compile, so the choice must not change with every new image size.
    If the GPU has room for none, the time is infinite, so that `auto` takes another rung.
    """
    space = rung.space
    sizes = size_class(problem, space.largest_side)
    best = None if among else best_of_class(rung, sizes, gpu)
    if not best or not can_run(rung, best, problem, gpu):
        best = _best(rung, sizes, gpu, among or space.fitting(problem), problem)
    if not best:
        return Prediction(math.inf, space.default(problem, gpu))
    return Prediction(_milliseconds(rung, best, problem, gpu), best)


@functools.lru_cache(REMEMBERED_CLASSES)
def best_of_class(rung: Rung, sizes: SizeClass, gpu: Gpu) -> triton.Config | None:
    """Rank a rung's configs once for all sizes of a class. That is most of a plan's cost."""
    typical = sizes.sample(1)
    return _best(rung, sizes, gpu, rung.space.fitting(typical), typical)


def _best(
    rung: Rung, sizes: SizeClass, gpu: Gpu, candidates: Sequence[triton.Config], problem: Problem
) -> triton.Config | None:
    """Return the class's best config, of those for which the GPU has room on this problem."""

    def mean_time(config: triton.Config, samples: Sequence[Problem]) -> float:
        return statistics.geometric_mean(_milliseconds(rung, config, it, gpu) for it in samples)

    if not (safe := [it for it in candidates if _has_room(rung, it, problem, gpu)]):
        return None
    # The samples differ a little, so that no config wins by filling the GPU's last wave on one.
    own = [sizes.sample(factor) for factor in (0.85, 1, 1.15)]
    times = [Prediction(mean_time(config, own), config) for config in safe]
    least, best = min(times, key=lambda it: it.ms)
    near = [it.config for it in times if it.ms <= NEAR_TIE * least]
    if len(near) > 1:  # larger classes may be in use too, so a near tie goes to their config
        factors = (2,) if problem.pass_ == "weight_gradient" else (2, 4)  # training has few sizes
        larger = [dataclasses.replace(it, N=factor * it.N) for it in own for factor in factors]
        shared = min(safe, key=lambda config: mean_time(config, larger))
        best = shared if shared in near else best
    return best


def can_run(rung: Rung, config: triton.Config, problem: Problem, gpu: Gpu) -> bool:
    """Return whether a config that was chosen for another size can run this one."""
    can_implement = not rung.space.cannot_implement(config, problem)
    return can_implement and _has_room(rung, config, problem, gpu)


def is_tuned(rungs: Sequence[Rung], problem: Problem, gpu: Gpu) -> bool:
    """Return whether a table has the problem for any of these rungs."""
    keys = [(rung.name, problem.key) for rung in rungs]
    return any(key in table.winners for _, table in _tables(gpu) for key in keys)


def _has_room(rung: Rung, config: triton.Config, problem: Problem, gpu: Gpu) -> bool:
    fits = rung.space.shared(config, problem) <= gpu.architecture.shared_bytes
    return fits and rung.space.suits(config, gpu)


def _milliseconds(rung: Rung, config: triton.Config, problem: Problem, gpu: Gpu) -> float:
    assert rung.space.features
    return cost_model.milliseconds(rung.name, rung.space.features(config, problem, gpu), gpu)


def size_class(problem: Problem, largest_side: int) -> SizeClass:
    room, output = largest_side**2, []
    for axis, length in enumerate(problem.output_shape[2:], 1):
        longest = min(room, largest_side) if axis < problem.rank else room
        output.append(min(_nearest_power(length), longest))
        room //= output[-1]
    N = max(_nearest_power(problem.pixels) // math.prod(output), 1)
    stride = tuple(min(step, largest_side) for step in problem.stride)
    layer = dataclasses.replace(problem, N=N, D=1, H=1, W=1, stride=stride, workspace_bytes=NO_CAP)
    return SizeClass(layer, tuple(output))


def typical_signal(problem: Problem) -> Problem:
    """Return the 1-D layer at the length whose rung and config serve all lengths near it.

    That length is about a power of 2. It keeps the remainder that decides whether rows can be
    loaded as vectors, and whether the stride divides them. A short signal stands for itself.
    """
    if problem.rank > 1:
        return problem
    period = math.lcm(VECTOR, 1 if problem.transposed else problem.stride[0])
    if SHORT_SIGNAL * max(period, problem.reach[0], *map(abs, problem.pad_widths)) > problem.W:
        return problem
    length = _nearest_power(problem.W) // period * period + problem.W % period
    return problem if length == problem.W else dataclasses.replace(problem, W=length)


def _nearest_power(n: int) -> int:
    return 2 ** round(math.log2(max(n, 1)))


def _tables(gpu: Gpu) -> Iterator[tuple[str, store.Table]]:
    if table := store.user_table(gpu).table:
        yield "user's table", table
    for table in () if gpu.amd else store.tables_for(gpu.name, gpu.capability):  # gfx90a is 9.0
        yield "table" if table.gpu == gpu.name else f"{table.gpu} table", table


def _winner(table: store.Table, rung: Rung, problem: Problem, gpu: Gpu) -> triton.Config | None:
    """Return the table's config if it can run. It may be edited, old, or need more workspace."""
    if (key := (rung.name, problem.key)) not in table.winners:
        return None
    try:
        config = configs.checked(table.winners[key], rung.space)
    except ValueError as error:
        table.warn_of(key, error)
        return None
    fits = rung.space.suits(config, gpu) and not rung.space.cannot_implement(config, problem)
    return config if fits else None
