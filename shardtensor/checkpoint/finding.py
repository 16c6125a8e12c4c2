"""Reading a folder's metadata, and telling a missing checkpoint from a damaged or foreign one."""

import contextlib
import re
from collections.abc import Iterable

import xxhash

from shardtensor.checkpoint import commit, metadata, together
from shardtensor.checkpoint.locations import Folder
from shardtensor.comm import world
from shardtensor.errors import CheckpointError, CheckpointNotFoundError

# The file names of checkpoints in other formats.
_WEIGHTS = re.compile(
    r".*\.(?:safetensors|ckpt|gguf|keras|onnx|pth?(?:\.tar)?)"
    r"|.*(?:model|weights|checkpoint|ckpt).*\.(?:bin|pkl|npz|h5|msgpack|index|tar(?:\.gz)?)",
    re.IGNORECASE,
)
_DEEPSPEED = re.compile(r"zero_to_fp32\.py|.*mp_rank_\d+_(?:model|optim)_states\.pt")
_MOST_SUBFOLDERS = 10_000
_REMEDY = "Give a folder that shardtensor.save() or torch.distributed.checkpoint has written."


def alone(folder: Folder) -> bytes:
    """The bytes of the checkpoint's metadata, for a process that has no other ranks to ask."""
    contents = _read(folder)
    return _after_missing(folder) if contents is None else contents


def on_all_ranks(folder: Folder, action: str, consequence: str) -> bytes:
    """The bytes of the checkpoint's metadata, which are the same on every rank.

    The checkpoint counts as missing only if no rank finds it.
    """
    with together.on_all_ranks(action, consequence):
        contents = _read(folder)
    found = together.meet(action, _identity(contents))
    if set(found) == {None}:
        with together.on_all_ranks(action, consequence, is_slow=True):
            if world.rank() == 0:
                contents = _after_missing(folder)
        found = together.meet(action, _identity(contents))
    if not found.is_unanimous:
        # Rank 0 wrote the file, so prefer what it sees. Other hosts may have an older view cached,
        # and try again. See [Note: cached names] in locations.py.
        wanted = next(identity for identity in found if identity is not None)
        with together.on_all_ranks(action, consequence, is_slow=True):
            for _ in folder.attempts() if _identity(contents) != wanted else ():
                if _identity(contents := _read(folder)) == wanted:
                    break
            if _identity(contents) != wanted:
                raise CheckpointError(
                    "the ranks have found different checkpoints, or only some have found one. Give "
                    "all the same folder, on storage that they share, and load when no other job "
                    "is saving to it."
                )
    assert contents is not None
    return contents


def refuse_deepspeed(folder: Folder) -> None:
    """Raise if DeepSpeed wrote the folder, which may be that of one step or its parent."""
    names = {} if folder.is_something_else() else folder.sizes()
    if marker := next(filter(_DEEPSPEED.fullmatch, names), None):
        raise CheckpointError(
            f"its {marker} shows that DeepSpeed has written it, in a format that only DeepSpeed "
            "reads. Convert the weights with the zero_to_fp32.py that is in it or beside it, and "
            "load those. The optimizer's state cannot be carried over."
        )


def _read(folder: Folder) -> bytes | None:
    try:
        return folder.read(metadata.FILE, at_most=metadata.MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _identity(contents: bytes | None) -> int | None:
    return None if contents is None else xxhash.xxh3_64_intdigest(contents)


def _weights_among(names: Iterable[str], folder: Folder, subfolder: str = "") -> str | None:
    if weights := next(filter(_WEIGHTS.fullmatch, names), None):
        return weights
    links = folder.link_targets(subfolder) if folder.is_local else {}
    return next((name for name, target in links.items() if _WEIGHTS.fullmatch(target)), None)


def _checkpoint_below(folder: Folder) -> str | None:
    """The nearest checkpoint in a subfolder, as when a run's folder holds one for each step."""
    for count, name in enumerate(folder.subfolders()):
        if count == _MOST_SUBFOLDERS:
            raise CheckpointError(
                f"there is no {metadata.FILE} file in it, and it has too many subfolders to tell "
                "whether one of them holds a checkpoint. Give the checkpoint a folder of its own."
            )
        with contextlib.suppress(PermissionError, IsADirectoryError):
            if folder.is_broken_link(name):
                raise CheckpointError(
                    f"there is no {metadata.FILE} file in it, and its {name} is a broken link, "
                    "which may have led to a checkpoint. Mend the link, or remove it to start "
                    "afresh."
                )
            names = folder.sizes(name)
            if folder.has(f"{name}/{metadata.FILE}") or commit.has_committed_data(names):
                return name
            if weights := _weights_among(names, folder, name):
                return f"{name}/{weights}"
    return None


def _after_missing(folder: Folder) -> bytes:
    """Raise the error that says what the folder holds, unless its metadata turns up after all."""
    absent = f"there is no {metadata.FILE} file in it"
    if folder.is_something_else():
        raise CheckpointError(f"it is a file or a broken link, and not a folder. {_REMEDY}")
    if folder.is_broken_link(metadata.FILE):
        raise metadata.Damage(f"its {metadata.FILE} is a link to a file that does not exist.")
    refuse_deepspeed(folder)
    names = folder.sizes()
    for _ in folder.attempts() if metadata.FILE in names else ():
        if (contents := _read(folder)) is not None:
            return contents
    if f"__0{metadata.FILE}" in names:
        raise CheckpointError(
            "torch has written it with use_collectives=False, so no file lists all of its parts. "
            "Load it with torch.distributed.checkpoint.load(), and save it again."
        )
    if metadata.FILE in names or commit.has_committed_data(names):
        raise metadata.Damage(
            f"{absent}, but it has the data files of a checkpoint. Use another checkpoint, or "
            "remove the folder to start afresh."
        )
    if other := _checkpoint_below(folder) or _weights_among(names, folder):
        raise CheckpointError(
            f"{absent}, but its {other} looks like a checkpoint. {_REMEDY} To start afresh, give "
            "the checkpoint a folder of its own."
        )
    folder.require_bucket()
    unfinished = ", since no save to it has finished" * commit.has_begun(names)
    raise CheckpointNotFoundError(f"{absent}{unfinished}. {_REMEDY}")
