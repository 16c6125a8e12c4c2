"""Sections: stretches of code that all ranks must run alike, so operators need not be queued.

These are `init()`, the other functions that all ranks must call, and an optimizer's step. See
[Note: acting alone] in `rounds.py`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar

from shardtensor.comm import callsite


class Section:
    """A section is open from its construction. Inside, operators change the shards at once."""

    # The open sections in which the ranks have met, and which may therefore be writing to shards.
    writing: ClassVar[set["Section"]] = set()

    def __init__(self, optimizer: Any = None, frame: FrameType | None = None) -> None:
        """An optimizer's step passes its `frame`, since torch calls no hook if the step raises."""
        self.optimizer, self._frame = optimizer, frame
        self.thread, self.is_open = threading.get_ident(), True
        # For a step: the channels on which the ranks have already met for that step.
        self.channels: set[Any] = set()
        # The callbacks that `close` runs, as an ordered set.
        self.at_end: dict[Callable[[], None], None] = {}
        self._outer, _thread.section = _thread.section, self

    def __enter__(self) -> "Section":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for callback in self.at_end if self.is_open else ():
            callback()
        self.is_open, self._frame, self.optimizer = False, None, None
        Section.writing.discard(self)
        while _thread.section is not None and not _thread.section.is_open:
            _thread.section = _thread.section._outer

    def abandon(self) -> None:
        """Close a step that an exception has ended, perhaps at a different place on each rank."""
        for channel in self.channels if self.is_open else ():
            channel.is_step_interrupted = True
        self.close()

    def is_running(self) -> bool:
        return (frame := self._frame) is None or callsite.is_running(frame, self.thread)


class _Thread(threading.local):
    section: Section | None = None


_thread = _Thread()
_waiting_threads: list[int] = []


def current() -> Section | None:
    return _thread.section


def note_meeting() -> None:
    """Record that all ranks have met, so this thread's open sections may now write to shards."""
    section = _thread.section
    while section is not None:
        if section.is_open:
            Section.writing.add(section)
        section = section._outer


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for other ranks, during which this thread writes nothing."""
    _waiting_threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _waiting_threads.remove(thread)


def is_step_interrupted() -> bool:
    """Whether an exception has ended a step for which `abandon` has not been called yet."""
    return any(not section.is_running() for section in Section.writing.copy())


def may_be_writing() -> bool:
    """Whether a section may be in the middle of a write, so the shard server must not send."""
    sections = Section.writing.copy()
    return any(s.thread not in _waiting_threads and s.is_running() for s in sections)
