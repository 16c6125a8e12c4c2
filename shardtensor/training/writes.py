"""Finding the writes to gathered weights that torch has not counted.

[Note: writes to weights]
Most writes to a gathered weight show in its version counter. The others are found by comparing.
Memory that the script is handed, as by `.data`, is compared with a snapshot of all of it, so every
rank learns of the write. Some kernels write without counting, as batch norm and collectives do. So
when a unit (one module's weights) is resharded, each rank also compares its own part of the
gathered buffer with its shard.

Reading that result makes the host wait for the device. The host waits the first time in each mode
(forward or backward, with gradients or not, train or eval), and always once the unit has had such a
write. Otherwise the result is read when it has arrived, or when the user reads the parameter. By
then the write is lost, so finding one raises. A unit under `keep_gathered` is compared only at such
a read or when its memory is freed, once for all the calls that have used the memory.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.agreement import DIVERGENCE_REMEDY, agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.readback import Readback
from shardtensor.errors import DivergenceError
from shardtensor.memory import have_same_bits
from shardtensor.tensor.storage import Storage
from shardtensor.training.copies import WholeCopy
from shardtensor.training.gather import Bucket, Gathered, Layout, gather_outside_pass


class UncountedWrites:
    """One unit's search for uncounted writes. Call `begin` and `end` under `outside_user_modes`."""

    def __init__(self) -> None:
        # Whether the host waits for the result: at the next `end`, and at every `end`.
        self.is_suspected = self._has_had_one = False
        self._modes_seen: set[tuple[bool, ...]] = set()
        # One for each buffer in use, and for each `keep_gathered` buffer that is yet to compare.
        self._comparisons: list[Comparison] = []
        # The version and checksum of each storage with such a write in this forward or backward.
        self._expected: dict[Storage, tuple[int, int]] = {}

    def begin(self, gathered: Gathered, mode: tuple[bool, ...]) -> None:
        waiting = {id(c.buffer): c for c in self._comparisons if c.buffer is not None}
        self._comparisons = [
            waiting.get(id(buffer)) or Comparison(bucket, buffer)
            for bucket, buffer in gathered.buffers.items()
            if bucket.is_copy
        ]
        for comparison in self._comparisons:
            comparison.is_in_use = True
        self.is_suspected = mode not in self._modes_seen
        self._modes_seen.add(mode)

    def end(
        self,
        gathered: Gathered,
        copy_of: Callable[[Storage], WholeCopy],
        *,
        has_pass: bool,
        is_kept: bool,
    ) -> None:
        comparisons, self._comparisons = self._comparisons, []
        can_wait = not (self.is_suspected or self._has_had_one)
        for comparison in comparisons:
            comparison.is_in_use = False
            if can_wait and is_kept:
                comparison.register()
                self._comparisons.append(comparison)
            elif can_wait and comparison.bucket.device.type != "cpu":
                comparison.register()
                comparison.start()
            elif comparison.has_changed():
                for store in comparison.bucket.stores:
                    self._write_back_part(copy_of(store))
        for store in list(self._expected):
            if has_pass and store in gathered.layout.bucket_of and copy_of(store).is_current:
                self._expected[store] = store.digest.version, gathered.checksum(store)
            else:
                del self._expected[store]

    def settle(self) -> None:
        """Start the postponed comparisons, since their buffers are about to be freed."""
        for comparison in self._comparisons:
            if not comparison.is_in_use:
                comparison.start()

    def forget(self) -> None:
        """Drop the comparisons, after an error in the reshard."""
        while self._comparisons:
            self._comparisons.pop().withdraw()

    def compare_ranks(self, channel: Channel, layout: Layout, positions: list[int]) -> None:
        """Raise if the ranks made different uncounted writes, which no digest would show."""
        expected, self._expected = self._expected, {}
        if not positions:
            return
        self._has_had_one, action = True, "compare their writes"
        stores = [layout.stores[at] for at in positions]
        wanted = Layout((store, layout.bucket_of[store].dtype) for store in stores)
        now, own = gather_outside_pass(wanted, "a write in forward", action, is_read=False), []
        for store in stores:
            version, checksum = expected.get(store, (None, 0))
            actual = now.checksum(store)
            own.append((actual, checksum if version == store.digest.version else actual))
        said = agree(channel, action, (), tuple(own))
        for store, pairs in zip(stores, zip(*said, strict=True), strict=True):
            if len({checksum for pair in pairs for checksum in pair}) > 1:
                raise DivergenceError(
                    f"In forward, the ranks have written different things to {store.name}. "
                    f"{DIVERGENCE_REMEDY}"
                )

    def _write_back_part(self, copy: WholeCopy) -> None:
        """Write back a changed part. Only some ranks may see it, so it stays out of the digest."""
        store = copy.store
        own = copy.whole if store.is_resident else copy.whole[store.start : store.stop]
        # A policy may be wider than the shard. Its extra bits are no sign of a write.
        narrowed = own.to(store.dtype).to(copy.dtype)
        if copy.is_current and not have_same_bits(store.resident.to(narrowed), narrowed):
            copy.write_back("a write in forward", None)
            self._has_had_one, self._expected[store] = True, (0, 0)  # `end` fills in the pair


