"""The state of one run of autograd's engine, which is cleaned up when the run ends or fails."""

import threading
import time
from collections.abc import Callable, Container
from typing import Any, ClassVar

from shardtensor import internals

_MOST_SECONDS_TO_DROP = 1.0


class Backward:
    # The runs under way, by torch's id for them. One may be nested in another.
    running: ClassVar[dict[int, "Backward"]] = {}

    def __init__(self) -> None:
        self.id = internals.backward_id()
        # The `CallPhase` of each module call that this backward is inside, outermost first.
        self.phases: dict[Any, Any] = {}
        # The gathered memory of the last recomputed unit, whose backward comes next.
        self.recomputed: Any = None
        # Called in order when this backward has succeeded.
        self.afterwards: list[Callable[[], None]] = []
        # The versions that storages had before this backward wrote to them.
        self.versions: dict[Any, int] = {}
        self._ending_thread: int | None = None
        Backward.running[self.id] = self
        internals.after_backward(_Ending(self))

    @staticmethod
    def current() -> "Backward":
        return Backward.running.get(internals.backward_id()) or Backward()

    @staticmethod
    def outermost() -> "Backward":
        current = Backward.current()
        return next(iter(Backward.running.values()), current)

    @staticmethod
    def settle() -> None:
        """Wait for a failed backward, which a device's thread drops just after the user's error."""
        if Backward.running and not internals.in_backward():
            # The wait is bounded, since the backward may be a live one of another thread.
            deadline = time.monotonic() + _MOST_SECONDS_TO_DROP
            thread = threading.get_ident()
            while time.monotonic() < deadline and any(
                backward._ending_thread != thread for backward in list(Backward.running.values())
            ):
                time.sleep(0.001)

    def is_running(self) -> bool:
        Backward.settle()
        return self.id in Backward.running

    def leave_calls(self, but: Container[Any] = ()) -> None:
        """End phases from the innermost outwards up to a call in `but`, even if one raises."""
        if self.phases and next(reversed(self.phases)) not in but:
            try:
                self.phases.popitem()[1].end()
            finally:
                self.leave_calls(but)

    def end(self, *, has_failed: bool) -> None:
        try:
            self.recomputed, self._ending_thread = None, threading.get_ident()
            self.leave_calls()
            while self.afterwards and not has_failed:
                self.afterwards.pop(0)()
        finally:
            self.afterwards = []
            Backward.running.pop(self.id, None)


class _Ending:
    """Detects failure: only autograd's engine holds this, and then drops it without calling it."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def __call__(self) -> None:
        self._backward.end(has_failed=False)

    def __del__(self) -> None:
        self._backward.end(has_failed=True)
