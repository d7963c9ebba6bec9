"""Running something under a given set of torch's global flags, and leaving no trace of it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")
CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


def _attach_to_gpu() -> None:
    """Give a new thread the CUDA context that cuFFT expects, by making a CUDA call."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Flags:
    benchmark: bool = False
    deterministic: bool = False
    tf32: bool = False
    own_thread: bool = True

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` under these flags, with cuDNN plans of its own.

        torch caches a plan for each shape without noting whether a search or a heuristic chose it,
        so the first caller would choose for all. The cache belongs to the thread: take a new one.
        """
        if not self.own_thread:
            with self._applied():
                return work()
        with self._applied(), ThreadPoolExecutor(1, initializer=_attach_to_gpu) as thread:
            return thread.submit(work).result()

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            cudnn = torch.backends.cudnn
            for name in ("benchmark", "deterministic"):
                restore.callback(setattr, cudnn, name, getattr(cudnn, name))
                setattr(cudnn, name, getattr(self, name))

            restore.enter_context(tf32_allowed(in_cudnn=self.tf32, in_matmul=self.tf32))

            restore.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(self.deterministic)
            # Where torch falls back on cuBLAS, deterministic mode can refuse to run without this.
            if self.deterministic and CUBLAS_VARIABLE not in os.environ:
                restore.callback(os.environ.pop, CUBLAS_VARIABLE)
                os.environ[CUBLAS_VARIABLE] = ":4096:8"
            yield


BACKENDS: Any = torch.backends


@contextlib.contextmanager
def tf32_allowed(in_cudnn: bool, in_matmul: bool | None = None) -> Iterator[None]:
    """Allow or forbid TF32 through torch's old and new flags. None leaves GEMMs as they are."""
    new = dict.fromkeys([BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn], in_cudnn)
    if in_matmul is not None:
        new |= dict.fromkeys([BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul], in_matmul)
    with contextlib.ExitStack() as restore:
        for flags in new:
            restore.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with contextlib.suppress(RuntimeError):
            restore.callback(setattr, BACKENDS.cudnn, "allow_tf32", BACKENDS.cudnn.allow_tf32)
            BACKENDS.cudnn.allow_tf32 = in_cudnn
        if in_matmul is not None:
            with contextlib.suppress(RuntimeError):
                before = torch.get_float32_matmul_precision()
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("high" if in_matmul else "highest")
        for flags, allow in new.items():
            flags.fp32_precision = "tf32" if allow else "ieee"
        yield
