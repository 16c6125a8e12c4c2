"""Index arithmetic for views of sharded storages. Nothing here knows of ranks or communicates.

[Note: windows and cuts]
A tensor is a window (shape, strides, offset) on a flat storage. Only the storage is sharded, and
its cuts are the shard boundaries: shard `i` holds the elements `cuts.span(i)`. A box is a tuple of
slices, one for each dimension. The part of a window inside one shard is a few boxes, its pieces.
Counted in memory order, which is the order that torch fills a tensor in, that part is one run, or
contiguous range, of the window's elements.
"""

import bisect
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

Box = tuple[slice, ...]

# Up to this many, shards are compared one by one where no formula decides.
_FEW_SHARDS = 8

_cached = functools.lru_cache(maxsize=8192)


class Window:
    """Where a tensor's elements lie in its storage, and how to read them. Immutable."""

    __slots__ = (
        "conj", "dense", "dtype", "end", "form", "key", "neg", "nested", "numel",
        "offset", "order", "shape", "stride",
    )  # fmt: skip

    def __init__(
        self,
        shape: Sequence[int],
        stride: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        conj: bool = False,
        neg: bool = False,
    ) -> None:
        self.shape = torch.Size(shape)
        self.stride = tuple(stride)
        self.offset = offset
        self.dtype = dtype
        self.conj = conj
        self.neg = neg
        self.numel = math.prod(shape)
        # The dimensions of size above 1, outermost in memory first.
        self.order = tuple(
            sorted((d for d, size in enumerate(shape) if size > 1), key=lambda d: -stride[d])
        )
        extent, nested = 1, True
        for d in reversed(self.order):
            nested &= stride[d] >= extent
            extent += (shape[d] - 1) * stride[d]
        # One past the last element's position.
        self.end = offset + extent if self.numel else offset
        # Nested: each stride steps over all inner dimensions, so no two elements share memory.
        self.nested = nested or not self.numel
        self.dense = self.nested and self.end - offset == self.numel
        # A hash that is equal for windows whose elements pair up in memory order. None if the
        # window has gaps, an offset, or a conjugate or negative bit.
        is_flat = self.dense and not (offset or conj or neg)
        self.form = hash((self.shape, self.stride)) if is_flat else None
        # A hash that is the same in every process, which Python's hash of a dtype is not.
        self.key = hash((self.shape, self.stride, offset, _dtype_key(dtype), conj, neg))

    @staticmethod
    def of(tensor: torch.Tensor) -> "Window":
        """The window of a plain tensor."""
        bits = tensor.is_conj(), tensor.is_neg()
        return Window(
            tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, *bits
        )

    @staticmethod
    def row_major(shape: Sequence[int], dtype: torch.dtype) -> "Window":
        return Window(shape, dense_strides(shape, range(len(shape))), 0, dtype)

    @staticmethod
    def flat(start: int, stop: int, dtype: torch.dtype) -> "Window":
        return Window((stop - start,), (1,), start, dtype)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        """Whether the elements lie one after another, in the order of their indices."""
        return self.dense and self.order == tuple(sorted(self.order))

    @property
    def has_rows(self) -> bool:
        """Whether it can be sharded by rows. A scalar has none, and expanded rows share memory."""
        return bool(self.shape) and self.nested

    def spans(self, numel: int, dtype: torch.dtype) -> bool:
        """Whether this window reaches from the first element of such a storage to the last."""
        return (self.offset, self.end, self.dtype) == (0, numel, dtype)

    def covers(self, numel: int, dtype: torch.dtype) -> bool:
        """Whether this window is exactly a storage of `numel` elements of `dtype`."""
        plain = self.dtype == dtype and not (self.conj or self.neg)
        return plain and self.dense and self.offset == 0 and self.numel == numel

    def overlaps(self, other: "Window") -> bool:
        """Whether the byte ranges of two windows on one storage intersect."""
        mine, theirs = self.dtype.itemsize, other.dtype.itemsize
        return self.offset * mine < other.end * theirs and other.offset * theirs < self.end * mine

    def within(self, whole: "Window") -> "Window | None":
        """This window's place in a copy of just the window `whole`. None if it does not fit."""
        if whole.conj or whole.neg or not whole.dense or self.dtype is not whole.dtype:
            return None
        if not whole.offset <= self.offset <= self.end <= whole.end:
            return None
        offset = self.offset - whole.offset
        return Window(self.shape, self.stride, offset, self.dtype, self.conj, self.neg)

    def select(self, box: Box) -> "Window":
        offset = self.offset + sum(s.start * step for s, step in zip(box, self.stride, strict=True))
        shape = [s.stop - s.start for s in box]
        return Window(shape, self.stride, offset, self.dtype, self.conj, self.neg)

    def __hash__(self) -> int:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and self._fields() == other._fields()

    def __reduce__(self) -> tuple[type, tuple]:
        return Window, self._fields()

    def __repr__(self) -> str:
        return f"Window{self._fields()}"

    def _fields(self) -> tuple:
        return tuple(self.shape), self.stride, self.offset, self.dtype, self.conj, self.neg


