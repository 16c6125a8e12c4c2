"""Reading a sharded tensor on one rank, when the others have not asked for it.

The other ranks' parts come from their shard servers: background threads that answer while the
script is busy elsewhere. See [Note: acting alone] in `comm/rounds.py`.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardtensor import internals
from shardtensor.comm import callsite, groups, rounds, sections, signals, trace
from shardtensor.comm.channel import Channel, Purpose
from shardtensor.comm.server.client import Differs, Question
from shardtensor.comm.server.wire import CPU, Kind, Request
from shardtensor.errors import DivergenceError, RankTimeoutError
from shardtensor.tensor import building, scope
from shardtensor.tensor.storage import Storage

_log = logging.getLogger("shardtensor")


def is_read() -> bool:
    """Whether this rank may be reading alone. `init()`, a step and training need all ranks."""
    if building.now.ranks or internals.in_backward():
        return signals.in_handler()
    current, section = scope.innermost(), sections.current()
    if section is not None and section.channels:
        return signals.in_handler()
    if not (torch.is_grad_enabled() and current and scope.is_computing()):
        return True
    # Two cases look like a forward, but may run on one rank: reading a parametrized layer's
    # `.weight`, which calls a module, and a hook between the DDP class and its model.
    scopes = list(scope.outwards())
    is_weight = isinstance(scopes[-1].module, nn.utils.parametrize.ParametrizationList)
    is_hook = isinstance(current.module, DistributedDataParallel)
    return is_weight or is_hook or any(outer.is_alone for outer in scopes)


def require_ranks_reachable(channel: Channel) -> None:
    """Raise now if a rank is lost, since `torch.save` truncates its file before it reads."""
    if (server := channel.server) is not None and (channel.is_interrupted or signals.in_handler()):
        with channel.reporting_failures(lambda: "make a state dict", needs_rounds=False):
            server.client.statuses(server.neighbours)


def whole(store: Storage, op: object) -> Tensor:
    """Return a whole storage as this rank sees it, flat. The caller must not write to it."""
    if store.private is not None:
        return store.private.values
    if store.is_resident:
        return store.resident
    trace.record("gather", op, store.name, store.numel * store.dtype.itemsize)
    return fetch(store, 0, store.numel)


def parts_of_ranks(store: Storage, op: object) -> list[tuple[Tensor, int] | None]:
    """Return each rank's shard and its start, for a reduction. A redundant replica gives None."""
    sharding, values = store.sharding, whole(store, op)
    first_row = sharding.row_of(sharding.first_rank)
    spans = {rank: store.cuts.span(index) for index, rank in enumerate(first_row)}
    # Device kernels group their terms by address alignment, so each part gets its own memory.
    own_memory = Tensor.detach if values.is_cpu else Tensor.clone
    found = (spans.get(rank) for rank in sharding.ranks)
    return [span and (own_memory(values[slice(*span)]), span[0]) for span in found]


def fetch(store: Storage, start: int, stop: int) -> Tensor:
    """Read elements `start:stop` of a storage from its shards, into new memory on its device."""
    sharding, version = store.sharding, store.digest.version
    channel = sharding.channel(is_for_reading=True)
    state, questions, own = store.part().state()[0], [], None

    def is_outdated() -> bool:
        """If training goes on beside this thread, accept a mix of two steps, as under DDP."""
        return store.digest.version != version

    with internals.outside_user_modes():
        values = torch.empty(stop - start, dtype=store.dtype, device=CPU)
        for index in store.cuts.owners(start, stop):
            first, last = store.cuts.span(index)
            first, last = max(first, start), min(last, stop)
            part, peer = values[first - start : last - start], sharding.row[index]
            if index == sharding.index:
                own = part, slice(first - store.start, last - store.start)
            elif first < last:
                request = Request(Kind.SHARD, store.number or 0, state, first, last)
                questions.append((channel.ranks.index(peer), request, part))
        try:
            _ask(channel, questions, lambda: f"read {store.describe()}", is_outdated)
        except Differs as error:
            raise DivergenceError(
                f"Rank {sharding.rank} cannot read {store.name} ({store.digest.describe()})\nRank "
                f"{channel.ranks[error.args[0]]} {error.args[1]}\nInside init(), a forward or an "
                "optimizer's step, all ranks must make the same tensors and the same writes."
            ) from None
        if own is not None:
            own[0].copy_(store.buffer[own[1]])
        return values.to(store.device)


def share_buffers(channel: Channel, first_rank: int, key: int, flat: Tensor) -> bool:
    """Pass the first rank's module buffers to ranks that run the same forward alone.

    The first rank offers `flat`, and the others read into it. Returns whether `flat` was filled.
    """
    number = hash((key, channel.meetings))
    if channel.ranks[channel.index] == first_rank:
        channel.registry.offers[number] = flat
        return False
    request = Request(Kind.OFFER, number, collectives=channel.rounds.collectives())
    try:
        questions = [(channel.ranks.index(first_rank), request, flat)]
        _ask(channel, questions, lambda: "read the first rank's buffers", lambda: False)
    except Differs:  # the first rank does not run this forward
        return False
    return True


def _ask(
    channel: Channel, questions: Sequence[Question], purpose: Purpose, takes_any: Callable[[], bool]
) -> None:
    has_warned = False

    def while_waiting(seconds: float) -> bool:
        nonlocal has_warned
        limit = groups.timeout_seconds(channel.users_timeout)
        if seconds > limit or (seconds > rounds.NOTICE_AFTER and not has_warned):
            report = (
                f"Rank {channel.ranks[channel.index]} has waited {seconds:.0f} s to {purpose()}, "
                f"since another rank has not got as far\n  at {callsite.user_site()}"
            )
            if seconds > limit:
                raise RankTimeoutError(report)
            _log.warning(report)
            has_warned = True
        return takes_any()

    assert channel.server is not None
    seen = channel.rounds.finished
    questions = [(peer, request._replace(rounds=seen), out) for peer, request, out in questions]
    is_urgent = signals.in_handler() or channel.is_interrupted
    with sections.waiting(), channel.reporting_failures(purpose, "ask to", needs_rounds=False):
        channel.server.client.fetch(questions, while_waiting, is_urgent=is_urgent)
