"""Moving the values of storages between ranks.

Before data moves, the ranks check in `agree` that they are doing the same thing. A reader gets
`ALONE` from that if the others have not come: see [Note: acting alone] in `comm/rounds.py`. A *row*
of ranks holds one replica, and a *column* holds the same shard of each replica. `layout.py`
explains windows and cuts.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import sections, trace, transport, tree, world
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.channel import Channel, Purpose, channel_of
from shardtensor.comm.collectives import Plan
from shardtensor.comm.sharding import UNKNOWN_RANK, Sharding
from shardtensor.comm.tree import Tally
from shardtensor.deferred import evaluate
from shardtensor.errors import PlacementError
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import building, digest, pages, remote, scope
from shardtensor.tensor.storage import Storage

# A buffer starts at a multiple of this many elements, so that a view in any dtype is aligned.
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
    """Gather the values of `windows`. Each rank may ask for other windows, or for none.

    Returns a flat buffer, and the element of the storage that it starts at. The buffer also has
    room for the windows in `span`; pages that were not asked for stay untouched, and so cost no
    memory. With `rank`, only that rank receives anything.
    """
    sharding = storage.sharding
    if storage.whole is not None:
        return storage.whole, 0
    storage.settle(to_write=storage.is_resident)  # the caller may write to a replica in place
    is_read = rank is None and remote.is_read()
    if storage.private is not None and (is_read or scope.is_computing()):
        storage.require_current()
        # Take the values first, since `agree` may turn the private copy into shards.
        values = storage.private.values
        if not (is_read or storage.number is None or storage.is_resident):
            _gather_for_others(storage)
        return values, 0
    if sharding.index is None and building.now.ranks and not storage.is_materialized:
        # An initialiser may draw again depending on what it reads, so a rank outside the mesh must
        # read the same values to keep its generator in step.
        return evaluate.whole(storage.contents), 0
    sharding.require_member(storage.name)
    if storage.is_resident:
        if explicit and len(sharding.ranks) > 1:
            storage.materialize()
            channel = sharding.channel(is_for_reading=True)
            agree(channel, "gather", [storage], can_wait=True, is_read=remote.is_read())
        return storage.local, 0

    wanted = [layout.cover(window, storage.dtype) for window in windows]
    wanted = [window for window in dict.fromkeys(wanted) if window.numel]
    nbytes = min(sum(window.numel for window in wanted), storage.numel) * storage.dtype.itemsize
    everything = Window.flat(0, storage.numel, storage.dtype)
    if nbytes == everything.nbytes:
        wanted = [everything]
    if windows and not explicit and nbytes:
        shape = windows[0].shape if len(windows) == 1 else (nbytes // storage.dtype.itemsize,)
        is_whole = nbytes == everything.nbytes
        trace.permit_gather(op, storage.name, shape, nbytes, is_whole, scope.is_computing())
        if is_whole and (step := sections.current()) and step.optimizer is not None:
            trace.note_gather_in_step(step.optimizer, step)
    if rank not in (None, sharding.rank):
        wanted, span = [], ()

    extent = [*wanted, *(layout.cover(window, storage.dtype) for window in span if window.numel)]
    start = min((window.offset for window in extent), default=0) // _ALIGNMENT * _ALIGNMENT
    numel = max((window.end for window in extent), default=0) - start
    if not windows:
        return storage.allocate(numel), start
    storage.materialize()
    channel = sharding.channel(is_for_reading=is_read)
    with channel.lock, internals.outside_user_modes():
        requests = agree(
            channel, "gather", [storage], tuple(wanted), can_wait=explicit, is_read=is_read
        )
        if nbytes:
            trace.record("gather", op, storage.name, nbytes)
        if requests is ALONE:
            return remote.fetch(storage, start, start + numel), start
        if requests.is_unanimous and wanted == [everything]:
            return start_gather(storage)(), 0
        buffer = storage.allocate(numel)
        if requests.is_unanimous:
            _gather_windows(storage, wanted, buffer, start)
        else:
            _exchange_requested(storage, requests, buffer, start)
    return buffer, start


def _gather_for_others(storage: Storage) -> None:
    """Join the other ranks' all-gather, though this rank will compute with its private copy."""
    channel, everything = storage.sharding.channel(), Window.flat(0, storage.numel, storage.dtype)
    with channel.lock, internals.outside_user_modes():
        agree(channel, "gather", [storage], (everything,), differences=list)
        start_gather(storage, storage.buffer)()


