"""The transfers of one unit, by their numbers. See [Note: the schedule]."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.comm import trace
from shardtensor.tensor import scope
from shardtensor.tensor.storage import Storage
from shardtensor.training.autograd import gradients
from shardtensor.training.gather import Gather, Layout
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.itinerary import Key
from shardtensor.training.schedule.reduce import Reduce

# From `_FIRST_ALONE` on, each gathers one member.
_GATHER, _REDUCE, _FIRST_ALONE = range(3)


class Transfers(dict[int, Any]):
    def __init__(self, unit: Any, compare: Callable[..., None]) -> None:
        self._unit, name, position = unit, unit.name, unit.position
        self.layouts_of_one: dict[int, Layout] = {}
        layout, guess = self._whole_layout, self._backward_guess
        self.gather = self[_GATHER] = Gather(
            (unit.key, _GATHER), name, position, layout, guess, unit.holding, compare
        )
        self.reduce = self[_REDUCE] = Reduce(
            (unit.key, _REDUCE), name, position, unit, unit.precision.reduce_dtype
        )

    def __missing__(self, number: int) -> Gather:
        unit, key = self._unit, (self._unit.key, number)
        name = f"a {unit.slots[number - _FIRST_ALONE]!s} of {unit.name}"
        alone = functools.partial(self._layout_of_one, number - _FIRST_ALONE)
        self[number] = Gather(key, name, unit.position, alone, lambda: [key])
        return self[number]

    def forward_guess(self) -> list[Key]:
        """The list for a first pass: this unit and those inside it, on the same ranks."""
        units = (unit for unit in (self._unit, *self._unit.inner) if not unit.is_entrance)
        channel = self._unit.channel
        return [(unit.key, _GATHER) for unit in units if unit.channel in (None, channel)]

    def gather_one(self, store: Storage, op: object) -> Tensor | None:
        """One of its storages, for a use outside its module. None if no pass is running."""
        during = passes.running(store.sharding.channel(is_for_reading=True), may_begin=True)
        self._unit.refresh()
        member = next(iter(self._unit.members_on.get(store, ())), None)
        if during is None or member is None:
            return None
        nbytes = store.numel * store.dtype.itemsize
        trace.permit_gather(op, store.name, member.window.shape, nbytes, True, scope.is_computing())
        store.catch_up()
        gathered = self[_FIRST_ALONE + member.number].fetch(during)
        ((section, buffer),) = gathered.buffers.items()
        with internals.outside_user_modes():
            return buffer if len(buffer) == store.numel else section.whole_of(store, buffer).clone()

    def _backward_guess(self) -> list[Key]:
        unit = self._unit
        averages = not all(gradients.is_deferred(member.parameter) for member in unit.members)
        return [self.gather.key] * (not unit.keeps_weights) + [self.reduce.key] * averages

    def _whole_layout(self, may_have_changed: bool) -> Layout:
        if may_have_changed:
            self._unit.refresh()
        return self._unit.layout

    def _layout_of_one(self, number: int, may_have_changed: bool) -> Layout:
        self._whole_layout(may_have_changed)
        if number not in self.layouts_of_one:
            stores = (member.store for member in self._unit.members if member.number == number)
            self.layouts_of_one[number] = Layout((store, store.dtype) for store in stores)
        return self.layouts_of_one[number]
