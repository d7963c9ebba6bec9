"""Compiling in parallel, in processes that fill Triton's disk cache and never touch the GPU.

They are plain subprocesses, because `multiprocessing` would import the user's script again in each.
"""

import collections
import math
import multiprocessing
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from triton_conv.autotune.gpus import Architecture
from triton_conv.autotune.tuner import Trial
from triton_conv.runtime import internals, machine_code
from triton_conv.runtime.machine_code import Call, Resources

MOST_WORKERS = 16
MOST_SPILLED = 256  # bytes of a thread. A few spills outside the main loop cost nothing
# On most data these find nothing to recompute, and never reach the code that spills.
SELDOM_RUN = "recompute_kernel", "guard_wgrad_kernel"
DIED = "the compiler's process died"


class CompileError(Exception):
    """A kernel does not compile. The message is the last line of the compiler's own."""


class Workers:
    """A pool for a `with` block. It compiles each kernel once, however many calls launch it."""

    def __init__(self, arch: int, most: int = MOST_WORKERS) -> None:
        self._arch = arch
        self._count = min(len(os.sched_getaffinity(0)), most)
        self._threads = ThreadPoolExecutor(self._count)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._compiled: dict[str, Future[Resources]] = {}
        self._closed = False

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
            process.wait()

    def list_kernels(self, call: Call) -> Future[dict[str, int]]:
        """Ask for the key and the number of programs of each kernel that the call launches."""
        return self._submit(_list_kernels, call)

    def compile(self, call: Call, key: str) -> Future[Resources]:
        if key not in self._compiled:
            self._compiled[key] = self._submit(_compile, call, key)
        return self._compiled[key]

    def count_instructions(self, call: Call, key: str) -> Future[collections.Counter[str]]:
        return self._submit(_count_instructions, call, key)

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        while len(self._processes) < self._count:  # all at once: importing torch takes seconds
            self._idle.put(self._start())
        return self._threads.submit(self._ask, work, arguments)

    def _start(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        env["OMP_NUM_THREADS"] = "1"
        start = f"from {__name__} import serve; serve({theirs.fileno()}, {self._arch})"
        with theirs:
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-c", start], env=env, pass_fds=[theirs.fileno()],
                    stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
                )
            )  # fmt: skip
        return ours

    def _ask(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        worker = self._idle.get()
        try:
            worker.send((work, arguments))
            answer = worker.recv()
        except (EOFError, OSError):
            answer = CompileError(DIED)
            worker = worker if self._closed else self._start()
        finally:
            self._idle.put(worker)
        if isinstance(answer, CompileError):
            raise answer
        return answer


def _list_kernels(call: Call) -> dict[str, int]:
    return {key: programs for key, (_, programs) in machine_code.kernels_of(call).items()}


def _compile(call: Call, key: str) -> Resources:
    internals.build_launcher(compiled := machine_code.kernels_of(call)[key][0].compile())
    return machine_code.resources(compiled)


def _count_instructions(call: Call, key: str) -> collections.Counter[str]:
    return machine_code.instructions(machine_code.kernels_of(call)[key][0].compile())


def serve(fd: int, arch: int) -> None:
    """Answer the parent's requests until the pipe closes. This is a worker's main function."""
    internals.AbsentGpu(arch).activate()
    parent = Connection(fd)
    while True:
        work, arguments = parent.recv()
        try:
            parent.send(work(*arguments))
        except Exception as error:
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            last_line = str(error).strip().rpartition("\n")[2]
            parent.send(CompileError(f"{type(error).__name__}: {last_line}"))


class Pruner:
    """Drops configs that cannot load or that spill. It compiles while earlier ones are timed."""

    def __init__(self, workers: Workers, architecture: Architecture) -> None:
        self._workers, self._architecture = workers, architecture
        self._listed: dict[Call, Future[dict[str, int]]] = {}
        self._may_spill: set[str] = set()  # what would run anyway, so that something is left

    def start(self, trials: Sequence[Trial], deadline: float) -> None:
        """Queue the trials' kernels for the workers. Those that are queued already cost nothing."""
        for call in map(_call, trials):
            if call not in self._listed:
                self._listed[call] = self._workers.list_kernels(call)
        for trial in trials:
            if not self._listed[_call(trial)].exception(_left(deadline)):
                self._compile(trial)

    def _compile(self, trial: Trial) -> dict[str, Future[Resources]]:
        keys = self._listed[_call(trial)].result()
        return {key: self._workers.compile(_call(trial), key) for key in keys}

    def objection(self, trial: Trial, deadline: float) -> str | None:
        try:
            jobs = self._compile(trial)
            kernels = {key: job.result(_left(deadline)) for key, job in jobs.items()}
        except CompileError as error:
            return f"does not compile: {error}"
        if trial.is_default:
            self._may_spill |= kernels.keys()
        for key, it in kernels.items():
            if shortage := it.shortage(self._architecture):
                return f"{it.kernel} {shortage}"
            may_spill = key in self._may_spill or it.kernel in SELDOM_RUN
            if it.spilled > MOST_SPILLED and not may_spill:
                return f"{it.kernel} spills {it.spilled} bytes a thread"
        return None


def _left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


def _call(trial: Trial) -> Call:
    return Call(trial.kernel, trial.problem, trial.config, trial.bias, trial.gpu)
