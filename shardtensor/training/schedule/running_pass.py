"""Keeping the ranks' collectives in one order while each takes its own path through the model.

[Note: the schedule]
A *pass* is one forward or backward of a model. A *transfer* is the all-gather or the gradient
reduction of a *unit*, one module's weights. At a *meeting* the ranks exchange a few bytes and
compare them, including *digests* (hashes) of their writes: see [Note: agreement] in
`comm/agreement.py`.

Collectives pair up by their order, but one rank may have an image to encode and another none.
Meeting at every unit would find that out, but would cost a round trip through all hosts each time.
So the ranks meet when a pass begins, and agree on a list of transfers, the `CollectiveOrder`. Each
rank issues all of it: one that skips a unit still sends its shard, and zeros for its gradient. A
rank that needs a transfer that the rest of the list lacks finishes the list, and asks at the
meeting that ends it. Meetings repeat until all ranks are done, and the list learns from them.

A listed transfer is valid only while its storages are as they were at the last meeting. After a
write, the rank asks for the transfer again, and gets it once all ranks have made that write.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, Protocol

from shardtensor.comm.agreement import DIVERGENCE_REMEDY, Difference, agree
from shardtensor.comm.channel import Channel
from shardtensor.errors import DivergenceError, MismatchError, ShardError
from shardtensor.training.schedule import registry, turns
from shardtensor.training.schedule.collective_order import MEETING, CollectiveOrder, Key
from shardtensor.training.schedule.registry import Schedule, ScheduledUnit
from shardtensor.training.schedule.reports import Report, Status, first_two, same
from shardtensor.training.schedule.streams import PassStreams
from shardtensor.training.schedule.turns import Need, Turn

_MOST_BACKWARDS_TOLD_APART = 4
# Takes the place of an entry that has been removed from the list for this pass.
_REMOVED: Key = (0, -2)


class Started(Protocol):
    def advance(self) -> bool:
        """Wait for the collective that is under way, and start any next one. True when done."""


class Transfer(Protocol):
    key: Key
    action: str
    # A gather may be prefetched, and is waited for when it is needed. A reduction is neither.
    is_gather: bool
    # The position of its unit in the model.
    position: int

    def refresh(self) -> int | None:
        """Fix what `start` will send. Returns a digest that ranks must share to run it together.

        Returns None if `start` would raise.
        """

    def is_current(self) -> bool:
        """Whether nothing that it depends on has changed since `refresh`."""

    def start(self, during: "Pass") -> Any:
        """A gather returns one `Started`, and a reduction a list of them."""

    def budget_status(self) -> tuple[bool, bool]:
        """Whether `keep_gathered` covers the unit, and whether its values are here already."""

    def agree(self, channel: Channel) -> None:
        """Meet about just this transfer, which raises the error that explains a difference."""

    def in_backward(self) -> Sequence[Key]:
        """The transfers that backward is likely to need, if forward has needed this one."""

    def conclude(self, channel: Channel, notes: frozenset[Any]) -> Callable[[], None] | None:
        """Act on all ranks' `Pass.note`s.

        May return a function to call after all transfers have.
        """

    def abandon(self) -> None:
        """Called if the pass fails after this rank has made a note for the transfer."""


class Waiting(Protocol):
    """A reduction that holds gradients and has not been sent yet."""

    @property
    def may_get_more(self) -> bool: ...
    def send(self, during: "Pass") -> None: ...


class Pass:
    """One forward or backward pass on a channel. See [Note: the schedule]."""

    def __init__(
        self, channel: Channel, need: Need, name: str, is_alive: Callable[[], bool]
    ) -> None:
        self.channel, self.name, self.is_alive, self._need = channel, name, is_alive, need
        self.is_backward = need.kind in turns.BACKWARDS.values()
        self.schedule, self.streams = Schedule.of(channel), PassStreams()
        # Called before the last meeting.
        self.before_end: list[Callable[[], None]] = []
        # The units that have been unsharded in this pass.
        self.units: set[ScheduledUnit] = set()
        self._backwards_inside = 0
        self._is_meeting = False
        self._reset()

    @staticmethod
    def running_on(channel: Channel) -> "Pass | None":
        if isinstance(current := channel.running_pass, Pass) and not current.is_alive():
            current.end(has_failed=True)
        return current if isinstance(current := channel.running_pass, Pass) else None

    def _reset(self) -> None:
        self.is_over = self.has_failed = False
        # The reductions that wait for backward to leave their units.
        self.waiting: dict[Waiting, None] = {}
        self._order = CollectiveOrder(())
        # The key at each position: those of the list, and then those that ranks have asked for.
        self._keys: list[Key] = []
        # The positions still to be run, in order: all of them, and those of each key.
        self._ahead: collections.deque[int] = collections.deque()
        self._ahead_of: dict[Key, collections.deque[int]] = {}
        self._transfers: dict[Key, Transfer] = {}
        # The keys that were removed because the ranks differ on them.
        self._disputed: set[Key] = set()
        self._prefetched: dict[int, Started] = {}
        self._in_flight: list[Started] = []
        self._path: list[Key] = []
        # Bit sets of positions. See `Report`.
        self._wanted = self._changed = 0
        self._notes: set[tuple[Key, Any]] = set()
        # Whether a transfer was added on request, and whether autograd records on any rank.
        self._has_added_transfer = self._is_recorded = False

    def begin(
        self,
        order: CollectiveOrder,
        *,
        is_recorded: bool = False,
        facts: Any = 0,
        is_read: bool = False,
        differences: Callable[[], list[Difference]] | None = None,
    ) -> Turn | None:
        """Meet, and agree on the list. The pass begins only if all ranks want it: see `turns.py`.

        The turn's value is then the set of the ranks' `facts`: one, or two if they differ.
        """
        self._order, self._keys = order, list(order.keys)
        self._ahead.extend(range(len(self._keys)))
        for at, key in enumerate(self._keys):
            self._ahead_of.setdefault(key, collections.deque()).append(at)
        digests: dict[Key, int] = {}
        queue: Any = self.channel.queue
        has_jobs = False

        def say() -> Any:
            nonlocal digests, has_jobs
            digests, has_jobs = self._refresh(order.keys), queue.writes_weights()
            state = hash(tuple(digests.items()))
            return state, is_recorded, frozenset([facts]), self._already_gathered(digests)

        def merge(low: Any, high: Any) -> Any:
            state, all_facts = same(low[0], high[0]), first_two(low[2] | high[2])
            return state, low[1] or high[1], all_facts, low[3] & high[3]

        channel, action = self.channel, f"run {self.name}"
        turn = turns.meet(
            channel, self._need, action, say, merge, is_read=is_read, differences=differences
        )
        if turn is None or not turn.is_unanimous:
            return turn
        if has_jobs:  # queued writes to weights ran at the meeting, alike on all ranks
            self._refresh(order.keys)
        state, self._is_recorded, all_facts, needless = turn.value
        if needless:
            self._skip(needless)
        self._remove_disputed(self._keys, digests if state is not None else self._shared(digests))
        channel.running_pass = self
        return turn._replace(value=all_facts)

    def transfer(self, key: Key) -> Any:
        """This pass's object for a transfer. None if this rank lacks the unit."""
        if key not in self._transfers and (unit := registry.units.get(key[0])) is not None:
            self._transfers[key] = unit.transfer(key[1])
        return self._transfers.get(key)

    def has_ahead(self, key: Key) -> bool:
        return bool(self._ahead_of.get(key))

    def need(self, key: Key) -> Any:
        """Run the list up to a transfer, or ask for it. A gather has arrived when this returns."""
        transfer = self.transfer(key)
        with self.channel.lock, self._failing_together(), self.streams.at_home():
            is_stale = key in self._ahead_of and not transfer.is_current()
            self._path += [MEETING, key] if is_stale else [key]
            while True:
                if not is_stale and (at := self._next_place(key)) is not None:
                    started = self._run_through(at)
                    if transfer.is_current():
                        self._wanted |= 1 << at
                        return started
                self._run_to_meeting(is_wanted=is_stale)
                is_listed = self.has_ahead(key)
                self._meet(Status(goes_on=True) if is_listed else Status(frozenset([key])))
                is_stale = False

    def send_waiting(self, *, is_last: bool = False) -> None:
        """Average the gradients of the units that backward has left."""
        for reduce in list(self.waiting):
            if not self.is_over and (is_last or not reduce.may_get_more):
                del self.waiting[reduce]
                reduce.send(self)

    def note(self, key: Key, fact: Hashable) -> None:
        """Tell all ranks something at the end of the pass. A fact is made of integers."""
        self.transfer(key)
        self._notes.add((key, fact))

    def end(self, *, has_failed: bool = False) -> None:
        """Go on issuing the transfers that other ranks need, until all ranks are done."""
        self.is_alive, self.has_failed = lambda: True, has_failed
        try:
            while self.before_end:
                self.before_end.pop()()
            if not (has_failed and self.is_backward):
                self.send_waiting(is_last=True)
        finally:
            if not self.is_over:
                with self.channel.lock, self._failing_together(), self.streams.at_home():
                    report = self._last_meeting(has_failed)
                self._conclude(report, has_failed)

    def settle_backward(self) -> None:
        """End and restart this forward pass after a backward in it, so an optimizer can step."""
        if self.is_over:
            return
        is_alive, before_end = self.is_alive, self.before_end
        in_use = {unit for unit in self.units if unit.unsharded is not None}
        self.units, self.before_end = self.units - in_use, []
        self.end()
        self._reset()
        self.is_alive, self.before_end, self.units = is_alive, before_end, in_use
        self._backwards_inside = min(self._backwards_inside + 1, _MOST_BACKWARDS_TOLD_APART)
        order = self.schedule.peek(kind := (self._need.number, self._backwards_inside), list)
        self.schedule.remember(kind, order)
        if (turn := self.begin(order)) is None or not turn.is_unanimous:
            raise MismatchError(f"Only some ranks have run a backward inside the {self.name}.")

    def _last_meeting(self, has_failed: bool) -> Report:
        while True:
            self._run_to_meeting(is_wanted=False)
            path, notes = tuple(self._path), frozenset(self._notes)
            own = Report(
                path, frozenset([hash(path)]), self._wanted, self._changed, notes, has_failed
            )
            status = self._meet(Status(reports=frozenset([hash(own)])))
            if status is not None:
                break
        if status.interrupts:
            self._agree(f"finish {self.name}")  # raises: other ranks are at another meeting
        report = own
        if len(status.reports) > 1:
            details = own if self._has_added_transfer else own._replace(path=())
            report = self._agree(f"compare their {self.name}", details, Report.merge)
        self._refuse_mixed_values(report)
        return report

    def _conclude(self, report: Report, has_failed: bool) -> None:
        self._close(abandon=report.has_failed and self.is_backward)
        if not report.has_failed:
            path = report.path if self._has_added_transfer else None
            self._order.learn(path, report.wanted, has_branches=len(report.digests) > 1)
        if self._is_recorded:
            keys = (key for key in reversed(self._order.keys) if key not in self._disputed)
            used = map(self._transfers.get, keys)
            self.schedule.expect_backward(
                tuple(key for transfer in used if transfer for key in transfer.in_backward())
            )
        if report.has_failed and self.is_backward:
            if has_failed:
                return
            raise MismatchError(
                "Backward has failed on another rank, so the gradients are incomplete. Its own log "
                "says why. Call zero_grad() on all ranks before the next step."
            )
        facts = collections.defaultdict(set)
        for key, fact in report.notes:
            facts[key].add(fact)
        afterwards = [
            self._transfers[key].conclude(self.channel, frozenset(facts[key]))
            for key in sorted(filter(self.transfer, facts), key=self._priority)
        ]
        for unit in self.units:
            unit.check_resharded()
        for callback in filter(None, afterwards):
            callback()

    def before_meeting(self) -> None:
        """Bring all ranks to one place in the list, for a meeting from outside the schedule."""
        if self._is_meeting or Pass.running_on(self.channel) is not self:
            return
        with self._failing_together(), self.streams.at_home():
            self._path.append(MEETING)
            while True:
                self._run_to_meeting(is_wanted=True)
                if (status := self._meet(Status(interrupts=True))) is not None:
                    break
        if status.reports:  # the caller's meeting is about to raise
            self._close(abandon=True)

    def _meet(self, own: Status) -> Status | None:
        """Returns None if the ranks go on with the list, or else their merged status."""
        status = self._agree(f"go on with {self.name}", own, Status.merge)
        if not (status.requests or status.goes_on):
            self._complete_reductions()
            return status
        keys = [*(self._keys[at] for at in self._until_meeting()), *status.requests]
        digests = self._refresh(keys)
        if self._agree("compare their writes", hash(frozenset(digests.items())), same) is None:
            digests = self._shared(digests)
        self._remove_disputed(keys, digests)
        if servable := status.requests & digests.keys():
            # Serve the earliest request. Ranks that are further on wait, and may share a later one.
            key, at = min(servable, key=self._priority), len(self._keys)
            self._keys.append(key)
            self._ahead.appendleft(at)
            self._ahead_of.setdefault(key, collections.deque()).appendleft(at)
            self._has_added_transfer = True
        elif not status.goes_on:
            self._raise_difference(min(status.requests))
        return None

    def _agree(self, action: str, payload: Any = None, merge: Any = None) -> Any:
        with self._own_meeting():
            return agree(self.channel, action, payload=payload, merge=merge)

    def _refresh(self, keys: Sequence[Key]) -> dict[Key, int]:
        found = filter(None, map(self.transfer, dict.fromkeys(keys)))
        digests = {transfer.key: transfer.refresh() for transfer in found}
        return {key: digest for key, digest in digests.items() if digest is not None}

    def _shared(self, digests: dict[Key, int]) -> dict[Key, int]:
        return self._agree(
            "find the difference", digests, lambda low, high: dict(low.items() & high.items())
        )

    def _remove_disputed(self, keys: Sequence[Key], agreed: dict[Key, int]) -> None:
        """Remove the transfers that the ranks differ on. That is an error only if one is needed."""
        for key in {*keys} - {MEETING, *agreed}:
            if places := self._ahead_of.get(key):
                self._disputed.add(key)
                while places:
                    self._keys[places.pop()] = _REMOVED

    def _already_gathered(self, known: Container[Key]) -> int:
        """A bit for each position whose unit is under `keep_gathered`, and is here by then."""
        bits = 0
        for key, places in self._ahead_of.items():
            is_kept, is_here = (
                self._transfers[key].budget_status() if key in known else (False, False)
            )
            for at in itertools.islice(places, not is_here, None) if is_kept else ():
                bits |= 1 << at
        return bits

    def _skip(self, positions: int) -> None:
        """Skipped entries count as wanted, so that they are still listed after the next write."""
        self._wanted |= positions
        for at, bit in enumerate(f"{positions:b}"[::-1]):
            if bit == "1":
                self._ahead_of[self._keys[at]].remove(at)
                self._keys[at] = _REMOVED

    def _raise_difference(self, key: Key) -> None:
        with self._own_meeting():
            if key in self._transfers:
                self._transfers[key].agree(self.channel)
            else:
                agree(self.channel, "serve a model that this rank has not wrapped")
        raise MismatchError(
            f"The ranks cannot {self._transfers[key].action}: they have wrapped, frozen or cast "
            "its parameters differently. Do the same to the model on every rank."
        )

    def _refuse_mixed_values(self, report: Report) -> None:
        """Raise if a rank sent its shard after a write that a receiving rank had not yet made."""
        if mixed := report.wanted & report.changed:
            key = self._keys[mixed.bit_length() - 1]
            with self._own_meeting():
                self._transfers[key].agree(self.channel)
            raise DivergenceError(
                f"Some ranks came to {self._transfers[key].action} before a write to it, and "
                f"others after. Write before or after {self.name}. {DIVERGENCE_REMEDY}"
            )

    def _priority(self, key: Key) -> tuple[int, ...]:
        position = self._transfers[key].position
        return -position if self.is_backward else position, *key

    def _next_place(self, key: Key) -> int | None:
        """The next position of `key`, unless the ranks meet before they get there."""
        places, meetings = self._ahead_of.get(key), self._ahead_of.get(MEETING)
        if places and (places[0] == self._ahead[0] or not meetings or places[0] < meetings[0]):
            return places[0]
        return None

    def _until_meeting(self) -> Iterator[int]:
        return itertools.takewhile(lambda at: self._keys[at] != MEETING, self._ahead)

    def _run_to_meeting(self, *, is_wanted: bool) -> None:
        while self._ahead and self._keys[self._ahead[0]] != MEETING:
            self._run_next()
        if self._ahead:
            self._wanted |= is_wanted << self._ahead[0]
            self._run_next()

    def _run_through(self, last: int) -> Started | None:
        while self._ahead[0] != last:
            self._run_next()
        return self._run_next()

    def _run_next(self) -> Started | None:
        at = self._ahead.popleft()
        if (key := self._keys[at]) != _REMOVED:
            self._ahead_of[key].popleft()
        if (transfer := self._transfers.get(key)) is None:
            return None
        if not transfer.is_gather:
            self._advance_reductions()
            self._in_flight += self._start(at, transfer)
            return None
        started = self._prefetched.pop(at, None) or self._start(at, transfer)
        self._prefetch()
        started.advance()
        return started

    def _prefetch(self) -> None:
        for at in self._until_meeting():
            if (transfer := self._transfers.get(self._keys[at])) and transfer.is_gather:
                self._prefetched[at] = self._start(at, transfer)
                return

    def _start(self, at: int, transfer: Transfer) -> Any:
        started = transfer.start(self)
        self._changed |= (transfer.is_gather and not transfer.is_current()) << at
        return started

    def _advance_reductions(self) -> None:
        self._in_flight = [started for started in self._in_flight if not started.advance()]

    def _complete_reductions(self) -> None:
        while self._in_flight:
            self._advance_reductions()

    @contextlib.contextmanager
    def _own_meeting(self) -> Iterator[None]:
        was_meeting, self._is_meeting = self._is_meeting, True
        try:
            yield
        finally:
            self._is_meeting = was_meeting

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Close the pass on an error. A mismatch reaches all ranks; others break the channel."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, MismatchError | DivergenceError):
                with contextlib.suppress(ShardError):
                    self._complete_reductions()
            else:
                self.channel.give_up(error)
            self._close(abandon=True)
            raise

    def _close(self, *, abandon: bool) -> None:
        if self.channel.running_pass is self:
            self.channel.running_pass = None
        self.is_over, self._prefetched, self._in_flight = True, {}, []
        self.waiting = {}
        for key in {key for key, _ in self._notes} if abandon else ():
            self._transfers[key].abandon()
