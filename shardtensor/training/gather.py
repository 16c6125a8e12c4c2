"""Gathering a unit's storages: where they lie in memory, and the transfer that brings them."""

import bisect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import trace
from shardtensor.comm.agreement import ALONE, Difference, agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.transport import Finish
from shardtensor.tensor import digest, remote, transfer
from shardtensor.tensor.storage import Storage
from shardtensor.training.offload import Offload
from shardtensor.training.schedule.itinerary import Key
from shardtensor.training.schedule.order import Pass
from shardtensor.training.schedule.order import Schedule as Schedule  # pickled models name it here

# The unit in use and the one being fetched, and one more for a gap between them.
_POOL_SIZE = 3
_SMALLEST_POOLED_BYTES = 256 << 10
_is_exposed, _private = operator.attrgetter("is_exposed"), operator.attrgetter("private")


class Pool:
    """Reuses host memory, which is slow to get fresh. A GPU's allocator does so itself."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, list[Tensor]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pool, ()

    def take(self, section: "Section") -> Tensor:
        assert section.plan is not None
        if section.plan.numel * section.dtype.itemsize < _SMALLEST_POOLED_BYTES:
            return torch.empty(section.plan.numel, dtype=section.dtype, device=section.plan.device)
        buffers = self._buffers.setdefault(section.dtype, [])
        for memory in buffers:
            if memory.numel() == section.plan.numel and internals.tensors_on_memory_of(memory) == 1:
                return memory.detach()
        memory = section.allocate()
        if memory.is_cpu and internals.computes_values():  # a plan is for an accelerator
            buffers[:] = [*buffers[1 - _POOL_SIZE :], memory.detach()]
        return memory

    def give_up(self, buffer: Tensor) -> bool:
        """Whether another tensor still uses a buffer's memory. If so, it is not used again."""
        if is_shared := self.other_users(buffer) > 0:
            buffers, memory = self._buffers.get(buffer.dtype, []), buffer.untyped_storage()
            buffers[:] = [pooled for pooled in buffers if pooled.untyped_storage() is not memory]
        return is_shared

    def other_users(self, buffer: Tensor) -> int:
        """How many tensors share a buffer's memory, apart from the pool's."""
        buffers, memory = self._buffers.get(buffer.dtype, ()), buffer.untyped_storage()
        own = sum(pooled.untyped_storage() is memory for pooled in buffers)
        return internals.tensors_on_memory_of(buffer) - 1 - own


class Section:
    """Storages that are gathered into one buffer, or one storage that is all here already."""

    def __init__(self, stores: list[Storage], dtype: torch.dtype, offload: Offload | None) -> None:
        self.stores, self.dtype, self.offload = stores, dtype, offload
        self.device, self.plan = offload.device if offload else stores[0].device, None
        if not stores[0].is_resident:
            cuts = [store.cuts for store in stores]
            self.plan = transfer.plan_for(stores[0], cuts, dtype, self.device)
        # Whether its buffer is other memory than the storage's own.
        self.is_copy = bool(self.plan or offload) or dtype is not stores[0].dtype
        self.offsets = dict(zip(stores, self.plan.offsets if self.plan else [0], strict=True))
        # Memory from an earlier gather that a view of a weight has kept.
        self.viewed: Callable[[], Any] = lambda: None
        self._in_order = sorted((s for s in stores if s.numel), key=self.offsets.__getitem__)
        self._starts = [self.offsets[store] for store in self._in_order]

    def allocate(self) -> Tensor:
        assert self.plan is not None
        return transfer.allocate_for(self.plan)

    def store_at(self, offset: int) -> Storage:
        return self._in_order[bisect.bisect_right(self._starts, offset) - 1]

    def whole_of(self, store: Storage, buffer: Tensor) -> Tensor:
        return buffer.narrow(0, self.offsets[store], store.numel)

    def into_viewed(self, buffer: Tensor) -> Tensor:
        """Move a buffer's values to the memory of any kept view, which then follows the weight."""
        memory = self.viewed()
        if memory is None or memory is buffer.untyped_storage():
            return buffer
        return buffer.new_empty(0).set_(memory).copy_(buffer)

    def resident(self) -> Tensor:
        """The values of a section that is all here already."""
        (store,) = self.stores
        store.settle(to_write=True)  # forward may write to it in place
        values = store.read(can_wait=False) if store.whole is None else store.whole
        return values.to(self.device, self.dtype) if self.offload else values.to(self.dtype)

    def without_the_others(self, op: object) -> Tensor:
        if self.plan is None:
            return self.resident()
        buffer = self.allocate().zero_()
        for store in self.stores:
            if store.private is None:
                nbytes = store.numel * store.dtype.itemsize
                trace.permit_gather(op, store.name, (store.numel,), nbytes, True, True)
            self.whole_of(store, buffer).copy_(remote.whole(store, op))
        return buffer

    def start(self, op: object, action: str, pool: Pool | None) -> tuple[Tensor, Finish | None]:
        if self.plan is None:
            return self.resident(), None
        buffer = pool.take(self) if pool else self.allocate()
        if trace.is_on():
            for store in self.stores:
                trace.record("gather", op, store.name, store.numel * self.dtype.itemsize)
        parts = [s.read(can_wait=False) if s.private is None else s.buffer for s in self.stores]
        if self.offload is None:
            return buffer, self.plan.gather(buffer, parts, lambda: action)
        with self.offload.beside_compute("up") as wait:
            parts = [part.to(self.device, non_blocking=True) for part in parts]
            arrive = self.plan.gather(buffer, parts, lambda: action)

        def finish() -> None:
            wait()  # from then on, the host may write to the shards
            arrive()

        return buffer, finish


