"""Telling whether a signal handler is running.

Python calls a handler between any two instructions of the main thread, so it may run in the middle
of a forward, a backward, a step or a collective. The handler must not take part in any of those.
"""

import functools
import inspect
import signal
import sys
from types import CodeType, FrameType
from typing import Any

# The signals that schedulers and users send to a job. Windows lacks some.
_NAMES = "SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM"
_WATCHED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

# The code of every handler seen so far. None is removed: a handler may uninstall itself as it runs.
_handlers: dict[int, CodeType] = {}


def look_for_handlers() -> None:
    for number in _WATCHED:
        handler: Any = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            function = handler if inspect.isroutine(handler) else handler.__call__
            if (code := getattr(function, "__code__", None)) is not None:
                _handlers[id(code)] = code


def in_handler(frame: FrameType | None = None) -> bool:
    """Whether a signal has interrupted this thread, or the one whose innermost frame is given."""
    frame = (frame or sys._getframe(1)) if _handlers else None
    while frame is not None:
        if id(frame.f_code) in _handlers and _was_given_a_frame(frame):
            return True
        frame = frame.f_back
    return False


def _was_given_a_frame(call: FrameType) -> bool:
    """Whether a handler got a frame argument, as it does from a signal and not from a plain call.

    An argument that the handler has deleted is assumed to have been the frame.
    """
    names, rest, _, values = inspect.getargvalues(call)
    given = [*(values.get(name, call) for name in names), *values.get(rest or "", ())]
    return any(isinstance(value, FrameType) for value in given)
