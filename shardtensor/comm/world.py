"""This process's place in the default process group, and compact sets of ranks."""

import os
from typing import Any

import numpy as np
import torch.distributed as dist

# Global ranks. Evenly spaced ones, as those of nearly every mesh are, always form a range.
Ranks = range | tuple[int, ...]

_MOST_LISTED = 8

# In a process that was forked from a rank: that rank's default group, which it must not use.
inherited_group: object = object()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def compress(ranks: Any) -> Ranks:
    """The canonical `Ranks` for a sequence of ranks, so that equal sequences compare equal."""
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
    """The union of two sorted sets of ranks."""
    if includes(ranks, others):
        return ranks
    return others if includes(others, ranks) else compress(sorted({*ranks, *others}))


def describe(ranks: Any) -> str:
    listed = ", ".join(map(str, ranks[:_MOST_LISTED]))
    return f"rank{'s' * (len(ranks) > 1)} {listed}{', ...' * (len(ranks) > _MOST_LISTED)}"


def _after_fork() -> None:
    global inherited_group
    inherited_group = dist.group.WORLD or inherited_group


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
