"""Which compiled kernel a launch needs, and compiling many of them side by side."""

import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_conv.kernels.common.args import Varying
from triton_conv.runtime import internals
from triton_conv.runtime.program import Descriptor, Launch, Pointer, Program, replaced

Report = Callable[[int, int, str], None]  # of how many kernels are done, of how many, and the last
RUN_TIME_VALUES = Pointer, int, float
MOST_THREADS = 16
WIDEST_LOAD = 16  # bytes. Triton specialises on addresses and integers that are multiples of it
# Triton 3.6 loads every kernel's launcher as a C module of one name, and Python reuses that module
# object. Two threads that load at once can each get the other's launcher.
_one_at_a_time = threading.Lock()
_loaded: dict[int, weakref.WeakValueDictionary[str, Any]] = {}  # by device, then by key


@dataclasses.dataclass(frozen=True)
class Address:
    """As much of a tensor as the compiler looks at."""

    dtype: torch.dtype
    aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1


@dataclasses.dataclass(frozen=True)
class Variant:
    """A kernel, and arguments that stand for all those which share one compiled form of it."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @functools.cached_property
    def key(self) -> str:
        return repr((self.kernel, self.args, self.options))  # unlike ==, it tells 1 from True

    def compile(self) -> Any:
        return internals.compile_kernel(self.kernel, *self.args, **self.options)


def variant_of(launch: Launch, misalignments: Sequence[int] = ()) -> Variant:
    """Return the compiled form that a launch needs, for operands at these addresses modulo 16."""

    def typical(specialised: bool, value: Any) -> Any:
        if isinstance(value, Descriptor):  # only its dtype and its block are compiled in
            ones = [1] * len(value.block)
            return TensorDescriptor(
                Address(value.dtype, True), ones, [16] * len(ones[1:]) + [1], [*value.block]
            )
        if isinstance(value, Pointer):
            start = misalignments[value.buffer] if value.buffer < len(misalignments) else 0
            return Address(value.dtype, (start + value.offset) % WIDEST_LOAD == 0)
        if isinstance(value, float):
            return 0.0
        specialised = specialised and not isinstance(value, Varying)
        if isinstance(value, bool) or (specialised and value == 1):
            return value
        width = 0 if -(2**31) <= value < 2**31 else 2**32  # the argument's type follows its size
        return width + (16 if specialised and value % 16 == 0 else 3)

    internals.hash_kernels(launch.kernel, *launch.args)  # here, since hashing in threads would race
    args = []
    kinds = internals.parameter_kinds(launch.kernel)
    for value, (is_constant, specialised) in zip(launch.args, kinds, strict=True):
        if not is_constant:
            (value,) = replaced((value,), functools.partial(typical, specialised), RUN_TIME_VALUES)
        args.append(value)
    return Variant(launch.kernel, tuple(args), launch.options)


def variants_of(program: Program, misalignments: Sequence[int] = ()) -> list[Variant]:
    return [variant_of(launch, misalignments) for launch in program.launches]


def compile_all(
    variants: Iterable[Variant], device: torch.device, report: Report | None = None
) -> dict[str, Any]:
    """Return loaded kernels, by key. Threads suffice: the compiler mostly runs outside Python."""
    index = device.index if device.type == "cuda" else -1

    def build(variant: Variant) -> Any:
        with torch.cuda.device(index):
            internals.build_launcher(compiled := variant.compile())
        return compiled

    distinct = {variant.key: variant for variant in variants}
    with _one_at_a_time, torch.cuda.device(index):
        # A new size seldom needs a new kernel, and starting threads takes longer than a lookup.
        known = _loaded.setdefault(index, weakref.WeakValueDictionary())
        if all((found := {key: known.get(key) for key in distinct}).values()) and not report:
            return found
        threads = Threads(min(len(os.sched_getaffinity(0)), MOST_THREADS))
        try:
            jobs = {key: threads.submit(build, variant) for key, variant in distinct.items()}
            for done, job in enumerate(as_completed(jobs.values()), 1):
                name = job.result().name
                if report:
                    report(done, len(jobs), name)
        finally:
            threads.shutdown(cancel_futures=True)
        for key, job in jobs.items():
            internals.load_kernel(job.result())
            known[key] = job.result()
    return {key: job.result() for key, job in jobs.items()}


class Threads(ThreadPoolExecutor):
    """A server's threads may outlive the script. Python then starts no work, so the caller does."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        try:
            return super().submit(work, *args, **keywords)
        except RuntimeError:
            done: Future[Any] = Future()
        done.set_result(work(*args, **keywords))
        return done
