"""Carrying what a wrapped forward writes to its shadows over to the parameters."""

import torch
from torch import Tensor

from shardtensor import digest, internals
from shardtensor.errors import UnsupportedError
from shardtensor.ops.assign import set_data
from shardtensor.tensor import ShardedTensor
from shardtensor.training.gather import Schedule


class WriteWatch:
    """A parameter and its shadow, as they are when forward begins. See [Note: shadows]."""

    def __init__(self, parameter: ShardedTensor, shadow: Tensor, whole: Tensor) -> None:
        self.parameter, self.shadow, self.whole = parameter, shadow, whole
        self.store, self.version = parameter._store, parameter._store.version
        self.address, self.writes = shadow.data_ptr(), internals.write_count(shadow)

    def keep_writes(self, schedule: Schedule) -> None:
        parameter, shadow, store = self.parameter, self.shadow, self.store
        with internals.outside_user_modes():
            if shadow.data_ptr() != self.address:  # `self.weight.data = ...`
                if (shadow.shape, shadow.dtype) == (parameter.shape, self.whole.dtype):
                    parameter.data.copy_(shadow.detach())
                else:
                    set_data(parameter, shadow.detach())
                return
            is_changed = self._copy_changes()
            if internals.write_count(shadow) != self.writes:
                store.record("a write in forward", parameter._window, digest.of_values(shadow))
            elif is_changed:
                # Only ranks whose part has changed can know, so this cannot enter the digest.
                schedule.written[store.identity] = digest.of_values(shadow), store.name

    def _copy_changes(self) -> bool:
        """Copy what differs in the gathered copy. A write through `.data` leaves no other trace."""
        store, copy = self.store, self.whole
        if store.is_resident and copy.dtype == store.dtype:
            return False
        if not store.is_resident:
            copy = copy[store.start : store.stop]
        own = store.resident
        sent = own.to(copy.dtype)
        if store.version != self.version and not _have_same_bytes(sent.cpu(), copy.cpu()):
            raise UnsupportedError(
                f"{store.name} was written to during a wrapped forward, which went on with the "
                "values from before. Write through the module's attribute, as in `self.weight`, "
                "or write outside forward."
            )
        # Asking a GPU would make it stall, so there the copy is unconditional.
        if own.is_cpu and _have_same_bytes(sent, copy):
            return False
        own.copy_(copy if sent is own else torch.where(copy != sent, copy, own))
        return own.is_cpu


def _have_same_bytes(a: Tensor, b: Tensor) -> bool:
    is_even = not any(n % 8 for n in (a.nbytes, a.data_ptr(), b.data_ptr()))
    word = torch.int64 if is_even else torch.uint8
    return not a.numel() or bool((a.view(word).numpy() == b.view(word).numpy()).all())
