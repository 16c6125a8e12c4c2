"""Who holds a unit's gathered memory, and so for how long. See [Note: kept units]."""

import weakref
from collections.abc import Callable
from typing import Any

from shardtensor import internals
from shardtensor.training.gather import Gather, Gathered, Pool
from shardtensor.training.schedule.order import Pass


class Memory:
    """A unit's gathered values. All its calls share this, and it is freed with the last."""

    gathered: Gathered | None = None


class Holding:
    """One for each unit. It is that unit's `gather.Keeper`."""

    def __init__(self, unit: Any, before_letting_go: Callable[[], None]) -> None:
        self._unit, self._before_letting_go = unit, before_letting_go
        # Its users hold the memory, and so may a call until its backward, or this as `kept`.
        self.memory: Callable[[], Memory | None] = lambda: None
        self.kept: Memory | None = None
        self._own_pool = Pool()

    @property
    def is_chosen(self) -> bool:
        return (budget := self._unit.budget) is not None and budget.includes(self._unit)

    @property
    def pool(self) -> Pool:
        """A kept unit is gathered into the memory that it had. The outermost has no pool."""
        return self._own_pool if self._unit.pool is None or self.is_chosen else self._unit.pool

    def fill(self, gather: Gather, during: Pass | None) -> Memory:
        """The memory with the present values, for the unit's first user."""
        memory = self.memory() or Memory()
        found = memory.gathered if memory is self.kept or internals.in_backward() else None
        # Another rank may lack what this one has kept, and wait for it here.
        is_listed = memory is self.kept and during and during.has_ahead(gather.key)
        self.memory = weakref.ref(memory)
        if found is None or is_listed or not found.can_serve(self._unit.layout):
            self._before_letting_go()
            found = memory.gathered = None  # frees the memory first
            if during is None:  # such a gather has no pool, whose memory would be beside it
                self._own_pool = Pool()
            memory.gathered = gather.fetch(during)
            self.keep(memory.gathered)
        else:
            found.advance()  # it may have come at another rank's request
        return memory

    def keeping(self) -> tuple[bool, bool]:
        if not self.is_chosen:
            return False, False
        gathered = self.kept.gathered if self.kept else None
        return True, gathered is not None and gathered.can_serve(self._unit.layout)

    def make_room(self) -> Pool | None:
        if not self.is_chosen:
            return self._unit.pool
        if self.kept is not None and not self._unit.users:
            self._before_letting_go()
            self.kept.gathered = None
        return self._own_pool

    def keep(self, gathered: Gathered) -> None:
        if self.is_chosen and not self._unit.users:
            self.kept = self.memory() or Memory()
            self.kept.gathered, self.memory = gathered, weakref.ref(self.kept)

    def let_go(self) -> None:
        self._before_letting_go()
        self.kept, self._own_pool = None, Pool()
