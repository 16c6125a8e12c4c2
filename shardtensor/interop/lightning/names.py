"""Giving a checkpoint its name, which Lightning takes for that of one file that is always whole.

It resumes from the newest name that it finds. So a folder is written under a hidden name beside
its own, unless it can replace an earlier one from within; see [Note: replacing a checkpoint].
An object store cannot rename, but holds a file and a folder of one name. Then the folder counts.
Only the first rank calls what is here.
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
    """Where to write what is to get this name. Pass that to `finish`."""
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
    """Give what has been written its name, and remove whatever had that before."""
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
    """Remove a folder, or a link to one. Its name goes first."""
    if (place := _place(path)) is None:
        _empty(Folder(path))
    else:
        os.rename(place, _hidden(place, "earlier"))
        _clear_hidden(place)


def _place(path: str) -> Path | None:
    return Folder(path).local_path


def _prefix(place: Path) -> str:
    """It has no part of the name, since Lightning finds some checkpoints by such parts."""
    return f".shardtensor-{xxhash.xxh32_hexdigest(os.fsencode(place.name))}-"


def _hidden(place: Path, kind: str) -> Path:
    """A name that no host has looked up before; see [Note: cached names]."""
    return place.with_name(f"{_prefix(place)}{kind}-{uuid.uuid4().hex[:8]}")


def _clear_hidden(place: Path) -> None:
    """Those of saves to this name that were killed go too."""
    for hidden in place.parent.glob(f"{_prefix(place)}*"):
        if hidden.is_symlink() or not hidden.is_dir():
            hidden.unlink()
        else:
            shutil.rmtree(hidden, ignore_errors=True)


def _empty(folder: Folder) -> None:
    if folder.remove(metadata.FILE) or not folder.is_file():
        folder.remove_all(filter(commit.is_own, folder.sizes()))
