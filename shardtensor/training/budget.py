"""A unit's gathered memory: who holds it, and for how long.

[Note: kept units]
A unit is the parameters that are gathered together for one module's call. Its gathered memory is
valid until its plan (its layout) is dropped or a storage is written to. Usually the memory is freed
with the last call that needs it. A *kept* unit, one that fits the `keep_gathered` budget, holds on
to it and is gathered again only after a write. The set of kept units is fixed, since an LRU cache
never hits when a model cycles through more units than fit. Deep copies of a model get the part of
the budget that the model leaves.
"""

import re
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from shardtensor.errors import UsageError
from shardtensor.training.gather import Gathered, Layout
from shardtensor.training.pool import Pool, SharedByCopies
from shardtensor.training.writes import UncountedWrites


def parse_size(text: str) -> int | None:
    """The bytes in a size such as "500MB" or "20GiB", or None if it is no size."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I)?)?B?\s*", text.upper())
    if found is None:
        return None
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def checked_size(size: Any) -> int:
    found = parse_size(size) if isinstance(size, str) else size
    if isinstance(found, bool) or not isinstance(found, int | float) or not 0 <= found < 2**63:
        raise UsageError(f'keep_gathered is {size!r}. Give bytes, or a size such as "20GiB".')
    return int(found)


class Lease:
    """Everyone who needs a unit's gathered values holds this object. They are freed with it."""

    gathered: Gathered | None = None


class UnitMemory:
    def __init__(self, pool: Pool | None, budget: "SharedBudget | None") -> None:
        self.budget, self.writes = budget, UncountedWrites()
        self.lease: Callable[[], Lease | None] = lambda: None
        # For a kept unit, the values that a thread other than the training thread has gathered.
        self.for_readers: Gathered | None = None
        self._kept: Lease | None = None
        self._shared_pool, self._own_pool = pool, Pool()

    @property
    def is_chosen(self) -> bool:
        """Whether the budget has chosen to keep this unit."""
        return self.budget is not None and self.budget.includes(self)

    @property
    def gathered(self) -> Gathered | None:
        return None if (lease := self.lease()) is None else lease.gathered

    def kept(self, layout: Layout) -> Gathered | None:
        """A kept unit's gathered values, if they are still current."""
        gathered = self._kept.gathered if self._kept else None
        return gathered if gathered is not None and gathered.can_serve(layout) else None

    def hold(self, gathered: Gathered | None) -> Lease:
        """Make `gathered` the unit's values, also for earlier calls that hold the lease."""
        if gathered is not self.gathered:
            self.writes.settle()
        lease = self.lease() or Lease()
        lease.gathered, self.lease = gathered, weakref.ref(lease)
        if self.is_chosen:
            self._kept, self.for_readers = lease, None
        return lease

    def pool(self) -> Pool | None:
        """A kept unit reuses its own memory. Others share a pool, except the outermost unit."""
        return self._own_pool if self.is_chosen else self._shared_pool

    def free(self) -> None:
        self.writes.settle()
        if (lease := self.lease()) is not None:
            lease.gathered = None
        self._kept = self.for_readers = None
        self._own_pool.clear()

    def reset(self) -> None:
        """Also clear the pool and choose the kept units again, as sizes or devices will change."""
        self.free()
        if self._shared_pool is not None:
            self._shared_pool.clear()
        if self.budget is not None:
            self.budget.reconsider()


class Candidate(Protocol):
    memory: UnitMemory
    # The number of deep copies between the wrapped model and this unit's model.
    generation: int

    def worth_keeping(self) -> tuple[bool, int, int]:
        """Whether it is mostly frozen, its gathered bytes, and its position in the model."""


class SharedBudget(SharedByCopies):
    """The bytes that the units of a model and of its deep copies share."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.units: weakref.WeakKeyDictionary[Candidate, None] = weakref.WeakKeyDictionary()
        self._chosen: weakref.WeakSet[UnitMemory] | None = None
        self._of_copies: weakref.WeakSet[UnitMemory] = weakref.WeakSet()

    def reconsider(self) -> None:
        self._chosen = None

    def includes(self, memory: UnitMemory) -> bool:
        if (chosen := self._chosen) is None:
            chosen = self._chosen = self._choose()
        return memory in chosen

    def free_outdated_copies(self) -> None:
        """Free copies' stale units. A moving average is written each step, but is seldom run."""
        for memory in list(self._of_copies):
            if (gathered := memory.gathered) is not None and not gathered.is_current():
                memory.free()

    def _choose(self) -> "weakref.WeakSet[UnitMemory]":
        """Prefer the model to its copies, then frozen units, which stay valid, then large ones."""
        worth = {unit: (-unit.generation, *unit.worth_keeping()) for unit in list(self.units)}
        chosen, room = weakref.WeakSet[UnitMemory](), self.nbytes
        for unit in sorted(worth, key=worth.__getitem__, reverse=True):
            if 0 < (nbytes := worth[unit][2]) <= room:
                chosen.add(unit.memory)
                room -= nbytes
            elif unit.memory._kept is not None:
                unit.memory.free()
        self._of_copies = weakref.WeakSet(u.memory for u in worth if u.generation)
        return chosen