def fetch_whole(storage: Storage, op: object, *, explicit: bool = False) -> Tensor:
    everything = Window.flat(0, storage.numel, storage.dtype)
    return fetch(storage, [everything], op, explicit=explicit)[0]


def fetch_shards(storage: Storage, op: object) -> Tensor:
    """Gather the shards as they are now, for a queued operator that this rank runs alone.

    This is one collective if all ranks happen to want the same storage.
    """
    if storage.is_resident:
        return storage.buffer
    nbytes = storage.numel * storage.dtype.itemsize
    trace.permit_gather(op, storage.name, (storage.numel,), nbytes, True, True)
    trace.record("gather", op, storage.name, nbytes)
    channel = storage.sharding.channel(is_for_reading=True)
    if storage.sharding.world is not dist.group.WORLD:
        return remote.fetch(storage, 0, storage.numel)
    with contextlib.nullcontext() if channel.is_handler_or_other_thread() else channel.lock:
        if agree(channel, "take all of", [storage], is_read=True) is ALONE:
            return remote.fetch(storage, 0, storage.numel)
        return start_gather(storage, storage.buffer)()


def start_gather(storage: Storage, own: Tensor | None = None) -> Callable[[], Tensor]:
    """Start an all-gather that the ranks have agreed on. Return a function that waits for it."""
    plan = plan_for(storage, [storage.cuts], storage.dtype)
    buffer = allocate_for(plan)
    with internals.outside_user_modes():
        arrive = plan.gather(
            buffer, [storage.local if own is None else own], _to("gather", storage)
        )

    def finish() -> Tensor:
        with internals.outside_user_modes():
            arrive()
            whole = buffer.narrow(0, plan.offsets[0], storage.numel)
            return buffer if plan.numel == storage.numel else whole.clone()

    return finish


def plan_for(
    storage: Storage, cuts: Sequence[Cuts], dtype: torch.dtype, device: torch.device | None = None
) -> Plan:
    """Plan collectives among the ranks of `storage`, by default on its device."""
    return Plan(storage.sharding.row_channel(), cuts, dtype, device or storage.device)


def allocate_for(plan: Plan) -> Tensor:
    with internals.outside_user_modes():
        return pages.populate(torch.empty(plan.numel, dtype=plan.dtype, device=plan.device))


def _gather_windows(storage: Storage, windows: list[Window], buffer: Tensor, start: int) -> None:
    """Gather windows that all ranks want, each packed as a tensor of its own."""
    plan = plan_for(storage, [layout.compact_cuts(w, storage.cuts) for w in windows], storage.dtype)
    packed = [layout.compact(window, window.dtype) for window in windows]
    parts = [storage.allocate(last - first) for first, last in plan.spans]
    for window, result, part, (first, _) in zip(windows, packed, parts, plan.spans, strict=True):
        for box, piece in storage.pieces(window):
            layout.view_in(result.select(box), part, first).copy_(storage.view(piece))
    arrived = allocate_for(plan)
    plan.gather(arrived, parts, _to("gather", storage))()
    for window, result, offset in zip(windows, packed, plan.offsets, strict=True):
        layout.view_in(window, buffer, start).copy_(layout.view_in(result, arrived, -offset))


def _exchange_requested(
    storage: Storage, requests: Tally[tuple[Window, ...]], buffer: Tensor, start: int
) -> None:
    """Send each rank of this row what it asked for, and receive what this rank asked for."""
    sharding, cuts = storage.sharding, storage.cuts
    sends, receives, unpack = [], [], []
    for window in requests[sharding.channel().index]:
        for peer in cuts.owners(window.offset, window.end):
            for _, piece in layout.pieces(window, *cuts.span(peer)):
                target = layout.view_in(piece, buffer, start)
                if peer == sharding.index:
                    target.copy_(storage.view(piece))
                elif piece.dense:
                    receives.append((peer, target))
                else:
                    packed = layout.compact(piece, storage.dtype)
                    staging = layout.view_in(packed, storage.allocate(packed.numel))
                    receives.append((peer, staging))
                    unpack.append((target, staging))
    for windows in requests:
        pieces = (piece for window in windows for _, piece in storage.pieces(window))
        parts = [storage.view(p) if p.dense else storage.view(p).clone() for p in pieces]
        askers = (sharding.ranks[i] for i in requests.speakers(windows)) if parts else ()
        for rank in askers:
            if rank != sharding.rank and rank in sharding.row:
                sends += [(sharding.row.index(rank), part) for part in parts]
    row = sharding.row_channel()
    transport.swap(row, storage.device, sends, receives, _to("gather", storage))()
    for target, staging in unpack:
        target.copy_(staging)


