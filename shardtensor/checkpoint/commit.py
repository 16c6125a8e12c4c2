"""Replacing the checkpoint in a folder, on a disk or in an object store.

[Note: replacing a checkpoint]
A save can be killed at any point, another job may be saving to the same folder, and an object store
has neither locks nor a rename for folders. Yet the folder must always hold one complete checkpoint,
and must not fill up with the leftovers of failed saves.

The file `.metadata` lists all the data files. So each save has an id, writes its data beside the
old data under names with that id, and takes effect when it replaces `.metadata`. The files of other
saves must then be removed, although those saves may still be running. So the remover stops them
first:

    A save                                  Whoever removes its files
    1. creates `.writing.<id>`              1. removes `.writing.<id>`
    2. writes its data                      2. removes `.metadata.<id>`
    3. writes `.metadata.<id>`              3. reads which save `.metadata` belongs to
    4. checks for `.writing.<id>`           4. removes the data, if that is another
    5. moves `.metadata.<id>` to `.metadata`

However these steps interleave, either the save fails at its step 4 or 5, or the remover sees at
step 3 that it has taken effect. On NFS, a host is sure to see other hosts' changes to a folder only
after it has made one itself, so step 3 always follows such a change. See [Note: cached names] in
locations.py.

Data files without `.metadata` are a damaged checkpoint, unless no save has ever finished. The
marker `.writing.first` tells the two apart: it exists from before a folder's first data file until
its first `.metadata`.
"""

import contextlib
import re
import uuid
from collections.abc import Collection, Iterable

from shardtensor.checkpoint import metadata
from shardtensor.checkpoint.locations import Folder
from shardtensor.errors import CheckpointError

_MARKER = re.compile(r"\.(?:writing|metadata)\.(\w{16})")
# The names of torch's own data files have no save id. Those of format version 1 have a shorter one.
_DATA = re.compile(r"__\d+_\d+(?:\.(\w+))?\.distcp")
_FIRST = ".writing.first"


def data_file(rank: int, save_id: str) -> str:
    return f"__{rank}_0.{save_id}.distcp"


def begin(folder: Folder) -> str:
    """Remove unfinished saves to free their space, and return the id of a new save."""
    folder.make()
    names = folder.sizes()
    if not (_FIRST in names or has_committed_data(names) or folder.has(metadata.FILE)):
        folder.write(_FIRST, b"")
    # Skip markers that are already gone: a stale listing may show that of a finished save.
    remove(folder, {old for old in _ids(_MARKER, names) if folder.remove(f".writing.{old}")})
    save_id = uuid.uuid4().hex[:16]
    folder.write(f".writing.{save_id}", b"A save is under way, or was killed.\n")
    return save_id


def has_begun(names: Collection[str]) -> bool:
    """Whether a folder with these files has a save that is under way, or was killed."""
    return _FIRST in names or bool(_ids(_MARKER, names))


def has_committed_data(names: Collection[str]) -> bool:
    """Whether any of these files may be the data of a save that has finished."""
    return _FIRST not in names and bool(_ids(_DATA, names) - _ids(_MARKER, names))


def finish(folder: Folder, save_id: str, contents: bytes, sizes: dict[str, int]) -> None:
    """Make `contents` the folder's metadata, if the data files are there with these sizes."""
    pending = f"{metadata.FILE}.{save_id}"
    with folder.create(pending) as stream:
        stream.write(contents)
        folder.make_durable(stream)
    found = folder.sizes()
    try:
        _require_not_stopped(folder, save_id)
        for name, _ in folder.shorter_than(sizes):
            raise CheckpointError(
                f"the first rank does not find the file {name} as it was written. Give every rank "
                "the same folder, on storage that they share."
            )
        folder.replace(pending, metadata.FILE)
    except Exception:
        if metadata.current_save(folder) != save_id:  # otherwise it worked, and the reply was lost
            _require_not_stopped(folder, save_id)
            raise
    with contextlib.suppress(Exception):  # the save succeeded, and the next one cleans up
        folder.remove(_FIRST)
        if metadata.current_save(folder) is not None:
            remove(folder, _ids(_MARKER, found) | _ids(_DATA, found))


def is_own(name: str) -> bool:
    """Whether a save may have made this file."""
    return name in (metadata.FILE, _FIRST) or any(p.fullmatch(name) for p in (_MARKER, _DATA))


def has_id(name: str) -> bool:
    """Whether this data file is one of ours, of any format version, and not torch's own."""
    return any(_ids(_DATA, [name]))


def remove(folder: Folder, ids: set[str | None]) -> None:
    """Stop these saves, and remove their files unless they are the folder's checkpoint."""
    if not ids:
        return
    spared: set[str | None] = set()
    for save_id in filter(None, ids):
        folder.remove(f".writing.{save_id}")
        # An object store renames by copying. If that copy has begun, the save may still take
        # effect, so its data must stay.
        if folder.remove(f"{metadata.FILE}.{save_id}") and not folder.is_local:
            spared.add(save_id)
    doomed = ids - spared - {metadata.current_save(folder) or ""}
    matches = map(_DATA.fullmatch, folder.sizes())
    folder.remove_all(match[0] for match in matches if match and match[1] in doomed)


def _require_not_stopped(folder: Folder, save_id: str) -> None:
    if not folder.has(f".writing.{save_id}"):
        raise CheckpointError(
            "another job is saving to the same folder, and has taken over. Give each job a folder "
            "of its own."
        )


def _ids(pattern: re.Pattern[str], names: Iterable[str]) -> set[str | None]:
    return {match[1] for match in map(pattern.fullmatch, names) if match}
