"""Gathering several storages: their places in the buffers, and the all-gathers that fill those.

A *resident* storage is whole on this rank already, as a replica is, and a *remote* one needs an
all-gather. A *private copy* is the whole value of a storage that this rank has changed alone: see
[Note: acting alone] in `comm/rounds.py`.
"""

import bisect
from collections.abc import Iterable

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import trace
from shardtensor.comm.agreement import ALONE, Difference, agree
from shardtensor.comm.transport import Finish
from shardtensor.tensor import digest, remote, transfer
from shardtensor.tensor.storage import Storage
from shardtensor.training.offload import Offload
from shardtensor.training.pool import Pool


class Bucket:
    """Storages that are gathered into one buffer, or one resident storage."""

    def __init__(self, stores: list[Storage], dtype: torch.dtype, offload: Offload | None) -> None:
        self.stores, self.dtype, self.offload = stores, dtype, offload
        # `plan` is the `collectives.Plan` of the all-gather, or None for a resident storage.
        self.device, self.plan = offload.device if offload else stores[0].device, None
        if not stores[0].is_resident:
            cuts = [store.cuts for store in stores]
            self.plan = transfer.plan_for(stores[0], cuts, dtype, self.device)
        # Whether the buffer is separate from the storage's own memory.
        self.is_copy = bool(self.plan or offload) or dtype is not stores[0].dtype
        self.offsets = dict(zip(stores, self.plan.offsets if self.plan else [0], strict=True))
        self._in_order = sorted((s for s in stores if s.numel), key=self.offsets.__getitem__)
        self._first_bytes = [self.offsets[store] * dtype.itemsize for store in self._in_order]

    def store_at(self, byte: int) -> Storage:
        return self._in_order[bisect.bisect_right(self._first_bytes, byte) - 1]

    def whole_of(self, store: Storage, buffer: Tensor) -> Tensor:
        return buffer.narrow(0, self.offsets[store], store.numel)

    def resident(self) -> Tensor:
        """The values of a resident bucket, in the dtype and on the device that forward wants."""
        (store,) = self.stores
        store.settle(to_write=True)  # forward may write to it in place
        values = store.read(can_wait=False) if store.whole is None else store.whole
        return values.to(self.device, self.dtype) if self.offload else values.to(self.dtype)

    def fetch_alone(self, op: object) -> Tensor:
        """Fetch the values from the other ranks' shard servers, without a collective."""
        if self.plan is None:
            return self.resident()
        buffer = transfer.allocate_for(self.plan).zero_()
        for store in self.stores:
            if store.private is None:
                nbytes = store.numel * store.dtype.itemsize
                trace.permit_gather(op, store.name, (store.numel,), nbytes, True, True)
            self.whole_of(store, buffer).copy_(remote.whole(store, op))
        return buffer

    def start(self, op: object, action: str, pool: Pool | None) -> tuple[Tensor, Finish | None]:
        """Start the all-gather. Returns the buffer, and a function that waits for it."""
        if self.plan is None:
            return self.resident(), None
        buffer = pool.take(self.plan) if pool else transfer.allocate_for(self.plan)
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
            wait()  # after this, the host may write to the shards
            arrive()

        return buffer, finish


class Layout:
    """Groups storages into buckets, by their sharding and the dtype to gather in. Immutable."""

    def __init__(
        self, wanted: Iterable[tuple[Storage, torch.dtype]], offload: Offload | None = None
    ) -> None:
        dtypes = dict(wanted)
        groups: dict[tuple[object, torch.dtype], list[Storage]] = {}
        for store, dtype in dtypes.items():
            kind = store if store.is_resident else store.sharding.key
            groups.setdefault((kind, dtype), []).append(store)
        self.buckets = [Bucket(stores, dtype, offload) for (_, dtype), stores in groups.items()]
        self.nbytes = sum(
            (s.plan.numel if s.plan else s.stores[0].numel * s.is_copy) * s.dtype.itemsize
            for s in self.buckets
        )
        self.bucket_of = {store: s for s in self.buckets for store in s.stores}
        self.stores = list(dtypes)
        self.position_of = {store: at for at, store in enumerate(self.stores)}
        self.remote = [store for store in dtypes if not store.is_resident]
        devices = (bucket.device for bucket in self.buckets)
        self.accelerator = next((device for device in devices if device.type != "cpu"), None)
        self._digests = [store.digest for store in self.stores]
        self._remote_digests = [store.digest for store in self.remote]
        places = ((s.digest.identity, *s.cuts[:4], dtypes[s].itemsize) for s in self.remote)
        self._digest = hash((*places, offload is None))

    def versions(self) -> list[int]:
        return [digest.version for digest in self._digests]

    def remote_versions(self) -> list[int]:
        return [digest.version for digest in self._remote_digests]

    def digest(self) -> int | None:
        """A hash that is equal on ranks that may gather together. None if this rank cannot."""
        for store in self.stores:
            if store.source_has_changed is not None and store.has_lost_a_write:
                return None
            if store.private is not None and store.number is None and not store.is_resident:
                return None
        return hash((self._digest, *[digest.value for digest in self._remote_digests]))