class Averaging:
    """An asynchronous mean of every rank's flat `wholes`, which is added to `storages`.

    The ranks of a row reduce-scatter. With several replicas, each column then all-reduces.
    """

    def __init__(
        self,
        plan: Plan,
        storages: Sequence[Storage],
        wholes: Sequence[Tensor],
        op: object,
        purpose: Purpose | None = None,
        download: Callable[[list[Tensor]], Callable[[], list[Tensor]]] | None = None,
    ) -> None:
        """`download` starts copying the means to the storages' device, if they are offloaded."""
        self._plan, self._storages, self._download = plan, storages, download
        self._arriving: Callable[[], list[Tensor]] | None = None
        self._overwrites = [storage.digest.overwrites for storage in storages]
        self._sharding, self._purpose = storages[0].sharding, purpose or _to("average", storages[0])
        self._divisor = len(self._sharding.ranks)
        if trace.is_on() and self._divisor > 1:
            for storage in storages:
                trace.record("reduce", op, storage.name, storage.numel * plan.dtype.itemsize)
        with internals.outside_user_modes():
            if plan.dtype == torch.float16:  # divide first: the sum may overflow float16
                wholes, self._divisor = torch._foreach_div(list(wholes), self._divisor), 1
            self._finish: Callable[[], list[Tensor]] = plan.sum(wholes, self._purpose)
        self._has_column = self._sharding.copies > 1

    def advance(self) -> bool:
        """Wait for the running collective, and start any next one. True once the mean is added."""
        with internals.outside_user_modes():
            if self._arriving is not None:
                return self._add(self._arriving())
            sums = self._finish()
            if self._has_column and (present := [total for total in sums if total.numel()]):
                column, self._has_column = self._sharding.column_channel(), False
                arrive = transport.all_reduce(column, present, self._purpose)
                self._finish = lambda: arrive() or sums
                return False
            dtype = self._storages[0].dtype
            if dtype.itemsize > self._plan.dtype.itemsize:
                sums = [total.to(dtype) for total in sums]
            if sums and self._divisor > 1:
                torch._foreach_div_(sums, self._divisor)
            means = self._plan.parts([total.to(dtype) for total in sums], dtype)
            if self._download is None:
                return self._add(means)
            self._arriving, self._finish = self._download(means), list
            return False

    def _add(self, means: list[Tensor]) -> bool:
        for storage, mean, before in zip(self._storages, means, self._overwrites, strict=True):
            if storage.digest.overwrites == before:
                storage.add(mean)
        if (queue := self._storages[0].queue) is not None:
            queue.streams.note_writes()
        return True

    def complete(self) -> None:
        while not self.advance():
            pass


def all_reduce(
    channel: Channel,
    action: str,
    storages: Sequence[Storage],
    values: Tensor,
    *,
    is_max: bool = False,
    count: int = 0,
    is_read: bool = False,
) -> Any:
    """Sum, or take the maximum of, a few numbers that each rank has computed from `storages`.

    Also returns the largest `count` of any rank. The hosts exchange a message, but do not wait for
    their devices. With `is_read`, the result is `ALONE` if the other ranks have not come.
    """
    if channel.size == 1:
        return values, count

    def merge(low: Any, high: Any) -> Any:
        return (np.maximum if is_max else np.add)(low[0], high[0]), max(low[1], high[1])

    with channel.lock, internals.outside_user_modes():
        if channel.backend(values.device) == "gloo":  # gloo's ring is slow, so use `agree`'s tree
            own = values.cpu().numpy(), count
            found = agree(channel, action, storages, own, merge=merge, is_read=is_read)
            if found is ALONE:
                return ALONE
            total, count = found
            return torch.from_numpy(total).to(values.device), count
        # Compare the device types, since a rank on the CPU would not join the collective.
        place = digest.of_name(values.device.type)
        count = agree(channel, action, storages, count, merge=max, identity=place, is_read=is_read)
        if count is ALONE:
            return ALONE
        op = dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM
        transport.all_reduce(channel, [values], lambda: action, op)()
    return values, count


