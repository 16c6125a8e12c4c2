"""Ranges, windows and pieces. Pure arithmetic: nothing here knows of ranks or of memory.

[Note: windows and cuts]
A tensor is a window (shape, strides, offset) on a flat storage. Only the storage is cut: shard
`i` holds the elements `cuts[i]:cuts[i + 1]`. The part of a window inside one shard is a few
boxes of the window's index space, its pieces. Counted in memory order, which is the order
that torch fills a tensor in, that part is one run of the window's elements.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

Cuts = tuple[int, ...]
Box = tuple[slice, ...]

_cached = functools.lru_cache(maxsize=8192)


class Window:
    """Where a tensor's elements lie in its storage, and how to read them. Immutable."""

    __slots__ = (
        "conj", "dense", "dtype", "end", "is_simple", "key", "neg", "nested", "numel", "offset",
        "order", "shape", "stride",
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
        # The dimensions that matter, outermost in memory first.
        self.order = tuple(
            sorted((d for d, size in enumerate(shape) if size > 1), key=lambda d: -stride[d])
        )
        extent, nested = 1, True
        for d in reversed(self.order):
            nested &= stride[d] >= extent
            extent += (shape[d] - 1) * stride[d]
        # One past the last element's position.
        self.end = offset + extent if self.numel else offset
        # Each step of a dimension clears all the inner ones, so no element is visited twice.
        self.nested = nested or not self.numel
        self.dense = self.nested and self.end - offset == self.numel
        self.is_simple = bool(self.dense and shape and not (offset or dtype.is_complex or neg))
        # The same number in every process, which Python's hash of a dtype is not.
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

    def covers(self, numel: int, dtype: torch.dtype) -> bool:
        """Whether this window is exactly a storage of `numel` elements of `dtype`."""
        plain = self.dtype == dtype and not (self.conj or self.neg)
        return plain and self.dense and self.offset == 0 and self.numel == numel

    def overlaps(self, other: "Window") -> bool:
        """Whether the spans of two windows on one storage meet."""
        mine, theirs = self.dtype.itemsize, other.dtype.itemsize
        return self.offset * mine < other.end * theirs and other.offset * theirs < self.end * mine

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
def compact_cuts(window: Window, cuts: Cuts) -> Cuts:
    """The cuts of `compact(window)` that leave each element with its owner."""
    return tuple(count_below(window, cut) for cut in cuts)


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


def chunk_bounds(size: int, shards: int) -> Cuts:
    """Where `torch.chunk`, and so DTensor and FSDP2, cut a dimension."""
    chunk = -(-size // shards)
    return tuple(min(i * chunk, size) for i in range(shards + 1))


@_cached
def row_cuts(window: Window, shards: int) -> Cuts:
    """Cut a dense window by rows: those of dimension 0, unless another is outside it in memory."""
    if not window.shape or not window.numel:
        return (0, *[window.numel] * shards)
    rows = window.shape[0] if window.shape[0] == 1 else window.shape[window.order[0]]
    return tuple(row * (window.numel // rows) for row in chunk_bounds(rows, shards))


@_cached
def rescale(cuts: Cuts, itemsize: int, new_itemsize: int) -> Cuts | None:
    """The same cuts in elements of another size, or None if they would split an element."""
    if any(cut * itemsize % new_itemsize for cut in cuts):
        return None
    return tuple(cut * itemsize // new_itemsize for cut in cuts)


@_cached
def same_owners(lead: Window, lead_cuts: Cuts, other: Window, other_cuts: Cuts) -> bool:
    """Whether every shard holds all the elements of `other` that pair with its part of `lead`."""
    other = expand(other, lead.shape)
    for i in range(len(lead_cuts) - 1):
        for piece in pieces(lead, lead_cuts[i], lead_cuts[i + 1]):
            needed = other.select(piece.box)
            if needed.offset < other_cuts[i] or needed.end > other_cuts[i + 1]:
                return False
    return True


@_cached
def chunked_dim(window: Window, cuts: Cuts) -> int | None:
    """The dimension along which the shards of `window` are its `torch.chunk`s, if there is one."""
    if not window.nested:
        return None
    owned = compact_cuts(window, cuts)
    for d, size in enumerate(window.shape):
        if size > 1 and window.numel and d != window.order[0]:
            continue
        row = window.numel // max(size, 1)
        if owned == tuple(bound * row for bound in chunk_bounds(size, len(cuts) - 1)):
            return d
    return None


def lay(window: Window, buffer: torch.Tensor, start: int = 0) -> torch.Tensor:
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
