"""The rounds of messages in which a channel's ranks meet, read, and compare their queues.

[Note: acting alone]
Under DDP every rank has everything, so scripts log, copy, swap and save on some ranks only. One
invariant makes that safe: a shard is made or changed only when every rank of its mesh has asked
for that. In a section or a pass they all do, by contract. Elsewhere an operator is queued, and
every round compares the queues. What all ranks have at the front runs on the shards. What another
rank lacks runs alone, and gives this rank a private copy.

A read needs nobody's consent, since the shards cannot change without the reader. A round only makes
it one collective, if all ranks have come for it. Otherwise the shard servers send the parts.

Every rank takes part in every round. If its script is elsewhere, the ranks that wait summon its
shard server, which speaks for it.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, Protocol

from shardtensor import internals
from shardtensor.comm import callsite, groups, sections
from shardtensor.comm.server.shelf import Shelf
from shardtensor.comm.tree import Merge
from shardtensor.comm.verdicts import Entered, Front, Picture, Position, Stance
from shardtensor.errors import RankTimeoutError

Purpose = Callable[[], str]

NOTICE_AFTER = 15.0
# What a reader gets if the other ranks have not joined it.
ALONE: Any = object()

# Ranks that do the same arrive well within this, and then no server is woken.
_SUMMON_AFTER = 0.25
# How long a reader waits for ranks that are elsewhere, for each that reads with it. Many readers
# most likely have a slow rank among them, and must not all fetch the model because of that.
_PATIENCE_FOR_EACH = 1.0
# After this long, operators that take little memory run alone.
IMPATIENT_AFTER = 5.0

_log = logging.getLogger("shardtensor")


class Report(Protocol):
    """A queue as it was when a round began. `tensor/report.py` has the details."""

    keys: list[int]
    summary: int

    @property
    def writes(self) -> int: ...
    def affordable(self) -> int: ...
    def run_together(self, count: int, *, is_unanimous: bool) -> None: ...
    def run_alone(self, count: int, *, is_by_the_clock: bool) -> None: ...


class Party(Protocol):
    """What the rounds and the shard server ask of a channel's queue, which is in `tensor/`."""

    lock: Any

    def report(self) -> Report: ...
    def run_agreed(self, *, is_in_step: bool = False) -> None: ...
    def advance(self) -> None: ...
    def prepare_thread(self) -> None: ...
    def privacy(self) -> int: ...
    def reunite(self, *, is_forced: bool) -> None: ...


class _Want(NamedTuple):
    stance: Stance
    topic: int = 0
    merge: Merge | None = None
    # For a rank that has waited long: how many of its operators it needs.
    impatient_for: int = 0


class _Outcome(NamedTuple):
    is_joint: bool
    value: Any
    has_progress: bool = False
    is_alone: bool = False
    readers: int = 1


