"""A registry of this rank's shards, by storage numbers that are equal on all ranks of a channel.

A rank retains its shard of a storage that it has dropped, since another rank may still read it. The
ranks' regular rounds of messages (`comm/rounds.py`) tell when all have dropped it.
"""

import collections
import weakref
from typing import Protocol

from torch import Tensor


class Part(Protocol):
    """This rank's part of a storage."""

    def state(self) -> tuple[int, str]:
        """A hash of the writes to the storage, and a description of the last write."""

    def on_host(self, start: int, stop: int) -> Tensor:
        """The storage's elements `start:stop` in host memory. They must lie in this part."""


class Owner(Protocol):
    def part(self) -> Part: ...


class ShardRegistry:
    def __init__(self) -> None:
        self._live: dict[int, weakref.ref[Owner]] = {}
        self._retained: dict[int, Part] = {}
        # The numbers that this rank has dropped and not yet reported, and those that some ranks
        # have dropped while others may still hold them.
        self._dropped: dict[int, None] = {}
        self._disputed: list[int] = []
        self._meetings = 0
        self._made: collections.Counter[int] = collections.Counter()
        # Plain tensors that other ranks may fetch from this one until all ranks next meet.
        self.offers: dict[int, Tensor] = {}

    def add(self, owner: Owner, identity: int, meetings: int | None = None) -> int:
        """Register a storage that all ranks make, and return its number.

        The number counts storages of the same `identity` since the ranks last met, so ranks may
        make others in between. `meetings`, if given, replaces that count and must be equal on all
        ranks.
        """
        if meetings is None:
            self._made[identity] += 1
            number = hash((identity, self._meetings, self._made[identity]))
        else:
            number = hash((identity, meetings, 0))
        self._live[number] = weakref.ref(owner)
        return number

    def hand_over(self, number: int, owner: Owner) -> None:
        self._live[number] = weakref.ref(owner)

    def remove(self, number: int, retain: Part | None) -> None:
        """Drop a storage. This takes no lock, since the garbage collector calls it."""
        if retain is not None:
            self._retained[number], self._dropped[number] = retain, None
        self._live.pop(number, None)

    def owner(self, number: int) -> Owner | None:
        return reference() if (reference := self._live.get(number)) is not None else None

    def find(self, number: int) -> Part | None:
        return owner.part() if (owner := self.owner(number)) else self._retained.get(number)

    def note_meeting(self, meetings: int) -> None:
        self._meetings, self._made, self.offers = meetings, collections.Counter(), {}

    def dropped(self) -> list[int]:
        return list(self._dropped)

    def still_held(self) -> int:
        """A bit for each disputed number, which is set if this rank still holds that storage."""
        if not self._disputed:
            return 0
        return int("".join("01"[number in self._live] for number in self._disputed), 2)

    def free(self, by_all: frozenset[int], by_any: frozenset[int], still_held: int) -> None:
        """Free the parts that no rank needs, given all ranks' `dropped` and `still_held`."""
        bits = f"{still_held:0{len(self._disputed)}b}"
        held = {number for number, bit in zip(self._disputed, bits, strict=False) if bit == "1"}
        for number in by_any:
            self._dropped.pop(number, None)
        for number in by_all.union(self._disputed).difference(held - by_all):
            self._retained.pop(number, None)
        self._disputed = sorted((held | by_any) - by_all)
