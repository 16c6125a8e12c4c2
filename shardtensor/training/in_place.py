"""The time for which a unit's unsharded parameters are in its modules, and the writes in it."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm.readback import Readback
from shardtensor.errors import UnsupportedError
from shardtensor.tensor import digest
from shardtensor.training.gather import Gathered, Section
from shardtensor.training.schedule import Pass
from shardtensor.training.unit import Unit
from shardtensor.training.unsharded import Member, have_same_bits

# For each forward on a GPU that is still running: whether a kernel wrote unseen, and to which unit.
_verdicts: list[tuple[Readback, str]] = []


class InPlace:
    """See [Note: unsharded parameters]. Nested calls of one unit share this."""

    def __init__(
        self, unit: Unit, gathered: Gathered, during: Pass | None, recover: Callable[[], None]
    ) -> None:
        self.unit, self.gathered, self.during, self._recover = unit, gathered, during, recover
        self.members: list[Member] = []
        # The values from before a parameter was given other memory, which saved tensors still mean.
        self.replaced: dict[Section, Tensor] = {}
        self._packed: dict[Section, Tensor] = {}
        self._is_written = False

    def put_up(self, *, is_forward: bool) -> None:
        buffers = self.gathered.buffers
        for section, buffer in buffers.items() if is_forward else ():
            if section.plan is not None and section.plan.packed:
                self._packed[section] = section.plan.own_packed_parts(buffer)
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
            if is_forward and not (changed or self._is_written):
                self._look_for_unseen_writes()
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
                    self._note(member, 0)

    def _note(self, member: Member, checksum: int) -> None:
        self._is_written = True
        if self.during is not None and not self.during.is_over:
            position = self.gathered.layout.stores.index(member.store)
            self.during.note(self.unit.gather, (position, checksum))

    def _look_for_unseen_writes(self) -> None:
        """Some kernels write without autograd counting it, as batch norm's and collectives do."""
        for member in self.members:
            member.store.set_pending_work(None)
        for section, buffer in self.gathered.buffers.items():
            pairs = self._own_parts(section, buffer)
            if buffer.is_cpu and not all(have_same_bits(*pair) for pair in pairs):
                self._keep_unseen_writes(section, buffer)
            elif not buffer.is_cpu and pairs:
                differ = [(a.view(torch.uint8) != b.view(torch.uint8)).any() for a, b in pairs]
                _verdicts.append((Readback(torch.stack(differ).any()), self.unit.name))

    def _own_parts(self, section: Section, buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
        """What this rank has sent, beside what the buffer has there now."""
        plan, stores, dtype = section.plan, section.stores, section.dtype
        if plan is None:
            return [] if dtype == stores[0].dtype else [(stores[0].resident.to(dtype), buffer)]
        pairs = [(stores[i].local.to(dtype), plan.own_part(buffer, i)) for i in plan.unpacked]
        if section in self._packed:
            pairs.append((self._packed[section], plan.own_packed_parts(buffer)))
        return [pair for pair in pairs if pair[0].numel()]

    def _keep_unseen_writes(self, section: Section, buffer: Tensor) -> None:
        """Only the ranks whose part has changed can know, so this cannot enter the digest."""
        for member in self.members:
            if (store := member.store) in section.offsets:
                whole = section.whole_of(store, buffer)
                own = whole if store.is_resident else whole[store.start : store.stop]
                if not have_same_bits(store.resident.to(whole.dtype), own):
                    member.keep_own_part(whole)
                    store.digest.version += 1
                    self._note(member, 1 + digest.of_values(whole, exact=True))


def report_unseen_writes() -> None:
    while _verdicts and _verdicts[0][0].has_arrived:
        verdict, name = _verdicts.pop(0)
        if verdict.value():
            raise UnsupportedError(
                f"In an earlier forward, a kernel or a collective wrote to a parameter of {name} "
                "without torch counting the write, and it was lost. Give it the `.data`."
            )
