"""A folder in the format of `torch.distributed.checkpoint`: replacing it safely, and reading it.

[Note: replacing a checkpoint]
The file `.metadata` names all the others. A save writes to a staging folder, moves its data files
beside the old ones under new names, and then replaces `.metadata` in one rename. Only then are the
old files removed. So at every moment `.metadata` describes one complete checkpoint.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shardtensor.comm import world
from shardtensor.errors import CheckpointError, RankLostError, ShardError
from shardtensor.interop import together

_METADATA = ".metadata"
_OWN_ROOTS = ("optimizer", "optim", "random", "extra")

KeyPath = tuple[str | int, ...]


def write(state: dict[str, Any], folder: Path) -> None:
    action, intact = f"save to {folder}", "Any earlier checkpoint there is intact."
    with together.staging(folder, action, intact) as staging:
        with _explaining(action, intact):
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(state, checkpoint_id=staging, planner=planner, no_dist=world.size() == 1)
        with together.on_all_ranks(action, intact):
            if world.rank() == 0:
                _commit(staging, folder)


def _commit(staging: Path, folder: Path) -> None:
    # What `dcp.save` returns does not say where the data is, in torch 2.11.
    metadata: Any = dcp.FileSystemReader(staging).read_metadata()
    mark = uuid.uuid4().hex[:8]
    names: dict[str, str] = {}
    for index, place in metadata.storage_data.items():
        name = names.setdefault(
            place.relative_path, f"{Path(place.relative_path).stem}.{mark}.distcp"
        )
        metadata.storage_data[index] = dataclasses.replace(place, relative_path=name)
    for old, new in names.items():
        os.replace(staging / old, folder / new)
    with open(staging / _METADATA, "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    together.sync_folder(folder)
    os.replace(staging / _METADATA, folder / _METADATA)
    together.sync_folder(folder)
    for leftover in folder.glob("__*.distcp"):
        if leftover.name not in names.values():
            with contextlib.suppress(OSError):
                leftover.unlink()


@contextlib.contextmanager
def _explaining(action: str, consequence: str) -> Iterator[None]:
    """Turn torch's report of what failed on each rank into one error."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as report:
        rank, (error, _) = min(report.failures.items())
        if isinstance(error, ShardError):
            raise error from None
        raise CheckpointError(
            f"Could not {action} on rank {rank}: {together.describe(error)} {consequence}"
        ) from error
    except RuntimeError as error:
        if isinstance(error, ShardError):
            raise
        raise RankLostError(
            f"Could not {action}: another rank has exited or failed. {consequence}"
        ) from error


class _SafePlanner(dcp.DefaultLoadPlanner):
    """Loads into a flat dictionary, and runs no code from the values in the files."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class Saved:
    """The table of contents of a checkpoint. Its keys are flat, and each has a nested path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / _METADATA).is_file():
            raise CheckpointError(
                f"there is no {_METADATA} file in it. Give a folder that shardtensor.save() or "
                "torch.distributed.checkpoint has written."
            )
        try:
            self._metadata = dcp.FileSystemReader(folder).read_metadata()
            self._entries = self._metadata.state_dict_metadata
        except Exception as error:
            raise CheckpointError(
                f"its {_METADATA} file is damaged. Use another checkpoint."
            ) from error
        paths = self._metadata.planner_data or {}
        self._paths = {key: tuple(paths.get(key, (key,))) for key in self._entries}
        # The keys of containers, whose contents have been flattened.
        self._inner = {
            ".".join(map(str, p[:n])): p[:n] for p in self._paths.values() for n in range(1, len(p))
        }

    def has(self, key: str) -> bool:
        return key in self._entries or key in self._inner

    def path_of(self, key: str) -> KeyPath:
        return self._paths.get(key) or self._inner[key]

    def shape(self, key: str) -> torch.Size | None:
        return getattr(self._entries.get(key), "size", None)

    def under(self, root: KeyPath) -> list[str]:
        return [key for key, path in self._paths.items() if path[: len(root)] == root]

    def find_model(self, names: list[str]) -> str:
        """The prefix, such as `model.`, under which the most of these names are saved."""
        wanted = set(names)
        votes = Counter(
            "".join(f"{step}." for step in path[:-1])
            for path in self._paths.values()
            if path[-1] in wanted
        )
        return "model." if "model." in votes or not votes else votes.most_common(1)[0][0]

    def find_optimizer(self) -> KeyPath:
        roots = {
            path[: path.index("param_groups")]
            for path in self._paths.values()
            if "param_groups" in path
        }
        if len(roots) != 1:
            raise CheckpointError(
                f"it holds the state of {len(roots)} optimizers, not of one. Load the model alone, "
                "or save with optimizer=."
            )
        return roots.pop()

    def unclaimed(self, prefix: str, claimed: set[str]) -> list[str]:
        """The names beside those of the model that it has not asked for."""
        root = self._inner.get(prefix[:-1], ())
        names = dict.fromkeys(str(self._paths[key][len(root)]) for key in self.under(root))
        return [n for n in names if prefix + n not in claimed and (root or n not in _OWN_ROOTS)]

    def blank(self, key: str, like: Tensor | None = None) -> Any:
        """Something to read an entry into."""
        entry = self._entries[key]
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return None
        if like is not None:
            return torch.empty_like(like, dtype=entry.properties.dtype, requires_grad=False)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")

    def nest(self, values: dict[str, Any], root: KeyPath) -> Any:
        """Rebuild what was saved under `root` from flat values. Lists come back as lists."""
        tree: dict[Any, Any] = {}
        for key in self.under(root):
            if key in values:
                *outer, last = ("", *self._paths[key][len(root) :])
                node = tree
                for step in outer:
                    node = node.setdefault(step, {})
                node[last] = values[key]
        return _with_lists(tree.get(""))

    def check_files(self, keys: Iterable[str]) -> None:
        wanted = set(keys)
        needed: dict[str, int] = defaultdict(int)
        for index, place in self._metadata.storage_data.items():
            if index.fqn in wanted:
                needed[place.relative_path] = max(
                    needed[place.relative_path], place.offset + place.length
                )
        for name, size in needed.items():
            file = self.folder / name
            if not file.is_file() or file.stat().st_size < size:
                state = "truncated" if file.is_file() else "missing"
                raise CheckpointError(f"its file {name} is {state}. Use another checkpoint.")

    def read(self, targets: dict[str, Any], consequence: str) -> None:
        with _explaining(f"load {self.folder}", consequence):
            planner = _SafePlanner()
            dcp.load(
                targets,
                checkpoint_id=self.folder,
                planner=planner,
                no_dist=world.size() == 1,
            )
            targets.update(
                {key: value for key, value in planner.state_dict.items() if targets[key] is None}
            )


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(step, int) for step in node):
        return [_with_lists(node.get(i)) for i in range(max(node) + 1)]
    return {step: _with_lists(value) for step, value in node.items()}