class Rounds:
    """One for each channel. They run on its worker thread, one after the other."""

    def __init__(self, channel: Any, party: Party, shelf: Shelf) -> None:
        self._channel, self._party, self._shelf = channel, party, shelf
        self.started = self.finished = 0
        # The stance of the round that is under way, and whether the script has ended.
        self.stance: Stance | None = None
        self.has_ended = False
        # Whether the last read was alone.
        self.was_alone = False
        self._open: futures.Future[_Outcome] | None = None
        # The script's collectives when all ranks were last in one place.
        self._baseline: dict[str, int] = {}
        # Since when the others have been missed, and the state of things at the last lone read.
        self._missed_since: float | None = None
        self._alone_at: tuple[int, Entered] | None = None
        # The lines at which this rank was last alone, and so need not wait before it summons.
        self._lone_lines: set[tuple[int, int]] = set()
        self._most_in_doubt = 1

    def meet(self, say: Callable[[], Any], merge: Merge, purpose: Purpose) -> Any:
        """Wait for all ranks, and merge what they `say`. The queue has run by then."""
        want = _Want(Stance.NEEDS_ALL, 0, merge)
        while not (outcome := self._attend(want, say, purpose, None)).is_joint:
            pass
        self._party.run_agreed(is_in_step=True)
        return outcome.value

    def read(self, topic: int, say: Callable[[], Any], merge: Merge, purpose: Purpose) -> Any:
        """The same for ranks that read one `topic`, or `ALONE`."""
        self.was_alone, want = True, _Want(Stance.READS, topic, merge)
        if not self._channel.is_usable or (
            self._alone_at is not None and self._alone_at == (self.started, self.entered())
        ):
            return ALONE
        for delay in self._delays():
            outcome = self._attend(want, say, purpose, delay)
            if outcome.is_joint:
                self._note_line(is_alone=False)
                self.was_alone = False
                return outcome.value
            most = groups.timeout_seconds(self._channel.users_timeout) / 2
            patience = min(_PATIENCE_FOR_EACH * outcome.readers, most)
            if outcome.is_alone or self._missed_for() > patience:
                break
        self._alone_at = self.started, self.entered()
        self._note_line(is_alone=True)
        return ALONE

    def settle(self, stance: Stance, needed: Callable[[], int], purpose: Purpose) -> None:
        """Return when the queue has run as far as it is `needed`, together or alone."""
        channel, start, has_warned = self._channel, time.monotonic(), False
        delays = self._delays()
        while True:
            self._party.advance()
            if not needed():
                return
            if not channel.is_usable:
                self._party.report().run_alone(needed(), is_by_the_clock=False)
                continue
            is_impatient = self._missed_since is not None and self._missed_for() > IMPATIENT_AFTER
            want = _Want(stance, impatient_for=needed() * is_impatient)
            outcome = self._attend(want, None, purpose, next(delays))
            if outcome.has_progress:
                self._note_line(is_alone=outcome.is_alone)
                delays, start = self._delays(), time.monotonic()
                continue
            self._missed_for()  # from now on, if not before
            waited, limit = time.monotonic() - start, groups.timeout_seconds(channel.users_timeout)
            if waited > limit or (waited > NOTICE_AFTER and not has_warned):
                report = (
                    f"Rank {channel.ranks[channel.index]} has waited {waited:.0f} s to {purpose()}"
                    f"\n  at {callsite.user_site()}\nIt cannot tell yet whether the other ranks "
                    "are going to do the same, and doing it alone would take much memory. If they "
                    "are not, have them wait in torch.distributed.barrier(). They have "
                    f"{limit:g} s in all; {groups.TIMEOUT_VARIABLE} sets that."
                )
                if waited > limit:
                    raise RankTimeoutError(report)
                _log.warning(report)
                has_warned = True

    def stand_in(self, number: int) -> None:
        """For the shard server: take part in a round, unless the script does."""
        while self.started < number:
            if (earlier := self._open) is not None:
                earlier.exception()
            with self._party.lock:
                if self.started < number and self._open is earlier:
                    self._start(_Want(Stance.ENDED if self.has_ended else Stance.AWAY), None)

    def entered(self) -> Entered:
        """The script's collectives since the ranks were in one place, and our other meetings."""
        counts, before = internals.collectives_entered(), self._baseline
        since = ((name, count - before.get(name, 0)) for name, count in counts.items())
        return frozenset([*since, *self._channel.meetings_elsewhere()])

    def collectives(self) -> int:
        """The script's collectives since the ranks were in one place, in all groups."""
        return sum(count for group, count in self.entered() if isinstance(group, str))

    def _note_line(self, *, is_alone: bool) -> None:
        if is_alone:
            self._lone_lines.add(_line())
        elif self._lone_lines:
            self._lone_lines.discard(_line())

    def _missed_for(self) -> float:
        self._missed_since = self._missed_since or time.monotonic()
        return time.monotonic() - self._missed_since

    def _delays(self) -> Iterator[float]:
        """How long to wait in each round before summoning the servers of those who are away."""
        start = time.monotonic()
        yield 0 if self._missed_since or _line() in self._lone_lines else _SUMMON_AFTER
        while True:
            yield min(0.005 + (time.monotonic() - start) / 4, 1)

    def _attend(
        self, want: _Want, say: Callable[[], Any] | None, purpose: Purpose, delay: float | None
    ) -> _Outcome:
        """One round with the script in it. A read may be one of an operator that runs alone."""
        own = None
        while own is None:
            earlier = self._open
            if earlier is not None and not earlier.done():
                self._wait(earlier, purpose, delay)
            if want.stance is Stance.NEEDS_ALL:
                self._party.advance()
            self._party.run_agreed()
            value = say() if say else None
            with self._party.lock:
                if self._open is earlier:  # or else a round in between may have outdated the value
                    own = self._start(want, value)
        return self._wait(own, purpose, delay)

    def _wait(
        self, future: "futures.Future[_Outcome]", purpose: Purpose, delay: float | None
    ) -> _Outcome:
        channel = self._channel
        if channel.is_fake:
            return future.result()
        with channel.reporting_failures(purpose):
            if delay is not None:
                with sections.waiting(), contextlib.suppress(futures.TimeoutError):
                    return future.result(delay)
                self._missed_for()
                channel.server.summon(self.started)
            return channel.wait_for(future, purpose)

    def _start(self, want: _Want, value: Any) -> "futures.Future[_Outcome]":
        """Call this with the queue's lock."""
        channel = self._channel
        self._party.run_agreed()
        is_present = want.stance >= Stance.READS
        report = None if want.stance is Stance.READS else self._party.report()
        dropped = self._shelf.dropped() if is_present and channel.running_pass is None else None
        self.started, self.stance = self.started + 1, want.stance
        job = functools.partial(self._hold, channel.line(), want, value, report, dropped)
        if channel.is_fake:
            self._open = futures.Future()
            self._open.set_result(job())
        else:
            self._open = channel.worker.submit(job)
        return self._open

    def _hold(
        self, line: Any, want: _Want, value: Any, report: Report | None, dropped: list[int] | None
    ) -> _Outcome:
        """On the worker thread. Ranks that agree send a few hashes, and nothing more."""
        try:
            return self._talk(line, want, value, report, dropped)
        except BaseException as error:
            if want.stance < Stance.READS:  # no script is there to hear of it
                self._channel.give_up(error)
            raise
        finally:
            self.stance, self.finished = None, self.finished + 1

    def _talk(
        self, line: Any, want: _Want, value: Any, report: Report | None, dropped: list[int] | None
    ) -> _Outcome:
        shelf = self._shelf
        topic = want.topic * len(Stance) + want.stance
        own = topic, report.summary if report else 0, _summary(dropped)

        def merge(low: Any, high: Any) -> Any:
            same = tuple(a if a == b else None for a, b in zip(low[0], high[0], strict=True))
            is_alike = want.merge is not None and same[0] == topic
            return same, low[1] | high[1], want.merge(low[2], high[2]) if is_alike else None  # type: ignore[misc]

        same, still_held, value = line.talk((own, shelf.still_held(), value), merge)
        is_joint = same[0] is not None and same[1] is not None
        if None not in same:
            if report is not None:
                report.run_together(len(report.keys), is_unanimous=True)
            outcome = _Outcome(is_joint, value, has_progress=True)
            freed = None if dropped is None else (frozenset(dropped),) * 2
        else:
            outcome, freed = self._negotiate(line, want, report, dropped)
            outcome = outcome._replace(is_joint=is_joint, value=value)
        if freed is not None:
            shelf.free(*freed, still_held)
        if is_joint and want.stance is Stance.NEEDS_ALL:
            self._channel.meetings += 1
        if is_joint and freed is not None:
            self._missed_since = self._alone_at = None
            self._baseline, self._most_in_doubt = internals.collectives_entered(), 1
            if want.stance is Stance.NEEDS_ALL:
                shelf.note_meeting(self._channel.meetings)
        return outcome

    def _negotiate(
        self, line: Any, want: _Want, report: Report | None, dropped: list[int] | None
    ) -> tuple[_Outcome, Any]:
        """Compare the queues themselves. Also returns what all ranks have dropped, and what any."""
        if report is None:
            with self._party.lock:
                report = self._party.report()
        is_stuck = want.stance in (Stance.NEEDS_ALL, Stance.ENDED)  # whatever else it has entered
        position = Position(want.stance, frozenset() if is_stuck else self.entered())
        keys, front = report.keys, None
        affordable = report.affordable() if want.impatient_for else 0
        if keys and want.stance > Stance.READS:
            front = Front(position, report.writes, keys[0], 0 < want.impatient_for <= affordable)

        def merge(low: Any, high: Any) -> Any:
            a, b = low[1], high[1]
            return low[0].merge(high[0]), a and b and (a[0] & b[0], a[1] | b[1])

        own = Picture.of(position, keys, front, want.topic, self._channel.index)
        names = None if dropped is None else (frozenset(dropped),) * 2
        picture, freed = line.talk((own, names), merge)
        report.run_together(len(picture.common), is_unanimous=False)
        alone = picture.who_goes_alone()
        if front is not None and front in alone:
            most = min(self._most_in_doubt, affordable or len(keys))
            count = picture.how_many(
                front, keys, max(most, want.impatient_for * front.is_impatient)
            )
            report.run_alone(count, is_by_the_clock=front.is_impatient)
            self._most_in_doubt *= 2
        elif picture.common:
            self._most_in_doubt = 1
        has_progress = bool(picture.common or alone)
        if want.stance is not Stance.READS:
            return _Outcome(False, None, has_progress, front in alone), freed
        is_alone = picture.must_read_alone(position, want.topic, has_progress=has_progress)
        return _Outcome(False, None, has_progress, is_alone, picture.readers[want.topic][0]), freed


def _line() -> tuple[int, int]:
    code, instruction = callsite.user_position()
    return id(code), instruction


def _summary(dropped: list[int] | None) -> int:
    return 0 if dropped is None else 1 + (hash(frozenset(dropped)) if dropped else 0)
