"""Putting a checkpoint under its name, which Lightning expects to be one complete file.

Lightning resumes from the newest name that it finds, so an unfinished folder must not have one. A
folder is therefore written under a hidden name and then renamed, unless it replaces an earlier
folder, which is atomic; see [Note: replacing a checkpoint] in checkpoint/commit.py. An object store
cannot rename, but can hold a file and a folder of the same name. The folder then wins.

Only rank 0 calls these functions.
"""

import os
import shutil
import uuid
from pathlib import Path

import xxhash

from shardtensor.checkpoint import commit, metadata
from shardtensor.checkpoint.locations import Folder, sync_folder
from shardtensor.errors import CheckpointError


def is_folder(path: str) -> bool:
    """Whether it is a sharded checkpoint, or the remains of one."""
    folder = Folder(path)
    return folder.has(metadata.FILE) or (not folder.is_file() and bool(folder.sizes()))


def prepare(path: str, *, as_folder: bool) -> str:
    """The path at which to write the checkpoint that is to be named `path`. Pass it to `finish`."""
    folder, place = Folder(path), _place(path)
    if not as_folder and not (place and place.is_symlink()) and is_folder(path):
        for name in (name for name in folder.sizes() if not commit.is_own(name)):
            raise CheckpointError(
                f"it is a folder that holds {name}, which is no part of a checkpoint. Give the "
                "file a name of its own."
            )
    if place is None or (not place.is_symlink() and place.is_dir() == as_folder):
        return path
    return str(_hidden(place, "new"))


def finish(path: str, written: str, *, as_folder: bool) -> None:
    """Rename `written` to `path`, and remove whatever had that name before."""
    folder, place = Folder(path), _place(path)
    if place is None and as_folder and folder.is_file():
        folder.remove_file()
    elif place is None and not as_folder:
        _empty(folder)
    elif place is not None and written != path:
        # No rename puts a folder in the place of a file, or the other way round.
        if was_there := os.path.lexists(place):
            os.rename(place, earlier := _hidden(place, "earlier"))
        try:
            os.rename(written, place)
        except OSError:
            if was_there:
                os.rename(earlier, place)
            raise
        sync_folder(place.parent)
        _clear_hidden(place)


def remove(path: str) -> None:
    """Remove a folder, or a link to one. A local one is hidden first, so none is seen half gone."""
    if (place := _place(path)) is None:
        _empty(Folder(path))
    else:
        os.rename(place, _hidden(place, "earlier"))
        _clear_hidden(place)


def _place(path: str) -> Path | None:
    return Folder(path).local_path


def _prefix(place: Path) -> str:
    """The prefix of hidden names. It hashes the name, since Lightning finds files by substring."""
    return f".shardtensor-{xxhash.xxh32_hexdigest(os.fsencode(place.name))}-"


def _hidden(place: Path, kind: str) -> Path:
    """A new name that no NFS client has cached; see [Note: cached names]."""
    return place.with_name(f"{_prefix(place)}{kind}-{uuid.uuid4().hex[:8]}")


def _clear_hidden(place: Path) -> None:
    """Remove all hidden files and folders for this name, including those of killed saves."""
    for hidden in place.parent.glob(f"{_prefix(place)}*"):
        if hidden.is_symlink() or not hidden.is_dir():
            hidden.unlink()
        else:
            shutil.rmtree(hidden, ignore_errors=True)


def _empty(folder: Folder) -> None:
    if folder.remove(metadata.FILE) or not folder.is_file():
        folder.remove_all(filter(commit.is_own, folder.sizes()))
