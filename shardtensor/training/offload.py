"""CPU offload: shards stay in host memory, and weights are gathered on the accelerator.

[Note: offload]
A storage's device is the host, and so is that of its gradient and its optimizer state. Only the
gathered memory of a unit (one module's weights) is on the accelerator. Shards are uploaded when a
unit is prefetched, and averaged gradients are downloaded when it is reduced. Each direction has its
own stream, so the copies overlap with another unit's kernels.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor.comm.groups import local_device
from shardtensor.errors import UsageError
from shardtensor.tensor.storage import Storage


@dataclass(frozen=True)
class Offload:
    """FSDP2's `CPUOffloadPolicy`, and the device that computes."""

    device: torch.device
    pin_memory: bool

    @staticmethod
    def of(policy: Any, module: nn.Module) -> "Offload | None":
        """Also returns None on a machine with no accelerator, where there is nothing to offload."""
        if policy is None or isinstance(policy, Offload):
            return policy
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

        if not isinstance(policy, OffloadPolicy):
            raise UsageError(
                f"offload is {policy!r}. Use torch.distributed.fsdp.CPUOffloadPolicy(), or None."
            )
        used = (p.device for p in module.parameters() if not (p.is_cpu or p.is_meta))
        device = next(used, None) or torch.accelerator.current_accelerator(check_available=True)
        if device is None or not isinstance(policy, CPUOffloadPolicy):
            return None
        return Offload(local_device(device), policy.pin_memory)

    def adopt(self, store: Storage) -> None:
        """Pin the shard, so that copies are asynchronous, unless the user may hold its memory."""
        Storage.offloaded_from = None if self.device.type == "cpu" else self.device
        store.settle(to_write=True)
        local = store.own_buffer
        is_free = not store.is_exposed and store.whole is None and store.pending_work is None
        if self.pin_memory and is_free and local is not None and not local.is_pinned():
            store.recut(store.sharding, store.cuts, local.pin_memory())

    @contextlib.contextmanager
    def beside_compute(self, direction: str) -> Iterator[Callable[[], None]]:
        """Run the block on a copy stream. Yields a function to call later, which waits for it."""
        if self.device.type == "cpu":  # as in `shardtensor plan`
            yield lambda: None
            return
        stream, event = _stream(self.device, direction), torch.Event(self.device)
        # The copies may reuse memory that kernels still queued on the compute stream work on.
        stream.wait_stream(torch.accelerator.current_stream(self.device))
        with stream:
            yield event.synchronize
            event.record(stream)

    def download(self, parts: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying tensors to the host. Returns a function that waits and gives the copies."""
        with self.beside_compute("down") as wait:
            copies = [
                torch.empty_like(part, device="cpu", pin_memory=self.pin_memory).copy_(
                    part, non_blocking=self.pin_memory
                )
                for part in parts
            ]

        def finish(_sources: object = parts) -> list[Tensor]:  # the default holds the sources
            wait()
            return copies

        return finish


@functools.cache
def _stream(device: torch.device, direction: str) -> torch.Stream:
    return torch.Stream(device)
