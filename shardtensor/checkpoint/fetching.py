"""Reading nested values into new memory, each from this rank's own copy where they differ."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardtensor import internals
from shardtensor.checkpoint import copies, parts, values
from shardtensor.checkpoint.reader import Saved
from shardtensor.checkpoint.values import KeyPath
from shardtensor.comm import world
from shardtensor.construct.placements import mesh_of

# Given the key of a leaf, the tensor whose layout it should have if the shapes allow.
Likeness = Callable[[str], Tensor | None]


class Fetcher:
    """See [Note: one name on several meshes]."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self._first_meshes = saved.notes.get("first_meshes", {})
        # Keys that had several copies, none of them from this rank's mesh, with their value's path.
        self.foreign: dict[str, KeyPath] = {}

    def key_for(self, key: str, target: Any, path: KeyPath) -> str:
        """The entry that `target`, or a plain value if that is None, is to be read from."""
        own = self._own_key(key, target)
        if own is None:
            self.foreign[key] = path
        return own or key

    def outlines(self, paths: list[KeyPath]) -> dict[KeyPath, Any]:
        keys = {
            path: self.key_for(key, None, path)
            for path in paths
            if (key := values.key_of(values.outline_path(path))) in self.saved.entries
            and self.saved.notes
        }
        stored = self.saved.read_objects(keys.values())
        return {p: stored[keys[p]] if p in keys else self.saved.recorded_outline(p) for p in paths}

    def fetch(self, wanted: Mapping[KeyPath, Likeness | None]) -> dict[KeyPath, Any]:
        outlines = self.outlines(list(wanted))
        sources: dict[str, str] = {}
        tensors: dict[str, Tensor] = {}
        for path, outline in outlines.items():
            likeness = wanted[path]
            for key in (key for key in values.leaves(outline) if key and key not in sources):
                like = likeness(key) if likeness else None
                if like is not None and self._own_key(key, like) is None:
                    like = None if self._own_key(key, None) else like
                source = sources[key] = self.key_for(key, like, path)
                if entry := self.saved.tensor(source):
                    tensors[source] = _blank(entry.size, entry.properties.dtype, like)
        self.saved.read_tensors((key, parts.to_fill(key, t)) for key, t in tensors.items())
        found = self.saved.read_objects(key for key in sources.values() if key not in tensors)
        found |= tensors
        return {p: values.restore(o, lambda key: found[sources[key]]) for p, o in outlines.items()}

    def _own_key(self, key: str, target: Any) -> str | None:
        if key not in self._first_meshes or world.rank() not in (mesh := mesh_of(target)):
            return key
        label = copies.label_of(mesh)
        if label == self._first_meshes[key]:
            return key
        own = values.key_of(copies.copy_path(key, label))
        return own if own in self.saved.entries else None


def _blank(shape: torch.Size, dtype: torch.dtype, like: Tensor | None) -> Tensor:
    if like is not None and like.shape == shape and parts.is_dense(like):
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    with internals.outside_user_modes():
        plain = torch.empty(shape, dtype=dtype, device="cpu")
    if isinstance(like, DTensor) and shape:  # a DTensor cannot meet a plain tensor
        mesh = like.device_mesh
        return DTensor.from_local(plain.to(like.device), mesh, [Replicate()] * mesh.ndim)
    return plain
