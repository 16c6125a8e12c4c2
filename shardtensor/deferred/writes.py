"""The kinds of deferred write, and `Contents`, the log of them.

A write's `window` is the shape, strides and offset of its target in the flat storage. See
[Note: deferred contents] in `__init__.py`.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import rng
from shardtensor.deferred.host_values import HostValues
from shardtensor.deferred.settings import Settings
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.layout import Window

# In the arguments of an `Elementwise`, this stands for the tensor that is written to.
TARGET: Any = object()


@dataclass(frozen=True, eq=False)
class Contents:
    """One version of a flat storage, as a log of writes. Elements never written are undefined."""

    numel: int
    dtype: torch.dtype
    device: torch.device
    # The previous version and the latest write. This is a linked list, so versions share their
    # past.
    last: "tuple[Contents, Write] | None" = field(default=None, repr=False)
    # The length of the longest chain of other contents that these are computed from.
    depth: int = 0
    # The largest number of `Copy` writes in any such chain.
    copies: int = 0
    # How many writes the log has.
    length: int = 0
    # The bytes of plain tensors that this log and those that it reads keep alive, by `log`.
    kept: Mapping[object, int] = field(default_factory=dict, repr=False)
    # Identifies the log: all versions of one storage have the same object.
    log: object = field(default_factory=object, repr=False)
    # Larger than that of any contents which these depend on.
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def writes(self) -> "tuple[Write, ...]":
        found, contents = [], self
        while contents.last is not None:
            contents, write = contents.last
            found.append(write)
        return tuple(reversed(found))

    @property
    def kept_bytes(self) -> int:
        return sum(self.kept.values())

    def after(self, write: "Write") -> "Contents":
        if isinstance(write, Elementwise | Copy):
            write = write._replace(settings=Settings.now())
        depth, copies, kept = self.depth, self.copies, self.kept
        for view in views_in(write):
            depth = max(depth, view.contents.depth + 1)
            copies = max(copies, view.contents.copies + isinstance(write, Copy))
            if more := {log: n for log, n in view.contents.kept.items() if n > kept.get(log, 0)}:
                kept = {**kept, **more}
        if own := _bytes_kept_by(write):
            kept = {**kept, self.log: kept.get(self.log, 0) + own}
        facts = depth, copies, self.length + 1, kept, self.log
        return Contents(self.numel, self.dtype, self.device, (self, write), *facts)


@dataclass(frozen=True)
class View:
    """An operand that is itself deferred."""

    contents: Contents
    window: Window


@dataclass(frozen=True, eq=False)
class Part:
    """An operand in memory: a window on a storage, of which `buffer` begins at element `start`."""

    window: Window
    buffer: Tensor
    start: int

    @staticmethod
    def of(plain: Tensor) -> "Part":
        return Part(Window.of(plain), plain, int(plain.storage_offset()))


class Fill(NamedTuple):
    window: Window
    value: Any


class Draw(NamedTuple):
    """Random values, in the memory order of the window."""

    window: Window
    values: rng.Draw


class Elementwise(NamedTuple):
    """An in-place call on `TARGET`, or else a call whose result is the dense window.

    Each `View` among the arguments is dense, and has the window's shape and strides.
    """

    window: Window
    op: Op
    args: Args
    kwargs: Kwargs
    # The settings at the time of the call. `Contents.after` records them.
    settings: Settings | None = None


class Copy(NamedTuple):
    """A copy, with a cast, from a source of the window's shape. `cat` is one for each input."""

    window: Window
    source: Tensor | HostValues | View
    settings: Settings | None = None


class Scatter(NamedTuple):
    addresses: Tensor
    values: Tensor
    accumulate: bool


class FileRead(NamedTuple):
    """Fills all of the storage from a file, starting at byte `offset`."""

    file: Path
    offset: int
    # From `os.stat`, to notice that the file has been replaced.
    stamp: tuple[int, ...]


Write = Fill | Draw | Elementwise | Copy | Scatter | FileRead


def _bytes_kept_by(write: Write) -> int:
    fields = (*write.args, *write.kwargs.values()) if isinstance(write, Elementwise) else write
    tensors = (field.buffer if isinstance(field, Part) else field for field in fields)
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def views_in(write: Write) -> list[View]:
    if isinstance(write, Elementwise):
        return [a for a in (*write.args, *write.kwargs.values()) if isinstance(a, View)]
    return [write.source] if isinstance(write, Copy) and isinstance(write.source, View) else []


def host_values_in(contents: Contents) -> list[HostValues]:
    """All `HostValues` that `contents` depends on, in an order that only the writes decide."""
    found, pending, seen = [], [contents], {contents}
    for write in (write for current in pending for write in current.writes):
        if isinstance(write, Copy) and isinstance(write.source, HostValues):
            found.append(write.source)
        for view in views_in(write):
            if view.contents not in seen:
                seen.add(view.contents)
                pending.append(view.contents)
    return found
