"""A pool of threads that still takes work after the main thread has ended."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Threads(ThreadPoolExecutor):
    """A server's threads may outlive the script. Python then starts no work, so the caller does."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        try:
            return super().submit(work, *args, **keywords)
        except RuntimeError:
            done: Future[Any] = Future()
        done.set_result(work(*args, **keywords))
        return done
