"""Finding the writes to gathered weights that autograd has not counted.

[Note: uncounted writes]
Some kernels write without autograd counting it, as batch norm's and the collectives do. So when it
leaves a unit, each rank compares its own part of the gathered memory with its shard, and keeps what
has changed. It does so in backward too, which may compute forward again. On a device, learning the
result makes the host wait. It does so the first time in each mode, and ever after in a unit that
has had such a write. Otherwise the result is read once it has arrived, or when the user reads the
parameter. A write is lost by then, so that raises.
"""

import torch
from torch import Tensor

from shardtensor.comm.readback import Readback
from shardtensor.tensor.storage import Storage
from shardtensor.training.gather import Section
from shardtensor.training.unsharded import have_same_bits


class OwnParts:
    """This rank's parts of a section's buffer. Make it before their use, and ask it after."""

    def __init__(self, section: Section, buffer: Tensor) -> None:
        self.section, self.buffer = section, buffer
        plan = section.plan
        # One copy of the small ones takes fewer kernels than comparing each with its shard.
        self._packed = plan.own_packed_parts(buffer) if plan and plan.packed else None

    def have_changed(self) -> bool:
        pairs = [*self._unpacked_pairs().values(), *self._packed_pairs()]
        return not all(have_same_bits(*pair) for pair in pairs)

    def check_later(self) -> None:
        """Send the host a flag for each unpacked storage, and for each byte of the packed ones."""
        plan, unpacked = self.section.plan, self._unpacked_pairs()
        flags = [_differing_bytes(*pair).any(0, keepdim=True) for pair in unpacked.values()]
        flags += [_differing_bytes(*pair) for pair in self._packed_pairs()]
        if not flags:
            return
        readback = Readback(torch.cat(flags))
        for at, store in enumerate(unpacked):
            store.write_checks += ((readback, slice(at, at + 1)),)
        if plan and plan.packed:
            for i, span in zip(plan.packed, plan.own_packed_spans(), strict=True):
                own = slice(*(len(unpacked) + at * plan.dtype.itemsize for at in span))
                self.section.stores[i].write_checks += ((readback, own),)

    def _unpacked_pairs(self) -> dict[Storage, tuple[Tensor, Tensor]]:
        """What this rank has sent, beside what the buffer has there now."""
        plan, stores, dtype = self.section.plan, self.section.stores, self.section.dtype
        if plan is None:  # unless it is a cast, the buffer is the storage's own memory
            is_cast = dtype != stores[0].dtype and stores[0].numel
            return {stores[0]: (self.section.resident(), self.buffer)} if is_cast else {}
        return {
            stores[i]: (stores[i].read(can_wait=False).to(dtype), part)
            for i in plan.unpacked
            if (part := plan.own_part(self.buffer, i)).numel()
        }

    def _packed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        if self.section.plan is None or self._packed is None or not self._packed.numel():
            return []
        return [(self._packed, self.section.plan.own_packed_parts(self.buffer))]


def _differing_bytes(first: Tensor, second: Tensor) -> Tensor:
    return first.view(torch.uint8) != second.view(torch.uint8)
