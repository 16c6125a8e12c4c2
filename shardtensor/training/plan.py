"""A unit's plan: its parameters, their places in the gathered buffers, and when to plan again.

[Note: the plan]
A unit is the parameters that are gathered together for one module's call. To save host time, all
that can be decided once is in its plan, and a step only checks the plan and follows it in loops
that run in C. A plan never changes. A cast, a move or `gathered()` drops it at once with the
gathered memory, through the storages' `membership`. Torch gives no notice when an entry of a
module's `_parameters` is replaced, so each call compares those entries first. Planning does not
communicate, so ranks may plan at different times.
"""

import warnings
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardtensor.comm import world
from shardtensor.comm.sharding import Sharding
from shardtensor.layout import Window
from shardtensor.tensor import quantised
from shardtensor.tensor.base import Sharded, sharded_of
from shardtensor.tensor.quantised import Slot
from shardtensor.tensor.storage import Storage
from shardtensor.training import membership, unsharded
from shardtensor.training.autograd.leaf import Leaf
from shardtensor.training.gather import Bucket, Layout
from shardtensor.training.membership import Membership, UnitOfStorage
from shardtensor.training.offload import Offload
from shardtensor.training.unsharded import UnshardedParameter


class UnitParameter(NamedTuple):
    sharded: Sharded
    unsharded: UnshardedParameter
    # The index of its first slot (place in a module) in the unit. It is the same on all ranks.
    number: int
    store: Storage
    window: Window
    slots: list[Slot]


class Views(NamedTuple):
    """The unsharded parameters in one gathered buffer, and their arguments for `as_strided`."""

    parameters: list[UnshardedParameter]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    offsets: list[int]


class UnitPlan:
    """See [Note: the plan]. Construct it under `outside_user_modes`."""

    def __init__(
        self,
        unit: UnitOfStorage,
        slots: Sequence[Slot],
        exact: frozenset[Slot],
        offload: Offload | None,
        known: Mapping[int, UnshardedParameter],
    ) -> None:
        """The `exact` slots are not cast. `known` has earlier plans' unsharded parameters."""
        self.parameters = _find_parameters(slots, known)
        first = self.parameters[0].store if self.parameters else None
        self.sharding: Sharding | None = None if first is None else first.sharding
        self.offload = offload if first is not None and first.device.type == "cpu" else None
        self.on_store: dict[Storage, list[int]] = {}
        for at, parameter in enumerate(self.parameters):
            self.on_store.setdefault(parameter.store, []).append(at)
        dtypes = {store: self._adopt(store, unit, exact) for store in self.on_store}
        self.layout = Layout(dtypes.items(), self.offload)
        # For gathering one parameter, uncast, when it is used outside the unit. Keyed by number.
        self.layouts_of_one = _LayoutsOfOne({p.number: p.store for p in self.parameters})
        # A cache of `reduce.Reduction`s, keyed by which parameters are trained.
        self.reductions: dict[tuple[bool, ...], Any] = {}

        self.by_id = {id(parameter.sharded): parameter for parameter in self.parameters}
        self.sharded = [parameter.sharded for parameter in self.parameters]
        self.unsharded = [parameter.unsharded for parameter in self.parameters]
        self.stores = [parameter.store for parameter in self.parameters]
        self.leaves = list(map(Leaf.of, self.sharded))
        self.views = {bucket: self._views(bucket) for bucket in self.layout.buckets}
        self.resharded_classes = list(map(unsharded.resharded_class, self.sharded))
        self.unsharded_classes = [
            unsharded.unsharded_class(p.sharded, membership.rounds(dtypes[p.store], p.store))
            for p in self.parameters
        ]
        # The data that the unsharded parameters have while the unit is sharded.
        self.empties = [
            torch.empty(0, dtype=dtypes[store], device=self.layout.bucket_of[store].device)
            for store in self.stores
        ]
        self.recurrent = {slot.owner for slot in slots if isinstance(slot.owner, nn.RNNBase)}

        # Parallel lists, with an entry for each slot. A tied parameter has several.
        places = [(slot, parameter) for parameter in self.parameters for slot in parameter.slots]
        self.tables, self.names = [s.table for s, _ in places], [s.name for s, _ in places]
        self.placed_sharded = [parameter.sharded for _, parameter in places]
        self.placed_unsharded = [parameter.unsharded for _, parameter in places]
        guards = [guard for slot in slots for guard in _guards(slot, self.by_id)]
        self._guarded_tables, self._guarded_keys = [g[0] for g in guards], [g[1] for g in guards]
        self._guarded = self._current_ids()

    def is_valid(self) -> bool:
        """Whether the modules still hold the parameters that the plan was made for."""
        return self._guarded == self._current_ids()

    def _current_ids(self) -> list[int]:
        return list(map(id, map(dict.get, self._guarded_tables, self._guarded_keys)))

    def _adopt(self, store: Storage, unit: UnitOfStorage, exact: frozenset[Slot]) -> torch.dtype:
        """Make a storage a member of the unit. Returns the dtype to gather it in."""
        parameter = self.parameters[self.on_store[store][0]]
        slots, offload = parameter.slots, self.offload
        is_part = slots[0].path or quantised.is_quantised(parameter.sharded)
        is_exact = is_part or not exact.isdisjoint(slots)
        dtype = None if is_exact else unit.precision.compute_dtype(slots[0].owner)
        if offload is not None:
            offload.adopt(store)
        if not unit.is_removed:
            store.membership = Membership(
                weakref.ref(unit), dtype, offload.device if offload else None
            )
        return dtype if dtype is not None and store.dtype.is_floating_point else store.dtype

    def _views(self, bucket: Bucket) -> Views:
        own = [parameter for parameter in self.parameters if parameter.store in bucket.offsets]
        return Views(
            [parameter.unsharded for parameter in own],
            [parameter.window.shape for parameter in own],
            [parameter.window.stride for parameter in own],
            [bucket.offsets[parameter.store] + parameter.window.offset for parameter in own],
        )


