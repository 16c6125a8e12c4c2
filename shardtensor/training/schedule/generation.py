"""Ranks that generate answers of different lengths.

[Note: generating]
A rank whose answer is complete still holds shards that the others need. Transformers'
`synced_gpus` has it decode on and discard the result, but those steps leak: into the tokens of
assisted decoding, into the cache, and past the model's last position. So here each rank runs the
plain loop. Before a rank gathers, all meet and say what they need, and each takes part in every
transfer. A rank that has finished needs nothing, and keeps coming until none does.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from shardtensor.comm import leaving, world
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.channel import Channel
from shardtensor.errors import ShardError
from shardtensor.tensor import transfer
from shardtensor.tensor.storage import Storage
from shardtensor.training.schedule.order import Schedule

# What a rank may need: the forward of a unit, or one storage. It comes with that one's number.
_FORWARD, _STORAGE = range(2)
Need = tuple[int, int]


class _Generation:
    """One outermost call of `generate`, to which all ranks of a channel have come."""

    def __init__(self, channel: Channel, serve_forward: Callable[[int], None]) -> None:
        self.channel, self._serve_forward = channel, serve_forward
        self.is_serving = False

    def wait_for(self, own: Need | None) -> None:
        """Serve other ranks until the turn is this one's or, with None, until all have finished."""
        while (need := agree(self.channel, "generate", (), own, merge=_first)) != own:
            self.is_serving = True
            try:
                with torch.no_grad():
                    self._serve(*need)
            finally:
                self.is_serving = False

    def _serve(self, kind: int, number: int) -> None:
        """What this rank lacks, the others get as lone readers do."""
        if kind == _FORWARD and number in Schedule.units:
            self._serve_forward(number)
        elif kind == _STORAGE and isinstance(store := self.channel.shelf.owner(number), Storage):
            transfer.fetch_whole(store, "generate()", explicit=True)


class _Running(threading.local):
    # Whether this thread is inside `generate`, and if the other ranks are too, what they share.
    is_inside = False
    generation: _Generation | None = None


_running = _Running()


@contextlib.contextmanager
def generating(store: Storage, serve_forward: Callable[[int], None]) -> Iterator[None]:
    """Around `generate`, of a model that has this storage."""
    if _running.is_inside or store.is_resident or store.sharding.index is None:
        yield
        return
    channel = store.sharding.channel(is_for_reading=True)
    # A pass that is under way lets the ranks differ by itself. One rank may also generate alone.
    is_shared = channel.before_meeting is None and (
        agree(channel, "generate with", [store], written=(), is_read=True) is not ALONE
    )
    generation = _Generation(channel, serve_forward) if is_shared else None
    _running.is_inside, _running.generation = True, generation
    try:
        yield
    except Exception as error:
        if generation is not None and not isinstance(error, ShardError):  # which all ranks have
            with contextlib.suppress(ShardError), leaving.carrying_an_error():
                generation.wait_for(None)
        raise
    else:
        if generation is not None:
            generation.wait_for(None)
    finally:
        _running.is_inside, _running.generation = False, None


def before_forward(channel: Channel, unit_key: int) -> None:
    if (generation := _asking(channel.ranks)) is not None:
        generation.wait_for((_FORWARD, unit_key))


def before_gather(store: Storage) -> None:
    store.settle()
    is_elsewhere = not store.is_resident and store.private is None
    if is_elsewhere and (generation := _asking(store.sharding.ranks)) is not None:
        generation.wait_for((_STORAGE, store.number or 0))


def _asking(ranks: world.Ranks) -> _Generation | None:
    generation = _running.generation
    if generation is None or generation.is_serving or generation.channel.ranks != ranks:
        return None
    return generation if generation.channel.before_meeting is None else None


def _first(low: Need | None, high: Need | None) -> Need | None:
    return min(filter(None, (low, high)), default=None)
