"""Access to a checkpoint's folder, which may be local or behind a URL.

[Note: cached names]
A local folder may be on NFS, whose rules are in nfs(5). A host caches listings, sizes, and the fact
that a name is missing, for up to a minute by default. Only opening a file asks the server, and then
sees all that another host wrote before closing it. So a listing is a hint, and a file counts as
missing or short only once opening it says so. That answer is exact for a name that this host cannot
have looked up before it existed, such as one with a save's id. For any other name, a rank that has
learnt from another rank that the file exists tries again until the cache has expired.
"""

import collections
import contextlib
import glob
import logging
import os
import posixpath
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardtensor.comm.trace import format_bytes
from shardtensor.errors import CheckpointError, UsageError

PathLike = str | os.PathLike[str]

# `Path("s3://bucket")` keeps only one of the slashes.
_URL = re.compile(r"[a-zA-Z][\w+.:-]+:/(?P<second>/)?")
# The block size for remote reads, so that small neighbouring records arrive in one request.
_READ_AHEAD = 4 << 20
# NFS's default for `acdirmax`, and a margin.
CACHE_SECONDS = 65.0
_PAUSE_SECONDS = 0.25
# How long to wait for an object store's copy, and how many of its last bytes show that it is done.
_COPY_SECONDS, _COMPARED_BYTES = 600.0, 64

_log = logging.getLogger("shardtensor")


def local_folder(path: PathLike, caller: str) -> Path:
    if _URL.match(_text_of(path)):
        raise UsageError(f"{caller} writes to a local folder, and {path} is a URL.")
    return Path(os.path.expanduser(path))


