"""The all-gather of a unit (one module's weights), or of one of its parameters, as a `Transfer`.

[Note: the schedule] in `running_pass.py` explains transfers and passes.
"""

from collections.abc import Sequence
from typing import Protocol

from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.tensor.quantised import Slot
from shardtensor.training.budget import UnitMemory
from shardtensor.training.gather import Gathered, Layout
from shardtensor.training.plan import UnitPlan
from shardtensor.training.precision import Precision
from shardtensor.training.schedule.collective_order import Key
from shardtensor.training.schedule.running_pass import Pass

# The numbers of a unit's transfers. `FIRST_SINGLE + n` gathers only its parameter number n.
GATHER, REDUCE, FIRST_SINGLE = range(3)


class PlannedUnit(Protocol):
    """The part of `Unit` that its transfers use."""

    key: int
    name: str
    position: int
    slots: list[Slot]
    precision: Precision
    keeps_weights: bool
    memory: UnitMemory

    @property
    def unsharded(self) -> object: ...
    def plan(self) -> UnitPlan: ...
    def planned(self) -> UnitPlan: ...


class AllGather:
    is_gather = True
    _layout = Layout(())
    _versions: Sequence[int] = ()

    def __init__(self, unit: PlannedUnit, number: int) -> None:
        self.key, self.position, self._unit = (unit.key, number), unit.position, unit
        self._parameter = None if number == GATHER else number - FIRST_SINGLE
        slot = "" if self._parameter is None else f"a {unit.slots[self._parameter]} of "
        self.action = f"gather {slot}{unit.name}"

    def refresh(self) -> int | None:
        self._layout = layout = self._present_layout()
        self._versions = layout.remote_versions()
        return layout.digest()

    def is_current(self) -> bool:
        layout, plan = self._layout, self._unit.planned()  # the caller has just checked the plan
        return layout is self._layout_in(plan) and self._versions == layout.remote_versions()

    def start(self, during: Pass) -> Gathered:
        op, memory = "backward" if during.is_backward else "forward", self._unit.memory
        is_for_unit = self._parameter is None
        is_kept = is_for_unit and self._unit.unsharded is None and memory.is_chosen
        if is_kept:
            memory.hold(None)  # so that the pool can hand out the same memory again
        pool = memory.pool() if is_for_unit else None
        gathered = Gathered(self._layout, op, f"{self.action} in {op}", pool)
        if is_kept:  # also on a rank that skips the unit, so that all ranks keep the same units
            memory.hold(gathered)
        return gathered

    def budget_status(self) -> tuple[bool, bool]:
        if self._parameter is not None or not (memory := self._unit.memory).is_chosen:
            return False, False
        return True, memory.kept(self._layout) is not None

    def agree(self, channel: Channel) -> None:
        layout = self._present_layout()
        agree(channel, f"{self.action}, with", layout.remote)
        for store in layout.stores:
            store.materialize()

    def in_backward(self) -> Sequence[Key]:
        if self._parameter is not None:
            return [self.key]
        return [self.key] * (not self._unit.keeps_weights) + [(self._unit.key, REDUCE)]

    def conclude(self, channel: Channel, notes: frozenset[tuple[int, bool]]) -> None:
        """Compare the ranks' writes. A note is a storage's position, and whether torch counted."""
        layout = self._present_layout()
        agree(channel, "finish writing to", [s for s in layout.stores if s.whole is None])
        uncounted = [at for at, is_counted in sorted(notes) if not is_counted]
        self._unit.memory.writes.compare_ranks(channel, layout, uncounted)

    def abandon(self) -> None:
        pass

    def _present_layout(self) -> Layout:
        return self._layout_in(self._unit.plan())

    def _layout_in(self, plan: UnitPlan) -> Layout:
        return plan.layout if self._parameter is None else plan.layouts_of_one[self._parameter]
