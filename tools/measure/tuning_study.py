"""The landscapes behind lesson 13 and the cost model: many configs' times. Needs a GPU.

python -m tools.measure.tuning_study FOLDER [PART...] [--budget SECONDS] [--shortlist N] [--resume]
"""

import argparse
import dataclasses
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import triton

from tools.measure import sampler
from triton_conv.autotune import select, store
from triton_conv.autotune.gpus import Gpu
from triton_conv.autotune.registry import EVERY_RUNG, RUNGS
from triton_conv.autotune.rung import Rung, gemm_config
from triton_conv.bench.suites import SUITES
from triton_conv.core.problem import Problem, describe
from triton_conv.lowering.passes import as_run_by, core_of
from triton_conv.runtime.dispatch import gpu_times
from triton_conv.runtime.plan import typical_plan
from triton_conv.tuning.session import Searches, Session, entries_of

FILTERS = (1, 3, 5, 7, 31, 3, 9, 11, 15, 21)
CHANNELS = (3, 16, 24, 32, 48, 64, 96, 128, 160, 256, 384, 512)
LAYER = SUITES["cnn"][0]
WITHIN = 2.5  # a rung that is predicted to be slower than this gets one config on a shortlist
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 3  # layers whose kernels compile together, and whose times are saved together


def seeded_shapes(seed: int, count: int) -> list[Problem]:
    """Draw layers of 1 to 100 GFLOP, taking the filters in turn. Every seventh has groups."""
    draw, problems = random.Random(seed), list[Problem]()
    while len(problems) < count:
        R, groups = FILTERS[len(problems) % len(FILTERS)], 4 if len(problems) % 7 == 6 else 1
        C, K = draw.choice(CHANNELS), draw.choice(CHANNELS[1:])
        N, size = draw.choice((1, 2, 4, 8, 16, 32)), draw.randint(max(R, 12), 200)
        stride, padding = draw.choice((1, 1, 1, 2)), draw.choice((0, R // 2, R // 2))
        if C % groups == 0:
            problem = describe(
                (N, C, size, size), (K, C // groups, R, R), stride, padding, 1, groups
            )
            if 1e9 <= problem.flops <= 1e11 and problem.least_bytes < 4e8:
                problems.append(problem)
    return problems


UNSEEN = seeded_shapes(0, 20)  # lesson 13 tests the cost model on these
FIT = [*itertools.islice(sampler.sample(1, sizes=3, avoid=UNSEEN), 240)]
FIT += itertools.islice(sampler.sample(2, avoid=itertools.chain(*FIT)), 100)
FIT += itertools.islice(sampler.sample(3, 3, itertools.chain(*FIT), sampler.COMPILED), 60)
FRESH = [*itertools.islice(sampler.sample(4, avoid=itertools.chain(*FIT)), 100)]
WARPS_AND_STAGES = [
    gemm_config(128, 64, 64, warps=warps, stages=stages)
    for warps in (4, 8, 16)
    for stages in (1, 2, 3, 4, 5)
]
PARTS = "fit_sample", "fresh", "unseen", "warps_and_stages"  # each has a file of its name


def with_configs(rung: Rung, configs: Iterable[triton.Config]) -> Rung:
    space = dataclasses.replace(rung.space, configs=tuple(dict.fromkeys(configs)), by_format=None)
    return dataclasses.replace(rung, space=space)


def favourites(rung: Rung, problem: Problem, gpu: Gpu, count: int) -> list[triton.Config]:
    """Return the cost model's best configs. The last is drawn at random, in case it is wrong."""
    own = as_run_by(rung, core_of(problem))
    best = select.predict(rung, own, gpu).config
    others = [config for config in rung.space.fitting(own) if config != best]
    if count > 1:
        others.sort(key=lambda config: select.predict(rung, own, gpu, [config]).ms)
    head, rest = others[: max(count - 2, 0)], others[max(count - 2, 0) :]
    return [best, *head, *random.Random(problem.key).sample(rest, min(count - 1, len(rest), 1))]


def searches_for(sizes: Sequence[Problem], gpu: Gpu, shortlist: int | None = None) -> Searches:
    """Return the rungs that `auto` compares on each size of a layer, with the configs to time.

    The first size decides a rung's `shortlist`, and the others add only their own choice. Every
    size then times all of these, since it is compiling that costs.
    """
    predicted = {problem: gpu_times(core_of(problem), gpu)[1] for problem in sizes}
    rungs = {name: EVERY_RUNG[name] for times in predicted.values() for name in times}
    if shortlist:
        chosen: dict[str, list[triton.Config]] = {name: [] for name in rungs}
        for problem, times in predicted.items():
            for name, ms in times.items():
                is_contender = ms <= WITHIN * min(times.values())
                count = shortlist if is_contender and len(chosen[name]) < shortlist else 1
                chosen[name] += favourites(rungs[name], problem, gpu, count)
            if plan := typical_plan(problem, gpu):  # a signal takes another length's choice
                chosen[plan.rung.name].append(plan.config)
        rungs = {name: with_configs(rung, chosen[name]) for name, rung in rungs.items()}
    return {problem: [rungs[name] for name in times] for problem, times in predicted.items()}


def searches_of(part: str, gpu: Gpu, shortlist: int | None, done: set[str]) -> Iterator[Searches]:
    """Yield what to time on each layer of one of `PARTS`, but not on those whose key is `done`."""
    layers = {"fit_sample": FIT, "fresh": FRESH, "unseen": [[it] for it in UNSEEN]}
    for sizes in layers.get(part, [[LAYER]]):
        if all(problem.key in done for problem in sizes):
            continue
        if part == "warps_and_stages":
            yield {LAYER: [with_configs(RUNGS["tensor_core"], WARPS_AND_STAGES)]}
            continue
        searches = searches_for(sizes, gpu, shortlist)
        if part == "fit_sample":  # the cost model knows a rung for images only by one chunk's time
            for problem in (it for it in sizes if it.rank == 3):
                searches[problem] = [rung for rung in searches[problem] if rung.takes_any_layer]
        yield {problem: rungs for problem, rungs in searches.items() if problem.key not in done}


def measure(session: Session, layers: Iterator[Searches], path: Path) -> None:
    """Add each problem's times to a table, until the session's budget ends."""
    assert session.gpu

    def next_batch() -> Searches:
        batch = dict(pair for it in itertools.islice(layers, BATCH) for pair in it.items())
        session.compile_ahead(batch)
        return batch

    batch = next_batch()
    while batch and not session.is_over:
        following, entries = next_batch(), []
        try:
            for problem, rungs in batch.items():
                entries += timed(session, problem, rungs)
        finally:
            store.add(path, session.gpu.name, session.gpu.capability, entries)
        batch = following


def timed(session: Session, problem: Problem, rungs: Sequence[Rung]) -> list[store.Entry]:
    """Time one problem. If that does not finish, nothing is kept, so a later run does it again."""
    try:
        ranking = session.tune(problem, rungs)
    except torch.OutOfMemoryError:
        print(f"{problem.key}: no room for its reference", flush=True)
        return []
    if not all(trial.done for trial in ranking.trials):
        return []
    print(str(ranking).partition("\n")[0], flush=True)
    # The tuner's key is that of the lowered problem, which does not show phases or merged groups.
    entries = entries_of(problem, ranking.trials)
    return [dataclasses.replace(entry, problem=problem.key) for entry in entries]


def keys_in(path: Path, gpu: Gpu) -> set[str]:
    """Return the problems that an earlier run finished."""
    if not path.exists():
        return set()
    table = store.read_table(path)
    if table.gpu != gpu.name:
        raise ValueError(f"{path} is from the {table.gpu}; give the {gpu.name} another folder")
    return {it.problem for it in table.entries.values() if it.triton == triton.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time many configs on many problems.")
    parser.add_argument("folder", type=Path, help="where to keep the tables")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds, for all parts")
    parser.add_argument("--shortlist", type=int, help="time about so many configs of a rung")
    parser.add_argument("--resume", action="store_true", help="keep what the tables hold")
    args = parser.parse_args()
    if not {*args.parts} <= {*PARTS}:
        parser.error(f"the parts are {', '.join(PARTS)}")
    if not args.budget > 0 or (args.shortlist is not None and args.shortlist < 1):
        parser.error("--budget and --shortlist must be above 0")
    session = Session(torch.device(DEVICE), args.budget, force=True, progress=False, keep=False)
    if not (session.gpu and args.folder.is_dir()):
        parser.exit(2, "this needs a GPU, and a folder that exists\n")

    with session.open():
        for part in itertools.takewhile(lambda _: not session.is_over, args.parts or PARTS):
            path = args.folder / f"{part}.json"
            try:
                if not args.resume:
                    path.unlink(missing_ok=True)
                done = keys_in(path, session.gpu)
            except (OSError, ValueError) as error:
                parser.exit(2, f"{error}\n")
            measure(session, searches_of(part, session.gpu, args.shortlist, done), path)
    if session.is_over:
        print("The budget ran out; --resume goes on from here.")


if __name__ == "__main__":
    main()
