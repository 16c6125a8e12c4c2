"""Giving a model's buffers the first rank's values when forward begins, as DDP does."""

import torch
from torch import Tensor, nn

from shardtensor import internals, memory
from shardtensor.comm.channel import Channel
from shardtensor.construct.adopt import shared_buffers
from shardtensor.layout import Window
from shardtensor.tensor import digest, remote, transfer
from shardtensor.training.unit import Unit


class Buffers:
    def __init__(self, module: nn.Module, unit: Unit) -> None:
        self._unit, self.sharding, self._source = unit, unit.sharding, unit.buffer_source
        named = (
            shared_buffers(module, self.sharding) if unit.syncs_buffers and self.sharding else ()
        )
        # The keys must be equal on all ranks, so a cache that is sized by the batch stays out.
        self.named = {
            f"{name} {tuple(buffer.shape)} {buffer.dtype} {buffer.device.type}": buffer
            for name, buffer in named
            if buffer.numel() and (buffer.is_contiguous() or Window.of(buffer).nested)
        }
        self.digest = digest.of_text("\n".join(self.named))

    def sync(self, channel: Channel, digests: frozenset[int], *, is_unsynced: bool) -> None:
        """Begin a forward that all ranks run. `digests` are the ranks' values of `digest`."""
        unit = self._unit
        # As in DDP, the next forward broadcasts only if this one leads to averaged gradients.
        is_wanted = unit.settings is not None and unit.settings.broadcast_buffers
        unit.syncs_buffers = is_wanted and torch.is_grad_enabled() and not is_unsynced
        unit.has_synced_alone = False
        # Skip the broadcast if no rank has buffers to sync, or each got them in a forward alone.
        if digests != {0}:
            self.broadcast(channel, is_agreed=len(digests) == 1)

    def sync_alone(self, channel: Channel) -> None:
        """Begin a forward that this rank runs without the others."""
        unit = self._unit
        if self.named and not unit.has_synced_alone:
            self.share_alone(channel, unit.key)
            unit.has_synced_alone = unit.settings is not None and unit.settings.broadcast_buffers
        if unit.settings is not None and not unit.settings.broadcast_buffers:
            unit.syncs_buffers = False

    def broadcast(self, channel: Channel, *, is_agreed: bool) -> None:
        names = list(self.named)
        if not is_agreed:
            names = sorted(channel.combine(set(names), set.intersection, lambda: "compare buffers"))
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        with internals.outside_user_modes(), torch.inference_mode():
            for name in names:
                # Through `.data`, since an earlier forward may have saved it for its backward.
                buffer = self.named[name].data
                kinds.setdefault((buffer.device, buffer.dtype), []).append(buffer)
            for buffers in kinds.values():
                self._broadcast(channel, buffers)

    def share_alone(self, channel: Channel, key: int) -> None:
        """Exchange buffers through the shard servers, the threads that answer for a rank.

        Other ranks may run the same forward, and only have come too late to run it together.
        """
        if not self.named or self.sharding is None:
            return
        with internals.outside_user_modes():
            buffers = [buffer.data for buffer in self.named.values()]
            flat = torch.cat([b.flatten().contiguous().cpu().view(torch.uint8) for b in buffers])
            if remote.share_buffers(channel, self.sharding.first_rank, key, flat):
                parts = flat.split([buffer.nbytes for buffer in buffers])
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))

    def _broadcast(self, channel: Channel, buffers: list[Tensor]) -> None:
        assert self.sharding is not None
        with torch.inference_mode(False):
            flat = torch.cat([buffer.flatten() for buffer in buffers])
        source = self.sharding.first_rank if self._source is None else self._source
        transfer.broadcast(channel, source, flat, f"the buffers of rank {source}")
        if self.sharding.rank != source:
            parts = flat.split([buffer.numel() for buffer in buffers])
            memory.copy_each(
                buffers, [p.view(b.shape) for p, b in zip(parts, buffers, strict=True)]
            )
