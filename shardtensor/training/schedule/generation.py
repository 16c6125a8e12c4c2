"""Ranks that generate answers of different lengths.

[Note: generating]
A rank whose answer is complete still holds shards that the others need. Transformers' `synced_gpus`
has it decode on and discard the result, but those steps leak: into the tokens of assisted decoding,
into the cache, and past the model's last position. So here each rank runs the ordinary loop, and a
rank that has finished goes on sending its shards until all have. See [Note: turns] in `turns.py`.
"""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shardtensor.comm import leaving, trace
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.channel import Channel
from shardtensor.errors import ShardError
from shardtensor.tensor import scope
from shardtensor.tensor.storage import Role, Storage
from shardtensor.training.schedule import passes
from shardtensor.training.schedule.turns import Kind, Need


class _Thread(threading.local):
    is_inside = False


_thread = _Thread()


@contextlib.contextmanager
def generating(store: Storage) -> Iterator[None]:
    """Wraps `generate` of the model that has this storage."""
    if _thread.is_inside or store.is_resident or store.sharding.index is None:
        yield
        return
    channel = store.sharding.channel(is_for_reading=True)
    # Inside a model's forward or backward, the ranks may take different paths anyway.
    is_shared = channel.running_pass is None and _is_shared(channel, store)
    _thread.is_inside, passes.thread.generating = True, channel if is_shared else None
    try:
        yield
    except Exception as error:
        if is_shared and not isinstance(error, ShardError):  # all ranks raise a `ShardError`
            with contextlib.suppress(ShardError), leaving.carrying_an_error():
                _finish(channel)
        raise
    else:
        if is_shared:
            _finish(channel)
    finally:
        _thread.is_inside, passes.thread.generating = False, None


def gather(store: Storage, op: object) -> Tensor | None:
    """Gather a storage while the ranks generate together. Returns None at other times."""
    channel = passes.thread.generating
    if channel is None or channel.ranks != store.sharding.ranks or channel.running_pass is not None:
        return None
    store.settle()
    if store.is_resident or store.private is not None:
        return None
    nbytes = store.numel * store.dtype.itemsize
    trace.permit_gather(op, store.name, (store.numel,), nbytes, True, scope.is_computing())
    return passes.gather_in_turn(store, op)


def _is_shared(channel: Channel, store: Storage) -> bool:
    """Whether all ranks generate, with the same weights. One may also generate alone."""
    queue: Any = channel.queue

    def has_own_weights() -> bool:
        changed = (s for s in queue.copies.stores if s.number is not None)
        return bool(queue.copies.replaced) or any(s.role is Role.PARAMETER for s in changed)

    options: dict[str, Any] = {"written": (), "merge": operator.or_, "is_read": True}
    said = agree(channel, "generate with", [store], has_own_weights, **options)
    return said is not ALONE and not said


def _finish(channel: Channel) -> None:
    passes.wait_for_turn(channel, Need(Kind.NOTHING), "finish generating")
