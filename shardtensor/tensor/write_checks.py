"""Raising for a write to a gathered weight that was found too late to reach the shard.

Some kernels write without bumping torch's version counter, so the training engine compares gathered
weights with their shards. The result is read later, so that the host need not wait for the device.
See [Note: writes to weights] in `training/writes.py`.
"""

from typing import Any, Protocol

from torch import Tensor

from shardtensor import internals
from shardtensor.errors import UnsupportedError


class WriteCheck(Protocol):
    """Flags, computed on a device, that tell which storages a forward or backward wrote to."""

    @property
    def has_arrived(self) -> bool: ...

    def value(self) -> Tensor: ...


# Checks that are still unread, oldest first, each with the slice of its flags for one storage.
WriteChecks = tuple[tuple[WriteCheck, slice], ...]


class _Storage(Protocol):
    queue: Any
    write_checks: WriteChecks

    @property
    def name(self) -> str: ...


def read_write_checks(store: _Storage, can_wait: bool) -> None:
    """Raise if a check has found a write. Unless `can_wait`, skip those that are not done."""
    if store.queue is not None and store.queue.channel.is_handler_or_other_thread():
        return  # only the thread that trains may read the checks
    while store.write_checks and (can_wait or store.write_checks[0][0].has_arrived):
        flags, own = store.write_checks[0]
        with internals.outside_user_modes():
            is_written = bool(flags.value()[own].any())
        if is_written:
            raise UnsupportedError(
                f"In an earlier pass, a kernel or a collective wrote to {store.name} without "
                "torch counting the write. It was found only now, so the write is "
                "lost. Give that call the parameter's `.data`, which makes the write known."
            )
        store.write_checks = store.write_checks[1:]
