"""A unit while it is unsharded: from when its modules get whole parameters until the reshard.

A unit is the parameters that are gathered together for one module's call. Its plan has their
layout: see [Note: the plan] in `plan.py`.
"""

import functools
import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.memory import for_each
from shardtensor.tensor import digest, former_alias, scope
from shardtensor.tensor.assign import assign_data
from shardtensor.tensor.base import Sharded, Unsharded
from shardtensor.tensor.stand_in import StandIn
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies, membership, pool, rounding
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.autograd.link import link
from shardtensor.training.copies import User, WholeCopy
from shardtensor.training.gather import Bucket, Gathered
from shardtensor.training.kept_views import CallEnd, KeptViews
from shardtensor.training.plan import UnitPlan

_write_count, _store = internals.plain_write_count, operator.attrgetter("_store")


class UnshardedUnit:
    """Holds all state that forward or backward changes, since the plan is immutable.

    Call its methods under `outside_user_modes`, except those of `unsharded.ParameterHolder`.
    """

    def __init__(
        self, plan: UnitPlan, gathered: Gathered, on_write: Callable[[Storage, bool], None]
    ) -> None:
        self.plan, self.gathered, self._on_write = plan, gathered, on_write
        self.users: list[User] = []
        self.other_places: list[tuple[dict[str, Any], str, Unsharded]] = []
        # Whether the modules hold the unsharded parameters. Recomputation may swap them out.
        self.is_shown = False
        # Filled on demand by `find`.
        self.copies: dict[Storage, WholeCopy] = {}
        # The copies of parameters whose `.data` has been assigned, by their `id`.
        self._assigned: dict[int, WholeCopy] = {}
        # The tensors that forward has assigned to `.data`, for `former_alias` to watch afterwards.
        self._sources: list[tuple[Sharded, Storage, Tensor]] = []
        # In torch 2.11 a node dies with its tensor, and `get_gradient_edge` drops that too early.
        self._last_alias: Tensor | None = None
        self._versions = gathered.versions
        self.write_counts = list(map(_write_count, plan.unsharded))

    def unshard(self, views: KeptViews) -> None:
        plan = self.plan
        for_each(setattr, plan.unsharded, repeat("__class__"), plan.unsharded_classes)
        for_each(setattr, plan.unsharded, repeat("holder"), repeat(self))
        for bucket, buffer in self.gathered.buffers.items():
            parameters, shapes, strides, offsets = plan.views[bucket]
            if first := 0 if bucket.plan else int(buffer.storage_offset()):
                offsets = [first + offset for offset in offsets]
            with internals.below_autograd():
                weights = map(buffer.as_strided, shapes, strides, offsets)
                for_each(internals.set_plain_data, parameters, weights)
            if bucket.is_copy or buffer.untyped_storage().nbytes() == buffer.nbytes:
                copies.mark(buffer, functools.partial(self._copy_at, bucket))
        for_each(setattr, plan.layout.stores, repeat("pending_work"), repeat(self._before_read))
        for_each(operator.setitem, plan.tables, plan.names, plan.placed_unsharded)
        self.is_shown = True
        if views.kept:
            views.restore(self.find)

    def show(self, is_shown: bool) -> None:
        """Give the modules the unsharded parameters, or the sharded ones."""
        plan, self.is_shown = self.plan, is_shown
        pair = plan.placed_sharded, plan.placed_unsharded
        old, new = pair[not is_shown], pair[is_shown]
        if all(map(operator.is_, map(dict.get, plan.tables, plan.names), old)):
            for_each(operator.setitem, plan.tables, plan.names, new)
            return
        for table, name, held, wanted in zip(plan.tables, plan.names, old, new, strict=True):
            if table.get(name) is held:  # otherwise forward has put another parameter there
                table[name] = wanted

    def write_back_changes(self) -> list[Storage]:
        """Copy forward's writes to the shards.

        Returns the storages that were changed without the gathered copy, for example by a load.
        """
        plan = self.plan
        is_untouched = (
            self.write_counts == list(map(_write_count, plan.unsharded))
            and self._versions == plan.layout.versions()
            and plan.stores == list(map(_store, plan.sharded))
        )
        lost = []
        if not is_untouched:
            given = ((self.copy_for(p.unsharded).store, p.sharded._store) for p in plan.parameters)
            lost = [store for store, now in given if store is not now]
        for copy in list(self.copies.values()):
            if copy.version == copy.store.digest.version:
                copy.write_back_changes(is_last=True)
            else:
                lost.append(copy.store)
        return lost

    def reshard(self, views: KeptViews, call: CallEnd) -> None:
        plan, bases, with_arrays = self.plan, [], []
        self.show(False)
        for table, name, parameter in self.other_places:
            if table.get(name) is parameter:
                table[name] = parameter.sharded
        for_each(setattr, plan.layout.stores, repeat("pending_work"), repeat(None))
        for copy in list(self.copies.values()):
            if copy.views:
                bases += views.release(copy, call)
            if copy.arrays and any(array() is not None for array in copy.arrays):
                with_arrays.append(copy.store)
            if copy.is_assigned:
                copies.unmark(copy.buffer)
                copy.store.pending_work = None
        for buffer in self.gathered.buffers.values():
            copies.unmark(buffer)
        self.copies, self._assigned, self._last_alias = {}, {}, None
        self._free_parameters(bases)
        for bucket, buffer in self.gathered.buffers.items():
            if bucket.is_copy and internals.tensors_on_memory_of(buffer) > 1:
                _watch_other_users(bucket, buffer)
        for_each(setattr, plan.unsharded, repeat("__class__"), plan.resharded_classes)
        for_each(setattr, plan.unsharded, repeat("holder"), repeat(None))
        for owner in plan.recurrent:
            internals.refresh_weight_list(owner)
        while self._sources:
            target, store, values = self._sources.pop()
            if target._store is store:
                former_alias.watch(store, values)
        if with_arrays:
            raise UnsupportedError(
                f"Forward has kept a numpy array of {with_arrays[0].name}. In one process that "
                "would follow the weight, which it cannot once that is sharded. Keep a `.copy()`."
            )

    def find(self, store: Storage) -> WholeCopy | None:
        if (copy := self.copies.get(store)) is not None:
            return copy
        layout = self.plan.layout
        if (bucket := layout.bucket_of.get(store)) is None:
            return None
        buffer, version = self.gathered.buffers[bucket], self._versions[layout.position_of[store]]
        first = bucket.offsets[store] if bucket.plan else int(buffer.storage_offset())
        copy = self.copies[store] = WholeCopy(store, self, buffer, first, version)
        for at in self.plan.on_store[store]:
            copy.track(self.plan.unsharded[at], self.plan.sharded[at], self.write_counts[at])
        return copy

    def copy_of(self, store: Storage) -> WholeCopy:
        copy = self.find(store)
        assert copy is not None
        return copy

    def note_write(self, store: Storage, *, is_counted: bool) -> None:
        store.pending_work = self._before_read
        self._on_write(store, is_counted)

    def follow(self, store: Storage, values_of: Callable[[Storage], Tensor]) -> None:
        """Update the unsharded parameters after a write to a storage, or after its replacement."""
        for parameter in self.plan.unsharded:
            if self.copy_for(parameter).store is store:
                self._follow(parameter, values_of)

    # The methods of `unsharded.ParameterHolder`

    def copy_for(self, parameter: Unsharded) -> WholeCopy:
        if self._assigned and id(parameter) in self._assigned:
            return self._assigned[id(parameter)]
        return self.copy_of(self.plan.by_id[id(parameter.sharded)].store)

    def linked_alias(self, parameter: Unsharded) -> Tensor:
        with internals.without_torch_functions():
            alias = self._last_alias = Tensor.detach(parameter)
            if parameter.sharded.requires_grad:
                link([alias], [parameter.sharded])
        return alias

    def assign(self, parameter: Unsharded, values: Tensor) -> None:
        """Carry out `parameter.data = values`."""
        target = parameter.sharded
        values = values.shards() if isinstance(values, StandIn) else values
        shards = values if isinstance(values, Sharded) else copies.shards_of(values)
        if shards is not None:
            # Skip an assignment of the weight's own values, which bitsandbytes makes at each call.
            if (shards._store, shards._window) != (target._store, target._window):
                target.data = shards
            return
        with internals.outside_user_modes():
            old = self.copy_for(parameter)
            old.write_back_changes()
            values = rounding.exact_values(values)
            plain = internals.get_plain_data(values)
            given = rounding.as_stored(plain, target._store)
            assign_data(target, given, watches=False)
            store, window = target._store, target._window
            store.record("a write in forward", window, digest.of_values(plain))
            # Forward goes on with the assigned memory. It may differ by rank until it is restored.
            is_shared = store.is_resident and given.device == plain.device
            self._follow(parameter, lambda _: store.resident if is_shared else _flat(plain, window))
            if not (new := self.copy_for(parameter)).is_rounded:
                new.expose()
            if given is plain and new.dtype is plain.dtype:
                self._sources.append((target, store, values))
            elif given is plain:
                former_alias.watch(store, values)

    def _follow(self, parameter: Unsharded, values_of: Callable[[Storage], Tensor]) -> None:
        """Make `parameter` show what was written or assigned to its sharded parameter."""
        old, target = self.copy_for(parameter), parameter.sharded
        if (copy := self.find(store := target._store)) is None:
            dtype = membership.cast_dtype(store) or store.dtype
            whole = values_of(store).to(old.buffer.device, dtype)
            copy = self.copies[store] = new = WholeCopy.on(whole, store, self)
            copy.is_assigned = True
            if copy.is_rounded:
                copies.mark(whole, lambda _: new)
        elif not copy.is_current:
            copy.renew(values_of(store))
        old.untrack(parameter)
        internals.set_plain_data(parameter, copy.view(target._window))
        self._assigned[id(parameter)] = copy
        copy.track(parameter, target)
        self.note_write(store, is_counted=True)

    def _copy_at(self, bucket: Bucket, byte: int) -> WholeCopy | None:
        return self.find(bucket.store_at(byte))

    def _free_parameters(self, bases: list[Tensor]) -> None:
        """Free the parameters' data, unless another library's hooks or a view may still read it."""
        plan = self.plan
        if sum(map(internals.use_count, plan.unsharded)) == len(plan.unsharded):
            for_each(internals.set_plain_data, plan.unsharded, plan.empties)
            return
        for parameter, empty in zip(plan.unsharded, plan.empties, strict=True):
            if internals.references_in_torch(parameter) <= sum(b is parameter for b in bases):
                internals.set_plain_data(parameter, empty)

    def _before_read(self, store: Storage) -> None:
        """Write back the gathered copy's changes before someone reads the sharded tensor."""
        if store.queue is not None and store.queue.channel.is_handler_or_other_thread():
            return
        Backward.settle()
        scope.recover()
        if self.users and store.pending_work is not None:
            with internals.outside_user_modes():
                self.copy_of(store).write_back_changes()


def _watch_other_users(bucket: Bucket, buffer: Tensor) -> None:
    if internals.tensors_on_memory_of(buffer) > len(own := pool.with_pooled(buffer)):
        former_alias.watch_gathered(own, bucket.offsets)


def refuse_late_write(plan: UnitPlan, before: list[int], now: list[int]) -> None:
    for parameter, old, new in zip(plan.parameters, before, now, strict=True):
        if old != new:
            raise UnsupportedError(
                f"A view of {parameter.store.name} that an earlier forward returned has been "
                "written to, when it no longer shared the parameter's memory. Write to the "
                "parameter."
            )


def _flat(values: Tensor, window: Window) -> Tensor:
    if values.stride() != window.stride or values.is_conj() or values.is_neg():
        values = values.new_empty_strided(window.shape, window.stride).copy_(values)
    return values.as_strided((window.numel,), (1,))
