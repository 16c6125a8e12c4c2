"""Beginning the passes of [Note: the schedule] with forward and backward."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from shardtensor import internals
from shardtensor.comm import callsite, joined, signals
from shardtensor.comm.agreement import ALONE
from shardtensor.comm.channel import Channel, channel_of
from shardtensor.comm.verdicts import Stance
from shardtensor.comm.world import Ranks
from shardtensor.tensor import building, private
from shardtensor.tensor.base import Sharded
from shardtensor.training.autograd.backward import Backward
from shardtensor.training.schedule.itinerary import Key
from shardtensor.training.schedule.order import Pass, Schedule


def running(channel: Channel | None, *, may_begin: bool = False) -> Pass | None:
    """The pass that this rank is in. With `may_begin`, backward begins one if there is none."""
    if (
        channel is None
        or (not torch.is_grad_enabled() and channel.is_bystander())
        or signals.in_handler()
    ):
        return None
    with channel.lock:
        current = Schedule.of(channel).running()
        if current is None and may_begin and internals.in_backward():
            return _begin_backward(channel)
    return current


def begin_forward(
    channel: Channel,
    name: str,
    key: int,
    guess: Callable[[], Sequence[Key]],
    facts: int,
    parameters: Callable[[], Iterable[Sharded]],
    frame: FrameType | None,
) -> tuple[Pass | None, set[Any]]:
    """Torch runs no hook after a KeyboardInterrupt, so the call's `frame` tells if it goes on."""
    thread = threading.get_ident()
    is_alive = functools.partial(callsite.is_running, frame, thread) if frame else lambda: True
    current = Pass(channel, name, is_alive, key)
    itinerary, is_recorded = current.schedule.peek(key, guess), torch.is_grad_enabled()
    queue: Any = channel.party
    is_trained = is_recorded and any(parameter.requires_grad for parameter in parameters())
    is_read = not (is_trained or internals.in_custom_forward() or building.now.ranks)

    def compared() -> Iterable[Sharded]:
        """A frozen weight may differ. Each rank then computes with its own, as under DDP."""
        return (p for p in parameters() if p.requires_grad) if queue.copies else ()

    if is_read and not channel.is_bystander():
        queue.settle_all(Stance.NEEDS_VALUE)
    if _lacks_shards(parameters, is_read):
        return None, set()
    differences = None if is_read else lambda: private.differences(compared())
    all_facts = current.begin(
        itinerary, is_recorded=is_recorded, facts=facts, is_read=is_read, differences=differences
    )
    if all_facts is ALONE:
        return None, set()
    private.note_agreement(() if is_read else compared())
    current.schedule.keep(key, itinerary)
    return current, all_facts


def _lacks_shards(parameters: Callable[[], Iterable[Sharded]], is_read: bool) -> bool:
    """Whether this rank has weights that no other has. A forward that trains needs all to be so."""
    if (first := next(iter(parameters()), None)) is None or first._store.queue is None:
        return False
    if first._store.number is None:
        first._store.settle()
    if not first._store.queue.copies:
        return False
    if is_read:
        private.differences(parameters())  # which gives back the shards that it can
        return any(p._replaced is not None or p._store.number is None for p in parameters())
    return all(p._replaced is None and p._store.number is None for p in parameters())


def _begin_backward(channel: Channel) -> Pass:
    def end() -> None:
        if not current.is_over:
            current.end()

    if (tell := joined.tellers.get(channel.ranks)) is not None:
        tell(_serve_backward, channel.ranks)
    backward = Backward.current()
    current = _meet_for_backward(channel, backward.is_running)
    backward.afterwards.append(end)
    return current


def _serve_backward(ranks: Ranks) -> None:
    """See [Note: joined ranks]."""
    _meet_for_backward(channel_of(ranks), lambda: True).end()


def _meet_for_backward(channel: Channel, is_alive: Callable[[], bool]) -> Pass:
    current = Pass(channel, "backward", is_alive, 0)
    current.begin(current.schedule.backward_itinerary())
    return current
