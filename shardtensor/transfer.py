"""Moving the values of storages between ranks: agree, record, then send."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import trace, transport
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.sharding import UNKNOWN_RANK, Sharding
from shardtensor.comm.transport import Finish
from shardtensor.errors import PlacementError
from shardtensor.layout import Window
from shardtensor.storage import Storage, replay

# A buffer starts at a multiple of this many elements, so a window of any dtype lies evenly in it.
_ALIGNMENT = 16


def fetch(
    storage: Storage,
    windows: Sequence[Window],
    op: object,
    *,
    explicit: bool = False,
    span: Sequence[Window] = (),
    rank: int | None = None,
) -> tuple[Tensor, int]:
    """Bring the values of `windows` here. Each rank may ask for other windows, or for none.

    Returns a flat buffer, and the element of the storage that it starts at. It also has room for
    the windows in `span`; whatever was not asked for is left untouched, and so costs no memory.
    With `rank`, only that rank receives anything.
    """
    sharding = storage.sharding
    if storage.whole is not None:
        return storage.whole, 0
    if sharding.index is None and Storage.building_on and not storage.is_materialized:
        # An initialiser may draw again if it dislikes what it reads, so a rank outside the mesh
        # has to read the same to stay in step with the generator.
        return replay(storage.pending, storage.allocate(storage.numel), 0), 0
    sharding.require_member(storage.name)
    if storage.is_resident:
        if explicit and len(sharding.ranks) > 1:
            agree(sharding.channel(), "gather", [storage])
        return storage.local, 0

    wanted = [layout.cover(window, storage.dtype) for window in windows]
    wanted = [window for window in dict.fromkeys(wanted) if window.numel]
    nbytes = min(sum(window.numel for window in wanted), storage.numel) * storage.dtype.itemsize
    everything = Window.flat(0, storage.numel, storage.dtype)
    if nbytes == everything.nbytes:
        wanted = [everything]
    if windows and not explicit and nbytes:
        shape = windows[0].shape if len(windows) == 1 else (nbytes // storage.dtype.itemsize,)
        trace.permit_gather(op, storage.name, shape, nbytes, whole=nbytes == everything.nbytes)
    if rank not in (None, sharding.rank):
        wanted, span = [], ()

    extent = [*wanted, *(layout.cover(window, storage.dtype) for window in span if window.numel)]
    start = min((window.offset for window in extent), default=0) // _ALIGNMENT * _ALIGNMENT
    buffer = storage.allocate(
        max((window.end for window in extent), default=0) - start, populate=wanted == [everything]
    )
    if not windows:
        return buffer, start
    local = storage.local
    requests = agree(sharding.channel(), "gather", [storage], wanted)
    if nbytes:
        trace.record("gather", op, storage.name, nbytes)
    with internals.outside_user_modes():
        if all(request == [everything] for request in requests):
            buffer[storage.start : storage.stop] = local
            transport.all_gather(sharding.channel(sharding.row), [buffer], [storage.cuts])()
        else:
            _serve(storage, dict(zip(sharding.ranks, requests, strict=True)), buffer, start)
    return buffer, start


def fetch_whole(storage: Storage, op: object, *, explicit: bool = False) -> Tensor:
    everything = Window.flat(0, storage.numel, storage.dtype)
    return fetch(storage, [everything], op, explicit=explicit)[0]


def _serve(storage: Storage, requests: dict[int, list[Window]], buffer: Tensor, start: int) -> None:
    """Send each rank of this row what it asked for, and receive what this rank asked for."""
    sharding = storage.sharding
    sends, receives, unpack = [], [], []
    for peer, rank in enumerate(sharding.row):
        theirs = storage.cuts[peer : peer + 2]
        for window in requests[sharding.rank]:
            for piece in layout.pieces(window, *theirs):
                target = layout.lay(piece.window, buffer, start)
                if rank == sharding.rank:
                    target.copy_(storage.view(piece.window))
                elif piece.window.dense:
                    receives.append((peer, target))
                else:
                    packed = layout.compact(piece.window, storage.dtype)
                    staging = layout.lay(packed, storage.allocate(packed.numel))
                    receives.append((peer, staging))
                    unpack.append((target, staging))
        if rank != sharding.rank:
            for window in requests[rank]:
                for piece in storage.pieces(window):
                    part = storage.view(piece.window)
                    sends.append((peer, part if piece.window.dense else part.clone()))
    transport.swap(sharding.channel(sharding.row), sends, receives)()
    for target, staging in unpack:
        target.copy_(staging)


def start_gather(storages: Sequence[Storage], wholes: Sequence[Tensor], op: object) -> Finish:
    """Start to fill `wholes` with storages of one sharding, on which the ranks have agreed."""
    sharding = storages[0].sharding
    with internals.outside_user_modes():
        for storage, whole in zip(storages, wholes, strict=True):
            whole[storage.start : storage.stop] = storage.local
            if sharding.shards > 1:
                trace.record("gather", op, storage.name, whole.nbytes)
        row = sharding.channel(sharding.row)
        return transport.all_gather(row, wholes, [storage.cuts for storage in storages])


def start_average(storages: Sequence[Storage], wholes: Sequence[Tensor], op: object) -> Finish:
    """Start to fill storages of one sharding with the mean of every rank's flat `wholes`."""
    sharding = storages[0].sharding
    with internals.outside_user_modes():
        outputs = [storage.local for storage in storages]
        sums = [
            out if out.dtype == whole.dtype else torch.empty_like(out, dtype=whole.dtype)
            for out, whole in zip(outputs, wholes, strict=True)
        ]
        if len(sharding.ranks) > 1:
            for storage, whole in zip(storages, wholes, strict=True):
                trace.record("reduce", op, storage.name, whole.nbytes)
        cuts = [storage.cuts for storage in storages]
        arrive = transport.reduce_scatter(sharding.channel(sharding.row), wholes, cuts, sums)

    def finish() -> None:
        with internals.outside_user_modes():
            arrive()
            if len(sharding.column) > 1:
                _add_up(sharding.channel(sharding.column), sums)
            for out, total in zip(outputs, sums, strict=True):
                if total is not out:
                    out.copy_(total)
                out.div_(len(sharding.ranks))

    return finish


