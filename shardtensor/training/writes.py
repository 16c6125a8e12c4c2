"""Finding the writes to gathered weights that torch has not counted.

[Note: writes to weights]
A write to a gathered weight is found by torch's count or, where that cannot see, by comparing.
Memory that the script is handed, as by `.data`, is compared with a copy of all of it, so that every
rank knows of the write. Some kernels write uncounted without asking, as batch norm's and the
collectives do. So when it leaves a unit, each rank also compares its own part with its shard.

Learning that result makes the host wait for a device. It waits the first time in each mode, and
ever after in a unit that has had such a write. Otherwise the result is read once it has arrived,
or when the user reads the parameter. A write is lost by then, so that raises. Memory that is kept
is compared only then, once for all the calls that have used it.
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
from shardtensor.training.gather import Gathered, Layout, Section, gather_outside_pass


class UncountedWrites:
    """What one unit knows of them. Call `begin` and `end` `outside_user_modes`."""

    def __init__(self) -> None:
        # Whether the host waits for the result: at the next `end`, and always.
        self.is_suspected = self._has_had_one = False
        self._modes_seen: set[tuple[bool, ...]] = set()
        # One for each buffer that is in use, or that is kept and has not been compared since.
        self._comparisons: list[Comparison] = []
        # The version and checksum of each storage in which this rank has found one in this pass.
        self._expected: dict[Storage, tuple[int, int]] = {}

    def begin(self, gathered: Gathered, mode: tuple[bool, ...]) -> None:
        waiting = {id(c.buffer): c for c in self._comparisons if c.buffer is not None}
        self._comparisons = [
            waiting.get(id(buffer)) or Comparison(section, buffer)
            for section, buffer in gathered.buffers.items()
            if section.is_copy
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
                comparison.tell_storages()
                self._comparisons.append(comparison)
            elif can_wait and comparison.section.device.type != "cpu":
                comparison.tell_storages()
                comparison.start()
            elif comparison.has_changed():
                for store in comparison.section.stores:
                    self._keep(copy_of(store))
        for store in list(self._expected):
            if has_pass and store in gathered.layout.section_of and copy_of(store).is_current:
                self._expected[store] = store.digest.version, gathered.checksum(store)
            else:
                del self._expected[store]

    def settle(self) -> None:
        """Kept memory is about to be let go."""
        for comparison in self._comparisons:
            if not comparison.is_in_use:
                comparison.start()

    def forget(self) -> None:
        """The unit has been left with an error."""
        while self._comparisons:
            self._comparisons.pop().withdraw()

    def compare_ranks(self, channel: Channel, layout: Layout, positions: list[int]) -> None:
        """No digest has these writes, so the ranks compare what they made with the shards."""
        expected, self._expected = self._expected, {}
        if not positions:
            return
        self._has_had_one, action = True, "compare their writes"
        stores = [layout.stores[at] for at in positions]
        wanted = Layout((store, layout.section_of[store].dtype) for store in stores)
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

    def _keep(self, copy: WholeCopy) -> None:
        """Only the ranks whose part has changed can know, so this cannot enter the digest."""
        store = copy.store
        own = copy.whole if store.is_resident else copy.whole[store.start : store.stop]
        # A wider policy's last bits never reach the shard, and are no sign of a write.
        kept = own.to(store.dtype).to(copy.dtype)
        if copy.is_current and not have_same_bits(store.resident.to(kept), kept):
            copy.write_back("a write in forward", None)
            self._has_had_one, self._expected[store] = True, (0, 0)  # `end` fills it in


class Comparison:
    """Of this rank's parts of a buffer with what they were. It is a `storage.WriteCheck`."""

    # While the model computes with the buffer, it has no result.
    is_in_use = False
    _is_told = False
    _flags: Readback | None = None

    def __init__(self, section: Section, buffer: Tensor) -> None:
        self.section, plan = section, section.plan
        self.buffer: Tensor | None = buffer
        # One copy of the small ones takes fewer kernels than comparing each with its shard.
        self._packed = plan.own_packed_parts(buffer) if plan and plan.packed else None
        # Offloaded shards are too far away to compare with.
        self._sent = {s: t.clone() for s, t in self._unpacked().items()} if section.offload else {}

    def has_changed(self) -> bool:
        """Compare now, and wait for the result."""
        self.withdraw()
        return not all(have_same_bits(*pair) for pair in self._pairs())

    def tell_storages(self) -> None:
        """Have each ask for its own flags when it is next read."""
        if not self._is_told:
            self._is_told = True
            for store, own in self._places:
                if all(check is not self for check, _ in store.write_checks):
                    store.write_checks += ((self, own),)

    def withdraw(self) -> None:
        if "_places" in vars(self):
            self._is_told = False
            for store, _ in self._places:
                store.write_checks = tuple(c for c in store.write_checks if c[0] is not self)

    def start(self) -> None:
        """A flag for each unpacked storage, and then one for each byte of the packed ones."""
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
        if self.is_in_use:  # the storage that asks forgets this check, and must be told again
            self._is_told = False
        else:
            self.start()
        return torch.zeros(0, device="cpu") if self._flags is None else self._flags.value()

    @functools.cached_property
    def _places(self) -> list[tuple[Storage, slice]]:
        plan, unpacked = self.section.plan, self._unpacked()
        places = [(store, slice(at, at + 1)) for at, store in enumerate(unpacked)]
        if plan and plan.packed:
            for i, span in zip(plan.packed, plan.own_packed_spans(), strict=True):
                own = slice(*(len(unpacked) + at * plan.dtype.itemsize for at in span))
                places.append((self.section.stores[i], own))
        return places

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """What this rank has sent, beside what the buffer has there now. The packed come last."""
        plan, dtype = self.section.plan, self.section.dtype
        pairs = [
            (self._sent[store] if self._sent else _shard(store).to(dtype), part)
            for store, part in self._unpacked().items()
        ]
        if plan is not None and self._packed is not None and self.buffer is not None:
            pairs.append((self._packed, plan.own_packed_parts(self.buffer)))
        return pairs

    def _unpacked(self) -> dict[Storage, Tensor]:
        plan, stores, buffer = self.section.plan, self.section.stores, self.buffer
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
