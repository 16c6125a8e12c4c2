"""Rounds: the exchanges of small messages in which ranks meet, read, and compare their queues.

[Note: acting alone]
Under DDP every rank has everything, so scripts log, copy, swap and save on some ranks only. One
invariant makes that safe: a shard is made or changed only when every rank of its mesh has asked for
that. In a forward or backward pass, and in a section such as `init()` or an optimizer's step, they
all do, by contract. Elsewhere an operator is queued, and every round compares the queues. Operators
that all ranks have at the front run on the shards. An operator that another rank lacks runs alone,
on whole tensors. Its result is a private copy, which only this rank sees.

A read needs no other rank's consent, since the shards cannot change without the reader. If all
ranks come for the same read, a round lets them use one collective. Otherwise the reader fetches the
shards from the shard servers, the background threads that each rank runs (`server/`).

Every rank takes part in every round. If a rank's script is busy elsewhere, the waiting ranks summon
its shard server, which takes part in its place. A meeting is a round for which every rank's script
has come.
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
from shardtensor.comm.server.registry import ShardRegistry
from shardtensor.comm.tree import Merge
from shardtensor.comm.verdicts import Entered, Front, Picture, Position, Stance
from shardtensor.errors import RankTimeoutError

Purpose = Callable[[], str]

# Seconds of waiting after which a rank logs a warning.
NOTICE_AFTER = 15.0
# The result of a read for which the other ranks have not come.
ALONE: Any = object()

# Seconds before shard servers are summoned. Ranks that run the same code arrive well within this.
_SUMMON_AFTER = 0.25
# Seconds that a reader waits for absent ranks, for each rank that wants the same read. If many do,
# the absent ones are probably just slow, and must not cause all of those to fetch the model.
_PATIENCE_FOR_EACH = 1.0
# After this many seconds of waiting, operators that take little memory run alone.
IMPATIENT_AFTER = 5.0

_log = logging.getLogger("shardtensor")


class Report(Protocol):
    """A snapshot of this rank's queue, with a key for each operator. See `tensor/report.py`."""

    keys: list[int]
    summary: int

    @property
    def writes(self) -> int: ...
    def affordable(self) -> int: ...
    def run_together(self, count: int, *, is_unanimous: bool) -> None: ...
    def run_alone(self, count: int, *, is_by_the_clock: bool) -> None: ...


class OperatorQueue(Protocol):
    """What rounds and the shard server need from a channel's queue, `tensor/queue.py`."""

    lock: Any

    def report(self) -> Report: ...
    def run_agreed(self, *, have_all_met: bool = False) -> None: ...
    def advance(self) -> None: ...
    def prepare_thread(self) -> None: ...
    def private_copy_state(self) -> int: ...
    def shard_equal_copies(self, *, is_forced: bool) -> None: ...


class _Goal(NamedTuple):
    """What this rank has come to a round for. `topic` is a hash of what it reads."""

    stance: Stance
    topic: int = 0
    merge: Merge | None = None
    # How many queued operators the rank needs, once it has waited `IMPATIENT_AFTER`. Else 0.
    impatient_for: int = 0


class _Outcome(NamedTuple):
    # Whether all ranks came for the same thing with equal queues, so that `value` is valid.
    is_joint: bool
    value: Any
    has_progress: bool = False
    is_alone: bool = False
    readers: int = 1