class Layout:
    """The sections of some storages, each with the dtype that it is wanted in."""

    def __init__(
        self, wanted: Iterable[tuple[Storage, torch.dtype]], offload: Offload | None = None
    ) -> None:
        dtypes, groups = dict(wanted), {}  # type: ignore[var-annotated]
        for store, dtype in dtypes.items():
            kind = store if store.is_resident else store.sharding.key
            groups.setdefault((kind, dtype), []).append(store)
        self.sections = [Section(stores, dtype, offload) for (_, dtype), stores in groups.items()]
        self.nbytes = sum(
            (s.plan.numel if s.plan else s.stores[0].numel * s.is_copy) * s.dtype.itemsize
            for s in self.sections
        )
        self.section_of = {store: s for s in self.sections for store in s.stores}
        self.stores = list(dtypes)
        self.remote = [store for store in dtypes if not store.is_resident]
        places = ((s.digest.identity, *s.cuts[:4], dtypes[s].itemsize) for s in self.remote)
        self.digest = hash((*places, offload is None))


class Gathered:
    """The buffers of a layout, on their way or here."""

    def __init__(
        self,
        layout: Layout,
        op: object,
        action: str,
        pool: Pool | None = None,
        *,
        is_alone: bool = False,
    ) -> None:
        self.layout, self.buffers, self._finishes = layout, {}, []
        self._own = [] if is_alone else list(filter(_private, layout.remote))
        with internals.outside_user_modes():
            for section in layout.sections:
                self.buffers[section], finish = (
                    (section.without_the_others(op), None)
                    if is_alone
                    else section.start(op, action, pool)
                )
                self._finishes += [finish] if finish else []
        self.versions = [store.digest.version for store in layout.stores]

    def advance(self) -> bool:
        with internals.outside_user_modes():
            while self._finishes:
                self._finishes.pop(0)()
            while self._own:  # the other ranks have got its shards, and this one has its own copy
                section = self.layout.section_of[store := self._own.pop()]
                if store.private is not None:
                    section.whole_of(store, self.buffers[section]).copy_(store.private.values)
        return True

    def checksum(self, store: Storage) -> int:
        section = self.layout.section_of[store]
        with internals.outside_user_modes():
            values = section.whole_of(store, self.buffers[section]).to(store.dtype)
            return digest.of_values(values)

    def is_current(self) -> bool:
        return self.versions == [store.digest.version for store in self.layout.stores]

    def can_serve(self, layout: Layout) -> bool:
        """Whether it is sure to have the present values. The user may write to an exposed part."""
        is_same = layout is self.layout and self.is_current()
        return is_same and not any(map(_is_exposed, layout.stores))