class Piece(NamedTuple):
    """A box of a window's index space, and the window on the storage that the box selects."""

    box: Box
    window: Window


class Cuts(NamedTuple):
    """The boundaries of `shards` ranges of `numel` elements, as a formula rather than a table.

    Shard `i` begins at `i * chunk - skip`, clamped to the storage. Equal cuts have equal fields.
    The shards of a copy of a view such as `w[::3]` may fit no such formula. Then `source` has that
    view's window and its storage's cuts, and the boundaries are counted from those.
    """

    shards: int
    numel: int
    chunk: int
    skip: int = 0
    source: "tuple[Window, Cuts] | None" = None

    @property
    def key(self) -> int:
        """A hash that is the same in every process, which `hash(None)` is not."""
        source = () if self.source is None else (self.source[0].key, self.source[1].key)
        return hash(self[:4] + source)

    def at(self, shard: int) -> int:
        """Where a shard begins."""
        if self.source is not None:
            return count_below(self.source[0], self.source[1].at(shard))
        return min(max(shard * self.chunk - self.skip, 0), self.numel)

    def span(self, shard: int) -> tuple[int, int]:
        return self.at(shard), self.at(shard + 1)

    def lengths(self) -> np.ndarray:
        """How long each shard is."""
        if self.source is not None:
            return np.diff([self.at(shard) for shard in range(self.shards + 1)])
        return np.diff((np.arange(self.shards + 1) * self.chunk - self.skip).clip(0, self.numel))

    def owners(self, start: int = 0, stop: int | None = None) -> range:
        """The range of shards that hold any of the elements `start:stop`."""
        stop = self.numel if stop is None else stop
        if start >= stop:
            return range(0)
        shards = range(self.shards)
        first, last = (bisect.bisect_right(shards, n, key=self.at) for n in (start, stop - 1))
        return range(first - 1, last)


@functools.cache
def _dtype_key(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())


def count_below(window: Window, position: int) -> int:
    """How many elements of a nested window lie before `position` in the storage."""
    remaining, count, inner = position - window.offset, 0, window.numel
    if window.dense or remaining <= 0:
        return min(max(remaining, 0), window.numel)
    for d in window.order:
        inner //= window.shape[d]
        steps, remaining = divmod(remaining, window.stride[d])
        if steps >= window.shape[d]:
            return count + window.shape[d] * inner
        count += steps * inner
    return count + (remaining > 0)


@_cached
def pieces(window: Window, start: int, stop: int) -> tuple[Piece, ...]:
    """The parts of a nested window that lie in `start:stop` of the storage, in memory order."""
    return pieces_of_run(window, count_below(window, start), count_below(window, stop))