class Folder:
    """The files directly in a folder, through fsspec."""

    def __init__(self, path: PathLike) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self._shown = text = _text_of(path)
        if not (url := _URL.match(text)):
            self._system, self._path = LocalFileSystem(), _absolute(os.path.expanduser(text))
        elif not url["second"] or glob.has_magic(text):
            raise UsageError(
                f"{text} is not a folder's URL. Give one such as 's3://bucket/run', as a string "
                "and not a Path, without any of the characters *?[."
            )
        else:
            try:
                self._system, self._path = _uncached(text)
            except (ImportError, ValueError) as error:
                raise UsageError(f"fsspec cannot open {text}: {error}") from error
        self.is_local = isinstance(self._system, LocalFileSystem)
        # An object store's paths begin with a bucket, and those of other systems with a slash.
        if not self._system.root_marker:
            self._path = self._path.lstrip("/")
        self._bucket = "" if self.is_local else self._path.partition("/")[0]

    def __str__(self) -> str:
        return self._shown

    @property
    def local_path(self) -> Path | None:
        return Path(self._path) if self.is_local else None

    def make(self) -> None:
        """Make the folder, but never its bucket: a typo would send the weights to a new one."""
        self._system.invalidate_cache()
        if not self._system.isdir(self._path) and not self._lacks_bucket():
            self._system.makedirs(self._path, exist_ok=True)

    def is_something_else(self) -> bool:
        """Whether the path is a file, or leads through a link to nowhere."""
        if not self.is_local:
            return self._system.isfile(self._path) and not self._system.isdir(self._path)
        nearest = next(
            p for p in (Path(self._path), *Path(self._path).parents) if os.path.lexists(p)
        )
        return not nearest.is_dir()

    def is_broken_link(self, name: str) -> bool:
        path = Path(self._of(name))
        return self.is_local and path.is_symlink() and not path.exists()

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The size of each file, by name. This is only a hint; see [Note: cached names]."""
        return {name: entry["size"] for name, entry in self._listing(subfolder).items()}

    def link_targets(self, subfolder: str = "") -> dict[str, str]:
        """For each link, the last part of the path that it leads to."""
        links = (name for name, entry in self._listing(subfolder).items() if entry.get("islink"))
        return {n: os.path.basename(self._real(posixpath.join(subfolder, n))) for n in links}

    def subfolders(self) -> Iterator[str]:
        """The relative paths of subfolders and broken links, breadth first and in reverse order."""
        waiting, seen = collections.deque([""]), {self._real("")}
        while waiting:
            parent = waiting.popleft()
            with contextlib.suppress(PermissionError):  # as for the `lost+found` of a new volume
                for name, entry in sorted(self._listing(parent).items(), reverse=True):
                    path = posixpath.join(parent, name)
                    if entry["type"] == "file" or (
                        self.is_local and os.path.isfile(self._of(path))
                    ):
                        continue
                    if (real := self._real(path)) not in seen:
                        seen.add(real)
                        yield path
                        if entry["type"] == "directory" or (self.is_local and os.path.isdir(real)):
                            waiting.append(path)

    def size(self, name: str) -> int | None:
        """A file's size, bypassing cached listings, or None if there is no such file."""
        self._system.invalidate_cache()
        try:
            if not self.is_local:
                return self._system.size(self._of(name))
            with self.open(name) as stream:
                return stream.seek(0, os.SEEK_END)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def has(self, name: str) -> bool:
        return self.size(name) is not None

    def shorter_than(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, int | None]]:
        """The files that are missing or shorter than in `sizes`, each with its size or None."""
        listed = self.sizes()
        for name, least in sizes.items():
            if listed.get(name, -1) < least and ((size := self.size(name)) is None or size < least):
                yield name, size

    def attempts(self) -> Iterator[None]:
        """Yield once, and then again for as long as a cache could hide what another host did."""
        deadline = time.monotonic() + CACHE_SECONDS
        yield
        if self.is_local:
            _log.warning(
                "Waiting up to %.0f s for this host to see all of %s.", CACHE_SECONDS, self
            )
        while self.is_local and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            yield

    def read(self, name: str, *, at_most: int) -> bytes:
        """A file's bytes. Raises without reading it if it has more than `at_most`."""
        self._system.invalidate_cache()
        with self.open(name) as stream:
            if (size := stream.seek(0, os.SEEK_END)) > at_most:
                raise CheckpointError(
                    f"its {name} file has {format_bytes(size)}, and at most "
                    f"{format_bytes(at_most)} are read. Use another checkpoint."
                )
            stream.seek(0)
            return stream.read(size)

    def read_end(self, name: str, count: int) -> bytes:
        self._system.invalidate_cache()
        with self.open(name) as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - count, 0))
            return stream.read()

    def open(self, name: str) -> Any:
        return self._system.open(self._of(name), "rb", block_size=_READ_AHEAD)

    def create(self, name: str) -> Any:
        """Open a new file. If another host made the folder, wait until this one sees it."""
        for _ in self.attempts():
            try:
                return self._system.open(self._of(name), "wb")
            except FileNotFoundError as error:
                failure = error
        raise CheckpointError(
            "this rank does not find the folder. Give every rank the same folder, on storage that "
            "they share."
        ) from failure

    def write(self, name: str, contents: bytes) -> None:
        try:
            with self.create(name) as stream:
                stream.write(contents)
        except (FileNotFoundError, CheckpointError):
            self.require_bucket()
            raise

    def require_bucket(self) -> None:
        if not self._bucket:
            return
        # Try `ls` after `info`. For a role that may not read a bucket's metadata, gcsfs's `info`
        # lists the bucket, and reports an empty one as missing.
        for ask in (self._system.info, self._system.ls):
            try:
                ask(self._bucket)
                return
            except FileNotFoundError as error:
                failure = error
            except OSError as error:
                if not _is_forbidden(error):
                    raise
                return  # a role may have the right to write, and not to see the bucket
        raise CheckpointError(
            f"the bucket {self._bucket} does not exist. Check its name, or create it first."
        ) from failure

    def start_flushing(self, stream: Any, offset: int, length: int) -> None:
        """Start writing these bytes to disk now, so that the final `fsync` has less to wait for."""
        if self.is_local and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

    def make_durable(self, stream: Any) -> None:
        """Call this before closing a new file. An object store needs only the closing."""
        if self.is_local:
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, source: str, target: str) -> None:
        """Rename atomically. Even after a power cut, `target` is either the old file or the new."""
        if self.is_local:
            sync_folder(self._path)
            os.replace(self._of(source), self._of(target))
            sync_folder(self._path)
        elif self._bucket:
            self._copy_and_wait(source, target)
            self.remove_all([source])
        else:
            self._system.mv(self._of(source), self._of(target))

    def _copy_and_wait(self, source: str, target: str) -> None:
        """Wait until the copy is complete: Azure copies asynchronously, and needs the source."""
        end, deadline = self.read_end(source, _COMPARED_BYTES), time.monotonic() + _COPY_SECONDS
        self._system.cp_file(self._of(source), self._of(target))
        while not (self.has(target) and self.read_end(target, _COMPARED_BYTES) == end):
            if time.monotonic() > deadline or not self.has(source):
                raise CheckpointError(f"the store has not finished writing {target}. Save again.")
            time.sleep(_PAUSE_SECONDS)

    def remove_all(self, names: Iterable[str]) -> None:
        """Remove those of these files that are there. An object store takes many in one request."""
        paths = [self._of(name) for name in names]
        if self._bucket and paths:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm(paths)
        for path in () if self._bucket else paths:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(path)

    def is_file(self) -> bool:
        """Whether the path itself is a file. In an object store it may be a folder as well."""
        self._system.invalidate_cache()
        return self._system.isfile(self._path)

    def remove_file(self) -> None:
        self._system.rm_file(self._path)

    def remove(self, name: str) -> bool:
        """Remove a file, and return whether it was there."""
        try:
            if was_there := self.has(name):
                self._system.rm_file(self._of(name))
        except FileNotFoundError:
            return True
        return was_there

    def _lacks_bucket(self) -> bool:
        return bool(self._bucket) and not self._system.exists(self._bucket)

    def _listing(self, inside: str = "") -> dict[str, Any]:
        self._system.invalidate_cache()
        try:
            entries = self._system.ls(self._of(inside) if inside else self._path, detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in entries}

    def _real(self, name: str) -> str:
        return os.path.realpath(self._of(name)) if self.is_local else name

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