class Gathered:
    """The gathered buffers of a layout. Their all-gathers may still be in flight."""

    def __init__(
        self,
        layout: Layout,
        op: object,
        action: str,
        pool: Pool | None = None,
        *,
        is_alone: bool = False,
    ) -> None:
        self.layout = layout
        self.buffers: dict[Bucket, Tensor] = {}
        self._finishes: list[Finish] = []
        self._with_private_copy = (
            [] if is_alone else [s for s in layout.remote if s.private is not None]
        )
        device = layout.accelerator
        self._stream = None if device is None else torch.accelerator.current_stream(device)
        with internals.outside_user_modes():
            for bucket in layout.buckets:
                if is_alone:
                    self.buffers[bucket] = bucket.fetch_alone(op)
                    continue
                self.buffers[bucket], finish = bucket.start(op, action, pool)
                if finish is not None:
                    self._finishes.append(finish)
        self.versions = layout.versions()

    def advance(self) -> bool:
        """Wait for the all-gathers. See `running_pass.Started`."""
        if self._finishes or self._with_private_copy:
            with internals.outside_user_modes():
                while self._finishes:
                    self._finishes.pop(0)()
                # The other ranks get the shard, but this one uses its private copy.
                while self._with_private_copy:
                    if (store := self._with_private_copy.pop()).private is not None:
                        self.whole_of(store).copy_(store.private.values)
        return True

    def use_on_this_stream(self) -> torch.Stream | None:
        """Make the buffers safe to use on the current stream, and return that stream."""
        if self._stream is None:
            return None
        if (current := torch.accelerator.current_stream(self.layout.accelerator)) != self._stream:
            current.wait_stream(self._stream)
            for buffer in self.buffers.values():
                buffer.record_stream(current)
        return current

    def whole_of(self, store: Storage) -> Tensor:
        bucket = self.layout.bucket_of[store]
        return bucket.whole_of(store, self.buffers[bucket])

    def checksum(self, store: Storage) -> int:
        with internals.outside_user_modes():
            return digest.of_values(self.whole_of(store).to(store.dtype))

    def is_current(self) -> bool:
        return self.versions == self.layout.versions()

    def refresh_residents(self) -> None:
        """Read the resident storages again, if there was a write since the prefetch began."""
        if not self.is_current():
            with internals.outside_user_modes():
                for bucket in self.layout.buckets:
                    if bucket.plan is None:
                        self.buffers[bucket] = bucket.resident()
            self.versions = self.layout.versions()

    def can_serve(self, layout: Layout) -> bool:
        """Whether the buffers are surely current. An exposed shard can be written to unseen."""
        is_same = layout is self.layout and self.is_current()
        return is_same and not [s for s in layout.stores if s.is_exposed]


def gather_outside_pass(layout: Layout, op: object, action: str, *, is_read: bool) -> Gathered:
    """Gather after checking that the ranks agree. With `is_read`, a rank may gather alone."""
    if not layout.remote:
        return Gathered(layout, op, action)
    for store in layout.remote:
        store.materialize()
    if is_read and any(store.private for store in layout.remote):
        return Gathered(layout, op, action, is_alone=True)
    channel = layout.remote[0].sharding.channel(is_for_reading=is_read)

    def unshared() -> list[Difference]:
        return [s.private.difference(s) for s in layout.remote if s.private and s.number is None]

    if is_read and channel.is_handler_or_other_thread():  # the lock belongs to the training thread
        return Gathered(layout, op, action, is_alone=True)
    with channel.lock:
        said = agree(
            channel, f"{action}, with", layout.remote, is_read=is_read, differences=unshared
        )
        gathered = Gathered(layout, op, action, is_alone=said is ALONE)
    gathered.advance()
    return gathered


def only_values(gathered: Gathered) -> Tensor:
    """The values of a layout's only storage, in memory that holds nothing else."""
    ((store,), (buffer,)) = gathered.layout.stores, gathered.buffers.values()
    gathered.use_on_this_stream()
    with internals.outside_user_modes():
        return buffer if len(buffer) == store.numel else gathered.whole_of(store).clone()
