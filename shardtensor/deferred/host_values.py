"""Values in host memory that a deferred write will copy later."""

import functools
import os
import weakref
from typing import ClassVar, NamedTuple

import torch
import xxhash
from torch import Tensor

from shardtensor import memory
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Box, Window

# Each range of this many bytes has a checksum, so that a rank checks only the rows that it reads.
_RUN_BYTES = 1 << 20


class MappedFile(NamedTuple):
    path: str
    inode: int
    # The offset in the file at which the tensor's storage ends.
    end: int

    @property
    def is_cut_short(self) -> bool:
        """Whether the file has been truncated. Reading the mapping would then kill the process."""
        status = os.stat(self.path) if os.path.exists(self.path) else None
        return status is not None and status.st_ino == self.inode and status.st_size < self.end


def mapped_file(plain: Tensor) -> MappedFile | None:
    """The file that a tensor lies in, if it is mapped privately, as by `torch.load(mmap=True)`."""
    storage = plain.untyped_storage()
    if not plain.is_cpu or storage.resizable() or not os.path.exists("/proc/self/maps"):
        return None
    address = storage.data_ptr()
    with open("/proc/self/maps", errors="surrogateescape") as mappings:
        for line in mappings:
            span, access, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            start, stop = (int(edge, 16) for edge in span.split("-"))
            if start <= address < stop and int(inode) and access.endswith("p"):
                end = int(offset, 16) + address - start + storage.nbytes()
                return MappedFile(path[0], int(inode), end)
    return None


class HostValues:
    """A tensor's values. Those in a mapped file are borrowed, not copied, and checked when read."""

    borrowed: ClassVar["weakref.WeakSet[HostValues]"] = weakref.WeakSet()

    def __init__(self, plain: Tensor, *, is_ours: bool) -> None:
        """`is_ours` says that nobody else can write to `plain`, so a CPU tensor needs no copy."""
        self._file = mapped_file(plain)
        self._tensor = plain.detach().to("cpu", copy=not (is_ours or self._file))
        self._window = Window.of(self._tensor)
        if self._file is not None and self._checksums:
            HostValues.borrowed.add(self)

    def __getitem__(self, box: Box) -> Tensor:
        if self._file is not None:
            self._require_unchanged(self._window.select(box))
        return self._tensor[box]

    @property
    def digest(self) -> int:
        """A hash of the layout and values, which is the same in every process."""
        window = self._window
        layout = Window(window.shape, window.stride, 0, window.dtype).key
        return hash((layout, *self._checksums))

    def stop_borrowing(self) -> None:
        """Copy the values out of the file. If they have changed, leave that to a read to report."""
        if self._is_unchanged(self._window):
            window, self._file = self._window, None
            self._tensor = self._span().clone().as_strided(window.shape, window.stride)
            self._window = Window.of(self._tensor)
        HostValues.borrowed.discard(self)

    @functools.cached_property
    def _checksums(self) -> list[int]:
        return list(map(self._checksum_at, range(0, self._span().nbytes, _RUN_BYTES)))

    def _span(self) -> Tensor:
        return self._tensor.as_strided((self._window.end - self._window.offset,), (1,))

    def _checksum_at(self, start: int) -> int:
        run = self._span().view(torch.uint8)[start : start + _RUN_BYTES]
        return xxhash.xxh3_64_intdigest(memory.host_bytes(run))

    def _is_unchanged(self, part: Window) -> bool:
        first, last = (
            (edge - self._window.offset) * part.dtype.itemsize for edge in (part.offset, part.end)
        )
        return not (self._file and self._file.is_cut_short) and all(
            self._checksum_at(start) == self._checksums[start // _RUN_BYTES]
            for start in range(first - first % _RUN_BYTES, last, _RUN_BYTES)
        )

    def _require_unchanged(self, part: Window) -> None:
        if self._file is not None and not self._is_unchanged(part):
            raise UnsupportedError(
                f"A weight was loaded from {self._file.path}, and that file, or the loaded tensor, "
                "has been changed since. `shardtensor run` reads such weights only when they are "
                "sharded or first used. Make the change after that, or pass --build-whole."
            )
