"""Which config to run: the user's table, else the shipped one, else the cost model or a rule."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton

from triton_conv.autotune import configs, model, shipped, store
from triton_conv.autotune.hardware import Gpu
from triton_conv.autotune.rung import Rung
from triton_conv.problem import Problem


class Choice(NamedTuple):
    config: triton.Config
    source: str  # where it came from, for people to read


def config_for(rung: Rung, problem: Problem, gpu: Gpu | None) -> Choice:
    """The GPU need not be present."""
    if gpu:
        for source, table in _tables(gpu):
            if config := _winner(table, rung, problem):
                return Choice(config, source)
        if rung.space.counts:
            return Choice(predict(rung, problem, gpu)[1], "cost model")
    return Choice(rung.space.default(problem, gpu), "default")


def times_for(rungs: Sequence[Rung], problem: Problem, gpu: Gpu) -> tuple[str, dict[str, float]]:
    """Each rung's milliseconds on the GPU. They compare only if all have one source, named first."""
    for source, table in _tables(gpu):
        if all(_winner(table, rung, problem) for rung in rungs):
            return source, {rung.name: table.entries[rung.name, problem.key].ms for rung in rungs}
    return "cost model", {rung.name: predict(rung, problem, gpu)[0] for rung in rungs}


def predict(
    rung: Rung, problem: Problem, gpu: Gpu, among: Sequence[triton.Config] = ()
) -> tuple[float, triton.Config]:
    """The cost model's best, of the configs that fit this GPU's shared memory."""
    space, room = rung.space, gpu.architecture.shared_kib * 1024
    assert space.counts
    safe = [it for it in among or space.fitting(problem) if space.shared(it, problem) <= room]
    times = [model.milliseconds(rung.name, space.counts(it, problem, gpu)) for it in safe]
    return min(zip(times, safe, strict=True), key=lambda pair: pair[0])


def _tables(gpu: Gpu) -> Iterator[tuple[str, store.Table]]:
    if table := store.user_table(gpu)[1]:
        yield "user's table", table
    if table := shipped.table_for(gpu.name, gpu.capability):
        yield "table" if table.gpu == gpu.name else f"{table.gpu} table", table


def _winner(table: store.Table, rung: Rung, problem: Problem) -> triton.Config | None:
    """An entry may be from a release whose kernel took other constants, or a larger workspace."""
    try:
        config = configs.checked(table.winners[rung.name, problem.key], rung.space)
    except (KeyError, TypeError, ValueError):
        return None
    return None if rung.space.misfit(config, problem) else config