@_cached
def pieces_of_run(window: Window, first: int, last: int) -> tuple[Piece, ...]:
    """The elements `first:last` of a nested window, counted in memory order."""
    whole = [slice(0, size) for size in window.shape]

    def boxes(box: list[slice], dims: Sequence[int], first: int, last: int) -> Iterator[Box]:
        if first >= last:
            return
        if not dims:
            yield tuple(box)
            return
        d, inner = dims[0], math.prod(window.shape[i] for i in dims[1:])

        def rows(start: int, stop: int) -> list[slice]:
            return [*box[:d], slice(start, stop), *box[d + 1 :]]

        (head, into_head), (tail, into_tail) = divmod(first, inner), divmod(last, inner)
        if head == tail:
            yield from boxes(rows(head, head + 1), dims[1:], into_head, into_tail)
            return
        if into_head:
            yield from boxes(rows(head, head + 1), dims[1:], into_head, inner)
            head += 1
        if head < tail:
            yield tuple(rows(head, tail))
        yield from boxes(rows(tail, tail + 1), dims[1:], 0, into_tail)

    return tuple(Piece(box, window.select(box)) for box in boxes(whole, window.order, first, last))


@_cached
def expand(window: Window, shape: tuple[int, ...]) -> Window:
    """Broadcast `window` to `shape`."""
    steps = (
        step if size != 1 else 0 for size, step in zip(window.shape, window.stride, strict=True)
    )
    stride = (*[0] * (len(shape) - len(window.shape)), *steps)
    return Window(shape, stride, window.offset, window.dtype, window.conj, window.neg)


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """The shape that all of `shapes` broadcast to, or None."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for d in range(-len(shape), 0):
            if result[d] == 1:
                result[d] = shape[d]
            elif shape[d] not in (1, result[d]):
                return None
    return tuple(result)


def dense_strides(shape: Sequence[int], outermost_first: Sequence[int]) -> tuple[int, ...]:
    stride, step = [0] * len(shape), 1
    for d in reversed(outermost_first):
        stride[d] = step
        step *= max(shape[d], 1)
    return tuple(stride)


@_cached
def compact(window: Window, dtype: torch.dtype) -> Window:
    """A window with no gaps, in the same memory order, on a storage of its own."""
    if window.dense:
        return Window(window.shape, window.stride, 0, dtype)
    dims = range(len(window.shape))
    order = sorted(dims, key=lambda d: -window.stride[d]) if window.nested else dims
    return Window(window.shape, dense_strides(window.shape, order), 0, dtype)


@_cached
def at_start(window: Window) -> Window:
    """A window with the same strides, gaps included, on a storage of its own."""
    return Window(window.shape, window.stride, 0, window.dtype)


@_cached
def compact_cuts(window: Window, cuts: Cuts) -> Cuts:
    """The cuts of `compact(window)` that leave each element in the shard that holds it now."""
    if window.dense and window.numel == cuts.numel:
        return cuts
    if not window.numel:
        return chunk_cuts(0, cuts.shards)
    geometry = Window(window.shape, window.stride, window.offset, torch.uint8)
    counted = Cuts(cuts.shards, window.numel, 0, 0, (geometry, cuts))
    owners = counted.owners()
    head = counted.at(owners[0] + 1)
    second = counted.at(owners[0] + 2) - head
    chunk = max(head, second) if len(owners) <= 2 else second
    even = Cuts(cuts.shards, window.numel, chunk, (owners[0] + 1) * chunk - head)
    # The pattern repeats from shard to shard if each holds a whole number of outermost steps.
    period = 1 if window.dense else window.stride[window.order[0]]
    repeats = cuts.source is None and cuts.chunk % period == 0
    is_even = repeats or (
        len(owners) <= _FEW_SHARDS and all(even.span(i) == counted.span(i) for i in owners)
    )
    return even if is_even else counted


@_cached
def cover(window: Window, dtype: torch.dtype) -> Window:
    """A nested window of `dtype` elements that holds all of `window`, and little else."""
    if not window.numel:
        return Window.flat(0, 0, dtype)
    if window.dtype.itemsize == dtype.itemsize:
        shape = [
            size if step else 1 for size, step in zip(window.shape, window.stride, strict=True)
        ]
        unexpanded = Window(shape, window.stride, window.offset, dtype)
        if unexpanded.nested:
            return unexpanded
    start, stop = (at * window.dtype.itemsize for at in (window.offset, window.end))
    return Window.flat(start // dtype.itemsize, -(-stop // dtype.itemsize), dtype)


@_cached
def span_of(cuts: Cuts, shard: int | None) -> tuple[int, int]:
    return (0, 0) if shard is None else cuts.span(shard)


def chunk_cuts(rows: int, shards: int, row: int = 1) -> Cuts:
    """Where `torch.chunk`, and so DTensor and FSDP2, cut `rows` rows of `row` elements."""
    return Cuts(shards, rows * row, -(-rows // shards) * row)


def single_owner_cuts(numel: int, shards: int, holder: int) -> Cuts:
    """The cuts that leave all elements in one shard."""
    return Cuts(shards, numel, numel, holder * numel)


@_cached
def row_cuts(window: Window, shards: int) -> Cuts:
    """Cut a window's range of storage between slices of its outermost dimension in memory.

    A window without rows, or whose dimension 0 has size 1, goes to the first shard.
    """
    span = window.end - window.offset
    if not (window.numel and window.has_rows) or window.shape[0] == 1:
        return chunk_cuts(1, shards, span)
    d = window.order[0]
    return Cuts(shards, span, min(-(-window.shape[d] // shards) * window.stride[d], span))


@_cached
def rescale(cuts: Cuts, itemsize: int, new_itemsize: int) -> Cuts | None:
    """The same cuts in elements of another size, or None if they may split an element."""
    if itemsize == new_itemsize:
        return cuts
    lengths = [length * itemsize for length in (cuts.numel, cuts.chunk, cuts.skip)]
    if cuts.source is not None or any(length % new_itemsize for length in lengths):
        return None
    numel, chunk, skip = (length // new_itemsize for length in lengths)
    return Cuts(cuts.shards, numel, chunk, skip)


@_cached
def same_owners(lead: Window, lead_cuts: Cuts, other: Window, other_cuts: Cuts) -> bool:
    """Whether each shard surely holds the elements of `other` that pair with its part of `lead`."""
    other, owned = expand(other, lead.shape), compact_cuts(lead, lead_cuts)
    if len(owned.owners()) <= 2:
        return all(
            other_cuts.at(i) <= needed.offset and needed.end <= other_cuts.at(i + 1)
            for i in owned.owners()
            for needed in (other.select(box) for box, _ in pieces(lead, *lead_cuts.span(i)))
        )
    if other.nested and other.order == lead.order:
        return owned == compact_cuts(other, other_cuts)
    # The two may still be cut between the same rows, as a weight and a scale for each row are.
    d, other = lead.order[0], cover(other, other.dtype)
    if other.order[:1] != (d,) or len(other.shape) != len(lead.shape):
        return False
    rows = rescale(owned, 1, lead.numel // lead.shape[d])
    other_rows = rescale(compact_cuts(other, other_cuts), 1, other.numel // other.shape[d])
    return rows is not None and rows == other_rows


@_cached
def chunked_dim(window: Window, cuts: Cuts) -> int | None:
    """The dimension along which the shards of `window` are its `torch.chunk`s, if there is one."""
    if not window.nested:
        return None
    owned = compact_cuts(window, cuts)
    for d, size in enumerate(window.shape):
        if size > 1 and window.numel and d != window.order[0]:
            continue
        if owned == chunk_cuts(size, cuts.shards, window.numel // max(size, 1)):
            return d
    return None


def view_in(window: Window, buffer: torch.Tensor, start: int = 0) -> torch.Tensor:
    """View `window` in a flat `buffer` whose first element is element `start` of the storage."""
    if not window.numel:
        return buffer.new_empty_strided(window.shape, window.stride, dtype=window.dtype)
    shift = int(buffer.storage_offset()) - start
    if window.dtype == buffer.dtype:
        view = buffer.as_strided(window.shape, window.stride, window.offset + shift)
    else:
        offset = window.offset + shift * buffer.itemsize // window.dtype.itemsize
        view = buffer.new_empty(0, dtype=window.dtype)
        view.set_(buffer.untyped_storage(), offset, window.shape, window.stride)
    if window.neg:
        view = torch.ops.aten._neg_view(view)
    return view.conj() if window.conj else view


def without_repeats(tensor: torch.Tensor) -> tuple[slice, ...]:
    """An index for writing to an expanded tensor: only position 0 of each stride-0 dimension."""
    return tuple(slice(None if step else 1) for step in tensor.stride())
