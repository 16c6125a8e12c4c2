"""Moving tensor data among the ranks of a channel, after they have agreed to.

Every function starts a transfer and returns a function that completes it. Gloo's own all-gather
and reduce-scatter are three times slower than sends straight into place, and make a hidden copy,
so they are built from sends here. NCCL's own are the fast ones, and are used as they are.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals
from shardtensor.comm.channel import Channel, timeout_seconds
from shardtensor.layout import Cuts

Finish = Callable[[], None]
# Contiguous tensors, each with the index in the channel of the rank that it goes to or comes from.
Parcels = Sequence[tuple[int, Tensor]]


def has_collectives(device: torch.device) -> bool:
    """Whether the default process group has NCCL for `device`."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return backends.get(device.type) == "nccl"


def swap(channel: Channel, sends: Parcels, receives: Parcels) -> Finish:
    """Send and receive. Between two ranks, parcels pair up in order."""
    sends = [(peer, _as_bytes(tensor)) for peer, tensor in sends if tensor.numel()]
    receives = [(peer, _as_bytes(tensor)) for peer, tensor in receives if tensor.numel()]
    if channel.is_fake:
        for _, tensor in receives:
            tensor.zero_()
        return _nothing

    def purpose() -> str:
        return "exchange tensor data"

    # Gloo moves host memory only; these transfers of a GPU's tensors are rare or for testing.
    outgoing = [(peer, tensor.cpu()) for peer, tensor in sends]
    incoming = [
        (peer, t if t.is_cpu else torch.empty_like(t, device="cpu")) for peer, t in receives
    ]
    works = []
    with channel.reporting_failures(purpose):
        group = channel.gloo("data", purpose)
        for direction, parcels in (("recv", incoming), ("send", outgoing)):
            for peer, tensor in parcels:
                channel.tags[direction, peer] += 1
                tag = channel.tags[direction, peer] % 2**31
                works.append(getattr(group, direction)([tensor], peer, tag))

    def finish() -> None:
        limit = timedelta(seconds=timeout_seconds())
        with channel.reporting_failures(purpose):
            while works:
                works.pop().wait(limit)
        for (_, target), (_, arrived) in zip(receives, incoming, strict=True):
            if arrived is not target:
                target.copy_(arrived)

    return finish


def all_gather(channel: Channel, wholes: Sequence[Tensor], cuts: Sequence[Cuts]) -> Finish:
    """Complete flat tensors of which each rank has filled in its own range."""
    if len(channel.ranks) == 1:
        return _nothing
    parts = [_split(whole, at) for whole, at in zip(wholes, cuts, strict=True)]
    if not channel.is_fake and has_collectives(wholes[0].device):
        return _padded_all_gather(channel, [list(map(_as_bytes, shards)) for shards in parts])
    peers = _peers(channel)
    return swap(
        channel,
        [(peer, shards[channel.index]) for peer in peers for shards in parts],
        [(peer, shards[peer]) for peer in peers for shards in parts],
    )


def reduce_scatter(
    channel: Channel, wholes: Sequence[Tensor], cuts: Sequence[Cuts], sums: Sequence[Tensor]
) -> Finish:
    """Fill `sums` with this rank's range of each flat tensor, added up over the ranks."""
    parts = [_split(whole, at) for whole, at in zip(wholes, cuts, strict=True)]
    peers = _peers(channel)
    if not peers:
        for total, whole in zip(sums, wholes, strict=True):
            total.copy_(whole)
        return _nothing
    if not channel.is_fake and has_collectives(wholes[0].device):
        return _padded_reduce_scatter(channel, parts, sums)
    # The first peer's terms arrive in place, so a world of two needs no buffer.
    terms = [sums, *([torch.empty_like(total) for total in sums] for _ in peers[1:])]
    arrive = swap(
        channel,
        [(peer, shards[peer]) for peer in peers for shards in parts],
        [(peer, term) for peer, row in zip(peers, terms, strict=True) for term in row],
    )

    def finish() -> None:
        arrive()
        for shards, total, *others in zip(parts, *terms, strict=True):
            for term in (shards[channel.index], *others):
                total.add_(term)

    return finish


def _padded_all_gather(channel: Channel, parts: list[list[Tensor]]) -> Finish:
    widths = [max(map(len, shards)) for shards in parts]
    table = parts[0][0].new_empty(len(channel.ranks), sum(widths))
    cells = _cells(table, parts, widths)
    torch._foreach_copy_(cells[channel.index], [shards[channel.index] for shards in parts])
    work = internals.start_all_gather(
        channel.collectives(table.device), table.view(-1), table[channel.index]
    )

    def finish() -> None:
        work.wait()
        for peer in _peers(channel):
            torch._foreach_copy_([shards[peer] for shards in parts], cells[peer])

    return finish


def _padded_reduce_scatter(
    channel: Channel, parts: list[list[Tensor]], sums: Sequence[Tensor]
) -> Finish:
    widths = [max(map(len, shards)) for shards in parts]
    table = sums[0].new_zeros(len(channel.ranks), sum(widths))
    for peer, row in enumerate(_cells(table, parts, widths)):
        torch._foreach_copy_(row, [shards[peer] for shards in parts])
    reduced = table.new_empty(sum(widths))
    work = internals.start_reduce_scatter(
        channel.collectives(table.device), reduced, table.view(-1)
    )

    def finish() -> None:
        work.wait()
        for total, cell in zip(sums, reduced.split(widths), strict=True):
            total.copy_(cell[: len(total)])

    return finish


def _cells(table: Tensor, parts: list[list[Tensor]], widths: list[int]) -> list[list[Tensor]]:
    """Where each rank's shard of each tensor lies in a table with one padded row for each rank."""
    return [
        [cell[: len(shards[peer])] for cell, shards in zip(row.split(widths), parts, strict=True)]
        for peer, row in enumerate(table)
    ]


def _peers(channel: Channel) -> list[int]:
    """The other ranks, from the next one on, so that no rank is everyone's first."""
    size = len(channel.ranks)
    return [(channel.index + step) % size for step in range(1, size)]


def _split(whole: Tensor, cuts: Cuts) -> list[Tensor]:
    return list(whole.tensor_split(cuts[1:-1]))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _nothing() -> None:
    pass
