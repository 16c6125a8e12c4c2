"""A rank's meetings for reading, which it may leave. See [Note: reading alone]."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist

from shardtensor.comm import callsite, groups, leaving
from shardtensor.comm.deputy import Deputy
from shardtensor.comm.messages import Line, Slip
from shardtensor.comm.tree import Merge
from shardtensor.errors import RankLostError, RankTimeoutError

T = TypeVar("T")
Purpose = Callable[[], str]

NOTICE_AFTER = 15.0
# How long a reader waits for the others: a second for each that reads with it, up to this. Many
# readers most likely have a slow rank among them, and deputies would serve them slowly.
_PATIENCE_FOR_EACH, _MOST_PATIENCE = 1.0, 60.0
# A reader may leave its meeting open for as long as it likes.
_FOREVER = timedelta(days=24)

# Orders the making of storages and the meetings of this process.
serials = itertools.count()
_log = logging.getLogger("shardtensor")


class Reader:
    """One for each channel."""

    # Those that keep old parts for slower ranks, and the threads that wait for other ranks.
    with_kept: ClassVar[set["Reader"]] = set()
    waiting_threads: ClassVar[set[int]] = set()

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self.deputy: Deputy | None = None
        # Whether the last read was alone.
        self.was_alone = False
        # How many meetings have had a reader in them: the same number on every rank.
        self.rounds = 0
        # Until all ranks next meet: storages with their old parts, and those read since a write.
        self.kept: dict[Any, list[Any]] = {}
        self.unwritten: set[Any] = set()
        # Likewise the buffers with which the first rank has begun a forward alone.
        self.buffers: dict[int, Any] = {}
        self.serial_at_meeting = 0
        # The meeting that this rank has stopped waiting for.
        self._abandoned: futures.Future[Any] | None = None
        # Whether the others wait for all ranks, and whether one has closed its connections.
        self._is_awaited = self.is_broken = False

    def note_full_meeting(self) -> None:
        self._is_awaited, self._abandoned, self.serial_at_meeting = False, None, next(serials)
        if self.kept or self.buffers:
            self.kept, self.unwritten, self.buffers = {}, set(), {}
            Reader.with_kept.discard(self)

    def close(self) -> None:
        if self.deputy is not None:
            with contextlib.suppress(RuntimeError, OSError):  # the store may have gone
                self.deputy.stop()
        if self._abandoned is not None and not leaving.has_crashed():
            # It fails once another rank has closed. Doing so while we exit would abort the process.
            futures.wait([self._abandoned], leaving.GRACE_SECONDS)
        self.deputy = None
        self.note_full_meeting()

    def meet(self, topic: int, value: T, merge: Merge, purpose: Purpose) -> T | None:
        """`Channel.combine`, or None if the others do not come. See [Note: reading alone]."""
        channel, topic, start = self._channel, topic or 1, time.monotonic()
        with channel.lock:
            self.was_alone = True
            if self.deputy is None:
                self.was_alone = False
                return channel.combine(value, merge, purpose)
            while self._may_meet():
                slip = self._wait_to_read(Slip(topic, topic, False, value), merge, start)
                if slip is not None and slip.topic == topic:
                    self.was_alone = False
                    return slip.value
                self._is_awaited = slip is not None and slip.needs_all
                # Of readers that differ, the last wait: the others may read the same next.
                if slip is None or slip.last_topic != topic:
                    break
        return None

    def ask_deputies(self, parts: Sequence[Any], purpose: Purpose) -> None:
        channel = self._channel
        deputy, limit = self.deputy, groups.timeout_seconds(channel.users_timeout)
        assert deputy is not None
        next_look, has_warned = 1.0, False

        def wait(seconds: float, unanswered: float) -> None:
            nonlocal next_look, has_warned
            if seconds < next_look:
                return
            next_look, rank = seconds + 1, channel.ranks[channel.index]
            is_silent = self.is_broken and unanswered > leaving.GRACE_SECONDS
            if is_silent or any(deputy.has_left(peer) for peer, *_ in parts):
                raise RankLostError(
                    f"Rank {rank} cannot {purpose()}: another rank has exited.\n  at "
                    f"{callsite.user_site()}\nIf that rank crashed, its own log says why. A rank "
                    "stays for readers if its script runs to the end, without sys.exit()."
                )
            report = (
                f"Rank {rank} has waited {seconds:.0f} s to {purpose()}, of which the other ranks "
                f"do not have these values yet\n  at {callsite.user_site()}\nA write must be made "
                "on all ranks."
            )
            if seconds > limit:
                raise RankTimeoutError(report)
            if seconds > NOTICE_AFTER and not has_warned:
                has_warned = True
                _log.warning(report)

        with self.waiting(), channel.reporting_failures(purpose, "ask deputies to"):
            deputy.ask(parts, wait)

    def _may_meet(self) -> bool:
        if self._abandoned is not None and self._abandoned.done():
            slip, self._abandoned = self._abandoned.result(), None
            self._is_awaited = slip is not None and slip.needs_all
        is_open = self._channel.world is dist.group.WORLD and not self.is_broken
        return is_open and self._abandoned is None and not self._is_awaited

    def _wait_to_read(self, own: Slip, merge: Merge, start: float) -> Slip | None:
        """One meeting, or None if this rank or another has not stayed for it."""
        channel = self._channel
        with channel.reporting_failures(lambda: "read"):
            line = Line(channel.message_group, channel.ranks, channel.index, _FOREVER)
        decision = threading.Lock()

        def talk() -> Slip | None:
            try:
                slip = line.talk(own, merge)
                has_stayed = decision.acquire(blocking=False)
                if slip.topic == own.topic:  # all must know whether any has left meanwhile
                    roll = Slip(0, 0, True, has_stayed)
                    return slip if line.talk(roll, min).value else None
                return slip
            except RuntimeError:  # a rank has ended, and its deputy may still be there
                self.is_broken = True
                return None

        self.rounds += 1
        future, patience = channel.submit(talk), _PATIENCE_FOR_EACH
        with self.waiting():
            futures.wait([future], start + patience - time.monotonic())
            if not future.done() and channel.size > 2 and self.deputy is not None:
                patience *= self.deputy.count_in(f"waiting/{self.rounds}/{own.topic}")
                futures.wait([future], start + min(patience, _MOST_PATIENCE) - time.monotonic())
            if future.done() or not decision.acquire(blocking=False):
                return future.result()
        self._abandoned = future
        return None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        Reader.waiting_threads.add(thread := threading.get_ident())
        try:
            yield
        finally:
            Reader.waiting_threads.discard(thread)