class _LayoutsOfOne(dict[int, Layout]):
    def __init__(self, stores: dict[int, Storage]) -> None:
        self._stores = stores

    def __missing__(self, number: int) -> Layout:
        store = self._stores.get(number)
        return self.setdefault(number, Layout([(store, store.dtype)] if store else []))


def warn_of_lost_savings(plan: UnitPlan, name: str, slots: Sequence[Slot], offloads: bool) -> None:
    """Warn of changes since `wrap()` that give correct results but cost memory."""
    if offloads and plan.parameters and plan.offload is None:
        warnings.warn(
            f"{name} has been moved to the device since wrap(offload=...), and is no "
            "longer offloaded. Leave that move out, or wrap the model after it.",
            stacklevel=2,
        )
    for owner, weight in dict.fromkeys((s.owner, (*s.path, s.name)[0]) for s in slots):
        if world.size() > 1 and quantised.has_whole_parts(owner, weight):
            warnings.warn(
                f"A quantised {weight} in {name} has been made since wrap(), and is whole "
                "on every rank. Call shardtensor.wrap() on the model again.",
                stacklevel=2,
            )
            return


def _find_parameters(
    slots: Sequence[Slot], known: Mapping[int, UnshardedParameter]
) -> list[UnitParameter]:
    """The sharded leaves with the first one's ranks and device. Others are gathered at each use."""
    found: dict[int, UnitParameter] = {}
    first = None
    for number, slot in enumerate(slots):
        parameter = sharded_of(slot.tensor)
        if not isinstance(parameter, Sharded) or parameter._store.sharding.index is None:
            continue
        store, window = parameter._store, parameter._window
        first = first or store
        is_alike = store.sharding.ranks == first.sharding.ranks and store.device == first.device
        is_as_stored = window.dtype is store.dtype and not (window.conj or window.neg)
        if is_alike and is_as_stored and parameter.is_leaf:
            if id(parameter) not in found:
                plain = known.get(id(parameter))
                plain = unsharded.make_for(parameter) if plain is None else plain
                found[id(parameter)] = UnitParameter(parameter, plain, number, store, window, [])
            found[id(parameter)].slots.append(slot)
            slot.table[slot.name] = parameter
    return list(found.values())


def _guards(slot: Slot, planned: Container[int]) -> Iterator[tuple[dict[str, Any], str]]:
    """The dictionary entries to compare at each call, to notice that a slot's tensor has changed.

    A tensor outside the plan has no membership to report a new storage, so its `_store` is one.
    """
    yield from slot.lookups()
    if (tensor := slot.tensor) is not None and id(tensor) not in planned:
        yield vars(tensor), "_store"
