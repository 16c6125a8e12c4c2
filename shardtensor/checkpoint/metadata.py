"""The file `.metadata`: torch's table of contents, with our notes in it and a checksum after it.

The notes are a dictionary of what torch does not record, such as checksums and tied weights. Torch
ignores them and the final checksum, so the folder stays a standard checkpoint.
"""

import io
import math
import pickle
import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash

from shardtensor.checkpoint.locations import Folder
from shardtensor.errors import CheckpointError

FILE = ".metadata"
VERSION = 2
# The limit on the file's size. It is enough for about forty million chunks, and unpickling such a
# table takes several times this much memory on each rank.
MOST_BYTES = 4 << 30

_NOTES = "shardtensor"
_TRAILER = re.compile(rb"\nshardtensor (\w{16}) (\w{16})\n")
_TRAILER_BYTES = 47
_CHECKSUM_BYTES = 17

# The globals that a table of contents may name, apart from dtypes. They only hold data.
_ALLOWED = {
    "builtins": {"frozenset", "set"},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath", "PurePosixPath", "PureWindowsPath"},
    "torch": {"Size"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.serialization": {"_get_layout"},
}


class Damage(CheckpointError):
    """The metadata is lost or broken, rather than unreachable or too new."""


class _Unpickler(pickle.Unpickler):
    """Finds only allowed globals, since a pickle can call whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _ALLOWED.get(module.removesuffix("._local"), ()):
            return super().find_class(module.removesuffix("._local"), name)
        for entry in torch.serialization.get_safe_globals():
            found: Any = entry[0] if isinstance(entry, tuple) else entry
            path = (
                entry[1] if isinstance(entry, tuple) else f"{found.__module__}.{found.__qualname__}"
            )
            if path == f"{module}.{name}":
                return found
        raise CheckpointError(
            f"its {FILE} file names {f'{module}.{name}'[:200]!r}, and reading it would run that "
            "code. If you trust it, allow it with torch.serialization.add_safe_globals()."
        )


def combine(of_ranks: Iterable[dcp.Metadata]) -> dcp.Metadata:
    """Merge the ranks' tables into one. Their chunks must cover every tensor exactly once."""
    table = dcp.Metadata({}, planner_data={}, storage_data={})
    for part in of_ranks:
        table.planner_data.update(part.planner_data)
        table.storage_data.update(part.storage_data)
        for key, entry in part.state_dict_metadata.items():
            known: Any = table.state_dict_metadata.setdefault(key, entry)
            if known is not entry:
                if not isinstance(entry, dcp.TensorStorageMetadata) or known.size != entry.size:
                    raise _parts_do_not_fit(key)
                known.chunks += entry.chunks
    for key, entry in table.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            chunks = {chunk.offsets: math.prod(chunk.sizes) for chunk in entry.chunks}
            if len(chunks) < len(entry.chunks) or sum(chunks.values()) != entry.size.numel():
                raise _parts_do_not_fit(key)
    return table


def encode(table: dcp.Metadata, save_id: str, **notes: Any) -> bytes:
    vars(table)[_NOTES] = {"version": VERSION, **notes}
    body = pickle.dumps(table) + f"\nshardtensor {save_id} ".encode()
    if len(body) + _CHECKSUM_BYTES > MOST_BYTES:
        raise CheckpointError(
            f"its table of contents would have {len(body):,} bytes, more than load() reads. Save "
            "the model and each optimizer to folders of their own."
        )
    return body + f"{xxhash.xxh3_64_hexdigest(body)}\n".encode()


def decode(contents: bytes) -> tuple[dcp.Metadata, dict[str, Any]]:
    """The table and our notes. A folder of version 1, or of torch's own, has no notes."""
    damaged = Damage(f"its {FILE} file is damaged. Use another checkpoint.")
    trailer = _TRAILER.fullmatch(contents[-_TRAILER_BYTES:])
    body = memoryview(contents)[:-_CHECKSUM_BYTES]
    if trailer and trailer[2] != xxhash.xxh3_64_hexdigest(body).encode():
        raise damaged
    try:
        table = _Unpickler(io.BytesIO(contents)).load()
    except CheckpointError:
        raise
    except Exception as error:
        raise damaged from error
    notes = getattr(table, _NOTES, {})
    if notes.get("version", 1) > VERSION:
        raise CheckpointError(
            f"it has format version {notes['version']}, and this release reads up to {VERSION}. "
            "Upgrade shardtensor."
        )
    if not isinstance(table, dcp.Metadata) or bool(notes) != bool(trailer):
        raise damaged
    return table, notes


def current_save(folder: Folder) -> str | None:
    """The id of the save that wrote the folder's checkpoint, or None if `.metadata` has no id."""
    try:
        trailer = _TRAILER.fullmatch(folder.read_end(FILE, _TRAILER_BYTES))
    except FileNotFoundError:
        return None
    return trailer[1].decode() if trailer else None


def _parts_do_not_fit(key: str) -> CheckpointError:
    return CheckpointError(
        f"the ranks' parts of {key} do not make up one tensor. Every rank of its mesh must have "
        "it, under the same name and with the same placements."
    )
