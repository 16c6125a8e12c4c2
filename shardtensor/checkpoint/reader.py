"""Finding and reading the entries of a checkpoint. Nothing here talks to another rank.

An entry is a tensor or an object under a dotted key. A record is the range of a data file that
holds one object, or one chunk of a tensor.
"""

import io
import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardtensor import internals
from shardtensor.checkpoint import commit, finding, metadata, values
from shardtensor.checkpoint.locations import Folder
from shardtensor.checkpoint.parts import Parts
from shardtensor.checkpoint.values import KeyPath, Outline
from shardtensor.construct.names import without_wrappers
from shardtensor.errors import CheckpointError
from shardtensor.progress import progress

# Small enough to stay in the processor's cache while it is hashed.
BLOCK_BYTES = 256 << 10
_OTHER_ROOTS = ("optimizer", "optim", "random", "extra")


class Saved:
    """A checkpoint that is open for reading. Only our own current format has `notes`."""

    def __init__(self, folder: Folder, contents: bytes | None = None) -> None:
        """`contents` are the bytes of `.metadata`, if the ranks have already read them."""
        self.folder = folder
        self._table, self.notes = metadata.decode(
            finding.alone(folder) if contents is None else contents
        )
        self.entries = self._table.state_dict_metadata
        # The nested structure that torch has recorded, with an entry's key at each leaf.
        self._tree: dict[Any, Any] = {}
        self._paths = {
            key: (self._table.planner_data or {}).get(key, (key,)) for key in self.entries
        }
        for key, path in self._paths.items():
            node = self._tree
            for step in path[:-1]:
                if not isinstance(node.get(step), dict):  # it may be a leaf on another rank
                    node[step] = {}
                node = node[step]
            node.setdefault(path[-1], key)

    @property
    def version(self) -> int | None:
        """The format version, or None for a folder that torch itself has written."""
        files = (place.relative_path for place in self._table.storage_data.values())
        return self.notes.get("version") or (1 if any(map(commit.has_id, files)) else None)

    # Finding

    def names(self, root: KeyPath) -> dict[Any, KeyPath]:
        """The paths of the values directly under `root`, by name, without wrappers' prefixes."""
        node = self._node(root)
        steps = dict.fromkeys(node if isinstance(node, dict) else ())
        # An empty container has no entry, only an outline. See [Note: outlines] in values.py.
        prefix = values.key_of(values.outline_path((*root, "")))
        if self.notes:
            steps |= {
                key.removeprefix(prefix): None for key in self.entries if key.startswith(prefix)
            }
        return {without_wrappers(str(step)): (*root, step) for step in steps}

    def model_names(self, wanted: Container[str] = ()) -> dict[str, KeyPath]:
        """Like `names`, for the model: under `model`, or else where most `wanted` names are."""
        votes = Counter(
            tuple(path[:-1])
            for path in ([] if self.notes else self._paths.values())
            if without_wrappers(str(path[-1])) in wanted
        )
        if votes and ("model",) not in votes:
            root = votes.most_common(1)[0][0]
            return {
                n: path for n, path in self.names(root).items() if root or n not in _OTHER_ROOTS
            }
        flat = (step for step in self._tree if step.startswith("model."))
        return self.names(("model",)) or {step.removeprefix("model."): (step,) for step in flat}

    def optimizer_root(self) -> KeyPath:
        paths = [p for p in self._paths.values() if "param_groups" in p]
        roots = {tuple(path[: path.index("param_groups")]) for path in paths}
        if self.notes:
            roots &= {("optimizer",)}
        if len(roots) != 1:
            raise CheckpointError(
                f"it holds the state of {len(roots)} optimizers under keys of their own, not of "
                "one. Load the model alone, or save with optimizer=."
            )
        return roots.pop()

    def recorded_outline(self, path: KeyPath) -> Outline:
        """The structure of the value at `path`, as far as torch's flattened keys show it."""
        return _with_lists(self._node(path))

    def tensor(self, key: str) -> dcp.TensorStorageMetadata | None:
        entry = self.entries.get(key)
        return entry if isinstance(entry, dcp.TensorStorageMetadata) else None

    def _node(self, path: KeyPath) -> Any:
        node: Any = self._tree
        for step in path:
            node = node.get(step) if isinstance(node, dict) else None
        return node

    # Reading

    def places(
        self, indices: Iterable[MetadataIndex] | None = None
    ) -> dict[str, list[tuple[Any, MetadataIndex]]]:
        """The positions of these records, or of all, by file and in the order of their offsets."""
        by_file = defaultdict(list)
        for index in self._table.storage_data if indices is None else dict.fromkeys(indices):
            place = self._table.storage_data[index]
            by_file[place.relative_path].append((place, index))
        return {n: sorted(pairs, key=lambda pair: pair[0].offset) for n, pairs in by_file.items()}

    def incomplete_files(self) -> Iterator[tuple[str, str]]:
        """Each file that is "missing" or "truncated", with that word."""
        ends: dict[str, int] = defaultdict(int)
        for place in self._table.storage_data.values():
            ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        for name, size in self.folder.shorter_than(ends):
            yield name, "missing" if size is None else "truncated"

    def check_files(self) -> None:
        for name, state in self.incomplete_files():
            raise CheckpointError(f"its file {name} is {state}. Use another checkpoint.")

    def is_intact(self, file: str, place: Any, record: Any) -> bool:
        """Check a record, given as a stream, a block at a time."""
        if checksums := self.notes.get("checksums", {}).get(file):
            checksum = xxhash.xxh3_64()
            while block := record.read(BLOCK_BYTES):
                checksum.update(block)
            return checksum.intdigest() == checksums[place.offset]
        stream = _decompressing(place, record)  # outside `try`: a missing codec is not damage
        try:
            _unzip(record if stream is None else io.BytesIO(stream.read()))
        except (OSError, MemoryError):
            raise
        except Exception:  # each layer has errors of its own for bytes that it cannot parse
            return False
        return True

    def read_objects(self, keys: Iterable[str]) -> dict[str, Any]:
        objects = {}
        for index, record in self._records(map(MetadataIndex, keys)):
            objects[index.fqn] = self._unpack(index, record)
        return objects

    def read_tensors(self, targets: Iterable[tuple[str, Parts]]) -> None:
        copies = defaultdict(list)
        for key, parts in targets:
            entry: Any = self.entries[key]
            items = create_read_items_for_chunk_list(key, entry, parts.chunks())
            if sum(math.prod(i.lengths) for i in items) != sum(
                map(torch.numel, parts.boxes.values())
            ):
                raise CheckpointError(f"it holds only a part of {key}. Use another checkpoint.")
            for item in items:
                box = parts.boxes[item.dest_index.offset]  # type: ignore[index]
                copies[item.storage_index].append((box, item))
        total = sum(self._table.storage_data[index].length for index in copies)
        with progress(f"Loading {self.folder}", total) as advance:
            for index, record in self._records(copies):
                with internals.outside_user_modes():
                    chunk = self._unpack(index, record)
                    for box, item in copies[index]:
                        source = _narrow(chunk, item.storage_offsets, item.lengths)
                        _narrow(box, item.dest_offsets, item.lengths).copy_(source)
                advance(self._table.storage_data[index].length)

    def _records(self, indices: Iterable[MetadataIndex]) -> Iterator[tuple[MetadataIndex, bytes]]:
        """The bytes of these entries or chunks, checked, in the order in which they are stored."""
        for name, places in self.places(indices).items():
            with self.folder.open(name) as stream:
                for place, index in places:
                    stream.seek(place.offset)
                    record = stream.read(place.length)
                    if not self.is_intact(name, place, io.BytesIO(record)):
                        raise self._damaged(index)
                    inner = _decompressing(place, io.BytesIO(record))
                    yield index, record if inner is None else inner.read()

    def _unpack(self, index: MetadataIndex, record: bytes) -> Any:
        try:
            return values.unpack(record)
        except MemoryError:
            raise
        except Exception as error:
            if not self.notes and "Unsupported global" not in str(error):
                raise self._damaged(index) from error
            raise CheckpointError(
                f"{index.fqn} holds an object that is not loaded without your consent. Allow its "
                "class with torch.serialization.add_safe_globals()."
            ) from error

    def _damaged(self, index: MetadataIndex) -> CheckpointError:
        name = self._table.storage_data[index].relative_path
        return CheckpointError(
            f"its file {name} is damaged at {index.fqn}. Use another checkpoint."
        )


def _decompressing(place: Any, record: Any) -> Any:
    """A stream of the record's decompressed bytes, or None if it is not compressed."""
    is_compressed = getattr(place, "transform_descriptors", None)
    return internals.undo_checkpoint_transforms(place, record) if is_compressed else None


def _unzip(record: Any) -> None:
    """Read through a record of `torch.save`, a zip archive, so that `zipfile` checks its CRCs."""
    with zipfile.ZipFile(record) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                while member.CRC and stream.read(BLOCK_BYTES):  # torch can omit the CRCs
                    pass


def _narrow(tensor: Tensor, offsets: torch.Size, lengths: torch.Size) -> Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True))]


def _with_lists(node: Any) -> Outline:
    """Turn the nested dictionaries whose keys are all integers back into lists."""
    if not isinstance(node, dict):
        return node
    if all(isinstance(step, int) for step in node):
        return [_with_lists(node.get(i)) for i in range(max(node) + 1)]
    return {step: _with_lists(inner) for step, inner in node.items()}
