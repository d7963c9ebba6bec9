"""Random data for one problem, on which the tuner checks and times configs."""

import functools

import torch
import triton

from triton_conv.autotune.tuner import Timer
from triton_conv.bench import timing
from triton_conv.bench.case import Case
from triton_conv.core.accuracy import Judge
from triton_conv.core.problem import Problem

WRONG, NO_MEMORY = "WRONG", "out of memory"


class Workbench:
    """Nothing is allocated before the first check, so a problem that is tuned costs nothing."""

    def __init__(self, problem: Problem, bias: bool, device: torch.device) -> None:
        self._problem, self._bias, self._device = problem, bias, device
        self._graphs: dict[tuple[str, triton.Config], torch.cuda.CUDAGraph] = {}

    @functools.cached_property
    def _data(self) -> tuple[Case, Judge, torch.Tensor]:
        case = Case.random(self._problem, str(self._device), self._bias)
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
        """Of a CUDA graph's replay, or the host's time would hide the differences."""
        if self._device.type != "cuda":
            return None
        if (kernel, config) not in self._graphs:
            case, _, y = self._data
            # They run one at a time, so all the graphs can share the first one's scratch memory.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                case.convolve(kernel=kernel, config=config, out=y)
            graph.replay()
            self._graphs[kernel, config] = graph
        return functools.partial(timing.time_once, self._graphs[kernel, config].replay)
