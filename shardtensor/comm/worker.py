"""A daemon thread for calls that block in gloo, so that their caller can report a stall.

`ThreadPoolExecutor` will not do: Python joins its threads at exit, and so would wait for other
ranks.
"""

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], T]) -> "futures.Future[T]":
        if self._thread is None:
            self._thread = threading.Thread(target=_work, args=(self._jobs,), daemon=True)
            self._thread.start()
        future: futures.Future[T] = futures.Future()
        self._jobs.put((job, future))
        return future

    def stop(self, seconds: float) -> None:
        """Join the thread. If it returned from gloo during shutdown, the process would abort."""
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(seconds)
            self._jobs, self._thread = queue.SimpleQueue(), None


def _work(jobs: "queue.SimpleQueue[Any]") -> None:
    while entry := jobs.get():
        job, future = entry
        try:
            result, finish = job(), future.set_result
        except BaseException as error:
            result, finish = error, future.set_exception
        del entry, job, future  # so that the caller holds the last reference to any buffer
        finish(result)
        del result, finish
