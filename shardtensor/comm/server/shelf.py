"""The shards of one channel by their numbers, which are the same on all its ranks.

A rank keeps its part of a tensor that it has dropped, since another may still read that. The rounds
that happen anyway tell when all have dropped it.
"""

import collections
import weakref
from typing import Protocol

from torch import Tensor


class Part(Protocol):
    """This rank's part of a storage."""

    def state(self) -> tuple[int, str]:
        """A digest of its writes, and the last of them in words."""

    def on_host(self, start: int, stop: int) -> Tensor:
        """Some of the storage's elements, all of which are in this part."""


class Owner(Protocol):
    def part(self) -> Part: ...


class Shelf:
    def __init__(self) -> None:
        self._held: dict[int, weakref.ref[Owner]] = {}
        self._kept: dict[int, Part] = {}
        # What this rank has dropped and not yet told, and what some ranks have and others had not.
        self._dropped: dict[int, None] = {}
        self._disputed: list[int] = []
        self._meetings = 0
        self._made: collections.Counter[int] = collections.Counter()
        # Plain tensors that this rank has for the others until all next meet.
        self.offers: dict[int, Tensor] = {}

    def add(self, owner: Owner, identity: int, meetings: int | None = None) -> int:
        """Number a storage that all ranks make. They may make others in between, in any order."""
        if meetings is None:
            self._made[identity] += 1
            number = hash((identity, self._meetings, self._made[identity]))
        else:
            number = hash((identity, meetings, 0))
        self._held[number] = weakref.ref(owner)
        return number

    def hand_over(self, number: int, owner: Owner) -> None:
        self._held[number] = weakref.ref(owner)

    def remove(self, number: int, keeping: Part | None) -> None:
        """This is called from the garbage collector, so it takes no lock."""
        if keeping is not None:
            self._kept[number], self._dropped[number] = keeping, None
        self._held.pop(number, None)

    def owner(self, number: int) -> Owner | None:
        return reference() if (reference := self._held.get(number)) is not None else None

    def find(self, number: int) -> Part | None:
        return owner.part() if (owner := self.owner(number)) else self._kept.get(number)

    def note_meeting(self, meetings: int) -> None:
        self._meetings, self._made, self.offers = meetings, collections.Counter(), {}

    def dropped(self) -> list[int]:
        return list(self._dropped)

    def still_held(self) -> int:
        """A bit for each disputed number."""
        if not self._disputed:
            return 0
        return int("".join("01"[number in self._held] for number in self._disputed), 2)

    def free(self, by_all: frozenset[int], by_any: frozenset[int], still_held: int) -> None:
        """Take the result of a round: what the ranks have dropped, and their `still_held`."""
        bits = f"{still_held:0{len(self._disputed)}b}"
        held = {number for number, bit in zip(self._disputed, bits, strict=False) if bit == "1"}
        for number in by_any:
            self._dropped.pop(number, None)
        for number in by_all.union(self._disputed).difference(held - by_all):
            self._kept.pop(number, None)
        self._disputed = sorted((held | by_any) - by_all)
