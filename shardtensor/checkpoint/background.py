"""Saves on other threads: waiting for them, and not letting one fail unnoticed."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures

from torch import nn

from shardtensor import internals
from shardtensor.checkpoint.writer import Writer
from shardtensor.comm import leaving

INTACT = "Any earlier checkpoint there is intact."

_log = logging.getLogger("shardtensor")
# The writer of each background save, by the thread that waits for it. That thread also runs the
# callbacks of the save's future.
_writers: "weakref.WeakKeyDictionary[threading.Thread, Writer]" = weakref.WeakKeyDictionary()
_under_way: list[futures.Future[None]] = []
# The error of each model's last save, by `_key`, until the script has got it from the future.
_unnoticed: dict[int, str] = {}


class _Outcome(futures.Future[None]):
    """A future that knows whether the script has been given its error."""

    def __init__(self, model: int) -> None:
        super().__init__()
        self.model, self.failure = model, ""

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        # Asking from a done-callback does not count, since what a callback raises is only logged.
        if (
            threading.current_thread() not in _writers
            and _unnoticed.get(self.model) is self.failure
        ):
            del _unnoticed[self.model]
        return error


def start(
    save: Callable[[], None], writer: Writer, stages: Sequence[nn.Module]
) -> futures.Future[None]:
    future = _Outcome(_key(stages))
    future.set_running_or_notify_cancel()

    def finish() -> None:
        try:
            save()
            _unnoticed.pop(future.model, None)
            future.set_result(None)
        except Exception as error:
            _log.error("A background save has failed. %s", error)  # the script may never ask
            future.failure = _unnoticed[future.model] = str(error)
            future.set_exception(error)

    _wait_at_exit()
    _under_way.append(future)
    thread = threading.Thread(target=finish, name="shardtensor save", daemon=True)
    _writers[thread] = writer
    thread.start()
    return future


def wait() -> None:
    futures.wait(_under_way)
    _under_way.clear()


def note_saved(stages: Sequence[nn.Module]) -> None:
    """Forget an earlier failure to save this model, since it now has a newer checkpoint."""
    _unnoticed.pop(_key(stages), None)


def _key(stages: Sequence[nn.Module]) -> int:
    """Identifies a model by its first parameter, so that a wrapper around it has the same key."""
    return id(next((p for stage in stages for p in stage.parameters()), None))


@functools.cache
def _wait_at_exit() -> None:
    internals.before_threads_end(_finish_or_abandon)
    # A DataLoader's worker must not inherit the failure.
    os.register_at_fork(after_in_child=_unnoticed.clear)


def _finish_or_abandon() -> None:
    seconds = leaving.GRACE_SECONDS if leaving.has_crashed() else None
    for thread, writer in list(_writers.items()):
        thread.join(seconds)
        if thread.is_alive():
            writer.abandon()
            _log.error("This rank has crashed, and abandons its background save. %s", INTACT)
    for failure in _unnoticed.values():
        _log.error("The exit code is 1, because the last save has failed. %s", failure)
    if _unnoticed:
        leaving.fail_at_exit()
