"""Planning how to merge a small value from every rank in O(log N) hops. Nothing is sent here."""

import itertools
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)
# Merges the values of two adjacent ranges of ranks, the lower first. It must change neither.
Merge = Callable[[Any, Any], Any]


class Hop(NamedTuple):
    peer: int
    sends: bool
    receives: bool
    # Whether the received value is the final result, and not one to merge with this rank's.
    is_result: bool = False


def hops(index: int, size: int) -> Iterator[Hop]:
    """Recursive doubling. Ranks beyond a power of two first hand their value to a neighbour."""
    levels = size.bit_length() - 1
    extra = size - (1 << levels)
    is_paired = index < 2 * extra
    if is_paired and index % 2:
        yield Hop(index - 1, sends=True, receives=False)
        yield Hop(index - 1, sends=False, receives=True, is_result=True)
        return
    if is_paired:
        yield Hop(index + 1, sends=False, receives=True)
    place = index // 2 if is_paired else index - extra
    for level in range(levels):
        other = place ^ (1 << level)
        yield Hop(2 * other if other < extra else other + extra, sends=True, receives=True)
    if is_paired:
        yield Hop(index + 1, sends=True, receives=False)


def hops_to_first(index: int, size: int) -> list[Hop]:
    """A binomial tree, in which only the first rank ends up with all of the values."""
    span = index & -index or 1 << size.bit_length()
    children = (index + (1 << level) for level in range(span.bit_length() - 1))
    up = [Hop(child, sends=False, receives=True) for child in children if child < size]
    return up + [Hop(index - span, sends=True, receives=False)] * bool(index)


def hops_from_first(index: int, size: int) -> list[Hop]:
    back = reversed(hops_to_first(index, size))
    return [Hop(hop.peer, hop.receives, hop.sends, is_result=True) for hop in back]


class Tally(Generic[T]):
    """Each rank's value, stored with ranges of ranks, so that it stays small if they agree."""

    def __init__(self, runs: dict[T, tuple[tuple[int, int], ...]]) -> None:
        self.runs = runs

    @property
    def is_unanimous(self) -> bool:
        return len(self.runs) == 1

    def __iter__(self) -> Iterator[T]:
        """Each distinct value, in the order of the ranks."""
        return iter(self.runs)

    def __getitem__(self, index: int) -> T:
        return next(v for v, runs in self.runs.items() if any(a <= index < b for a, b in runs))

    def speakers(self, value: T) -> Iterator[int]:
        return itertools.chain.from_iterable(itertools.starmap(range, self.runs[value]))


def merge_runs(low: dict[Any, Any], high: dict[Any, Any]) -> dict[Any, Any]:
    """The `Merge` for `Tally.runs`."""
    merged = dict(low)
    for value, runs in high.items():
        before = merged.get(value, ())
        if before and before[-1][1] == runs[0][0]:
            before, runs = before[:-1], ((before[-1][0], runs[0][1]), *runs[1:])
        merged[value] = (*before, *runs)
    return merged


def checksum(text: str) -> int:
    """The same number in every process, which Python's hash of a string is not."""
    return zlib.crc32(text.encode())


def first_given(low: Any, high: Any) -> Any:
    """The `Merge` that broadcasts, if all ranks but one pass None."""
    return high if low is None else low


def fold(values: list[Any], merge: Merge) -> Any:
    """Merge one value for each rank locally, in the same order as `hops`, to get the same bits."""
    paired = 2 * (len(values) - (1 << len(values).bit_length() - 1))
    level = [*map(merge, values[:paired:2], values[1:paired:2]), *values[paired:]]
    while len(level) > 1:
        level = list(map(merge, level[::2], level[1::2]))
    return level[0]
