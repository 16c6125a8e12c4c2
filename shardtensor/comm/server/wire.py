"""What a client and a shard server send each other, and the gloo group that carries it.

Each rank is in that group twice, as a client and as a server. A member is locked while it waits for
a connection, so with one member each, two ranks could block each other. No socket is opened before
the first request, and the store is used only to make a connection.
"""

import contextlib
import enum
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardtensor import internals
from shardtensor.comm import groups

FOREVER = timedelta(days=24)
ANSWER_BYTES = 512
# From `FIRST_TAG` on, each request has two tags of its own: for the answer, and for the values.
REQUEST_TAG, GREETING_TAG, UNUSED_TAG, FIRST_TAG = range(4)
CPU = torch.device("cpu")


class Kind(enum.IntEnum):
    SHARD = enum.auto()
    # Like `SHARD`, but without waiting for writes to end or checking the digest.
    SHARD_AS_IT_IS = enum.auto()
    # One of the plain tensors in `ShardRegistry.offers`.
    OFFER = enum.auto()
    # Asks the server to take part in a round of `comm/rounds.py`. It gets no answer.
    SUMMONS = enum.auto()
    # Sent by a rank that has ended, to ask whether the server's script waits for it.
    STATUS = enum.auto()


class Answer(enum.IntEnum):
    SENT = enum.auto()
    LATER = enum.auto()
    # A text follows, which says what the server has instead.
    DIFFERS = enum.auto()
    WAITS = enum.auto()
    SEEMS_TO_WAIT = enum.auto()


class Request(NamedTuple):
    kind: int
    # The storage's number, the expected hash of its writes, and the range of elements to send.
    number: int = 0
    digest: int = 0
    start: int = 0
    stop: int = 0
    # How many rounds the client has seen, and how many of the script's collectives it has entered.
    rounds: int = 0
    collectives: int = 0
    tag: int = 0


def client_of(index: int) -> int:
    return 2 * index


def server_of(index: int) -> int:
    return 2 * index + 1


def empty_message() -> torch.Tensor:
    """A one-byte message. Its dtype is explicit, since the default dtype may differ by rank."""
    return torch.empty(1, dtype=torch.uint8, device=CPU)


def new_member(store: dist.Store, place: int, ranks: int) -> Any:
    own = dist.PrefixStore("data", internals.connect_again(store))
    return groups.private_gloo_group(own, place, 2 * ranks, groups.timeout_seconds(None))


def close(member: Any, connected: int) -> None:
    """Fail all waits on `member`. Gloo has no call for this, but does it after any timeout."""
    with contextlib.suppress(RuntimeError):
        nothing = empty_message()
        member.recv([nothing], connected, UNUSED_TAG).wait(timedelta(milliseconds=1))
