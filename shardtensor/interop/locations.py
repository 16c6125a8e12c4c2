"""What a path from the user stands for: a local folder, or one behind a URL."""

import glob
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from shardtensor.errors import UsageError

PathLike = str | os.PathLike[str]

# `Path("s3://bucket")` keeps only one of the slashes.
_URL = re.compile(r"[a-zA-Z][\w+.:-]+:/(?P<second>/)?")
# Small neighbours in a remote file arrive in one request.
_READ_AHEAD = 4 << 20


def local_folder(path: PathLike, caller: str) -> Path:
    if _URL.match(_text_of(path)):
        raise UsageError(f"{caller} writes to a local folder, and {path} is a URL.")
    return Path(os.path.expanduser(path))


class Folder:
    """The files directly in a folder, through fsspec."""

    def __init__(self, path: PathLike) -> None:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        self._shown = text = _text_of(path)
        if not (url := _URL.match(text)):
            self._system, self._path = LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
        elif not url["second"] or glob.has_magic(text):
            raise UsageError(
                f"{text} is not a folder's URL. Give one such as 's3://bucket/run', as a string "
                "and not a Path, without any of the characters *?[."
            )
        else:
            try:
                self._system, self._path = fsspec.url_to_fs(text)
            except (ImportError, ValueError) as error:
                raise UsageError(f"fsspec cannot open {text}: {error}") from error
        self.is_local = isinstance(self._system, LocalFileSystem)

    def __str__(self) -> str:
        return self._shown

    def make(self) -> None:
        if not self._system.isdir(self._path):
            self._system.makedirs(self._path, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        """The size of each file, by name."""
        self._system.invalidate_cache()
        try:
            entries = self._system.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"]): entry["size"] for entry in entries}

    def has(self, name: str) -> bool:
        self._system.invalidate_cache()
        return self._system.exists(self._of(name))

    def read(self, name: str, *, last: int | None = None) -> bytes:
        """A file's bytes, or the `last` few."""
        self._system.invalidate_cache()
        start = last and max(self._system.size(self._of(name)) - last, 0)
        return self._system.cat_file(self._of(name), start=start)

    def open(self, name: str) -> Any:
        return self._system.open(self._of(name), "rb", block_size=_READ_AHEAD)

    def create(self, name: str) -> Any:
        return self._system.open(self._of(name), "wb")

    def start_flushing(self, stream: Any, offset: int, length: int) -> None:
        """Let the disk work on these bytes while the next are made, and not only at the end."""
        if self.is_local and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

    def make_durable(self, stream: Any) -> None:
        """Call this before closing a new file. An object store needs only the closing."""
        if self.is_local:
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, source: str, target: str) -> None:
        """Readers see all of the old `target` or all of the new, also after a power cut."""
        if not self.is_local:
            self._system.mv(self._of(source), self._of(target))
            return
        sync_folder(self._path)
        os.replace(self._of(source), self._of(target))
        sync_folder(self._path)

    def remove(self, name: str) -> bool:
        """Returns whether the file was there."""
        try:
            if was_there := self.has(name):
                self._system.rm_file(self._of(name))
        except FileNotFoundError:
            return True
        return was_there

    def _of(self, name: str) -> str:
        return posixpath.join(self._path, name)


def sync_folder(folder: PathLike) -> None:
    """Make the renames in a folder survive a power cut, where the platform can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass


def _text_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"The path must be a string or a Path, not {type(path).__name__}.")
    return os.fspath(path)