def _add_up(channel: Channel, tensors: Sequence[Tensor]) -> None:
    """An all-reduce in which each element is summed on one rank, so all get the same bits."""
    cuts = [layout.chunk_bounds(len(tensor), len(channel.ranks)) for tensor in tensors]
    own = [
        t[at[channel.index] : at[channel.index + 1]] for t, at in zip(tensors, cuts, strict=True)
    ]
    sums = [torch.empty_like(part) for part in own]
    transport.reduce_scatter(channel, tensors, cuts, sums)()
    for part, total in zip(own, sums, strict=True):
        part.copy_(total)
    transport.all_gather(channel, tensors, cuts)()


def scatter(
    channel: Channel,
    source_rank: int,
    whole: Tensor | None,
    sharding: Sharding,
    cuts: layout.Cuts,
    local: Tensor,
) -> None:
    """Fill `local` on each rank of `sharding` from the flat `whole` of one rank of `channel`."""
    sends, receives = [], []
    with internals.outside_user_modes():
        if sharding.rank == source_rank:
            assert whole is not None
            for row in sharding.grid:
                for index, rank in enumerate(row):
                    part = whole[cuts[index] : cuts[index + 1]]
                    if rank == source_rank:
                        local.copy_(part)
                    else:
                        sends.append((channel.ranks.index(rank), part))
        else:
            receives.append((channel.ranks.index(source_rank), local))
        if len(channel.ranks) > 1:
            transport.swap(channel, sends, receives)()


def redistribute(storage: Storage, sharding: Sharding, cuts: layout.Cuts, op: object) -> None:
    """Cut a storage anew, in place. Every rank of the old mesh and of the new one calls this."""
    old = storage.sharding
    if old.matches(sharding) and cuts == storage.cuts:
        storage.sharding = sharding
        return
    everyone = tuple(sorted({*old.ranks, *sharding.ranks} - {UNKNOWN_RANK}))
    is_pending = not storage.is_materialized
    if old.rank not in everyone or (is_pending and storage.lazy and everyone == old.ranks):
        storage.recut(sharding, cuts, None if is_pending else storage.allocate(0))
        return
    if UNKNOWN_RANK in (*old.ranks, *sharding.ranks):
        raise PlacementError(
            f"Rank {old.rank} cannot help to move {storage.name} to or from a process group that "
            "it is not in, since it does not know the members. Use a DeviceMesh."
        )
    channel = sharding.channel(everyone)
    holders = [storage] if everyone == old.ranks else []
    if all(agree(channel, "move", [storage], is_pending, written=holders)):
        storage.recut(sharding, cuts, None)
        return

    start, stop = sharding.span(cuts, old.rank)
    local, sends, receives = storage.allocate(stop - start), [], []
    with internals.outside_user_modes():
        for taker in sharding.ranks:
            first, last = sharding.span(cuts, taker)
            for giver in next((row for row in old.grid if taker in row), old.grid[0]):
                has = old.span(storage.cuts, giver)
                low, high = max(first, has[0]), min(last, has[1])
                if low >= high:
                    continue
                if giver == old.rank:
                    part = storage.local[low - has[0] : high - has[0]]
                    if taker == giver:
                        local[low - start : high - start] = part
                    else:
                        sends.append((everyone.index(taker), part))
                elif taker == old.rank:
                    receives.append((everyone.index(giver), local[low - start : high - start]))
        trace.record("scatter", op, storage.name, storage.numel * storage.dtype.itemsize)
        transport.swap(channel, sends, receives)()
    states = channel.exchange(storage.state, lambda: f"move {storage.describe()}")
    storage.restart_digest(states[everyone.index(old.first_rank)])
    storage.recut(sharding, cuts, local)
