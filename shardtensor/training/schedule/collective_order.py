"""The order of the collectives in one kind of forward or backward, learned from earlier ones.

A *path* is the transfers (all-gathers and reductions) that a rank needed in one pass, in order.
Everything here is computed from what the ranks have told each other, so all have the same list. See
[Note: the schedule] in `running_pass.py`.
"""

import collections
import math
from collections.abc import Sequence

# A unit's key, and the number of one of its transfers.
Key = tuple[int, int]
# An entry at which the ranks exchange messages before they go on.
MEETING: Key = (0, -1)

# An entry is dropped after this many passes in which no rank has wanted it. Asking for it again can
# stall ranks on different paths, so if paths differ, each transfer's first entry stays longer.
_PATIENCE, _PATIENCE_WITH_BRANCHES = 8, 1000


class CollectiveOrder:
    def __init__(self, guess: Sequence[Key]) -> None:
        self.keys = list(guess)
        self._idle = [0] * len(guess)
        self._patience = _PATIENCE

    def learn(self, path: Sequence[Key] | None, wanted: int, *, has_branches: bool) -> None:
        """Update the list after a pass. `path` is given if a rank needed what the list lacked."""
        if has_branches:
            self._patience = _PATIENCE_WITH_BRANCHES
        if path is None:
            self._age(wanted)
        else:
            self._follow(path)

    def _age(self, wanted: int) -> None:
        """Drop entries that have long been idle. `wanted` has a bit for each position."""
        bits = f"{wanted:0{len(self.keys)}b}"[::-1]
        seen: set[Key] = set()
        entries, self.keys, self._idle = zip(self.keys, self._idle, bits, strict=False), [], []
        for key, idle, bit in entries:
            count = 0 if bit == "1" else idle + 1
            if count < (_PATIENCE if key in seen else self._patience):
                self.keys.append(key)
                self._idle.append(count)
            seen.add(key)

    def _follow(self, path: Sequence[Key]) -> None:
        """Take the order of `path`. An entry that it lacks stays behind the one it followed."""
        wanted, last, unwanted = {*path}, None, collections.defaultdict(list)
        for key in dict.fromkeys(self.keys):
            if key in wanted and key != MEETING:
                last = key
            elif key != MEETING:
                unwanted[last].append(key)
        self.keys = unwanted.pop(None, [])
        for key in path:
            self.keys += [key, *unwanted.pop(key, ())]
        self._idle = [0] * len(self.keys)


def merge_paths(first: Sequence[Key], second: Sequence[Key]) -> tuple[Key, ...]:
    """A short path that contains both paths, each in its order. It takes linear time to find."""
    ours, theirs, merged = _Rest(first), _Rest(second), []
    while ours.head and theirs.head:
        if ours.head == theirs.head:
            merged.append(theirs.pop())
            ours.pop()
        else:  # advance the path that reaches the other's next key sooner
            is_ours = ours.distance_to(theirs.head) <= theirs.distance_to(ours.head)
            merged.append((ours if is_ours else theirs).pop())
    return (*merged, *first[ours.start :], *second[theirs.start :])


class _Rest:
    """What is left of a path."""

    def __init__(self, path: Sequence[Key]) -> None:
        self._path, self.start = path, 0
        self._places: dict[Key, collections.deque[int]] = collections.defaultdict(collections.deque)
        for at, key in enumerate(path):
            self._places[key].append(at)

    @property
    def head(self) -> Key | None:
        return self._path[self.start] if self.start < len(self._path) else None

    def pop(self) -> Key:
        key = self._path[self.start]
        self.start = self._places[key].popleft() + 1
        return key

    def distance_to(self, key: Key) -> float:
        return places[0] - self.start if (places := self._places[key]) else math.inf