class Rounds:
    """The rounds of one channel. They run on its worker thread, one after the other."""

    def __init__(self, channel: Any, queue: OperatorQueue, registry: ShardRegistry) -> None:
        self._channel, self._queue, self._registry = channel, queue, registry
        self.started = self.finished = 0
        # This rank's stance in the round that is under way, and whether the script has ended.
        self.stance: Stance | None = None
        self.has_ended = False
        # Whether the last read returned `ALONE`.
        self.was_alone = False
        self._latest: futures.Future[_Outcome] | None = None
        # The counts of the script's own collectives when all ranks were last at the same place.
        self._baseline: dict[str, int] = {}
        # When this rank began to wait for absent ranks, and its counters at its last read alone.
        # While those are unchanged, further reads skip the round.
        self._waiting_since: float | None = None
        self._alone_at: tuple[int, Entered] | None = None
        # Lines of user code at which this rank was last alone. There it summons without a delay.
        self._lone_lines: set[tuple[int, int]] = set()
        # How many operators may run alone while other ranks might yet queue them. It doubles.
        self._most_on_a_guess = 1

    def meet(self, say: Callable[[], Any], merge: Merge, purpose: Purpose) -> Any:
        """Wait for all ranks, and merge the values that `say` returns. The queue is run first."""
        goal = _Goal(Stance.NEEDS_ALL, 0, merge)
        while not (outcome := self._attend(goal, say, purpose, None)).is_joint:
            pass
        self._queue.run_agreed(have_all_met=True)
        return outcome.value

    def read(self, topic: int, say: Callable[[], Any], merge: Merge, purpose: Purpose) -> Any:
        """Like `meet` if all ranks come to read the same `topic`. Otherwise returns `ALONE`."""
        self.was_alone, goal = True, _Goal(Stance.READS, topic, merge)
        if not self._channel.is_usable or (
            self._alone_at is not None and self._alone_at == (self.started, self.entered())
        ):
            return ALONE
        for delay in self._delays():
            outcome = self._attend(goal, say, purpose, delay)
            if outcome.is_joint:
                self._note_line(is_alone=False)
                self.was_alone = False
                return outcome.value
            most = groups.timeout_seconds(self._channel.users_timeout) / 2
            patience = min(_PATIENCE_FOR_EACH * outcome.readers, most)
            if outcome.is_alone or self._waited_for_others() > patience:
                break
        self._alone_at = self.started, self.entered()
        self._note_line(is_alone=True)
        return ALONE

    def settle(self, stance: Stance, needed: Callable[[], int], purpose: Purpose) -> None:
        """Run queued operators, together or alone, until `needed()`, the number left, is 0."""
        channel, start, has_warned = self._channel, time.monotonic(), False
        delays = self._delays()
        while True:
            self._queue.advance()
            if not needed():
                return
            if not channel.is_usable:
                self._queue.report().run_alone(needed(), is_by_the_clock=False)
                continue
            is_impatient = (
                self._waiting_since is not None and self._waited_for_others() > IMPATIENT_AFTER
            )
            goal = _Goal(stance, impatient_for=needed() * is_impatient)
            outcome = self._attend(goal, None, purpose, next(delays))
            if outcome.has_progress:
                self._note_line(is_alone=outcome.is_alone)
                delays, start = self._delays(), time.monotonic()
                continue
            self._waited_for_others()  # starts the clock, unless it is running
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

    def attend_for_script(self, number: int) -> None:
        """For the shard server: take part in the rounds up to `number` that the script has not."""
        while self.started < number:
            if (earlier := self._latest) is not None:
                earlier.exception()
            with self._queue.lock:
                if self.started < number and self._latest is earlier:
                    self._start(_Goal(Stance.ENDED if self.has_ended else Stance.AWAY), None)

    def entered(self) -> Entered:
        """Counts of the script's collectives since `_baseline`, and of other channels' meetings."""
        counts, before = internals.collectives_entered(), self._baseline
        since = ((name, count - before.get(name, 0)) for name, count in counts.items())
        return frozenset([*since, *self._channel.meetings_elsewhere()])

    def collectives(self) -> int:
        """How many collectives the script has entered since `_baseline`, in all groups."""
        return sum(count for group, count in self.entered() if isinstance(group, str))

    def _note_line(self, *, is_alone: bool) -> None:
        if is_alone:
            self._lone_lines.add(_user_line())
        elif self._lone_lines:
            self._lone_lines.discard(_user_line())

    def _waited_for_others(self) -> float:
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since

    def _delays(self) -> Iterator[float]:
        """How long to wait in each round before summoning the shard servers of absent ranks."""
        start = time.monotonic()
        yield 0 if self._waiting_since or _user_line() in self._lone_lines else _SUMMON_AFTER
        while True:
            yield min(0.005 + (time.monotonic() - start) / 4, 1)

    def _attend(
        self, goal: _Goal, say: Callable[[], Any] | None, purpose: Purpose, delay: float | None
    ) -> _Outcome:
        """Take part in one round from the script's thread, and wait for its outcome."""
        own = None
        while own is None:
            earlier = self._latest
            if earlier is not None and not earlier.done():
                self._wait(earlier, purpose, delay)
            if goal.stance is Stance.NEEDS_ALL:
                self._queue.advance()  # not for a read, which `advance` itself may be making
            self._queue.run_agreed()
            value = say() if say else None
            with self._queue.lock:
                if self._latest is earlier:  # a round in between may have made `value` stale
                    own = self._start(goal, value)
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
                self._waited_for_others()
                channel.server.summon(self.started)
            return channel.wait_for(future, purpose)

    def _start(self, goal: _Goal, value: Any) -> "futures.Future[_Outcome]":
        """Submit a round to the worker thread. The caller must hold the queue's lock."""
        channel = self._channel
        self._queue.run_agreed()
        is_present = goal.stance >= Stance.READS
        report = None if goal.stance is Stance.READS else self._queue.report()
        dropped = self._registry.dropped() if is_present and channel.running_pass is None else None
        self.started, self.stance = self.started + 1, goal.stance
        job = functools.partial(self._run, channel.endpoint(), goal, value, report, dropped)
        if channel.is_fake:
            self._latest = futures.Future()
            self._latest.set_result(job())
        else:
            self._latest = channel.worker.submit(job)
        return self._latest

    def _run(
        self,
        endpoint: Any,
        goal: _Goal,
        value: Any,
        report: Report | None,
        dropped: list[int] | None,
    ) -> _Outcome:
        """Run one round on the worker thread. Ranks that agree send only a few hashes."""
        try:
            return self._exchange(endpoint, goal, value, report, dropped)
        except BaseException as error:
            if goal.stance < Stance.READS:  # the script is not waiting for this round
                self._channel.give_up(error)
            raise
        finally:
            self.stance, self.finished = None, self.finished + 1

    def _exchange(
        self,
        endpoint: Any,
        goal: _Goal,
        value: Any,
        report: Report | None,
        dropped: list[int] | None,
    ) -> _Outcome:
        registry = self._registry
        topic = goal.topic * len(Stance) + goal.stance
        own = topic, report.summary if report else 0, _summary(dropped)

        def merge(low: Any, high: Any) -> Any:
            same = tuple(a if a == b else None for a, b in zip(low[0], high[0], strict=True))
            is_alike = goal.merge is not None and same[0] == topic
            return same, low[1] | high[1], goal.merge(low[2], high[2]) if is_alike else None  # type: ignore[misc]

        same, still_held, value = endpoint.combine((own, registry.still_held(), value), merge)
        is_joint = same[0] is not None and same[1] is not None
        if None not in same:
            if report is not None:
                report.run_together(len(report.keys), is_unanimous=True)
            outcome = _Outcome(is_joint, value, has_progress=True)
            freed = None if dropped is None else (frozenset(dropped),) * 2
        else:
            outcome, freed = self._compare_queues(endpoint, goal, report, dropped)
            outcome = outcome._replace(is_joint=is_joint, value=value)
        if freed is not None:
            registry.free(*freed, still_held)
        if is_joint and goal.stance is Stance.NEEDS_ALL:
            self._channel.meetings += 1
        if is_joint and freed is not None:
            self._waiting_since = self._alone_at = None
            self._baseline, self._most_on_a_guess = internals.collectives_entered(), 1
            if goal.stance is Stance.NEEDS_ALL:
                registry.note_meeting(self._channel.meetings)
        return outcome

    def _compare_queues(
        self, endpoint: Any, goal: _Goal, report: Report | None, dropped: list[int] | None
    ) -> tuple[_Outcome, Any]:
        """Exchange the queues' keys, since the hashes differ, and decide what runs where.

        Also returns the numbers of the storages that all ranks have dropped, and that any has.
        """
        if report is None:
            with self._queue.lock:
                report = self._queue.report()
        # A rank in these stances will queue nothing more, so its collectives do not matter.
        is_stuck = goal.stance in (Stance.NEEDS_ALL, Stance.ENDED)
        position = Position(goal.stance, frozenset() if is_stuck else self.entered())
        keys, front = report.keys, None
        affordable = report.affordable() if goal.impatient_for else 0
        if keys and goal.stance > Stance.READS:
            front = Front(position, report.writes, keys[0], 0 < goal.impatient_for <= affordable)

        def merge(low: Any, high: Any) -> Any:
            a, b = low[1], high[1]
            return low[0].merge(high[0]), a and b and (a[0] & b[0], a[1] | b[1])

        own = Picture.of(position, keys, front, goal.topic, self._channel.index)
        names = None if dropped is None else (frozenset(dropped),) * 2
        picture, freed = endpoint.combine((own, names), merge)
        report.run_together(len(picture.common), is_unanimous=False)
        alone = picture.who_goes_alone()
        if front is not None and front in alone:
            most = min(self._most_on_a_guess, affordable or len(keys))
            count = picture.how_many(
                front, keys, max(most, goal.impatient_for * front.is_impatient)
            )
            report.run_alone(count, is_by_the_clock=front.is_impatient)
            self._most_on_a_guess *= 2
        elif picture.common:
            self._most_on_a_guess = 1
        has_progress = bool(picture.common or alone)
        if goal.stance is not Stance.READS:
            return _Outcome(False, None, has_progress, front in alone), freed
        is_alone = picture.must_read_alone(position, goal.topic, has_progress=has_progress)
        return _Outcome(False, None, has_progress, is_alone, picture.readers[goal.topic][0]), freed


def _user_line() -> tuple[int, int]:
    code, instruction = callsite.user_position()
    return id(code), instruction


def _summary(dropped: list[int] | None) -> int:
    return 0 if dropped is None else 1 + (hash(frozenset(dropped)) if dropped else 0)
