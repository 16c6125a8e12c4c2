"""Finding the writes to gathered weights that autograd has not counted.

[Note: uncounted writes]
Some kernels write without autograd counting it, as batch norm's and the collectives do. So when it
leaves a unit, each rank compares its own part of the gathered memory with its shard, and keeps what
has changed. It does so in backward too, which may compute forward again. On a device, learning the
result makes the host wait. It does so the first time in each mode, and ever after in a unit that
has had such a write. Otherwise the result is read once it has arrived, or when the user reads the
parameter. A write is lost by then, so that raises. A kept unit's memory stays, so on the host too
it is compared only when its shards are next read.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.agreement import DIVERGENCE_REMEDY, agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.readback import Readback
from shardtensor.errors import DivergenceError
from shardtensor.tensor.storage import Storage
from shardtensor.training.copies import WholeCopy, have_same_bits
from shardtensor.training.gather import Gathered, Layout, Section, gather_alone


class UncountedWrites:
    """What one unit knows of them. Call `begin` and `end` `outside_user_modes`."""

    def __init__(self) -> None:
        # Whether the host waits for the result: at the next `end`, and always.
        self.is_suspected = self._has_had_one = False
        self._modes_seen: set[tuple[bool, ...]] = set()
        self._own_parts: list[OwnParts] = []
        self._put_off: list[_PutOff] = []
        # The version and checksum of each storage in which this rank has found one in this pass.
        self._expected: dict[Storage, tuple[int, int]] = {}

    def begin(self, gathered: Gathered, mode: tuple[bool, ...]) -> None:
        # A later comparison of the same memory covers the one that has been put off.
        earlier = {id(parts.buffer): parts.withdraw() for parts in self._put_off}
        self._put_off = []
        self._own_parts = [
            earlier.get(id(buffer)) or OwnParts(section, buffer)
            for section, buffer in gathered.buffers.items()
        ]
        self.is_suspected = mode not in self._modes_seen
        self._modes_seen.add(mode)

    def end(
        self, gathered: Gathered, copies: dict[Storage, WholeCopy], *, has_pass: bool, is_kept: bool
    ) -> None:
        own_parts, self._own_parts = self._own_parts, []
        for parts in own_parts:
            can_wait = not (self.is_suspected or self._has_had_one)
            if can_wait and not parts.buffer.is_cpu:
                parts.check_later(Readback(flags) if (flags := parts.flags()) is not None else None)
            elif can_wait and is_kept:
                self._put_off.append(_PutOff(parts))
            elif parts.have_changed():
                for store in parts.section.stores:
                    self._keep(copies[store])
        for store in list(self._expected):
            if has_pass and store in copies and copies[store].is_current:
                self._expected[store] = store.digest.version, gathered.checksum(store)
            else:
                del self._expected[store]

    def settle(self) -> None:
        """The kept memory is about to be let go."""
        while self._put_off:
            self._put_off.pop().value()

    def compare(self, channel: Channel, layout: Layout, positions: list[int]) -> None:
        """No digest has these writes, so the ranks compare what they made with the shards."""
        expected, self._expected = self._expected, {}
        if not positions:
            return
        self._has_had_one, action = True, "compare their writes"
        stores = [layout.stores[at] for at in positions]
        wanted = Layout((store, layout.section_of[store].dtype) for store in stores)
        now, own = gather_alone(wanted, "a write in forward", action), []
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
        if copy.is_current and not have_same_bits(store.resident.to(copy.device, copy.dtype), kept):
            copy.write_back("a write in forward", None)
            self._has_had_one, self._expected[store] = True, (0, 0)  # `end` fills it in


class OwnParts:
    """This rank's parts of a section's buffer. Make it before their use, and ask it after."""

    def __init__(self, section: Section, buffer: Tensor) -> None:
        self.section, self.buffer = section, buffer
        plan = section.plan
        # One copy of the small ones takes fewer kernels than comparing each with its shard.
        self._packed = plan.own_packed_parts(buffer) if plan and plan.packed else None
        # Offloaded shards are too far away to compare with.
        self._sent = {s: t.clone() for s, t in self._own.items()} if section.offload else None

    def have_changed(self) -> bool:
        pairs = [*self._unpacked_pairs().values(), *self._packed_pairs()]
        return not all(have_same_bits(*pair) for pair in pairs)

    def flags(self) -> Tensor | None:
        """Whether each unpacked storage has changed, and then each byte of the packed ones."""
        differs = _differs_on_host if self.buffer.is_cpu else _differs
        flags = [differs(*pair) for pair in self._unpacked_pairs().values()]
        flags += [_differing_bytes(*pair) for pair in self._packed_pairs()]
        return torch.cat(flags) if flags else None

    def check_later(self, flags: Any) -> None:
        """Have each storage look at its own of the flags, once they have arrived."""
        for store, own in self.places if flags is not None else ():
            store.write_checks += ((flags, own),)

    @functools.cached_property
    def places(self) -> list[tuple[Storage, slice]]:
        plan, unpacked = self.section.plan, self._own
        places = [(store, slice(at, at + 1)) for at, store in enumerate(unpacked)]
        if plan and plan.packed:
            for i, span in zip(plan.packed, plan.own_packed_spans(), strict=True):
                own = slice(*(len(unpacked) + at * plan.dtype.itemsize for at in span))
                places.append((self.section.stores[i], own))
        return places

    def _unpacked_pairs(self) -> dict[Storage, tuple[Tensor, Tensor]]:
        """What this rank has sent, beside what the buffer has there now."""
        sent, dtype = self._sent, self.section.dtype
        return {
            store: (self._shard(store).to(dtype) if sent is None else sent[store], part)
            for store, part in self._own.items()
        }

    def _shard(self, store: Storage) -> Tensor:
        if store.whole is not None:
            return store.whole
        return (
            store.buffer
            if store.private is None
            else store.private.values[store.start : store.stop]
        )

    @functools.cached_property
    def _own(self) -> dict[Storage, Tensor]:
        plan, stores = self.section.plan, self.section.stores
        if plan is None:
            return {stores[0]: self.buffer} if self.section.is_copy and stores[0].numel else {}
        parts = ((stores[i], plan.own_part(self.buffer, i)) for i in plan.unpacked)
        return {store: part for store, part in parts if part.numel()}

    def _packed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        if self.section.plan is None or self._packed is None or not self._packed.numel():
            return []
        return [(self._packed, self.section.plan.own_packed_parts(self.buffer))]


class _PutOff:
    """A comparison that is made when someone asks for its result, as for a `Readback`."""

    # It waits for no device, so an optimizer's step asks too, before it changes the shards.
    has_arrived = True

    def __init__(self, parts: OwnParts) -> None:
        self._parts: OwnParts | None = parts
        self._flags: Any = None
        self.buffer: Tensor | None = parts.buffer
        parts.check_later(self if parts.places else None)

    def value(self) -> Tensor:
        if self._parts is not None:
            with internals.outside_user_modes():
                self._flags, self._parts, self.buffer = self._parts.flags(), None, None
        return self._flags

    def withdraw(self) -> OwnParts | None:
        for store, _ in self._parts.places if self._parts else ():
            store.write_checks = tuple(
                check for check in store.write_checks if check[0] is not self
            )
        return self._parts


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return _differing_bytes(first, second).any(0, keepdim=True)


def _differs_on_host(first: Tensor, second: Tensor) -> Tensor:
    return torch.tensor([not have_same_bits(first, second)], device="cpu")


def _differing_bytes(first: Tensor, second: Tensor) -> Tensor:
    return first.view(torch.uint8) != second.view(torch.uint8)
