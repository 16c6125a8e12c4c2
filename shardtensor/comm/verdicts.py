"""Guessing which ranks must act alone, when the ranks have come to a round for different things.

See [Note: acting alone] in `rounds.py`. Any guess gives the right values; a poor one costs memory
or time. All ranks guess alike, from the same merged `Picture`. A key is the hash of a queued
operator. Nothing here communicates.
"""

import enum
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# For each group of ranks: how many of its collectives a rank has entered.
Entered = frozenset[tuple[Hashable, int]]


class Stance(enum.IntEnum):
    """What a rank's script is doing. Among waiting ranks, the lowest stance goes alone first."""

    # In these two, the script is busy or has ended, and the shard server takes part in its place.
    AWAY = enum.auto()
    ENDED = enum.auto()
    # It reads shards that none of its queued operators writes to.
    READS = enum.auto()
    # It waits for its queue to run: to read a result, to continue, or to meet all ranks.
    NEEDS_VALUE = enum.auto()
    NEEDS_QUEUE = enum.auto()
    NEEDS_ALL = enum.auto()


class Position(NamedTuple):
    stance: Stance
    entered: Entered

    def is_ahead_of(self, other: "Position") -> bool:
        """Whether this rank seems to wait in a collective that `other` has not entered."""
        theirs = dict(other.entered)
        return any(count > theirs.get(group, count) for group, count in self.entered)

    def is_out_of_reach_of(self, other: "Position") -> bool:
        """Whether `other` would wait in vain for this rank to do anything more."""
        if self.stance in (Stance.NEEDS_ALL, Stance.ENDED):
            return True
        return other.stance is not Stance.NEEDS_ALL and self.is_ahead_of(other)


class Front(NamedTuple):
    """The first queued operator of a rank that waits for its queue to run."""

    position: Position
    # How many of the rank's queued operators write to existing storages.
    writes: int
    key: int
    # Whether the rank has waited long, and running alone would take little memory.
    is_impatient: bool


class Picture(NamedTuple):
    """What some ranks have come for. Ranks in the same state share an entry, so it stays small."""

    # The longest common prefix of their queues.
    common: Sequence[int]
    # For the ranks in each position: their first key if it is the same, and the keys that all have.
    queues: dict[Position, tuple[int | None, frozenset[int]]]
    fronts: frozenset[Front]
    # For each topic, the hash of a read: how many ranks want it, and the highest of those ranks.
    readers: dict[int, tuple[int, int]]

    @staticmethod
    def of(
        position: Position, keys: list[int], front: Front | None, topic: int, index: int
    ) -> "Picture":
        # Leave out counts of 0, so that ranks in different process groups can share an entry.
        begun = frozenset(pair for pair in position.entered if pair[1])
        return Picture(
            keys,
            {position._replace(entered=begun): (keys[0] if keys else None, frozenset(keys))},
            frozenset([front] if front else []),
            {topic: (1, index)} if position.stance is Stance.READS else {},
        )

    def merge(self, later: "Picture") -> "Picture":
        queues, readers = self.queues | later.queues, self.readers | later.readers
        for position in self.queues.keys() & later.queues.keys():
            (first, keys), (other, others) = self.queues[position], later.queues[position]
            queues[position] = first if first == other else None, keys & others
        for topic in self.readers.keys() & later.readers.keys():
            readers[topic] = self.readers[topic][0] + readers[topic][0], readers[topic][1]
        pairs = enumerate(zip(self.common, later.common, strict=False))
        same = next((at for at, (a, b) in pairs if a != b), len(later.common))
        return Picture(self.common[:same], queues, self.fronts | later.fronts, readers)

    def who_goes_alone(self) -> set[Front]:
        if self.common:
            return set()
        if lacked := [front for front in self.fronts if self._is_lacked(front)]:
            first = min((front.position.stance, front.writes) for front in lacked)
            return {front for front in lacked if (front.position.stance, front.writes) == first}
        # If all ranks have the same operators in different orders, all but the lowest key go alone.
        lowest = min((front.key for front in self.fronts), default=0)
        is_swapped = all(f.key in keys for f in self.fronts for _, keys in self.queues.values())
        return {front for front in self.fronts if is_swapped and front.key != lowest}

    def how_many(self, own: Front, keys: list[int], most_on_a_guess: int) -> int:
        """How many operators to run alone. Those that others may yet queue count up to a limit."""

        def lacked_by(positions: list[Position]) -> int:
            held = [self.queues[position][1] for position in positions]
            run = itertools.takewhile(lambda key: any(key not in own for own in held), keys)
            return len(list(run))

        certain = [p for p in self.queues if p.is_out_of_reach_of(own.position)]
        doubtful = [p for p in self.queues if _holds_up(p, own)]
        return max(1, lacked_by(certain), min(lacked_by(doubtful), most_on_a_guess))

    def must_read_alone(self, own: Position, topic: int, *, has_progress: bool) -> bool:
        """Whether a reader should stop waiting for the other ranks.

        If ranks read different things, only the largest group waits: the rest may be catching up.
        """
        if topic != max(self.readers, key=self.readers.__getitem__):
            return True
        is_awaited = any(position.stance > Stance.READS for position in self.queues)
        return (is_awaited and not has_progress) or any(
            position.is_out_of_reach_of(own) for position in self.queues
        )

    def _is_lacked(self, front: Front) -> bool:
        """Whether a rank that counts, by `_holds_up`, lacks this operator.

        Of a rank that is not waiting for its queue only the first operator counts, since the rank
        will not run that one to get to the next.
        """
        return any(
            front.key not in keys if position.stance > Stance.READS else front.key != first
            for position, (first, keys) in self.queues.items()
            if _holds_up(position, front)
        )


def _holds_up(other: Position, front: Front) -> bool:
    """Whether the rank with `front` should stop expecting ranks at `other` to queue more."""
    is_waiting = other.stance > Stance.READS
    return is_waiting or front.is_impatient or other.is_out_of_reach_of(front.position)
