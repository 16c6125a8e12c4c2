"""This process's place in the default process group. Without one, it is a world of one."""

from typing import Any

import numpy as np
import torch.distributed as dist

# Global ranks. Evenly spaced ones, as those of nearly every mesh are, always form a range.
Ranks = range | tuple[int, ...]

_MOST_LISTED = 8


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def compress(ranks: Any) -> Ranks:
    """A sequence of ranks in the one form that it has as `Ranks`."""
    if isinstance(ranks, range):
        return ranks
    array = np.asarray(ranks)
    step = int(array[1] - array[0]) if len(array) > 1 else 1
    if (np.diff(array) == step).all():
        return range(int(array[0]), int(array[-1]) + step, step)
    return tuple(array.tolist())


def in_order(ranks: Ranks) -> Ranks:
    if isinstance(ranks, range):
        return ranks if ranks.step > 0 else ranks[::-1]
    return compress(sorted(ranks))


def includes(ranks: Ranks, others: Ranks) -> bool:
    if isinstance(ranks, range) and isinstance(others, range):
        return all(rank in ranks for rank in (*others[:2], *others[-1:]))
    return ranks is others or set(ranks).issuperset(others)


def union(ranks: Ranks, others: Ranks) -> Ranks:
    """Of two sets of ranks that are in order."""
    if includes(ranks, others):
        return ranks
    return others if includes(others, ranks) else compress(sorted({*ranks, *others}))


def describe(ranks: Any) -> str:
    listed = ", ".join(map(str, ranks[:_MOST_LISTED]))
    return f"rank{'s' * (len(ranks) > 1)} {listed}{', ...' * (len(ranks) > _MOST_LISTED)}"