def _is_forbidden(error: OSError) -> bool:
    return isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # as gcsfs says


def _absolute(path: str) -> str:
    """An absolute path, with `link/..` resolved through the link, as the operating system does.

    Earlier releases dropped `link/..` from the text. If only that path exists, it is used.
    """
    beside_link, parts = os.path.abspath(path), Path(path).absolute().parts
    if ".." not in parts:
        return beside_link
    rest = len(parts) - parts[::-1].index("..")
    resolved = os.path.join(os.path.realpath(Path(*parts[:rest])), *parts[rest:])
    return beside_link if os.path.exists(beside_link) and not os.path.exists(resolved) else resolved


def _uncached(url: str) -> tuple[Any, str]:
    """The file system and the path of a URL, without the caches in its chain.

    fsspec's caches never fetch a name again once they have it, but every save rewrites `.metadata`.
    """
    import fsspec
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.dirfs import DirFileSystem

    def is_cache(link: str) -> bool:
        protocol, _, path = link.partition("://")
        if protocol not in fsspec.available_protocols():
            return False
        if (found := issubclass(fsspec.get_filesystem_class(protocol), CachingFileSystem)) and path:
            raise ValueError("a cache could return an earlier save, so give the URL behind it.")
        return found

    system, path = fsspec.url_to_fs("::".join(p for p in url.split("::") if not is_cache(p)))
    while isinstance(system, DirFileSystem):  # it hides the bucket, and caches listings
        system, path = system.fs, posixpath.join(system.path, path.lstrip("/")).rstrip("/")
    return system, path


def _text_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"The path must be a string or a Path, not {type(path).__name__}.")
    if not os.fspath(path):
        raise UsageError(
            "The path is empty, as from a variable that is not set. For this folder, give '.'."
        )
    return os.fspath(path)
