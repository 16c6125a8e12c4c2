"""Checking a checkpoint's files for damage, a block at a time, without loading any tensor."""

import io
import math
from collections.abc import Iterator
from typing import Any

from shardtensor.checkpoint.reader import Saved
from shardtensor.progress import Advance


def damage_in(saved: Saved, advance: Advance) -> Iterator[str]:
    """Yield a sentence for each fault that the checkpoint has."""
    for key in saved.entries:
        entry = saved.tensor(key)
        if entry and sum(math.prod(chunk.sizes) for chunk in entry.chunks) < entry.size.numel():
            yield f"It holds only a part of {key}."
    incomplete = dict(saved.incomplete_files())
    for name, places in saved.places().items():
        if name in incomplete:
            yield f"Its file {name} is {incomplete[name]}."
            advance(sum(place.length for place, _ in places))
            continue
        with saved.folder.open(name) as stream:
            for place, index in places:
                is_intact = saved.is_intact(
                    name, place, _Record(stream, place.offset, place.length)
                )
                if not is_intact:
                    yield f"Its file {name} is damaged at {index.fqn}."
                advance(place.length)


class _Record(io.RawIOBase):
    """The bytes of one stored chunk or object, presented as a file of their own."""

    def __init__(self, stream: Any, offset: int, length: int) -> None:
        self._stream, self._offset, self._length, self._at = stream, offset, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max((0, self._at, self._length)[whence] + offset, 0), self._length)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = self._length - self._at
        self._stream.seek(self._offset + self._at)
        data = self._stream.read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data
