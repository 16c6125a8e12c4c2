"""Planning which ranges of other tensors a range depends on. No values are computed here.

[Note: each range once]
A `Contents` is one version of a storage, given as the log of its writes. Writes read other
contents, so these form a graph, in which `x = (x + shifted(x)) / 2` reads each `x` twice. For n
such lines, following every read would cost 2 ** n, and a Python frame for each line. So each block
of the result is planned first: from the newest contents to the oldest, the ranges that readers want
are merged. Those are then computed in the order in which they were recorded, and each is held until
its last reader is done.

A later version of a storage takes over the memory of an earlier one that nothing else still reads.
So a loop that writes a row and then copies it holds its table once, and not once for each row.

A source that only one copy reads need not be held. It can be streamed, that is, computed straight
into its target, so that a transposed copy does not hold all of it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shardtensor import layout
from shardtensor.deferred.writes import Contents, Copy, Write, views_in
from shardtensor.layout import Window

# The start and the stop of a range of a storage.
Span = tuple[int, int]

# Nested streamed copies multiply their work. This allows for a loader's stack, cat and transpose.
_MOST_NESTED_COPIES = 3


class Node(NamedTuple):
    """A contents as `base`, its newest earlier version that is also read, plus later writes."""

    base: Contents | None
    writes: Sequence[Write]


class Step(NamedTuple):
    contents: Contents
    node: Node
    spans: list[Span]
    # The contents that no later step reads, which can be freed.
    done: list[Contents]

    @property
    def may_overwrite_base(self) -> bool:
        base, writes = self.node
        operands = (view.contents for write in writes for view in views_in(write))
        return base in self.done and base not in operands


class Plan(NamedTuple):
    span: Span
    # What to compute before the root, and what to free after the root.
    steps: list[Step]
    done: list[Contents]
    # The most elements that are read of any contents, held or streamed.
    longest: int


class Graph:
    """All contents that the root, the contents being evaluated, depends on."""

    def __init__(
        self, latest: Contents | None, writes: Sequence[Write], dtype: torch.dtype
    ) -> None:
        """The root is `latest` or, if that is None, `writes` applied to a buffer's values."""
        self._dtype = dtype
        self._readers, computed = _read_contents(latest, writes)
        # A reader of a version that is overwritten later gets its own step, ahead of that write.
        overwritten = {self._node(c).base for c in filter(None, [latest, *self._readers])}
        for contents, sources in computed.items():
            if contents is not latest and not overwritten.isdisjoint(sources):
                self._readers.setdefault(contents, 0)
        self.root = self._node(latest) if latest is not None else Node(None, writes)
        newest_first = sorted(self._readers, key=lambda contents: -contents.serial)
        self._nodes = {contents: self._node(contents) for contents in newest_first}
        nodes = self.root, *self._nodes.values()
        self._readers.update(node.base for node in nodes if node.base is not None)
        copies = (write for node in nodes for write in node.writes if isinstance(write, Copy))
        self._copied = {view.contents for write in copies for view in views_in(write)}

    @staticmethod
    def of(contents: Contents) -> "Graph":
        return Graph(contents, (), contents.dtype)

    @staticmethod
    def of_write(write: Write, dtype: torch.dtype) -> "Graph":
        return Graph(None, (write,), dtype)

    def plan(self, span: Span, *, gap: int, large_bytes: int) -> Plan:
        """Plan `span` of the root. Ranges less than `gap` apart are merged, so there are few."""
        wanted: dict[Contents, list[Span]] = defaultdict(list)
        # For each contents, the `done` of its last reader.
        ends: dict[Contents, list[Contents]] = {}

        def ask(node: Node, spans: list[Span], dtype: torch.dtype) -> list[Contents]:
            done: list[Contents] = []
            for source, part in (read for own in spans for read in _reads(node, own, dtype)):
                wanted[source].append(part)
                ends.setdefault(source, done)
            return done

        steps, done, longest = [], ask(self.root, [span], self._dtype), 0
        for contents, node in self._nodes.items():
            if spans := _merged(wanted.pop(contents, []), gap):
                numel = sum(stop - start for start, stop in spans)
                longest = max(longest, numel)
                if not self._streams(contents, numel * contents.dtype.itemsize > large_bytes):
                    ends[contents].append(contents)
                    steps.append(Step(contents, node, spans, ask(node, spans, contents.dtype)))
        return Plan(span, steps[::-1], done, longest)

    def _streams(self, contents: Contents, is_large: bool) -> bool:
        if self._readers[contents] > 1 or contents not in self._copied:
            return False
        is_leaf = not contents.depth and self._nodes[contents].base is None
        return is_leaf or (is_large and contents.copies < _MOST_NESTED_COPIES)

    def _node(self, contents: Contents) -> Node:
        writes = []
        while contents.last is not None:
            contents, write = contents.last
            writes.append(write)
            if contents in self._readers:
                return Node(contents, writes[::-1])
        return Node(None, writes[::-1])


def run_in(window: Window, span: Span, itemsize: int) -> Span:
    """Which of a window's elements, counted in memory order, lie in `span` of its storage."""
    new_size = window.dtype.itemsize
    return (
        layout.count_below(window, span[0] * itemsize // new_size),
        layout.count_below(window, span[1] * itemsize // new_size),
    )


def span_of(contents: Contents, window: Window) -> Span:
    """The storage range that contains a window. For another dtype, its start is aligned."""
    if window.dtype == contents.dtype:
        return window.offset, window.end
    cover = layout.cover(window, contents.dtype)
    return cover.offset // 16 * 16, cover.end


def _read_contents(
    latest: Contents | None, writes: Sequence[Write]
) -> tuple[Counter[Contents], dict[Contents, list[Contents]]]:
    """For each contents: how many operands read it, and which contents its last write reads."""
    readers = Counter(view.contents for write in writes for view in views_in(write))
    pending, sources = [*readers, *filter(None, [latest])], {}
    while pending:
        contents = pending.pop()
        if contents.depth and contents.last is not None and contents not in sources:
            earlier, write = contents.last
            sources[contents] = [view.contents for view in views_in(write)]
            readers.update(sources[contents])
            pending += earlier, *sources[contents]
    return readers, sources


def _reads(node: Node, span: Span, dtype: torch.dtype) -> Iterator[tuple[Contents, Span]]:
    if node.base is not None:
        yield node.base, span
    for write in node.writes:
        for view in views_in(write):
            window: Window = write.window  # type: ignore[union-attr]
            first, last = run_in(window, span, dtype.itemsize)
            if isinstance(write, Copy):
                for box, _ in layout.pieces_of_run(window, first, last):
                    yield view.contents, span_of(view.contents, view.window.select(box))
            elif first < last:
                yield view.contents, (view.window.offset + first, view.window.offset + last)


def _merged(spans: list[Span], gap: int) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged
