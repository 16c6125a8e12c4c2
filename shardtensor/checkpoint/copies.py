"""Which rank writes an entry that several meshes have.

[Note: one name on several meshes]
`torch.distributed.checkpoint` assumes that entries with equal names are replicas, and saves only
one. But two ranks may have different experts, renumbered pipeline stages or running statistics
under one name. So where more than one mesh has an entry, the ranks compare its values. The first
mesh writes it under the entry's key. If the values differ, each other mesh writes its copy too,
under a key with that mesh's label, and loads it from there. A value that is not distributed counts
as being on a mesh of the one rank that has it.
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
    # If `value` is a serialised object, the hash of that object, from `values.fingerprint`.
    fingerprint: int = 0


def label_of(ranks: Ranks) -> str:
    others = "" if len(ranks) == 1 else f"+{len(ranks) - 1}-{tree.checksum(str(ranks)):08x}"
    return f"rank{ranks[0]}{others}of{world.size()}"


def copy_path(key: str, mesh: str) -> KeyPath:
    return "copies", mesh, key


def share_out(entries: dict[str, Entry]) -> tuple[dict[str, Entry], dict[str, str]]:
    """Decide who writes what. All ranks call this.

    Returns the entries that this rank writes, and the label of the first mesh for each key whose
    copies differ.
    """
    meshes = together.merge(
        "compare the names to save",
        {key: (entry.mesh, False) for key, entry in entries.items()},
        _merge_meshes,
    )
    shared = {key: entry for key, entry in entries.items() if meshes[key][1]}
    seen = together.merge(
        "compare the values to save",
        {(key, at): value for key, entry in shared.items() for at, value in _fingerprints(entry)},
        _merge_fingerprints,
    )
    differing = {key for (key, _), value in seen.items() if value is None}
    # If meshes shard a tensor differently, their boxes cannot be compared, so the copies count as
    # different. The volumes of the distinct boxes then add up to more than the tensor's.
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


def _fingerprints(entry: Entry) -> list[tuple[Hashable, Any]]:
    """What the ranks compare of an entry, as pairs of a place and a fingerprint.

    The place of a box (a block of the tensor) is its offsets and volume. The place None holds the
    number of elements, shape and dtype of the whole tensor, or 0 and the hash of an object.
    """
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


def _merge_fingerprints(low: dict[Any, Any], high: dict[Any, Any]) -> dict[Any, Any]:
    """Merge two ranks' fingerprints. A place where they differ gets None."""
    return {
        **high,
        **{at: value if high.get(at, value) == value else None for at, value in low.items()},
    }
