"""What a client and a shard server send each other, and the gloo group that carries it.

Each rank has two members in that group, one to ask and one to answer. A member is locked while it
waits for a connection, so two ranks with one each could block each other. No socket is opened
before the first request, and the store is used only to make a connection.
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
# Each request then has two tags of its own: for the answer, and for the values.
REQUEST_TAG, GREETING_TAG, UNUSED_TAG, FIRST_TAG = range(4)
CPU = torch.device("cpu")


class Kind(enum.IntEnum):
    SHARD = enum.auto()
    # The same, whatever is being written to it.
    SHARD_AS_IT_IS = enum.auto()
    OFFER = enum.auto()
    # Take part in a round. It has no answer.
    SUMMONS = enum.auto()
    # From a rank that has ended: does your script wait for mine?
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
    # The storage, the digest that it is expected to have, and which of its elements are wanted.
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


def token() -> torch.Tensor:
    """A message that says nothing. Its size must not follow the default dtype, which may differ."""
    return torch.empty(1, dtype=torch.uint8, device=CPU)


def new_member(store: dist.Store, place: int, ranks: int) -> Any:
    own = dist.PrefixStore("data", internals.connect_again(store))
    return groups.private_gloo_group(own, place, 2 * ranks, groups.timeout_seconds(None))


def close(member: Any, connected: int) -> None:
    """Gloo has no call for this. But after a timeout it fails all that wait on a member."""
    with contextlib.suppress(RuntimeError):
        nothing = token()
        member.recv([nothing], connected, UNUSED_TAG).wait(timedelta(milliseconds=1))
