"""Reading nested values from a checkpoint into new memory.

Where meshes have saved different values under one name, each rank reads its own mesh's copy. See
[Note: one name on several meshes] in copies.py.
"""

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

# Maps the key of a leaf to a template: a tensor whose sharding and device the loaded leaf should
# get, if the shapes allow it.
TemplateFor = Callable[[str], Tensor | None]


class Fetcher:
    """Reads values from a checkpoint, and tracks those that have no copy for this rank's mesh."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self._first_meshes = saved.notes.get("first_meshes", {})
        # The keys that were saved in several copies, none of them from this rank's mesh. Each maps
        # to the path of the nested value that it belongs to.
        self.foreign: dict[str, KeyPath] = {}

    def key_for(self, key: str, target: Any, path: KeyPath) -> str:
        """The key of the copy of `key` to read into `target`, which is None for a plain value."""
        own = self._own_key(key, target)
        if own is None:
            self.foreign[key] = path
        return own or key

    def outlines(self, paths: list[KeyPath]) -> dict[KeyPath, Any]:
        """The structure of the value at each path. See [Note: outlines] in values.py."""
        keys = {
            path: self.key_for(key, None, path)
            for path in paths
            if (key := values.key_of(values.outline_path(path))) in self.saved.entries
            and self.saved.notes
        }
        stored = self.saved.read_objects(keys.values())
        return {p: stored[keys[p]] if p in keys else self.saved.recorded_outline(p) for p in paths}

    def fetch(self, wanted: Mapping[KeyPath, TemplateFor | None]) -> dict[KeyPath, Any]:
        outlines = self.outlines(list(wanted))
        sources: dict[str, str] = {}
        tensors: dict[str, Tensor] = {}
        for path, outline in outlines.items():
            template_for = wanted[path]
            for key in (key for key in values.leaves(outline) if key and key not in sources):
                like = template_for(key) if template_for else None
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
        """The key of the copy that the mesh of `target` has saved, or None if there is none."""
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
    if isinstance(like, DTensor) and shape:  # operators refuse to mix DTensors and plain tensors
        mesh = like.device_mesh
        return DTensor.from_local(plain.to(like.device), mesh, [Replicate()] * mesh.ndim)
    return plain
