"""Which config to run: the user's table, else the shipped one, else the cost model or a rule."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import triton

from triton_conv.autotune import configs, model, shipped, store
from triton_conv.autotune.hardware import Gpu
from triton_conv.autotune.spaces import Space
from triton_conv.problem import Problem


class Choice(NamedTuple):
    config: triton.Config
    source: str  # where it came from, for people to read


def config_for(rung: str, space: Space, problem: Problem, gpu: Gpu | None) -> Choice:
    if gpu:
        for source, table in _tables(gpu):
            if _usable(table, rung, space, problem):
                return Choice(table.winners[rung, problem.key], source)
        if space.counts:
            return Choice(predict(rung, space, problem, gpu)[1], "cost model")
    return Choice(space.default(problem), "default")


def times_for(
    spaces: Mapping[str, Space], problem: Problem, gpu: Gpu
) -> tuple[str, dict[str, float]]:
    """Each rung's milliseconds. They compare only if all have one source, which is named."""
    for source, table in _tables(gpu):
        if all(_usable(table, rung, space, problem) for rung, space in spaces.items()):
            return source, {rung: table.entries[rung, problem.key].ms for rung in spaces}
    return "cost model", {r: predict(r, space, problem, gpu)[0] for r, space in spaces.items()}


def predict(rung: str, space: Space, problem: Problem, gpu: Gpu) -> tuple[float, triton.Config]:
    """The cost model's best, of the configs that fit this GPU's shared memory."""
    assert space.counts
    room = gpu.architecture.shared_kib * 1024
    safe = [config for config in space.fitting(problem) if space.shared(config, problem) <= room]
    times = [model.milliseconds(rung, space.counts(config, problem, gpu)) for config in safe]
    return min(zip(times, safe, strict=True), key=lambda pair: pair[0])


def _tables(gpu: Gpu) -> Iterator[tuple[str, store.Table]]:
    if table := store.user_table(gpu)[1]:
        yield "user's table", table
    if table := shipped.table_for(gpu.name, gpu.capability):
        yield "table" if table.gpu == gpu.name else f"{table.gpu} table", table


def _usable(table: store.Table, rung: str, space: Space, problem: Problem) -> bool:
    """An entry may be from a release whose kernel took other constants, or a larger workspace."""
    config = table.winners.get((rung, problem.key))
    try:
        configs.check(config, space)
    except (TypeError, ValueError):
        return False
    return not space.misfit(config, problem)