class Comparison:
    """Compares this rank's parts of a buffer with what it sent. A `write_checks.WriteCheck`."""

    # While the model computes with the buffer, there is no result yet.
    is_in_use = False
    _is_registered = False
    _flags: Readback | None = None

    def __init__(self, bucket: Bucket, buffer: Tensor) -> None:
        self.bucket, plan = bucket, bucket.plan
        self.buffer: Tensor | None = buffer
        # Small tensors are packed together. One snapshot of them takes fewer kernels to compare.
        self._packed = plan.own_packed_parts(buffer) if plan and plan.packed else None
        # Offloaded shards are on the host, so compare with a snapshot on the device.
        self._sent = {s: t.clone() for s, t in self._unpacked().items()} if bucket.offload else {}

    def has_changed(self) -> bool:
        """Compare now, and wait for the result."""
        self.withdraw()
        return not all(have_same_bits(*pair) for pair in self._pairs())

    def register(self) -> None:
        """Register with each storage, which then checks its own flags when it is next read."""
        if not self._is_registered:
            self._is_registered = True
            for store, own in self._places:
                if all(check is not self for check, _ in store.write_checks):
                    store.write_checks += ((self, own),)

    def withdraw(self) -> None:
        if "_places" in vars(self):
            self._is_registered = False
            for store, _ in self._places:
                store.write_checks = tuple(c for c in store.write_checks if c[0] is not self)

    def start(self) -> None:
        """Launch the comparison: a flag for each unpacked storage, then for each packed byte."""
        if self.buffer is not None:
            with internals.outside_user_modes():
                pairs, count = self._pairs(), len(self._places)
                has_packed = self._packed is not None
                flags = [_differs(*pair) for pair in pairs[: len(pairs) - has_packed]]
                flags += [_differing_bytes(*pair) for pair in pairs[len(flags) :]]
                self._flags = Readback(torch.cat(flags)) if count else None
            self.buffer, self._packed, self._sent = None, None, {}

    @property
    def has_arrived(self) -> bool:
        if not self.is_in_use:
            self.start()
        return self._flags is None or self._flags.has_arrived

    def value(self) -> Tensor:
        if self.is_in_use:  # the storage that asks drops this check, so it must be told again
            self._is_registered = False
        else:
            self.start()
        return torch.zeros(0, device="cpu") if self._flags is None else self._flags.value()

    @functools.cached_property
    def _places(self) -> list[tuple[Storage, slice]]:
        plan, unpacked = self.bucket.plan, self._unpacked()
        places = [(store, slice(at, at + 1)) for at, store in enumerate(unpacked)]
        if plan and plan.packed:
            for i, span in zip(plan.packed, plan.own_packed_spans(), strict=True):
                own = slice(*(len(unpacked) + at * plan.dtype.itemsize for at in span))
                places.append((self.bucket.stores[i], own))
        return places

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of what this rank sent and what the buffer holds now. The packed pair is last."""
        plan, dtype = self.bucket.plan, self.bucket.dtype
        pairs = [
            (self._sent[store] if self._sent else _shard(store).to(dtype), part)
            for store, part in self._unpacked().items()
        ]
        if plan is not None and self._packed is not None and self.buffer is not None:
            pairs.append((self._packed, plan.own_packed_parts(self.buffer)))
        return pairs

    def _unpacked(self) -> dict[Storage, Tensor]:
        plan, stores, buffer = self.bucket.plan, self.bucket.stores, self.buffer
        assert buffer is not None
        if plan is None:
            return {stores[0]: buffer} if stores[0].numel else {}
        parts = ((stores[i], plan.own_part(buffer, i)) for i in plan.unpacked)
        return {store: part for store, part in parts if part.numel()}


def _shard(store: Storage) -> Tensor:
    if store.whole is not None:
        return store.whole
    if store.private is not None:
        return store.private.values[store.start : store.stop]
    return store.buffer


def _differs(first: Tensor, second: Tensor) -> Tensor:
    if first.is_cpu:
        return torch.tensor([not have_same_bits(first, second)], device="cpu")
    return _differing_bytes(first, second).any(0, keepdim=True)


def _differing_bytes(first: Tensor, second: Tensor) -> Tensor:
    return first.view(torch.uint8) != second.view(torch.uint8)
