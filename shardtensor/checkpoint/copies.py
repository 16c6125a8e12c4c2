"""Which rank writes an entry that several meshes have.

[Note: one name on several meshes]
Torch takes equal names for replicas, and keeps one. But two ranks may each have an expert, a
renumbered pipeline stage or running statistics under one name. So where more than one mesh has an
entry, the ranks compare its values. The first mesh writes it under its own key. If they differ,
each other mesh writes its copy too, under a key with that mesh's label, and loads it from there.
A plain value's mesh is the one rank that has it.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from shardtensor.checkpoint import together, values
from shardtensor.checkpoint.parts import Parts
from shardtensor.checkpoint.values import KeyPath
from shardtensor.comm import tree, world
from shardtensor.comm.world import Ranks


class Entry(NamedTuple):
    path: KeyPath
    value: Parts | bytes
    mesh: str
    # Of the object whose bytes `value` is.
    fingerprint: int = 0


def label_of(ranks: Ranks) -> str:
    others = "" if len(ranks) == 1 else f"+{len(ranks) - 1}-{tree.checksum(str(ranks)):08x}"
    return f"rank{ranks[0]}{others}of{world.size()}"


def copy_path(key: str, mesh: str) -> KeyPath:
    return "copies", mesh, key


def share_out(entries: dict[str, Entry]) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries that this rank writes, and the first mesh of each whose copies differ."""
    meshes = together.merge(
        "compare the names to save",
        {key: (entry.mesh, False) for key, entry in entries.items()},
        _merge_meshes,
    )
    shared = {key: entry for key, entry in entries.items() if meshes[key][1]}
    seen = together.merge(
        "compare the values to save",
        {(key, at): mark for key, entry in shared.items() for at, mark in _marks(entry)},
        _merge_marks,
    )
    differing = {key for (key, _), mark in seen.items() if mark is None}
    # Meshes that cut a tensor differently have no box in common, and cover it more than once.
    covered = dict.fromkeys((key for key, _ in seen), 0)
    for key, at in seen:
        covered[key] += at[1] if isinstance(at, tuple) else 0
    differing |= {key for key, total in covered.items() if total != (seen[key, None] or (0,))[0]}

    own = {}
    for key, entry in entries.items():
        if entry.mesh == meshes[key][0]:
            own[key] = entry
        elif key in differing:
            path = copy_path(key, entry.mesh)
            own[values.key_of(path)] = entry._replace(path=path)
    return own, {key: meshes[key][0] for key in differing}


def _marks(entry: Entry) -> list[tuple[Hashable, Any]]:
    """Fingerprints of each box, by its place and volume; and, under None, of the whole's form."""
    if not isinstance(value := entry.value, Parts):
        return [(None, (0, entry.fingerprint))]
    form = math.prod(value.shape), tuple(value.shape), str(value.dtype)
    boxes = value.boxes.items()
    return [(None, form), *(((tuple(at), b.numel()), values.fingerprint(b)) for at, b in boxes)]


def _merge_meshes(low: dict[str, Any], high: dict[str, Any]) -> dict[str, Any]:
    """For each key: the mesh of the first rank that has it, and whether there are others."""
    merged = {**high, **low}
    for key in low.keys() & high.keys():
        (first, is_shared), (other, is_also_shared) = low[key], high[key]
        merged[key] = first, is_shared or is_also_shared or first != other
    return merged


def _merge_marks(low: dict[Any, Any], high: dict[Any, Any]) -> dict[Any, Any]:
    return {
        **high,
        **{at: mark if high.get(at, mark) == mark else None for at, mark in low.items()},
    }
