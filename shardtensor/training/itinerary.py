"""The list of transfers for one kind of pass, and how it follows what the ranks do.

Everything here is a function of what the ranks have told each other, so all keep the same list.
"""

import difflib
from collections.abc import Sequence

# The number of a unit, and that of one of its transfers.
Key = tuple[int, int]
# In a list, the place at which the ranks meet before they go on.
MEETING: Key = (0, -1)

# An entry is dropped after this many passes in which no rank has wanted it. Asking for it again
# can stall ranks that are on different paths, so those keep it for much longer.
_PATIENCE, _PATIENCE_WITH_BRANCHES = 8, 1000


class Itinerary:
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
        counts = (0 if wanted >> at & 1 else idle + 1 for at, idle in enumerate(self._idle))
        kept = [pair for pair in zip(self.keys, counts, strict=True) if pair[1] < self._patience]
        self.keys, self._idle = [key for key, _ in kept], [idle for _, idle in kept]

    def _follow(self, path: Sequence[Key]) -> None:
        """What no rank wanted this time keeps its place."""
        wanted, keys = {*path, MEETING}, []
        for old, new in _aligned(self.keys, path):
            keys += [key for key in old if key not in wanted] + list(new)
        self.keys, self._idle = keys, [0] * len(keys)


def merge_paths(first: Sequence[Key], second: Sequence[Key]) -> tuple[Key, ...]:
    """A short path that contains both, in their order."""
    runs = ((*a, *b) if a != b else a for a, b in _aligned(tuple(first), tuple(second)))
    return tuple(key for run in runs for key in run)


def _aligned(first: Sequence[Key], second: Sequence[Key]) -> list[tuple[Sequence[Key], ...]]:
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    return [(first[a:b], second[c:d]) for _, a, b, c, d in matcher.get_opcodes()]