def gather_alone(layout: Layout, op: object, action: str, *, is_read: bool = False) -> Gathered:
    """Outside a pass, or apart from its list: all ranks meet for this."""
    if not layout.remote:
        return Gathered(layout, op, action)
    for store in layout.remote:
        store.materialize()
    is_read = is_read and remote.is_read()
    if is_read and any(map(_private, layout.remote)):
        return Gathered(layout, op, action, is_alone=True)
    channel = layout.remote[0].sharding.channel(is_for_reading=is_read)

    def unshared() -> list[Difference]:
        return [s.private.difference(s) for s in layout.remote if s.private and s.number is None]

    with channel.lock:
        said = agree(
            channel, f"{action}, with", layout.remote, is_read=is_read, differences=unshared
        )
        gathered = Gathered(layout, op, action, is_alone=said is ALONE)
    gathered.advance()
    return gathered


class Keeper(Protocol):
    """What a unit does with its memory. See [Note: kept units]."""

    def keeping(self) -> tuple[bool, bool]: ...
    def make_room(self) -> Pool | None: ...
    def keep(self, gathered: Gathered) -> None: ...


class Gather:
    """The transfer that makes a unit whole, or one of its storages. See `schedule.Transfer`."""

    is_gather = True

    def __init__(
        self,
        key: Key,
        name: str,
        position: int,
        current_layout: Callable[[bool], Layout],
        backward: Callable[[], Sequence[Key]],
        keeper: Keeper | None = None,
        compare: Callable[[Channel, Layout, list[int]], None] = lambda *_: None,
    ) -> None:
        self.key, self.action, self.position = key, f"gather {name}", position
        self._current_layout, self._backward, self._keeper = current_layout, backward, keeper
        self._compare, self._layout = compare, Layout(())
        self._versions: list[int] = []

    def refresh(self) -> int | None:
        self._layout = layout = self._current_layout(True)
        self._versions = [store.digest.version for store in layout.remote]
        if any(store.has_lost_a_write for store in layout.stores if store.source_has_changed):
            return None
        if any(store.number is None for store in filter(_private, layout.remote)):
            return None
        return hash((layout.digest, *[store.digest.value for store in layout.remote]))

    def is_current(self) -> bool:
        layout = self._layout
        is_same = layout is self._current_layout(False)  # whoever needs it has just looked
        return is_same and self._versions == [store.digest.version for store in layout.remote]

    def start(self, during: Pass) -> Gathered:
        op = "backward" if during.is_backward else "forward"
        keeper = self._keeper
        pool = None if keeper is None else keeper.make_room()
        gathered = Gathered(self._layout, op, f"{self.action} in {op}", pool)
        if keeper is not None:  # also on a rank that only serves, so that all have the same
            keeper.keep(gathered)
        return gathered

    def keeping(self) -> tuple[bool, bool]:
        return self._keeper.keeping() if self._keeper else (False, False)

    def fetch(self, during: Pass | None) -> Gathered:
        if during is None:
            return gather_alone(self._current_layout(True), "forward", self.action, is_read=True)
        gathered = during.need(self)
        # What was here already may have been written to since the transfer began.
        if not gathered.is_current():
            with internals.outside_user_modes():
                for section in gathered.layout.sections:
                    if section.plan is None:
                        gathered.buffers[section] = section.resident()
            gathered.versions = [store.digest.version for store in gathered.layout.stores]
        return gathered

    def agree(self, channel: Channel) -> None:
        layout = self._current_layout(True)
        agree(channel, f"{self.action}, with", layout.remote)
        for store in layout.stores:
            store.materialize()

    def in_backward(self) -> Sequence[Key]:
        return self._backward()

    def conclude(self, channel: Channel, notes: frozenset[tuple[int, bool]]) -> None:
        """A rank has written to the unit. A note has a storage's position, and if torch counted."""
        layout = self._current_layout(True)
        agree(channel, "finish writing to", [s for s in layout.stores if s.whole is None])
        self._compare(channel, layout, [at for at, is_counted in sorted(notes) if not is_counted])

    def abandon(self) -> None:
        pass
