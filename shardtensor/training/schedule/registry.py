"""What outlasts a pass: the index of units, and the collective orders that passes have learned.

[Note: the schedule] in `running_pass.py` defines these words.
"""

import collections
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from shardtensor.comm import process
from shardtensor.comm.channel import Channel
from shardtensor.training.autograd.leaf import Leaf
from shardtensor.training.schedule.collective_order import CollectiveOrder, Key

_MOST_ORDERS = 256


class ScheduledUnit(Protocol):
    key: int
    name: str

    @property
    def unsharded(self) -> object: ...
    def transfer(self, number: int) -> Any:
        """A new `running_pass.Transfer`, for one pass."""

    def forward_guess(self) -> list[Key]: ...
    def check_resharded(self) -> None: ...


# This process's units by key, since another rank may ask for any of them.
units = process.owned(weakref.WeakValueDictionary[int, ScheduledUnit]())
# How many units have been made from each seed, so that equal seeds give different keys.
_seeds = process.owned(collections.Counter[int]())


def add(unit: ScheduledUnit, seed: int) -> int:
    """Register a unit. Returns its key, which is the same on all ranks."""
    _seeds[seed] += 1
    units[key := hash((seed, _seeds[seed]))] = unit
    return key


class Schedule:
    """The orders of all models on a channel, which share backward. It is the same on all ranks."""

    def __init__(self) -> None:
        self._orders: dict[Hashable, CollectiveOrder] = {}
        # The transfers that the forwards since the last backward predict for the next one.
        self._expected: dict[tuple[Key, ...], None] = {}
        self._last_guess: tuple[Key, ...] = ()
        # The key of the outermost unit that ran last.
        self.last_forward = 0
        # This may differ by rank: a trained weight of each model whose backward is still to come.
        self.awaiting_backward: dict[int, Leaf] = {}

    @staticmethod
    def of(channel: Channel) -> "Schedule":
        return _schedules.get(channel) or _schedules.setdefault(channel, Schedule())

    def expect_backward(self, keys: tuple[Key, ...]) -> None:
        self._expected[keys] = None

    def backward_guess(self) -> tuple[tuple[Key, ...], bool]:
        """The predicted transfers, and whether this is a second backward, as after a penalty."""
        guess = tuple(key for keys in reversed(self._expected) for key in keys)
        return (guess, False) if self._expected else (self._last_guess, True)

    def note_backward(self, guess: tuple[Key, ...]) -> None:
        self._expected, self._last_guess = {}, guess

    def peek(self, kind: Hashable, guess: Callable[[], Sequence[Key]]) -> CollectiveOrder:
        """The order for a kind of pass. A new one is not stored, as the pass may not begin."""
        return self._orders.get(kind) or CollectiveOrder(guess())

    def remember(self, kind: Hashable, order: CollectiveOrder) -> None:
        self._orders.pop(kind, None)
        self._orders[kind] = order
        if len(self._orders) > _MOST_ORDERS:
            del self._orders[next(iter(self._orders))]


_schedules = process.owned(weakref.WeakKeyDictionary[Channel, Schedule]())
