"""Deciding which forward or backward runs next, when the ranks have come to different ones.

[Note: turns]
Ranks may call a model different numbers of times before one backward, have different numbers of
micro-batches, or generate answers of different lengths. Each still holds shards that the others
need. So before a pass (one forward or backward), the ranks tell each other what they need. If that
differs, the need that comes first in a step has its *turn*, and the other ranks take part in it
with no batch.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from shardtensor.comm.agreement import ALONE, Difference, agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.tree import Merge, first_given
from shardtensor.training.schedule.registry import Schedule


class Kind(enum.IntEnum):
    """In order of priority, so that a step's last micro-batch waits for all the others."""

    STORAGE = 0
    UNSYNCED_FORWARD = 1
    # A partial backward is one for chosen inputs, such as `autograd.grad` for a penalty.
    UNSYNCED_PARTIAL_BACKWARD = 2
    UNSYNCED_BACKWARD = 3
    FORWARD = 4
    PARTIAL_BACKWARD = 5
    BACKWARD = 6
    NOTHING = 7


# Keyed by whether the forward ran under `no_sync()`, and whether the backward is partial.
BACKWARDS = {
    (True, True): Kind.UNSYNCED_PARTIAL_BACKWARD,
    (True, False): Kind.UNSYNCED_BACKWARD,
    (False, True): Kind.PARTIAL_BACKWARD,
    (False, False): Kind.BACKWARD,
}


class Need(NamedTuple):
    kind: int
    # The number of the storage, or the key of the outermost unit.
    number: int = 0


class Turn(NamedTuple):
    first: Need
    # Whether all ranks have that need. Only then is there a `value`.
    is_unanimous: bool
    value: Any


def meet(
    channel: Channel,
    need: Need,
    action: str,
    say: Callable[[], Any] = lambda: None,
    merge: Merge = first_given,
    *,
    is_read: bool = False,
    differences: Callable[[], list[Difference]] | None = None,
) -> Turn | None:
    """Compare needs. With `is_read`, only equal needs match, and a rank that is alone gets None."""
    own, last = (int(need.kind), need.number), Schedule.of(channel).last_forward

    def merge_needs(low: Any, high: Any) -> Any:
        is_alike = low[1] and high[1] and low[0] == high[0]
        # The model that ran last comes first, so that all ranks run the next model together.
        first = min(low[0], high[0], key=lambda need: (need[0], need[1] != last, need[1]))
        return first, is_alike, merge(low[2], high[2]) if is_alike else None

    said = agree(
        channel,
        action,
        payload=lambda: (own, True, say()),
        merge=merge_needs,
        identity=hash(own) if is_read else 0,
        kind="take a turn",
        is_read=is_read,
        differences=differences,
    )
    return None if said is ALONE else Turn(Need(*said[0]), *said[1:])