def broadcast(channel: Channel, source_rank: int, whole: Tensor, name: str) -> None:
    """Give a contiguous tensor the values that it has on one global rank of `channel`."""
    if channel.size > 1 and whole.numel():
        with internals.outside_user_modes():
            parcel = channel.ranks.index(source_rank), whole
            transport.broadcast(channel, [parcel], lambda: f"receive {name}")()


def redistribute(storage: Storage, sharding: Sharding, cuts: Cuts, op: object) -> None:
    """Reshard a storage in place. Every rank of the old mesh and of the new one calls this."""
    old = storage.sharding
    if old.matches(sharding) and cuts == storage.cuts:
        storage.sharding = sharding
        return
    everyone = world.union(old.ranks, sharding.ranks)
    storage.settle(to_write=True)
    if storage.private is not None and storage.number is None and old.ranks == sharding.ranks:
        storage.recut(sharding, cuts, None)  # a private copy, with no shards to move
        return
    is_pending = not storage.is_materialized and storage.private is None
    can_stay_deferred = everyone == old.ranks or UNKNOWN_RANK in sharding.ranks
    if old.rank not in everyone or (is_pending and storage.lazy and can_stay_deferred):
        storage.recut(sharding, cuts, None if is_pending else storage.allocate(0))
        return
    if UNKNOWN_RANK in everyone:
        raise PlacementError(
            f"Rank {old.rank} cannot help to move {storage.name} to or from a process group that "
            "it is not in, since it does not know the members. Use a DeviceMesh."
        )
    channel = old.channel() if everyone == old.ranks else channel_of(everyone)
    holders = [storage] if everyone == old.ranks else []
    with sections.Section(), channel.lock, internals.outside_user_modes():
        storage.run_pending_work()
        if all(agree(channel, "move", [storage], is_pending, written=holders)):
            storage.recut(sharding, cuts, None)
            return
        trace.record("scatter", op, storage.name, storage.numel * storage.dtype.itemsize)
        local = _exchange_parts(channel, storage, sharding, cuts)
        own = storage.digest.value if old.rank == old.first_rank or channel.is_fake else None
        state = channel.combine(own, tree.first_given, _to("move", storage))
        storage.restart(state or 0)
        storage.recut(sharding, cuts, local)
        if storage.queue is not None:
            storage.queue.streams.note_writes()


def _exchange_parts(channel: Channel, storage: Storage, sharding: Sharding, cuts: Cuts) -> Tensor:
    """Return this rank's new range, from the ranks of its old row or else of the first row."""
    old, me = storage.sharding, sharding.rank
    start, stop = sharding.span(cuts, me)
    local, sends, receives = storage.allocate(stop - start), [], []

    def givers(taker: int) -> world.Ranks:
        return old.row_of(taker if taker in old.ranks else old.first_rank)

    for shard in storage.cuts.owners(start, stop):
        low, high = _overlap(storage.cuts.span(shard), (start, stop))
        part, giver = local[low - start : high - start], givers(me)[shard]
        if giver == me:
            part.copy_(storage.local[low - storage.start : high - storage.start])
        else:
            receives.append((channel.ranks.index(giver), part))
    for shard in cuts.owners(storage.start, storage.stop):
        low, high = _overlap(cuts.span(shard), (storage.start, storage.stop))
        part = storage.local[low - storage.start : high - storage.start]
        takers = (rank for rank in sharding.column_of(shard) if rank != me and me in givers(rank))
        sends += [(channel.ranks.index(taker), part) for taker in takers]
    transport.swap(channel, storage.device, sends, receives, _to("move", storage))()
    return local


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    return max(first[0], second[0]), min(first[1], second[1])


def _to(verb: str, storage: Storage) -> Purpose:
    return lambda: f"{verb} {storage.describe()}"
