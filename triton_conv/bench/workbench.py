"""Checking and timing a rung's configs on one case, for the tuner and for `bench --autotune`."""

import functools
import sys
from collections.abc import Callable

import torch
import triton

from triton_conv.autotune import tuner
from triton_conv.autotune.rung import Rung
from triton_conv.autotune.tuner import Timer
from triton_conv.bench import timing
from triton_conv.bench.case import Case
from triton_conv.core.accuracy import ErrorCheck
from triton_conv.kernels.common.epilogue import Output

WRONG, NO_MEMORY = "WRONG", "out of memory"


class Workbench:
    """Checks and times configs. It allocates at the first check, so a tuned problem is free."""

    def __init__(self, make_case: Callable[[], Case]) -> None:
        self._make_case = make_case
        self._graphs: dict[tuple[str, triton.Config], torch.cuda.CUDAGraph] = {}

    @functools.cached_property
    def _data(self) -> tuple[Case, ErrorCheck, torch.Tensor]:
        case = self._make_case()
        reference = case.reference()
        _ = reference.exact  # now, so that a lack of memory for it is no config's fault
        return case, reference, case.poisoned_output()

    def check(self, kernel: str, config: triton.Config) -> str | None:
        case, reference, y = self._data
        try:
            result = case.convolve(kernel=kernel, config=config, out=y.fill_(torch.nan))
        except torch.OutOfMemoryError:
            return NO_MEMORY
        except (triton.TritonError, ValueError) as error:
            return f"does not run: {str(error).strip().rpartition(chr(10))[2]}"
        fault = reference.violation(result)
        return fault and f"{WRONG}: {fault}"

    def timer(self, kernel: str, config: triton.Config) -> Timer | None:
        """Return a timer of a CUDA graph's replay, as host time would hide the differences."""
        case, _, y = self._data
        if not y.is_cuda:
            return None
        if (kernel, config) not in self._graphs:
            # They run one at a time, so all the graphs can share the first one's scratch memory.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                case.convolve(kernel=kernel, config=config, out=y)
            graph.replay()
            self._graphs[kernel, config] = graph
        return functools.partial(timing.time_once, self._graphs[kernel, config].replay)


def fastest_config(rung: Rung, case: Case) -> triton.Config | None:
    """Search with the tuner, or with `triton.autotune` if the rung can. None if none is right."""
    trials = [tuner.Trial(rung, case.problem, it) for it in rung.space.fitting(case.problem)]
    for trial in tuner.search(trials, Workbench(lambda: case), pruner=None):
        if (trial.dropped or "").startswith(WRONG):
            print(f"{rung.name} {trial.label} is dropped: {trial.dropped}", file=sys.stderr)
    right = [it.config for it in sorted(trials, key=lambda it: it.ms or 0) if not it.dropped]
    if right and rung.autotuned:
        out = Output(case.poisoned_output(), case.bias)
        return rung.autotuned(case.x, case.w, out, case.problem, right)
    return next(iter(right), None)
