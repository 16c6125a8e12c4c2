"""The list of transfers for one kind of pass, and how it follows what the ranks do.

Everything here is a function of what the ranks have told each other, so all keep the same list.
"""

import collections
import math
from collections.abc import Sequence

# The number of a unit, and that of one of its transfers.
Key = tuple[int, int]
# In a list, the place at which the ranks meet before they go on.
MEETING: Key = (0, -1)

# An entry is dropped after this many passes in which no rank has wanted it. Asking for it again
# can stall ranks that are on different paths, so those keep one entry of each transfer longer.
_PATIENCE, _PATIENCE_WITH_BRANCHES = 8, 1000


class CollectiveOrder:
    def __init__(self, guess: Sequence[Key]) -> None:
        self.keys = list(guess)
        self._idle = [0] * len(guess)
        self._patience = _PATIENCE

    def learn(self, path: Sequence[Key] | None, wanted: int, *, has_branches: bool) -> None:
        """After a pass. There is a `path` if a rank had to ask for something."""
        if has_branches:
            self._patience = _PATIENCE_WITH_BRANCHES
        if path is None:
            self._age(wanted)
        else:
            self._follow(path)

    def _age(self, wanted: int) -> None:
        """`wanted` has a bit for each position."""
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
        """What no rank wanted this time stays behind the entry that it followed."""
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
    """A short path that contains both, in their order. It takes linear time to find."""
    ours, theirs, merged = _Rest(first), _Rest(second), []
    while ours.head and theirs.head:
        if ours.head == theirs.head:
            merged.append(theirs.pop())
            ours.pop()
        else:  # go on along the path that will meet the other's next key sooner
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
