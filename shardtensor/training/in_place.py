"""The time for which a unit's unsharded parameters are in its modules, and the writes in it."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.errors import UnsupportedError
from shardtensor.tensor.storage import Storage
from shardtensor.training.gather import Gathered, Section
from shardtensor.training.schedule import Pass
from shardtensor.training.uncounted import OwnParts
from shardtensor.training.unit import Unit
from shardtensor.training.unsharded import Member, have_same_bits


class InPlace:
    """See [Note: unsharded parameters]. Nested calls of one unit share this."""

    def __init__(
        self, unit: Unit, gathered: Gathered, during: Pass | None, recover: Callable[[], None]
    ) -> None:
        self.unit, self.gathered, self.during, self._recover = unit, gathered, during, recover
        self.members: list[Member] = []
        # The values from before a parameter was given other memory, which saved tensors still mean.
        self.replaced: dict[Section, Tensor] = {}
        self._own_parts: list[OwnParts] = []
        self._is_written = False
        is_training = getattr(unit.module, "training", True)
        self._mode = internals.in_backward(), torch.is_grad_enabled(), is_training

    def put_up(self) -> None:
        buffers = self.gathered.buffers
        self._own_parts = [OwnParts(*pair) for pair in buffers.items()]
        before_read = self._before_read
        for member in self.unit.members:
            (section, offset), window = member.place, member.window
            if section.plan is None or window.conj or window.neg:
                whole = section.whole_of(member.store, buffers[section])
                values = layout.lay(member.window_as(section.dtype), whole)
            else:
                values = buffers[section].as_strided(window.shape, window.stride, offset)
            member.put_up(values, before_read)
            self.members.append(member)

    def take_down(self, *, is_forward: bool) -> None:
        members = self.members
        try:
            changed = [m for m in members if m.was_written_elsewhere]
            self._keep_writes([m for m in members if m not in changed], is_last=True)
            self._look_for_uncounted_writes(can_wait=self._is_written or bool(changed))
        finally:
            self.members = []
            lost = [m for m in changed if is_forward or m.may_be_written]
            for member in members:
                member.take_down()
            for owner in self.unit.recurrent:
                internals.refresh_weight_list(owner)
        for member in lost:
            if member.compute_dtype or not member.store.is_resident:
                raise UnsupportedError(
                    f"{member.store.name} was written to during a wrapped forward, which went on "
                    "with the values from before. Write through the module, as in `self.weight` or "
                    "`self.parameters()`, or write outside forward."
                )

    def _before_read(self, _: object) -> None:
        """Someone uses a sharded parameter while its unsharded one may be ahead of it."""
        self._recover()
        with internals.outside_user_modes():
            self._keep_writes(self.members, is_last=False)

    def _keep_writes(self, members: list[Member], *, is_last: bool) -> None:
        layout = self.gathered.layout
        for member in members:
            if member.may_be_written:
                section = layout.section_of[member.store]
                buffer = self.gathered.buffers[section]
                if member.is_rebound and section not in self.replaced:
                    self.replaced[section] = buffer if section.plan else buffer.clone()
                if member.keep_writes(section.whole_of(member.store, buffer), is_last=is_last):
                    self._note(member, is_counted=True)

    def _note(self, member: Member, *, is_counted: bool) -> None:
        self._is_written = True
        if self.during is not None and not self.during.is_over:
            position = self.gathered.layout.stores.index(member.store)
            self.during.note(self.unit.gather, (position, is_counted))

    def _look_for_uncounted_writes(self, *, can_wait: bool) -> None:
        """See [Note: uncounted writes]."""
        unit = self.unit
        for member in self.members:
            member.store.set_pending_work(None)
        can_wait = can_wait or unit.gather.has_uncounted_writes or self._mode not in unit.modes_seen
        unit.modes_seen.add(self._mode)
        expected = unit.gather.expected
        for parts in self._own_parts:
            if not (can_wait or parts.buffer.is_cpu):
                parts.check_later()
            elif parts.have_changed():
                self._keep_uncounted_writes(parts.section, parts.buffer)
        for store in list(expected):
            if not self._is_in_buffer(store) or self.during is None or self.during.is_over:
                del expected[store]
            else:
                expected[store] = store.digest.version, self.gathered.checksum(store)

    def _is_in_buffer(self, store: Storage) -> bool:
        """Whether the gathered memory has the latest values of a storage."""
        members = self.unit.members_on.get(store, ())
        return bool(members) and not any(m.is_rebound or m.was_written_elsewhere for m in members)

    def _keep_uncounted_writes(self, section: Section, buffer: Tensor) -> None:
        """Only the ranks whose part has changed can know, so this cannot enter the digest."""
        for member in self.members:
            if (store := member.store) in section.offsets and self._is_in_buffer(store):
                whole = section.whole_of(store, buffer)
                own = whole if store.is_resident else whole[store.start : store.stop]
                # A wider policy's last bits never reach the shard, and are no sign of a write.
                rounded = own.to(store.dtype).to(whole.dtype)
                if not have_same_bits(store.resident.to(whole.dtype), rounded):
                    member.keep_own_part(whole)
                    store.digest.version += 1
                    for sharer in self.unit.members_on[store]:
                        sharer.version = store.digest.version
                    self.unit.gather.has_uncounted_writes = True
                    self.unit.gather.expected[store] = 0, 0  # the caller fills it in
                    self._note(member, is_counted=False)
